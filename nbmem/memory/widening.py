"""16-bit arithmetic on a CPU, at near fp32 speed."""

from typing import Any

import torch
from torch import Tensor

from nbmem.memory.ledger import EagerMode

aten: Any = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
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


class Widening(EagerMode):
    """Most CPUs multiply 16-bit matrices a hundred times slower than fp32 ones.

    So products are computed in fp32 and rounded to 16 bits, which is also what a GPU's tensor cores do.
    """

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        if func not in _SLOW_IN_16_BITS or args[0].itemsize != 2 or args[0].dtype != args[1].dtype:
            return func(*args, **kwargs)
        result = func(*map(_cast, args), **{name: _cast(value) for name, value in kwargs.items()})
        dtype = args[0].dtype
        if isinstance(result, Tensor):
            return _cast(result, dtype)
        if func is _ATTENTION:
            return _cast(result[0], dtype), result[1]  # The softmax's normaliser is fp32 in any precision.
        return tuple(_cast(tensor, dtype) for tensor in result)


def _cast(value: Any, dtype: torch.dtype = torch.float32) -> Any:
    is_other = isinstance(value, Tensor) and value.dtype != dtype
    return aten._to_copy.default(value, dtype=dtype) if is_other else value
