"""Packs short clips into shared windows. The encoder does the same work for 30 s of speech as for one word."""

import math
import random
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from nbmem.data.clips import Clip
from nbmem.models.whisper.windows import GAP_S, Window, join_clips, total_seconds

# The share of windows that hold one clip. Trained only on full windows, a model expects speech after any clip.
SHARE_ALONE = 0.25
OPEN_WINDOWS = 4  # A clip starts a new window if it fits none of this many latest ones.
# The most clips in a window, which is Whisper's default batch. With more, single words would get too few steps.
MOST_CLIPS = 8
SHORT_SHARE = 1 / 4  # Clips are short if on average they fill no more of a window than this.


def clips_per_window(clips: Sequence[Clip], window_s: float) -> float | None:
    """Return about how many of these clips would share a window, or None unless most are short and without times."""
    untimed_s = [clip.duration_s for clip in clips if not clip.segments]
    if len(untimed_s) <= len(clips) / 2:
        return None
    mean_s = statistics.fmean(untimed_s)
    if mean_s > SHORT_SHARE * window_s:
        return None
    return min(MOST_CLIPS, window_s / (mean_s + GAP_S))


@dataclass(frozen=True)
class Packer:
    """Draws an epoch's windows afresh each time, within limits on sound and on text."""

    window_s: float
    most_tokens: int  # Of all the transcripts of a window.
    count_tokens: Callable[[str], int]
    prompt_of: Callable[[Clip], Hashable]  # Only clips with equal prompts share a window.
    most_clips: int | None = MOST_CLIPS

    def batches(self, clips: Sequence[Clip], batch_size: int, rng: random.Random) -> list[list[Clip]]:
        """Return batches that hold each clip once in a shared window, and some clips again alone.

        How many windows the clips fill varies with the shuffle. The lone clips make up the difference, so that every
        epoch has the same number of batches.
        """
        count = self._windows_per_epoch(clips, batch_size)
        windows = self._pack(clips, rng)[:count]
        windows += rng.choices(clips, k=count - len(windows))
        rng.shuffle(windows)
        return [windows[start : start + batch_size] for start in range(0, count, batch_size)]

    def _windows_per_epoch(self, clips: Sequence[Clip], batch_size: int) -> int:
        typical = self._pack(clips, random.Random(0))
        shared_count = sum(isinstance(window, Window) for window in typical)
        alone_count = shared_count * SHARE_ALONE / (1 - SHARE_ALONE)
        return math.ceil((len(typical) + alone_count) / batch_size) * batch_size

    def _pack(self, clips: Sequence[Clip], rng: random.Random) -> list[Clip]:
        """Shuffle the clips, and put each into the first open window that has room for it."""
        groups: list[list[Clip]] = []
        groups_by_prompt: dict[Hashable, list[list[Clip]]] = {}
        for clip in rng.sample(list(clips), len(clips)):
            # A clip with timestamps, or without words, stays alone: joining would lose its times or its silence.
            if clip.segments or not clip.text:
                groups.append([clip])
                continue
            alike = groups_by_prompt.setdefault(self.prompt_of(clip), [])
            group = next((one for one in alike[-OPEN_WINDOWS:] if self._fit_together([*one, clip])), None)
            if group is None:
                group = []
                groups.append(group)
                alike.append(group)
            group.append(clip)
        return [join_clips(group) if len(group) > 1 else group[0] for group in groups]

    def _fit_together(self, clips: Sequence[Clip]) -> bool:
        if total_seconds(clips) > self.window_s or len(clips) > (self.most_clips or math.inf):
            return False
        return sum(self.count_tokens(clip.text) for clip in clips) <= self.most_tokens
