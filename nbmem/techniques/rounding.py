"""Stochastic rounding of fp32 values to 16 bits.

The problem: in fine-tuning, most updates are smaller than half the gap between two neighbouring 16-bit values.
Rounding to nearest would lose every one of them.

The method: round up or down at random, with the odds that make the result right on average. An fp32 value has 13 more
bits of mantissa than fp16, and 16 more than bf16. Read as an integer, those bits say how far the value lies between its
two neighbours. Add a uniform random integer of as many bits, and then clear them: the addition carries into the bits
that are kept with just the right probability.

Drawing a random number for each weight would cost more than the update. So the noise is one fixed shuffle of all the
integers of that many bits, read from a start that the seed gives. Each weight is then equally likely to meet any of
them, which is all that it takes to be unbiased.

The invariants:

- A value that 16 bits hold exactly is unchanged, so a skipped update changes nothing.
- The noise that a weight meets depends only on the seed and on its position in its tensor. So slices, shards, the fused
  kernels and a resumed run all round alike.
- Below 6e-5, fp16 has fewer bits still, and the rest is rounded to nearest. That errs by at most 3e-8.
"""

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host

FP16_MAX = 65504.0
_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}


class Rounder:
    """Rounds to `dtype`, in slices of up to `longest` numbers."""

    def __init__(self, dtype: torch.dtype, longest: int, device: Device) -> None:
        self._period = 2 ** _DROPPED_BITS[dtype]
        with on_host():
            shuffle = torch.randperm(self._period, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            # Repeated, so that the longest slice finds its noise in one piece from any start.
            noise = shuffle.repeat(longest // self._period + 2)[: longest + self._period]
        self.noise = device.upload(noise)
        device.meter.tag(self.noise, "optimizer")

    def round_into(self, target: Tensor, exact: Tensor, seed: int) -> None:
        """Round the fp32 values of `exact` into `target`. This overwrites `exact`."""
        if target.dtype == torch.float16:
            exact.clamp_(-FP16_MAX, FP16_MAX)
        noise = self._noise_from(seed, exact.numel()).view(exact.shape)
        exact.view(torch.int32).add_(noise).bitwise_and_(-self._period)  # That mask has zeros in the dropped bits.
        target.copy_(exact)

    def fractions(self, count: int, seed: int) -> Tensor:
        """Return the same noise as numbers from 0 up to 1, for rounding to int12."""
        return self._noise_from(seed, count) / self._period

    def _noise_from(self, seed: int, count: int) -> Tensor:
        start = seed % self._period
        return self.noise[start : start + count]
