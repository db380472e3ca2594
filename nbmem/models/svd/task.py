"""Stable Video Diffusion's Task: denoise a clip, given its first frame.

The network sees the first frame twice, as in the stock pipeline: CLIP's embedding of it, and the VAE's latents of it
with a little noise added. That noise enters before the VAE, so fresh noise at every step would rule out the cache.
Instead, each clip is encoded at a few fixed noise levels, and each step picks one.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, mode
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nbmem.data.images import load_image
from nbmem.data.pictures import Picture, Video
from nbmem.data.video import load_frames
from nbmem.models.diffusion.buckets import Size
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.options import TrainOptions
from nbmem.models.diffusion.task import LatentTask
from nbmem.models.diffusion.vae import posterior_moments, to_signal
from nbmem.models.model import Tensors
from nbmem.models.task import Encoder
from nbmem.seeds import seed_for

DEFAULT_FPS = 7
# The first level is the stock pipeline's, for validation and samples. Training picks among the others, which are even
# quantiles of the distribution that the model was trained on: ln(level) ~ N(-3, 0.5²).
NOISE_LEVELS = (0.02, *(math.exp(NormalDist(-3, 0.5).inv_cdf(share)) for share in (1 / 8, 3 / 8, 5 / 8, 7 / 8)))


class SvdTask(LatentTask):
    """Trains on `Video`s. A plain `Picture` is a request for a sample, and serves as that sample's first frame.

    `fps` and `motion` are inputs of the network. If `fps` is None, each clip's own frame rate is used. `from_data`
    also holds the most common `fps`.
    """

    def __init__(
        self,
        model: LatentDenoiser,
        options: TrainOptions,
        *,
        frames: int,
        stride: int,
        fps: int | None,
        motion: int,
        conditioning_dropout: float,
    ) -> None:
        super().__init__(model, options)
        self.frames = frames
        self.stride = stride
        self.fps = fps
        self.motion = motion
        self.conditioning_dropout = conditioning_dropout

    def size_of(self, example: Picture) -> Size:
        """Return a clip's bucket. A picture to animate takes the full resolution, as in the stock pipeline."""
        if example.height and not isinstance(example, Video):
            return self.buckets.full_size_for(example.height, example.width)
        return super().size_of(example)

    def latent_shape(self, example: Picture) -> tuple[int, ...]:
        return self.frames, *super().latent_shape(example)

    def fps_of(self, example: Picture) -> int:
        """Return the frame rate that the network is told. A picture gets the one that was trained most."""
        if self.fps:
            return self.fps
        if not isinstance(example, Video):
            return (self.from_data or {}).get("fps", DEFAULT_FPS)
        if not example.fps:  # A folder of frames states none.
            return DEFAULT_FPS
        return max(1, round(example.fps / self.stride))

    def commonest(self, examples: Sequence[Picture]) -> dict[str, Any]:
        return super().commonest(examples) | {"fps": mode(map(self.fps_of, examples))}

    def pipeline_call(self) -> dict[str, Any]:
        return super().pipeline_call() | {"motion_bucket_id": self.motion}

    def inputs(self, example: Picture, generator: torch.Generator, training: bool) -> Tensors:
        if training:
            level = int(torch.randint(1, len(NOISE_LEVELS), (), generator=generator))
            dropout = self.conditioning_dropout
        else:
            level = 0
            dropout = 0.0
        # With p = dropout, a chance below p hides CLIP's context, one below 2p both, and one below 3p the latents.
        chance = torch.rand((), generator=generator)
        return super().inputs(example, generator, training) | {
            "level": torch.tensor(level),
            # The model was trained on the frame rate less one.
            "time_ids": torch.tensor([self.fps_of(example) - 1, self.motion, NOISE_LEVELS[level]]),
            "keep_context": chance >= 2 * dropout,
            "keep_frame": (chance < dropout) | (chance >= 3 * dropout),
        }

    # The encoders.

    def encoders(self) -> list[Encoder]:
        return [self._vae_encoder(), self._clip_encoder()]

    def _vae_encoder(self) -> Encoder:
        def inputs(example: Picture) -> Tensors:
            frames = self._load(example, self.frames)
            start_s, _ = example.span_s
            generator = torch.Generator().manual_seed(seed_for(Path(example.file).name, start_s))
            first = to_signal(frames[0])
            noisy = [first + level * torch.randn(first.shape, generator=generator) for level in NOISE_LEVELS]
            return {"frames": frames, "first_frames": torch.stack(noisy)}

        def largest_inputs(examples: Sequence[Picture]) -> Tensors:
            size = self.size_of(self.largest(examples))
            frames = torch.empty(self.frames, *size, 3, dtype=torch.uint8)
            return {"frames": frames, "first_frames": torch.empty(len(NOISE_LEVELS), 3, *size)}

        def run(vae: Any, batch: Tensors, dtype: torch.dtype) -> Tensors:
            # The first frames are floats from -1 to 1 already. The UNet takes their posterior's mean, unscaled.
            means, _ = posterior_moments(vae, batch["first_frames"], dtype, convert=torch.clone).chunk(2, dim=-3)
            return {"moments": posterior_moments(vae, batch["frames"], dtype), "first_frames": means.contiguous()}

        return Encoder(
            part=self.vae.network("encoder"),
            reads="file",
            inputs=inputs,
            largest_inputs=largest_inputs,
            run=run,
            settings=(self.frames, self.stride, *self.buckets.cache_key),
        )

    def _clip_encoder(self) -> Encoder:
        pipeline = self.model.pipeline
        side = pipeline.config("image_encoder")["image_size"]
        preprocessor = pipeline.config("feature_extractor")

        def inputs(example: Picture) -> Tensors:
            first = to_signal(self._load(example, 1)[0])
            return {"pixels": clip_pixels(first, side, preprocessor)}

        return Encoder(
            part=pipeline.network("image_encoder"),
            reads="file",
            inputs=inputs,
            largest_inputs=lambda _examples: {"pixels": torch.empty(3, side, side)},
            run=lambda clip, batch, dtype: {"context": clip(batch["pixels"].to(dtype)).image_embeds},
            settings=self.buckets.cache_key,
        )

    def _load(self, example: Picture, frames: int) -> Tensor:
        """Load a clip's first frames, or a picture as one frame, as uint8 frames x height x width x 3."""
        if isinstance(example, Video):
            return torch.from_numpy(load_frames(example, frames, self.stride, *self.size_of(example)))
        return torch.from_numpy(load_image(example, *self.size_of(example)))[None]


def clip_pixels(frame: Tensor, side: int, preprocessor: Mapping[str, Any]) -> Tensor:
    """Prepare a frame, of values from -1 to 1, for CLIP as the stock pipeline does: blur, resize, normalise."""
    # The Gaussian blur prevents aliasing. Each round blurs along the last axis and then transposes the frame.
    for _ in ("rows", "columns"):
        sigma = max((frame.shape[-1] / side - 1) / 2, 0.001)
        radius = max(int(4 * sigma), 3) // 2
        kernel = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2, dim=0)
        windows = functional.pad(frame, (radius, radius), mode="reflect").unfold(-1, len(kernel), 1)
        frame = (windows * kernel).sum(-1).mT
    square = functional.interpolate(frame[None], (side, side), mode="bicubic", align_corners=True)[0]
    mean = torch.tensor(preprocessor["image_mean"]).view(3, 1, 1)
    deviation = torch.tensor(preprocessor["image_std"]).view(3, 1, 1)
    return ((square + 1) / 2 - mean) / deviation
