"""Stable Video Diffusion: EDM denoising of a clip's latents, conditioned on its first frame."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist, mode
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.data.examples import Example
from nbmem.data.images import image_example, load_image
from nbmem.data.video import load_frames
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.family import LatentDiffusion
from nbmem.models.diffusion.unet import original_place, unet_blocks, unet_stages
from nbmem.models.diffusion.vae import Size, encode, to_signal
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source
from nbmem.models.task import Encoder
from nbmem.seeds import seed_for

_USUAL_FPS = 7
# Noise enters the first frame before the VAE, so only a fixed set of draws can be cached. The first level is the
# pipeline's, for validation and samples. Training picks among the rest: even quantiles of ln(level) ~ N(-3, 0.5²).
NOISE_LEVELS = (0.02, *(math.exp(NormalDist(-3, 0.5).inv_cdf(share)) for share in (1 / 8, 3 / 8, 5 / 8, 7 / 8)))
_ORIGINAL_NAMES = {  # Inside a residual or an attention block, by diffusers' name.
    "spatial_res_block.time_emb_proj": "emb_layers.1",
    "temporal_res_block.time_emb_proj": "time_stack.emb_layers.1",
    "temporal_transformer_blocks": "time_stack",
    "time_pos_embed.linear_1": "time_pos_embed.0",
    "time_pos_embed.linear_2": "time_pos_embed.2",
}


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


def _encode_clip(vae: Any, batch: Tensors, dtype: torch.dtype) -> Tensors:
    first_frames, _ = encode(vae, batch["first_frames"], dtype, convert=torch.clone).chunk(2, dim=-3)
    return {"moments": encode(vae, batch["frames"], dtype), "first_frames": first_frames.contiguous()}


class StableVideoDiffusion(LatentDiffusion):
    trained = "unet"
    objective_name = "edm"
    sample_guidance = 3.0
    pipeline_defaults: ClassVar = {"height": 576, "width": 1024, "fps": _USUAL_FPS, "motion_bucket_id": 127}

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        self.pipeline.changes[self.trained] = {"num_frames": options["frames"]}  # Only the pipeline's default.

    def blocks(self, model: Any) -> list[nn.Module]:
        return unet_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        halves = ("ResnetBlock2D", "TemporalResnetBlock", "BasicTransformerBlock", "TemporalBasicTransformerBlock")
        return unet_stages(model) + [module for module in model.modules() if type(module).__name__ in halves]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[module] for name, module in model.named_modules() if name.endswith((".ff", ".ff_in"))]

    def encoders(self) -> list[Encoder]:
        side = self.pipeline.config("image_encoder")["image_size"]
        preprocessor = self.pipeline.config("feature_extractor")
        latents = Encoder(
            part=self.vae.part("encoder"),
            reads="file",
            inputs=self._vae_inputs,
            largest_inputs=lambda examples: self._empty_vae_inputs(self.largest_bucket(examples)),
            run=_encode_clip,
            settings=(self.options["frames"], self.options["frame_stride"], *self.sizes),
        )
        context = Encoder(
            part=self.pipeline.part("image_encoder"),
            reads="file",
            inputs=lambda example: {"pixels": clip_pixels(to_signal(self._load(example, 1)[0]), side, preprocessor)},
            largest_inputs=lambda _: {"pixels": torch.empty(3, side, side)},
            run=lambda clip, batch, dtype: {"context": clip(batch["pixels"].to(dtype)).image_embeds},
            settings=tuple(self.sizes),
        )
        return [latents, context]

    def _load(self, example: Example, frames: int) -> Tensor:
        """A picture that is to be brought to life has no duration, and is its own first frame."""
        if not example.duration_s:
            return torch.from_numpy(load_image(example, *self.bucket(example)))[None]
        return torch.from_numpy(load_frames(example, frames, self.options["frame_stride"], *self.bucket(example)))

    def _vae_inputs(self, example: Example) -> Tensors:
        frames = self._load(example, self.options["frames"])
        generator = torch.Generator().manual_seed(seed_for(Path(example.file).name, example.start_s))
        first = to_signal(frames[0])
        noisy = [first + level * torch.randn(first.shape, generator=generator) for level in NOISE_LEVELS]
        return {"frames": frames, "first_frames": torch.stack(noisy)}

    def _empty_vae_inputs(self, size: Size) -> Tensors:
        frames = torch.empty(self.options["frames"], *size, 3, dtype=torch.uint8)
        return {"frames": frames, "first_frames": torch.empty(len(NOISE_LEVELS), 3, *size)}

    def _fps(self, example: Example) -> int:
        """A picture is brought to life at the rate that was trained. A folder of frames states none."""
        if self.from_data and not example.duration_s:
            return self.from_data["fps"]
        own = max(1, round(example.fps / self.options["frame_stride"])) if example.fps else _USUAL_FPS
        return self.option("fps", own)

    def usual(self, examples: Sequence[Example]) -> dict[str, Any]:
        return super().usual(examples) | {"fps": mode(map(self._fps, examples))}

    def latent_shape(self, size: Size) -> tuple[int, ...]:
        return self.options["frames"], *self.vae.latent_shape(size)

    def inputs(self, example: Example, generator: torch.Generator, training: bool) -> Tensors:
        level = int(torch.randint(1, len(NOISE_LEVELS), (), generator=generator)) if training else 0
        # One draw drops the context, both, or the first frame's latents, each with this probability.
        dropout, chance = self.options["conditioning_dropout"] * training, torch.rand((), generator=generator)
        return super().inputs(example, generator, training) | {
            "level": torch.tensor(level),
            "time_ids": torch.tensor([self._fps(example) - 1, self.options["motion"], NOISE_LEVELS[level]]),
            "keep_context": chance >= 2 * dropout,
            "keep_frame": (chance < dropout) | (chance >= 3 * dropout),
        }

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """The first frame's latents are the posterior's mean, and unlike the clip's they are not scaled."""
        frame = given["first_frames"].take_along_dim(given["level"].view(-1, 1, 1, 1, 1), dim=1)
        frame = frame * given["keep_frame"].view(-1, 1, 1, 1, 1)
        context = given["context"] * given["keep_context"][:, None]
        both = torch.cat([noisy.to(dtype), frame.to(dtype).expand_as(noisy)], dim=2)
        return model(both, timestep, context[:, None].to(dtype), given["time_ids"]).sample

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Example]:
        return [image_example(file) for file in asked] or list(validation[:1])

    def conditions(self, trainer: LoadedModel, request: Example) -> list[Tensors]:
        given = trainer.batch([request])
        dropped = given | {name: ~given[name] for name in ("keep_context", "keep_frame")}
        return [given, dropped] if self.is_guided else [given]

    def guidance_scale(self) -> Tensor:
        """It rises from the first frame to the last."""
        return torch.linspace(1, super().guidance_scale(), self.options["frames"]).view(-1, 1, 1, 1)

    def sample_fps(self, request: Example) -> int:
        return self._fps(request)

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """A sample may be larger than any of the data."""
        first_frames = torch.zeros(1, len(NOISE_LEVELS), *self.vae.latent_shape(self.size), device=trainer.device)
        super().dry_sample(trainer, batch | {"first_frames": first_frames})

    def pipeline_call(self) -> dict[str, Any]:
        return super().pipeline_call() | {"motion_bucket_id": self.options["motion"]}

    def comfyui_layer(self, name: str) -> str | None:
        if not (place := original_place(name, self.config)):
            return None
        block, inner = place
        for ours, original in _ORIGINAL_NAMES.items():
            inner = inner.replace(ours, original)
        return f"{block}.{inner}"


FAMILY = StableVideoDiffusion
