"""Turns clips into the token sequences that Whisper is trained on.

After the start token, which the labels leave out, a sequence has one of two forms:

    <|en|><|transcribe|><|notimestamps|> Good day. Come in.<|endoftext|>
    <|en|><|transcribe|><|0.00|> Good day.<|1.20|><|1.50|> Come in.<|2.40|><|endoftext|>

An English-only model has neither the language token nor the task token.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

from nbmem.data.clips import Clip
from nbmem.errors import InputError
from nbmem.models.whisper.languages import LANGUAGES
from nbmem.models.whisper.prompts import Prompts

TIMESTAMP_STEP_S = 0.02
ENGLISH_ONLY_VOCABULARY_SIZE = 51864
UNFINISHED = math.inf  # The end time of a segment that goes on past the window.


def can_be_timed(clip: Clip) -> bool:
    """Return whether the clip has a form with timestamps: it has timed text, or it is silence."""
    return bool(clip.segments) or not clip.text


class Tokens:
    """Turns clips into token ids, and token ids into text.

    Without a tokenizer, each UTF-8 byte counts as a token. That never gives too few, so a forecast is safe.
    """

    def __init__(self, tokenizer: Any, config: Any, prompts: Prompts) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.start: int = config.decoder_start_token_id
        self.end: int = config.eos_token_id
        self.is_multilingual: bool = config.vocab_size != ENGLISH_ONLY_VOCABULARY_SIZE
        self.no_timestamps = self.special("notimestamps")
        # How many labels come before the text, in the form without timestamps.
        self.prompt_length = 3 if self.is_multilingual else 1
        # Packing counts every transcript again in each epoch.
        self.count = functools.cache(lambda text: len(self.encode(text)))

    def labels(self, clip: Clip, timed: bool = False) -> list[int]:
        """Return all the tokens that follow the start token, with or without timestamps."""
        prompt = self.prompt(clip)
        if timed:
            return [*prompt, *self._timed_text(clip), self.end]
        return [*prompt, self.no_timestamps, *self.encode(clip.text), self.end]

    def prompt(self, clip: Clip) -> list[int]:
        """Return the tokens of the clip's language and task. Raise if this model lacks either."""
        language, task = self.prompts.of(clip)
        if self.is_multilingual:
            return [self.special(language), self.special(task)]
        if (language, task) != ("en", "transcribe"):
            raise InputError(
                "This Whisper only transcribes English. Choose a `model` without .en in its name.", setting="model"
            )
        return []

    def forms(self, clip: Clip) -> list[list[int]]:
        """Return the clip's labels without timestamps, and then with them if it can have them."""
        if can_be_timed(clip):
            return [self.labels(clip), self.labels(clip, timed=True)]
        return [self.labels(clip)]

    def longest(self, clip: Clip) -> int:
        """Return the length of the clip's longest form."""
        return max(map(len, self.forms(clip)))

    def encode(self, text: str) -> list[int]:
        """Return the tokens of plain text. Whisper learned every first word with a space before it."""
        if not text:
            return []
        if self.tokenizer is None:
            return list(f" {text}".encode())
        return self.tokenizer.encode(f" {text}", add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these tokens, without the control tokens."""
        if self.tokenizer is None:
            return bytes(token for token in ids if token < 256).decode(errors="replace").strip()
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def timestamp(self, seconds: float) -> int:
        """Return the token of a time. The timestamps follow <|notimestamps|> in the vocabulary."""
        return self.no_timestamps + 1 + round(seconds / TIMESTAMP_STEP_S)

    def language_ids(self) -> dict[str, int]:
        """Return the token of each language that this model has, by the language's code."""
        found = {code: self.find_special(code) for code in LANGUAGES}
        return {code: token for code, token in found.items() if token is not None}

    def find_special(self, name: str) -> int | None:
        """Return the token <|name|>, or None if this model has none. Without a tokenizer, one token stands for all."""
        if self.tokenizer is None:
            return self.start + 1
        token = self.tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        return None if token == self.tokenizer.unk_token_id else token

    def special(self, name: str) -> int:
        """Return the token <|name|>. Raise if this model has none."""
        token = self.find_special(name)
        if token is None:
            raise InputError(
                f"This Whisper has no token for {name}. Set `language` to a related one, or use whisper-large-v3.",
                setting="language",
            )
        return token

    def _timed_text(self, clip: Clip) -> list[int]:
        tokens = []
        for start_s, end_s, text in clip.segments:
            if end_s == UNFINISHED:
                # A start with no end is how Whisper asks for the next window to begin there.
                tokens.append(self.timestamp(start_s))
            elif text:
                tokens += [self.timestamp(start_s), *self.encode(text), self.timestamp(end_s)]
        # Decoders insist on a first timestamp, so silence has one too.
        return tokens or [self.timestamp(0.0)]
