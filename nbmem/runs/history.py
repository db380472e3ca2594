"""What a run's events add up to."""

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.runs.folder import FORMAT_VERSION

Event = dict[str, Any]


@dataclass
class History:
    """Reads only what was appended since the last `refresh`."""

    file: Path
    status: Event = field(default_factory=lambda: {"status": "running"})  # With `error` if it failed.
    phase: Event = field(default_factory=lambda: {"doing": "Starting", "done": 0, "total": 0})
    steps: list[Event] = field(default_factory=list)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)  # By step, as are the samples.
    samples: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # Since the run was last started.
    saved_step: int = 0
    peak_bytes: int = 0
    host_peak_bytes: int = 0
    pid: int | None = None
    began_at: float = 0.0
    backup: Event = field(default_factory=dict)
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
                    self._take(_parse(line))
        return self

    @property
    def seconds_per_step(self) -> float | None:
        """The median of the latest steps, without the first where there are others: it also warms things up."""
        latest = self.steps[max(1, len(self.steps) - 50) :] or self.steps
        return statistics.median(step["seconds"] for step in latest) if latest else None

    def _take(self, event: Event) -> None:
        self.peak_bytes = max(self.peak_bytes, event.get("peak_bytes", 0))
        self.host_peak_bytes = max(self.host_peak_bytes, event.get("host_peak_bytes", 0))
        match event.get("kind"):
            case "start":
                if event["version"] > FORMAT_VERSION:
                    raise InputError(f"{self.file.parent} was written by a newer nbmem. Upgrade nbmem to read it.")
                self.status, self.phase, self.notices = {"status": "running"}, History(self.file).phase, []
                self.began_at = self.began_at or event["time"]
            case "backup":
                self.backup = {key: value for key, value in event.items() if key not in ("kind", "time")}
            case "worker":
                self.pid = event["pid"]
            case "status":
                self.status = event
            case "phase":
                self.phase = event
            case "from":  # Whatever came after the save is about to happen again.
                del self.steps[event["step"] :]
                self.saved_step = event["step"]
                self.scores = {step: one for step, one in self.scores.items() if step <= event["step"]}
                self.samples = {step: one for step, one in self.samples.items() if step <= event["step"]}
            case "step":
                self.steps.append(event)
            case "score":
                self.scores[event["step"]] = event["scores"]
            case "samples":
                self.samples[event["step"]] = event["samples"]
            case "notice":
                self.notices.append(event["text"])
            case "save":
                self.saved_step = event["step"]


def _parse(line: bytes) -> Event:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        return {}  # Torn by a kill.
