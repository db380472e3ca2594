"""Stops a user's loop from clipping gradients at the two times when that would silently go wrong.

- With `step_in_backward`, the gradients are used up before `backward` returns. Clipping would find none, and do
  nothing. So until `step`, each `.grad` holds a marker that raises when it is used.
- In fp16, gradients may still be multiplied by the loss scale. Clipping would shrink them by that factor too much. So
  they are watched, and a change raises before it reaches a weight.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.torch_compat import version


class UsedUpGradient(Tensor):
    """Stands in `.grad` for a gradient that is gone. It has a shape, a dtype and a device, and no values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in ("__get__", "untyped_storage"):  # The first reads an attribute.
            return super().__torch_function__(func, types, args, kwargs)
        raise InputError(
            "With `step_in_backward` the gradients are used up during backward, so they cannot be clipped or measured "
            "afterwards. Give `max_grad_norm` to `nbmem.prepare`, and read the norm from `optimizer.grad_norm`.",
            setting="max_grad_norm",
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward has used up>"


class GradientGuard:
    """Guards the gradients of these weights, from the end of a backward pass until it is released."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._markers: dict[Tensor, Tensor] = {}  # Made at the first need, when the weights are on their device.
        self._is_marked = False
        self._scaled: dict[Tensor, tuple[int, int]] = {}  # By weight: its gradient's address and version.

    def mark_used_up(self) -> None:
        """Put a marker in place of each gradient that is gone."""
        if not self._markers:
            self._markers = _markers_for(self._weights)
        for weight, marker in self._markers.items():
            if weight.grad is None:
                weight.grad = marker
        self._is_marked = True

    def watch_scaled(self) -> None:
        """Record each gradient's address and version, to detect a change made while it bears the loss scale."""
        self._scaled = {weight: _stamp(weight.grad) for weight in self._weights if weight.grad is not None}

    def check_and_release(self) -> None:
        """Raise if a scaled gradient has been changed or replaced. Otherwise stop guarding."""
        for weight, stamp in self._scaled.items():
            if weight.grad is not None and _stamp(weight.grad) != stamp:
                raise InputError(
                    "The gradients were changed while they were still multiplied by fp16's loss scale, so any clipping "
                    "was wrong. Call `optimizer.unscale_()` first, or give `max_grad_norm` to `nbmem.prepare` and "
                    "leave the clipping to it.",
                    setting="max_grad_norm",
                )
        self.release()

    def release(self) -> None:
        self._scaled = {}
        if self._is_marked:
            self._remove_markers()

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Take the markers away for a while, so that the updater sees which gradients there really are."""
        was_marked = self._is_marked
        if was_marked:
            self._remove_markers()
        try:
            yield
        finally:
            if was_marked:
                self.mark_used_up()

    def _remove_markers(self) -> None:
        for weight, marker in self._markers.items():
            if weight.grad is marker:
                weight.grad = None
        self._is_marked = False


def _markers_for(weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """Return a marker for each weight. All those of a dtype are views of one number."""
    zeros: dict[torch.dtype, Tensor] = {}
    markers: dict[Tensor, Tensor] = {}
    for weight in weights:
        if weight.dtype not in zeros:
            zeros[weight.dtype] = torch.zeros((), dtype=weight.dtype, device=weight.device)
        markers[weight] = zeros[weight.dtype].expand(weight.shape).as_subclass(UsedUpGradient)
    return markers


def _stamp(gradient: Tensor) -> tuple[int, int]:
    return gradient.data_ptr(), version(gradient)
