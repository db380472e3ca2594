"""From sound to what the encoder reads: Kaldi's filter bank, its augmentations, and the statistics that scale it."""

import functools
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers.audio_utils import mel_filter_bank

from nbmem.errors import InputError
from nbmem.models.wenet.config import SAMPLE_RATE, FeatureConfig

WINDOW_SAMPLES = 400  # 25 ms.
HOP_SAMPLES = 160  # 10 ms.
FFT_SAMPLES = 512
PRE_EMPHASIS = 0.97
LOWEST_HZ = 20
SHORTEST_TRIMMED_FRAMES = 23  # Trimming must leave two encoded frames at any rate of subsampling.


def frame_count(samples: int) -> int:
    """Return how many whole windows fit into this many samples."""
    return 1 + (samples - WINDOW_SAMPLES) // HOP_SAMPLES


def fbank(wave: Tensor, config: FeatureConfig, generator: torch.Generator) -> Tensor:
    """Return the log mel energies [frames, bins] of samples between -1 and 1, as Kaldi computes them.

    It runs on the host, and in fp64 up to the spectrum, because fp32's rounding would show in quiet bins.
    """
    frames = (wave.double() * 32768).unfold(0, WINDOW_SAMPLES, HOP_SAMPLES)  # Kaldi works on 16-bit values.
    frames = frames + config.dither * torch.randn(frames.shape, generator=generator)
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - PRE_EMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
    window = torch.hann_window(WINDOW_SAMPLES, periodic=False, dtype=torch.float64) ** 0.85  # Kaldi's "povey".
    spectrum = torch.fft.rfft(frames * window, FFT_SAMPLES)[:, :-1]  # Kaldi leaves out the highest frequency.
    power = spectrum.to(torch.complex64).abs().square()
    energies = power @ _mel_filters(config.num_mel_bins)
    return energies.clamp(min=torch.finfo(torch.float32).eps).log()


@functools.cache
def _mel_filters(bins: int) -> Tensor:
    """Return the filters [frequencies, bins]: triangles that are evenly spaced and straight on the mel scale."""
    frequencies = FFT_SAMPLES // 2 + 1
    filters = mel_filter_bank(
        frequencies, bins, LOWEST_HZ, SAMPLE_RATE / 2, SAMPLE_RATE, mel_scale="kaldi", triangularize_in_mel_space=True
    )
    return torch.from_numpy(filters[:-1]).float()


def augment(features: Tensor, config: FeatureConfig, rng: random.Random) -> Tensor:
    """Apply SpecAugment's masks, overwrite spans with earlier ones as U2++ does, and trim the end."""

    def spans(size: int, count: int, widest: int) -> list[tuple[int, int]]:
        starts = [rng.randrange(size) for _ in range(count)]
        return [(start, min(size, start + rng.randint(1, widest))) for start in starts]

    masked = features.clone()
    for start, end in spans(len(features), *config.time_masks):
        masked[start:end] = 0
    for start, end in spans(config.num_mel_bins, *config.frequency_masks):
        masked[:, start:end] = 0
    result = masked.clone()
    for start, end in spans(len(features), *config.substitutions):
        back = rng.randint(0, start)
        result[start:end] = masked[start - back : end - back]
    kept = len(result) - rng.randint(0, config.most_trimmed)
    if kept > max(len(result) / 2, SHORTEST_TRIMMED_FRAMES):
        return result[:kept]
    return result


@dataclass(frozen=True)
class Statistics:
    """The file `global_cmvn`: each bin's sum and sum of squares over some frames."""

    mean_stat: list[float]
    var_stat: list[float]
    frame_num: float

    @classmethod
    def measure(cls, clips: Iterable[Tensor]) -> "Statistics":
        """Sum the features [frames, bins] of these clips."""
        sums = []
        frames = 0
        for features in clips:
            sums.append(torch.stack([features, features.square()]).double().sum(1))
            frames += len(features)
        total, total_of_squares = torch.stack(sums).sum(0).tolist()
        return cls(total, total_of_squares, frames)

    @classmethod
    def read(cls, file: Path, bins: int) -> "Statistics":
        """Read the file, and raise unless it gives a finite mean and variance for each of the `bins`."""
        try:
            values = json.loads(file.read_bytes())
            statistics = cls(values["mean_stat"], values["var_stat"], values["frame_num"])
            parts = statistics.mean_and_inverse_std()
            is_valid = all(part.shape == (bins,) and part.isfinite().all() for part in parts)
        except (ValueError, TypeError, KeyError, RuntimeError):
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{file} should be JSON with frame_num, and {bins} numbers each in mean_stat and var_stat."
            )
        return statistics

    def mean_and_inverse_std(self) -> tuple[Tensor, Tensor]:
        """Return each bin's mean, and one over its standard deviation."""
        mean, mean_of_squares = torch.tensor([self.mean_stat, self.var_stat], dtype=torch.float64) / self.frame_num
        variance = mean_of_squares - mean.square()
        return mean.float(), variance.clamp(min=1e-20).rsqrt().float()
