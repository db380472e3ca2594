"""Gradient checkpointing: activations are recomputed in the backward pass instead of kept.

It comes in three forms, which recompute whole modules, wide layers in chunks of rows, or only a block's *quick layers*:
its norms and activation functions.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.checkpoint import checkpoint

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import BatchNorm, version, wrap_forward

MAX_CHUNKS = 8
CHUNK_ELEMENTS = 2**23  # A chunk whose widest activation has this many elements is large enough to be worth making.
_QUICK_LAYER = re.compile(r"(Layer|Group|RMS)Norm$|GELU|SiLU|Mish")  # By name, for each library has its own classes.


def checkpointed_count(setting: str | float, blocks: int) -> int:
    """Return how many of the blocks the `checkpointing` setting recomputes. Any share above 0 takes at least one."""
    if setting in ("off", 0):
        return 0
    if isinstance(setting, str):
        return blocks
    return max(1, round(setting * blocks))


# Whole modules.


def checkpoint_modules(modules: Sequence[nn.Module], undo: ExitStack) -> None:
    """Make each module keep only its inputs, and run again in the backward pass."""
    for module in modules:
        norms = [inner for inner in module.modules() if isinstance(inner, BatchNorm)]
        wrap_forward(module, functools.partial(_checkpointed, norms), undo)


def _checkpointed(norms: list[BatchNorm], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # `checkpoint` saves only positional tensors through autograd's hooks, which activation offload relies on. So
    # keyword tensors are passed to it as positional ones.
    tensor_names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    named_tensors = [kwargs.pop(name) for name in tensor_names]
    positional_count = len(args)

    def run(*inputs: Any) -> Any:
        named = dict(zip(tensor_names, inputs[positional_count:], strict=True))
        return forward(*inputs[:positional_count], **named, **kwargs)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _FrozenStatistics(norms)  # For the first run, and for the recomputation.

    # The reentrant kind gives no gradients behind a frozen layer, and breaks step in backward.
    return checkpoint(run, *args, *named_tensors, use_reentrant=False, context_fn=contexts)


class _FrozenStatistics:
    """Keeps BatchNorm layers from counting a batch a second time. It can be entered again, for a retained graph."""

    def __init__(self, norms: list[BatchNorm]) -> None:
        self._norms = norms

    def __enter__(self) -> None:
        self._before = [(norm.momentum, norm.num_batches_tracked) for norm in self._norms]
        for norm in self._norms:
            norm.momentum = 0.0
            norm.num_batches_tracked = None

    def __exit__(self, *_: object) -> None:
        for norm, (momentum, batches) in zip(self._norms, self._before, strict=True):
            norm.momentum = momentum
            norm.num_batches_tracked = batches


# Wide layers.


def chunk_wide_layers(chains: Sequence[Sequence[nn.Module]], undo: ExitStack) -> None:
    """Run each chain of modules on a few rows at a time, so that its widest activation never exists in full."""
    for chain in chains:
        forwards = [module.forward for module in chain]
        width = max(max(weight.shape, default=1) for module in chain for weight in module.parameters())
        # The model still calls each module in turn. All pass their input on, and the last does the whole chain's work.
        for module in chain[:-1]:
            wrap_forward(module, lambda _, rows: rows, undo)
        wrap_forward(chain[-1], functools.partial(_in_chunks, forwards, width), undo)


def _in_chunks(forwards: list[Callable[..., Any]], width: int, _: Any, /, rows: Tensor, *per_row: Tensor) -> Tensor:
    """Run a chain on chunks of `rows`, each checkpointed. `per_row` tensors, such as labels, are cut alike."""

    def run_chain(value: Tensor, *rest: Tensor) -> Tensor:
        for forward in forwards:
            value = forward(value, *rest)
        return value

    leading_shape = rows.shape[:-1]
    # Every chunk makes a whole weight gradient, so a chunk smaller than the weight would save little and cost time.
    fewest_rows = max(1, min(rows.shape[-1], CHUNK_ELEMENTS // width))
    count = min(MAX_CHUNKS, leading_shape.numel() // fewest_rows)
    if count < 2:
        return run_chain(rows, *per_row)
    chunked = [tensor.flatten(0, len(leading_shape) - 1).chunk(count) for tensor in (rows, *per_row)]
    outputs = [_checkpointed([], run_chain, *inputs) for inputs in zip(*chunked, strict=True)]
    return torch.cat(outputs).unflatten(0, leading_shape)


# Quick layers.


def checkpoint_selectively(blocks: Sequence[nn.Module], device: Device, undo: ExitStack) -> None:
    """Recompute the outputs of norms and activation functions inside these blocks, and keep all else.

    Such a layer keeps its input for its own backward pass anyway, and takes next to no time. So the layer after it need
    not keep the output.
    """
    selective = _Selective(device)
    for block in blocks:
        for layer in block.modules():
            has_children = any(layer.children())
            if _QUICK_LAYER.search(type(layer).__name__) and not has_children:
                wrap_forward(layer, functools.partial(selective.run_layer, layer), undo)
        wrap_forward(block, selective.run_block, undo)


class _Output(NamedTuple):
    """A quick layer's output: how to recognise it when it is saved, and how to make it again."""

    storage: weakref.ref[UntypedStorage]
    version: int
    recompute: Callable[[], Tensor]


class _Selective:
    """Notes the outputs of quick layers while a block runs, and has autograd save functions that recompute them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._outputs: dict[int, _Output] | None = None  # By the id of their storage. None outside a block.

    def run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        outer = self._outputs
        self._outputs = {}
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda get: get()):
                return forward(*args, **kwargs)
        finally:
            self._outputs = outer

    def run_layer(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        takes_one_tensor = len(args) == 1 and isinstance(args[0], Tensor) and not kwargs
        gives_one_tensor = isinstance(output, Tensor) and output.requires_grad
        if self._outputs is None or not takes_one_tensor or not gives_one_tensor:
            return output
        storage = output.untyped_storage()
        if storage is not args[0].untyped_storage():  # A layer that works in place has lost its input.
            recompute = functools.partial(self._recompute, layer, self._pack(args[0]), self._autocast_dtype())
            self._outputs[id(storage)] = _Output(weakref.ref(storage), version(output), recompute)
        return output

    def _autocast_dtype(self) -> torch.dtype | None:
        device_type = self._device.autocast_type
        return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None

    def _recompute(self, layer: nn.Module, get_input: Callable[[], Tensor], dtype: torch.dtype | None) -> Tensor:
        with torch.no_grad(), self._device.autocast(dtype):
            return layer(get_input())

    def _pack(self, saved: Tensor) -> Callable[[], Tensor]:
        """Return the function that will give this tensor back to the backward pass."""
        output = self._output_behind(saved)
        if output is None:
            return saved.detach().detach  # The tensor stays. It is detached, or it would keep its own graph alive.
        layout = saved.shape, saved.stride(), saved.storage_offset()
        return lambda: output.recompute().as_strided(*layout)

    def _output_behind(self, saved: Tensor) -> _Output | None:
        """Return the quick layer's output that this tensor is a view of, if it can be recomputed."""
        # A detached use may be reached only after step in backward has updated the layer.
        if not self._outputs or not saved.requires_grad:
            return None
        storage = saved.untyped_storage()
        output = self._outputs.get(id(storage))
        if output and output.storage() is storage and output.version == version(saved):
            return output
        return None
