"""HunyuanDiT: velocity prediction on latents, conditioned on a bilingual BERT and on mT5."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.catalog import FamilySpec
from nbmem.models.diffusion.pipeline import write_json
from nbmem.models.diffusion.spec import INDEX
from nbmem.models.diffusion.text_encoders import TextEncoder
from nbmem.models.diffusion.text_to_image import TextToImage
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec, Tensors
from nbmem.models.source import Source

_ROTARY_SIDE = 32  # Whatever a picture's size, its positions are fitted into the square of a 512 px one.
_BLANK_TOKENIZER = "PreTrainedTokenizerFast"
_ORIGINAL_LAYERS = {  # In a block, by diffusers' name.
    **dict.fromkeys(("attn1.to_q", "attn1.to_k", "attn1.to_v"), "attn1.Wqkv"),
    **dict.fromkeys(("attn2.to_k", "attn2.to_v"), "attn2.kv_proj"),
    **{"attn2.to_q": "attn2.q_proj", "attn1.to_out.0": "attn1.out_proj", "attn2.to_out.0": "attn2.out_proj"},
    **{"ff.net.0.proj": "mlp.fc1", "ff.net.2": "mlp.fc2", "norm1.linear": "default_modulation.1"},
}
_NO_T5 = (
    "T5 is off, so the model gets zeros in place of its states. It never saw that in pre-training: expect poor "
    "samples at first, and a weaker grasp of long prompts. The export does without T5 too. "
    "With encoders=cache, T5 costs no memory during training and changes nothing."
)


def _with_exact_timestep(model: Any) -> nn.Module:
    """The model takes its activations' dtype from the timestep, which bf16 would round. T5's states tell it too."""
    model.time_extra_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"hidden_dtype": args[1].dtype}), with_kwargs=True
    )
    return model


def _run_masked(name: str, encoder: Any, tokens: Tensors) -> Tensors:
    return {name: encoder(**tokens)[0], f"{name}_mask": tokens["attention_mask"]}


def _write_blank_t5(folder: Path, width: int) -> None:
    """The stock pipeline cannot run without a T5. This one reads nothing, and gives the zeros that training gave."""
    from tokenizers import Regex, Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast, T5Config, T5EncoderModel

    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer.normalizer = normalizers.Replace(Regex(r"[\s\S]"), "")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / "tokenizer_2")
    t5 = T5EncoderModel(T5Config(vocab_size=1, d_model=width, num_layers=0))
    nn.init.zeros_(t5.shared.weight)
    t5.save_pretrained(folder / "text_encoder_2")
    classes = {"text_encoder_2": "T5EncoderModel", "tokenizer_2": _BLANK_TOKENIZER}
    index = json.loads((folder / INDEX).read_bytes())
    write_json(folder / INDEX, index | {component: ["transformers", name] for component, name in classes.items()})


def _rotary_angles(head_width: int, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
    from diffusers.models.embeddings import get_2d_rotary_pos_embed

    sides = [round(_ROTARY_SIDE / max(rows, columns) * side) for side in (rows, columns)]
    starts = [round((_ROTARY_SIDE - side) / 2) for side in sides]
    stops = [start + side for start, side in zip(starts, sides, strict=True)]
    return get_2d_rotary_pos_embed(head_width, (starts, stops), (rows, columns), device=device, output_type="pt")


class HunyuanDiT(TextToImage):
    sample_guidance = 5.0
    pipeline_defaults: ClassVar = {"height": 1024, "width": 1024, "use_resolution_binning": True}

    def __init__(self, entry: FamilySpec, source: Source, options: Mapping[str, Any]) -> None:
        super().__init__(entry, source, options)
        if self.size[0] == self.size[1]:  # The pipeline's default size. It shapes no weight.
            self.pipeline.changes[self.trained] = {"sample_size": self.size[0] // self.vae.pixels_per_latent}
        if not options["t5"]:
            self.pipeline.leave_out("text_encoder_2", "tokenizer_2")
        elif self.pipeline.index.get("tokenizer_2") in ([None, None], ["transformers", _BLANK_TOKENIZER]):
            raise InputError(f"{source.name} was trained without T5, and has none. Set t5 to false (--no-t5).")

    def network(self) -> NetworkSpec:
        return self.pipeline.part(self.trained, _with_exact_timestep)

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        return [layer for block in model.blocks for layer in (block.attn1, block.attn2)]

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        return [[block.ff] for block in model.blocks]

    def text_encoders(self) -> list[TextEncoder]:
        lengths = self.config["text_len"], self.config["text_len_t5"]
        bert = TextEncoder("BERT", self.pipeline, "text_encoder", lengths[0], functools.partial(_run_masked, "bert"))
        t5 = TextEncoder("T5", self.pipeline, "text_encoder_2", lengths[1], functools.partial(_run_masked, "t5"))
        return [bert, t5] if self.options["t5"] else [bert]

    def run_network(self, model: Any, noisy: Tensor, timestep: Tensor, given: Tensors, dtype: torch.dtype) -> Tensor:
        count, channels, height, width = noisy.shape
        if not self.options["t5"]:
            t5 = noisy.new_zeros(count, self.config["text_len_t5"], self.config["cross_attention_dim_t5"], dtype=dtype)
            given = given | {"t5": t5, "t5_mask": given["bert_mask"].new_zeros(t5.shape[:2])}
        # Only versions before 1.2 read the style and these: the original size, the target size and the crop.
        zoom = self.vae.pixels_per_latent
        sizes = [torch.full_like(timestep, value) for value in (1024, 1024, height * zoom, width * zoom, 0, 0)]
        output = model(
            noisy.to(dtype),
            timestep,
            encoder_hidden_states=given["bert"].to(dtype),
            text_embedding_mask=given["bert_mask"],
            encoder_hidden_states_t5=given["t5"].to(dtype),
            text_embedding_mask_t5=given["t5_mask"],
            image_meta_size=torch.stack(sizes, dim=1),
            style=torch.zeros_like(timestep, dtype=torch.long),
            image_rotary_emb=_rotary_angles(self.config["attention_head_dim"], height // 2, width // 2, noisy.device),
        ).sample
        return output[:, :channels]  # The rest is a variance, which diffusers' sampler discards.

    def data_notices(self, examples: Sequence[Example]) -> list[str]:
        return super().data_notices(examples) + ([] if self.options["t5"] else [_NO_T5])

    def pipeline_call(self) -> dict[str, Any]:
        """The pipeline would snap any other size to one from a list of its own."""
        call = super().pipeline_call()
        return call | {"use_resolution_binning": call["height"] == call["width"] == 1024}

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        super().export(folder, weights)
        if not self.options["t5"]:
            _write_blank_t5(folder, self.config["cross_attention_dim_t5"])

    def comfyui_layer(self, name: str) -> str | None:
        found = re.fullmatch(r"(blocks\.\d+\.)(.+)", name)
        return found[1] + _ORIGINAL_LAYERS.get(found[2], found[2]) if found else None


FAMILY = HunyuanDiT
