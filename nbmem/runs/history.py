"""A run's state, rebuilt from its event log.

The worker appends one JSON object a line to `events.jsonl`, and never changes a line. Everything that shows or resumes
a run reads that file through a `History`. After a kill, the steps past the last checkpoint are taken again, and a
`from` event says so: it voids the earlier events of later steps.
"""

import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.metrics import Tallies, metric_named
from nbmem.runs.folder import FORMAT_VERSION
from nbmem.verdict import Judgement, judge, main_metric, without_evidence, without_examples

Event = dict[str, Any]

# A rise in the validation loss matters only if it is over both of these shares: of the loss before it, and of the base
# model's. A model that has learned its task has a loss near 0, which may double and mean nothing.
LEAST_RISE = 0.03
LEAST_RISE_OF_BASE = 0.01
STEPS_FOR_SPEED = 50  # How many of the latest steps `seconds_per_step` is the median of.
_STEP_LINE = b'{"kind": "step"'


def _starting() -> Event:
    return {"doing": "Starting", "done": 0, "total": 0}


@dataclass
class History:
    """A run's events so far. `refresh` reads only what was appended since it was last called.

    A long run has many step events and the live view asks often, so those are parsed only when they are asked for.
    """

    file: Path

    # These describe the latest start or resume.
    status: Event = field(default_factory=lambda: {"status": "running"})  # With `error` if it failed.
    phase: Event = field(default_factory=_starting)
    notices: list[str] = field(default_factory=list)
    is_planned: bool = False  # Until a start has got this far, it has changed nothing of the run.
    started_at: float = 0.0
    pid: int | None = None

    # These describe the whole run.
    began_at: float = 0.0
    is_finished: bool = False  # It stays true through a later start that is refused.
    saved_step: int = 0
    best_step: int | None = None  # Set where the best checkpoint is the result, and not simply the last.
    finished_step: int | None = None  # The step at which it last finished, even if it has gone on since.
    exported_files: set[str] = field(default_factory=set)  # The one-file exports in the run's folder.
    backup: Event = field(default_factory=dict)

    # These describe the validations. The integer keys are steps.
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    scored_examples: dict[int, int] = field(default_factory=dict)  # How many the model's outputs were scored on.
    tallies: dict[int, Tallies] = field(default_factory=dict)  # Each example's share of the scores.
    groups: list[int] = field(default_factory=list)  # Which of those examples count as one. See `judge`.
    answers: dict[int, list[Event]] = field(default_factory=dict)  # Some of the base's and the result's outputs.
    samples: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    first_validation: Event = field(default_factory=dict)  # The base model's, with the time that it took.
    worst: list[dict[str, Any]] = field(default_factory=list)  # The examples that the result does worst on.
    forgetting: Event = field(default_factory=dict)  # The result's `drift`, and its `answers` to general prompts.
    strengths: list[Event] = field(default_factory=list)  # The `scores` of the result at each `strength`.

    _judgements: dict[tuple[Any, ...], Judgement] = field(default_factory=dict)  # The live view asks often.
    _steps: list[Event] = field(default_factory=list)
    _unparsed: list[bytes] = field(default_factory=list)  # Step events, and the `from` events between them.
    _device_peak_bytes: int = 0
    _host_peak_bytes: int = 0
    _ended_sessions_s: float = 0.0
    _session_line: bytes = b""  # The latest start's last event so far, up to the one that ends it.
    _first_line: bytes = b""
    _read_bytes: int = 0

    def refresh(self) -> "History":
        """Read the events that are new, and return this history."""
        with self.file.open("rb") as file:
            first_line = file.readline()
            if first_line != self._first_line:  # A new run has begun in the same folder.
                vars(self).update(vars(History(self.file)))
                self._first_line = first_line
            file.seek(self._read_bytes)
            for line in file:
                if not line.endswith(b"\n"):  # The worker is still writing it.
                    break
                self._read_bytes += len(line)
                if line.startswith(_STEP_LINE):
                    self._unparsed.append(line)
                else:
                    self._take(line)
                if self.status["status"] == "running":
                    self._session_line = line
        return self

    @property
    def steps(self) -> list[Event]:
        """The event of each step, from the first."""
        self._parse_steps()
        return self._steps

    @property
    def peak_bytes(self) -> int:
        """The peak GPU memory of the run's tensors."""
        self._parse_steps()
        return self._device_peak_bytes

    @property
    def host_peak_bytes(self) -> int:
        """The most host RAM that the run took."""
        self._parse_steps()
        return self._host_peak_bytes

    @property
    def seconds_per_step(self) -> float | None:
        """The median time of the latest steps. The first step includes warm-up, so it counts only if it is alone."""
        latest = self.steps[1:][-STEPS_FOR_SPEED:] or self.steps
        return statistics.median(step["seconds"] for step in latest) if latest else None

    @property
    def elapsed_s(self) -> float:
        """The wall time of all the run's starts together, each up to its last event."""
        last_event_at = _parse(self._session_line).get("time", self.started_at)
        return self._ended_sessions_s + last_event_at - self.started_at

    @property
    def result_step(self) -> int:
        """The step whose weights are the run's result so far."""
        return self.best_step or self.saved_step

    @property
    def base_loss(self) -> float | None:
        """The base model's validation loss, or for a run without that the first step's loss."""
        if 0 in self.scores:
            return self.scores[0].get("loss")
        return self.steps[0]["loss"] if self.steps else None

    @property
    def scored_in_mid_run(self) -> int | None:
        """How many examples the metrics of the first validation after step 0 were taken on."""
        return next((count for step, count in self.scored_examples.items() if step), None)

    @property
    def answered_by_base(self) -> int | None:
        """How many examples the base model's outputs were scored on. None if that is not recorded, and so all."""
        if list(self.scores.get(0, {})) == ["loss"]:
            return 0
        return self.scored_examples.get(0)

    @property
    def validation_losses(self) -> dict[int, float | None]:
        """The loss of each validation, by its step. None stands for one that was not finite."""
        return {step: self.scores[step].get("loss") for step in sorted(self.scores)}

    @property
    def validations_without_gain(self) -> int:
        """How many validations have followed the one with the lowest loss."""
        losses = [math.inf if loss is None else loss for loss in self.validation_losses.values()]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    # What the validations can tell.

    def compare(self, earlier_step: int, later_step: int, metric: str | None = None) -> Judgement | None:
        """Judge the later step's weights against the earlier one's, by default on the run's main metric.

        Return None unless both were validated, with each example's scores. Step 0 is the base model.
        """
        earlier, later = self.tallies.get(earlier_step), self.tallies.get(later_step)
        if not earlier or not later:
            return None
        name = metric or main_metric(earlier, later)
        # A step that was picked for its scores looks better than it is, the more so the more there were to pick from.
        is_picked = earlier_step > 0 or later_step == self.best_step
        chosen_from = max(1, len(self.scores) - 1) if is_picked else 1
        key = earlier_step, later_step, name, chosen_from
        if key not in self._judgements:
            self._judgements[key] = judge(metric_named(name), earlier[name], later[name], self.groups, chosen_from)
        return self._judgements[key]

    def judgement_at(self, step: int) -> Judgement:
        """Return the verdict on the weights of `step`, from whatever the run has recorded of them."""
        judgement = self.compare(0, step) if step else None
        if judgement:
            return judgement
        before, after = self.scores.get(0), self.scores.get(step)
        if not (step and before and after):
            return without_examples()
        has_same_examples = self.scored_examples.get(0) in (None, self.scored_examples.get(step))
        name = main_metric(before, after) if has_same_examples else "loss"
        return without_evidence(metric_named(name), before.get(name), after.get(name), self.scored_examples.get(0))

    def is_worse(self, later_step: int, than_step: int) -> bool:
        """Return whether the validation loss has risen between the steps: by more than chance, and enough to matter."""
        judgement = self.compare(than_step, later_step, "loss")
        if judgement is None or judgement.outcome != "worse":
            return False
        if judgement.before is None or judgement.after is None:
            return True
        least_rise = max(LEAST_RISE * judgement.before, LEAST_RISE_OF_BASE * (self.base_loss or 0))
        return judgement.after - judgement.before > least_rise

    @property
    def has_passed_its_best(self) -> bool:
        """Whether the latest validation is clearly worse than the best one of a trained model."""
        losses = {step: loss for step, loss in self.validation_losses.items() if step and loss is not None}
        return bool(losses) and self.is_worse(max(self.scores), min(losses, key=losses.__getitem__))

    @property
    def overfitting(self) -> str | None:
        """A warning, if the validation loss has clearly risen while the training loss has gone on falling."""
        losses = {step: loss for step, loss in self.validation_losses.items() if loss is not None}
        if len(losses) < 3 or self.best_step:
            return None
        best = min(losses, key=losses.__getitem__)
        last = max(losses)
        if not (self.is_worse(last, best) and self._training_loss_fell(best, last)):
            return None
        sentences = [
            f"The model is overfitting: its validation loss was {losses[best]:.4g} at step {best:,} and is "
            f"{losses[last]:.4g} at step {last:,}, while its training loss fell."
        ]
        if (self.file.parent / "saves/best").exists():
            sentences.append("`nbmem export --save best` gives that step's model.")
        sentences.append("Next time set `patience`, or use fewer steps or more data.")
        return " ".join(sentences)

    @property
    def advice(self) -> str | None:
        """What to do about a result that is worse than the base model, or that has no validation loss."""
        if self.scores.get(self.result_step, {}).get("loss", 0) is None:
            return "The validation loss is not finite. Check that data."
        if self.judgement_at(self.result_step).outcome == "worse":
            return "To get a result that is better than the base model, try a lower `lr`, fewer steps or more data."
        return None

    def _training_loss_fell(self, earlier_step: int, later_step: int) -> bool:
        """Compare the mean training loss of equally long stretches that end at these two steps."""
        window = max(1, min(earlier_step, later_step - earlier_step))

        def finite_losses_up_to(end: int) -> list[float]:
            return [step["loss"] for step in self.steps[max(0, end - window) : end] if step["loss"] is not None]

        earlier = finite_losses_up_to(earlier_step)
        later = finite_losses_up_to(later_step)
        return bool(earlier and later) and statistics.fmean(later) < statistics.fmean(earlier)

    # Reading events.

    def _parse_steps(self) -> None:
        lines = self._unparsed
        self._unparsed = []
        for event in filter(None, map(_parse, lines)):
            if event["kind"] == "from":
                del self._steps[event["step"] :]
            else:
                self._steps.append(event)
                self._take_peaks(event)

    def _take_peaks(self, event: Event) -> None:
        self._device_peak_bytes = max(self._device_peak_bytes, event.get("peak_bytes", 0))
        self._host_peak_bytes = max(self._host_peak_bytes, event.get("host_peak_bytes", 0))

    def _take(self, line: bytes) -> None:
        event = _parse(line)
        self._take_peaks(event)
        match event.get("kind"):
            case "start":
                self._take_start(event)
            case "planned":
                self.is_planned = True
                self.is_finished = False
            case "from":
                self._unparsed.append(line)
                self._go_back_to(event["step"])
            case "status":
                if self.status["status"] == "running":
                    self._session_line = line
                self._take_status(event)
            case "step":  # `refresh` catches these itself, unless another program has reformatted the line.
                self._unparsed.append(line)
            case "backup":
                self.backup = {key: value for key, value in event.items() if key not in ("kind", "time")}
            case "worker":
                self.pid = event["pid"]
            case "phase":
                self.phase = event
            case "score":
                self._take_score(event)
            case "new validation":  # Later scores are of other examples, and do not compare with the earlier ones.
                self._forget_scores_after(-1)
            case "result":
                self.best_step = event["step"]
            case "worst":
                self.worst = event["examples"]
            case "forgetting":
                self.forgetting = {"drift": event["drift"], "answers": event.get("answers", [])}
            case "strengths":
                self.strengths = event["rows"]
            case "samples":
                self.samples[event["step"]] = event["samples"]
            case "notice":
                self.notices.append(event["text"])
            case "save":
                self.saved_step = event["step"]
            case "export":
                self.exported_files.add(event["file"])

    def _take_start(self, event: Event) -> None:
        if event["version"] > FORMAT_VERSION:
            raise InputError(f"{self.file.parent} was written by a newer nbmem. Upgrade nbmem to read it.")
        self._ended_sessions_s = self.elapsed_s
        self.status = {"status": "running"}
        self.phase = _starting()
        self.notices = []
        self.is_planned = False
        self.started_at = event["time"]
        self.began_at = self.began_at or event["time"]

    def _go_back_to(self, last_step: int) -> None:
        """Forget everything after the checkpoint of `last_step`, because those steps are about to be repeated."""
        self.saved_step = last_step
        self.is_planned = True
        self.is_finished = False
        self.best_step = None
        self.worst = []
        self.forgetting = {}
        self.strengths = []
        self.samples = {step: samples for step, samples in self.samples.items() if step <= last_step}
        self._forget_scores_after(last_step)

    def _forget_scores_after(self, last_step: int) -> None:
        by_step: dict[int, Any]
        for by_step in (self.scores, self.scored_examples, self.tallies, self.answers):
            for step in [step for step in by_step if step > last_step]:
                del by_step[step]

    def _take_status(self, event: Event) -> None:
        self.status = event
        if event["status"] == "finished":
            self.is_finished = True
            self.finished_step = self.result_step
        elif self.is_finished and "error" in event:
            self.notices.append(f"The run stays as it finished, because it could not go on. {event['error']}")

    def _take_score(self, event: Event) -> None:
        step = event["step"]
        self.scores[step] = event["scores"]
        if step == 0:
            self.first_validation = event
        if "scored_examples" in event:
            self.scored_examples[step] = event["scored_examples"]
        self.tallies[step] = event.get("tallies", {})
        self.answers[step] = event.get("answers", [])
        self.groups = event.get("groups", [])
        self._judgements = {}


def _parse(line: bytes) -> Event:
    """Return a line's event, or an empty one for a line that a killed process left incomplete."""
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}
