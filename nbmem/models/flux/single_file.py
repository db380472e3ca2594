"""Flux's original layout, which ComfyUI loads: one file, other names, and some projections fused."""

import re
from pathlib import Path

import torch
from torch import Tensor

from nbmem.memory.tensor_files import write_tensors
from nbmem.models.family import ExportedWeights

# Each original layer, and diffusers' layers whose rows make it up.
_OUTSIDE_BLOCKS = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
} | {
    f"{original}_in.{layer}_layer": [f"time_text_embed.{embedder}_embedder.linear_{number}"]
    for original, embedder in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
    for layer, number in (("in", 1), ("out", 2))
}
_DOUBLE_BLOCK = {
    "img_mod.lin": ["norm1.linear"],
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mod.lin": ["norm1_context.linear"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "txt_attn.proj": ["attn.to_add_out"],
    "txt_mlp.0": ["ff_context.net.0.proj"],
    "txt_mlp.2": ["ff_context.net.2"],
}
_SINGLE_BLOCK = {
    "modulation.lin": ["norm.linear"],
    "linear1": ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    "linear2": ["proj_out"],
    "norm.query_norm": ["attn.norm_q"],
    "norm.key_norm": ["attn.norm_k"],
}
_FP8 = torch.float8_e4m3fn


def write_single_file(path: Path, weights: ExportedWeights, fp8: bool) -> None:
    """With `fp8`, matrices are rounded to 8 bits. Biases and norms, which weigh nothing, are left as they are."""
    pieces = _original_keys(weights.names)

    def spec(key: str) -> tuple[torch.dtype, tuple[int, ...]]:
        dtypes, shapes = zip(*map(weights.spec, pieces[key]), strict=True)
        dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.float32
        return _FP8 if fp8 and len(shapes[0]) > 1 else dtype, (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def read(key: str) -> Tensor:
        tensor, dtype = torch.cat([weights.read(name) for name in pieces[key]]), spec(key)[0]
        if "adaLN_modulation" in key:
            tensor = tensor.roll(len(tensor) // 2, dims=0)  # Shift comes before scale here, and after it in diffusers.
        if dtype == _FP8:
            tensor = tensor.clamp(torch.finfo(_FP8).min, torch.finfo(_FP8).max)  # Beyond its range the cast gives NaN.
        return tensor.to(dtype)

    write_tensors(path, {key: spec(key) for key in pieces}, read)


def _original_keys(names: list[str]) -> dict[str, list[str]]:
    layers = dict(_OUTSIDE_BLOCKS)
    for block in dict.fromkeys(re.findall(r"\w*transformer_blocks\.\d+", " ".join(names))):
        kind, table = ("single", _SINGLE_BLOCK) if block.startswith("single") else ("double", _DOUBLE_BLOCK)
        for original, parts in table.items():
            layers[f"{kind}_blocks.{block.split('.')[1]}.{original}"] = [f"{block}.{part}" for part in parts]
    return {
        f"{original}.{'scale' if original.endswith('_norm') else tensor}": [f"{part}.{tensor}" for part in parts]
        for original, parts in layers.items()
        for tensor in ("weight", "bias")
        if f"{parts[0]}.{tensor}" in names
    }
