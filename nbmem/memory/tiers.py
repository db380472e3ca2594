"""Room for tensors off the device, in host RAM and then on disk, and the one way in and out of it."""

import mmap
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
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
    size_bytes: int
    disk_offset: int | None  # None in host RAM.
    array: np.ndarray | None = None
    is_pinned: bool = False  # Then the GPU copies to and from it by itself.


@dataclass
class Move:
    """It has arrived for whatever is computed after `wait`."""

    staged: Future | None = None
    wait_on_device: Callable[[], None] | None = None

    def wait(self) -> None:
        if self.staged:
            self.staged.result()
        if self.wait_on_device:
            self.wait_on_device()


class Departures:
    """Moves off the device that are under way. Their storages are freed when we wait, and so at a moment we know."""

    def __init__(self, tiers: "Tiers") -> None:
        self._tiers = tiers
        self._moves: list[tuple[Move, Any]] = []

    def start(self, pairs: list[tuple[UntypedStorage, Slot]]) -> None:
        self._moves.append((self._tiers.move(pairs, inward=False), pairs))

    def wait(self) -> None:
        moves, self._moves = self._moves, []
        for move, _ in moves:
            move.wait()


class Tiers:
    """Pinned slots travel on one stream and all others on one thread, so a read never overtakes a write."""

    def __init__(self, device: Device, host_room_bytes: int) -> None:
        self.host_bytes = self.disk_bytes = self.moved_bytes = 0
        self._device, self._host_room_bytes = device, host_room_bytes
        self._mover = ThreadPoolExecutor(1)
        self._staging: cuda.Staging | None = None
        self._file: Any = None
        self._pinned: list[Tensor] = []
        self._may_pin = device.is_cuda

    def reserve(self, size_bytes: int, *, lasts: bool = False) -> Slot:
        """Only a slot that `lasts` until the end is worth the time that pinning takes."""
        if self.host_bytes + size_bytes <= self._host_room_bytes:
            self.host_bytes += size_bytes
            if lasts and self._may_pin and size_bytes:
                return self._pinned_slot(size_bytes)
            return Slot(size_bytes, None, None if self._device.dry else np.empty(size_bytes, np.uint8))
        if self._file is None and not self._device.dry:
            # It has no name, so the space comes back however the process ends.
            self._file = tempfile.TemporaryFile(dir=cache_folder("offload"))  # noqa: SIM115
        self.disk_bytes += size_bytes
        return Slot(size_bytes, self.disk_bytes - size_bytes)

    def move(self, pairs: list[tuple[UntypedStorage, Slot]], *, inward: bool) -> Move:
        """Starts copying from the slots (inward) or to them. The caller keeps the storages alive until it is done."""
        self.moved_bytes += sum(slot.size_bytes for _, slot in pairs)
        if self._device.dry:
            return Move()
        if self._device.is_cuda and self._staging is None:
            self._staging = cuda.Staging(self._device.place)
        move, direct, staged = Move(), [], []
        for storage, slot in pairs:
            if slot.is_pinned and storage.device.type == "cuda":
                ends = _bytes_of(storage, slot), torch.from_numpy(slot.array)
                direct.append(ends if inward else ends[::-1])
            else:
                staged.append((storage, slot))
        if self._staging and direct:
            move.wait_on_device = self._staging.start_copies(direct)
        if self._staging and any(slot.is_pinned for _, slot in staged):  # The host is about to touch it.
            self._staging.finish_copies()
        if staged:
            move.staged = self._mover.submit(self._copy, staged, inward, self._staging and self._staging.mark())
        return move

    def _pinned_slot(self, size_bytes: int) -> Slot:
        with on_host():
            pages = torch.frombuffer(mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
            self._may_pin = cuda.pin_in_place(pages)
            self._pinned += [pages] * self._may_pin
            return Slot(size_bytes, None, pages.numpy(), self._may_pin)

    def close(self) -> None:
        self._mover.shutdown()
        if self._staging and self._pinned:
            self._staging.finish_copies()
        while self._pinned:
            cuda.unpin(self._pinned.pop())
        if self._file:
            self._file.close()

    def _copy(self, pairs: list[tuple[UntypedStorage, Slot]], inward: bool, mark: Any) -> None:
        while pairs:  # Emptied, so that this thread is never the one that frees a storage.
            storage, slot = pairs.pop(0)
            flat = _bytes_of(storage, slot)

            def exchange(buffer: np.ndarray, offset: int, slot: Slot = slot) -> None:
                self._exchange(slot, buffer, offset, inward)

            if self._staging and flat.is_cuda:
                self._staging.copy(flat, inward, exchange, mark)
            else:
                exchange(flat.numpy(), 0)

    def _exchange(self, slot: Slot, buffer: np.ndarray, offset: int, inward: bool) -> None:
        if slot.array is not None:
            part = slot.array[offset : offset + len(buffer)]
            np.copyto(*((buffer, part) if inward else (part, buffer)))
            return
        # Not a mapped file, whose pages would count as the process's own memory.
        transfer, done = os.preadv if inward else os.pwritev, 0
        while done < len(buffer):
            count = transfer(self._file.fileno(), [buffer[done:].data], (slot.disk_offset or 0) + offset + done)
            if not count:
                raise OSError("The file of offloaded tensors ended early.")
            done += count


def _bytes_of(storage: UntypedStorage, slot: Slot) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[: slot.size_bytes]
