"""Gradient clipping, decided on the device so that the host never waits.

Every method multiplies a gradient by min(1, max_grad_norm / norm). They differ in the norm:

    global       the joint norm, of all this step's gradients, which is known only when the backward pass has ended
    previous     the larger of the previous step's joint norm and the gradient's own, which still catches a spike
    per-tensor   the gradient's own

The fused kernels do the same in `kernels._gradient_factor`.
"""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

NORM_EPSILON = 1e-6  # As in torch's `clip_grad_norm_`.


@dataclass
class GradientScale:
    """Whether an update happens, and what its gradient is multiplied by. Both stay on the device, to avoid a sync."""

    counts: Tensor  # One, or zero when the update is skipped.
    factor: Tensor  # Undoes the loss scale, and clips. Zero when the update is skipped.

    @functools.cached_property
    def for_torchs_adamw(self) -> dict[str, Tensor]:
        """This scale as the keyword arguments that a `GradScaler` passes to torch's fused AdamW."""
        return {"grad_scale": self.factor.reciprocal(), "found_inf": 1 - self.counts}


class Clipper:
    """Clips by one `method`, or not at all if that is `off`."""

    def __init__(self, method: str, max_grad_norm: float) -> None:
        self.max_norm = math.inf if method == "off" else max_grad_norm
        self.previous_norm = 0.0  # The joint norm of the last step that did not overflow.
        self._method = method

    @property
    def uses_own_norm(self) -> bool:
        """Whether each gradient gets a factor of its own."""
        return self._method in ("previous", "per-tensor")

    def least_norm(self, joint_norm: Tensor | float) -> Tensor | float:
        """Return the norm that a gradient is clipped by, unless its own is larger."""
        if self._method == "global":
            return joint_norm
        if self._method == "previous":
            return self.previous_norm
        return 0.0

    def scale(self, norm: Tensor, known_norm: Tensor, unscale: Tensor | float) -> GradientScale:
        """Return the scale that undoes the loss scale (`unscale`) and clips by `norm`.

        The update is skipped unless `known_norm` is finite. That is the joint norm if there is one, or else `norm`.
        """
        counts = (known_norm < math.inf).float()  # NaN compares as false too.
        factor = counts * unscale
        if self._method == "previous":
            norm = norm.clamp(min=self.previous_norm)
        if self._method != "off":
            factor.div_(norm.add(NORM_EPSILON).div_(self.max_norm).clamp_(min=1.0))
        return GradientScale(counts, factor.nan_to_num_(0.0))
