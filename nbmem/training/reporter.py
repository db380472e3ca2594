"""The run's link to its folder: it logs events there, reads earlier ones back, and hears when it is to stop."""

import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from nbmem.memory.budget import Budget, peak_resident_bytes, resident_bytes
from nbmem.memory.device import Device
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.units import total_bytes

T = TypeVar("T")

PROGRESS_EVERY_S = 1


class Stopped(Exception):
    """The user asked the run to stop. It is raised only between updates, so the weights can be saved."""


class Reporter:
    """Logs a run's events. Every rank calls it alike, and only the main one reads and writes the folder."""

    def __init__(self, folder: RunFolder, device: Device, budget: Budget, should_stop: Callable[[], bool]) -> None:
        self.folder = folder
        self.device = device
        self._budget = budget
        self._should_stop = should_stop
        self._ranks = device.ranks
        self._history = History(folder.events)
        self._phase = ""
        self._phase_logged_at_s = 0.0
        self._device_peak_bytes = 0

    def log(self, kind: str, **fields: Any) -> None:
        """Append one event to the run's events."""
        if self._ranks.is_main:
            self.folder.log(kind, **fields)

    def notify(self, text: str) -> None:
        """Log a sentence for the user to read."""
        self.log("notice", text=text)

    def recall(self, find: Callable[[History], T]) -> T:
        """Return what `find` reads from the run's history. The main rank reads it, and broadcasts it as JSON."""
        found = find(self._history.refresh()) if self._ranks.is_main else None
        return cast(T, self._ranks.broadcast(found))

    def begin(self, doing: str, done: int = 0, total: int = 0) -> None:
        """Log which phase the run is in. Progress within a phase is logged about once a second."""
        is_due = total > 0 and time.monotonic() - self._phase_logged_at_s > PROGRESS_EVERY_S
        if doing != self._phase or is_due:
            self._phase = doing
            self._phase_logged_at_s = time.monotonic()
            self.log("phase", doing=doing, done=done, total=total)

    def progress(self, doing: str, done: int = 0, total: int = 0) -> None:
        """Log the phase as `begin` does, but first raise `Stopped` if any rank was asked to stop."""
        if any(self._ranks.gather(self._should_stop())):
            raise Stopped
        self.begin(doing, done, total)

    def measure(self) -> dict[str, Any]:
        """Return the peak memory since the last call, as fields of an event. Raise if host RAM is over its budget."""
        breakdown = self.device.meter.take_peak()
        self._device_peak_bytes = max(self._device_peak_bytes, total_bytes(breakdown))
        self._budget.check_host(peak_resident_bytes(), self._device_peak_bytes)

        own = {"breakdown": breakdown, "host_bytes": resident_bytes(), "host_peak_bytes": peak_resident_bytes()}
        every_rank = self._ranks.gather(own)
        on_this_machine = every_rank[: self._ranks.local_count]
        breakdowns = [rank["breakdown"] for rank in every_rank]
        measured = {
            "peak_bytes": max(map(total_bytes, breakdowns)),
            "breakdown": max(breakdowns, key=total_bytes),
            "host_bytes": sum(rank["host_bytes"] for rank in on_this_machine),
            "host_peak_bytes": sum(rank["host_peak_bytes"] for rank in on_this_machine),
        }
        if len(every_rank) > 1:
            measured["rank_peak_bytes"] = [total_bytes(one) for one in breakdowns]
        return measured
