"""Counts the steps whose update was skipped for overflow, and fails a run that skips too many.

A step is skipped, whole or in part, when a gradient is not finite. Some skips are expected: the first steps search for
a loss scale, and later the scale probes upwards once in a while. Those are *curable*: halving the scale
ends them. The others are *incurable*: the loss itself is not finite, or there is no scale left to halve. The examples
of such a step teach nothing, however often they come.

Everything here works on numbers that the step has already fetched, except the search for the layer at fault.
"""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import nn

from nbmem.errors import RunError
from nbmem.memory.tracker import tensors_in

# A run fails at once after FAILS_IN_A_ROW incurable steps, or more than MOST_RECENT_FAILURES in its last RECENT_STEPS.
FAILS_IN_A_ROW = 4
MOST_RECENT_FAILURES = 10
RECENT_STEPS = 100
# A short run meets neither limit. It fails at its end if it skipped a larger share than this, after the first search.
MOST_SKIPPED_SHARE = 0.2
ALWAYS_TOLERATED_SKIPS = 2


class OverflowWatch:
    """Is told the outcome of each step, and raises `RunError` with the layer at fault and the cure."""

    def __init__(self, model: nn.Module, precision: str, undo: ExitStack) -> None:
        self.skipped_steps = 0
        self._model = model
        self._precision = precision
        self._counted_steps = 0
        self._search_steps = 0  # The curable skips before the first step that was applied.
        self._failures_in_a_row = 0
        self._recent_failures: list[int] = []  # The numbers of the recent incurable steps.
        self._overflowed_layer = ""  # Where a gradient last overflowed.
        self._layer_at_fault: str | None = None  # Where the forward pass overflowed, if it was watched.
        self._hooks = undo.enter_context(ExitStack())

    def count_applied_step(self) -> None:
        self._count_step()
        self._failures_in_a_row = 0
        if len(self._recent_failures) < MOST_RECENT_FAILURES:
            self._hooks.close()

    def count_skipped_step(self, overflowed: str, *, is_curable: bool) -> None:
        """Count a step in which the gradient of the weight called `overflowed` was the first that was not finite."""
        is_searching = self._counted_steps == self._search_steps
        self._count_step()
        self.skipped_steps += 1
        self._overflowed_layer = overflowed.rpartition(".")[0] or overflowed
        if is_curable:
            if is_searching:
                self._search_steps += 1
            return

        self._failures_in_a_row += 1
        self._recent_failures.append(self._counted_steps)
        if self._failures_in_a_row >= FAILS_IN_A_ROW:
            raise self._failure(f"{self._failures_in_a_row} steps in a row")
        if len(self._recent_failures) > MOST_RECENT_FAILURES:
            recent_steps = min(self._counted_steps, RECENT_STEPS)
            raise self._failure(f"{len(self._recent_failures)} of the last {recent_steps} steps")
        # Watching waits for the device at every layer, so it begins only when the next failure would be the last.
        if self._failures_in_a_row == FAILS_IN_A_ROW - 1 or len(self._recent_failures) == MOST_RECENT_FAILURES:
            self._watch_layers()

    def check_finished_run(self) -> None:
        """Raise if the run as a whole skipped too large a share of its steps."""
        skipped = self.skipped_steps - self._search_steps
        steps = self._counted_steps - self._search_steps
        if skipped > ALWAYS_TOLERATED_SKIPS and skipped > MOST_SKIPPED_SHARE * steps:
            raise self._failure(f"{self.skipped_steps} of {self._counted_steps} steps")

    def summary(self) -> str | None:
        """Return a sentence on the skipped steps, or None if there were none."""
        if not self.skipped_steps:
            return None
        text = f"In {self.skipped_steps:,} of {self._counted_steps:,} steps, updates were skipped for overflow"
        if self._search_steps:
            return f"{text}: {self._search_steps} of them at the start, while the loss scale was being found."
        return f"{text}."

    def numbers(self) -> dict[str, Any]:
        return {
            "skipped_steps": self.skipped_steps,
            "search_steps": self._search_steps,
            "recent_failures": list(self._recent_failures),
        }

    def load_numbers(self, numbers: Mapping[str, Any]) -> None:
        """Restore a checkpoint's counts. A checkpoint without them is taken to have skipped nothing."""
        self._counted_steps = numbers["steps"]
        self.skipped_steps = numbers.get("skipped_steps", 0)
        self._search_steps = numbers.get("search_steps", 0)
        self._recent_failures = list(numbers.get("recent_failures", []))

    def _count_step(self) -> None:
        self._counted_steps += 1
        self._recent_failures = [step for step in self._recent_failures if step > self._counted_steps - RECENT_STEPS]

    def _watch_layers(self) -> None:
        self._hooks.close()
        self._layer_at_fault = None
        for name, module in self._model.named_modules():
            self._hooks.enter_context(module.register_forward_hook(functools.partial(self._check_layer, name)))

    def _check_layer(self, name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        """Note the first layer that makes finite inputs into an output that is not."""
        if self._layer_at_fault is None and not _is_finite(output) and _is_finite(inputs):
            self._layer_at_fault = name

    def _failure(self, how_many: str) -> RunError:
        layer = self._layer_at_fault or self._overflowed_layer
        if self._precision.startswith("fp16"):
            cure = f"Keep it in fp32 with `fp32_layers={layer}`, or use `precision=fp32` (bf16 where the GPU has it)"
        else:
            cure = "Lower `lr`, and check the data for values that are not finite"
        return RunError(
            f"{how_many} overflowed in {self._precision}, first in the layer {layer}. {cure}. "
            "No weight was changed by a value that is not finite."
        )


def _is_finite(value: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors_in(value) if tensor.is_floating_point())
