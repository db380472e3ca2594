"""Activation offload: what the forward pass saves for backward is kept off the device in between."""

import contextlib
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


class _Offloaded:
    def __init__(self, saved: Tensor, device: Device, tiers: Tiers, earlier: "_Offloaded | None") -> None:
        storage = saved.untyped_storage()
        self.version, self.slot = version(saved), tiers.reserve(storage.nbytes())
        self._device, self._tiers = device, tiers
        self._original, self._earlier = weakref.ref(storage), weakref.ref(earlier) if earlier else lambda: None
        self._storage: UntypedStorage | None = None
        self._arrival: Move | None = None

    def view(self, dtype: torch.dtype, *layout: Any) -> Tensor:
        self._fetch()
        if earlier := self._earlier():
            earlier._fetch()  # Backward asks for them last to first.
        if self._arrival:
            self._arrival.wait()
        assert self._storage is not None
        return torch.empty(0, dtype=dtype, device=self._device.place).set_(self._storage, *layout)

    def _fetch(self) -> None:
        if self._storage is None:
            self._storage = self._original()  # Something else may have kept it on the device.
        if self._storage is None:
            self._storage = torch.empty(
                self.slot.size_bytes, dtype=torch.uint8, device=self._device.place
            ).untyped_storage()
            self._arrival = self._tiers.move([(self._storage, self.slot)], inward=True)

    def __del__(self) -> None:
        if self._arrival and self._arrival.staged:
            self._arrival.staged.exception()  # Read ahead but never used: its memory may not be reused while it fills.


class ActivationOffload:
    """Offloads the first `room_bytes` of saved activations, which are the last to be needed again."""

    def __init__(self, room_bytes: int, offloader: Offloader, device: Device, tiers: Tiers) -> None:
        self._room_bytes, self._offloader, self._device, self._tiers = room_bytes, offloader, device, tiers
        self._lasting_bytes = tiers.host_bytes, tiers.disk_bytes
        self._alive = weakref.WeakSet[_Offloaded]()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        tiers, left_bytes = self._tiers, self._room_bytes
        if not self._alive:
            tiers.host_bytes, tiers.disk_bytes = self._lasting_bytes  # The earlier passes' slots are free again.
        offloaded: weakref.WeakValueDictionary[int, _Offloaded] = weakref.WeakValueDictionary()
        latest: list[_Offloaded] = []
        leaving = Departures(tiers)

        def pack(saved: Tensor) -> Callable[[], Tensor]:
            nonlocal left_bytes
            if reference := self._offloader.reference(saved):
                return reference
            storage = saved.untyped_storage()
            known = offloaded.get(id(storage))
            if not (known and known._original() is storage and known.version == version(saved)):
                if left_bytes <= 0 or not self._is_worth_offloading(saved):
                    return saved.detach().detach
                left_bytes -= storage.nbytes()
                known = offloaded[id(storage)] = _Offloaded(
                    saved, self._device, tiers, latest.pop() if latest else None
                )
                latest.append(known)
                self._alive.add(known)
                leaving.wait()
                leaving.start([(storage, known.slot)])
            layout = saved.dtype, saved.storage_offset(), saved.shape, saved.stride()
            return lambda: known.view(*layout)

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get()):
                yield
        finally:
            latest.clear()
            leaving.wait()

    def _is_worth_offloading(self, saved: Tensor) -> bool:
        large = saved.untyped_storage().nbytes() >= SMALLEST_BYTES and saved.device == self._device.place
        return large and self._device.meter.category(saved) == "activations"
