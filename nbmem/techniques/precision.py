"""Which dtype each weight is held in, and which the model computes in."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import BatchNorm, on_host, wrap_forward
from nbmem.settings import matches

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Precision:
    """A precision such as `fp16-mixed`, applied to one network."""

    def __init__(self, name: str, model: nn.Module, fp32_layers: Sequence[str], fp32_streams: bool) -> None:
        self.dtype = torch.float32 if "*" in fp32_layers else _DTYPES[name[:4]]
        self._mixed = name.endswith("mixed")
        self._fp32_layers = [module for path, module in model.named_modules() if path and matches(path, fp32_layers)]
        # BatchNorm's statistics are fp32, and CUDA wants its weights to match them.
        exact = self._fp32_layers + [module for module in model.modules() if isinstance(module, BatchNorm)]
        self._exact = {id(weight) for module in exact for weight in module.parameters()}
        # Where every weight and stream has one dtype, autocast would only add fp32 copies of activations.
        casts = self.dtype != torch.float32 and (self._mixed or fp32_streams or self._fp32_layers)
        self.autocast_dtype = self.dtype if casts else None

    def of(self, weight: Tensor) -> torch.dtype:
        if not weight.is_floating_point():
            return weight.dtype
        return torch.float32 if self.keeps_fp32(weight) or (self._mixed and weight.requires_grad) else self.dtype

    def keeps_fp32(self, weight: Tensor) -> bool:
        return id(weight) in self._exact

    def shield_fp32_layers(self, device: Device, undo: ExitStack) -> None:
        def in_fp32(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with device.autocast(None):
                return forward(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})

        if self.autocast_dtype:
            for module in self._fp32_layers:
                wrap_forward(module, in_fp32, undo)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}


class Rounder:
    """Stochastic rounding: noise is added to the bits that are about to be dropped, so small updates count on average.

    Drawing a random number for each weight would cost more than the update. So the noise is one shuffle of every
    possible value, read from a random start: each weight is as likely to meet any of them, which is all it takes.
    """

    def __init__(self, dtype: torch.dtype, longest: int, device: Device) -> None:
        self._period = 2 ** _DROPPED_BITS[dtype]
        with on_host():
            shuffle = torch.randperm(self._period, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            noise = shuffle.repeat(longest // self._period + 2)[: longest + self._period]
        self.noise = device.upload(noise)
        device.meter.tag(self.noise, "optimizer")

    def round_into(self, target: Tensor, exact: Tensor, seed: int) -> None:
        """`exact` is fp32, and is used up."""
        if target.dtype == torch.float16:
            exact.clamp_(-65504.0, 65504.0)
        start = seed % self._period
        noise = self.noise[start : start + exact.numel()].view(exact.shape)
        exact.view(torch.int32).add_(noise).bitwise_and_(-self._period)
        target.copy_(exact)

    def fractions(self, count: int, seed: int) -> Tensor:
        """The same noise, from 0 up to 1."""
        return self.noise[seed % self._period :][:count] / self._period
