"""Activation offload: what the forward pass saves for backward is kept off the device in between.

It works through autograd's hooks for saved tensors. Each is packed as a function that gives it back. The unit is the
storage, so its several views are copied only once. Backward asks for them from the last to the first, so asking for one
also starts fetching the one that was saved before it. From the second pass on their slots are pinned, so the GPU makes
the copies by itself, and the host never waits.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from nbmem.memory.device import Device
from nbmem.memory.tiers import Departures, Move, Tiers
from nbmem.memory.torch_compat import version
from nbmem.techniques.offload import Offloader
from nbmem.units import KIB

SMALLEST_BYTES = 4 * KIB


class _OffloadedStorage:
    """The storage of a saved tensor, with its slot. It lives for as long as autograd may still ask for it."""

    def __init__(self, saved: Tensor, device: Device, tiers: Tiers, earlier: "_OffloadedStorage | None") -> None:
        self._storage: UntypedStorage | None = None  # Once it is wanted again.
        self._arrival: Move | None = None
        self._device = device
        self._tiers = tiers
        self._original = weakref.ref(saved.untyped_storage())
        self._version = version(saved)
        self._earlier = weakref.ref(earlier) if earlier else None
        self.slot = tiers.reserve(saved.untyped_storage().nbytes())

    def holds(self, saved: Tensor) -> bool:
        """Return whether the slot has this tensor's bytes: the storage is the same, and has not changed since."""
        return self._original() is saved.untyped_storage() and self._version == version(saved)

    def view(self, dtype: torch.dtype, *layout: Any) -> Tensor:
        """Return a saved tensor on the device, from its dtype, offset, shape and strides."""
        self.start_fetching()
        earlier = self._earlier() if self._earlier else None
        if earlier:
            earlier.start_fetching()
        if self._arrival:
            self._arrival.wait()
        assert self._storage is not None
        return torch.empty(0, dtype=dtype, device=self._device.place).set_(self._storage, *layout)

    def start_fetching(self) -> None:
        if self._storage is None:
            self._storage = self._original()  # Something else may have kept it on the device.
        if self._storage is None:
            room = torch.empty(self.slot.size_bytes, dtype=torch.uint8, device=self._device.place)
            self._storage = room.untyped_storage()
            self._arrival = self._tiers.move([(self._storage, self.slot)], inward=True)

    def __del__(self) -> None:
        # It may have been fetched ahead and never used. Its memory must not be reused while it fills.
        if self._arrival and self._arrival.staged:
            self._arrival.staged.exception()  # This waits, and never raises.
        elif self._arrival:
            self._arrival.wait()


class ActivationOffload:
    """Offloads the first `room_bytes` of each forward pass's saved activations, which are the last to be needed."""

    def __init__(self, room_bytes: int, offloader: Offloader, device: Device, tiers: Tiers) -> None:
        self._room_bytes = room_bytes
        self._offloader = offloader
        self._device = device
        self._tiers = tiers
        self._lasting_bytes = tiers.host_bytes, tiers.disk_bytes  # What the offloaded blocks take.
        self._leaving = Departures(tiers)
        self._alive = weakref.WeakSet[_OffloadedStorage]()  # Of all passes.

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        if not self._alive:  # The earlier passes' slots are free again.
            self._tiers.rewind(*self._lasting_bytes)
        this_pass = _Pass(self._room_bytes)
        try:
            with torch.autograd.graph.saved_tensors_hooks(functools.partial(self._pack, this_pass), lambda get: get()):
                yield
        finally:
            this_pass.latest = None
            self._leaving.wait()

    def _pack(self, this_pass: "_Pass", saved: Tensor) -> Callable[[], Tensor]:
        """Return the function that will give this tensor back to the backward pass."""
        if saved.is_conj() or saved.is_neg():  # These are flags beside the bytes, and a rebuilt view would lack them.
            return saved.detach().detach
        refetch = self._offloader.refetcher(saved)
        if refetch:
            return refetch
        offloaded = this_pass.by_storage.get(id(saved.untyped_storage()))
        if offloaded is None or not offloaded.holds(saved):
            stays = saved.detach()  # It is detached, or it would keep its own graph alive.
            if not self._is_worth_offloading(saved):
                return stays.detach
            if this_pass.left_bytes <= 0:
                # Backward asks for the first tensor that stays just before the last one that left.
                last_sent, this_pass.latest = this_pass.latest, None
                return functools.partial(_fetching_ahead, weakref.ref(last_sent), stays) if last_sent else stays.detach
            offloaded = self._send(this_pass, saved)
        return functools.partial(offloaded.view, saved.dtype, saved.storage_offset(), saved.shape, saved.stride())

    def _is_worth_offloading(self, saved: Tensor) -> bool:
        if saved.untyped_storage().nbytes() < SMALLEST_BYTES or saved.device != self._device.place:
            return False
        return self._device.meter.category(saved) == "activations"

    def _send(self, this_pass: "_Pass", saved: Tensor) -> _OffloadedStorage:
        storage = saved.untyped_storage()
        offloaded = _OffloadedStorage(saved, self._device, self._tiers, earlier=this_pass.latest)
        this_pass.left_bytes -= storage.nbytes()
        this_pass.by_storage[id(storage)] = offloaded
        this_pass.latest = offloaded
        self._alive.add(offloaded)
        self._leaving.wait()  # So that only one storage at a time is on its way out.
        self._leaving.start([(storage, offloaded.slot)])
        return offloaded


def _fetching_ahead(offloaded: "weakref.ref[_OffloadedStorage]", stays: Tensor) -> Tensor:
    storage = offloaded()
    if storage:
        storage.start_fetching()
    return stays.detach()


class _Pass:
    """What one forward pass has offloaded so far."""

    def __init__(self, room_bytes: int) -> None:
        self.left_bytes = room_bytes
        self.by_storage = weakref.WeakValueDictionary[int, _OffloadedStorage]()
        self.latest: _OffloadedStorage | None = None
