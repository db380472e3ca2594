"""Applies the optimizer to gradients that are complete: in plain PyTorch, or through the fused kernels.

A stepper measures each gradient, has the `Clipper` say how much of it counts, brings the weight to the device if it
is offloaded, updates it, and drops the gradient. Both kinds give the same weights, up to the order of sums.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import foreach_norm, local
from nbmem.seeds import seed_for
from nbmem.techniques import fused
from nbmem.techniques.clipping import Clipper, GradientScale
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS, Scratch, Update
from nbmem.techniques.rounding import Rounder
from nbmem.techniques.trained import TrainedWeight, UpdateSettings

# How many numbers of a tensor are in fp32 at a time. A CPU is quickest when they stay in its cache.
GPU_SLICE_SIZE = 2**22
CPU_SLICE_SIZE = 2**19


class StepNumbers(NamedTuple):
    """What changes from one step to the next."""

    steps_done: int
    lr: float
    unscale: Tensor | float  # The factor that gives the gradients their true values.


class Stepper(ABC):
    """Owns the norms of this step's gradients, and whatever scratch memory the updates need."""

    def __init__(self, settings: UpdateSettings, clipper: Clipper, device: Device, store: Offloader) -> None:
        self.norms: dict[str, Tensor] = {}  # By the weight's name, in the order of measuring, without the loss scale.
        self._settings = settings
        self._clipper = clipper
        self._device = device
        self._store = store

    def take_norms(self) -> dict[str, Tensor]:
        norms = self.norms
        self.norms = {}
        return norms

    @abstractmethod
    def measure(self, weights: Sequence[TrainedWeight], unscale: Tensor | float) -> None:
        """Put the norms of these gradients into `norms`."""

    @abstractmethod
    def update_all(self, weights: Sequence[TrainedWeight], joint_norm: Tensor, numbers: StepNumbers) -> None:
        """Update weights that have been measured. If the joint norm is not finite, none changes."""

    @abstractmethod
    def update_each(self, weights: Sequence[TrainedWeight], numbers: StepNumbers) -> None:
        """Measure and update weights without knowing the joint norm. Each is skipped if its own is not finite."""

    def prepare_to_update_each(self, unscale: Tensor | float) -> None:  # noqa: B027
        """Do the work that all of a backward pass's calls of `update_each` share."""

    def shares_kernel(self, trained: TrainedWeight) -> bool:
        """Return whether this weight is updated in one launch with others, if they are handed over together."""
        return False

    def _use_up(self, trained: TrainedWeight, update: Callable[[], None]) -> None:
        """Run one weight's update where the weight is on the device, and drop its gradient."""
        self._store.bring(trained.stored)
        # All that the update's time and scratch memory depend on. A dry run traces each such kind once.
        kind = (
            type(self),
            self._settings.optimizer,
            self._settings.step_in_backward,
            trained.weight.shape,
            local(trained.weight).shape,
            trained.stored.dtype,
        )
        self._device.repeat(kind, update)
        trained.weight.grad = None

    def _rounding_seed(self, trained: TrainedWeight, numbers: StepNumbers) -> int:
        return seed_for(self._settings.seed, numbers.steps_done, trained.name)


def make_stepper(
    weights: Sequence[TrainedWeight],
    settings: UpdateSettings,
    clipper: Clipper,
    device: Device,
    store: Offloader,
    *,
    is_fused: bool,
) -> Stepper:
    """Return the fused stepper if it is wanted and can take every weight, and otherwise the plain one."""
    kernels_suit = settings.optimizer in fused.OPTIMIZERS and all(fused.takes(local(one.weight)) for one in weights)
    if is_fused and kernels_suit:
        return FusedStepper(weights, settings, clipper, device, store)
    return PlainStepper(weights, settings, clipper, device, store)


