"""What a run tells its folder as it goes, and where it hears that it is to stop."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar

from nbmem.memory.budget import Budget, peak_resident_bytes, resident_bytes
from nbmem.memory.device import Device
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.units import total_bytes

T = TypeVar("T")


class Stopped(Exception):
    """Raised only where the weights are whole."""


@dataclasses.dataclass
class Reporter:
    """Every rank calls it alike, and only the leading one reads and writes the folder."""

    folder: RunFolder
    device: Device
    budget: Budget
    should_stop: Callable[[], bool]

    def __post_init__(self) -> None:
        self._ranks, self._history = self.device.ranks, History(self.folder.events)
        self._phase, self._device_peak_bytes = ("", 0.0), 0

    def log(self, kind: str, **fields: Any) -> None:
        if self._ranks.is_main:
            self.folder.log(kind, **fields)

    def notify(self, text: str) -> None:
        self.log("notice", text=text)

    def recall(self, find: Callable[[History], T]) -> T:
        """Something of the run's events so far. It reaches the other ranks as JSON."""
        return self._ranks.broadcast(find(self._history.refresh()) if self._ranks.is_main else None)  # type: ignore[return-value]

    def begin(self, doing: str, done: int = 0, total: int = 0) -> None:
        if doing != self._phase[0] or (total and time.monotonic() - self._phase[1] > 1):
            self._phase = doing, time.monotonic()
            self.log("phase", doing=doing, done=done, total=total)

    def progress(self, doing: str, done: int = 0, total: int = 0) -> None:
        """As `begin`, for work that may be broken off."""
        if any(self._ranks.gather(self.should_stop())):
            raise Stopped
        self.begin(doing, done, total)

    def measure(self) -> dict[str, Any]:
        """Memory since the last measurement. This is also where the budget for host RAM is enforced."""
        breakdown = self.device.meter.take_peak()
        self._device_peak_bytes = max(self._device_peak_bytes, total_bytes(breakdown))
        self.budget.check_host(peak_resident_bytes(), self._device_peak_bytes)
        ranks = self._ranks.gather([breakdown, resident_bytes(), peak_resident_bytes()])
        peaks_bytes, here = [total_bytes(rank[0]) for rank in ranks], ranks[: self._ranks.local_count]
        measured = {"peak_bytes": max(peaks_bytes), "breakdown": max((rank[0] for rank in ranks), key=total_bytes)}
        measured |= {"host_bytes": sum(rank[1] for rank in here), "host_peak_bytes": sum(rank[2] for rank in here)}
        return measured | ({"rank_peak_bytes": peaks_bytes} if len(ranks) > 1 else {})
