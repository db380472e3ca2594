"""Whisper, on the classes of transformers."""
