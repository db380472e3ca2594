"""Norms and activation functions keep their inputs for backward, and are quick. So their outputs need not be kept."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from nbmem.memory.device import Device
from nbmem.techniques.wrapping import wrap_forward

_QUICK_LAYER = re.compile(r"(Layer|Group|RMS)Norm$|GELU|SiLU|Mish")  # By name, for each library has its own classes.


class _Output(NamedTuple):
    storage: weakref.ref[UntypedStorage]
    version: int
    recompute: Callable[[], Tensor]


def thin_blocks(blocks: Sequence[nn.Module], device: Device, undo: ExitStack) -> None:
    thinner = _Thinner(device)
    for block in blocks:
        layers = [one for one in block.modules() if _QUICK_LAYER.search(type(one).__name__) and not any(one.children())]
        for layer in layers:
            wrap_forward(layer, functools.partial(thinner.run_layer, layer), undo)
        wrap_forward(block, thinner.run_block, undo)


class _Thinner:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._outputs: dict[int, _Output] | None = None  # By the id of their storage, while a block runs.

    def run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        outer, self._outputs = self._outputs, {}
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda get: get()):
                return forward(*args, **kwargs)
        finally:
            self._outputs = outer

    def run_layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        takes_one_tensor = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs
        if self._outputs is None or not (takes_one_tensor and isinstance(output, Tensor) and output.requires_grad):
            return output
        storage, kind = output.untyped_storage(), "cuda" if self._device.is_cuda else "cpu"
        if storage is not args[0].untyped_storage():
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            recompute = functools.partial(self._recompute, layer, self._pack(args[0]), dtype)
            self._outputs[id(storage)] = _Output(weakref.ref(storage), output._version, recompute)
        return output

    def _recompute(self, layer: nn.Module, get_input: Callable[[], Tensor], dtype: torch.dtype | None) -> Tensor:
        with torch.no_grad(), self._device.autocast(dtype):
            return layer(get_input())

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        storage = saved.untyped_storage()
        # A detached use may be reached only after step in backward has updated the layer.
        output = (self._outputs or {}).get(id(storage)) if saved.requires_grad else None
        if not output or output.storage() is not storage or output.version != saved._version:
            return saved.detach().detach
        layout = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: output.recompute().as_strided(*layout)
