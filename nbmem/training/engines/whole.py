"""The ordinary engine: one network, whole on each rank, with the techniques of a plan applied to it.

An engine owns everything that lies under a training step: the techniques' wrappers and hooks, the weights, the
optimizer's state, and the room for what is offloaded. The sharded engines are subclasses.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.tiers import Tiers
from nbmem.memory.torch_compat import on_host, without_emulation
from nbmem.memory.weight_files import Stored, slices_of
from nbmem.run_plan import Plan
from nbmem.techniques import fused
from nbmem.techniques.activation_offload import ActivationOffload
from nbmem.techniques.apply import Layout, apply
from nbmem.techniques.fused_check import WeightKind, fused_problem
from nbmem.techniques.host_tables import HostTable
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.techniques.row_updates import TrainedTable
from nbmem.techniques.trained import TrainedWeight, UpdateSettings
from nbmem.techniques.updater import BaseUpdater, Updater
from nbmem.training.weights import Weights, stored_tensors

T = TypeVar("T")
Reader = Callable[[str], Tensor]  # Gives a tensor by its name. `Weights` can also give it in slices.


class Engine:
    """Applies the plan's techniques to the model, and fills it from `read`. Without `trains` there is no optimizer.

    `close` takes everything off again. An engine that fails to start has closed itself.
    """

    in_lockstep = False  # Whether a rank can run the model only while all the others do.
    updater: BaseUpdater

    def __init__(self, layout: Layout, plan: Plan, device: Device, read: Reader, *, trains: bool = True) -> None:
        self.layout = layout
        self.model = layout.model
        self.device = device
        self.recipe = plan.recipe
        self.tensors = stored_tensors(self.model)  # The weights and buffers that a checkpoint holds, by name.
        self.optimizer_state: dict[str, dict[str, Tensor]] = {}  # By the weight's name.
        self.notices: list[str] = []
        self.quantized: dict[Tensor, Any] = {}
        self.packed: dict[Tensor, Any] = {}
        self.host_tables: dict[Tensor, HostTable] = {}  # By their weights.
        self._activation_offload: ActivationOffload | None = None
        self._undo = ExitStack()
        self.tiers = self._undo.enter_context(contextlib.closing(Tiers(device, plan.host_room_bytes)))
        self.store = Offloader(device, self.tiers, trains and self.recipe.step_in_backward, self._undo)
        try:
            self._start(plan, read, trains)
        except BaseException:
            self.close()  # Pinned host RAM is never collected as garbage, and a second try will need it.
            raise

    def _start(self, plan: Plan, read: Reader, trains: bool) -> None:
        for embedding in self.layout.host_tables:
            self.host_tables[embedding.weight] = HostTable(embedding, self.device, self._undo)
        applied = apply(self.layout, self.recipe, plan.offload_bytes, self.store, self.device, self._undo)
        self.notices = applied.notices
        self.precision = applied.precision
        self.quantized = applied.quantized
        self.packed = applied.packed
        self._absent_ids = {id(weight) for module in self.layout.absent for weight in module.parameters()}
        with without_emulation():
            self._is_fused = self._may_fuse(trains)  # Before the weights fill the device.
            if self._is_fused:
                for packed in self.packed.values():
                    packed.unpack_into = fused.unpack_into
            self._load_buffers(read)
            self._load_weights(read)
            if trains:
                self._start_training()
        if plan.offload_bytes:
            self._activation_offload = ActivationOffload(applied.activation_bytes, self.store, self.device, self.tiers)

    # Running the model.

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Turn on autocast and, if gradients are taken, activation offload."""
        with ExitStack() as stack:
            stack.enter_context(self.device.autocast(self.precision.autocast_dtype))
            if self._activation_offload and torch.is_grad_enabled():
                stack.enter_context(self._activation_offload.forward_pass())
            yield

    def run(self, work: Callable[[], T]) -> T:
        """Run a forward pass that a backward pass will follow."""
        return work()

    def gathered(self) -> contextlib.AbstractContextManager:
        """Allow any part of the model to be called, without gradients."""
        return contextlib.nullcontext()

    # Reading and writing its state.

    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    def get(self, tensor: Tensor) -> Tensor:
        """Return a whole copy on the host of one of `tensors`, or of the optimizer's."""
        if tensor not in self.packed:
            return self.store.get(tensor)
        packed = self.packed[tensor]
        with on_host():
            codes = packed.codes.data
            if self.store.is_offloaded(packed.codes):
                codes = self.device.upload(self.store.get(packed.codes))
            return self.device.download(packed.unpack(codes))

    def peek(self, tensor: Tensor) -> Tensor:
        """Return what `get` would, but where it lies and without a copy if that is possible. Only read it."""
        return tensor.detach() if self._lies_in_place(tensor) else self.get(tensor)

    def overwrite_from(self, tensor: Tensor, stored: Stored) -> None:
        """Give one of `tensors` the value in a file, a slice at a time if that is possible."""
        if not (self._lies_in_place(tensor) and tensor.is_contiguous()):
            _, read = stored
            with on_host():
                value = read()
            self.overwrite(tensor, value)
            return
        with on_host():
            start = 0
            for piece in slices_of(stored):
                tensor.data.view(-1)[start : start + piece.numel()].view(piece.shape).copy_(piece)
                start += piece.numel()

    def _lies_in_place(self, tensor: Tensor) -> bool:
        """Return whether a tensor holds all its own values: it is not sharded, packed or offloaded."""
        is_stand_in = tensor.is_meta
        return not (is_stand_in or tensor in self.packed or self.store.is_offloaded(tensor))

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a whole value to one of `tensors`, or of the optimizer's."""
        if tensor not in self.packed:
            self.store.overwrite(tensor, value)
            return
        packed = self.packed[tensor]
        with on_host():
            codes = packed.pack([value])
        self.store.overwrite(packed.codes, codes)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the optimizer's tensors by name, which are to be read with `get`, and its plain numbers."""
        return self._state_tensors(), self.updater.numbers()

    def load_state(self, read: Reader, numbers: dict[str, Any]) -> None:
        """Take up what `state` gave, with the tensors coming from `read`."""
        self.updater.load_numbers(numbers)
        for name, tensor in self._state_tensors().items():
            with on_host():
                value = read(name)
            self.overwrite(tensor, value)

    def _state_tensors(self) -> dict[str, Tensor]:
        return {f"{name}/{key}": one for name, state in self.optimizer_state.items() for key, one in state.items()}

    # Ending.

    def close(self) -> None:
        """Take the techniques off the model, and give back the host RAM and the disk of what is offloaded."""
        self._undo.close()

    def unload(self) -> None:
        """Free the device's memory now, whoever still refers to the model."""
        self.optimizer_state.clear()
        with on_host():
            for tensor in [*self.model.parameters(), *self.model.buffers()]:
                self.store.vacate(tensor, tensor.dtype)
        self.device.release()

    # Starting.

    def _may_fuse(self, trains: bool) -> bool:
        """Return whether the fused kernels have a use here, and work on every rank."""
        has_use = bool(self.packed) or (trains and self.recipe.optimizer in fused.OPTIMIZERS)
        if not has_use or not self.device.hardware.has_triton or self.in_lockstep:
            return False
        own_problem = None if self.device.dry else fused_problem(self.recipe, self.device, self._weight_kinds())
        # Ranks must make the very same update, so a problem on one counts for all.
        problems = [problem for problem in self.device.ranks.gather(own_problem) if problem]
        if problems:
            self.notices.append(
                f"The fused kernels do not work here ({problems[0]}), so the plain and slower update is used."
            )
        return not problems

    def _weight_kinds(self) -> list[WeightKind]:
        weights = [weight for weight in self.trained().values() if weight not in self.host_tables]
        return [WeightKind(tuple(weight.shape), self.precision.of(weight), weight in self.packed) for weight in weights]

    def _load_buffers(self, read: Reader) -> None:
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            is_stored = name in self.tensors  # The others were computed when the model was built.
            value = self.device.upload(read(name) if is_stored else buffer)
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, value)
            self.device.meter.tag(value, "weights")
            if is_stored:
                self.tensors[name] = value

    def _load_weights(self, read: Reader) -> None:
        for name, weight in self.tensors.items():
            if isinstance(weight, nn.Parameter):
                self._load_weight(name, weight, read)

    def _load_weight(self, name: str, weight: Tensor, read: Reader) -> None:
        dtype = self.precision.of(weight)
        if id(weight) in self._absent_ids:
            self.store.vacate(weight, dtype)
        elif weight in self.host_tables:
            self.store.vacate(weight, dtype)  # This takes it off `meta`, and is all that a dry run needs.
            self.host_tables[weight].load(_slices(read, name), dtype)
        elif weight in self.quantized:
            quantized = self.quantized[weight]
            codes, scales = quantized.quantize(self._upload(name, weight.shape, read, dtype))
            self.store.put(quantized.codes, codes, codes.dtype)
            self.store.put(quantized.scales, scales, scales.dtype)
            self.store.vacate(weight, dtype)
        elif weight in self.packed:
            packed = self.packed[weight]
            self.store.put(packed.codes, packed.pack(_slices(read, name)), torch.uint8)
            self.store.vacate(weight, dtype)
        elif isinstance(read, Weights):
            self.store.put_slices(weight, read.slices(name), dtype)
        else:
            self.store.put(weight, read(name), dtype)

    def _upload(self, name: str, shape: torch.Size, read: Reader, dtype: torch.dtype) -> Tensor:
        if isinstance(read, Weights):
            return self.store.upload_slices(shape, read.slices(name), dtype)
        return self.device.upload(read(name), dtype)

    def _start_training(self) -> None:
        weights, tables = [], []
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight in self.host_tables:
                tables.append(TrainedTable.start(name, self.host_tables[weight]))
                self.optimizer_state[name] = tables[-1].state
            elif weight.requires_grad:
                weights.append(TrainedWeight(name, weight, self._stored(weight), self._start_state(name, weight)))
        settings = UpdateSettings.of(self.recipe)
        self.updater = Updater(
            self.model, weights, settings, self.device, self.store, self._undo, is_fused=self._is_fused, tables=tables
        )

    def _start_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Make the optimizer's state for one weight, and return what the updater is to work on."""
        specs = OPTIMIZERS[self.recipe.optimizer].state(weight.shape)
        state = {key: self.store.zeros_for(self._stored(weight), shape, dtype) for key, (dtype, shape) in specs.items()}
        self.optimizer_state[name] = state
        return state

    def _stored(self, weight: Tensor) -> Tensor:
        """Return the tensor that holds this weight's values: its int12 codes, or itself."""
        return self.packed[weight].codes if weight in self.packed else weight


def _slices(read: Reader, name: str) -> Iterable[Tensor]:
    return read.slices(name) if isinstance(read, Weights) else [read(name)]
