"""An exponential moving average (EMA) of the trained weights, kept in fp32 in host RAM."""

from collections.abc import Iterable, Mapping
from typing import Protocol

import torch
from torch import Tensor

from nbmem.memory.torch_compat import on_host


class Store(Protocol):
    """Reads and writes whole weights, wherever they are: on the device, offloaded, packed or sharded."""

    def get(self, tensor: Tensor) -> Tensor: ...

    def overwrite(self, tensor: Tensor, value: Tensor) -> None: ...


class Ema:
    """Averages over about the last tenth of the run, so that a short run is not averaged with its own start."""

    def __init__(self, weights: Mapping[str, Tensor], store: Store) -> None:
        self._trained = weights
        self._store = store
        with on_host():
            self.weights = {name: store.get(weight).float() for name, weight in weights.items()}

    @staticmethod
    def host_bytes(weights: Iterable[Tensor]) -> int:
        return sum(torch.float32.itemsize * weight.numel() for weight in weights if weight.requires_grad)

    def follow(self, step: int, steps: int) -> None:
        """Update the average, if an update is due after step number `step` of `steps`."""
        # An update copies every weight off the device, so a long run makes one only every few steps.
        interval_steps = min(10, max(1, steps // 100))
        if step % interval_steps != 0 and step != steps:
            return
        horizon_steps = steps / 10 + 1
        share = min(1.0, interval_steps / horizon_steps)
        with on_host():
            for name, average in self.weights.items():
                average.lerp_(self._store.get(self._trained[name]).float(), share)

    def replace_weights(self) -> None:
        """Give the model the averaged weights."""
        for name, average in self.weights.items():
            self._store.overwrite(self._trained[name], average)
