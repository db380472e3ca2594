"""The memory tracker: how many bytes are alive on the device, what they are for, and the worst moment so far.

It counts storages and not tensors, because views share a storage. A weak reference tells when each one dies. A storage
is an activation until somebody tags it as a weight, a gradient or optimizer state. A tag may come after the peak, so
each storage has a serial number, which tells whether it was there already and the peak must be corrected too.
"""

import contextlib
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nbmem.memory.patches import after_each_resize
from nbmem.memory.torch_compat import EagerMode, allocates
from nbmem.units import CATEGORIES, Breakdown, format_bytes


@dataclass(slots=True)
class _Entry:
    """One live storage."""

    watch: weakref.ref  # Its callback runs only for as long as the reference itself is kept.
    size_bytes: int
    category: str
    serial: int


class Meter:
    """Follows storages until they die. A subclass finds them, and `tag` says what they are for."""

    def __init__(self, granularity_bytes: int) -> None:
        self.live: Breakdown = dict.fromkeys(CATEGORIES, 0)
        self.live_bytes = 0
        self._granularity_bytes = granularity_bytes  # An allocator rounds each size up to a multiple of this.
        self._entries: dict[int, _Entry] = {}  # By the id of the storage.
        self._serial = 0
        self._mark_peak()

    def tag(self, tensor: Tensor, category: str) -> None:
        """Count the tensor's storage under this category."""
        storage = tensor.untyped_storage()
        entry = self._entries.get(id(storage))
        if entry is None:
            entry = self._adopt(storage)
        self._move_to(category, entry)

    def category(self, tensor: Tensor) -> str:
        entry = self._entries.get(id(tensor.untyped_storage()))
        return entry.category if entry else "activations"

    def peak(self) -> Breakdown:
        """Return what was alive at the worst moment since the last `take_peak`."""
        return dict(self._peak)

    def take_peak(self) -> Breakdown:
        """Return the peak, and start looking for a new one."""
        peak = self.peak()
        self._mark_peak()
        return peak

    def following_resizes(self) -> contextlib.AbstractContextManager:
        """Notice storages that change their size. FSDP frees gathered weights by resizing them to nothing."""
        return contextlib.nullcontext()

    def _mark_peak(self) -> None:
        """Take this moment as the peak."""
        self._peak = dict(self.live)
        self._peak_bytes = self.live_bytes
        self._peak_serial = self._serial

    def _move_to(self, category: str, entry: _Entry) -> None:
        self.live[entry.category] -= entry.size_bytes
        self.live[category] += entry.size_bytes
        was_alive_at_peak = entry.serial <= self._peak_serial
        if was_alive_at_peak:
            self._peak[entry.category] -= entry.size_bytes
            self._peak[category] += entry.size_bytes
        entry.category = category

    def _add(self, storage: UntypedStorage) -> _Entry:
        """Count a new storage, as an activation."""
        key = id(storage)
        size_bytes = math.ceil(storage.nbytes() / self._granularity_bytes) * self._granularity_bytes
        self._serial += 1
        watch = weakref.ref(storage, lambda _: self._remove(key))
        entry = _Entry(watch, size_bytes, "activations", self._serial)
        self._entries[key] = entry
        self.live["activations"] += size_bytes
        self.live_bytes += size_bytes
        return entry

    def _adopt(self, storage: UntypedStorage) -> _Entry:
        """Count a storage that is older than the meter. It was there at every moment, the peak included."""
        entry = self._add(storage)
        entry.serial = 0
        self._peak["activations"] += entry.size_bytes
        self._peak_bytes += entry.size_bytes
        return entry

    def _remove(self, key: int) -> None:
        entry = self._entries.pop(key)
        self.live[entry.category] -= entry.size_bytes
        self.live_bytes -= entry.size_bytes


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the value if it is a tensor, or else the tensors in its lists and tuples, at any depth."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class MemoryTracker(Meter, EagerMode):
    """Counts the results of every operation while it is entered, and runs out of memory at `limit_bytes` as a GPU does.

    A `dry` tracker counts only `meta` tensors, and any other only real ones.
    """

    def __init__(self, *, limit_bytes: int | None = None, granularity_bytes: int = 1, dry: bool = False) -> None:
        Meter.__init__(self, granularity_bytes)
        EagerMode.__init__(self)
        self.limit_bytes = limit_bytes
        self.timeline: list[tuple[int, ...]] | None = None  # Set it to a list to record `live` at each allocation.
        self._dry = dry

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        result = self._run(func, args, kwargs)
        if not allocates(func):
            return result
        tensors = (result,) if type(result) is Tensor else tensors_in(result)  # A fast path for a lone tensor.
        for tensor in tensors:
            if tensor.is_meta == self._dry and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if id(storage) not in self._entries:
                    self._add(storage)
        self._observe()
        return result

    def following_resizes(self) -> contextlib.AbstractContextManager:
        return after_each_resize(self._count_again)

    def _count_again(self, storage: UntypedStorage) -> None:
        if id(storage) in self._entries:
            self._remove(id(storage))
            self._move_to("weights", self._add(storage))
            self._observe()

    def _run(self, operation: Any, args: tuple, kwargs: dict) -> Any:
        return operation(*args, **kwargs)

    def _observe(self) -> None:
        """Record this moment, and raise if it is over the limit."""
        if self.timeline is not None:
            self.timeline.append(tuple(self.live.values()))
        if self.limit_bytes is not None and self.live_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(
                f"Out of memory: tensors need {format_bytes(self.live_bytes)}, "
                f"and the budget leaves them {format_bytes(self.limit_bytes)}."
            )
        if self.live_bytes > self._peak_bytes:
            self._mark_peak()
