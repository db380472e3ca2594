"""How well a run does: its validation loss, its other metrics, its samples and its worst examples.

The validation loss is cheap, and is always taken. The rest needs the model to generate, which can cost more than the
training does. These "extras" may together take `sample_share` of the run's time in mid-run, and the `Evaluator` keeps
that account. The base model and the result are scored outside it, on the same examples: on all, unless a language
model would write for too long.
"""

import dataclasses
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from nbmem.data.examples import Example
from nbmem.metrics import METRICS, ratio
from nbmem.recipe import Decided
from nbmem.training.pacing import Clock, EvaluationTimes, answering_limit_s
from nbmem.training.reporter import Reporter
from nbmem.training.trainer import Trainer
from nbmem.training.validation import Validation, scoring_order, validate
from nbmem.units import HOUR_S, counted

SHORTEST_RUN_S = 200  # A shorter run may spend as long on extras as one of this length.
LAST_SAMPLES_S = 300  # The result's samples may always take this long, or a third of `max_hours`.
RESCORING_S = 60  # Scoring the result at other strengths may always take this long.
FEWEST_SCORED = 8  # A metric of fewer examples is not worth its time.
WORST_EXAMPLES = 5
KEPT_ANSWERS = 50  # So many of the model's answers go into the run's events, to be shown.
KEPT_CHARACTERS = 2000  # Of each of their texts.


