"""The bytes that a kernel takes while it runs, beside its results. Each rule gets the result, then the arguments."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

aten: Any = torch.ops.aten


def _copies_for_cublas(_: Tensor, *matrices: Tensor) -> int:
    """It reads whole rows or whole columns. Any other layout, such as the gradient of a sum, is copied out first."""

    def is_readable(matrix: Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        return (across == 1 and down >= columns) or (down == 1 and across >= rows)

    return sum(matrix.nbytes for matrix in matrices if matrix.is_meta and not is_readable(matrix))


def _query_gradient_in_fp32(_: Any, gradient: Tensor, query: Tensor, *__: Any) -> int:
    return 4 * query.numel() if query.itemsize == 2 else 0


CUDA_SCRATCH: dict[Any, Callable[..., int]] = {
    aten.mm.default: _copies_for_cublas,
    aten.bmm.default: _copies_for_cublas,
    aten._softmax_backward_data.default: lambda _, gradient, *__: gradient.nbytes,  # The gradient times the output.
    aten._scaled_dot_product_efficient_attention_backward.default: _query_gradient_in_fp32,
    aten._scaled_dot_product_flash_attention_backward.default: _query_gradient_in_fp32,
}


def _convolution_copies(result: Tensor, inputs: Tensor, weight: Tensor, *_: Any) -> int:
    """A CPU convolves copies in a layout of its own, and copies the results back."""
    return max(inputs.nbytes + weight.nbytes, result.nbytes)


def _convolution_backward_copies(_: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> int:
    weight_gradient_bytes = weight.nbytes * rest[-1][1]
    channels_last_bytes = 0 if inputs.is_contiguous() else weight.nbytes + weight_gradient_bytes
    return channels_last_bytes + max(gradient.nbytes + inputs.nbytes, weight_gradient_bytes)


def _attention_tiles(query: Tensor, key: Tensor) -> int:
    """One tile of scores for each thread."""
    queries = query.shape[-2]
    rows = min(queries, 256 if queries >= 768 else 64 if queries >= 192 else 32)
    return 4 * torch.get_num_threads() * rows * min(key.shape[-2], 512)


def _attention_backward_tiles(_: Any, gradient: Tensor, query: Tensor, key: Tensor, *__: Any) -> int:
    copy_bytes = 0 if gradient.transpose(1, 2).is_contiguous() else gradient.nbytes
    return copy_bytes + 2 * _attention_tiles(query, key)


CPU_SCRATCH: dict[Any, Callable[..., int]] = {
    aten.convolution.default: _convolution_copies,
    aten.convolution_backward.default: _convolution_backward_copies,
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda _, query, key, *__: _attention_tiles(query, key),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward_tiles,
}


def counting_generator_states() -> contextlib.AbstractContextManager:
    """Each checkpoint keeps the CPU's generator state, which no operation makes. A twin without data stands for it."""
    read = torch.get_rng_state

    def read_with_twin() -> Tensor:
        state = read()
        vars(state)["twin"] = torch.empty(state.shape, dtype=state.dtype, device="meta")
        return state

    return mock.patch.object(torch, "get_rng_state", read_with_twin)
