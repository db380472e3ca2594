"""The kernels behind fused layers, each with its backward pass, and with the signature of its plain twin.

The norm and attention are torch's own kernels. The others are in layer_kernels.py. liger-kernel has such kernels too,
but launches them outside torch's dispatcher, where neither a dry run nor the simulated GPU could follow them.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nbmem.memory.layer_ops import Activation
from nbmem.memory.packed_attention import Sequences, gathered, with_heads
from nbmem.memory.torch_compat import below_autograd
from nbmem.techniques import fused

aten: Any = torch.ops.aten
TILE_SIZE = 2048  # The elements that one program handles at a time: 8 for each of its threads.
WIDEST_TILE = 512
CAUSAL_FROM_BOTTOM_RIGHT = 2  # The memory-efficient kernel's mask by which the last query sees every key.


def _tile(width: int, widest: float = WIDEST_TILE) -> list[int]:
    """Return the rows and the columns of one program's tile, for a matrix of this width. Both are powers of two."""
    columns = int(min(2 ** math.ceil(math.log2(width)), widest))
    return [max(1, TILE_SIZE // columns), columns]


def _grid(rows: int, width: int, tile: list[int]) -> list[int]:
    return [math.ceil(rows / tile[0]), math.ceil(width / tile[1])]


def _is_aligned(tensor: Tensor) -> bool:
    return tensor.storage_offset() * tensor.itemsize % fused.TRITON_ALIGNMENT == 0


def _dense(tensor: Tensor) -> Tensor:
    """Return the tensor contiguous and aligned. For a misaligned one, Triton would compile an unchecked kernel."""
    if tensor.is_contiguous() and _is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class RmsNorm(torch.autograd.Function):
    """torch's fused RMS norm, which takes rows and a weight of one dtype."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        rows = rows.contiguous()
        with below_autograd():  # Or, in a dry run, autograd would take the operation apart before it is counted.
            normed, inverse_rms = aten._fused_rms_norm(rows, rows.shape[-1:], weight, epsilon)
        ctx.save_for_backward(rows, weight, inverse_rms)
        return normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight, inverse_rms = ctx.saved_tensors
        wanted = [True, ctx.needs_input_grad[1]]
        grads = aten._fused_rms_norm_backward(grad.contiguous(), rows, rows.shape[-1:], inverse_rms, weight, wanted)
        return grads[0], grads[1] if wanted[1] else None, None


class Rotate(torch.autograd.Function):
    """A rotary embedding. It keeps only its tables for the backward pass."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(heads, cos, sin, interleaved, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, ctx.interleaved, backward=True), None, None, None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool) -> Tensor:
    *_, heads_per_token, width = heads.shape
    rows = heads.numel() // width
    tile = _tile(width, widest=math.inf)
    result = heads.new_empty(heads.shape)
    fused.launch(
        "rotate",
        _grid(rows, width, tile),
        read=[_dense(heads), _dense(cos), _dense(sin)],
        filled=[result],
        integers=[rows, heads_per_token, cos.shape[:-1].numel(), width, cos.shape[-1], interleaved, backward, *tile],
    )
    return result


def as_matrices(gates: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return both as matrices whose rows are equally far apart. Two parts of one wider tensor are not copied."""
    first, second = gates.flatten(0, -2), values.flatten(0, -2)
    have_one_layout = first.stride() == second.stride() and first.stride(0) >= first.shape[1] and first.stride(1) == 1
    if have_one_layout and _is_aligned(first) and _is_aligned(second):
        return first, second
    return _dense(first), _dense(second)


class Gate(torch.autograd.Function):
    """A gated activation of two matrices from `as_matrices`."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
        rows, width = gates.shape
        tile = _tile(width)
        ctx.grid = _grid(rows, width, tile)
        ctx.integers = [rows, width, row_stride(gates), activation == "gelu_tanh", *tile]
        ctx.save_for_backward(gates, values)
        result = gates.new_empty(gates.shape, dtype=dtype)
        fused.launch("gate", ctx.grid, read=[gates, values], filled=[result], integers=ctx.integers)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        gates, values = ctx.saved_tensors
        grads = [gates.new_empty(gates.shape), values.new_empty(values.shape)]
        read = [gates, values, _dense(grad)]
        fused.launch("gate_gradients", ctx.grid, read=read, filled=grads, integers=ctx.integers)
        return grads[0], grads[1], None, None


def row_stride(matrix: Tensor) -> int:
    """Return how far apart a matrix's rows are. torch lets a single row have any stride."""
    return matrix.stride(0) if len(matrix) > 1 else matrix.shape[1]


def score_logits(logits: Tensor, places: Tensor, label_logits: Tensor) -> Tensor:
    rows, width = logits.shape
    tile = _tile(WIDEST_TILE)
    log_sums = label_logits.new_empty(rows, 1)
    fused.launch(
        "score_logits",
        _grid(rows, 1, tile),
        read=[_dense(logits), _dense(places)],
        edited=[label_logits],
        filled=[log_sums],
        integers=[rows, places.shape[1], width, *tile],
    )
    return log_sums


def logit_gradients(logits: Tensor, places: Tensor, log_sums: Tensor, label_grads: Tensor) -> Tensor:
    rows, width = logits.shape
    tile = _tile(WIDEST_TILE)
    logits = _dense(logits)
    fused.launch(
        "logit_gradients",
        _grid(rows, width, tile),
        read=[_dense(places), _dense(log_sums), _dense(label_grads)],
        edited=[logits],
        integers=[rows, places.shape[1], width, *tile],
    )
    return logits


def attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float | None, takes_flash: bool
) -> Tensor:
    """Attend within all the sequences of a packed row, by one call of a kernel that takes their lengths."""
    key, value = gathered(key, sequences), gathered(value, sequences)
    lengths = sequences.query_bounds, sequences.key_bounds, max(sequences.query_counts), max(sequences.key_counts)
    if takes_flash:  # Its causal mask is aligned with the last key, too.
        rows = [tensor.squeeze(0).contiguous() for tensor in (query, key, value)]
        return aten._flash_attention_forward(*rows, *lengths, 0.0, True, False, scale=scale)[0].unsqueeze(0)
    heads = query.shape[2]
    rows = [query.contiguous(), with_heads(key, heads), with_heads(value, heads)]
    keeps_logsumexp = torch.is_grad_enabled()
    return aten._efficient_attention_forward(
        *rows, None, *lengths, 0.0, CAUSAL_FROM_BOTTOM_RIGHT, keeps_logsumexp, scale=scale
    )[0]
