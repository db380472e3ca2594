"""Blocks that live off the device, and visit it to compute and to be updated."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from nbmem.memory.device import Device
from nbmem.memory.tiers import Departures, Move, Slot, Tiers
from nbmem.memory.torch_compat import in_backward, on_host, wrap_forward


def own_weights(model: nn.Module, blocks: Sequence[nn.Module]) -> list[list[nn.Parameter]]:
    """Each block's parameters, but for those tied to another module, which must stay on the device."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [[weight for weight in block.parameters() if uses[id(weight)] == 1] for block in blocks]


def choose_blocks(sizes_bytes: Sequence[int], wanted_bytes: int) -> list[int]:
    """Blocks that add up to `wanted_bytes`, spread out so that each transfer hides behind its neighbours' work."""
    chosen = []
    # Multiples of the golden ratio fall evenly over an interval, however few of them are taken.
    for index in sorted(range(len(sizes_bytes)), key=lambda index: index * 0.6180339887 % 1):
        if wanted_bytes > 0:
            chosen.append(index)
            wanted_bytes -= sizes_bytes[index]
    return sorted(chosen)


@dataclass(eq=False)
class _Group:
    """Tensors that travel together: a block's weights, or their optimizer state."""

    category: str
    members: dict[Tensor, Slot] = field(default_factory=dict)
    arrival: Move | None = None  # None while they are away.
    changed: bool = False

    def pairs(self) -> list[tuple[UntypedStorage, Slot]]:
        return [(tensor.untyped_storage(), slot) for tensor, slot in self.members.items()]


@dataclass(eq=False)
class _Visitor:
    weights: _Group = field(default_factory=lambda: _Group("weights"))
    state: _Group = field(default_factory=lambda: _Group("optimizer"))


