"""Every place where nbmem changes another library, because that library offers no hook for the job.

The rules, which tests/memory/test_patches.py enforces:

- No other file patches.
- Each patch is a context manager, and leaves its target as it found it.
- A target that has gone raises `AttributeError`, and one whose signature has changed fails a test.

Most serve the dry run, in which torch must be told that `meta` tensors are on a GPU.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn

from nbmem.memory.torch_compat import on_host


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute of a module, a class or an object, for as long as the context lasts."""
    getattr(owner, name)  # Raises if the target has gone. The patch would otherwise silently do nothing.
    is_inherited = name not in vars(owner)
    original = vars(owner).get(name)  # As it is stored, so that a classmethod stays one.
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass


# For the memory tracker and the emulation of CUDA.


def after_each_resize(notice: Callable[[UntypedStorage], None]) -> AbstractContextManager:
    """Call `notice` with each storage that has been resized. That is not an operation, so no mode sees it."""
    resize = UntypedStorage.resize_

    def resize_and_tell(storage: UntypedStorage, size_bytes: int) -> Any:
        result = resize(storage, size_bytes)
        notice(storage)
        return result

    return _replaced(UntypedStorage, "resize_", resize_and_tell)


def without_dispatch_to_modes(module: ModuleType) -> AbstractContextManager:
    """Make the functions of this module of torch run their bodies, instead of handing themselves to a mode.

    A mode can then stay on inside such a function. torch 2.13 has `redispatch_function` for this, and 2.11 has not.
    """
    return _replaced(module, "has_torch_function", lambda _: False)


def counting_generator_states() -> AbstractContextManager:
    """Make a dry run count the CPU generator's state that each checkpointed block keeps. No operation makes it."""
    read_state = torch.get_rng_state

    def read_with_stand_in() -> Tensor:
        state = read_state()
        vars(state)["on_meta"] = torch.empty(state.shape, dtype=state.dtype, device="meta")  # It dies with the state.
        return state

    return _replaced(torch, "get_rng_state", read_with_stand_in)


