"""Flux as one file: its original layout, which ComfyUI loads, and what such a file says of the model in it."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.models.single_file import Layout, in_blocks, tensors_in

Headers = Mapping[str, tuple[str, list[int]] | None]  # Each tensor's type and shape, by its name.

# Each original layer, and diffusers' layers whose rows make it up.
_OUTSIDE_BLOCKS = {
    "img_in": ["x_embedder"],
    "txt_in": ["context_embedder"],
    "final_layer.linear": ["proj_out"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    "time_in.in_layer": ["time_text_embed.timestep_embedder.linear_1"],
    "time_in.out_layer": ["time_text_embed.timestep_embedder.linear_2"],
    "vector_in.in_layer": ["time_text_embed.text_embedder.linear_1"],
    "vector_in.out_layer": ["time_text_embed.text_embedder.linear_2"],
    "guidance_in.in_layer": ["time_text_embed.guidance_embedder.linear_1"],
    "guidance_in.out_layer": ["time_text_embed.guidance_embedder.linear_2"],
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
    """Return whether a file holds FLUX.1, or a part of it or an adapter for it, which `architecture` then refuses."""
    names = " ".join(tensors_in(file))
    is_flux_2 = "stream_modulation" in names
    return bool(re.search(r"(double|single|single_transformer)_blocks[._]\d", names)) and not is_flux_2


def architecture(file: Path) -> dict[str, Any]:
    """Return what the transformer's config must say for this file. Raise if its header shows that it cannot train."""
    tensors = LAYOUT.network_in(file, tensors_in(file))
    _require_plain_weights(file, tensors)
    found = {
        "num_layers": _count_blocks(tensors, "double_blocks|transformer_blocks"),
        "num_single_layers": _count_blocks(tensors, "single_blocks|single_transformer_blocks"),
        "guidance_embeds": any(name.startswith(("guidance_in.", "time_text_embed.guidance_")) for name in tensors),
    }
    _require_every_layer(file, tensors, found)
    _require_text_to_image(file, tensors)
    return found


def _count_blocks(names: Collection[str], list_names: str) -> int:
    """Count the blocks in a list, under either of its names. Pruned models have fewer than the released ones."""
    matches = (re.match(rf"(?:{list_names})\.(\d+)\.", name) for name in names)
    return 1 + max((int(match[1]) for match in matches if match), default=0)


def _require_plain_weights(file: Path, tensors: Headers) -> None:
    if any(re.search(r"lora[._]|lokr_|hada_", name) for name in tensors):
        raise InputError(f"{file} is a LoRA or another adapter. Merge it into its base model, and name the result.")
    dtypes = [header[0] for name, header in tensors.items() if header and name.endswith(".weight")]
    if any("quant_state" in name for name in tensors) or any("F" not in dtype for dtype in dtypes):
        raise InputError(f"{file} is quantized to 4 bits or to integers. Use its bf16, fp16 or fp8 version.")


def _require_every_layer(file: Path, tensors: Headers, found: Mapping[str, Any]) -> None:
    """Raise if a layer is there neither under its original name nor under diffusers' names."""
    counts = {
        "double_blocks": found["num_layers"],
        "single_blocks": found["num_single_layers"],
        "guidance_in": 1 if found["guidance_embeds"] else 0,
    }
    for original, parts in LAYOUT.layers.items():
        for number in range(counts.get(original.partition(".")[0], 1)):
            name, *part_names = (f"{layer}.weight".replace(".N.", f".{number}.") for layer in (original, *parts))
            if name not in tensors and not all(part in tensors for part in part_names):
                raise InputError(
                    f"{file} is not a whole FLUX.1 transformer: it lacks {name}. For a shard, name the pipeline's "
                    "folder. For trained tensors alone, run `nbmem merge` first."
                )


def _require_text_to_image(file: Path, tensors: Headers) -> None:
    """Raise if the network takes more channels than it returns."""
    first = tensors.get("img_in.weight") or tensors.get("x_embedder.weight")
    last = tensors.get("final_layer.linear.weight") or tensors.get("proj_out.weight")
    if not (first and last):  # A torch file has no header.
        return
    (_, first_shape), (_, last_shape) = first, last
    if first_shape[::-1] != last_shape:
        raise InputError(f"{file} also takes a picture, as Flux Fill, Canny and Depth do. Use a text-to-image Flux.")