class Offloader:
    """Holds every weight and every piece of optimizer state, on the device or off it.

    At most three offloaded blocks are on the device: one computing, one arriving, and one being written back.
    """

    def __init__(self, device: Device, tiers: Tiers, updates_in_backward: bool, undo: ExitStack) -> None:
        self._device, self._tiers, self._updates_in_backward, self._undo = device, tiers, updates_in_backward, undo
        self._visitors: list[_Visitor] = []
        self._index_of: dict[int, int] = {}  # From the id of a weight to its block's place in `_visitors`.
        self._slots: dict[Tensor, Slot] = {}
        self._present: list[_Group] = []
        self._leaving = Departures(tiers)
        self._voids: dict[torch.dtype, Tensor] = {}

    def offload(self, block: nn.Module, weights: Sequence[Tensor]) -> None:
        """Call it for blocks in the order in which they run, before their weights are `put`."""
        self._index_of |= {id(weight): len(self._visitors) for weight in weights}
        wrap_forward(block, functools.partial(self._forward, len(self._visitors)), self._undo)
        self._visitors.append(_Visitor())

    def is_away(self, tensor: Tensor) -> bool:
        return tensor in self._slots

    def put(self, weight: Tensor, value: Tensor, dtype: torch.dtype) -> None:
        """Gives a weight its first value."""
        if (index := self._index_of.get(id(weight))) is not None:
            self._store(weight, value, dtype, self._visitors[index].weights)
            return
        in_place = value is weight and value.device == self._device.place and value.dtype == dtype
        if not (in_place and value.is_contiguous()):
            _hold(weight, self._device.upload(value, dtype))
        self._device.meter.tag(weight, "weights")

    def zeros_for(self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A piece of optimizer state, which lives where its weight does."""
        place = self._device.place
        if (index := self._index_of.get(id(weight))) is not None and shape:
            zeros = torch.zeros((), dtype=dtype, device=place).expand(tuple(shape))
            self._store(zeros, zeros, dtype, self._visitors[index].state)
        else:
            zeros = torch.zeros(tuple(shape), dtype=dtype, device=place)
            self._device.meter.tag(zeros, "optimizer")
        return zeros

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        if tensor not in self._slots:
            tensor.data.copy_(value)
            return
        self.settle()
        self._write(self._slots[tensor], value, tensor.dtype)

    def get(self, tensor: Tensor) -> Tensor:
        """A copy on the host."""
        if tensor not in self._slots:
            return self._device.download(tensor)
        self.settle()
        with on_host():
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._tiers.move([(value.untyped_storage(), self._slots[tensor])], inward=True).wait()
        return value

    def vacate(self, tensor: Tensor, dtype: torch.dtype) -> None:
        """Leaves the shape and dtype, with no bytes behind them. Any use of it gives NaN, not a plausible number."""
        if dtype not in self._voids:
            fill = torch.nan if dtype.is_floating_point else 0
            self._voids[dtype] = torch.full((), fill, dtype=dtype, device=self._device.place)
        _hold(tensor, self._voids[dtype].expand(tensor.shape))

    def bring(self, weight: Tensor) -> None:
        """For an update: the weight and its state are on the device, and will be written back."""
        if (index := self._index_of.get(id(weight))) is not None:
            self._visit(index, with_state=True)
            self._visitors[index].weights.changed = self._visitors[index].state.changed = True

    def reference(self, saved: Tensor) -> Callable[[], Tensor] | None:
        """If backward saves a view of a visiting weight, a way to get it again that does not keep it here."""
        storage = saved.untyped_storage()
        for group in self._present:
            for weight in group.members:
                if weight.untyped_storage() is storage:
                    return functools.partial(self._view, weight, saved.shape, saved.stride(), saved.storage_offset())
        return None

    def settle(self) -> None:
        """Sends every visitor home, and waits until it is there."""
        self._keep([])
        self._leaving.wait()

    def _store(self, tensor: Tensor, value: Tensor, dtype: torch.dtype, group: _Group) -> None:
        self._slots[tensor] = group.members[tensor] = self._tiers.reserve(tensor.numel() * dtype.itemsize, lasts=True)
        self._write(self._slots[tensor], value, dtype)
        self.vacate(tensor, dtype)

    def _write(self, slot: Slot, value: Tensor, dtype: torch.dtype) -> None:
        if not self._device.dry:
            self._leaving.start([(self._device.download(value, dtype).untyped_storage(), slot)])
            self._leaving.wait()

    def _view(self, weight: Tensor, *layout: Any) -> Tensor:
        self._visit(self._index_of[id(weight)], self._updates_in_backward)
        return weight.data.as_strided(*layout)

    def _forward(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._visit(index, self._updates_in_backward and in_backward())
        return forward(*args, **kwargs)

    def _visit(self, index: int, with_state: bool) -> None:
        def groups(index: int) -> list[_Group]:
            visitors = self._visitors[index : index + 1] if index >= 0 else []
            return [group for visitor in visitors for group in (visitor.weights, visitor.state)[: 1 + with_state]]

        wanted = groups(index) + groups(index - 1 if in_backward() else index + 1)
        if wanted != self._present:
            self._keep(wanted)
        for group in groups(index):
            assert group.arrival
            group.arrival.wait()

    def _keep(self, wanted: list[_Group]) -> None:
        self._leaving.wait()
        for group in self._present:
            if group not in wanted:
                self._send_home(group)
        for group in wanted:
            if group.arrival is None:
                for tensor in group.members:
                    tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device.place)
                    self._device.meter.tag(tensor, group.category)
                group.arrival = self._tiers.move(group.pairs(), inward=True)
        self._present = wanted

    def _send_home(self, group: _Group) -> None:
        assert group.arrival
        group.arrival.wait()
        if group.changed:
            self._leaving.start(group.pairs())
        group.arrival, group.changed = None, False
        for tensor in group.members:
            self.vacate(tensor, tensor.dtype)


def _hold(tensor: Tensor, data: Tensor) -> None:
    """The same Python object with other data, so that ties between modules survive."""
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        torch.utils.swap_tensors(tensor, nn.Parameter(data, tensor.requires_grad))
