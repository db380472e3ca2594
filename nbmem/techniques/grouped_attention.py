"""Keeps attention with grouped queries linear in memory on every GPU.

Models such as Llama and Qwen share each key and value head among several query heads, and transformers tells torch so
with `enable_gqa` whenever there is no mask. Only flash attention takes that. Where it cannot run (on a T4, or in fp32),
torch silently falls back to a kernel that holds tokens x tokens scores. With the heads repeated, the memory-efficient
kernel runs.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbmem.hardware import Hardware
from nbmem.memory.attention_kernels import takes_flash_attention
from nbmem.memory.torch_compat import wrap_forward


class RepeatGroupedHeads(TorchFunctionMode):
    """While it is entered, each query head gets its own keys and values, wherever this GPU needs that."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._hardware = hardware
        self._is_around_module = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and kwargs.get("enable_gqa"):
            return self._attend(*args, **kwargs)
        return func(*args, **kwargs)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
    ) -> Tensor:
        if not takes_flash_attention(self._hardware, query, value, attn_mask):
            heads = query.shape[-3]
            key = key.repeat_interleave(heads // key.shape[-3], -3)
            value = value.repeat_interleave(heads // value.shape[-3], -3)
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)

    def run_module(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a module's `forward` inside this mode, which is entered only once however modules nest."""
        if self._is_around_module:
            return forward(*args, **kwargs)
        self._is_around_module = True
        try:
            with self:
                return forward(*args, **kwargs)
        finally:
            self._is_around_module = False


def repeat_grouped_heads(model: nn.Module, also: Sequence[nn.Module], hardware: Hardware, undo: ExitStack) -> None:
    """Wrap in `RepeatGroupedHeads` each attention layer with `num_key_value_groups` above 1, and the modules `also`.

    A mode slows each operation a little, and is off while the backward pass recomputes a block. So it is entered by
    those modules themselves, and not around the whole step.
    """
    if not hardware.is_gpu:
        return
    mode = RepeatGroupedHeads(hardware)
    grouping = [module for module in model.modules() if getattr(module, "num_key_value_groups", 1) != 1]
    for module in [*grouping, *also]:
        wrap_forward(module, mode.run_module, undo)
