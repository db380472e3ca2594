"""Runs as folders and child processes. Nothing here imports torch."""
