"""Wan: flow matching on the latents of clips, conditioned on umT5. A picture is a clip of one frame."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.data.video import load_frames
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.overflow import widen_outputs
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.diffusion.text_to_image import FlowTransformer
from nbmem.models.diffusion.vae import Size, Vae, to_signal
from nbmem.models.model import Tensors
from nbmem.models.source import Source
from nbmem.models.wan.spec import LAYOUT

FPS, FRAMES_PER_LATENT = 16, 4


class ClipVae(Vae):
    """Latents are the posterior's mode, standardized by channel. Each frame depends on all before it."""

    tile, overlap, frames_at_once = 32, 8, sys.maxsize

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        clips = (to_signal(clip).transpose(0, 1)[None].to(dtype) for clip in pixels)
        modes = torch.cat([vae.encode(clip).latent_dist.mode() for clip in clips])
        mean, deviation = self._statistics(modes)
        return (modes - mean) / deviation

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        return moments.float()

    def frames(self, latents: Tensor) -> Tensor:
        return latents[0].transpose(0, 1)

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics(latents)
        return self.frames(vae.decode(latents.transpose(0, 1)[None] * deviation + mean).sample)

    def _statistics(self, like: Tensor) -> Tensor:
        return like.new_tensor([self.config["latents_mean"], self.config["latents_std"]]).view(2, -1, 1, 1, 1)


def _run_umt5(umt5: Any, tokens: Tensors) -> Tensors:
    """The transformer has no mask, and learnt to find zeros for the padding."""
    states = umt5(tokens["input_ids"], attention_mask=tokens["attention_mask"])[0]
    return {"states": states * tokens["attention_mask"][..., None]}


def _cleaned(text: str) -> str:
    from diffusers.pipelines.wan.pipeline_wan import prompt_clean

    return prompt_clean(text)


class Wan(FlowTransformer):
    layout, vae_class = LAYOUT, ClipVae
    sample_guidance = 5.0
    pipeline_defaults: ClassVar = {"height": 480, "width": 832, "num_frames": 81, "max_sequence_length": 512}

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        if "transformer_2" in self.pipeline.components or self.pipeline.index.get("expand_timesteps"):
            raise InputError(f"{source.name} is a Wan 2.2, which nbmem cannot train. Use a Wan 2.1 for text to video.")

    def within_fp16s_range(self, model: Any) -> nn.Module:
        """As upstream does. diffusers rounds the stream to 16 bits after each sum."""
        widen_outputs(model.patch_embedding)
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [attention for block in model.blocks for attention in (block.attn1, block.attn2)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.ffn] for block in model.blocks]

    def text_encoders(self) -> list[TextEncoder]:
        return [TextEncoder("umT5", self.pipeline, "text_encoder", self.options["text_tokens"], _run_umt5, _cleaned)]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        return model(noisy.to(dtype), 1000 * timestep, given["states"].to(dtype)).sample

    # Clips and pictures.

    def _frames(self, example: Example) -> int:
        return 1 if example.file and not example.duration_s else self.options["frames"]

    def latent_shape(self, size: Size, frames: int | None = None) -> tuple[int, ...]:
        channels, *sides = self.vae.latent_shape(size)
        return channels, math.ceil((frames or self.options["frames"]) / FRAMES_PER_LATENT), *sides

    def latent_shape_of(self, example: Example) -> tuple[int, ...]:
        return self.latent_shape(self.bucket(example), self._frames(example))

    def pixels(self, example: Example) -> Tensor:
        if not example.duration_s:
            return super().pixels(example)[None]
        frames, stride = self.options["frames"], self.options["frame_stride"]
        return torch.from_numpy(load_frames(example, frames, stride, *self.bucket(example)))

    def _largest(self, examples: Sequence[Example]) -> Example:
        return max(examples, key=lambda one: math.prod(self.latent_shape_of(one)), default=Example(""))

    def largest_pixels(self, examples: Sequence[Example]) -> tuple[int, ...]:
        return self._frames(largest := self._largest(examples)), *self.bucket(largest), 3

    def largest_inputs(self, examples: Sequence[Example]) -> Tensors:
        return self.inputs(self._largest(examples), torch.Generator(), training=True)

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Example]]:
        pictures, clips = ([one for one in examples if bool(one.duration_s) == is_clip] for is_clip in (False, True))
        return super().validation_batches(pictures, batch_size) + super().validation_batches(clips, batch_size)

    def data_notices(self, examples: Sequence[Example]) -> list[str]:
        notices, stride = super().data_notices(examples), self.options["frame_stride"]
        fps = median([one.fps for one in examples if one.fps] or [FPS * stride])
        if (better := max(1, round(fps / FPS))) != stride and self.options["frames"] > 1:
            notices.append(
                f"Wan plays {FPS} frames a second, and the clips give {fps / stride:.3g}, so it would learn their "
                f"motion at another speed. frame_stride={better} comes nearest."
            )
        return notices

    # Samples and the export.

    def sample_fps(self, request: Example) -> int:
        return FPS

    def pipeline_call(self) -> dict[str, Any]:
        more = {"num_frames": self.options["frames"], "max_sequence_length": self.options["text_tokens"]}
        return super().pipeline_call() | more

    def comfyui_layer(self, name: str) -> str | None:
        """ComfyUI reads none of diffusers' names for Wan."""
        return next(iter(LAYOUT.pieces([name]))) if re.match(r"blocks\.\d", name) else None


FAMILY = Wan
