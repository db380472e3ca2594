"""Which kernel `scaled_dot_product_attention` takes, on each kind of hardware.

Two of CUDA's kernels need memory linear in the tokens: flash attention, from Ampere on, and the memory-efficient one.
Where neither applies, torch silently uses its math kernel, which holds a tokens x tokens matrix for each head.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmem.hardware import Hardware

aten: Any = torch.ops.aten
WIDEST_FLASH_HEAD = 256


def has_flash_attention(hardware: Hardware) -> bool:
    return hardware.has_bf16  # Both came with Ampere.


def takes_flash_attention(hardware: Hardware, query: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Return whether this GPU would choose flash attention, the only linear kernel that takes grouped queries."""
    if not has_flash_attention(hardware) or mask is not None:
        return False
    is_16_bits = query.itemsize == 2 or torch.is_autocast_enabled("cuda" if query.is_cuda else "cpu")
    return is_16_bits and value.shape[-1] == query.shape[-1] <= WIDEST_FLASH_HEAD


def attend_in_linear_memory(
    hardware: Hardware, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool
) -> Tensor | None:
    """Run `meta` tensors through the linear kernel that this hardware would choose. Return None if it has none."""
    if query.ndim != 4:
        return None
    if not hardware.is_gpu:
        if dropout or value.shape[-1] != query.shape[-1] or (mask is not None and mask.requires_grad):
            return None
        return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]
    if takes_flash_attention(hardware, query, value, mask):
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal)[0]
    heads_are_grouped = query.shape[1] != key.shape[1]
    if heads_are_grouped or not takes_efficient_attention(hardware, query, value):
        return None
    if mask is not None:
        mask = _aligned(mask, query, keys=key.shape[-2])
    keeps_logsumexp = torch.is_grad_enabled()
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, keeps_logsumexp, dropout, is_causal)[0]


def takes_efficient_attention(hardware: Hardware, query: Tensor, value: Tensor) -> bool:
    """Return whether this GPU's memory-efficient kernel takes these, if each query head has keys of its own."""
    if query.dtype == torch.bfloat16 and not hardware.has_bf16:
        return False
    return all(tensor.shape[-1] * query.itemsize % 16 == 0 for tensor in (query, value))


def _aligned(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Return the mask as torch hands it to the memory-efficient kernel: each row begins at a multiple of 8."""
    if keys % 8:
        mask = F.pad(mask, (0, -keys % 8))[..., :keys]
    return mask.expand(*query.shape[:-1], keys)
