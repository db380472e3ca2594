"""Finds a pipeline's tensors in an all-in-one file, as ComfyUI and AUTOMATIC1111 load them.

Such a file holds each network under a prefix and in its authors' original layout. A `Locator` takes a tensor's name
in diffusers and says where it is in the file. `unpack` uses one to read, and `pack` to write. Neither touches a
tensor's data: they pass on `Stored` tensors, which are read one at a time when they are needed.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbmem.models.diffusion.unet import original_place
from nbmem.models.model import Stored

# Each table has patterns over diffusers' names, and what they become. The patterns apply in their order.
_UNET_OUTSIDE_STAGES = {
    r"^time_embedding\.linear_1": "time_embed.0",
    r"^time_embedding\.linear_2": "time_embed.2",
    r"^add_embedding\.linear_1": "label_emb.0.0",
    r"^add_embedding\.linear_2": "label_emb.0.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
}
_UNET_RESIDUAL_BLOCK = {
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
    r"^text_model\.": "",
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
    """Where one of diffusers' tensors is in the file, and how it differs there."""

    key: str
    third: int | None = None  # Its place in a fused projection: 0 for the queries, 1 for the keys, 2 for the values.
    is_transposed: bool = False
    is_convolution: bool = False  # Whether a linear layer's weight is that of a 1x1 convolution there.


Locator = Callable[[str], Original]


def original_unet_name(name: str, config: Mapping[str, Any]) -> str:
    """Return the original name of a tensor or a layer of Stable Diffusion's UNet."""
    place = original_place(name, config)
    if not place:
        return _renamed(name, _UNET_OUTSIDE_STAGES)
    block, rest = place
    return f"{block}.{_renamed(rest, _UNET_RESIDUAL_BLOCK)}"


def unet_at(prefix: str, config: Mapping[str, Any]) -> Locator:
    """Return the locator of a UNet that the file keeps under `prefix`. Each `..._at` below does so for its network."""
    return lambda name: Original(prefix + original_unet_name(name, config))


def vae_at(prefix: str, config: Mapping[str, Any]) -> Locator:
    last_stage = len(config["block_out_channels"]) - 1

    def locate(name: str) -> Original:
        # The original decoder counts its stages the other way.
        reversed_name = re.sub(r"(?<=up_blocks\.)\d+", lambda stage: str(last_stage - int(stage[0])), name)
        is_attention_weight = bool(re.search(r"\.to_.*weight", name))
        return Original(prefix + _renamed(reversed_name, _VAE), is_convolution=is_attention_weight)

    return locate


def clip_at(prefix: str) -> Locator:
    return lambda name: Original(f"{prefix}text_model.{name.removeprefix('text_model.')}")


def open_clip_at(prefix: str) -> Locator:
    def locate(name: str) -> Original:
        fused = re.search(r"\.([qkv])_proj", name)
        third = "qkv".index(fused[1]) if fused else None
        return Original(prefix + _renamed(name, _OPEN_CLIP), third, is_transposed="text_projection" in name)

    return locate


def t5_at(prefix: str) -> Locator:
    def locate(name: str) -> Original:
        if name.endswith(("shared.weight", "embed_tokens.weight")):
            return Original(f"{prefix}shared.weight")
        return Original(f"{prefix}encoder.{name.removeprefix('encoder.')}")

    return locate


def qwen_at(prefix: str) -> Locator:
    return lambda name: Original(f"{prefix}model.{name.removeprefix('model.')}")


def _renamed(name: str, table: Mapping[str, str]) -> str:
    for pattern, replacement in table.items():
        name = re.sub(pattern, replacement, name)
    return name


def unpack(locate: Locator, stored: Mapping[str, Stored], names: Iterable[str]) -> dict[str, Stored]:
    """Return the file's tensors of these names, in diffusers' shapes. Those that it lacks are left out.

    Tensors in fp8 become bf16.
    """
    unpacked: dict[str, Stored] = {}
    for name in names:
        original = locate(name)
        if original.is_transposed and f"{original.key}.weight" in stored:  # ComfyUI itself saves it as a plain layer.
            original = Original(f"{original.key}.weight")
        if original.key not in stored:
            continue
        (dtype, stored_shape), _ = stored[original.key]
        shape = list(stored_shape)
        if original.third is not None:
            shape[0] //= 3
        if original.is_convolution:
            shape = shape[:2]
        if original.is_transposed:
            shape.reverse()
        if dtype.is_floating_point and dtype.itemsize == 1:
            dtype = torch.bfloat16
        unpacked[name] = (dtype, shape), functools.partial(_read_unpacked, stored, original, dtype)
    return unpacked


def _read_unpacked(stored: Mapping[str, Stored], original: Original, dtype: torch.dtype) -> Tensor:
    _, read = stored[original.key]
    tensor = read()
    layer = original.key.removesuffix(".weight")
    for scale_key in (f"{layer}.scale_weight", f"{layer}.weight_scale"):  # As versions of ComfyUI write scaled fp8.
        if scale_key in stored:
            _, read_scale = stored[scale_key]
            tensor = tensor.float() * read_scale()
    tensor = tensor.to(dtype)
    if original.third is not None:
        return tensor.chunk(3)[original.third].clone()  # A view would keep the other thirds in memory.
    if original.is_convolution:
        return tensor.flatten(1)
    if original.is_transposed:
        return tensor.T.contiguous()
    return tensor


def pack(locate: Locator, tensors: Mapping[str, Stored], dtype: torch.dtype | None = None) -> dict[str, Stored]:
    """Return diffusers' tensors as the file holds them, in `dtype` or else in their own."""
    pieces: dict[str, list[tuple[Original, Stored]]] = {}
    for name, stored in tensors.items():
        original = locate(name)
        pieces.setdefault(original.key, []).append((original, stored))
    return {key: _joined(pieces_of_key, dtype) for key, pieces_of_key in pieces.items()}


def _joined(pieces: Sequence[tuple[Original, Stored]], dtype: torch.dtype | None) -> Stored:
    """Join the tensors that are one in the file, such as the projections of queries, keys and values."""
    pieces = sorted(pieces, key=lambda piece: piece[0].third or 0)
    original, ((own_dtype, piece_shape), _) = pieces[0]
    shape = [len(pieces) * piece_shape[0], *piece_shape[1:]]
    if original.is_convolution:
        shape += [1, 1]
    if original.is_transposed:
        shape.reverse()

    def read() -> Tensor:
        tensor = torch.cat([read_piece() for _, (_, read_piece) in pieces])
        return tensor.T if original.is_transposed else tensor.reshape(shape)

    return (dtype or own_dtype, shape), read
