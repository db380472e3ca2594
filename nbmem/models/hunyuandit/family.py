"""HunyuanDiT: velocity prediction on 2x2 patches of latents, conditioned on a bilingual BERT and on mT5."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.exporter import PipelineExporter
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.options import SampleOptions, TrainOptions
from nbmem.models.diffusion.sampler import PromptSampler
from nbmem.models.diffusion.text_encoders import Lengths, TextEncoder
from nbmem.models.diffusion.text_to_image import TextToImageTask
from nbmem.models.exporter import ExportedWeights
from nbmem.models.family import Family
from nbmem.models.hunyuandit.blank_t5 import has_t5, write_blank_t5
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.source import Source
from nbmem.settings import height_and_width

ROTARY_SIDE = 32  # In patches. Whatever a picture's size, its positions are fitted into the square of a 512 px one.
_ORIGINAL_LAYERS = {  # Inside a block, by diffusers' name. The other layers keep theirs.
    "attn1.to_q": "attn1.Wqkv",
    "attn1.to_k": "attn1.Wqkv",
    "attn1.to_v": "attn1.Wqkv",
    "attn1.to_out.0": "attn1.out_proj",
    "attn2.to_q": "attn2.q_proj",
    "attn2.to_k": "attn2.kv_proj",
    "attn2.to_v": "attn2.kv_proj",
    "attn2.to_out.0": "attn2.out_proj",
    "ff.net.0.proj": "mlp.fc1",
    "ff.net.2": "mlp.fc2",
    "norm1.linear": "default_modulation.1",
}


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    model = HunyuanModel(source, options["resolution"], wants_t5=options["t5"])
    # The network has a learned padding vector for each position, so neither length can grow.
    bert_lengths = Lengths.fixed(model.config["text_len"])
    t5_lengths = Lengths.fixed(model.config["text_len_t5"])
    run_bert, run_t5 = (functools.partial(_states_and_mask, name) for name in ("bert", "t5"))
    text_encoders = [TextEncoder("BERT", model.pipeline, "text_encoder", bert_lengths, run_bert)]
    if model.uses_t5:
        text_encoders.append(TextEncoder("T5", model.pipeline, "text_encoder_2", t5_lengths, run_t5))
    sampling = SampleOptions.read(options, steps=25, guidance=5.0)
    task = TextToImageTask(model, text_encoders, TrainOptions.read(options), sampling)
    return Family(spec, source, options, model, task, PromptSampler(task, sampling), HunyuanExporter(task))


def _states_and_mask(name: str, encoder: Any, tokens: Tensors) -> Tensors:
    return {name: encoder(**tokens)[0], f"{name}_mask": tokens["attention_mask"]}


class HunyuanModel(LatentDenoiser):
    """A transformer whose later blocks have long skips from the earlier ones. Without T5, it gets zeros instead."""

    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024, "use_resolution_binning": True}

    def __init__(self, source: Source, resolution: str, *, wants_t5: bool) -> None:
        super().__init__(source)
        height, width = height_and_width(resolution)
        if height == width:  # This becomes the exported pipeline's default size. It shapes no weight.
            self.pipeline.changes[self.component] = {"sample_size": height // self.vae.pixels_per_latent}
        self._has_t5 = has_t5(self.pipeline.index)
        self.uses_t5 = wants_t5 and self._has_t5
        if not self.uses_t5:
            self.pipeline.leave_out("text_encoder_2", "tokenizer_2")

    def network(self) -> NetworkSpec:
        return self.pipeline.network(self.component, _with_exact_timestep)

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [attention for block in model.blocks for attention in (block.attn1, block.attn2)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.ff] for block in model.blocks]

    def predict(self, network: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        count, channels, height, width = noisy.shape
        if not self.uses_t5:
            t5 = noisy.new_zeros(count, self.config["text_len_t5"], self.config["cross_attention_dim_t5"], dtype=dtype)
            given = given | {"t5": t5, "t5_mask": given["bert_mask"].new_zeros(t5.shape[:2])}
        # Only versions before 1.2 read the style and these: the original size, the target size and the crop's corner.
        zoom = self.vae.pixels_per_latent
        sizes = [torch.full_like(timestep, value) for value in (1024, 1024, height * zoom, width * zoom, 0, 0)]
        output = network(
            noisy.to(dtype),
            timestep,
            encoder_hidden_states=given["bert"].to(dtype),
            text_embedding_mask=given["bert_mask"],
            encoder_hidden_states_t5=given["t5"].to(dtype),
            text_embedding_mask_t5=given["t5_mask"],
            image_meta_size=torch.stack(sizes, dim=1),
            style=torch.zeros_like(timestep, dtype=torch.long),
            image_rotary_emb=_rotations(self.config["attention_head_dim"], height // 2, width // 2, noisy.device),
        ).sample
        return output[:, :channels]  # The rest is a variance, which diffusers' sampler discards.

    def notices(self) -> list[str]:
        if self.uses_t5:
            return []
        if not self._has_t5:
            return [f"{self.source.name} was trained without T5 and has none, so this run does without it too."]
        return [
            "T5 is off, so the model gets zeros in place of its states. It never saw that in pre-training: expect poor "
            "samples at first, and a weaker grasp of long prompts. The export does without T5 too. "
            "With `encoders=cache`, T5 costs no memory during training."
        ]

    def pipeline_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Turn off resolution binning except at 1024x1024. It would snap the size to one of the pipeline's own."""
        return call | {"use_resolution_binning": call["height"] == call["width"] == 1024}


def _with_exact_timestep(network: Any) -> nn.Module:
    """Let the network take an fp32 timestep, which bf16 would round.

    The stock network casts its timestep embedding to the timestep's dtype, which would then be fp32. The hook makes it
    use the dtype of the text's states instead.
    """

    def use_dtype_of_states(_embedding: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        _timestep, states, *_ = args
        return args, kwargs | {"hidden_dtype": states.dtype}

    network.time_extra_emb.register_forward_pre_hook(use_dtype_of_states, with_kwargs=True)
    return network


def _rotations(head_width: int, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the rotary embedding's cosines and sines, for patches that are centred in a square of `ROTARY_SIDE`."""
    from diffusers.models.embeddings import get_2d_rotary_pos_embed

    sides = [round(ROTARY_SIDE / max(rows, columns) * side) for side in (rows, columns)]
    starts = [round((ROTARY_SIDE - side) / 2) for side in sides]
    stops = [start + side for start, side in zip(starts, sides, strict=True)]
    return get_2d_rotary_pos_embed(head_width, (starts, stops), (rows, columns), device=device, output_type="pt")


class HunyuanExporter(PipelineExporter):
    model: HunyuanModel

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        super().export(folder, weights)
        if not self.model.uses_t5:
            write_blank_t5(folder, self.model.config["cross_attention_dim_t5"])

    def comfyui_layer(self, name: str) -> str | None:
        found = re.fullmatch(r"(blocks\.\d+)\.(.+)", name)
        if not found:
            return None
        block, layer = found.groups()
        return f"{block}.{_ORIGINAL_LAYERS.get(layer, layer)}"
