"""Stochastic rounding, which lets an update far below a 16-bit weight's spacing still count on average."""

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.modes import on_host

_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}


class Rounder:
    """Adds noise to the bits that are about to be dropped, then drops them.

    Drawing a random number for each weight would cost more than the update. So the noise is one shuffle of every
    possible value, read from a random start: each weight is as likely to meet any of them, which is all it takes.
    """

    def __init__(self, dtype: torch.dtype, longest: int, device: Device) -> None:
        self._period = 2 ** _DROPPED_BITS[dtype]
        with on_host():
            shuffle = torch.randperm(self._period, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            noise = shuffle.repeat(longest // self._period + 2)[: longest + self._period]
        self._noise = device.upload(noise)
        device.meter.tag(self._noise, "optimizer")

    def round_into(self, target: Tensor, exact: Tensor, seed: int) -> None:
        """`exact` is fp32, and is used up."""
        if target.dtype == torch.float16:
            exact.clamp_(-65504.0, 65504.0)
        start = seed % self._period
        noise = self._noise[start : start + exact.numel()].view(exact.shape)
        exact.view(torch.int32).add_(noise).bitwise_and_(-self._period)
        target.copy_(exact)
