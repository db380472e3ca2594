"""Flux as one file: its original layout, which ComfyUI loads, and what such a file says of the model in it."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.models.single_file import Layout, in_blocks, tensors_in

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
JOINT_ATTENTION = {
    "img_attn.qkv": ["attn.to_q", "attn.to_k", "attn.to_v"],
    "img_attn.norm.query_norm": ["attn.norm_q"],
    "img_attn.norm.key_norm": ["attn.norm_k"],
    "img_attn.proj": ["attn.to_out.0"],
    "txt_attn.qkv": ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    "txt_attn.norm.query_norm": ["attn.norm_added_q"],
    "txt_attn.norm.key_norm": ["attn.norm_added_k"],
    "txt_attn.proj": ["attn.to_add_out"],
}
_DOUBLE_BLOCK = JOINT_ATTENTION | {
    "img_mod.lin": ["norm1.linear"],
    "img_mlp.0": ["ff.net.0.proj"],
    "img_mlp.2": ["ff.net.2"],
    "txt_mod.lin": ["norm1_context.linear"],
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
LAYOUT = Layout(
    layers=_OUTSIDE_BLOCKS
    | in_blocks("double_blocks", "transformer_blocks", _DOUBLE_BLOCK)
    | in_blocks("single_blocks", "single_transformer_blocks", _SINGLE_BLOCK),
    anchor="vector_in.in_layer",
    swapped=("final_layer.adaLN_modulation.1",),
    scales=("query_norm", "key_norm"),
)


def holds_flux(file: Path) -> bool:
    """Also where it is only some of one, or an adapter for one, so that `architecture` can say so."""
    names = " ".join(tensors_in(file))
    is_flux_2 = "stream_modulation" in names
    return bool(re.search(r"(double|single|single_transformer)_blocks[._]\d", names)) and not is_flux_2


def architecture(file: Path) -> dict[str, Any]:
    """What the transformer's config must say for this file. Whatever cannot be trained is refused by its header."""
    tensors = LAYOUT.network_in(file, tensors_in(file))
    if any(re.search(r"lora[._]|lokr_|hada_", name) for name in tensors):
        raise InputError(f"{file} is a LoRA or another adapter. Merge it into its base model, and name the result.")
    headers = [header for name, header in tensors.items() if header and name.endswith(".weight")]
    if any("quant_state" in name for name in tensors) or any("F" not in dtype for dtype, _ in headers):
        raise InputError(f"{file} is quantized to 4 bits or to integers. Use its bf16, fp16 or fp8 version.")
    double, single = _count(tensors, "(?:double|transformer)"), _count(tensors, "single(?:_transformer)?")
    has_guidance = any(name.startswith(("guidance_in.", "time_text_embed.guidance_")) for name in tensors)
    for original, parts in LAYOUT.layers.items():
        count = {"double": double, "single": single, "guidance": has_guidance}.get(original.split("_")[0], 1)
        for number in range(count):
            names = [f"{layer}.weight".replace(".N.", f".{number}.") for layer in (original, *parts)]
            if names[0] not in tensors and not set(names[1:]) <= tensors.keys():
                raise InputError(
                    f"{file} is not a whole FLUX.1 transformer: it lacks {names[0]}. For a shard, name the pipeline's "
                    "folder. For trained tensors alone, run `nbmem merge` first."
                )
    ends = [tensors.get(f"{layer}.weight") for layer in ("img_in", "x_embedder", "final_layer.linear", "proj_out")]
    if (shapes := [header[1] for header in ends if header]) and shapes[0][::-1] != shapes[-1]:  # More in than out.
        raise InputError(f"{file} also takes a picture, as Flux Fill, Canny and Depth do. Use a text-to-image Flux.")
    return {"num_layers": double, "num_single_layers": single, "guidance_embeds": has_guidance}


def _count(names: Collection[str], kind: str) -> int:
    """Of blocks. Pruned models have fewer than the released ones."""
    matches = (re.match(rf"{kind}_blocks\.(\d+)\.", name) for name in names)
    return 1 + max((int(match[1]) for match in matches if match), default=0)
