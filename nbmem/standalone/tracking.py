"""`dry_run` and `track`: the memory of any PyTorch code, without running it or while it runs."""

import contextlib
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbmem import hardware as machines
from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.memory import cuda
from nbmem.memory.budget import Budget, resident_bytes
from nbmem.memory.device import Device
from nbmem.memory.tracker import tensors_in
from nbmem.places import in_notebook
from nbmem.recipe import Recipe
from nbmem.standalone.dry_models import models_without_data
from nbmem.units import Breakdown, format_bytes, total_bytes

_watched: list[Device] = []  # The open `dry_run` or `track`'s device. At most one, because their hooks are global.


class Memory:
    """What `dry_run` and `track` give. The figures stay readable after the `with` block."""

    def __init__(self, device: Device, budget: Budget) -> None:
        self.device = device.place
        self._meter = device.meter
        self._budget = budget
        self._is_forecast = device.dry
        self._worst = self._meter.peak()  # Of the finished steps.
        self._steps: list[dict[str, Any]] = []
        self._is_open = True

    @property
    def breakdown(self) -> Breakdown:
        """The bytes of weights, gradients, optimizer state and activations at the worst moment."""
        if self._is_open:
            return max(self._worst, self._meter.peak(), key=total_bytes)
        return self._worst

    @property
    def peak_bytes(self) -> int:
        return total_bytes(self.breakdown)

    @property
    def fits(self) -> bool:
        """Whether the peak fits, with the context, workspaces and fragmentation that a GPU adds."""
        return self.peak_bytes + self._budget.overhead_bytes(self.peak_bytes) <= self._budget.device_bytes(0)

    def __repr__(self) -> str:
        parts = ", ".join(f"{category} {format_bytes(size)}" for category, size in self.breakdown.items())
        title = self._budget.hardware.title
        peak = format_bytes(self.peak_bytes)
        if not self._is_forecast:
            return f"Peak {peak} measured on {title} ({parts})."
        verdict = "fits" if self.fits else "does not fit"
        return f"Forecast peak {peak} ({parts}). It {verdict} {title}."

    def _end_step(self) -> None:
        peak = self._meter.take_peak()
        self._worst = max(self._worst, peak, key=total_bytes)
        step = len(self._steps) + 1
        self._steps.append(
            {"step": step, "breakdown": peak, "peak_bytes": total_bytes(peak), "host_bytes": resident_bytes()}
        )

    def _close(self) -> None:
        self._worst = self.breakdown
        self._is_open = False


@contextlib.contextmanager
def dry_run(hardware: str = "here") -> Iterator[Memory]:
    """Forecast the memory of the code inside, on this hardware.

    Tensors made inside land on `memory.device` and hold no data, so a model of any size builds and steps at once.
    Take two steps: an optimizer makes its state during the first.
    """
    machine = machines.find(hardware)
    device = Device(machine, dry=True)
    with _watch(device, Budget(machine)) as memory, device.emulation.for_user_code(), models_without_data(device.meter):
        yield memory


@contextlib.contextmanager
def track(gpu_memory: str | None = None) -> Iterator[Memory]:
    """Measure the memory of the code inside, with a live plot in a notebook. `gpu_memory` is enforced."""
    _refuse_nesting()
    budget = Budget.of(Recipe(gpu_memory=gpu_memory), this_machine())
    device = Device(budget.hardware, limit_bytes=budget.enforced_bytes, caps=bool(gpu_memory))
    with _watch(device, budget) as memory, ExitStack() as stack:
        if gpu_memory and device.is_cuda:
            stack.callback(cuda.lift_cap, device.place)
        if in_notebook():
            from nbmem.ui.live import memory_view

            draw = memory_view()
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: draw(memory._steps)))
            stack.callback(draw, memory._steps, final=True)
        yield memory


def this_machine() -> Hardware:
    """Return this machine as torch can use it, which is without its GPU if torch is a CPU build."""
    return machines.find("here") if cuda.is_available() else machines.this_cpu()


def watched_device() -> Device | None:
    """Return the device of the `dry_run` or `track` that is open, which `prepare` must then use."""
    return _watched[0] if _watched else None


def _refuse_nesting() -> None:
    if _watched:
        raise InputError("`dry_run` and `track` cannot be nested. Use one after the other.")


@contextlib.contextmanager
def _watch(device: Device, budget: Budget) -> Iterator[Memory]:
    _refuse_nesting()
    memory = Memory(device, budget)
    with ExitStack() as stack:
        _watched.append(device)
        stack.callback(_watched.clear)
        stack.callback(memory._close)
        tagger = _Tagger(device, stack)
        stack.enter_context(register_module_forward_pre_hook(tagger.meet_module))
        stack.enter_context(register_optimizer_step_pre_hook(tagger.meet_optimizer))
        stack.enter_context(register_optimizer_step_post_hook(tagger.meet_optimizer))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: memory._end_step()))
        stack.enter_context(device.counting())
        yield memory


class _Tagger:
    """Learns what tensors are for from the modules that run and the optimizers that step, and tells the meter."""

    def __init__(self, device: Device, undo: ExitStack) -> None:
        self._device = device
        self._undo = undo
        self._seen = weakref.WeakSet[nn.Module]()

    def meet_module(self, module: nn.Module, _: Any) -> None:
        if module in self._seen:
            return
        self._seen.update(module.modules())
        for tensor in (*module.parameters(), *module.buffers()):
            self._tag(tensor, "weights")
            if tensor.requires_grad and tensor.is_leaf:
                self._tag_gradient(tensor)
                self._undo.enter_context(tensor.register_post_accumulate_grad_hook(self._tag_gradient))

    def meet_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for state in optimizer.state.values():
            for tensor in tensors_in(list(state.values())):
                self._tag(tensor, "optimizer")

    def _tag_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self._tag(weight.grad, "gradients")

    def _tag(self, tensor: Tensor, category: str) -> None:
        if tensor.device == self._device.place and not tensor.is_sparse:
            self._device.meter.tag(tensor, category)
