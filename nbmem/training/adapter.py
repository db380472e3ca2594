"""A LoRA adapter as a file: from a run, or the nearest one to a full fine-tune; for peft, diffusers and ComfyUI."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile
from nbmem.models.family import Family
from nbmem.techniques.lora import DOWN, UP

PEFT_FILE, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
DIFFUSERS_FILE, COMFYUI_FILE = "pytorch_lora_weights.safetensors", "comfyui.safetensors"
_KEY = re.compile(rf"(?:base_model\.model\.|transformer\.|unet\.)(.+)\.({DOWN}|{UP})\.weight")
_SPARE_DIRECTIONS, _POWER_ITERATIONS = 16, 4  # Of the randomized SVD. A whole one takes minutes for a large layer.


@dataclass(frozen=True)
class Adapter:
    factors: dict[str, tuple[Tensor, Tensor]]  # A and B, by the layer's name.
    scale: float  # alpha / rank.

    @classmethod
    def of_checkpoint(cls, files: Sequence[Path], scale: float) -> Self:
        """Where two of the files hold a tensor, the later one counts."""
        found = {name: file for file in map(TensorFile, files) for name in file.specs}
        layers = [name.removesuffix(f".{DOWN}") for name in found if name.endswith(DOWN)]
        pairs = ((f"{layer}.{DOWN}", f"{layer}.{UP}") for layer in layers)
        factors = ((found[down].read(down), found[up].read(up)) for down, up in pairs)
        return cls(dict(zip(layers, factors, strict=True)), scale)

    @classmethod
    def nearest(cls, change_of: Callable[[str], Tensor], layers: Iterable[str], rank: int) -> Self:
        """By least squares, layer by layer: the largest singular values of each change, shared between A and B."""
        factors = {}
        for layer in layers:
            change = change_of(layer)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                directions = min(rank + _SPARE_DIRECTIONS, *change.shape)
                left, sizes, right = torch.svd_lowrank(change, directions, _POWER_ITERATIONS)
            # A layer narrower than the rank gets zeros, because loaders expect one rank throughout.
            down, up = (nn.functional.pad(side * sizes.sqrt(), (0, rank - directions)) for side in (right, left))
            factors[layer] = down.T.contiguous(), up.contiguous()
        return cls(factors, 1.0)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """A file or a folder in peft's or diffusers' layout. None if it is a file of other tensors."""
        if path.is_dir():
            if not (files := [path / name for name in (PEFT_FILE, DIFFUSERS_FILE) if (path / name).is_file()]):
                raise InputError(f"{path} holds no {PEFT_FILE} or {DIFFUSERS_FILE}. Name an adapter's folder or file.")
            path = files[0]
        file = TensorFile(path)
        if not any("lora" in name for name in file.specs):
            return None
        found = {match.groups(): name for name in file.specs if (match := _KEY.fullmatch(name))}
        whole = {name for (layer, _), name in found.items() if {(layer, DOWN), (layer, UP)} <= found.keys()}
        if other := min(file.specs.keys() - whole, default=None):
            raise InputError(f"{path} holds {other}, so it is no plain LoRA of peft or diffusers. Merge it there.")
        factors = {layer: (file.read(found[layer, DOWN]), file.read(found[layer, UP])) for layer, _ in found}
        return cls(factors, _stated_scale(file))

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """Rounded to the weight's dtype, as peft's merge is."""
        if not name.endswith(".weight") or (layer := name.removesuffix(".weight")) not in self.factors:
            return weight
        down, up = self.factors[layer]
        return torch.addmm(weight.float(), up.float(), down.float(), alpha=self.scale).to(weight.dtype)

    def check(self, shapes: Mapping[str, Sequence[int]], model: str) -> None:
        for layer, (down, up) in self.factors.items():
            if tuple(shapes.get(f"{layer}.weight", ())) != (len(up), *down.shape[1:]) or down.ndim != 2:
                raise InputError(f"{model} has no linear layer {layer} of the adapter's size. Name its base model.")

    def write_as_checkpoint(self, file: Path) -> None:
        save_file(_named(self.factors, "{}.{}", self.scale), file)

    def write(self, folder: Path, family: Family, model: nn.Module) -> None:
        """ComfyUI takes alpha only from tensors that diffusers misreads, so outside peft the scale is part of B."""
        metadata = {"format": "pt"}
        if component := family.exporter.lora_component:
            save_file(_named(self.factors, component + ".{}.{}.weight", self.scale), folder / DIFFUSERS_FILE, metadata)
        else:
            save_file(_named(self.factors, "base_model.model.{}.{}.weight", 1.0), folder / PEFT_FILE, metadata)
            (folder / PEFT_CONFIG).write_text(json.dumps(self._peft_config(family), indent=2))
        if fused := self._as_comfyui_has_them(family, model):
            save_file(_named(fused, "diffusion_model.{}.{}.weight", self.scale), folder / COMFYUI_FILE, metadata)

    def _peft_config(self, family: Family) -> dict[str, Any]:
        rank = len(next(iter(self.factors.values()))[0])
        return {
            "peft_type": "LORA",
            "task_type": family.exporter.peft_task,
            "base_model_name_or_path": family.source.hub_id or family.source.name,
            "r": rank,
            "lora_alpha": self.scale * rank,
            "target_modules": list(self.factors),
        }

    def _as_comfyui_has_them(self, family: Family, model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
        """Layers that are one there, such as q, k and v, make one adapter of their ranks together."""
        parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and (original := family.exporter.comfyui_layer(name)):
                unchanged = torch.zeros(0, layer.in_features), torch.zeros(layer.out_features, 0)
                down, up = self.factors.get(name, unchanged)
                parts.setdefault(original, []).append((down.float(), up.float()))
        downs = {name: torch.cat([down for down, _ in some]) for name, some in parts.items()}
        return {
            name: (down, torch.block_diag(*(up for _, up in parts[name]))) for name, down in downs.items() if len(down)
        }


def _named(factors: Mapping[str, tuple[Tensor, Tensor]], key: str, scale: float) -> dict[str, Tensor]:
    downs = {key.format(layer, DOWN): down for layer, (down, _) in factors.items()}
    return downs | {key.format(layer, UP): up * scale for layer, (_, up) in factors.items()}


def _stated_scale(file: TensorFile) -> float:
    """peft keeps its settings beside the file, and diffusers in the header, if at all."""
    text = file.metadata.get("lora_adapter_metadata", "{}")
    if any(name.startswith("base_model.") for name in file.specs):
        if not (beside := file.path.with_name(PEFT_CONFIG)).is_file():
            raise InputError(f"{file.path} needs the {PEFT_CONFIG} that came with it. Put that beside it.")
        text = beside.read_text(encoding="utf-8")
    try:
        config = {key.rpartition(".")[2]: value for key, value in json.loads(text).items()}
        rank = config.get("r", 1)
        scale = config.get("lora_alpha", rank) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (ValueError, TypeError, AttributeError, ZeroDivisionError):
        raise InputError(f"The settings of the adapter {file.path} are damaged. Copy it again.") from None
    if config.get("rank_pattern") or config.get("alpha_pattern") or config.get("fan_in_fan_out"):
        raise InputError(f"The layers of {file.path} have settings of their own. Merge it with peft.")
    return scale