class PlainStepper(Stepper):
    """Updates through optimizers.py, a slice of one tensor at a time."""

    def __init__(
        self,
        weights: Sequence[TrainedWeight],
        settings: UpdateSettings,
        clipper: Clipper,
        device: Device,
        store: Offloader,
    ) -> None:
        super().__init__(settings, clipper, device, store)
        self._optimizer = OPTIMIZERS[settings.optimizer](device)
        self._slice_size = GPU_SLICE_SIZE if device.hardware.is_gpu else CPU_SLICE_SIZE
        held = [local(trained.weight) for trained in weights]
        in_16_bits = [weight for weight in held if weight.itemsize == 2]
        longest = self._longest_slice(in_16_bits)
        self._rounder = Rounder(in_16_bits[0].dtype, longest, device) if in_16_bits else None
        self._weight_scratch = Scratch(longest, device)
        # torch's AdamW reads an fp32 gradient where it lies. The other optimizers work on a copy.
        with_copied_gradients = in_16_bits if settings.optimizer == "adamw" else held
        self._gradient_scratch = Scratch(self._longest_slice(with_copied_gradients), device)

    def measure(self, weights: Sequence[TrainedWeight], unscale: Tensor | float) -> None:
        for trained in weights:
            self.norms[trained.name] = self._norm(trained).mul_(unscale)

    def update_all(self, weights: Sequence[TrainedWeight], joint_norm: Tensor, numbers: StepNumbers) -> None:
        joint_scale = self._clipper.scale(joint_norm, joint_norm, numbers.unscale)
        for trained in weights:
            scale = joint_scale
            if self._clipper.uses_own_norm:
                scale = self._clipper.scale(self.norms[trained.name], joint_norm, numbers.unscale)
            self._use_up(trained, functools.partial(self._apply, trained, scale, numbers))

    def update_each(self, weights: Sequence[TrainedWeight], numbers: StepNumbers) -> None:
        for trained in weights:
            self._use_up(trained, functools.partial(self._measure_and_apply, trained, numbers))

    def _measure_and_apply(self, trained: TrainedWeight, numbers: StepNumbers) -> None:
        self.measure([trained], numbers.unscale)
        norm = self.norms[trained.name]
        self._apply(trained, self._clipper.scale(norm, norm, numbers.unscale), numbers)

    def _norm(self, trained: TrainedWeight) -> Tensor:
        """Return the norm of a gradient in fp32, over all the ranks that share it."""
        values = local(trained.gradient)
        if values.itemsize == 2 and not self._device.hardware.is_gpu:
            # A CPU would make a whole fp32 copy. The norm of the slices' norms is the same number.
            slices = values.reshape(-1).split(self._slice_size)
            values = torch.stack([torch.linalg.vector_norm(self._gradient_scratch.copy(one)) for one in slices])
        norm = torch.linalg.vector_norm(values, dtype=torch.float32)
        if trained.is_sharded:
            self._device.ranks.sum(norm.square_()).sqrt_()
        return norm

    def _apply(self, trained: TrainedWeight, scale: GradientScale, numbers: StepNumbers) -> None:
        weight = trained.weight
        ranks = self._device.ranks
        update = Update(
            weight=local(weight).data,
            codes=trained.stored.data if trained.is_packed else None,
            raw_gradient=local(trained.gradient),
            scale=scale,
            state=trained.state,
            step=numbers.steps_done + 1,
            lr=numbers.lr,
            weight_decay=self._settings.weight_decay if weight.ndim > 1 else 0.0,
            slice_size=self._slice_size,
            weight_scratch=self._weight_scratch,
            gradient_scratch=self._gradient_scratch,
            rounder=self._rounder if weight.itemsize == 2 else None,
            seed=self._rounding_seed(trained, numbers),
            whole_size=weight.numel(),
        )
        if trained.is_sharded:
            update.sum_over_shards = ranks.sum
            # The noise is read from the seed plus a weight's position, so each meets what it would on one rank.
            rows_before = ranks.index * math.ceil(len(weight) / ranks.count)
            update.seed += rows_before * weight.shape[1:].numel()
        self._optimizer.apply(update)

    def _longest_slice(self, weights: Iterable[Tensor]) -> int:
        """Return the size of the longest slice of any of these. A slice is never less than a row."""
        sizes = (min(weight.numel(), max(self._slice_size, weight.shape[1:].numel())) for weight in weights)
        return max(sizes, default=0)


class FusedStepper(Stepper):
    """Updates through fused.py, whose kernels also measure, clip and round."""

    def __init__(
        self,
        weights: Sequence[TrainedWeight],
        settings: UpdateSettings,
        clipper: Clipper,
        device: Device,
        store: Offloader,
    ) -> None:
        super().__init__(settings, clipper, device, store)
        in_16_bits = [trained.weight for trained in weights if trained.weight.itemsize == 2]
        noise = Rounder(in_16_bits[0].dtype, 0, device).noise if in_16_bits else None
        self._optimizer = fused.FusedOptimizer(
            settings.optimizer, settings.weight_decay, clipper.max_norm, device, noise
        )
        # A place for each norm that a kernel measures, so that none is allocated during the backward pass.
        places = torch.zeros(len(weights), device=device.place)
        self._norm_places = dict(zip((trained.name for trained in weights), places, strict=True))

    def shares_kernel(self, trained: TrainedWeight) -> bool:
        return fused.is_small(self._settings.optimizer, trained.weight.shape) and not trained.is_packed

    def measure(self, weights: Sequence[TrainedWeight], unscale: Tensor | float) -> None:
        if weights:
            norms = torch.stack(foreach_norm([trained.gradient for trained in weights], 2, torch.float32))
            self.norms |= zip((trained.name for trained in weights), norms.mul_(unscale), strict=True)

    def update_all(self, weights: Sequence[TrainedWeight], joint_norm: Tensor, numbers: StepNumbers) -> None:
        self._update(weights, self._scalars(numbers.unscale, joint_norm), numbers, have_norms=True)

    def prepare_to_update_each(self, unscale: Tensor | float) -> None:
        self._scalars_of_pass = self._scalars(unscale, joint_norm=0.0)

    def update_each(self, weights: Sequence[TrainedWeight], numbers: StepNumbers) -> None:
        self._update(weights, self._scalars_of_pass, numbers, have_norms=False)

    def _scalars(self, unscale: Tensor | float, joint_norm: Tensor | float) -> Tensor:
        return self._optimizer.scalars(unscale, self._clipper.least_norm(joint_norm), joint_norm)

    def _update(
        self, weights: Sequence[TrainedWeight], scalars: Tensor, numbers: StepNumbers, *, have_norms: bool
    ) -> None:
        def operands(trained: TrainedWeight) -> fused.Operands:
            norm = self.norms.setdefault(trained.name, self._norm_places[trained.name])
            seed = self._rounding_seed(trained, numbers)
            step = numbers.steps_done + 1
            return fused.Operands(trained.stored.data, trained.gradient, trained.state, norm, have_norms, seed, step)

        def update_alone(trained: TrainedWeight) -> None:
            if self.shares_kernel(trained):
                self._optimizer.update_small([operands(trained)], scalars, numbers.lr)
            else:
                self._optimizer.update(operands(trained), scalars, numbers.lr)

        def goes_together(trained: TrainedWeight) -> bool:
            return self.shares_kernel(trained) and not self._store.is_offloaded(trained.stored)

        self._optimizer.update_small([operands(one) for one in weights if goes_together(one)], scalars, numbers.lr)
        for trained in weights:
            if goes_together(trained):
                trained.weight.grad = None
            else:
                self._use_up(trained, functools.partial(update_alone, trained))
