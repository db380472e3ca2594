"""Flux: flow matching on patches of latents, conditioned on T5's states and CLIP's summary."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.diffusion.text_to_image import FlowTransformer
from nbmem.models.flux.layout import LAYOUT, architecture
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source

HEADROOM = 64  # A power of two, so that scaling by it rounds nothing. It stretches fp16's 65,504 to 4 million.


class StreamLinear(nn.Linear):
    """A layer that writes to a residual stream. Where it multiplies in fp16, it does so shrunk and returns fp32.

    Flux was trained in bf16, and its streams pass fp16's range. diffusers clips them, which changes the function.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        shrunk = functional.linear(inputs / HEADROOM, self.weight)
        dtype = torch.float32 if shrunk.dtype == torch.float16 else shrunk.dtype
        return torch.add(self.bias.to(dtype), shrunk, alpha=HEADROOM)


def _run_clip(clip: Any, tokens: Tensors) -> Tensors:
    return {"clip": clip(tokens["input_ids"]).pooler_output}


def _run_t5(t5: Any, tokens: Tensors) -> Tensors:
    """With no mask: Flux was trained to attend to the padding."""
    return {"t5": t5(tokens["input_ids"])[0]}


class Flux(FlowTransformer):
    layout = LAYOUT
    classifier_free = False
    sample_guidance = 3.5
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024, "max_sequence_length": 512}

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        if source.file:
            self.pipeline.changes[self.trained] = architecture(source.file)
        self.takes_guidance = self.config.get("guidance_embeds", False)  # dev does, schnell does not.
        for name in ("guidance", "sample_guidance"):
            if not self.takes_guidance and options[name] != "auto":
                raise InputError(f"{source.name} has no guidance input, so {name} would have no effect. Remove it.")
        self.sample_steps = 28 if self.takes_guidance else 4
        self.text_tokens = self.option("text_tokens", 512 if self.takes_guidance else 256)

    def within_fp16s_range(self, model: Any) -> nn.Module:
        layers = [model.x_embedder, model.context_embedder, *(one.proj_out for one in model.single_transformer_blocks)]
        for block in model.transformer_blocks:
            layers += [block.attn.to_out[0], block.attn.to_add_out, block.ff.net[-1], block.ff_context.net[-1]]
        for layer in layers:
            layer.__class__ = StreamLinear
        return model

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.get_submodule("attn") for block in self.blocks(model)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[layer] for block in model.transformer_blocks for layer in (block.ff, block.ff_context)]

    def text_encoders(self) -> list[TextEncoder]:
        clip_tokens = self.pipeline.config("text_encoder")["max_position_embeddings"]
        return [
            TextEncoder("CLIP", self.pipeline, "text_encoder", clip_tokens, _run_clip),
            TextEncoder("T5", self.pipeline, "text_encoder_2", self.text_tokens, _run_t5),
        ]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        patches = functional.pixel_unshuffle(noisy, 2)
        rows, columns = torch.meshgrid([torch.arange(n, device=noisy.device) for n in patches.shape[2:]], indexing="ij")
        guidance = given.get("guidance", torch.full_like(timestep, self.option("guidance", 1.0)))
        velocity = model(
            hidden_states=patches.flatten(2).mT.to(dtype).contiguous(),
            encoder_hidden_states=given["t5"].to(dtype),
            pooled_projections=given["clip"].to(dtype),
            timestep=timestep,
            guidance=guidance if self.takes_guidance else None,
            img_ids=torch.stack([torch.zeros_like(rows), rows, columns], dim=-1).flatten(0, 1),
            txt_ids=rows.new_zeros(given["t5"].shape[1], 3),
        ).sample
        return functional.pixel_shuffle(velocity.mT.reshape(patches.shape), 2)

    def conditions(self, trainer: LoadedModel, request: Example) -> list[Tensors]:
        guidance = torch.full((1,), float(self.guidance_scale()), device=trainer.device)
        return [trainer.batch([request]) | {"guidance": guidance}]

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        """Larger pictures spend more of their steps at high noise."""
        config, patches = scheduler.config, noise[0, 0].numel() // 4
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        shift = config.base_shift + slope * (patches - config.base_image_seq_len)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)

    def pipeline_call(self) -> dict[str, Any]:
        return super().pipeline_call() | {"max_sequence_length": self.text_tokens}


FAMILY = Flux
