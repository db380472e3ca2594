"""Offload of weights: whole blocks live in host RAM or on disk, and come to the GPU to compute and to be updated.

A block is one of the model's repeated layers. An offloaded block is *present* while it is on the GPU or being copied
there, and *evicted* at all other times.

The problem: an offloaded block must be on the GPU in time for its forward pass, its recomputation, its backward pass
and its update. The transfers should hide behind the computation, and autograd must not keep the block there in between.

The method: each offloaded tensor has a slot, which is a range of bytes in host RAM or in a file (memory/tiers.py). The
tensor object itself never changes: only its data is swapped. A wrapper on each block's `forward` waits for that block,
starts fetching the one that runs next, and evicts the others. An evicted block is written back only if it was updated.
Where autograd would save a view of such a weight, activation_offload.py saves a callback from `Offloader.refetcher`,
which fetches the block again in the backward pass.

The invariants:

- At most three offloaded blocks are on the device: one computing, one arriving, and one being written back.
- An evicted tensor keeps its shape and dtype, and reads as NaN, so that a missing transfer shows at once. Integer codes
  have no NaN, and read as 0.
- After `settle`, every block is evicted, and every slot holds its tensor's current value.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.tiers import Departures, Move, Pairs, Slot, Tiers
from nbmem.memory.torch_compat import in_backward, on_host, wrap_forward

INVERSE_GOLDEN_RATIO = 0.6180339887  # Its multiples modulo 1 are evenly spread, however few of them are taken.


def own_weights(model: nn.Module, blocks: Sequence[nn.Module]) -> list[list[nn.Parameter]]:
    """Return each block's parameters, except those tied to another module, which must stay on the device."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [[weight for weight in block.parameters() if uses[id(weight)] == 1] for block in blocks]


def choose_blocks(sizes_bytes: Sequence[int], wanted_bytes: int) -> list[int]:
    """Return the indices of blocks that total at least `wanted_bytes`, or of all blocks if they total less.

    They are spread through the model, so that each transfer hides behind the work of blocks that stay.
    """
    chosen = []
    for index in sorted(range(len(sizes_bytes)), key=lambda index: index * INVERSE_GOLDEN_RATIO % 1):
        if wanted_bytes <= 0:
            break
        chosen.append(index)
        wanted_bytes -= sizes_bytes[index]
    return sorted(chosen)


@dataclass(eq=False)
class _Group:
    """Tensors that are fetched and evicted together: a block's weights, or their optimizer state."""

    category: str  # For the memory meter.
    slots: dict[Tensor, Slot] = field(default_factory=dict)
    arrival: Move | None = None  # The copy to the device, running or finished. None while they are evicted.
    is_changed: bool = False

    def pairs(self) -> Pairs:
        return [(tensor.untyped_storage(), slot) for tensor, slot in self.slots.items()]


@dataclass(eq=False)
class _Block:
    weights: _Group = field(default_factory=lambda: _Group("weights"))
    state: _Group = field(default_factory=lambda: _Group("optimizer"))


