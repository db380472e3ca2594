"""Sums gradients over the ranks, by asynchronous all-reduce, while the backward pass goes on.

torch's DDP wrapper cannot be used: it reduces a gradient only after a step in backward would have used it, and the
ranks would silently drift apart. Here each sum is started from the gradient's own hook. Small gradients first wait in a
bucket, because a transfer has a fixed cost. Every rank must start the same sums in the same order.
"""

from collections.abc import Callable, Sequence

import torch

from nbmem.memory.device import Device
from nbmem.techniques.trained import TrainedWeight
from nbmem.units import MIB

LARGEST_BUCKET_BYTES = 16 * MIB
FEWEST_BUCKETS = 50  # In a small model, larger buckets would undo what step in backward saves.


class Reducer:
    """Owns the bucket, and the sums that are under way."""

    def __init__(self, weights: Sequence[TrainedWeight], device: Device) -> None:
        self._ranks = device.ranks
        self._meter = device.meter
        # Of whole weights: shards differ in size, and every rank must close its buckets at the same gradients.
        whole_bytes = sum(trained.weight.numel() * trained.weight.itemsize for trained in weights)
        self._full_bucket_bytes = min(LARGEST_BUCKET_BYTES, whole_bytes // FEWEST_BUCKETS)
        self._bucket: dict[TrainedWeight, int] = {}  # The bytes of each gradient in it.
        self._waits: dict[TrainedWeight, Callable[[], object]] = {}

    def travels(self, trained: TrainedWeight) -> bool:
        """Return whether this gradient needs an all-reduce. FSDP has already reduced those of sharded weights."""
        return self._ranks.count > 1 and not trained.is_sharded

    def fits_bucket(self, trained: TrainedWeight) -> bool:
        return not trained.is_sharded and trained.weight.nbytes <= self._full_bucket_bytes / 2

    def add_to_bucket(self, trained: TrainedWeight) -> None:
        self._bucket[trained] = trained.gradient.nbytes

    @property
    def is_bucket_full(self) -> bool:
        return sum(self._bucket.values()) >= self._full_bucket_bytes

    def take_bucket(self) -> list[list[TrainedWeight]]:
        """Empty the bucket, and return its weights in groups of one dtype."""
        by_dtype: dict[torch.dtype, list[TrainedWeight]] = {}
        for trained in self._bucket:
            by_dtype.setdefault(trained.weight.dtype, []).append(trained)
        self._bucket = {}
        return list(by_dtype.values())

    def start_sum(self, weights: Sequence[TrainedWeight]) -> None:
        """Start one all-reduce for these gradients. Several become views of one tensor, so nothing is copied back."""
        if not self.travels(weights[0]):
            return
        if len(weights) == 1:
            together = weights[0].gradient
        else:
            together = torch.cat([trained.gradient.flatten() for trained in weights])
            self._meter.tag(together, "gradients")
            parts = together.split([trained.weight.numel() for trained in weights])
            for trained, part in zip(weights, parts, strict=True):
                trained.weight.grad = part.view(trained.weight.shape)
        self._waits |= dict.fromkeys(weights, self._ranks.start_sum(together))

    def wait_for_sums(self, weights: Sequence[TrainedWeight]) -> None:
        """Make later work on the device wait until these gradients are the sums of all ranks'."""
        for trained in weights:
            if not self.travels(trained):
                continue
            if trained not in self._waits:  # It got its gradient in an earlier micro-batch, and none in the last.
                self.start_sum([trained])
            wait = self._waits.pop(trained)
            wait()
