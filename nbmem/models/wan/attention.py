"""Wan's attention, with a rotary embedding that can be fused. The stock processor defines its own inside its call."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from nbmem.memory.layer_ops import PLAIN, narrowed_for


def use_own_attention(network: Any) -> None:
    """Give each attention layer of a Wan transformer a `WanProcessor`, unless it also attends to a picture."""
    for block in network.blocks:
        for attention in (block.attn1, block.attn2):
            if attention.add_k_proj is None:
                attention.layer_ops = PLAIN
                attention.set_processor(WanProcessor())


class WanProcessor:
    """An attention processor of diffusers' that gives the stock one's result."""

    def __call__(
        self,
        attention: Any,
        stream: Tensor,
        text: Tensor | None = None,
        mask: Tensor | None = None,
        rotations: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        stream = narrowed_for(stream, attention.to_q, attention.to_k, attention.to_v)
        source = stream if text is None else text
        projected = (
            attention.norm_q(attention.to_q(stream)),
            attention.norm_k(attention.to_k(source)),
            attention.to_v(source),
        )
        query, key, value = (tensor.unflatten(2, (attention.heads, -1)) for tensor in projected)
        if rotations is not None:
            cos, sin = (table.squeeze(2) for table in rotations)
            query = attention.layer_ops.rotate(query, cos, sin, interleaved=True)
            key = attention.layer_ops.rotate(key, cos, sin, interleaved=True)
        attended = F.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), mask
        )
        projection, dropout = attention.to_out
        return dropout(projection(attended.transpose(1, 2).flatten(2)))
