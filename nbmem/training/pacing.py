"""How long a run takes, and how many steps fit into `max_hours`.

The problem: a run must end within a time limit, but its learning rate falls along a schedule that needs the number of
steps beforehand, and the speed is only known once it runs.

The method: for a given number of steps, `Durations` adds up the time of the steps, of the checkpoints and validations
between them, and of the final evaluation, export and backup. `fit_into` searches for the most steps that fit, up to the
length that the run would have without a limit. The planner does that with forecast durations, and the `Clock` does it
again with measured ones.

The invariant: `warmup_steps` is frozen by the first step, and during the warm-up the learning rate does not depend on
the number of steps. That number can therefore change until the warm-up ends, and the run's final recipe, with its fixed
`steps`, still gives the same learning rates. Later the number is refitted only when the run is resumed, or if it would
otherwise end too late or much too early.
"""

import bisect
import itertools
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from nbmem.recipe import Decided
from nbmem.run_plan import Plan
from nbmem.units import HOUR_S

# The settings whose `auto` depends on the number of steps.
STEP_DEPENDENT_SETTINGS = ("warmup_steps", "save_every", "eval_every")
LONGEST_WARMUP = 500
SAVE_EVERY_S = 10 * 60
VALIDATIONS = 5
VALIDATIONS_WITH_PATIENCE = 20  # `patience` counts validations, so it needs more of them.
FEWEST_STEPS_BETWEEN_VALIDATIONS = 10
TRAINING_PER_PAUSE = 10  # Checkpoints, and validations, are spaced to cost at most a tenth of the training time.

# When a run ends, as a share of `max_hours`. It aims at AIM, and is refitted if it would end outside EARLY to LATE.
EARLY = 0.88
AIM = 0.93
LATE = 0.97

# A language model may write its answers for this share of the run's time, once before and once after. The run counts
# as at least `SHORTEST_ANSWERED_RUN_S` long, unless it has a lower limit.
ANSWERING_SHARE = 0.1
SHORTEST_ANSWERED_RUN_S = 3000
LEAST_ANSWERING_S = 20


def answering_limit_s(training_s: float, max_hours: float | None, session_hours: float | None) -> float:
    """Return how long a language model may write the answers that are scored, in a run whose steps take so long."""
    limit_s = HOUR_S * min(max_hours or math.inf, session_hours or math.inf)
    run_s = min(max(training_s, SHORTEST_ANSWERED_RUN_S), limit_s)
    return max(ANSWERING_SHARE * run_s, LEAST_ANSWERING_S)


class EvaluationTimes(NamedTuple):
    """How long the run's evaluation expects to take. The `Evaluator` works that out, and tells the `Clock`."""

    validation_s: float  # One validation, of the loss alone.
    extras_s: float  # The samples and the other metrics that come with one validation in mid-run.
    most_extras_s: float  # The time left for all such extras together, out of what `sample_share` allows.
    final_s: float  # The final evaluation: the result's metrics, samples and worst examples.


