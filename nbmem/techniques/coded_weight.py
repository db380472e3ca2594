"""Runs a layer whose weight is held as codes (int12, int8 or nf4), and decoded only while the layer computes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.checkpoint import checkpoint

from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import on_host, wrap_forward


def is_read_by_its_parent(layer: nn.Module) -> bool:
    """Return whether this is `nn.MultiheadAttention`'s output layer, whose `forward` is never called to decode it."""
    return isinstance(layer, NonDynamicallyQuantizableLinear)


def add_codes(layer: nn.Module, name: str, spec: Spec, undo: ExitStack) -> nn.Parameter:
    """Give a layer a frozen parameter that has no data yet. As a parameter it is offloaded with its block."""
    dtype, shape = spec
    with on_host():
        codes = nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device="meta"), requires_grad=False)
    layer.register_parameter(name, codes)
    undo.callback(delattr, layer, name)
    return codes


def decode_on_use(layer: nn.Module, codes: Sequence[Tensor], decode: Callable[..., Tensor], undo: ExitStack) -> None:
    """Make the layer compute with `decode(*codes)` as its weight. That weight is not kept: backward decodes again."""

    def run(forward: Callable[..., Any], inputs: Tensor, *codes: Tensor) -> Tensor:
        vars(layer)["weight"] = decode(*codes)  # Python finds this before the parameter of the same name.
        try:
            return forward(inputs)
        finally:
            del vars(layer)["weight"]

    def checkpointed(forward: Callable[..., Any], inputs: Tensor) -> Tensor:
        return checkpoint(run, forward, inputs, *codes, use_reentrant=False, preserve_rng_state=False)

    wrap_forward(layer, checkpointed, undo)
    # In inference, `nn.TransformerEncoderLayer` reads its layers' weights directly, unless one of them has a hook.
    undo.enter_context(layer.register_forward_pre_hook(lambda *_: None))
