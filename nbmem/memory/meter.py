"""How many bytes are alive on the device, what they are for, and the worst moment so far."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, UntypedStorage

from nbmem.units import CATEGORIES, Breakdown


@dataclass(slots=True)
class _Entry:
    watch: weakref.ref
    size_bytes: int
    category: str
    serial: int  # Tells whether it was alive at the peak.


class Meter:
    """Follows storages until they die. A subclass finds them; `tag` says what they are for."""

    def __init__(self, granularity_bytes: int) -> None:
        self.live: Breakdown = dict.fromkeys(CATEGORIES, 0)
        self.live_bytes = 0
        self._granularity_bytes = granularity_bytes
        self._entries: dict[int, _Entry] = {}
        self._serial = 0
        self._mark_peak()

    def tag(self, tensor: Tensor, category: str) -> None:
        storage = tensor.untyped_storage()
        self._file(self._entries.get(id(storage)) or self._adopt(storage), category)

    def _file(self, entry: _Entry, category: str) -> None:
        for totals in [self.live, self._peak] if entry.serial <= self._peak_serial else [self.live]:
            totals[entry.category] -= entry.size_bytes
            totals[category] += entry.size_bytes
        entry.category = category

    def category(self, tensor: Tensor) -> str:
        entry = self._entries.get(id(tensor.untyped_storage()))
        return entry.category if entry else "activations"

    def peak(self) -> Breakdown:
        """What was alive at the worst moment since the last `take_peak`."""
        return dict(self._peak)

    def take_peak(self) -> Breakdown:
        peak = self.peak()
        self._mark_peak()
        return peak

    @contextlib.contextmanager
    def following_resizes(self) -> Iterator[None]:
        """For FSDP, which frees gathered weights by resizing their storage to nothing."""
        yield

    def _mark_peak(self) -> None:
        self._peak, self._peak_bytes, self._peak_serial = dict(self.live), self.live_bytes, self._serial

    def _add(self, storage: UntypedStorage) -> _Entry:
        key, size_bytes = id(storage), -(-storage.nbytes() // self._granularity_bytes) * self._granularity_bytes
        self._serial += 1
        watch = weakref.ref(storage, lambda _: self._remove(key))
        entry = self._entries[key] = _Entry(watch, size_bytes, "activations", self._serial)
        self.live["activations"] += size_bytes
        self.live_bytes += size_bytes
        return entry

    def _adopt(self, storage: UntypedStorage) -> _Entry:
        """A storage older than the meter was there at every moment, the peak included."""
        entry = self._add(storage)
        entry.serial = 0
        self._peak["activations"] += entry.size_bytes
        self._peak_bytes += entry.size_bytes
        return entry

    def _remove(self, key: int) -> None:
        entry = self._entries.pop(key)
        self.live[entry.category] -= entry.size_bytes
        self.live_bytes -= entry.size_bytes