class EvaluationSettings(NamedTuple):
    """The settings that evaluation reads."""

    steps: int
    eval_every: int
    sample_share: float
    max_hours: float | None
    patience: int | None
    session_hours: float | None

    @classmethod
    def of(cls, recipe: Decided) -> Self:
        """Pick them from a recipe."""
        return cls(*(getattr(recipe, name) for name in cls._fields))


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
        self._answering_s: float = first.get("answering_s", 0.0)  # To generate the outputs that are scored.
        self._scored_count: int | None = reporter.recall(lambda history: history.scored_in_mid_run)
        # How many examples the base model answered. None stands for all.
        self._answered_count: int | None = reporter.recall(lambda history: history.answered_by_base)
        self._has_base_scores = bool(first)
        self._may_fall_back = False  # Whether the best checkpoint may have to be scored at the end too.

    # Validation.

    def validate(self, *, scored: bool) -> Validation:
        """Take the loss on all validation examples, and with `scored` the task's other metrics too."""
        if not scored:
            return self._validate(answered=0)
        validation = self._validate(self._answered_count) if self._has_base_scores else self._validate_base()
        self._answering_s = validation.answering_s
        return validation

    def validate_in_mid_run(self) -> Validation:
        """Take the loss on all validation examples, and the other metrics on as many as there is time for.

        That subset stays the same throughout the run, so that its metrics can be compared.
        """
        self._scored_count = self._ranks.broadcast(self._scored_count or self._affordable_count())
        validation = self._validate(self._scored_count if self.settings.sample_share else 0)
        self._spent_s += validation.answering_s
        return validation

    def report(self, validation: Validation, step: int, *, with_answers: bool = False) -> None:
        """Log a validation as that of `step`. The base model's answers are always logged with it."""
        fields: dict[str, Any] = {"validation_s": self._validation_s, "answering_s": validation.answering_s}
        fields["tallies"] = validation.tallies
        if len(set(validation.groups)) < len(validation.groups):
            fields["groups"] = validation.groups
        if validation.answers:
            fields["scored_examples"] = len(validation.answers)
        if with_answers or step == 0:
            fields["answers"] = [answer.to_dict(KEPT_CHARACTERS) for answer in validation.answers[:KEPT_ANSWERS]]
        self._reporter.log("score", step=step, scores=validation.scores, **fields, **self._reporter.measure())
        self._may_fall_back = self._reporter.recall(lambda history: history.has_passed_its_best)

    def _validate(self, answered: int | None, limit_s: float = math.inf) -> Validation:
        started_s = time.monotonic()
        validation = validate(
            self._trainer,
            self._examples,
            answered=answered,
            answering_limit_s=limit_s,
            progress=self._reporter.progress,
            ranks=self._ranks,
        )
        self._validation_s = time.monotonic() - started_s - validation.answering_s
        return validation

    def _validate_base(self) -> Validation:
        """Score the base model, which settles how many examples the result will answer."""
        validation = self._validate(None, self._answering_limit_s)
        self._has_base_scores = True
        self._answered_count = len(validation.answers)
        labelled_count = sum(self._task.label(example) is not None for example in self._examples)
        if not 0 < self._answered_count < labelled_count:
            return validation
        scored = f"{self._answered_count:,} of the {counted(labelled_count, 'validation example')}"
        if self._answered_count < FEWEST_SCORED:
            scored = "the loss alone"
            self._answered_count = 0
            tallies = {name: each for name, each in validation.tallies.items() if not METRICS[name].tally}
            validation = Validation(tallies, validation.groups, answers=[], answering_s=0.0)
        self._reporter.notify(
            f"Writing answers is slow here, so the verdict goes by {scored}. `nbmem evaluate` scores every answer."
        )
        return validation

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
            order = scoring_order(self._task, self._examples)
            losses = list(zip(order, map(ratio, validation.tallies["loss"]), strict=True))
            outputs = [(answer.example, answer.output) for answer in validation.answers]
            worst = self._task.worst_examples(self._trainer, losses, outputs, WORST_EXAMPLES)
            self._reporter.log("worst", step=step, examples=[dataclasses.asdict(one) for one in worst])

        if self._task.has_one_right_output and (validation.answers or self._has_time(self._ranking_s)):
            self._attempt("Looking for the worst examples", step, find)

    def rescore_if_time(self, doing: str, step: int, count: int, work: Callable[[], None]) -> None:
        """Run an extra that loads and scores `count` other sets of weights, if there is time for it."""
        # The second pass is for drift, and the load takes about as long as a checkpoint.
        each_s = 2 * self._validation_s + self._answering_s + self._clock.durations.save_s
        if self._has_time(count * each_s, min(RESCORING_S, self._guaranteed_last_samples_s)):
            self._attempt(doing, step, work)

    def score_quietly(self) -> dict[str, float]:
        """Return the scores of the weights in memory on the verdict's examples, and record nothing."""
        return validate(self._trainer, self._examples, answered=self._answered_count, progress=lambda *_: None).scores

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
        elif self._may_fall_back:
            final_s += self._validation_s + self._answering_s

        extras_s = 0.0
        if 2 * self._sample_s < allowed_s:
            extras_s += self._sample_s
        if self._answering_s:
            extras_s += self._answering_s * (self._scored_count or self._affordable_count()) / self._answerable_count
        return EvaluationTimes(self._validation_s, extras_s, max(0, allowed_s - last_extras_s), final_s)

    @property
    def _allowed_s(self) -> float:
        """The time that the extras may take over the whole run."""
        run_s = max(self.settings.steps * self._clock.step_s, SHORTEST_RUN_S)
        if self.settings.max_hours:
            run_s = min(run_s, HOUR_S * self.settings.max_hours)
        return self.settings.sample_share * run_s

    @property
    def _answering_limit_s(self) -> float:
        """The time that the base model may write its answers for. Transcripts are short, and so have no limit."""
        if not self._trainer.family.spec.has_tokens:
            return math.inf
        settings = self.settings
        return answering_limit_s(settings.steps * self._clock.step_s, settings.max_hours, settings.session_hours)

    @property
    def _answerable_count(self) -> int:
        """How many examples `_answering_s` is the time of."""
        return self._answered_count or len(self._examples)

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
        return self._sample_s

    def _affordable_count(self) -> int:
        """Return how many examples each validation in mid-run can score within half of the allowed time."""
        if not self._answering_s:
            return 0
        validations = max(1, self.settings.steps // self.settings.eval_every)
        each_s = self._allowed_s / 2 / validations
        count = int(min(1.0, each_s / self._answering_s) * self._answerable_count)
        return count if count >= FEWEST_SCORED else 0

    def _has_time(self, needed_s: float, least_allowed_s: float = 0) -> bool:
        allowed_s = max(self._allowed_s - self._spent_s, least_allowed_s)
        return self._ranks.broadcast(needed_s < min(allowed_s, self._clock.spare_s))
