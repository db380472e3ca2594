"""FLUX.2 klein: flow matching on 2x2 patches of latents, conditioned on three layers of Qwen3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.flow_transformer import FlowTransformer, TransformerExporter
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.original_names import qwen_at
from nbmem.models.diffusion.overflow import WideSwiGLU, guard, widen_outputs, widened
from nbmem.models.diffusion.pipeline import Pipeline
from nbmem.models.diffusion.text_encoders import Lengths, Qwen
from nbmem.models.diffusion.vae import Vae
from nbmem.models.family import Family
from nbmem.models.klein.sampler import EditSampler
from nbmem.models.klein.spec import LAYOUT, MOST_TEXT_TOKENS
from nbmem.models.klein.task import EditTask, controls_in
from nbmem.models.model import Tensors
from nbmem.models.source import Source

# A position is (picture, row, column, word). The noisy picture is number 0, and its control pictures 10, 20 and so on.
CONTROL_SPACING = 10


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = KleinModel(source)
    if not model.pipeline.index.get("is_distilled"):
        sampling = SampleOptions.read(options, steps=25, guidance=4.0)
    elif options["sample_guidance"] == "auto":
        sampling = SampleOptions.read(options, steps=4, guidance=1.0)
    else:
        message = f"{source.name} is distilled, so `sample_guidance` would have no effect. Remove it."
        raise InputError(message, setting="sample_guidance")
    lengths = Lengths.from_option(options["text_tokens"], default=512, most=MOST_TEXT_TOKENS)
    qwen = Qwen(model.pipeline, lengths, model.text_layers(), thinks=False)
    task = EditTask(model, [qwen], TrainOptions.read(options), sampling)
    task.expects_edits = bool(options["control"])
    return Family(spec, source, options, model, task, EditSampler(task, sampling), TransformerExporter(task))


class PatchVae(Vae):
    """FLUX.2's VAE. Its latents are the posterior's mode in 2x2 patches, standardized by the VAE's own batch norm."""

    tile_side = 32
    tile_overlap = 8

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self.channels *= 4
        self.pixels_per_latent *= 2

    def encode(self, vae: Any, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        mode, _ = super().encode(vae, pixels, dtype).chunk(2, dim=1)
        mean, deviation = _statistics(vae.bn)
        return (functional.pixel_unshuffle(mode, 2) - mean) / deviation

    def latents(self, moments: Tensor, noise: Tensor) -> Tensor:
        """Return what `encode` made, which is the finished latents. Nothing is drawn from the posterior."""
        return moments.float()

    def decode_tile(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = _statistics(vae.bn)
        latents = functional.pixel_shuffle(latents * deviation + mean, 2)
        return vae.decode(latents.to(vae.decoder.conv_in.weight.dtype)).sample


def _statistics(norm: Any) -> tuple[Tensor, Tensor]:
    """Return a batch norm's mean and standard deviation, shaped to broadcast over a picture."""
    mean = norm.running_mean.float()
    deviation = (norm.running_var.float() + norm.eps).sqrt()
    return mean[:, None, None], deviation[:, None, None]


class KleinModel(FlowTransformer):
    """klein's transformer: two-stream blocks, with separate weights for picture and text, then single-stream blocks."""

    layout = LAYOUT
    vae_class = PatchVae
    pipeline_defaults: ClassVar = {
        "height": 1024,
        "width": 1024,
        "max_sequence_length": 512,
        "text_encoder_out_layers": [9, 18, 27],
    }
    text_encoders_in_file: ClassVar = {"text_encoder": qwen_at("text_encoders.qwen3_4b.transformer.")}

    def text_layers(self) -> list[int]:
        """Return after how many layers Qwen3's states are taken: at each quarter of its depth."""
        depth = self.pipeline.config("text_encoder")["num_hidden_layers"]
        return [quarter * depth // 4 for quarter in (1, 2, 3)]

    def guard(self, network: Any) -> None:
        """Guard every layer that writes to a residual stream, and form the gated products before them in fp32."""
        widen_outputs(network.x_embedder)
        guard(network.context_embedder)
        for block in network.transformer_blocks:
            guard(block.attn.to_out[0])
            guard(block.attn.to_add_out)
            for feed_forward in (block.ff, block.ff_context):
                feed_forward.act_fn = WideSwiGLU()
                guard(feed_forward.linear_out)
        for block in network.single_transformer_blocks:
            block.attn.mlp_act_fn = WideSwiGLU()
            guard(block.attn.to_out)

    def latents_per_patch(self) -> int:
        return 1  # `PatchVae` has made the patches already.

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.attn for block in model.transformer_blocks]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[layer] for block in model.transformer_blocks for layer in (block.ff, block.ff_context)]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        # The network casts the timestep to the picture's dtype, and Qwen3's states may exceed fp16's range.
        dtype = widened(dtype)
        pictures = [noisy, *controls_in(given)]
        zero, words = (torch.arange(count, device=noisy.device) for count in (1, given["states"].shape[1]))
        positions = []
        for index, picture in enumerate(pictures):
            rows, columns = (torch.arange(count, device=noisy.device) for count in picture.shape[2:])
            positions.append(torch.cartesian_prod(zero + CONTROL_SPACING * index, rows, columns, zero))
        velocity = network(
            hidden_states=torch.cat([picture.flatten(2).mT.to(dtype) for picture in pictures], dim=1).contiguous(),
            encoder_hidden_states=given["states"].to(dtype),
            timestep=timestep,
            img_ids=torch.cat(positions),
            txt_ids=torch.cartesian_prod(zero, zero, zero, words),
        ).sample
        return velocity[:, : len(positions[0])].mT.reshape(noisy.shape)

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        shift = compute_empirical_mu(noise[0, 0].numel(), steps)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)

    def pipeline_call(self, call: dict[str, Any]) -> dict[str, Any]:
        return call | {"text_encoder_out_layers": self.text_layers()}
