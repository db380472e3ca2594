"""The scratch memory that torch's kernels take while they run, beside their results.

No tracker of tensors sees it, because it is allocated and freed inside one operation, yet it can set a step's peak.
Each rule takes an operation's result and then its arguments, and returns bytes. The CUDA rules are read from torch's
source. `python -m benchmarks.forecast_cpu tensors` compares the CPU's rules with its allocator.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten
ScratchRules = dict[Any, Callable[..., int]]  # By operation.


def _copies_for_cublas(_result: Tensor, *matrices: Tensor) -> int:
    """Count the operands that are copied first. cuBLAS reads only whole rows or whole columns.

    The gradient of a sum, which is one number expanded, is the common case of another layout.
    """

    def is_readable(matrix: Tensor) -> bool:
        rows, columns = matrix.shape[-2:]
        row_stride, column_stride = matrix.stride()[-2:]
        is_row_major = column_stride == 1 and row_stride >= columns
        is_column_major = row_stride == 1 and column_stride >= rows
        return is_row_major or is_column_major

    return sum(matrix.nbytes for matrix in matrices if matrix.is_meta and not is_readable(matrix))


def _gradient_times_output(_result: Tensor, gradient: Tensor, *_: Any) -> int:
    """Count the product that softmax's backward pass makes before its kernel runs."""
    return gradient.nbytes


def _query_gradient_in_fp32(_result: Any, _gradient: Tensor, query: Tensor, *_: Any) -> int:
    """Count the buffer in which 16-bit attention adds up the gradient of its queries."""
    return 4 * query.numel() if query.itemsize == 2 else 0


def _packed_query_gradient_in_fp32(_result: Any, _gradient: Tensor, query: Tensor, *rest: Any) -> int:
    """Count the same buffer for a packed row, where each sequence gets room for the longest one's queries."""
    query_bounds, _, most_queries = rest[4:7]
    return 4 * (len(query_bounds) - 1) * most_queries * query.shape[2:].numel() if query.itemsize == 2 else 0


CUDA_SCRATCH: ScratchRules = {
    aten._efficient_attention_backward.default: _packed_query_gradient_in_fp32,
    aten._flash_attention_backward.default: _query_gradient_in_fp32,
    aten.mm.default: _copies_for_cublas,
    aten.bmm.default: _copies_for_cublas,
    aten._softmax_backward_data.default: _gradient_times_output,
    aten._scaled_dot_product_efficient_attention_backward.default: _query_gradient_in_fp32,
    aten._scaled_dot_product_flash_attention_backward.default: _query_gradient_in_fp32,
}


def _convolution_copies(result: Tensor, inputs: Tensor, weight: Tensor, *_: Any) -> int:
    """Count a CPU's copies of the operands in a layout of its own, or its copy of the result, whichever is more."""
    return max(inputs.nbytes + weight.nbytes, result.nbytes)


def _convolution_backward_copies(_result: Any, gradient: Tensor, inputs: Tensor, weight: Tensor, *rest: Any) -> int:
    """Count the same copies for the backward pass. With channels last, the weight and its gradient are copied too."""
    _, wants_weight_gradient, _ = rest[-1]
    weight_gradient_bytes = weight.nbytes if wants_weight_gradient else 0
    channels_last_bytes = 0 if inputs.is_contiguous() else weight.nbytes + weight_gradient_bytes
    return channels_last_bytes + max(gradient.nbytes + inputs.nbytes, weight_gradient_bytes)


def _attention_tiles(_result: Any, query: Tensor, key: Tensor, *_: Any) -> int:
    """Count one tile of fp32 scores for each thread. The tile sizes are those of torch's CPU kernel."""
    queries, keys = query.shape[-2], key.shape[-2]
    if queries >= 768:
        tile_rows = 256
    elif queries >= 192:
        tile_rows = 64
    else:
        tile_rows = 32
    return 4 * torch.get_num_threads() * min(queries, tile_rows) * min(keys, 512)


def _attention_backward_tiles(result: Any, gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> int:
    """Count tiles of the scores and of their gradient, and a copy of a gradient that is in another layout."""
    copy_bytes = 0 if gradient.transpose(1, 2).is_contiguous() else gradient.nbytes
    return copy_bytes + 2 * _attention_tiles(result, query, key)


CPU_SCRATCH: ScratchRules = {
    aten.convolution.default: _convolution_copies,
    aten.convolution_backward.default: _convolution_backward_copies,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _attention_tiles,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: _attention_backward_tiles,
}
