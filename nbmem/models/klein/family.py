"""FLUX.2 klein: flow matching on patches of latents, conditioned on three layers of Qwen3."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.overflow import guard, widen_outputs
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.diffusion.text_encoders import Qwen, TextEncoder
from nbmem.models.diffusion.text_to_image import FlowTransformer
from nbmem.models.diffusion.vae import Vae
from nbmem.models.klein.spec import LAYOUT
from nbmem.models.model import Tensors
from nbmem.models.source import Source


class PatchVae(Vae):
    """Latents are the posterior's mode in 2x2 patches, standardized by statistics that are among the VAE's weights."""

    tile, overlap = 32, 8

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self.channels, self.pixels_per_latent = 4 * self.channels, 2 * self.pixels_per_latent

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        mode, _ = super().encode(vae, pixels, dtype).chunk(2, dim=1)
        mean, deviation = _statistics(vae.bn)
        return (functional.pixel_unshuffle(mode, 2) - mean) / deviation

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        return moments.float()

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = _statistics(vae.bn)
        latents = functional.pixel_shuffle(latents * deviation + mean, 2)
        return vae.decode(latents.to(vae.decoder.conv_in.weight.dtype)).sample


def _statistics(norm: Any) -> tuple[Tensor, Tensor]:
    return norm.running_mean.float()[:, None, None], (norm.running_var.float() + norm.eps).sqrt()[:, None, None]


class Klein(FlowTransformer):
    layout, vae_class = LAYOUT, PatchVae
    sample_guidance = 4.0
    pipeline_defaults: ClassVar = {
        "height": 1024,
        "width": 1024,
        "max_sequence_length": 512,
        "text_encoder_out_layers": [9, 18, 27],
    }

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        if self.pipeline.index.get("is_distilled"):
            if options["sample_guidance"] != "auto":
                raise InputError(f"{source.name} is distilled, so sample_guidance would have no effect. Remove it.")
            self.sample_steps, self.sample_guidance = 4, 1.0

    def within_fp16s_range(self, model: Any) -> nn.Module:
        """diffusers clips the streams instead, which changes the function."""
        branches = [(block.attn.mlp_act_fn, block.attn.to_out) for block in model.single_transformer_blocks]
        for block in model.transformer_blocks:
            branches += [(layer.act_fn, layer.linear_out) for layer in (block.ff, block.ff_context)]
            guard(block.attn.to_out[0])
            guard(block.attn.to_add_out)
        for gated, last in branches:
            widen_outputs(gated.gate_fn)
            guard(last)
        guard(model.context_embedder)
        widen_outputs(model.x_embedder)
        return model

    def latents_per_patch(self) -> int:
        return 1

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.attn for block in model.transformer_blocks]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[layer] for block in model.transformer_blocks for layer in (block.ff, block.ff_context)]

    @functools.cached_property
    def text_layers(self) -> list[int]:
        return [quarter * self.pipeline.config("text_encoder")["num_hidden_layers"] // 4 for quarter in (1, 2, 3)]

    def text_encoders(self) -> list[TextEncoder]:
        return [Qwen(self.pipeline, self.options["text_tokens"], self.text_layers, thinks=False)]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        """The padding is attended to. The timestep takes the picture's dtype, which under fp16 is therefore fp32."""
        dtype, counts = torch.float32 if dtype == torch.float16 else dtype, (*noisy.shape[2:], given["states"].shape[1])
        zero, rows, columns, words = (torch.arange(count, device=noisy.device) for count in (1, *counts))
        velocity = model(
            hidden_states=noisy.flatten(2).mT.to(dtype).contiguous(),
            encoder_hidden_states=given["states"].to(dtype),
            timestep=timestep,
            img_ids=torch.cartesian_prod(zero, rows, columns, zero),
            txt_ids=torch.cartesian_prod(zero, zero, zero, words),
        ).sample
        return velocity.mT.reshape(noisy.shape)

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        shift = compute_empirical_mu(noise[0, 0].numel(), steps)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)

    def pipeline_call(self) -> dict[str, Any]:
        text = {"max_sequence_length": self.options["text_tokens"], "text_encoder_out_layers": self.text_layers}
        return super().pipeline_call() | text


FAMILY = Klein
