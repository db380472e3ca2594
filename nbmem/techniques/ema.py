"""A moving average of the trained weights, kept in host RAM."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from nbmem.memory.torch_compat import on_host


class Store(Protocol):
    def get(self, tensor: Tensor) -> Tensor: ...

    def overwrite(self, tensor: Tensor, value: Tensor) -> None: ...


class Ema:
    """It looks back over about a tenth of the run, so that a short run is not averaged with its own start."""

    def __init__(self, weights: Mapping[str, Tensor], store: Store) -> None:
        self._live, self._store = weights, store
        with on_host():
            self.weights = {name: store.get(weight).float() for name, weight in weights.items()}

    @staticmethod
    def host_bytes(weights: Iterable[Tensor]) -> int:
        return sum(torch.float32.itemsize * weight.numel() for weight in weights if weight.requires_grad)

    def follow(self, step: int, steps: int) -> None:
        every = min(10, max(1, steps // 100))  # Each look copies every weight off the device.
        if step % every == 0 or step == steps:
            with on_host():
                for name, average in self.weights.items():
                    average.lerp_(self._store.get(self._live[name]).float(), min(1.0, every / (steps / 10 + 1)))

    def replace_weights(self) -> None:
        for name, average in self.weights.items():
            self._store.overwrite(self._live[name], average)
