"""How long one torch operation takes on given hardware, worked out from the shapes of its tensors.

An operation takes the time of its arithmetic plus the time to move its bytes, and never less than one launch. The two
times are added, not overlapped: a T4 trains at its power limit, and both draw on that one budget.

The rates are those of `Hardware`. Nothing here knows any model. `python -m benchmarks.step_times` compares the result
with published times.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from nbmem.hardware import Hardware
from nbmem.memory.tracker import tensors_in

LAUNCH_S = 1e-5  # No operation is quicker than Python takes to ask for it.
HEAD_TILE = 64  # The memory-efficient attention kernel computes a head in tiles of this width, padded with zeros.


def kernel_seconds(hardware: Hardware, operation: Any, args: tuple, kwargs: dict, result: Any) -> float:
    """Return the time of one call of an aten operation, given its arguments and its result."""
    name = operation.overloadpacket.__name__
    if "empty" in name:  # It only allocates.
        return 0.0
    arguments = _by_name(operation, args, kwargs)
    is_16_bit = next(tensors_in([args, list(kwargs.values()), result])).itemsize == 2
    matrix_rate = hardware.flops_16_per_s if is_16_bit else hardware.flops_32_per_s
    if name.startswith(("_scaled_dot_product", "_efficient_attention", "_flash_attention")):
        arithmetic_s = _attention_seconds(hardware, name, arguments) * hardware.flops_16_per_s / matrix_rate
    elif name == "convolution_backward":
        arithmetic_s = _convolution_backward_flops(arguments) / matrix_rate
    elif operation.overloadpacket in flop_registry:
        count_flops = flop_registry[operation.overloadpacket]
        arithmetic_s = count_flops(*args, **kwargs, out_val=result) / matrix_rate
    else:
        arithmetic_s = 0.0
    moving_s = kernel_bytes(hardware, operation, args, kwargs, result) / hardware.memory_bytes_per_s
    return max(arithmetic_s + moving_s, LAUNCH_S)


def kernel_bytes(hardware: Hardware, operation: Any, args: tuple, kwargs: dict, result: Any) -> int:
    """Return the bytes that one call of an aten operation reads and writes."""
    name = operation.overloadpacket.__name__
    arguments = _by_name(operation, args, kwargs)
    inputs = list(tensors_in([args, list(kwargs.values())]))
    outputs = list(tensors_in(result))
    moved_bytes = _held_bytes(inputs + outputs)
    if name == "launch":  # One of nbmem's fused kernels. It reads what it edits, and then writes it back.
        moved_bytes += _held_bytes(arguments["edited"] + arguments["edited_by_address"])
    elif name == "native_group_norm":  # One pass finds the statistics, and a second applies them.
        moved_bytes += _held_bytes([arguments["input"]])
    elif name == "_fused_rms_norm_backward" and arguments["output_mask"][1]:  # A second kernel, for the weight.
        moved_bytes += _held_bytes([arguments["grad_out"], arguments["input"]])
    elif name in ("convolution", "convolution_backward") and hardware.is_gpu:
        if inputs[0].itemsize == 2:
            # Tensor cores convolve with the channels last, so cuDNN also reads and writes each tensor to reorder it.
            moved_bytes *= 3
        if arguments.get("bias") is not None:  # torch adds it in a pass of its own.
            moved_bytes += 2 * _held_bytes(outputs)
    return moved_bytes


def _by_name(operation: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """Return a call's arguments by their names. Trailing ones that have their default values are left out."""
    parameters = (parameter.name for parameter in operation._schema.arguments)
    return dict(zip(parameters, args, strict=False)) | kwargs


def attention_flops(query_shape: torch.Size, keys: int, *, backward: bool) -> int:
    """Return the arithmetic of attention with no mask, for queries of shape (batch, heads, tokens, head width).

    Each product costs 2 * queries * keys * width. The forward pass has two: the scores, and the scores times the
    values. The backward pass has five: the scores again, and both gradients of each of those two.
    """
    products = 5 if backward else 2
    return products * 2 * query_shape.numel() * keys


def _convolution_backward_flops(arguments: dict[str, Any]) -> int:
    """Return the forward pass's arithmetic for each gradient. torch's count ignores `groups` in that of the weight."""
    swept = arguments["input" if arguments["transposed"] else "grad_output"]
    positions = swept.numel() // swept.shape[1]
    wants_input, wants_weight, _ = arguments["output_mask"]
    return (wants_input + wants_weight) * 2 * arguments["weight"].numel() * positions


def _attention_seconds(hardware: Hardware, name: str, arguments: dict[str, Any]) -> float:
    """Return the time of a fused attention kernel's arithmetic in 16 bits."""
    query, key = arguments["query"], arguments["key"]
    backward = "backward" in name
    flops: float
    if not name.startswith("_scaled_dot_product"):  # nbmem calls the kernels themselves only for packed rows.
        bounds = arguments["cu_seqlens_q" if "efficient" in name else "cum_seq_q"]
        flops = _packed_attention_flops(query, key, len(bounds) - 1, backward)
    else:
        flops = attention_flops(query.shape, key.shape[-2], backward=backward)
        if arguments.get("is_causal"):  # The kernel skips the tiles above the diagonal. A mask tensor skips nothing.
            flops /= 2
    if "efficient" in name:
        width = query.shape[-1]
        flops *= math.ceil(width / HEAD_TILE) * HEAD_TILE / width
    return flops / hardware.attention_rate(backward)


def _packed_attention_flops(query: Tensor, key: Tensor, sequences: int, backward: bool) -> float:
    """Return the arithmetic of causal attention over sequences in one row, which are taken to be equally long.

    A query sees the start that its sequence shares, and on average half of the sequence's own tokens.
    """
    keys_seen = (key.shape[-3] - query.shape[-3] / 2) / sequences
    return attention_flops(query.shape, 1, backward=backward) * keys_seen


def _held_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that reading these tensors takes. An expanded tensor costs no more than its storage."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
