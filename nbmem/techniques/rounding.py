"""Stochastic rounding of fp32 values to 16 bits.

The problem: in fine-tuning, most updates are smaller than half the gap between two neighbouring 16-bit values.
Rounding to nearest would lose every one of them.

The method: round up or down at random, with the odds that make the result right on average. An fp32 value has 13 more
bits of mantissa than fp16, and 16 more than bf16. Read as an integer, those bits say how far the value lies between its
two neighbours. Add a uniform random integer of as many bits, and then clear them: the addition carries into the bits
that are kept with just the right probability.

Drawing a random number for each weight would cost more than the update. So, with k dropped bits, the noise is one fixed
permutation of the integers below 2^k, read cyclically from the offset `seed % 2^k`. The caller draws a new seed for
each step. Over the steps each weight's noise is then uniform, which is all that it takes to be unbiased.

The invariants:

- A value that 16 bits hold exactly is unchanged, so a skipped update changes nothing.
- The noise that a weight meets depends only on the seed and on its position in its tensor, because the caller adds a
  slice's offset in its tensor to `seed`. So slices, shards, the fused kernels and a resumed run all round alike.

The limits:

- Below 6e-5, fp16 is subnormal and keeps fewer bits. The final cast rounds those to nearest, and errs by at most 3e-8.
- fp16 saturates at 65504, so that rounding up never makes a weight infinite.
- A NaN may not survive the integer addition. An update makes none, because it skips a gradient that is not finite.
"""

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host

FP16_MAX = 65504.0
_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}


class Rounder:
    """Rounds to `dtype`, at most `max_numel` elements in each call."""

    def __init__(self, dtype: torch.dtype, max_numel: int, device: Device) -> None:
        # 2^k is the permutation's length, and also the gap between two 16-bit values, counted in fp32's gaps.
        self._period = 2 ** _DROPPED_BITS[dtype]
        with on_host():  # These are real CPU tensors even in a dry run, and the memory meter does not count them.
            shuffle = torch.randperm(self._period, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
            # Repeated, so that the longest slice finds its noise in one piece from any start.
            noise = shuffle.repeat(max_numel // self._period + 2)[: max_numel + self._period]
        self.noise = device.upload(noise)
        device.meter.tag(self.noise, "optimizer")

    def round_into(self, target: Tensor, exact: Tensor, seed: int) -> None:
        """Round the fp32 values of `exact` into `target`. This overwrites `exact`."""
        if target.dtype == torch.float16:
            exact.clamp_(-FP16_MAX, FP16_MAX)
        noise = self._noise_from(seed, exact.numel()).view(exact.shape)
        exact.view(torch.int32).add_(noise).bitwise_and_(-self._period)  # -2^k is ~(2^k - 1): it clears the low k bits.
        target.copy_(exact)

    def uniform_noise(self, count: int, seed: int) -> Tensor:
        """Return the same noise scaled to [0, 1), for rounding to the 12-bit weight format of int12.py."""
        return self._noise_from(seed, count) / self._period

    def _noise_from(self, seed: int, count: int) -> Tensor:
        start = seed % self._period
        return self.noise[start : start + count]
