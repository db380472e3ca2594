"""Transcripts as the token sequences that Whisper is trained on, and the generation config that can write them."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.whisper.transcripts import LANGUAGES, TASKS, language_code, task_name

TIMESTAMP_S = 0.02
ENGLISH_ONLY_VOCABULARY = 51864
UNFINISHED = math.inf  # The end of a segment that goes on past the window.
SUPPRESSIONS = ("suppress_tokens", "begin_suppress_tokens")
# What a base model's generation config may hold that would override or forbid what was trained. With
# `_from_model_config`, transformers ignores Whisper's own keys; with `return_timestamps` false, it refuses long audio.
_OUTDATED = (
    *("forced_decoder_ids", "language", "task", "_from_model_config", "return_timestamps", "max_new_tokens"),
    *("min_length", "min_new_tokens", "bad_words_ids", "no_repeat_ngram_size"),
)


class Tokens:
    """With no tokenizer's folder, UTF-8 bytes stand in. There are never fewer of them, so a forecast stays safe."""

    def __init__(self, folder: Path | None, config: Any, options: Mapping[str, Any]) -> None:
        self._config, self._options = config, options
        self.start, self.end = config.decoder_start_token_id, config.eos_token_id
        self.is_multilingual = config.vocab_size != ENGLISH_ONLY_VOCABULARY
        self.tokenizer = None
        if folder:
            from transformers import WhisperTokenizer

            self.tokenizer = WhisperTokenizer.from_pretrained(folder)
        self.no_timestamps = self._special("notimestamps")
        self.prompt_length = 3 if self.is_multilingual else 1  # Of labels without timestamps.
        self.count = functools.cache(lambda text: len(self._encode(text)))  # Packing asks in every epoch.
        self.usual, self.per_clip = self.usual_prompt([], {}), True

    def usual_prompt(self, examples: Sequence[Example], generation: Mapping[str, Any]) -> dict[str, str]:
        """The language and task of a clip that has none: the option, or the data's commonest, or the base model's."""
        forced = [token for _, token in generation.get("forced_decoder_ids") or [] if token is not None]
        forced_names = self.tokenizer.convert_ids_to_tokens(forced) if self.tokenizer else []
        usual = {}
        for name, read, default in (("language", language_code, "en"), ("task", task_name, "transcribe")):
            stated = [word for word, _ in Counter(getattr(example, name) for example in examples).most_common()]
            candidates = [self._options[name], *stated, generation.get(name), *forced_names, default]
            usual[name] = next(word for one in candidates if one and one != "auto" and (word := read(str(one))))
        return usual

    def language_and_task(self, example: Example) -> tuple[str, str]:
        language, task = (example.language, example.task) if self.per_clip else ("", "")
        return language or self.usual["language"], task or self.usual["task"]

    def labels(self, example: Example, timed: bool = False) -> list[int]:
        """All that follows the start token."""
        prompt = self.language_and_task(example)
        if not self.is_multilingual and prompt != ("en", "transcribe"):
            raise InputError("This Whisper only transcribes English. Choose a model without .en in its name.")
        labels = list(map(self._special, prompt)) if self.is_multilingual else []
        if not timed:
            return [*labels, self.no_timestamps, *self._encode(example.text), self.end]
        # A segment that the window cuts off has only its start, which is how Whisper asks for the next window to
        # begin there. Decoders insist on a first timestamp, so silence has one too.
        segments = [(start_s, end_s, text) for start_s, end_s, text in example.segments if text or end_s == UNFINISHED]
        for start_s, end_s, text in segments or [(0.0, UNFINISHED, "")]:
            labels.append(self._timestamp(start_s))
            labels += [] if end_s == UNFINISHED else [*self._encode(text), self._timestamp(end_s)]
        return [*labels, self.end]

    def forms(self, example: Example) -> list[list[int]]:
        """Its labels without timestamps and, if it can have them, with them."""
        return [self.labels(example), *([self.labels(example, timed=True)] if can_be_timed(example) else [])]

    def longest(self, example: Example) -> int:
        return max(map(len, self.forms(example)))

    def decoding(self, examples: Sequence[Example], generation: Mapping[str, Any]) -> dict[str, Any]:
        """What must change in a generation config so that it can write these examples, or if there are none, any."""
        forms = [self.forms(example) for example in examples]
        written = {token for both in forms for labels in both for token in labels[self.prompt_length :]}
        first = {plain[self.prompt_length] for plain, *_ in forms}
        changes: dict[str, Any] = {
            name: [token for token in generation.get(name) or [] if token not in (trained or range(self.end + 1))]
            for name, trained in zip(SUPPRESSIONS, (written, first), strict=True)
        }
        starts = [timed[self.prompt_length - 1] - self._timestamp(0) for _, *others in forms for timed in others]
        changes["max_initial_timestamp_index"] = max([generation.get("max_initial_timestamp_index") or 50, *starts])
        languages, tasks = zip(*map(self.language_and_task, examples or [Example("")]), strict=True)
        if self.is_multilingual:
            changes["task"] = min(tasks, key=TASKS.index)
            if len(set(languages)) == 1:  # Of several, the model detects which it hears.
                changes["language"] = languages[0]
        return changes

    def generation_config(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """With all that `generate` needs, which the configs of older fine-tunes lack."""
        whole = {name: value for name, value in base.items() if name not in _OUTDATED}
        whole |= {name: getattr(self._config, name) for name in ("bos_token_id", "pad_token_id")}
        whole |= {"decoder_start_token_id": self.start, "eos_token_id": self.end}
        whole |= {"max_length": self._config.max_target_positions, "is_multilingual": self.is_multilingual}
        whole |= {"no_timestamps_token_id": self.no_timestamps, "prev_sot_token_id": self._find("startofprev")}
        if self.is_multilingual:
            whole["lang_to_id"] = {f"<|{code}|>": token for code in LANGUAGES if (token := self._find(code))}
            whole["task_to_id"] = {task: self._special(task) for task in TASKS}
        return whole

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer:
            return self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        return bytes(token for token in ids if token < 256).decode(errors="replace").strip()

    def _encode(self, text: str) -> list[int]:
        text = f" {text}" if text else ""  # Whisper learned every first word with a space before it.
        return self.tokenizer.encode(text, add_special_tokens=False) if self.tokenizer else list(text.encode())

    def _timestamp(self, seconds: float) -> int:
        return self.no_timestamps + 1 + round(seconds / TIMESTAMP_S)

    def _find(self, name: str) -> int | None:
        if not self.tokenizer:
            return self.start + 1
        token = self.tokenizer.convert_tokens_to_ids(f"<|{name}|>")
        return None if token == self.tokenizer.unk_token_id else token

    def _special(self, name: str) -> int:
        if (token := self._find(name)) is None:
            raise InputError(f"This Whisper has no token for {name}. Set a related language, or use whisper-large-v3.")
        return token


def can_be_timed(example: Example) -> bool:
    return bool(example.segments) or not example.text