def meta_autocast_on_the_cpus_switch() -> AbstractContextManager:
    """Let a model turn autocast off for its tensors' device in a dry run. torch has no such switch for `meta`."""
    start = torch.autocast.__init__

    def start_on_cpu(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        start(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    return _replaced(torch.autocast, "__init__", start_on_cpu)


@contextlib.contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """Open a process group that sends nothing, and make FSDP take `meta` for a device."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # It registers the backend.
    entry, groups, collectives = (
        importlib.import_module(f"torch.distributed.fsdp._fully_shard.{name}")
        for name in ("_fully_shard", "_fsdp_param_group", "_fsdp_collectives")
    )
    with ExitStack() as stack:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=count)
        stack.callback(dist.destroy_process_group)
        # FSDP looks for a device's streams and events in the module of torch that has the device's name.
        vars(torch)["meta"] = torch.cpu
        stack.callback(vars(torch).pop, "meta")
        stack.enter_context(_replaced(entry, "_get_device_from_mesh", lambda _: torch.device("meta")))
        stack.enter_context(_replaced(groups.FSDPParamGroup, "_validate_no_meta_params", _do_nothing))
        stack.enter_context(_replaced(collectives.DefaultAllGather, "__call__", _do_nothing))
        stack.enter_context(_replaced(collectives.DefaultReduceScatter, "__call__", _do_nothing))
        yield


# For a dry run of a user's code, which was written for a GPU.


@contextlib.contextmanager
def cuda_autocast_on_the_cpus_switch(clear_cache: Callable[[], None]) -> Iterator[None]:
    """Make autocast for `cuda` and `meta` set and read the CPU's switch, which the emulation follows."""
    start = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled
    get_dtype = torch.get_autocast_dtype

    def switch_of(device_type: str) -> str:
        return "cpu" if device_type in ("cuda", "meta") else device_type

    def start_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if dtype is None and device_type in ("cuda", "meta"):
            dtype = get_dtype("cpu") if is_enabled("cpu") else torch.float16  # CUDA's default, and not the CPU's.
        start(self, switch_of(device_type), dtype, *args, **kwargs)

    with (
        _replaced(torch.autocast, "__init__", start_on_cpu),
        _replaced(torch, "is_autocast_enabled", lambda device_type="cuda": is_enabled(switch_of(device_type))),
        _replaced(torch, "get_autocast_dtype", lambda device_type: get_dtype(switch_of(device_type))),
        _replaced(torch, "clear_autocast_cache", clear_cache),
    ):
        yield


@contextlib.contextmanager
def optimizers_on_meta(*, as_on_a_gpu: bool) -> Iterator[None]:
    """Make torch's optimizers and `GradScaler` take the paths on `meta` tensors that they take on real ones."""

    def always_step(scaler: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        return optimizer.step(*args, **kwargs)

    def devices() -> list[str]:
        return ["meta", "cuda"]

    optimizers = importlib.import_module("torch.optim.optimizer")
    with ExitStack() as stack:
        # A GradScaler would turn itself off without a GPU, and with one it would take every step for an overflow.
        stack.enter_context(_replaced(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False))
        stack.enter_context(_replaced(torch.amp.GradScaler, "_maybe_opt_step", always_step))
        stack.enter_context(_replaced(optimizers, "_get_fused_kernels_supported_devices", devices))
        if as_on_a_gpu:  # There, optimizers by default update all tensors at once, which takes a copy of them all.
            stack.enter_context(_replaced(optimizers, "_get_foreach_kernels_supported_devices", devices))
        yield


def before_each_conversion(check: Callable[[nn.Module, Callable[[Tensor], Tensor]], None]) -> AbstractContextManager:
    """Call `check(module, change)` before `to`, `cuda`, `half` or the like applies `change` to a module's tensors."""
    convert = nn.Module._apply

    def check_and_convert(module: nn.Module, change: Any, *args: Any, **kwargs: Any) -> Any:
        check(module, change)
        return convert(module, change, *args, **kwargs)

    return _replaced(nn.Module, "_apply", check_and_convert)


def from_pretrained_by(base_class: type, load: Callable[..., Any]) -> AbstractContextManager:
    """Make `from_pretrained` of a base class of transformers or diffusers call `load(subclass, ...)`."""
    return _replaced(base_class, "from_pretrained", classmethod(load))


# For libraries that nbmem works with.


def function_replaced(home: ModuleType, name: str, replacement: Callable[..., Any]) -> AbstractContextManager:
    """Replace a model's rotary function by a fused one. Its attention calls it by name, and has no hook for that."""
    return _replaced(home, name, replacement)


@contextlib.contextmanager
def accelerator_redirected(
    accelerator: Any, backward: Callable[[Tensor], None], gradient_norm: Callable[[], float]
) -> Iterator[None]:
    """Take over the backward pass and the clipping, which transformers' `Trainer` leaves to its accelerator.

    Only this one object changes. The `Trainer` makes it itself, so it cannot be of a subclass.
    """
    with (
        _replaced(accelerator, "backward", backward),
        _replaced(accelerator, "clip_grad_norm_", lambda *_: gradient_norm()),  # Trainer only logs what this returns.
        # Or it would copy the optimizer's whole state to the GPU, offloaded or not.
        _replaced(accelerator, "device_placement", False),
    ):
        yield


@contextlib.contextmanager
def deepspeed_without_shared_memory_op() -> Iterator[None]:
    """Keep DeepSpeed from compiling, as it starts on a CPU, an operation that only inference uses."""
    compatible = importlib.import_module("deepspeed.ops").__compatible_ops__
    before = dict(compatible)
    compatible["deepspeed_shm_comm"] = False
    try:
        yield
    finally:
        compatible.clear()
        compatible.update(before)


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Hide the package `kernels`, unless it is in use already. Through it, libraries fetch binaries from the Hub."""
    if "kernels" in sys.modules:
        yield
        return
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Importing it then raises ImportError.
    try:
        yield
    finally:
        del sys.modules["kernels"]


@functools.cache
def bitsandbytes() -> Any:
    """Import and return `bitsandbytes.functional`.

    On some CPUs that import asks the Hub for a kernel that nbmem never calls, and warns if it gets none.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with without_hub_kernels(), _replaced(logger, "disabled", True), on_host():  # The import makes tensors.
        return importlib.import_module("bitsandbytes.functional")
