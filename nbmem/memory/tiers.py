"""Room for tensors off the GPU, in host RAM and then on disk, and the one way in and out of it.

A `Slot` is room for the bytes of one storage. Copies run beside the computation, by one of two routes:

- A pinned slot is copied by the GPU itself, on a side stream. The host never waits.
- Any other slot is copied by one worker thread, through the pinned buffers of `cuda.Staging`.

Each route keeps its copies in order, and a slot of a GPU tensor always takes the same route. So a read never overtakes
the write before it.
"""

import functools
import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from nbmem.memory import cuda
from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host
from nbmem.places import cache_folder


@dataclass
class Slot:
    """Room for some bytes: an array in host RAM, or a place in the offload file. In a dry run it is neither."""

    size_bytes: int
    disk_offset: int | None = None
    array: np.ndarray | None = None
    is_pinned: bool = False

    def part(self, offset: int, size_bytes: int) -> "Slot":
        """Return the slot that is these bytes of this one."""
        if self.array is not None:
            return Slot(size_bytes, array=self.array[offset : offset + size_bytes], is_pinned=self.is_pinned)
        return Slot(size_bytes, disk_offset=(self.disk_offset or 0) + offset)


Pairs = list[tuple[UntypedStorage, Slot]]


@dataclass
class Move:
    """Copies that are under way. Anything that is computed after `wait` sees their results."""

    staged: Future | None = None  # Those of the worker thread.
    wait_on_device: Callable[[], None] | None = None  # For those that the GPU makes itself.

    def wait(self) -> None:
        if self.staged:
            self.staged.result()
        if self.wait_on_device:
            self.wait_on_device()


class Departures:
    """Moves off the device that are under way. It keeps their storages alive, and frees them in `wait`.

    Memory is thus freed at the same point of every step, which is what lets a dry run forecast the peak.
    """

    def __init__(self, tiers: "Tiers") -> None:
        self._tiers = tiers
        self._moves: list[tuple[Move, Pairs]] = []

    def start(self, pairs: Pairs) -> None:
        self._moves.append((self._tiers.move(pairs, inward=False), pairs))

    def wait(self) -> None:
        moves = self._moves
        self._moves = []
        for move, _ in moves:
            move.wait()


