"""The loss scale, which lifts fp16 gradients clear of underflow."""

from collections.abc import Mapping
from typing import Any


class LossScale:
    """A power of two: it halves on overflow, and doubles after `CALM_STEPS` clean steps. It is 1 outside fp16."""

    START = 2.0**10
    LARGEST = 2.0**24
    CALM_STEPS = 200

    def __init__(self, precision: str) -> None:
        self._adapts = precision.startswith("fp16")
        self.value = self.START if self._adapts else 1.0
        self._calm_steps = 0

    def count_calm_step(self) -> None:
        self._calm_steps += 1
        if self._adapts and self._calm_steps % self.CALM_STEPS == 0:
            self.value = min(2 * self.value, self.LARGEST)

    def count_overflow(self, *, may_lower: bool) -> bool:
        """Halve the scale if that could help, and return whether it did so."""
        self._calm_steps = 0
        if not (may_lower and self._adapts and self.value > 1):
            return False
        self.value /= 2
        return True

    def numbers(self) -> dict[str, Any]:
        return {"loss_scale": self.value, "calm_steps": self._calm_steps}

    def load_numbers(self, numbers: Mapping[str, Any]) -> None:
        self.value = numbers["loss_scale"]
        self._calm_steps = numbers["calm_steps"]
