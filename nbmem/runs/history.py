"""What a run's events add up to."""

import json
import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.runs.folder import FORMAT_VERSION
from nbmem.units import format_score

Event = dict[str, Any]
WORSE_RATIO = 1.01  # A smaller rise of a metric is no news.
OVERFIT_RATIO = 1.03
_STEP_LINE = b'{"kind": "step"'


@dataclass
class History:
    """Reads only what was appended since the last `refresh`, and parses the steps only when they are asked for."""

    file: Path
    status: Event = field(default_factory=lambda: {"status": "running"})  # Of the last start. With `error` if failed.
    is_planned: bool = False  # Whether the last start came so far. Until then it has changed nothing.
    is_finished: bool = False  # It stays so through a start that is refused.
    phase: Event = field(default_factory=lambda: {"doing": "Starting", "done": 0, "total": 0})
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # Validation metrics by step, as are the samples.
    scored_examples: dict[int, int] = field(
        default_factory=dict
    )  # How many are behind the metrics other than the loss.
    first_validation: Event = field(default_factory=dict)  # The base model's, with the time that it took.
    worst: list[dict[str, Any]] = field(default_factory=list)  # The examples that the result does worst on.
    samples: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # Since the run was last started.
    saved_step: int = 0
    best_step: int | None = None  # Where `patience` has made that checkpoint the result.
    finished_step: int | None = None  # Where it last finished, even if it has gone on since.
    exported_files: set[str] = field(default_factory=set)  # The one-file exports in the run's folder.
    pid: int | None = None
    began_at: float = 0.0
    started_at: float = 0.0  # Of the last start.
    backup: Event = field(default_factory=dict)
    _steps: list[Event] = field(default_factory=list)
    _unparsed: list[bytes] = field(default_factory=list)  # Steps, and the `from` events between them.
    _peaks_bytes: tuple[int, int] = (0, 0)  # On the device and on the host.
    _first_line: bytes = b""
    _read_bytes: int = 0

    def refresh(self) -> "History":
        with self.file.open("rb") as file:
            if (first_line := file.readline()) != self._first_line:  # A new run in the same folder.
                vars(self).update(vars(History(self.file)), _first_line=first_line)
            file.seek(self._read_bytes)
            for line in file:
                if line.endswith(b"\n"):
                    self._read_bytes += len(line)
                    self._unparsed.append(line) if line.startswith(_STEP_LINE) else self._take(line)
        return self

    @property
    def steps(self) -> list[Event]:
        return self._with_steps()._steps

    @property
    def peak_bytes(self) -> int:
        return self._with_steps()._peaks_bytes[0]

    @property
    def host_peak_bytes(self) -> int:
        return self._with_steps()._peaks_bytes[1]

    @property
    def seconds_per_step(self) -> float | None:
        """The median of the latest steps, without the first where there are others: it also warms things up."""
        latest = self.steps[max(1, len(self.steps) - 50) :] or self.steps
        return statistics.median(step["seconds"] for step in latest) if latest else None

    @property
    def result_step(self) -> int:
        return self.best_step or self.saved_step

    @property
    def validation_losses(self) -> dict[int, float | None]:
        return {step: self.scores[step].get("loss") for step in sorted(self.scores)}

    @property
    def validations_without_gain(self) -> int:
        losses = [math.inf if loss is None else loss for loss in self.validation_losses.values()]
        return len(losses) - 1 - losses.index(min(losses)) if losses else 0

    @property
    def overfitting(self) -> str | None:
        """A warning, if the validation loss has left its lowest behind while the training loss has gone on falling."""
        losses = {step: loss for step, loss in self.validation_losses.items() if loss is not None}
        if len(losses) < 3 or self.best_step:
            return None
        best, last = min(losses, key=losses.__getitem__), max(losses)
        trained = [one["loss"] for one in self.steps[:last] if one["loss"] is not None]
        window = max(1, min(best, last - best))
        then, now = trained[max(0, best - window) : best], trained[-window:]
        if not then or losses[last] <= OVERFIT_RATIO * losses[best] or statistics.fmean(now) >= statistics.fmean(then):
            return None
        kept = "`nbmem export --save best` gives that step's model. " * (self.file.parent / "saves/best").exists()
        return (
            f"The model is overfitting: its validation loss was {losses[best]:.4g} at step {best:,} and is "
            f"{losses[last]:.4g} at step {last:,}, while its training loss fell. {kept}"
            "Next time set patience, or use fewer steps or more data."
        )

    @property
    def regression(self) -> str | None:
        """A warning, if the result does worse on the validation data than the base model."""
        before, after = self.scores.get(0, {}), self.scores.get(self.result_step, {})
        changes = [
            f"{name} went from {format_score(name, before[name])} to {format_score(name, value)}"
            for name, value in after.items()
            if before.get(name) is not None and (value is None or value > WORSE_RATIO * before[name])
        ]
        if not changes:
            return None if after.get("loss", 0) is not None else "The validation loss is not finite. Check that data."
        return (
            f"The result is worse than the base model on the validation data: {', '.join(changes)}. "
            "Try a lower lr, fewer steps or more data."
        )

    def _with_steps(self) -> "History":
        lines, self._unparsed = self._unparsed, []
        for event in filter(None, map(_parse, lines)):
            if event["kind"] == "from":
                del self._steps[event["step"] :]
            else:
                self._steps.append(event)
                self._take_peaks(event)
        return self

    def _take_peaks(self, event: Event) -> None:
        device, host = self._peaks_bytes
        self._peaks_bytes = max(device, event.get("peak_bytes", 0)), max(host, event.get("host_peak_bytes", 0))

    def _take(self, line: bytes) -> None:
        self._take_peaks(event := _parse(line))
        match event.get("kind"):
            case "start":
                if event["version"] > FORMAT_VERSION:
                    raise InputError(f"{self.file.parent} was written by a newer nbmem. Upgrade nbmem to read it.")
                self.status, self.phase, self.notices = {"status": "running"}, History(self.file).phase, []
                self.began_at, self.started_at, self.is_planned = self.began_at or event["time"], event["time"], False
            case "planned":
                self.is_planned, self.is_finished = True, False
            case "from":  # Whatever came after the checkpoint is about to happen again.
                self._unparsed.append(line)
                self.saved_step, self.is_planned, self.is_finished = event["step"], True, False
                self.scores = {step: one for step, one in self.scores.items() if step <= event["step"]}
                self.samples = {step: one for step, one in self.samples.items() if step <= event["step"]}
                self.scored_examples = {step: one for step, one in self.scored_examples.items() if step in self.scores}
                self.best_step, self.worst = None, []
            case "status":
                self.status = event
                if event["status"] == "finished":
                    self.is_finished, self.finished_step = True, self.result_step
                elif self.is_finished and "error" in event:
                    self.notices.append(f"The run stays as it finished, for it could not go on. {event['error']}")
            case "step":  # Only if another program has laid the line out anew.
                self._unparsed.append(line)
            case "backup":
                self.backup = {key: value for key, value in event.items() if key not in ("kind", "time")}
            case "worker":
                self.pid = event["pid"]
            case "phase":
                self.phase = event
            case "score":
                self.scores[event["step"]] = event["scores"]
                self.first_validation = self.first_validation if event["step"] else event
                if "scored_examples" in event:
                    self.scored_examples[event["step"]] = event["scored_examples"]
            case "result":
                self.best_step = event["step"]
            case "worst":
                self.worst = event["examples"]
            case "samples":
                self.samples[event["step"]] = event["samples"]
            case "notice":
                self.notices.append(event["text"])
            case "save":
                self.saved_step = event["step"]
            case "export":
                self.exported_files.add(event["file"])


def _parse(line: bytes) -> Event:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}  # Torn by a kill.
