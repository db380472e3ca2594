"""Where nbmem leans on torch's private names, or changes how another library behaves."""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

BatchNorm = _BatchNorm  # The base of those of every dimension.
fused_adamw_, foreach_norm = torch._fused_adamw_, torch._foreach_norm
without_emulation = torch._C.DisableTorchFunction  # For work that has no autocast or attention, and so is only slowed.


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """Rises with each change in place."""
    return tensor._version


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


@functools.cache
def allocates(operation: Any) -> bool:
    fresh = operation is torch.ops.aten.lift_fresh.default  # How torch.tensor() announces what it made.
    # `to`, `reshape` and the like call themselves views, and may copy. Under inference_mode they arrive whole.
    may_copy = operation.is_view and operation.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    return fresh or may_copy or any(result.alias_info is None for result in operation._schema.returns)


class EagerMode(TorchDispatchMode):
    """Sees every operation, and costs each as little as it can."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if types and any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # A sharded tensor then comes back with the operations on its own rows.
        with torch._C.DisableTorchFunction():
            return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Work that belongs to the host, which no memory tracker may take for the device's."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableAutocast())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """From now until `undo` closes, the module runs `wrapper(forward, *args, **kwargs)`."""
    forward, own = module.forward, vars(module)
    if "forward" in own:
        undo.callback(own.__setitem__, "forward", forward)
    else:
        undo.callback(own.pop, "forward")
    own["forward"] = functools.wraps(forward)(functools.partial(wrapper, forward))


class UnrecordedClamp(TorchFunctionMode):
    """`torch.clamp` works in place, and autograd takes it for the identity: an overflow guard keeps no tensor."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not torch.clamp:
            return func(*args, **kwargs or {})
        args[0].detach().clamp_(*args[1:], **kwargs or {})
        return args[0]


def after_each_resize(notice: Callable[[UntypedStorage], None]) -> contextlib.AbstractContextManager:
    """Resizing a storage is no operation, so no mode sees it."""
    resize = UntypedStorage.resize_

    def resize_and_tell(storage: UntypedStorage, size_bytes: int) -> Any:
        result = resize(storage, size_bytes)
        notice(storage)
        return result

    return mock.patch.object(UntypedStorage, "resize_", resize_and_tell)


@functools.cache
def on_clipping_nothing(notice: Callable[[], None]) -> None:
    """From now on, `clip_grad_norm_` tells when it finds no gradient. Its helper is replaced: it may be imported."""
    total_norm = nn.utils.clip_grad._get_total_norm

    def telling(gradients: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(gradients, list) and not gradients:
            notice()
        return total_norm(gradients, *args, **kwargs)

    nn.utils.clip_grad._get_total_norm = telling  # type: ignore[assignment]


def takes_flash_attention(has_flash: bool, query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Of CUDA's two kernels that are linear in memory, this is the only one that takes grouped queries."""
    is_16_bits = query.itemsize == 2 or torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu")
    return has_flash and is_16_bits and mask is None and value.shape[-1] == query.shape[-1] <= 256


def repeating_grouped_heads(has_flash: bool) -> contextlib.AbstractContextManager:
    """Gives each query head its own keys and values, where a GPU would otherwise hold tokens x tokens scores.

    transformers asks for `enable_gqa` whenever there is no mask. The function is replaced, not caught by a mode:
    a mode would tax every operation, and is off while the backward pass recomputes a checkpointed block.
    """
    attend = nn.functional.scaled_dot_product_attention

    def repeated(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **options: Any
    ) -> Tensor:
        if options.get("enable_gqa") and not takes_flash_attention(has_flash, query, value, attn_mask):
            groups = [query.shape[-3] // one.shape[-3] for one in (key, value)]
            key, value = key.repeat_interleave(groups[0], -3), value.repeat_interleave(groups[1], -3)
        return attend(query, key, value, attn_mask, *args, **options)

    return mock.patch.object(nn.functional, "scaled_dot_product_attention", repeated)


@contextlib.contextmanager
def fake_ranks(count: int) -> Iterator[None]:
    """A process group that sends nothing, and an FSDP that takes `meta` for a device."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    inner = "torch.distributed.fsdp._fully_shard"
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=count)
    try:
        with (
            mock.patch.object(torch, "meta", torch.cpu, create=True),
            mock.patch(f"{inner}._fully_shard._get_device_from_mesh", lambda _: torch.device("meta")),
            mock.patch(f"{inner}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params"),
            mock.patch(f"{inner}._fsdp_collectives.DefaultAllGather.__call__", lambda *_, **__: None),
            mock.patch(f"{inner}._fsdp_collectives.DefaultReduceScatter.__call__", lambda *_, **__: None),
        ):
            yield
    finally:
        dist.destroy_process_group()


@functools.cache
def bitsandbytes() -> Any:
    # On some CPUs its import asks the hub for a kernel that we never call, and warns if it gets none.
    hidden = "kernels" not in sys.modules
    if hidden:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with on_host(), mock.patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
            return importlib.import_module("bitsandbytes.functional")
    finally:
        if hidden:
            del sys.modules["kernels"]
