"""Flux: flow matching on 2x2 patches of latents, conditioned on T5's states and on CLIP's pooled output."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.data.pictures import Picture
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.flow_transformer import FlowTransformer, TransformerExporter
from nbmem.models.diffusion.options import SampleOptions, TrainOptions, unless_auto
from nbmem.models.diffusion.original_names import clip_at, t5_at
from nbmem.models.diffusion.overflow import guard_with_bias
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_encoders import Lengths, TextEncoder
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.family import Family
from nbmem.models.flux.layout import LAYOUT, architecture
from nbmem.models.flux.spec import MOST_TEXT_TOKENS
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.source import Source


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = FluxModel(source, training_guidance=unless_auto(options["guidance"], 1.0))
    if model.takes_guidance:  # dev.
        steps, text_tokens = 28, 512
    else:  # schnell.
        steps, text_tokens = 4, 256
        for name in ("guidance", "sample_guidance"):
            if options[name] != "auto":
                message = f"{source.name} has no guidance input, so `{name}` would have no effect. Remove it."
                raise InputError(message, setting=name)

    clip_lengths = Lengths.fixed(model.pipeline.config("text_encoder")["max_position_embeddings"])
    t5_lengths = Lengths.from_option(options["text_tokens"], default=text_tokens, most=MOST_TEXT_TOKENS)
    text_encoders = [
        TextEncoder("CLIP", model.pipeline, "text_encoder", clip_lengths, _clip_summary),
        TextEncoder("T5", model.pipeline, "text_encoder_2", t5_lengths, _t5_states),
    ]
    sampling = SampleOptions.read(options, steps=steps, guidance=3.5, classifier_free=False)
    task = TextToImageTask(model, text_encoders, TrainOptions.read(options), sampling)
    return Family(spec, source, options, model, task, FluxSampler(task, sampling), TransformerExporter(task))


def _clip_summary(clip: Any, tokens: Tensors) -> Tensors:
    return {"clip": clip(tokens["input_ids"]).pooler_output}


def _t5_states(t5: Any, tokens: Tensors) -> Tensors:
    """Run T5 with no mask, because Flux was trained to attend to the padding."""
    return {"t5": t5(tokens["input_ids"])[0]}


class FluxModel(FlowTransformer):
    """Flux's transformer: two-stream blocks, with separate weights for picture and text, then single-stream blocks."""

    layout = LAYOUT
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024, "max_sequence_length": 512}
    text_encoders_in_file: ClassVar = {
        "text_encoder": clip_at("text_encoders.clip_l.transformer."),
        "text_encoder_2": t5_at("text_encoders.t5xxl.transformer."),
    }

    def __init__(self, source: Source, training_guidance: float) -> None:
        super().__init__(source)
        if source.file:
            self.pipeline.changes[self.component] = architecture(source.file)
        self.takes_guidance = self.config.get("guidance_embeds", False)
        self.training_guidance = training_guidance

    def guard(self, network: Any) -> None:
        """Guard every layer that writes to a residual stream."""
        guard_with_bias(network, "x_embedder", "context_embedder")
        for block in network.transformer_blocks:
            guard_with_bias(block, "attn.to_out.0", "attn.to_add_out", "ff.net.2", "ff_context.net.2")
        for block in network.single_transformer_blocks:
            guard_with_bias(block, "proj_out")

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.get_submodule("attn") for block in self.blocks(model)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[layer] for block in model.transformer_blocks for layer in (block.ff, block.ff_context)]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        patches = functional.pixel_unshuffle(noisy, 2)
        sides = [torch.arange(count, device=noisy.device) for count in patches.shape[2:]]
        rows, columns = torch.meshgrid(sides, indexing="ij")
        guidance = None
        if self.takes_guidance:  # `FluxSampler` puts its own scale in `given`.
            guidance = given.get("guidance", torch.full_like(timestep, self.training_guidance))
        velocity = network(
            hidden_states=patches.flatten(2).mT.to(dtype).contiguous(),
            encoder_hidden_states=given["t5"].to(dtype),
            pooled_projections=given["clip"].to(dtype),
            timestep=timestep,
            guidance=guidance,
            # A patch's position is (0, row, column), and every word's is (0, 0, 0).
            img_ids=torch.stack([torch.zeros_like(rows), rows, columns], dim=-1).flatten(0, 1),
            txt_ids=rows.new_zeros(given["t5"].shape[1], 3),
        ).sample
        return functional.pixel_shuffle(velocity.mT.reshape(patches.shape), 2)

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        """Shift the schedule linearly with the number of patches, so that larger pictures stay longer at high noise."""
        config = scheduler.config
        patches = noise[0, 0].numel() // 4
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        shift = config.base_shift + slope * (patches - config.base_image_seq_len)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)


class FluxSampler(PromptSampler):
    def conditions(self, trainer: LoadedModel, request: Picture) -> list[Tensors]:
        """Return one condition, with the guidance scale as an input of the network."""
        guidance = torch.full((1,), float(self.options.guidance), device=trainer.device)
        return [trainer.batch([request]) | {"guidance": guidance}]
