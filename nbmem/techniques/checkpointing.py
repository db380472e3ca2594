"""Recompute activations in the backward pass instead of keeping them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from nbmem.techniques.wrapping import wrap_forward

MAX_CHUNKS, CHUNK_ELEMENTS = 8, 2**23


def checkpointed_count(setting: str | float, blocks: int) -> int:
    if isinstance(setting, str):
        return 0 if setting == "off" else blocks
    return max(round(setting * blocks), setting > 0)


def checkpoint_modules(modules: Sequence[nn.Module], undo: ExitStack) -> None:
    for module in modules:
        norms = [inner for inner in module.modules() if isinstance(inner, _BatchNorm)]
        wrap_forward(module, functools.partial(_recomputed, norms), undo)


def _recomputed(norms: list[_BatchNorm], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Only positional tensors count as saved, and only what is saved can be offloaded.
    named = {name: kwargs.pop(name) for name in list(kwargs) if isinstance(kwargs[name], Tensor)}
    names, count = list(named), len(args)

    def run(*inputs: Any) -> Any:
        return forward(*inputs[:count], **dict(zip(names, inputs[count:], strict=True)), **kwargs)

    # The reentrant kind gives no gradients behind a frozen layer, and breaks step in backward.
    return checkpoint(
        run, *args, *named.values(), use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), _Replay(norms))
    )


class _Replay:
    """While a block is recomputed, its BatchNorm layers do not count the batch a second time."""

    def __init__(self, norms: list[_BatchNorm]) -> None:
        self._norms = norms

    def __enter__(self) -> None:
        self._before = [(norm.momentum, norm.num_batches_tracked) for norm in self._norms]
        for norm in self._norms:
            norm.momentum, norm.num_batches_tracked = 0.0, None

    def __exit__(self, *_: object) -> None:
        for norm, before in zip(self._norms, self._before, strict=True):
            norm.momentum, norm.num_batches_tracked = before


def chunk_wide_layers(chains: Sequence[Sequence[nn.Module]], undo: ExitStack) -> None:
    """Run each chain on a few rows at a time, so that its wide middle never exists whole."""
    for chain in chains:
        forwards = [module.forward for module in chain]
        for module in chain[:-1]:
            wrap_forward(module, lambda _, rows: rows, undo)  # The last module does the whole chain's work.
        width = max(max(weight.shape, default=1) for module in chain for weight in module.parameters())
        wrap_forward(chain[-1], functools.partial(_in_chunks, forwards, width), undo)


def _in_chunks(forwards: list[Callable[..., Any]], width: int, _: Any, /, rows: Tensor, *per_row: Tensor) -> Tensor:
    def run(value: Tensor, *rest: Tensor) -> Tensor:
        for forward in forwards:
            value = forward(value, *rest)
        return value

    leading = rows.shape[:-1]
    # Every chunk makes a whole weight gradient, so a chunk smaller than the weight would save little and cost time.
    chunks = min(MAX_CHUNKS, leading.numel() // max(1, min(rows.shape[-1], CHUNK_ELEMENTS // width)))
    if chunks < 2:
        return run(rows, *per_row)
    pieces = zip(*(tensor.flatten(0, len(leading) - 1).chunk(chunks) for tensor in (rows, *per_row)), strict=True)
    return torch.cat([_recomputed([], run, *piece) for piece in pieces]).unflatten(0, leading)
