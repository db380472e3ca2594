"""Stable Diffusion as one file, with its VAE and text encoders, in the original layout that ComfyUI loads."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.tensor_files import Spec, TensorFile, write_tensors
from nbmem.models.diffusion.pipeline import Pipeline, current_name
from nbmem.models.diffusion.unet import original_place
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec, Stored
from nbmem.models.sd.spec import UNET, VAE
from nbmem.models.source import Source

# Each table has patterns over diffusers' names, and what they become.
_UNET = {
    r"^time_embedding\.linear_1": "time_embed.0",
    r"^time_embedding\.linear_2": "time_embed.2",
    r"^add_embedding\.linear_1": "label_emb.0.0",
    r"^add_embedding\.linear_2": "label_emb.0.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
}
_RESIDUAL_BLOCK = {
    r"^norm1": "in_layers.0",
    r"^conv1": "in_layers.2",
    r"^norm2": "out_layers.0",
    r"^conv2": "out_layers.3",
    r"^time_emb_proj": "emb_layers.1",
    r"^conv_shortcut": "skip_connection",
}
_VAE = {
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
    r"(down|up)_blocks": r"\1",
    r"resnets": "block",
    r"(down|up)samplers\.0": r"\1sample",
}
_OPEN_CLIP = {
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.": "",
    r"encoder\.layers": "transformer.resblocks",
    r"final_layer_norm": "ln_final",
    r"layer_norm": "ln_",
    r"self_attn\.[qkv]_proj\.": "attn.in_proj_",
    r"self_attn": "attn",
    r"fc1": "c_fc",
    r"fc2": "c_proj",
    r"text_projection\.weight": "text_projection",
}


class Original(NamedTuple):
    key: str
    third: int | None = None  # Of a fused projection of queries, keys and values.
    is_transposed: bool = False
    is_convolution: bool = False  # A linear layer here, and a 1x1 convolution there.


def _renamed(name: str, table: Mapping[str, str]) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name


def unet_name(name: str, config: dict[str, Any]) -> str:
    place = original_place(name, config)
    return f"{place[0]}.{_renamed(place[1], _RESIDUAL_BLOCK)}" if place else _renamed(name, _UNET)


class Checkpoint(Pipeline):
    """A pipeline whose weights may all be in `source.file`. `encoders` are the prefixes of its text encoders there."""

    def __init__(self, source: Source, encoders: Sequence[str]) -> None:
        super().__init__(source)
        self._prefixes = dict(zip(("text_encoder", "text_encoder_2"), encoders, strict=False))

    def part(
        self, component: str, adapt: Callable[[Any], nn.Module] = lambda built: built, **fields: Any
    ) -> NetworkSpec:
        part = super().part(component, adapt, **fields)
        if not (file := self.source.file):
            return part
        return replace(
            part, weight_files=lambda: [file], rename=str, convert=functools.partial(self._convert, component)
        )

    def export_frozen(self, component: str, target: Path) -> None:
        if self.source.file:
            _write(target / self.weights_name(component), self._frozen(component))
        else:
            super().export_frozen(component, target)

    def write(self, file: Path, unet: ExportedWeights, markers: Sequence[str], in_fp16: bool) -> None:
        components = {name: self._frozen(name) for name in ("vae", *self._prefixes)}
        components["unet"] = {name: (unet.spec(name), functools.partial(unet.read, name)) for name in unet.names}
        pieces: dict[str, list[tuple[Original, Stored]]] = {}
        for component, tensors in components.items():
            for name, stored in tensors.items():
                pieces.setdefault((original := self._original(component, name)).key, []).append((original, stored))
        joined = {
            key: _joined(sorted(some, key=lambda one: one[0].third or 0), in_fp16) for key, some in pieces.items()
        }
        _write(file, joined | dict.fromkeys(markers, ((torch.float32, (0,)), lambda: torch.zeros(0))))

    @functools.cached_property
    def _configs(self) -> dict[str, dict[str, Any]]:
        return {component: self.config(component) for component in ("unet", "vae")}

    def _original(self, component: str, name: str) -> Original:
        if component == "unet":
            return Original(UNET + unet_name(name, self._configs["unet"]))
        if component == "vae":
            last = len(self._configs["vae"]["block_out_channels"]) - 1  # The decoder's stages count the other way.
            key = _renamed(re.sub(r"(?<=up_blocks\.)\d+", lambda stage: str(last - int(stage[0])), name), _VAE)
            return Original(VAE + key, is_convolution=bool(re.search(r"\.to_.*weight", name)))
        name, prefix = name.removeprefix("text_model."), self._prefixes[component]
        if component == "text_encoder":
            return Original(f"{prefix}text_model.{name}")
        fused = re.search(r"\.([qkv])_proj", name)
        return Original(
            prefix + _renamed(name, _OPEN_CLIP), "qkv".index(fused[1]) if fused else None, "projection" in name
        )

    def _convert(self, component: str, stored: Mapping[str, Stored], shapes: Mapping[str, Any]) -> dict[str, Stored]:
        """Nothing is read until it is asked for. What is missing, or of another size, is refused then."""

        def read(original: Original) -> Tensor:
            tensor = stored[original.key][1]()
            tensor = tensor if original.third is None else tensor.chunk(3)[original.third].clone()
            return (
                tensor.T.contiguous()
                if original.is_transposed
                else tensor.flatten(1)
                if original.is_convolution
                else tensor
            )

        converted: dict[str, Stored] = {}
        for name in shapes:
            original = self._original(component, name)
            if original.is_transposed and f"{original.key}.weight" in stored:  # As ComfyUI itself saves it.
                original = Original(f"{original.key}.weight")
            if original.key in stored:
                dtype, (rows, *rest) = stored[original.key][0]
                shape = [rows if original.third is None else rows // 3, *rest[: 1 if original.is_convolution else None]]
                converted[name] = (
                    (dtype, shape[:: -1 if original.is_transposed else 1]),
                    functools.partial(read, original),
                )
        return converted

    def _frozen(self, component: str) -> dict[str, Stored]:
        """Under the names that diffusers' released files have."""
        with torch.device("meta"):
            shapes = {name: weight.shape for name, weight in self.build(component).named_parameters()}
        if component == "text_encoder":
            shapes = {f"text_model.{name.removeprefix('text_model.')}": shape for name, shape in shapes.items()}
        files = map(TensorFile, [self.source.file] if self.source.file else self.weight_files(component))
        stored: dict[str, Stored] = {
            key: (spec, functools.partial(file.read, key)) for file in files for key, spec in file.specs.items()
        }
        if self.source.file:
            stored = self._convert(component, stored, shapes)
        found = {current_name(key).removeprefix("text_model."): tensor for key, tensor in stored.items()}
        for name in (name for name in shapes if name.removeprefix("text_model.") not in found):
            raise InputError(f"The {component} weights of {self.source.name} lack {name}. Use a complete set.")
        return {name: found[name.removeprefix("text_model.")] for name in shapes}


def _joined(pieces: Sequence[tuple[Original, Stored]], in_fp16: bool) -> Stored:
    original, ((dtype, shape), _) = pieces[0]
    shape = [len(pieces) * shape[0], *shape[1:], *[1, 1] * original.is_convolution]
    spec: Spec = torch.float16 if in_fp16 else dtype, shape[:: -1 if original.is_transposed else 1]

    def read() -> Tensor:
        tensor = torch.cat([stored[1]() for _, stored in pieces])
        return tensor.T if original.is_transposed else tensor

    return spec, read


def _write(file: Path, tensors: Mapping[str, Stored]) -> None:
    write_tensors(file, {name: spec for name, (spec, _) in tensors.items()}, lambda name: tensors[name][1]())