class Offloader:
    """Holds every weight and every piece of optimizer state, on the device or off it.

    All weights are loaded and read through it, even when nothing is offloaded.
    """

    def __init__(self, device: Device, tiers: Tiers, updates_in_backward: bool, undo: ExitStack) -> None:
        self._device = device
        self._tiers = tiers
        self._updates_in_backward = updates_in_backward  # Then a block's optimizer state comes along in backward.
        self._undo = undo
        self._blocks: list[_Block] = []  # The offloaded ones, in the order in which they run.
        self._block_index: dict[int, int] = {}  # From a weight's id, which keeps no tensor alive, to its block.
        self._slots: dict[Tensor, Slot] = {}  # Tensors hash by identity, so a key survives a swap of its data.
        self._present: list[_Group] = []  # On the device, or on their way there.
        self._write_backs = Departures(tiers)  # The copies to slots that are in flight.
        self._placeholders: dict[torch.dtype, Tensor] = {}
        undo.callback(self._drop_slots)

    def offload(self, block: nn.Module, weights: Sequence[Tensor]) -> None:
        """Keep these weights of a block off the device. Call it for blocks in their order, before `put`."""
        index = len(self._blocks)
        self._blocks.append(_Block())
        self._block_index |= {id(weight): index for weight in weights}
        wrap_forward(block, functools.partial(self._forward, index), self._undo)

    def is_offloaded(self, tensor: Tensor) -> bool:
        """Return whether this tensor has a slot, be its block present or evicted."""
        return tensor in self._slots

    # Giving tensors their values, and reading them.

    def put(self, weight: Tensor, value: Tensor, dtype: torch.dtype) -> None:
        """Give a weight its first value.

        If `value` is `weight`, is not to be offloaded, and is contiguous with the right device and dtype, nothing is
        copied.
        """
        block = self._block_of(weight)
        if block:
            self._store(weight, [value], dtype, block.weights)
            return
        is_in_place = value is weight and value.device == self._device.place and value.dtype == dtype
        if not (is_in_place and value.is_contiguous()):
            _swap_data(weight, self._device.upload(value, dtype))
        self._device.meter.tag(weight, "weights")

    def put_slices(self, weight: Tensor, slices: Iterable[Tensor], dtype: torch.dtype) -> None:
        """Give a weight its first value from consecutive slices, so that the host never holds all of it."""
        block = self._block_of(weight)
        if block:
            self._store(weight, slices, dtype, block.weights)
            return
        _swap_data(weight, self.upload_slices(weight.shape, slices, dtype))
        self._device.meter.tag(weight, "weights")

    def upload_slices(self, shape: Sequence[int], slices: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
        """Return a new tensor on the device, filled from consecutive slices."""
        whole = torch.empty(tuple(shape), dtype=dtype, device=self._device.place)
        start = 0
        for piece in slices:
            whole.view(-1)[start : start + piece.numel()].view(piece.shape).copy_(piece.detach())
            start += piece.numel()
        return whole

    def zeros_for(self, weight: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new piece of optimizer state, which is offloaded if its weight is.

        Scalars, such as the step count, always stay on the device. Call this before any block is fetched.
        """
        block = self._block_of(weight)
        if block and shape:
            assert block.state.arrival is None  # A tensor that joined a present group would not be fetched.
            zeros = torch.zeros((), dtype=dtype, device=self._device.place).expand(tuple(shape))
            self._store(zeros, [zeros], dtype, block.state)
        else:
            zeros = torch.zeros(tuple(shape), dtype=dtype, device=self._device.place)
            self._device.meter.tag(zeros, "optimizer")
        return zeros

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a weight, or a piece of optimizer state, a new value."""
        if not self.is_offloaded(tensor):
            tensor.data.copy_(value)
            return
        self.settle()
        self._write(self._slots[tensor], [value], tensor.dtype)

    def get(self, tensor: Tensor) -> Tensor:
        """Return a copy on the host."""
        if not self.is_offloaded(tensor):
            return self._device.download(tensor)
        self.settle()
        with on_host():
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._tiers.move([(value.untyped_storage(), self._slots[tensor])], inward=True).wait()
        return value

    def vacate(self, tensor: Tensor, dtype: torch.dtype) -> None:
        """Leave a tensor its shape, with no bytes behind it. It reads as NaN, or as 0 if its dtype has no NaN."""
        if dtype not in self._placeholders:
            fill = math.nan if dtype.is_floating_point else 0
            self._placeholders[dtype] = torch.full((), fill, dtype=dtype, device=self._device.place)
        _swap_data(tensor, self._placeholders[dtype].expand(tensor.shape))

    def _block_of(self, weight: Tensor) -> _Block | None:
        index = self._block_index.get(id(weight))
        return None if index is None else self._blocks[index]

    def _store(self, tensor: Tensor, slices: Iterable[Tensor], dtype: torch.dtype, group: _Group) -> None:
        # The slot lasts for the whole run, unlike an activation's, so its host RAM is worth pinning.
        slot = self._tiers.reserve(tensor.numel() * dtype.itemsize, lasts=True)
        self._write(slot, slices, dtype)  # First, so that a tensor is left as it was if this fails.
        self._slots[tensor] = slot
        group.slots[tensor] = slot
        self.vacate(tensor, dtype)

    def _write(self, slot: Slot, slices: Iterable[Tensor], dtype: torch.dtype) -> None:
        if self._device.dry:
            return
        offset = 0
        for piece in slices:
            copy = self._device.download(piece, dtype)
            self._write_backs.start([(copy.untyped_storage(), slot.part(offset, copy.nbytes))])
            self._write_backs.wait()
            offset += copy.nbytes

    def _drop_slots(self) -> None:
        """Free the host RAM of the slots, whoever still refers to this object."""
        self._slots.clear()
        for block in self._blocks:
            block.weights.slots.clear()
            block.state.slots.clear()

    # Bringing blocks to the device during a step.

    def bring(self, weight: Tensor) -> None:
        """Fetch a weight's block and its optimizer state for an update, and mark both to be written back."""
        block = self._block_of(weight)
        if block:
            self._fetch(self._block_index[id(weight)], with_state=True)
            block.weights.is_changed = True
            block.state.is_changed = True

    def refetcher(self, saved: Tensor) -> Callable[[], Tensor] | None:
        """Return a function that rebuilds this view of an offloaded weight later, and holds no device memory till then.

        Return None if `saved` is no such view.
        """
        storage = saved.untyped_storage()
        for group in self._present:
            for weight in group.slots:
                if weight.untyped_storage() is storage:
                    layout = saved.storage_offset(), saved.shape, saved.stride()
                    return functools.partial(self._view, weight, saved.dtype, *layout)
        return None

    def settle(self) -> None:
        """Evict every block, and wait until the slots are up to date."""
        self._keep_only([])
        self._write_backs.wait()

    def _view(
        self, weight: Tensor, dtype: torch.dtype, offset: Any, size: Sequence[int], stride: Sequence[int]
    ) -> Tensor:
        """Fetch a weight, and return a view of its bytes. The dtype may differ, as after `view_as_complex`."""
        self._fetch(self._block_index[id(weight)], with_state=self._updates_in_backward)
        view = torch.empty(0, dtype=dtype, device=self._device.place)
        return view.set_(weight.untyped_storage(), offset, size, stride)

    def _forward(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._fetch(index, with_state=self._updates_in_backward and in_backward())
        return forward(*args, **kwargs)

    def _fetch(self, index: int, *, with_state: bool) -> None:
        """Wait for this block, start fetching the one that is needed next, and evict all others."""
        needed = self._groups(index, with_state)
        next_index = index - 1 if in_backward() else index + 1
        wanted = needed + self._groups(next_index, with_state)
        if wanted != self._present:
            self._keep_only(wanted)
        for group in needed:
            assert group.arrival
            group.arrival.wait()

    def _groups(self, index: int, with_state: bool) -> list[_Group]:
        if not 0 <= index < len(self._blocks):
            return []
        block = self._blocks[index]
        return [block.weights, block.state] if with_state else [block.weights]

    def _keep_only(self, wanted: list[_Group]) -> None:
        self._write_backs.wait()  # So that only one block at a time is being written back.
        for group in self._present:
            if group not in wanted:
                self._evict(group)
        for group in wanted:
            if group.arrival is None:
                self._start_arrival(group)
        self._present = wanted

    def _start_arrival(self, group: _Group) -> None:
        for tensor in group.slots:
            tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device.place)
            self._device.meter.tag(tensor, group.category)
        group.arrival = self._tiers.move(group.pairs(), inward=True)

    def _evict(self, group: _Group) -> None:
        assert group.arrival
        group.arrival.wait()  # It may have been fetched ahead in vain. Its memory must not be reused while it fills.
        if group.is_changed:
            self._write_backs.start(group.pairs())
        group.arrival = None
        group.is_changed = False
        for tensor in group.slots:
            self.vacate(tensor, tensor.dtype)


def _swap_data(tensor: Tensor, data: Tensor) -> None:
    """Give the same Python object other data, so that ties between modules survive."""
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:  # Assigning to `data` cannot take a tensor to or from `meta`. This way leaves a plain `Parameter`.
        torch.utils.swap_tensors(tensor, nn.Parameter(data, tensor.requires_grad))
