"""16-bit arithmetic on a CPU, at the speed of fp32.

Most CPUs multiply 16-bit matrices a hundred times slower than fp32 ones. So products, convolutions and attention are
computed in fp32, and their results rounded to 16 bits. A GPU's tensor cores also add in fp32 and round once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from nbmem.memory.torch_compat import EagerMode

aten: Any = torch.ops.aten
STRIP_ELEMENTS = 2**23  # A large image is convolved in strips of about this many elements.

_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_LAYER_NORM_BACKWARD = aten.native_layer_norm_backward.default
_SLOW_IN_16_BITS = {
    _ATTENTION,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
}


class CpuUpcast(EagerMode):
    """Computes in fp32 the operations that a CPU does slowly, or wrongly, in 16 bits."""

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        needs_fp32 = func in _SLOW_IN_16_BITS or (func is _LAYER_NORM_BACKWARD and _sums_too_many_rows(*args))
        # Inputs of two dtypes are left alone, so that torch refuses them as it would on a GPU.
        if not needs_fp32 or args[0].itemsize != 2 or args[0].dtype != args[1].dtype:
            return func(*args, **kwargs)
        if func is aten.convolution.default and _is_worth_strips(*args):
            return _convolve_in_strips(*args)
        result = func(*map(_cast, args), **{name: _cast(value) for name, value in kwargs.items()})
        dtype = args[0].dtype
        if isinstance(result, Tensor):
            return _cast(result, dtype)
        if func is _ATTENTION:
            return _cast(result[0], dtype), result[1]  # The softmax's normaliser is fp32 in any precision.
        return tuple(_cast(tensor, dtype) for tensor in result)


def _sums_too_many_rows(gradient: Tensor, _: Tensor, row_shape: list[int], *rest: Any) -> bool:
    """Return whether LayerNorm's backward pass would lose some of the gradients of its parameters.

    A CPU adds those up over the rows in their own dtype, and a sum of like terms stops growing after 2 / eps of them.
    """
    _, wants_weight_gradient, wants_bias_gradient = rest[-1]
    rows = gradient.numel() / math.prod(row_shape)
    return (wants_weight_gradient or wants_bias_gradient) and rows > 2 / torch.finfo(gradient.dtype).eps


def _is_worth_strips(inputs: Tensor, weight: Tensor, _: Any, stride: list, padding: list, *rest: Any) -> bool:
    """Return whether this convolution is of a large image, and keeps its height."""
    dilation, is_transposed = rest[:2]
    is_large_image = inputs.ndim == 4 and inputs.numel() > 2 * STRIP_ELEMENTS and inputs.is_contiguous()
    if not is_large_image or is_transposed:
        return False
    return stride[0] == 1 and 2 * padding[0] == dilation[0] * (weight.shape[2] - 1)


def _convolve_in_strips(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: list, padding: list, *rest: Any
) -> Tensor:
    """Convolve a few rows at a time. Full fp32 copies of a VAE decoder's features would exceed a step's peak."""
    height = inputs.shape[2]
    margin = padding[0]  # The rows above and below a strip that its outputs depend on.
    strip_rows = max(1, height * STRIP_ELEMENTS // inputs.numel())
    wide_weight, wide_bias = _cast(weight), _cast(bias)
    result = None
    for top in range(0, height, strip_rows):
        first = max(0, top - margin)
        rows = inputs[:, :, first : top + strip_rows + margin]
        strip = aten.convolution.default(_cast(rows), wide_weight, wide_bias, stride, padding, *rest)
        if result is None:
            result = inputs.new_empty(*strip.shape[:2], height, strip.shape[3])
        result[:, :, top : top + strip_rows] = strip[:, :, top - first : top - first + strip_rows]
    assert result is not None
    return result


def _cast(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    if isinstance(value, Tensor) and value.dtype != dtype:
        return aten._to_copy.default(value, dtype=dtype)
    return value
