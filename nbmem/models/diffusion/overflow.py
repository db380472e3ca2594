"""Keeps the large activations of networks that were trained in bf16 within fp16's range.

The problem: the residual streams of Flux, Z-Image, T5 and Qwen3 exceed 65,504, the largest number in fp16, and a T4 has
no bf16. Computing those layers in fp32 would be eight times slower there. diffusers clamps the values instead, which
changes the network's output.

The method: a linear map commutes with scaling. So a guard divides each row of a layer's input by a power of two that
brings its L2 norm to 1 or less, lets the layer multiply in 16 bits, and multiplies the output by that power in fp32.
The stream that the output is added to then becomes fp32 too.

What always holds:
- Scaling by a power of two rounds nothing, so a guard changes no result that was in range.
- No product exceeds the L2 norm of a row of the weights (Cauchy-Schwarz), however large the activations are.
- The network keeps its parameters, under their names.

A path without a bias is guarded by module hooks. A bias does not commute with scaling, so a layer that has one is
replaced by a `GuardedLinear`, which adds it after the scale is restored.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbmem.memory.layer_ops import PLAIN, product_dtype

# The fields of an fp32 number's bits.
_EXPONENT_BITS, _FRACTION_BITS = 0x7F80_0000, 0x007F_FFFF


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return fp32 for fp16, and any other dtype as it is. bf16 has the range of fp32 already."""
    return torch.float32 if dtype == torch.float16 else dtype


def widen_outputs(*layers: nn.Module) -> None:
    """Make these layers return fp32 where they would return fp16."""
    for layer in layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: output.to(widened(output.dtype)))


def guard(first: nn.Module, last: nn.Module | None = None, *, mixes_tokens: bool = False) -> None:
    """Guard the path from the input of `first` to the output of `last`, or else of `first` itself.

    The whole path must be linear, with no bias. If it mixes tokens, as attention does, they all share one scale.
    """
    scaler = _Scaler(mixes_tokens)
    first.register_forward_pre_hook(scaler.shrink)
    (last or first).register_forward_hook(scaler.restore)


def guard_attention(values: nn.Module, output: nn.Module) -> None:
    """Guard attention from its projection of the values to its output layer. It is linear in the values."""
    guard(output)
    guard(values, output, mixes_tokens=True)


def guard_with_bias(module: nn.Module, *paths: str) -> None:
    """Replace the linear layers at these paths below `module` by guarded ones with the same parameters."""
    for path in paths:
        parent_path, _, name = path.rpartition(".")
        parent = module.get_submodule(parent_path)
        setattr(parent, name, GuardedLinear(getattr(parent, name)))


class GuardedLinear(nn.Linear):
    """A linear layer with a bias, which returns fp32 where it multiplies in fp16."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, rows: Tensor) -> Tensor:
        shrunk, scale = _shrink(rows, product_dtype(rows))
        product = functional.linear(shrunk, self.weight)
        dtype = widened(product.dtype)
        return torch.addcmul(self.bias.to(dtype), product, scale.to(dtype))


class WideSwiGLU(nn.Module):
    """Gates the second half of each row by SiLU of the first. The product is in fp32 where the rows are in fp16."""

    layer_ops = PLAIN

    def forward(self, rows: Tensor) -> Tensor:
        gates, values = rows.chunk(2, -1)
        return self.layer_ops.gate(gates, values, "silu", widened(rows.dtype))


class _Scaler:
    """Holds a guard's scale from the hook that divides by it to the hook that multiplies by it."""

    def __init__(self, mixes_tokens: bool) -> None:
        self.mixes_tokens = mixes_tokens
        self.scale: Tensor | None = None

    def shrink(self, layer: nn.Module, inputs: tuple[Any, ...]) -> Tensor:
        rows = inputs[0]
        dtype = rows.dtype if getattr(layer, "computes_in_fp32", False) else product_dtype(rows)
        shrunk, self.scale = _shrink(rows, dtype, self.mixes_tokens)
        return shrunk

    def restore(self, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        assert self.scale is not None
        scale = self.scale
        self.scale = None
        return _Rescale.apply(output, scale, widened(output.dtype))


class _Rescale(torch.autograd.Function):
    """Multiplies by constant factors into another dtype. Each direction is one pass, where a cast would be a second."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(factors)
        ctx.rows_dtype = rows.dtype
        return torch.mul(rows, factors, out=rows.new_empty(rows.shape, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (factors,) = ctx.saved_tensors
        return torch.mul(grad, factors, out=grad.new_empty(grad.shape, dtype=ctx.rows_dtype)), None, None


def _shrink(rows: Tensor, dtype: torch.dtype, mixes_tokens: bool = False) -> tuple[Tensor, Tensor]:
    """Return the rows in `dtype`, scaled to an L2 norm of 1 or less, and the fp32 powers of two that did it."""
    norms = torch.linalg.vector_norm(rows.detach(), dim=-1, keepdim=True, dtype=torch.float32)
    if mixes_tokens:
        norms = norms.amax(-2, keepdim=True)
    scale = _next_power_of_two(norms.clamp_(min=1))
    return _Rescale.apply(rows, scale.reciprocal(), dtype), scale


def _next_power_of_two(values: Tensor) -> Tensor:
    """Round positive fp32 numbers up to a power of two.

    Adding the largest fraction carries into the exponent unless the fraction is zero, and the mask then clears the
    fraction. `exp2` would be plainer, but on CUDA torch compiles it at run time, which fails on some machines.
    """
    bits = values.view(torch.int32)
    return ((bits + _FRACTION_BITS) & _EXPONENT_BITS).view(torch.float32)