class Tiers:
    """Hands out slots, in host RAM while `host_room_bytes` lasts and then on disk. `close` gives everything back."""

    def __init__(self, device: Device, host_room_bytes: int) -> None:
        self.host_bytes = 0
        self.disk_bytes = 0
        self.moved_bytes = 0
        self._device = device
        self._host_room_bytes = host_room_bytes
        self._may_pin = device.is_cuda
        self._worker = ThreadPoolExecutor(1)
        self._staging: cuda.Staging | None = None
        self._file: Any = None
        self._taken = ExitStack()  # The pinned pages and the file.
        self._arena = Slot(0)  # Pinned RAM from which slots that do not last are cut, again after each `rewind`.
        self._arena_pages = self._taken.enter_context(ExitStack())
        self._passing_bytes = 0  # The host RAM of such slots since the last `rewind`.

    def reserve(self, size_bytes: int, *, lasts: bool = False) -> Slot:
        """Return a new slot. Unless it `lasts` until the end, it is good only until the next `rewind`."""
        if self.host_bytes + size_bytes > self._host_room_bytes:
            return self._slot_on_disk(size_bytes)
        self.host_bytes += size_bytes
        if self._device.dry:
            return Slot(size_bytes)
        if lasts and self._may_pin and size_bytes > 0:
            return self._pinned_slot(size_bytes, self._taken)
        if not lasts:
            start = self._passing_bytes
            self._passing_bytes += size_bytes
            if 0 < self._passing_bytes <= self._arena.size_bytes:
                return self._arena.part(start, size_bytes)
        return Slot(size_bytes, array=np.empty(size_bytes, np.uint8))

    def rewind(self, host_bytes: int, disk_bytes: int) -> None:
        """Free every slot that does not last. The arguments are the totals from before the first of them.

        Pinning takes too long to be done for each such slot. So the most that they have taken so far is pinned once.
        """
        self.host_bytes, self.disk_bytes = host_bytes, disk_bytes
        if self._may_pin and self._passing_bytes > self._arena.size_bytes:
            if self._staging:
                self._staging.finish_copies()
            self._arena_pages.close()
            self._arena = Slot(0)  # First, so that the old pages are gone before the new ones are taken.
            self._arena = self._pinned_slot(self._passing_bytes, self._arena_pages)
        self._passing_bytes = 0

    def move(self, pairs: Pairs, *, inward: bool) -> Move:
        """Start copying from the slots (`inward`) or to them. The caller keeps the storages alive until it is done."""
        self.moved_bytes += sum(slot.size_bytes for _, slot in pairs)
        move = Move()
        if self._device.dry:
            return move
        if self._device.is_cuda and self._staging is None:
            self._staging = cuda.Staging(self._device.place)

        direct, staged = [], []
        for storage, slot in pairs:
            if slot.is_pinned and storage.device.type == "cuda":
                on_gpu, in_ram = _bytes_of(storage, slot), torch.from_numpy(slot.array)
                direct.append((on_gpu, in_ram) if inward else (in_ram, on_gpu))
            else:
                staged.append((storage, slot))

        if self._staging and direct:
            move.wait_on_device = self._staging.start_copies(direct)
        if self._staging and any(slot.is_pinned for _, slot in staged):
            self._staging.finish_copies()  # The host is about to touch a slot that the GPU may still be copying.
        if staged:
            mark = self._staging.mark() if self._staging else None
            move.staged = self._worker.submit(self._copy, staged, inward, mark)
        return move

    def close(self) -> None:
        """Wait for the copies that are under way, and give back the pinned memory and the file."""
        with self._taken:
            self._worker.shutdown()
            if self._staging:
                self._staging.finish_copies()
            self._staging = None
            self._arena = Slot(0)

    def _slot_on_disk(self, size_bytes: int) -> Slot:
        if self._file is None and not self._device.dry:
            # The file has no name, so its space comes back however the process ends.
            self._file = self._taken.enter_context(tempfile.TemporaryFile(dir=cache_folder("offload")))  # noqa: SIM115
        slot = Slot(size_bytes, disk_offset=self.disk_bytes)
        self.disk_bytes += size_bytes
        return slot

    def _pinned_slot(self, size_bytes: int, until: ExitStack) -> Slot:
        """Return a slot of whole pages, pinned if the driver agrees. After a refusal it is not asked again."""
        with on_host():
            pages = torch.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
            self._may_pin = cuda.pin_in_place(pages)
            if self._may_pin:
                until.callback(cuda.unpin, pages)
            return Slot(size_bytes, array=pages.numpy(), is_pinned=self._may_pin)

    # What follows runs on the worker thread.

    def _copy(self, pairs: Pairs, inward: bool, mark: Any) -> None:
        while pairs:  # The list is emptied, so that this thread is never the one that frees a storage.
            storage, slot = pairs.pop(0)
            flat = _bytes_of(storage, slot)
            exchange = functools.partial(self._read if inward else self._write, slot)
            if not (self._staging and flat.is_cuda):
                exchange(flat.numpy(), 0)
            elif inward:
                self._staging.copy_in(flat, exchange, mark)
            else:
                self._staging.copy_out(flat, exchange, mark)

    def _read(self, slot: Slot, buffer: np.ndarray, offset: int) -> None:
        if slot.array is None:
            self._transfer(os.preadv, slot, buffer, offset)
        else:
            np.copyto(buffer, slot.array[offset : offset + len(buffer)])

    def _write(self, slot: Slot, buffer: np.ndarray, offset: int) -> None:
        if slot.array is None:
            self._transfer(os.pwritev, slot, buffer, offset)
        else:
            np.copyto(slot.array[offset : offset + len(buffer)], buffer)

    def _transfer(self, system_call: Callable[..., int], slot: Slot, buffer: np.ndarray, offset: int) -> None:
        """Read or write the whole buffer. The file is not mapped, because its pages would count as our own memory."""
        start = (slot.disk_offset or 0) + offset
        done = 0
        while done < len(buffer):
            count = system_call(self._file.fileno(), [buffer[done:].data], start + done)
            if count == 0:
                raise OSError("The file of offloaded tensors ended early.")
            done += count


def _bytes_of(storage: UntypedStorage, slot: Slot) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[: slot.size_bytes]
