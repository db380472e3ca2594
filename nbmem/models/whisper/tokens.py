"""Transcripts as the token sequences that Whisper is trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbmem.data.examples import Example
from nbmem.errors import InputError

TIMESTAMP_S = 0.02
ENGLISH_ONLY_VOCABULARY = 51864


class Tokens:
    """With no tokenizer's folder, UTF-8 bytes stand in. There are never fewer of them, so a forecast stays safe."""

    def __init__(self, folder: Path | None, config: Any, language: str, task: str) -> None:
        self.start, self.end = config.decoder_start_token_id, config.eos_token_id
        self.is_multilingual = config.vocab_size != ENGLISH_ONLY_VOCABULARY
        if not self.is_multilingual and (language, task) != ("en", "transcribe"):
            raise InputError("This Whisper only transcribes English. Choose a model without .en in its name.")
        self.tokenizer = None
        if folder:
            from transformers import WhisperTokenizer

            self.tokenizer = WhisperTokenizer.from_pretrained(folder)
        self.prompt = [self._special(language), self._special(task)] if self.is_multilingual else []
        self.no_timestamps = self._special("notimestamps")

    def labels(self, example: Example, timed: bool = False) -> list[int]:
        """All that follows the start token."""
        if not timed:
            return [*self.prompt, self.no_timestamps, *self._encode(example.text), self.end]
        labels = list(self.prompt)
        for start_s, end_s, text in example.segments:
            labels += [self._timestamp(start_s), *self._encode(text), self._timestamp(end_s)]
        return [*labels, self.end]

    def longest(self, example: Example) -> int:
        return max(len(self.labels(example, timed)) for timed in {False, bool(example.segments)})

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer:
            return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        return bytes(token for token in ids if token < 256).decode(errors="replace").strip()

    def _encode(self, text: str) -> list[int]:
        text = f" {text}" if text else ""  # Whisper learned every first word with a space before it.
        return self.tokenizer.encode(text, add_special_tokens=False) if self.tokenizer else list(text.encode())

    def _timestamp(self, seconds: float) -> int:
        return self.no_timestamps + 1 + round(seconds / TIMESTAMP_S)

    def _special(self, name: str) -> int:
        if not self.tokenizer:
            return self.start + 1
        if (token := self.tokenizer.convert_tokens_to_ids(f"<|{name}|>")) in (None, self.tokenizer.unk_token_id):
            raise InputError(f"This Whisper has no token for {name}. Choose a related language, or whisper-large-v3.")
        return token
