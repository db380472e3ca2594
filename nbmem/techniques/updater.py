"""Runs the backward pass and the optimizer step: loss scaling, all-reduce, clipping and the update.

The problem: a step must scale the loss, sum the gradients over the ranks, skip what overflowed, clip, and update. With
`step_in_backward` it must do all that for each gradient as it appears, so that the gradients never exist together.
torch's `GradScaler`, `clip_grad_norm_` and DDP wrapper each need all the gradients at once, so none can serve.

The method: a hook on each weight reports its finished gradient to the `Updater`, which only directs these parts:

    LossScale (loss_scale.py)        multiplies the loss, so that fp16 gradients do not underflow
    Reducer (reducer.py)             all-reduces (sums) the gradients, small ones in buckets
    Clipper (clipping.py)            gives the clipping multiplier for a norm, or 0 to skip the update
    Stepper (steppers.py)            computes gradient norms, and applies the optimizer in PyTorch or Triton
    RowUpdater (row_updates.py)      does all three for the used rows of tables that are on the host
    OverflowWatch (overflow.py)      counts the skipped steps, and fails the run if there are too many

Nothing here divides by the number of ranks. The caller divides each loss by the size of the whole batch.

The invariants:

- The host waits for the device once, at the end of `step`. Clipping and skipping are decided on the device, except
  for a table on the host.
- A gradient that is not finite changes no weight. It skips the whole step, but with `step_in_backward` only its own
  weight, because others have been updated already.
- Every rank makes the same updates in the same order, so the ranks' weights stay identical.
"""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import local, without_emulation
from nbmem.techniques.clipping import Clipper
from nbmem.techniques.loss_scale import LossScale
from nbmem.techniques.offload import Offloader
from nbmem.techniques.overflow import OverflowWatch
from nbmem.techniques.reducer import Reducer
from nbmem.techniques.row_updates import RowUpdater, TrainedTable
from nbmem.techniques.steppers import StepNumbers, make_stepper
from nbmem.techniques.trained import TrainedWeight, UpdateSettings


class BaseUpdater(ABC):
    """The interface that each engine implements for a training step, and its state that is not a tensor.

    `undo` collects the hooks that must come off when training ends.
    """

    def __init__(self, model: nn.Module, settings: UpdateSettings, undo: ExitStack) -> None:
        self.lr = settings.lr  # The loop sets it before each step.
        self.steps = 0  # Every update counts, also those of replay between the run's steps.
        self._replay_steps = 0
        self._previous_replay_norm = 0.0
        self.scale = LossScale(settings.precision)
        self.clipper = Clipper(settings.clipping, settings.max_grad_norm)
        self.overflows = OverflowWatch(model, settings.precision, undo)

    @abstractmethod
    def backward(self, loss: Tensor, *, last: bool, correction: Tensor | float = 1.0) -> None:
        """Accumulate the gradients of one micro-batch's loss.

        The update multiplies the accumulated gradients by the `correction` that comes with the `last` micro-batch. So
        a caller can divide each loss by a guess of the batch's token count, and correct that once the count is known.
        """

    @abstractmethod
    def step(self) -> None:
        """Finish the update, and drop the gradients. Raise `RunError` if too many steps have overflowed."""

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Take the update inside as one of replay's. Its loss has another scale, and so its own previous norm."""
        previous_task_norm = self.clipper.previous_norm
        self.clipper.previous_norm = self._previous_replay_norm
        yield
        self._previous_replay_norm = self.clipper.previous_norm
        self.clipper.previous_norm = previous_task_norm
        self._replay_steps += 1

    def numbers(self) -> dict[str, Any]:
        """Return all the state that is not a tensor, as JSON values for a checkpoint."""
        own = {"steps": self.steps - self._replay_steps, "previous_norm": self.clipper.previous_norm}
        if self._replay_steps:
            own |= {"replay_steps": self._replay_steps, "previous_replay_norm": self._previous_replay_norm}
        return own | self.scale.numbers() | self.overflows.numbers()

    def load_numbers(self, numbers: Mapping[str, Any]) -> None:
        self._replay_steps = numbers.get("replay_steps", 0)
        self._previous_replay_norm = numbers.get("previous_replay_norm", 0.0)
        self.steps = numbers["steps"] + self._replay_steps
        self.clipper.previous_norm = numbers["previous_norm"]
        self.scale.load_numbers(numbers)
        self.overflows.load_numbers({**numbers, "steps": self.steps})

    def _record(self, loss_is_finite: bool, overflowed: str | None) -> None:
        """Update the loss scale and the count of overflows after a step.

        `overflowed` names the first weight, in backward order, whose gradient is not finite. It is None if all are.
        """
        if overflowed is None:
            self.scale.count_calm_step()
            self.overflows.count_applied_step()
            return
        # The loss is computed before it is scaled, so a lower scale cannot cure a loss that is not finite.
        was_lowered = self.scale.count_overflow(may_lower=loss_is_finite)
        self.overflows.count_skipped_step(overflowed, is_curable=was_lowered)


