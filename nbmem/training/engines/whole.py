"""One network, whole on each rank, with the techniques of a plan applied to it."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.memory.tiers import Tiers
from nbmem.memory.torch_compat import on_host, without_emulation
from nbmem.run_plan import Plan
from nbmem.techniques import fused
from nbmem.techniques.activation_offload import ActivationOffload
from nbmem.techniques.apply import Layout, apply
from nbmem.techniques.fused_check import fused_problem
from nbmem.techniques.offload import Offloader
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.techniques.updater import Updater
from nbmem.training.weights import stored_tensors

T = TypeVar("T")


class Engine:
    """Fills the model from `read`, by name. Without `trains` there is no optimizer. `close` takes everything off."""

    in_lockstep = False  # Whether a rank can run the model only while all the others do.

    def __init__(
        self, layout: Layout, plan: Plan, device: Device, read: Callable[[str], Tensor], *, trains: bool = True
    ) -> None:
        self.layout, self.model, self.device, self.recipe = layout, layout.model, device, plan.recipe
        self.tensors = stored_tensors(self.model)
        self.tiers = Tiers(device, plan.host_room_bytes)
        self._undo = undo = ExitStack()
        undo.callback(self.tiers.close)
        self.store = Offloader(device, self.tiers, trains and self.recipe.step_in_backward, undo)

        self.precision, self.quantized, self.packed, activation_bytes = apply(
            layout, self.recipe, plan.offload_bytes, self.store, device, undo
        )
        self.optimizer_state: dict[str, dict[str, Tensor]] = {}
        self.notices: list[str] = []
        with without_emulation():
            self._is_fused = self._may_fuse(trains)
            for packed in self.packed.values() if self._is_fused else ():
                packed.unpack_into = fused.unpack_into
            self._load_buffers(read)
            self._load_weights(read, {id(weight) for module in layout.absent for weight in module.parameters()})
            if trains:
                self._start_training()
        self._activation_offload = (
            ActivationOffload(activation_bytes, self.store, device, self.tiers) if plan.offload_bytes else None
        )

    def trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        offload = self._activation_offload if torch.is_grad_enabled() else None
        with (
            self.device.autocast(self.precision.autocast_dtype),
            offload.forward_pass() if offload else contextlib.nullcontext(),
        ):
            yield

    def run(self, work: Callable[[], T]) -> T:
        """A forward pass that a backward pass will follow."""
        return work()

    def gathered(self) -> contextlib.AbstractContextManager:
        """Inside, any part of the model may be called, without gradients."""
        return contextlib.nullcontext()

    def get(self, tensor: Tensor) -> Tensor:
        """One of `tensors` or of the optimizer's, whole and on the host."""
        if not (packed := self.packed.get(tensor)):
            return self.store.get(tensor)
        with on_host():
            codes = (
                self.device.upload(self.store.get(packed.codes)) if self.store.is_away(packed.codes) else packed.codes
            )
            return self.device.download(packed.unpack(codes.data))

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        if packed := self.packed.get(tensor):
            with on_host():
                tensor, value = packed.codes, packed.pack(value)
        self.store.overwrite(tensor, value)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The optimizer's tensors, to be read with `get`, and its numbers."""
        updater = self.updater
        numbers = {"steps": updater.steps, "previous_norm": updater.previous_norm}
        numbers |= {"loss_scale": updater.scale.value, "calm_steps": updater.scale.calm_steps}
        states = self.optimizer_state.items()
        return {f"{name}/{key}": tensor for name, state in states for key, tensor in state.items()}, numbers

    def load_state(self, read: Callable[[str], Tensor], numbers: dict[str, Any]) -> None:
        updater = self.updater
        updater.steps, updater.previous_norm = numbers["steps"], numbers["previous_norm"]
        updater.scale.value, updater.scale.calm_steps = numbers["loss_scale"], numbers["calm_steps"]
        for name, state in self.optimizer_state.items():
            for key, tensor in state.items():
                with on_host():
                    value = read(f"{name}/{key}")
                self.overwrite(tensor, value)

    def close(self) -> None:
        self._undo.close()

    def unload(self) -> None:
        """Frees the device's memory now, whoever still refers to the model."""
        self.optimizer_state.clear()
        with on_host():
            for tensor in [*self.model.parameters(), *self.model.buffers()]:
                self.store.vacate(tensor, tensor.dtype)
        self.device.release()

    def _may_fuse(self, trains: bool) -> bool:
        """Before the weights take up the device."""
        has_use = (trains and self.recipe.optimizer in fused.OPTIMIZERS) or self.packed
        if not (has_use and self.device.hardware.has_triton) or self.in_lockstep:
            return False
        problem = None if self.device.dry else fused_problem(self.recipe, self.device)
        # Ranks must make the very same update.
        if problem := next(filter(None, self.device.ranks.gather(problem)), None):
            self.notices.append(
                f"The fused kernels do not work here ({problem}), so the plain and slower update is used."
            )
        return not problem

    def _load_weights(self, read: Callable[[str], Tensor], absent: set[int]) -> None:
        for name, weight in self.tensors.items():
            if isinstance(weight, nn.Parameter):
                self._load_weight(name, weight, read, absent)

    def _load_weight(self, name: str, weight: Tensor, read: Callable[[str], Tensor], absent: set[int]) -> None:
        dtype = self.precision.of(weight)
        if id(weight) in absent:
            self.store.vacate(weight, dtype)
        elif quantized := self.quantized.get(weight):
            values = quantized.quantize(self.device.upload(read(name), dtype))
            for tensor, value in zip((quantized.codes, quantized.scales), values, strict=True):
                self.store.put(tensor, value, value.dtype)
            self.store.vacate(weight, dtype)
        elif packed := self.packed.get(weight):
            self.store.put(packed.codes, packed.pack(read(name)), torch.uint8)
            self.store.vacate(weight, dtype)
        else:
            self.store.put(weight, read(name), dtype)

    def _load_buffers(self, read: Callable[[str], Tensor]) -> None:
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            value = self.device.upload(read(name) if name in self.tensors else buffer)
            owner, _, key = name.rpartition(".")
            setattr(self.model.get_submodule(owner), key, value)
            self.device.meter.tag(value, "weights")
            if name in self.tensors:
                self.tensors[name] = value

    def _start_training(self) -> None:
        weights = [(name, weight) for name, weight in self.model.named_parameters() if weight.requires_grad]
        state = {name: self._start_state(name, weight) for name, weight in weights}
        codes: dict[Tensor, Tensor] = {weight: packed.codes for weight, packed in self.packed.items()}
        self.updater = Updater(
            self.model, state, self.recipe, self.device, self.store, self._undo, codes=codes, is_fused=self._is_fused
        )

    def _start_state(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        specs = OPTIMIZERS[self.recipe.optimizer].state(weight.shape).items()
        stored = self.packed[weight].codes if weight in self.packed else weight
        self.optimizer_state[name] = {key: self.store.zeros_for(stored, shape, dtype) for key, (dtype, shape) in specs}
        return self.optimizer_state[name]