@dataclass(frozen=True)
class Durations:
    """How long each part of a run takes, as forecast or as measured."""

    step_s: float
    validation_s: float  # Of the loss alone.
    save_s: float
    closing_s: float  # The final evaluation, the export and the end of the backup.
    extras_s: float = 0.0  # This and the next are as in `EvaluationTimes`.
    most_extras_s: float = 0.0

    @classmethod
    def forecast_by(cls, plan: Plan) -> Self:
        """Return the durations that the plan's forecast expects."""
        return cls(plan.seconds_per_step, plan.validation_s, plan.save_s, plan.answering_s + plan.closing_s)

    def remaining_s(self, recipe: Decided, done: int) -> float:
        """Return the seconds from the end of step `done` to the end of the run."""

        def pauses_in_mid_run(every: int) -> int:
            return max(0, (recipe.steps - 1) // every - done // every)

        saves = pauses_in_mid_run(recipe.save_every)
        validations = pauses_in_mid_run(recipe.eval_every)
        # One more of each comes after the last step.
        pauses_s = (saves + 1) * self.save_s + (validations + 1) * self.validation_s
        extras_s = min(validations * self.extras_s, self.most_extras_s)
        return (recipe.steps - done) * self.step_s + pauses_s + extras_s + self.closing_s

    def with_steps(self, recipe: Decided, steps: int, auto_settings: Collection[str]) -> Decided:
        """Return the recipe with this many steps, and each of `auto_settings` at its default for that many."""
        validations = VALIDATIONS_WITH_PATIENCE if recipe.patience else VALIDATIONS
        between_validations = max(
            steps / validations,
            FEWEST_STEPS_BETWEEN_VALIDATIONS,
            round(TRAINING_PER_PAUSE * self.validation_s / self.step_s, 6),  # Rounded, or 3.0000001 would become 4.
        )
        between_saves = max(SAVE_EVERY_S, TRAINING_PER_PAUSE * self.save_s) / self.step_s
        defaults = {
            "warmup_steps": min(LONGEST_WARMUP, steps // 10),
            "save_every": min(steps, math.ceil(between_saves)),
            "eval_every": min(steps, math.ceil(between_validations)),
        }
        changes = {name: value for name, value in defaults.items() if name in auto_settings}
        return recipe.replace(steps=steps, **changes).decided()


def fit_into(time_s: float, plan: Plan, durations: Durations, recipe: Decided, done: int = 0) -> Decided:
    """Return the recipe with the most steps that can finish within `time_s`, counted from the end of step `done`."""
    auto_settings = list(plan.timed)  # What the user left for `max_hours` to decide.
    if done and "warmup_steps" in auto_settings:  # The steps so far used this warm-up, so it must not change.
        auto_settings.remove("warmup_steps")

    def with_steps(steps: int) -> Decided:
        # `save_every` and `eval_every` come from the forecast, not from measurements, so that a resume gets the same.
        return Durations.forecast_by(plan).with_steps(recipe, steps, auto_settings)

    lengths = range(max(1, done), max(done, plan.most_steps or recipe.steps) + 1)
    fitting = bisect.bisect(lengths, time_s, key=lambda steps: durations.remaining_s(with_steps(steps), done))
    return with_steps(lengths[max(0, fitting - 1)])


class Clock:
    """Keeps a run's measured durations, and fits its number of steps to `max_hours` by them.

    `earlier_steps_s` has the time of each step that the run took before it was resumed.
    """

    def __init__(self, plan: Plan, started_at: float, earlier_steps_s: Sequence[float]) -> None:
        self._plan = plan
        self._started_at = started_at
        self._limit_s = HOUR_S * (plan.recipe.max_hours or math.inf)
        self._durations = Durations.forecast_by(plan)
        # When each timed step would have ended, were there no pauses. The run's first step is left out.
        self._step_ends_s = [0.0, *itertools.accumulate(earlier_steps_s[1:])]
        self._has_stepped = False
        # The number of steps may grow in a new run, or where `max_hours` decides it. Otherwise it may only shrink.
        self._length_is_open = "steps" in plan.timed or not earlier_steps_s
        self._average_steps()

    @property
    def step_s(self) -> float:
        """How long a step takes."""
        return self._durations.step_s

    @property
    def elapsed_s(self) -> float:
        """The time since this start or resume."""
        return time.time() - self._started_at

    @property
    def durations(self) -> Durations:
        """How long each part of the run takes, as far as that has been measured, and otherwise as forecast."""
        return self._durations

    @property
    def left_s(self) -> float:
        """The time until `max_hours` is over. Infinite without a limit."""
        return self._limit_s - self.elapsed_s

    @property
    def spare_s(self) -> float:
        """The time that is left once the export and the end of the backup have had theirs."""
        return self.left_s - self._plan.closing_s

    def note_forward_pass(self, seconds: float) -> None:
        """Take the time of one batch without gradients as a first measure of this machine's speed."""
        if len(self._step_ends_s) == 1:
            # The backward pass takes about twice as long as the forward pass.
            self._durations = replace(self._durations, step_s=3 * seconds)
        # Each checkpoint begins with such a pass, which checks that the run has not diverged.
        self._durations = replace(self._durations, save_s=self._durations.save_s + seconds)

    def note_step(self, seconds: float) -> None:
        """Take the time of one step. A process's first step also warms things up, so it is only an upper bound."""
        if self._has_stepped:
            self._step_ends_s.append(self._step_ends_s[-1] + seconds)
            self._average_steps()
        elif len(self._step_ends_s) == 1:
            self._durations = replace(self._durations, step_s=min(self.step_s, seconds))
        self._has_stepped = True

    def note_save(self, seconds: float) -> None:
        """Take the time of one checkpoint."""
        self._durations = replace(self._durations, save_s=seconds)

    def note_evaluation(self, times: EvaluationTimes) -> None:
        """Reserve the time that evaluation expects to need."""
        self._durations = replace(
            self._durations,
            validation_s=times.validation_s,
            extras_s=times.extras_s,
            most_extras_s=times.most_extras_s,
            closing_s=self._plan.closing_s + times.final_s,
        )

    def refitted(self, recipe: Decided, done: int) -> Decided:
        """Return the recipe with the steps that the run should have, `done` being taken. It needs a `max_hours`."""
        end_share = (self.elapsed_s + self._durations.remaining_s(recipe, done)) / self._limit_s
        may_grow = self._length_is_open and recipe.steps != self._plan.most_steps
        if self._is_settling(recipe, done) or end_share > LATE or (may_grow and end_share < EARLY):
            return fit_into(self.left_s - (1 - AIM) * self._limit_s, self._plan, self._durations, recipe, done)
        return recipe

    def _is_settling(self, recipe: Decided, done: int) -> bool:
        """Return whether the length is due to be set.

        At a start or resume, at steps 1, 2, 4, 8... of warm-up, and after it.
        """
        if not self._length_is_open:
            return False
        if not self._has_stepped or done == recipe.warmup_steps + 1:
            return True
        is_power_of_two = done.bit_count() <= 1
        return done <= recipe.warmup_steps and is_power_of_two

    def _average_steps(self) -> None:
        """Average the later half of the steps, so that the figure follows a GPU that throttles."""
        count = len(self._step_ends_s) // 2
        if count:
            step_s = (self._step_ends_s[-1] - self._step_ends_s[-1 - count]) / count
            self._durations = replace(self._durations, step_s=step_s)
