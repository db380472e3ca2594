"""Norms, rotary embeddings and gated activations for a CPU in fp32, with their backward passes written out.

A CPU has no fused kernels for them, and what it pays most for is each new tensor, whose pages must be mapped. Autograd
makes up to ten for such a layer. These make one or two, and do the rest of their work in place.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nbmem.memory.layer_ops import Activation, LayerOps

aten: Any = torch.ops.aten


class CpuOps(LayerOps):
    """For networks whose every tensor is in fp32."""

    def rms_norm(self, rows: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        if weight is None:
            return super().rms_norm(rows, weight, epsilon)
        return _RmsNorm.apply(rows, weight, epsilon)

    def rotate(self, heads: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
        if cos.shape[-1] < heads.shape[-1] or cos.requires_grad or sin.requires_grad:
            return super().rotate(heads, cos, sin, interleaved=interleaved)
        return _Rotate.apply(heads, cos.unsqueeze(2).to(heads.dtype), sin.unsqueeze(2).to(heads.dtype), interleaved)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype | None = None) -> Tensor:
        return _Gate.apply(gates, values, activation)


class _RmsNorm(torch.autograd.Function):
    """With r = 1 / rms(x), the result is x r w, and the gradient of x is r (g w - x r^2 mean(g w x))."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        inverse_rms = lengths.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(rows, weight, inverse_rms)
        return (rows * inverse_rms).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight, inverse_rms = ctx.saved_tensors
        products = (grad * rows).contiguous()
        matrix = products.view(-1, len(weight))
        weight_grad = matrix.T.mv(inverse_rms.flatten()) if ctx.needs_input_grad[1] else None
        pull = matrix.mv(weight).view(inverse_rms.shape).mul_(inverse_rms.square()).div_(-len(weight))
        return torch.mul(grad, weight, out=products).addcmul_(rows, pull).mul_(inverse_rms), weight_grad, None


def _pairs(tensor: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Return views of the first and of the second members of the pairs that rotate."""
    if interleaved:
        return tensor[..., 0::2], tensor[..., 1::2]
    first, second = tensor.chunk(2, -1)
    return first, second


class _Rotate(torch.autograd.Function):
    """A pair (a, b) becomes (a cos - b sin, b cos + a sin). The backward pass is the transpose of that."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        result = heads * cos
        (first, second), (first_sin, second_sin) = _pairs(heads, interleaved), _pairs(sin, interleaved)
        first_result, second_result = _pairs(result, interleaved)
        first_result.addcmul_(second, first_sin, value=-1)
        second_result.addcmul_(first, second_sin)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        result = grad * cos
        (first, second), (first_sin, second_sin) = _pairs(grad, ctx.interleaved), _pairs(sin, ctx.interleaved)
        first_result, second_result = _pairs(result, ctx.interleaved)
        first_result.addcmul_(second, second_sin)
        second_result.addcmul_(first, first_sin, value=-1)
        return result, None, None, None


def _activated(gates: Tensor, activation: Activation) -> Tensor:
    return F.silu(gates) if activation == "silu" else F.gelu(gates, approximate="tanh")


class _Gate(torch.autograd.Function):
    """activation(gates) * values. The activation is computed again in the backward pass, and so is never kept."""

    @staticmethod
    def forward(ctx: Any, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gates, values)
        ctx.activation = activation
        return _activated(gates, activation).mul_(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gates, values = ctx.saved_tensors
        gates_grad = grad * values
        if ctx.activation == "silu":
            aten.silu_backward.grad_input(gates_grad, gates, grad_input=gates_grad)
        else:
            aten.gelu_backward.grad_input(gates_grad, gates, approximate="tanh", grad_input=gates_grad)
        return gates_grad, _activated(gates, ctx.activation).mul_(grad), None
