"""How well a run does: the validation loss, and within `sample_share` its error rates, samples and worst examples."""

import dataclasses
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from nbmem.data.examples import Example
from nbmem.recipe import Decided
from nbmem.training.pacing import Clock
from nbmem.training.reporter import Reporter
from nbmem.training.trainer import Trainer, Validation

SHORTEST_RUN_S = 200  # A run that is shorter may sample for as long as one of this length.
LAST_SAMPLES_S = 300  # The samples of the result may always take this long, or a third of `max_hours`.
FEWEST_SCORED, WORST_EXAMPLES = 8, 5


@dataclasses.dataclass
class Evaluator:
    trainer: Trainer
    examples: Sequence[Example]
    reporter: Reporter
    clock: Clock
    passes_per_step: float  # How many passes of one example without gradients take as long as a step.

    def __post_init__(self) -> None:
        self._family, self._ranks = self.trainer.family, self.reporter.device.ranks
        self._requests = self._family.sampler.requests([], self.examples)
        self._spent_s, self._closing_s = 0.0, self.clock.durations.closing_s
        self._measured_sample_s: float | None = None
        first = self.reporter.recall(lambda history: history.first_validation)
        self._answering_s: float = first.get("answering_s", 0.0)  # For all the examples.
        self.clock.durations.validation_s = first.get("validation_s", self.clock.durations.validation_s)
        self._scored_count: int | None = self.reporter.recall(
            lambda history: next((count for step, count in history.scored_examples.items() if step), None)
        )

    def validate(self, *, scored: bool) -> Validation:
        started_s = time.monotonic()
        validation = self.trainer.validate(self.examples, scored=scored, progress=self.reporter.progress)
        self.clock.durations.validation_s = time.monotonic() - started_s - validation.answering_s
        self._answering_s = validation.answering_s if len(validation.scores) > 1 else self._answering_s
        return validation

    def with_some_scored(self, validation: Validation, recipe: Decided) -> Validation:
        """On as many examples as half of the time allows, and on the same ones throughout, so that they compare."""
        self._scored_count = self._ranks.broadcast(self._scored_count or self._affordable_count(recipe))
        if not (count := min(self._scored_count, len(self.examples)) * bool(recipe.sample_share)):
            return validation
        started_s, some = time.monotonic(), [self.examples[at * len(self.examples) // count] for at in range(count)]
        scored = self.trainer.validate(some, scored=True, progress=self.reporter.progress)
        self._spent_s += time.monotonic() - started_s
        return scored._replace(scores=scored.scores | validation.scores)

    def report(self, validation: Validation, step: int) -> None:
        times = {"validation_s": self.clock.durations.validation_s, "answering_s": validation.answering_s}
        counted = {"scored_examples": len(validation.answers)} if len(validation.scores) > 1 else {}
        self.reporter.log("score", step=step, scores=validation.scores, **counted, **times, **self.reporter.measure())

    def sample(self, step: int, recipe: Decided, *, is_last: bool) -> None:
        """The samples at the end matter most, so the earlier ones leave time for them."""
        least_s = self._least_for_last_s(recipe) * is_last
        if self._has_time(self._sample_s * (1 if is_last else 2), recipe, least_s):
            self._measured_sample_s = self._attempt("Sampling", step, lambda: self._write_samples(step))
        elif is_last and recipe.sample_share:
            self.reporter.notify(
                "Samples would have taken more than sample_share of the time. Get them with `nbmem sample`."
            )

    def find_worst(self, validation: Validation, step: int, recipe: Decided) -> None:
        def find() -> None:
            worst = self._family.task.worst_examples(self.trainer, self.examples, validation.answers, WORST_EXAMPLES)
            self.reporter.log("worst", step=step, examples=list(map(dataclasses.asdict, worst)))

        if self._family.task.has_one_right_output and (validation.answers or self._has_time(self._ranking_s, recipe)):
            self._attempt("Looking for the worst examples", step, find)

    def reserve_time(self, recipe: Decided) -> None:
        """Tells the clock what is still to come of all this."""
        durations, allowed_s = self.clock.durations, max(0, self._allowed_s(recipe) - self._spent_s)
        last_s = self._sample_s * (self._sample_s < max(allowed_s, self._least_for_last_s(recipe)))
        last_s += self._ranking_s * (last_s + self._ranking_s < allowed_s)
        count = self._scored_count or self._affordable_count(recipe)
        durations.extras_s = self._sample_s * (2 * self._sample_s < allowed_s)
        durations.extras_s += self._answering_s * count / len(self.examples)
        durations.most_extras_s = max(0, allowed_s - last_s)
        durations.closing_s = (
            self._closing_s + self._answering_s + last_s + durations.validation_s * bool(recipe.patience)
        )

    @property
    def _sample_s(self) -> float:
        passes = self._family.sampler.passes_per_sample * len(self._requests)
        return self._measured_sample_s or self.clock.durations.step_s * passes / self.passes_per_step

    @property
    def _ranking_s(self) -> float:
        """Where there are no answers to go by, that takes a validation and a round of samples."""
        is_needed = self._family.task.has_one_right_output and not self._answering_s
        return (self.clock.durations.validation_s + self._sample_s) * is_needed

    def _allowed_s(self, recipe: Decided) -> float:
        run_s = max(recipe.steps * self.clock.durations.step_s, SHORTEST_RUN_S)
        return recipe.sample_share * (min(run_s, 3600 * recipe.max_hours) if recipe.max_hours else run_s)

    def _affordable_count(self, recipe: Decided) -> int:
        if not self._answering_s:
            return 0
        each_s = self._allowed_s(recipe) / 2 / max(1, recipe.steps // recipe.eval_every)
        share = min(1.0, each_s / (self._answering_s + self.clock.durations.validation_s))
        count = int(share * len(self.examples))
        return count if count >= min(FEWEST_SCORED, len(self.examples)) else 0

    def _least_for_last_s(self, recipe: Decided) -> float:
        return min(LAST_SAMPLES_S, 3600 * (recipe.max_hours or math.inf) / 3) * bool(recipe.sample_share)

    def _has_time(self, needed_s: float, recipe: Decided, least_allowed_s: float = 0) -> bool:
        left_s = min(max(self._allowed_s(recipe) - self._spent_s, least_allowed_s), self.clock.left_s - self._closing_s)
        return self._ranks.broadcast(needed_s < left_s)

    def _attempt(self, doing: str, step: int, work: Callable[[], None]) -> float:
        """Gives the time that it took. None of this is worth a run."""
        self.reporter.progress(doing)
        started_s = time.monotonic()
        try:
            if self._ranks.is_main or self.trainer.engine.in_lockstep:
                with self.trainer.evaluating():
                    work()
        except Exception as error:
            self.reporter.notify(f"{doing} at step {step} failed, and training goes on. {error}")
        self.reporter.device.release()
        self._spent_s += (took_s := time.monotonic() - started_s)
        self.reporter.log("memory", phase="sampling", **self.reporter.measure())
        return took_s

    def _write_samples(self, step: int) -> None:
        files = self.reporter.folder
        with tempfile.TemporaryDirectory() as elsewhere:
            (folder := files.samples if self._ranks.is_main else Path(elsewhere)).mkdir(exist_ok=True)
            samples = self._family.sampler.sample(self.trainer, self._requests, folder / f"step-{step:06d}")
        self.reporter.log("samples", step=step, samples=list(map(files.describe, samples)))
