"""Where nbmem reads torch's private names, so that a new torch needs changes in one place.

Nothing here patches torch. All patches are in patches.py.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

BatchNorm = _BatchNorm  # The base class of BatchNorm1d, 2d and 3d.
fused_adamw_ = torch._fused_adamw_
foreach_norm = torch._foreach_norm
parse_to = torch._C._nn._parse_to  # Reads the arguments of `Module.to`.
below_autograd = torch._C._AutoDispatchBelowAutograd
without_autocast = torch._C._DisableAutocast
# Turns off every TorchFunctionMode. For work that has no autocast or attention, which the emulation would only slow.
without_emulation = torch._C.DisableTorchFunction


def in_backward() -> bool:
    """Return whether this thread is running a backward pass, which includes recomputing a checkpointed block."""
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """Return a counter that rises with each change in place."""
    return tensor._version


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's rows of a sharded tensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


@functools.cache
def allocates(operation: Any) -> bool:
    """Return whether an aten operation may give a new storage."""
    if operation is torch.ops.aten.lift_fresh.default:  # This is how torch.tensor() announces what it made.
        return True
    # `to`, `reshape` and the like call themselves views, and may copy. Under inference_mode they arrive whole.
    is_composite = operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    if operation.is_view and is_composite:
        return True
    return any(result.alias_info is None for result in operation._schema.returns)


class EagerMode(TorchDispatchMode):
    """Hands every aten operation to `dispatch`, at as little cost as a Python mode can."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, so no operation needs a guard against the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if types and any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # A sharded tensor then comes back with the operations on its own rows.
        with torch._C.DisableTorchFunction():
            return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func: Any, args: tuple, kwargs: dict) -> Any:
        raise NotImplementedError


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Turn off every mode and autocast, so that no memory tracker counts work on the host as the device's."""
    with ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(without_autocast())
        while torch._C._len_torch_function_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Make this one module run `wrapper(forward, *args, **kwargs)`, until `undo` closes.

    A hook would not do, because it can neither enclose the call in a context nor run it again. The module keeps its
    class and its parameters' names.
    """
    forward = module.forward
    attributes = vars(module)
    if "forward" in attributes:
        undo.callback(attributes.__setitem__, "forward", forward)
    else:
        undo.callback(attributes.pop, "forward")
    attributes["forward"] = functools.wraps(forward)(functools.partial(wrapper, forward))


class UnrecordedClamp(TorchFunctionMode):
    """Makes `torch.clamp` work in place and unseen by autograd, so that a guard against overflow saves no tensor."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.clamp:
            return func(*args, **kwargs)
        tensor, *bounds = args
        tensor.detach().clamp_(*bounds, **kwargs)
        return tensor
