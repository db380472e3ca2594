"""What Whisper's encoder hears: a window of 30 s that holds one clip or several, as log-mel features."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from torch import Tensor

from nbmem.data.audio import load_audio
from nbmem.data.clips import Clip
from nbmem.errors import InputError
from nbmem.models.whisper.files import WhisperFiles

GAP_S = 0.2  # The silence between two clips of a window.
ROUNDING_S = 0.01  # A tolerance for rounded times: a clip this much longer than the window still fits.


@dataclass(frozen=True, slots=True, kw_only=True)
class Window(Clip):
    """Clips that are heard one after another, and that train as one. Its `text` is all their texts."""

    clips: tuple[Clip, ...]
    mask_seed: int | None = None  # The seed of SpecAugment's masks, if it gets any.


def total_seconds(clips: Sequence[Clip]) -> float:
    """Return how long these clips last together, with a gap between each two."""
    return sum(clip.duration_s + GAP_S for clip in clips) - GAP_S


def join_clips(clips: Sequence[Clip]) -> Window:
    """Return the window of several clips, which must have one language and task."""
    first = clips[0]
    return Window(
        file=first.file,
        text=" ".join(clip.text for clip in clips),
        duration_s=total_seconds(clips),
        language=first.language,
        task=first.task,
        clips=tuple(clips),
    )


def with_masks(clip: Clip, seed: int) -> Window:
    """Return a clip or a window that is marked to get SpecAugment's masks."""
    if isinstance(clip, Window):
        return replace(clip, mask_seed=seed)
    values = {field.name: getattr(clip, field.name) for field in fields(Clip)}
    return Window(**values, clips=(clip,), mask_seed=seed)


def load_window(clip: Clip, sample_rate: int) -> np.ndarray:
    """Return the sound of a clip, or of all the clips of a window."""
    if not isinstance(clip, Window):
        return load_audio(clip, sample_rate)
    gap = np.zeros(round(GAP_S * sample_rate), np.float32)
    parts = [load_audio(clip.clips[0], sample_rate)]
    for following in clip.clips[1:]:
        parts += [gap, load_audio(following, sample_rate)]
    return np.concatenate(parts)


def log_mel_features(clip: Clip, files: WhisperFiles) -> Tensor:
    """Return the features [bins, frames] of a clip or a window, padded with silence to the encoder's length."""
    if clip.duration_s > files.window_s + ROUNDING_S:
        raise InputError(f"{clip.file} is over {files.window_s} s. Use `nbmem predict`, which takes any length.")
    extractor = files.extractor
    sound = load_window(clip, extractor.sampling_rate)
    features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features[0]
    if isinstance(clip, Window) and clip.mask_seed is not None:
        sound_frames = min(len(sound) // extractor.hop_length, features.shape[1])
        _spec_augment(features, sound_frames, files.config, random.Random(clip.mask_seed))
    return features


def _spec_augment(features: Tensor, sound_frames: int, config: Any, rng: random.Random) -> None:
    """Set spans of frames and of bins to zero, in place, as many as transformers does for this config.

    The masks are drawn here, on the host and from the run's seed, so that a resumed run draws the same.
    """
    in_time = config.mask_time_prob, config.mask_time_length, config.mask_time_min_masks
    for span in _draw_spans(sound_frames, *in_time, rng):
        features[:, span] = 0
    in_frequency = config.mask_feature_prob, config.mask_feature_length, config.mask_feature_min_masks
    for span in _draw_spans(len(features), *in_frequency, rng):
        features[span] = 0


def _draw_spans(size: int, share: float, width: int, fewest: int, rng: random.Random) -> list[slice]:
    """Draw spans of `width` that would cover `share` of `size` if none overlapped."""
    if not share:
        return []
    count = int(share * size / width + rng.random())  # Rounded up or down at random, so that it is right on average.
    count = min(max(count, fewest), size // width)
    return [slice(start, start + width) for start in rng.sample(range(size - width + 1), count)]
