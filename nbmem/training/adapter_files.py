"""An adapter's folder: the files that peft, diffusers, ComfyUI and kohya's users' tools load.

All hold the same factors, under other names. Not every loader obeys a scale (alpha / rank) that a file states. So only
peft's config states the real one. In the other files the scale is multiplied into B, and the stated scale is 1.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.models.exporter import Exporter
from nbmem.runs.own_files import ADAPTER_CONFIG
from nbmem.techniques import lora
from nbmem.techniques.lora import DOWN, UP
from nbmem.training.adapter import Adapter, Factors, Rows, named_factors

PEFT_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
COMFYUI_FILE = "comfyui.safetensors"
KOHYA_FILE = "kohya.safetensors"
ADAPTER_FILES = PEFT_FILE, ADAPTER_CONFIG, DIFFUSERS_FILE, COMFYUI_FILE, KOHYA_FILE

_PEFT_PREFIX = "base_model.model."
_PEFT_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows' whole values.
_DOWN_KEY = re.compile(rf"(?P<prefix>base_model\.model\.|transformer\.|unet\.)(?P<layer>.+)\.{DOWN}\.weight")


def write_adapter(
    folder: Path, adapter: Adapter, model: nn.Module, exporter: Exporter, metadata: Mapping[str, str]
) -> None:
    """Write every file that this family's adapters are loaded from. `model` may be on `meta`."""

    def write(name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        specs = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
        write_tensors(folder / name, specs, tensors.__getitem__, metadata={**metadata, **exporter.adapter_metadata()})

    if exporter.lora_component:
        write(DIFFUSERS_FILE, _with_peft_names(adapter.factors, f"{exporter.lora_component}.", adapter.scale))
    else:
        rows = {_PEFT_PREFIX + layer + _PEFT_ROWS_SUFFIX: values for layer, (_, values) in adapter.rows.items()}
        write(PEFT_FILE, _with_peft_names(adapter.factors, _PEFT_PREFIX, 1.0) | rows)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(_peft_config(adapter, model, exporter), indent=2))

    for_comfyui = _renamed_and_fused(adapter, model, exporter.comfyui_layer)
    if for_comfyui:
        write(COMFYUI_FILE, _with_peft_names(for_comfyui, "diffusion_model.", adapter.scale))

    for_kohya = _renamed_and_fused(adapter, model, exporter.kohya_layer)
    if for_kohya:
        factors = {f"lora_unet_{name.replace('.', '_')}": pair for name, pair in for_kohya.items()}
        alphas = {f"{name}.alpha": torch.tensor(float(len(down))) for name, (down, _) in factors.items()}
        tensors = named_factors(factors, "{layer}.lora_down.weight", "{layer}.lora_up.weight", adapter.scale)
        write(KOHYA_FILE, tensors | alphas)

    exporter.export_beside_adapter(folder)


def weights_file_of(path: Path) -> Path:
    """Return the file of weights in an adapter's folder, or `path` itself if that is no folder."""
    if not path.is_dir():
        return path
    for name in (PEFT_FILE, DIFFUSERS_FILE):
        if (path / name).is_file():
            return path / name
    raise InputError(f"{path} holds no {PEFT_FILE} or {DIFFUSERS_FILE}. Name an adapter's folder or file.")


def read_adapter(path: Path) -> Adapter | None:
    """Read a file or a folder in peft's or diffusers' layout. Return None if it is a file of other tensors."""
    file = TensorFile(weights_file_of(path))
    if not any("lora" in name for name in file.specs):
        return None

    unread = set(file.specs)
    factors = {}
    for match in filter(None, map(_DOWN_KEY.fullmatch, file.specs)):
        up_key = f"{match['prefix']}{match['layer']}.{UP}.weight"
        if up_key in unread:
            factors[match["layer"]] = Factors(file.read(match.string), file.read(up_key))
            unread -= {match.string, up_key}
    row_keys = {key for key in unread if key.endswith(_PEFT_ROWS_SUFFIX)}
    if unread - row_keys:
        raise InputError(
            f"{file.path} holds {min(unread - row_keys)}, so it is no plain LoRA of peft or diffusers. Merge it there."
        )

    try:
        settings = _stated_settings(file)
        rank = settings.get("r", 1)
        scale = settings.get("lora_alpha", rank) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
        rows = {}
        for key in row_keys:
            layer = key.removeprefix(_PEFT_PREFIX).removesuffix(_PEFT_ROWS_SUFFIX)
            indices = settings["trainable_token_indices"]  # A list for the embedding alone, or one for each layer.
            if isinstance(indices, dict):
                (indices,) = (some for name, some in indices.items() if layer.endswith(name))
            rows[layer] = Rows(list(indices), file.read(key))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError):
        raise InputError(f"The settings of the adapter {file.path} are damaged. Copy it again.") from None
    if settings.get("rank_pattern") or settings.get("alpha_pattern"):
        raise InputError(f"The layers of {file.path} have settings of their own. Merge it with peft.")
    return Adapter(factors, scale, rows)


def _stated_settings(file: TensorFile) -> dict[str, Any]:
    """Return an adapter's settings. peft keeps them beside the file, and diffusers in its header, if at all."""
    text = file.metadata.get("lora_adapter_metadata", "{}")
    if any(name.startswith(_PEFT_PREFIX) for name in file.specs):
        config = file.path.with_name(ADAPTER_CONFIG)
        if not config.is_file():
            raise InputError(f"{file.path} needs the {ADAPTER_CONFIG} that came with it. Put that beside it.")
        text = config.read_text(encoding="utf-8")
    # diffusers puts the component's name before each key, as in "transformer.r".
    return {key.rpartition(".")[2]: value for key, value in json.loads(text).items()}


def _with_peft_names(factors: Mapping[str, Factors], prefix: str, scale: float) -> dict[str, torch.Tensor]:
    return named_factors(factors, f"{prefix}{{layer}}.{DOWN}.weight", f"{prefix}{{layer}}.{UP}.weight", scale)


def _peft_config(adapter: Adapter, model: nn.Module, exporter: Exporter) -> dict[str, Any]:
    source = exporter.source
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": exporter.peft_task,
        "base_model_name_or_path": source.hub_id or source.name,
        "revision": source.commit,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank,
        "target_modules": list(adapter.factors),
        "fan_in_fan_out": any(lora.is_transposed(model.get_submodule(layer)) for layer in adapter.factors),
    }
    if adapter.rows:
        config["trainable_token_indices"] = {layer: indices for layer, (indices, _) in adapter.rows.items()}
    return config


def _renamed_and_fused(
    adapter: Adapter, model: nn.Module, other_name: Callable[[str], str | None]
) -> dict[str, Factors]:
    """Return the factors under another library's names for the layers.

    Where that library fuses layers, such as q, k and v, their adapters become one whose rank is the sum of theirs: the
    As are stacked, and the Bs form a block-diagonal matrix. A layer without an adapter joins in with the rank 0, to
    hold the place of its outputs.
    """
    groups: dict[str, list[Factors]] = {}
    for name, layer in model.named_modules():
        renamed = other_name(name) if isinstance(layer, nn.Linear) else None
        if renamed:
            in_features, out_features = lora.features(layer)
            unchanged = Factors(torch.zeros(0, in_features), torch.zeros(out_features, 0))
            groups.setdefault(renamed, []).append(adapter.factors.get(name, unchanged))
    fused = {}
    for name, group in groups.items():
        down = torch.cat([factors.down.float() for factors in group])
        if len(down):
            fused[name] = Factors(down, torch.block_diag(*(factors.up.float() for factors in group)))
    return fused
