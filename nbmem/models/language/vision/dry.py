"""Lets a model that reads pictures run on tensors without data, for the forecast.

The problem: such a model's shapes follow from values. It counts the picture tokens among the ids, selects them with
masks, and splits its patches by each picture's grid. On `meta` all of those questions get made-up answers.

The method: the ids and the other integers stay real tensors on the host, and only pixels and weights are on `meta`.
Whatever follows from the integers alone is then really computed, by the model's own code. A `TorchFunctionMode` moves
a host tensor to `meta` at the moment when it meets one that is there.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbmem.memory.torch_compat import parse_to
from nbmem.memory.tracker import tensors_in


@contextlib.contextmanager
def integers_on_host(network: nn.Module) -> Iterator[None]:
    """Let the network take real integers beside pixels and weights that are on `meta`."""
    with contextlib.ExitStack() as undo:
        for module in network.modules():
            if isinstance(module, nn.Embedding):  # It keeps its ids for the backward pass, which no mode sees.
                hook = module.register_forward_pre_hook(lambda _, inputs: _on_meta(inputs), prepend=True)
                undo.callback(hook.remove)
        with _IntegersOnHost():
            yield


class _IntegersOnHost(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.to and not args[0].is_meta:
            dtype = parse_to(*args[1:], **{key: kwargs[key] for key in kwargs.keys() - {"copy"}})[1] or args[0].dtype
            if not dtype.is_floating_point:
                return args[0].to(dtype)
        if func is Tensor.expand_as:
            return args[0].expand(args[1].shape)
        if func is Tensor.sum and args[0].is_meta and args[0].dtype == torch.bool:
            # Only a question about pixels is on `meta`: Idefics3 counts zeros, to find the tiles that are padding.
            return torch.zeros(func(*args, **kwargs).shape, dtype=torch.long)
        tensors = list(tensors_in([args, list(kwargs.values())]))
        if not any(tensor.is_meta for tensor in tensors) or all(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], _masks_as_indices(args[1]), *args[2:])
        return func(*_on_meta(args), **{key: _on_meta(value) for key, value in kwargs.items()})


def _masks_as_indices(index: Any) -> tuple:
    """Return an index in which each mask on the host is the places that it selects, since their number is a shape."""
    expanded: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool and not part.is_meta
        expanded += part.nonzero(as_tuple=True) if is_mask else [part]
    return tuple(expanded)


def _on_meta(value: Any) -> Any:
    """Return an argument with its tensors on `meta`. A single number may stay, as it may beside a GPU's tensors."""
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    if isinstance(value, Tensor) and not value.is_meta and value.dim():
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value
