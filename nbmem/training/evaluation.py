"""How well a run does: its validation loss, its other metrics, its samples and its worst examples.

The validation loss is cheap, and is always taken. The rest needs the model to generate, which can cost more than the
training does. These "extras" may together take `sample_share` of the run's time in mid-run, and the `Evaluator` keeps
that account. The base model and the result are always scored in full, on the same examples.
"""

import dataclasses
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from nbmem.data.examples import Example
from nbmem.recipe import Decided
from nbmem.training.pacing import Clock, EvaluationTimes
from nbmem.training.reporter import Reporter
from nbmem.training.trainer import Trainer, Validation
from nbmem.units import HOUR_S

SHORTEST_RUN_S = 200  # A shorter run may spend as long on extras as one of this length.
LAST_SAMPLES_S = 300  # The result's samples may always take this long, or a third of `max_hours`.
FEWEST_SCORED = 8  # A metric of fewer examples is not worth its time.
WORST_EXAMPLES = 5


class EvaluationSettings(NamedTuple):
    """The settings that evaluation reads."""

    steps: int
    eval_every: int
    sample_share: float
    max_hours: float | None
    patience: int | None

    @classmethod
    def of(cls, recipe: Decided) -> Self:
        """Pick them from a recipe."""
        return cls(recipe.steps, recipe.eval_every, recipe.sample_share, recipe.max_hours, recipe.patience)