class Updater(BaseUpdater):
    """Updates `weights` with nbmem's own optimizers. With `is_fused`, it uses their kernels where they apply."""

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[TrainedWeight],
        settings: UpdateSettings,
        device: Device,
        offloader: Offloader,
        undo: ExitStack,
        *,
        is_fused: bool,
        tables: Sequence[TrainedTable] = (),
    ) -> None:
        super().__init__(model, settings, undo)
        self._weights = weights
        self._device = device
        self._offloader = offloader
        self._steps_in_backward = settings.step_in_backward
        self._stepper = make_stepper(weights, settings, self.clipper, device, offloader, is_fused=is_fused)
        self._reducer = Reducer(weights, device)
        self._row_updater = RowUpdater(tables, settings, self.clipper, device)
        self._losses: list[Tensor] = []  # Of this step's micro-batches.
        self._gradient_multiplier: Tensor | float = 1.0  # It is correction / loss scale.
        self._is_unscaled = False  # Whether `unscale` has applied it.
        self._is_last_pass = False
        self._awaiting_all_reduce: Sequence[TrainedWeight] = ()  # They are updated once it completes.
        for trained in weights:
            hook = functools.partial(self._on_gradient, trained)
            undo.enter_context(trained.weight.register_post_accumulate_grad_hook(hook))

    @property
    def has_loss(self) -> bool:
        """Whether a backward pass has run since the last step."""
        return bool(self._losses)

    def backward(self, loss: Tensor, *, last: bool, correction: Tensor | float = 1.0) -> None:
        if self._is_unscaled:  # Scaled gradients are about to be added to them.
            self._multiply_gradients(self.scale.value)
            self._is_unscaled = False
        self._losses.append(loss.detach())
        self._set_gradient_multiplier(correction / self.scale.value)
        self._is_last_pass = last
        try:
            (loss * self.scale.value).backward()
            with without_emulation(), torch.no_grad():
                self._send_bucket()
                self._update_awaiting()
        finally:
            self._is_last_pass = False
            self._awaiting_all_reduce = ()
            self._reducer.take_bucket()  # After an exception, this discards what was never sent.

    def unscale(self) -> None:
        """Divide the gradients by the loss scale, for a user's own loop to see.

        The scale is a power of two, so this is exact in fp32. It serves only such a loop, which has one rank and passes
        no `correction`.
        """
        if self.has_loss and not self._is_unscaled and self.scale.value != 1:
            self._multiply_gradients(self._gradient_multiplier)
            self._set_gradient_multiplier(1.0)
            self._is_unscaled = True

    @torch.no_grad()
    def joint_norm(self) -> Tensor:
        """Return the global norm of this step's gradients, before clipping.

        It includes the gradients that step in backward has already applied and freed.
        """
        in_backward_order = self._with_gradients()[::-1]
        self._reducer.wait_for_sums(in_backward_order)
        if not self._steps_in_backward:
            self._stepper.take_norms()  # A user's loop may have dropped gradients that an earlier call measured.
        self._stepper.measure(in_backward_order, self._gradient_multiplier)
        self._stepper.norms |= self._row_updater.measure(self._gradient_multiplier)
        if not self._stepper.norms:
            return torch.zeros((), device=self._device.place)
        return torch.linalg.vector_norm(torch.stack(list(self._stepper.norms.values())))

    @torch.no_grad()
    def step(self) -> None:
        weights = self._with_gradients()
        if self._steps_in_backward:
            self._update_each(weights)
            self._stepper.norms |= self._row_updater.measure(self._gradient_multiplier)
            self._row_updater.update(None, self._step_numbers())
        elif weights or self._row_updater.has_gradients:
            joint_norm = self.joint_norm()
            self._stepper.update_all(weights, joint_norm, self._step_numbers())
            self._row_updater.update(joint_norm, self._step_numbers())
        self.steps += 1
        self._is_unscaled = False
        losses = self._losses
        self._losses = []
        norms = self._stepper.take_norms()
        if norms and not self._device.dry:
            self._read_outcome(losses, norms)

    def _read_outcome(self, losses: list[Tensor], norms: dict[str, Tensor]) -> None:
        """Fetch the loss and the norms from the device, in the step's one wait, and record any overflow."""
        loss = self._device.ranks.sum(sum(losses[1:], losses[0]).float().sum())
        values = torch.stack([loss, *norms.values()]).cpu()
        loss_is_finite, *norms_are_finite = values.isfinite().tolist()
        overflowed = [name for name, is_finite in zip(norms, norms_are_finite, strict=True) if not is_finite]
        if overflowed:
            self._record(loss_is_finite, overflowed[0])
        else:
            self.clipper.previous_norm = values[1:].norm().item()
            self._record(loss_is_finite, None)

    # During the last backward pass of a step, each finished gradient goes through these in turn.

    def _on_gradient(self, trained: TrainedWeight, _: Tensor) -> None:
        with without_emulation():
            self._device.meter.tag(local(trained.gradient), "gradients")  # Of a sharded one, this rank's rows.
            if not self._is_last_pass:
                return
            if not self._gains_from_bucket(trained):
                self._send([trained])
                return
            self._reducer.add_to_bucket(trained)
            if self._reducer.is_bucket_full:
                self._send_bucket()

    def _gains_from_bucket(self, trained: TrainedWeight) -> bool:
        """Return whether this gradient should wait for other small ones, to share one transfer or one kernel."""
        if not self._reducer.fits_bucket(trained) or self._is_leaving(trained):
            return False
        if self._device.ranks.count > 1:
            return True
        return self._steps_in_backward and self._stepper.shares_kernel(trained)

    def _is_leaving(self, trained: TrainedWeight) -> bool:
        """Return whether this weight must be updated at once, because its block is about to leave the device."""
        # `stored` is the tensor that holds the values: the weight itself, or its codes with `precision=int12`.
        return self._steps_in_backward and self._offloader.is_offloaded(trained.stored)

    def _send_bucket(self) -> None:
        for weights in self._reducer.take_bucket():
            self._send(weights)

    def _send(self, weights: Sequence[TrainedWeight]) -> None:
        """Start the all-reduce of these gradients. With step in backward, also arrange their update.

        An update waits for its all-reduce. Made at once, it would stop the backward pass for as long as that takes. So
        it is put off until the next gradient is ready, at the cost of holding two gradients in place of one.
        """
        self._reducer.start_sum(weights)
        if not self._steps_in_backward:
            return
        self._update_awaiting()
        if self._reducer.travels(weights[0]) and not self._is_leaving(weights[0]):
            self._awaiting_all_reduce = weights
        else:
            self._update_each(weights)

    def _update_awaiting(self) -> None:
        weights = self._awaiting_all_reduce
        self._awaiting_all_reduce = ()
        self._update_each(weights)

    def _update_each(self, weights: Sequence[TrainedWeight]) -> None:
        """Update these weights without knowing the joint norm."""
        if weights:
            self._reducer.wait_for_sums(weights)
            self._stepper.update_each(weights, self._step_numbers())

    def _step_numbers(self) -> StepNumbers:
        return StepNumbers(self.steps, self.lr, self._gradient_multiplier)

    def _set_gradient_multiplier(self, factor: Tensor | float) -> None:
        self._gradient_multiplier = factor
        if self._steps_in_backward:
            self._stepper.prepare_to_update_each(factor)

    def _with_gradients(self) -> list[TrainedWeight]:
        return [trained for trained in self._weights if trained.weight.grad is not None]

    def _multiply_gradients(self, factor: Tensor | float) -> None:
        for trained in self._with_gradients():
            trained.gradient.mul_(factor)
