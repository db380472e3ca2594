"""Short clips that share a window. The encoder does the same work for 30 s of speech as for one word and silence."""

import math
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from nbmem.data.audio import load_audio
from nbmem.data.examples import Example

GAP_S = 0.2
SHARE_ALONE = 0.25  # Of the windows. A model that met only full ones would expect more speech after a short clip.
OPEN_WINDOWS = 4  # That a clip is tried in, before it begins another.


@dataclass(frozen=True, slots=True)
class Window(Example):
    clips: tuple[Example, ...] = ()


@dataclass(frozen=True)
class Packer:
    window_s: float
    most_tokens: int  # Of a window's transcripts.
    tokens_of: Callable[[str], int]
    prompt_of: Callable[[Example], Hashable]  # Its language and task.

    def batches(self, clips: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Example]]:
        """Each clip once in a shared window, and some again alone. Those make every pass equally long."""
        usual = self._windows(clips, random.Random(0))
        shared = sum(isinstance(one, Window) for one in usual)
        count = math.ceil((len(usual) + shared * SHARE_ALONE / (1 - SHARE_ALONE)) / batch_size) * batch_size
        windows = self._windows(clips, rng)[:count]
        windows += rng.choices(clips, k=count - len(windows))
        rng.shuffle(windows)
        return [windows[start : start + batch_size] for start in range(0, count, batch_size)]

    def _windows(self, clips: Sequence[Example], rng: random.Random) -> list[Example]:
        """A clip with timestamps, or without words, teaches something of its own, and stays alone."""
        groups: list[list[Example]] = []
        by_prompt: dict[Hashable, list[list[Example]]] = {}
        for clip in rng.sample(list(clips), len(clips)):
            alike = by_prompt.setdefault(self.prompt_of(clip), []) if clip.text and not clip.segments else []
            if not (group := next((one for one in alike[-OPEN_WINDOWS:] if self._fit([*one, clip])), None)):
                groups.append(group := [])
                alike.append(group)
            group.append(clip)
        return [_joined(group) for group in groups]

    def _fit(self, clips: Sequence[Example]) -> bool:
        return _seconds(clips) <= self.window_s and sum(self.tokens_of(one.text) for one in clips) <= self.most_tokens


def _seconds(clips: Sequence[Example]) -> float:
    return sum(clip.duration_s + GAP_S for clip in clips) - GAP_S


def _joined(clips: Sequence[Example]) -> Example:
    if len(clips) == 1:
        return clips[0]
    first, text = clips[0], " ".join(clip.text for clip in clips)
    return Window(
        first.file, text, duration_s=_seconds(clips), language=first.language, task=first.task, clips=tuple(clips)
    )


def load_window(example: Example, rate: int) -> np.ndarray:
    if not isinstance(example, Window):
        return load_audio(example, rate)
    gap = np.zeros(round(GAP_S * rate), np.float32)
    return np.concatenate([part for clip in example.clips for part in (gap, load_audio(clip, rate))][1:])