class Evaluator:
    """Validates and samples, and logs the results.

    `requests` are the prompts or files to sample. `passes_per_step` is how many forward passes of one example take as
    long as a training step, from which it guesses the time of samples until it has measured that.
    """

    def __init__(
        self,
        trainer: Trainer,
        reporter: Reporter,
        clock: Clock,
        settings: EvaluationSettings,
        *,
        examples: Sequence[Example],
        requests: Sequence[Any],
        passes_per_step: float,
    ) -> None:
        self.settings = settings  # The loop replaces them when the run's length changes.
        self._trainer = trainer
        self._task = trainer.family.task
        self._sampler = trainer.family.sampler
        self._reporter = reporter
        self._ranks = reporter.device.ranks
        self._clock = clock
        self._examples = examples
        self._requests = requests
        self._passes_per_step = passes_per_step
        self._spent_s = 0.0  # On extras.
        self._measured_sample_s: float | None = None

        # A resumed run knows these from its events.
        first = reporter.recall(lambda history: history.first_validation)
        self._validation_s: float = first.get("validation_s", 0.0)
        self._answering_s: float = first.get("answering_s", 0.0)  # To generate an output for every example.
        self._scored_count: int | None = reporter.recall(lambda history: history.scored_in_mid_run)

    # Validation.

    def validate(self, *, scored: bool) -> Validation:
        """Take the loss on all validation examples, and with `scored` the task's other metrics too."""
        started_s = time.monotonic()
        validation = self._trainer.validate(self._examples, scored=scored, progress=self._reporter.progress)
        self._validation_s = time.monotonic() - started_s - validation.answering_s
        if validation.has_metrics:
            self._answering_s = validation.answering_s
        return validation

    def validate_in_mid_run(self) -> Validation:
        """Take the loss on all validation examples, and the other metrics on as many as there is time for.

        That subset stays the same throughout the run, so that its metrics can be compared.
        """
        validation = self.validate(scored=False)
        self._scored_count = self._ranks.broadcast(self._scored_count or self._affordable_count())
        count = min(self._scored_count, len(self._examples))
        if not (count and self.settings.sample_share):
            return validation
        started_s = time.monotonic()
        spread = [self._examples[at * len(self._examples) // count] for at in range(count)]
        scored = self._trainer.validate(spread, scored=True, progress=self._reporter.progress)
        self._spent_s += time.monotonic() - started_s
        return scored._replace(scores=scored.scores | validation.scores)

    def report(self, validation: Validation, step: int) -> None:
        """Log a validation as that of `step`."""
        fields: dict[str, Any] = {"validation_s": self._validation_s, "answering_s": validation.answering_s}
        if validation.has_metrics:
            fields["scored_examples"] = len(validation.answers)
        self._reporter.log("score", step=step, scores=validation.scores, **fields, **self._reporter.measure())

    # Samples and worst examples.

    def sample(self, step: int, *, is_last: bool) -> None:
        """Write samples, if there is time. Samples in mid-run must leave enough time for the final ones."""
        if is_last:
            has_time = self._has_time(self._sample_s, self._guaranteed_last_samples_s)
        else:
            has_time = self._has_time(2 * self._sample_s)
        if has_time:
            self._measured_sample_s = self._attempt("Sampling", step, lambda: self._write_samples(step))
        elif is_last and self.settings.sample_share:
            self._reporter.notify(
                "Samples would have taken more than `sample_share` of the time. Get them with `nbmem sample`."
            )

    def find_worst(self, validation: Validation, step: int) -> None:
        """Log the validation examples that the model does worst on, where the task can rank them."""

        def find() -> None:
            worst = self._task.worst_examples(self._trainer, self._examples, validation.answers, WORST_EXAMPLES)
            self._reporter.log("worst", step=step, examples=[dataclasses.asdict(one) for one in worst])

        if self._task.has_one_right_output and (validation.answers or self._has_time(self._ranking_s)):
            self._attempt("Looking for the worst examples", step, find)

    def _write_samples(self, step: int) -> None:
        run = self._reporter.folder
        # Under a sharded engine every rank must sample, but only the main one's files are kept.
        with tempfile.TemporaryDirectory() as elsewhere:
            folder = run.samples if self._ranks.is_main else Path(elsewhere)
            folder.mkdir(exist_ok=True)
            samples = self._sampler.sample(self._trainer, self._requests, folder / f"step-{step:06d}")
        self._reporter.log("samples", step=step, samples=[run.describe(sample) for sample in samples])

    def _attempt(self, doing: str, step: int, work: Callable[[], None]) -> float:
        """Run one of the extras, and return the time that it took. If it fails, training goes on."""
        self._reporter.progress(doing)
        started_s = time.monotonic()
        try:
            if self._ranks.is_main or self._trainer.engine.in_lockstep:
                with self._trainer.evaluating():
                    work()
        except Exception as error:
            self._reporter.notify(f"{doing} at step {step} failed, and training goes on. {error}")
        self._reporter.device.release()
        took_s = time.monotonic() - started_s
        self._spent_s += took_s
        self._reporter.log("memory", phase="sampling", **self._reporter.measure())
        return took_s

    # The account of time.

    def expected_times(self) -> EvaluationTimes:
        """Return how long the evaluation that is still to come should take."""
        allowed_s = max(0, self._allowed_s - self._spent_s)

        last_extras_s = 0.0
        if self._sample_s < max(allowed_s, self._guaranteed_last_samples_s):
            last_extras_s += self._sample_s
        if last_extras_s + self._ranking_s < allowed_s:
            last_extras_s += self._ranking_s
        final_s = self._answering_s + last_extras_s
        if self.settings.patience:  # The last checkpoint is validated, and then the best one.
            final_s += self._validation_s

        extras_s = 0.0
        if 2 * self._sample_s < allowed_s:
            extras_s += self._sample_s
        if self._examples:
            extras_s += self._answering_s * (self._scored_count or self._affordable_count()) / len(self._examples)
        return EvaluationTimes(self._validation_s, extras_s, max(0, allowed_s - last_extras_s), final_s)

    @property
    def _allowed_s(self) -> float:
        """The time that the extras may take over the whole run."""
        run_s = max(self.settings.steps * self._clock.step_s, SHORTEST_RUN_S)
        if self.settings.max_hours:
            run_s = min(run_s, HOUR_S * self.settings.max_hours)
        return self.settings.sample_share * run_s

    @property
    def _guaranteed_last_samples_s(self) -> float:
        """The time that the result's samples may take even when the rest has used up `sample_share`."""
        if not self.settings.sample_share:
            return 0.0
        return min(LAST_SAMPLES_S, HOUR_S * (self.settings.max_hours or math.inf) / 3)

    @property
    def _sample_s(self) -> float:
        """The time of one round of samples."""
        if self._measured_sample_s:
            return self._measured_sample_s
        passes = self._sampler.passes_per_sample * len(self._requests)
        return self._clock.step_s * passes / self._passes_per_step

    @property
    def _ranking_s(self) -> float:
        """The time to find the worst examples. It is free where the metrics have generated the outputs already."""
        if not self._task.has_one_right_output or self._answering_s:
            return 0.0
        return self._validation_s + self._sample_s

    def _affordable_count(self) -> int:
        """Return how many examples each validation in mid-run can score within half of the allowed time."""
        if not self._answering_s:
            return 0
        validations = max(1, self.settings.steps // self.settings.eval_every)
        each_s = self._allowed_s / 2 / validations
        share = min(1.0, each_s / (self._answering_s + self._validation_s))
        count = int(share * len(self._examples))
        return count if count >= min(FEWEST_SCORED, len(self._examples)) else 0

    def _has_time(self, needed_s: float, least_allowed_s: float = 0) -> bool:
        allowed_s = max(self._allowed_s - self._spent_s, least_allowed_s)
        return self._ranks.broadcast(needed_s < min(allowed_s, self._clock.spare_s))
