"""Z-Image: flow matching on one sequence of patches and of Qwen3's states."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.flow_transformer import FlowTransformer, TransformerExporter
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.original_names import qwen_at
from nbmem.models.diffusion.overflow import guard, guard_attention, widen_outputs, widened
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_encoders import Lengths, Qwen
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.models.source import Source
from nbmem.models.zimage.spec import LAYOUT
from nbmem.models.zimage.transformer import PATCH_KEY, BatchedZImage, rounded_up

TEMPLATE_TOKENS = 8  # How many tokens Qwen3's chat template puts around a caption.


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = ZImageModel(source)
    if "turbo" in Path(source.name).name.lower():  # Only the name tells: Turbo has the base model's shapes and config.
        sampling = SampleOptions.read(options, steps=9, guidance=0.0)
    else:
        sampling = SampleOptions.read(options, steps=28, guidance=4.0)
    sampling = replace(sampling, guidance=1 + sampling.guidance)  # The stock pipeline's scale counts from 0.
    last_but_one = model.pipeline.config("text_encoder")["num_hidden_layers"] - 1
    qwen = UnpaddedQwen(model.pipeline, Lengths(padded=512, most=1024), [last_but_one], thinks=True)
    task = TextToImageTask(model, [qwen], TrainOptions.read(options), sampling)
    return Family(spec, source, options, model, task, PromptSampler(task, sampling), ZImageExporter(task))


class UnpaddedQwen(Qwen):
    """Keeps a caption's padding only up to the next multiple of 32, because Z-Image masks the rest."""

    def tokens(self, text: str) -> Tensors:
        tokens = super().tokens(text)
        length = rounded_up(int(tokens["attention_mask"].sum()))
        return {name: tensor[:length] for name, tensor in tokens.items()}

    def most_positions(self, captions: Sequence[str]) -> int:
        padded = super().most_positions(captions)
        if not captions:
            return padded
        most_bytes = max(len(text.encode()) for text in captions)  # No token is shorter than a byte.
        return min(padded, rounded_up(most_bytes + TEMPLATE_TOKENS))


class ZImageModel(FlowTransformer):
    """Z-Image's transformer: a few blocks for the picture alone and for the text alone, then the main ones for both."""

    layout = LAYOUT
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024, "max_sequence_length": 512}
    text_encoders_in_file: ClassVar = {"text_encoder": qwen_at("text_encoders.qwen3_4b.transformer.")}

    def build(self) -> nn.Module:
        return BatchedZImage.from_config(self.config)

    def guard(self, network: Any) -> None:
        """Guard each branch. Its output can exceed fp16's range before the norm that ends the branch."""
        widen_outputs(network.all_x_embedder[PATCH_KEY], network.cap_embedder)
        for block in self.blocks(network):
            guard_attention(block.get_submodule("attention.to_v"), block.get_submodule("attention.to_out.0"))
            guard(block.get_submodule("feed_forward.w3"))
            guard(block.get_submodule("feed_forward.w2"))

    def blocks(self, model: Any) -> list[nn.Module]:
        return [*model.noise_refiner, *model.context_refiner, *model.layers]

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [block.get_submodule("attention") for block in self.blocks(model)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.get_submodule("feed_forward")] for block in self.blocks(model)]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        states = given["states"].to(widened(dtype))  # They may exceed fp16's range until the first norm.
        # Z-Image's time runs from the noise to the picture, so its velocity points the other way too.
        return -network(noisy.to(dtype), 1 - timestep, states, given["lengths"])

    def set_timesteps(self, scheduler: Any, steps: int, noise: Tensor) -> None:
        scheduler.set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist())


class ZImageExporter(TransformerExporter):
    def kohya_layer(self, name: str) -> str | None:
        """Return the layer's own name, because kohya's trainer keeps Z-Image's queries, keys and values apart."""
        return name
