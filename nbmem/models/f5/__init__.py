"""F5-TTS and E2-TTS. Modules carry the names that the released checkpoints use."""
