"""Cuts a long recording without a transcript into pieces that a speech model can take, at its pauses.

Speech models invent words for silence, so long silences are left out. Only what is far below the recording's own
loudness counts as silence: in a noisy room nothing does, and each cut is then made at the quietest moment in reach.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nbmem.data.clips import Clip
from nbmem.data.sound import SILENCE, load_audio

FRAMES_PER_S = 50
SAMPLE_RATE = 8000  # Enough to tell speech from a pause.
DECODED_AT_ONCE_S = 300
SILENT_BELOW_DB = 45  # Below the level that a twentieth of the recording exceeds.
SILENCE_FRAMES = FRAMES_PER_S  # A silence of this length always ends a piece.
MARGIN_FRAMES = 10  # Of silence that is kept on each side of the sound.
PAUSE_FRAMES = 15  # A cut goes in the middle of the quietest stretch of this length, which no consonant fills.


def cut_at_pauses(clip: Clip, longest_s: float) -> list[Clip]:
    """Return the pieces of a clip that hold sound, in order, each of at most `longest_s`."""
    levels = _levels(clip)
    pieces = []
    for first, end in _sounding(levels):
        for start, stop in _split(levels, first, end, int(longest_s * FRAMES_PER_S)):
            start_s = start / FRAMES_PER_S
            duration_s = min(stop / FRAMES_PER_S, clip.duration_s) - start_s
            if duration_s > 0:
                pieces.append(replace(clip, start_s=clip.start_s + start_s, duration_s=duration_s))
    return pieces


def _levels(clip: Clip) -> np.ndarray:
    """Return the root mean square of each frame. Only a few minutes of sound are in memory at once."""
    frame_samples = SAMPLE_RATE // FRAMES_PER_S
    levels = []
    for start_s in np.arange(0, clip.duration_s, DECODED_AT_ONCE_S):
        duration_s = min(DECODED_AT_ONCE_S, clip.duration_s - float(start_s))
        frames = int(duration_s * FRAMES_PER_S)
        if not frames:
            break
        sound = load_audio(replace(clip, start_s=clip.start_s + float(start_s), duration_s=duration_s), SAMPLE_RATE)
        whole = np.zeros(frames * frame_samples, np.float32)  # A decoder may give a few samples more or fewer.
        whole[: len(sound)] = sound[: len(whole)]
        levels.append(whole.reshape(frames, frame_samples).std(axis=1))
    return np.concatenate(levels)


def _sounding(levels: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the first frame and the end of each stretch between long silences."""
    threshold = max(SILENCE, np.quantile(levels, 0.95) * 10 ** (-SILENT_BELOW_DB / 20))
    loud = np.flatnonzero(levels > threshold)
    for stretch in np.split(loud, np.flatnonzero(np.diff(loud) > SILENCE_FRAMES) + 1):
        if len(stretch):
            yield max(0, int(stretch[0]) - MARGIN_FRAMES), min(len(levels), int(stretch[-1]) + 1 + MARGIN_FRAMES)


def _split(levels: np.ndarray, start: int, end: int, longest: int) -> Iterator[tuple[int, int]]:
    """Yield the pieces of one stretch. None is shorter than a third of the longest, since context helps a model."""
    shortest = longest // 3
    while end - start > longest:
        reach = levels[start : start + longest + PAUSE_FRAMES]
        around = np.convolve(reach, np.ones(PAUSE_FRAMES), mode="same")
        latest = min(longest, end - start - shortest)
        cut = start + shortest + int(around[shortest : latest + 1].argmin())
        yield start, cut
        start = cut
    yield start, end
