"""A clip's first frame in the forms that condition the model, and clips as files."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

# Noise enters the first frame before the VAE, so only a fixed set of draws can be cached. The first level is the
# pipeline's, for validation and samples. Training picks among the rest: even quantiles of ln(level) ~ N(-3, 0.5²).
NOISE_LEVELS = (0.02, *(math.exp(NormalDist(-3, 0.5).inv_cdf(share)) for share in (1 / 8, 3 / 8, 5 / 8, 7 / 8)))


def noisy_copies(frame: Tensor, generator: torch.Generator) -> Tensor:
    return torch.stack([frame + level * torch.randn(frame.shape, generator=generator) for level in NOISE_LEVELS])


def clip_pixels(frame: Tensor, side: int, preprocessor: Mapping[str, Any]) -> Tensor:
    """A frame in [-1, 1] as CLIP saw it in pre-training: blurred against aliasing, squashed to a square, normalised."""
    for _ in ("rows", "columns"):
        sigma = max((frame.shape[-1] / side - 1) / 2, 0.001)
        radius = max(int(4 * sigma), 3) // 2
        kernel = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2, dim=0)
        windows = functional.pad(frame, (radius, radius), mode="reflect").unfold(-1, len(kernel), 1)
        frame = (windows * kernel).sum(-1).mT
    square = functional.interpolate(frame[None], (side, side), mode="bicubic", align_corners=True)[0]
    mean, deviation = (torch.tensor(preprocessor[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
    return ((square + 1) / 2 - mean) / deviation


def write_mp4(file: str, frames: np.ndarray, fps: float) -> None:
    import imageio_ffmpeg

    writer = imageio_ffmpeg.write_frames(file, frames.shape[2:0:-1], fps=fps, quality=7, macro_block_size=2)
    writer.send(None)
    for frame in frames:
        writer.send(frame)
    writer.close()
