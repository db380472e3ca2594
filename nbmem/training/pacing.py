"""How long a run takes, how often it pauses, and how many steps fit into `max_hours`."""

import bisect
import itertools
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from nbmem.recipe import Decided
from nbmem.run_plan import Plan

FOLLOW_THE_LENGTH = "warmup_steps", "save_every", "eval_every"
LONGEST_WARMUP, MOST_STEPS = 500, 10**7
SAVE_EVERY_S = 10 * 60
VALIDATIONS = {False: 5, True: 20}  # By whether `patience` counts them.
EARLY, AIM, LATE = 0.88, 0.93, 0.97  # The end of a run, as a share of `max_hours`.


@dataclass
class Durations:
    step_s: float
    validation_s: float  # Of the loss alone.
    save_s: float
    closing_s: float  # All that follows the last checkpoint and validation.
    extras_s: float = 0.0  # Samples and error rates, at each validation in mid-run,
    most_extras_s: float = 0.0  # until `sample_share` is used up.

    @classmethod
    def forecast_by(cls, plan: Plan) -> Self:
        return cls(plan.seconds_per_step, plan.validation_s, plan.save_s, plan.closing_s)

    def rest_s(self, recipe: Decided, done: int) -> float:
        """From the end of step `done` to the end of the run."""
        saves, validations = (
            max(0, (recipe.steps - 1) // every - done // every) for every in (recipe.save_every, recipe.eval_every)
        )
        pauses_s = (saves + 1) * self.save_s + (validations + 1) * self.validation_s
        extras_s = min(validations * self.extras_s, self.most_extras_s)
        return (recipe.steps - done) * self.step_s + pauses_s + extras_s + self.closing_s

    def with_steps(self, recipe: Decided, steps: int, following: Collection[str]) -> Decided:
        """The settings in `following` change with it. Neither saving nor validation takes over a tenth of the time."""
        often = max(steps / VALIDATIONS[bool(recipe.patience)], 10)
        usual = {
            "warmup_steps": min(LONGEST_WARMUP, steps // 10),
            "save_every": min(steps, math.ceil(max(SAVE_EVERY_S, 10 * self.save_s) / self.step_s)),
            "eval_every": min(steps, math.ceil(max(often, round(10 * self.validation_s / self.step_s, 6)))),
        }
        return recipe.replace(steps=steps, **{name: usual[name] for name in usual if name in following}).decided()


def fit_into(time_s: float, plan: Plan, durations: Durations, recipe: Decided, done: int = 0) -> Decided:
    """With the most steps that end in time. The pauses follow from the forecast, so that a resume finds the same."""
    following = [name for name in plan.timed if not (done and name == "warmup_steps")]

    def with_steps(steps: int) -> Decided:
        return Durations.forecast_by(plan).with_steps(recipe, steps, following)

    lengths = range(max(1, done), max(done, plan.most_steps or MOST_STEPS) + 1)
    fitting = bisect.bisect(lengths, time_s, key=lambda steps: durations.rest_s(with_steps(steps), done))
    return with_steps(lengths[max(0, fitting - 1)])


class Clock:
    """Sizes a run from its measured speed.

    The learning rate of the warm-up does not depend on the length, so that is when the length is settled. The run is
    then the very one that its decided recipe describes. Later it is sized again only if it would end late, or early.
    """

    def __init__(self, plan: Plan, started_at: float, earlier_steps_s: Sequence[float]) -> None:
        self.durations, self._plan, self._started_at = Durations.forecast_by(plan), plan, started_at
        self._budget_s = 3600 * (plan.recipe.max_hours or math.inf)
        self._ends_s = [0.0, *itertools.accumulate(earlier_steps_s[1:])]  # Of each step, were there no pauses.
        self._has_stepped, self._is_open = False, "steps" in plan.timed or not earlier_steps_s
        self._average_steps()

    @property
    def left_s(self) -> float:
        return self._budget_s - (time.time() - self._started_at)

    @property
    def is_guessing(self) -> bool:
        return len(self._ends_s) == 1

    def bound_guess(self, seconds: float) -> None:
        if self.is_guessing:
            self.durations.step_s = min(self.durations.step_s, seconds)

    def count_step(self, seconds: float) -> None:
        """The first of a start also warms things up, and so is only a bound."""
        if self._has_stepped:
            self._ends_s.append(self._ends_s[-1] + seconds)
            self._average_steps()
        else:
            self.bound_guess(seconds)
        self._has_stepped = True

    def sized(self, recipe: Decided, done: int) -> Decided:
        end = 1 - (self.left_s - self.durations.rest_s(recipe, done)) / self._budget_s
        is_settling = done == recipe.warmup_steps + 1 or (done <= recipe.warmup_steps and done.bit_count() <= 1)
        may_grow = self._is_open and recipe.steps != self._plan.most_steps
        is_due = self._is_open and (is_settling or not self._has_stepped)
        if not (is_due or end > LATE or (may_grow and end < EARLY)):
            return recipe
        return fit_into(self.left_s - (1 - AIM) * self._budget_s, self._plan, self.durations, recipe, done)

    def _average_steps(self) -> None:
        """Over the later half, so that it follows a GPU that throttles."""
        if count := len(self._ends_s) // 2:
            self.durations.step_s = (self._ends_s[-1] - self._ends_s[-1 - count]) / count
