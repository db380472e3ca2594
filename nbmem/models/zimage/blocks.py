"""The forward pass of Z-Image's blocks, written so that its norms, rotary embedding and gating can be fused.

It keeps the stock layers and gives the stock result. The stock pass multiplies each norm's output by a vector from the
timestep, which is another pass over the fp32 stream. Here that vector goes into the norm's weight.
"""

import functools
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from nbmem.memory.layer_ops import PLAIN, narrowed_for
from nbmem.memory.torch_compat import wrap_forward

Rotations = tuple[Tensor, Tensor]  # Cosines and sines, each (batch, tokens, head width).
STREAM_NORMS = "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2"


def rewrite(block: Any) -> None:
    """Give a stock block this file's forward pass."""
    for name in STREAM_NORMS:
        setattr(block, name, ModulatedRMSNorm(getattr(block, name)))
    for module, forward in ((block, _run_block), (block.attention, _attend), (block.feed_forward, _feed_forward)):
        module.layer_ops = PLAIN
        wrap_forward(module, functools.partial(forward, module), ExitStack())


class ModulatedRMSNorm(nn.Module):
    """An RMS norm with a stock one's weight, whose output may be multiplied by a vector for each example."""

    layer_ops = PLAIN

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.weight = stock.weight
        self.eps = stock.eps

    def forward(self, stream: Tensor, factors: Tensor | None = None) -> Tensor:
        """`factors` is (batch, 1, width)."""
        if factors is None:
            return self.layer_ops.rms_norm(stream, self.weight, self.eps)
        if len(factors) > 1:  # The kernel takes one weight for all rows.
            return self.layer_ops.rms_norm(stream, self.weight, self.eps) * factors
        return self.layer_ops.rms_norm(stream, self.weight.float() * factors.flatten(), self.eps)


def _run_block(
    block: Any, _stock: Any, stream: Tensor, mask: Tensor | None, rotations: Rotations, time: Tensor | None = None
) -> Tensor:
    attention_scale = attention_gate = mlp_scale = mlp_gate = None
    if block.modulation:
        parts = block.adaLN_modulation(time).unsqueeze(1).chunk(4, dim=2)
        attention_scale, attention_gate = 1 + parts[0], parts[1].tanh()
        mlp_scale, mlp_gate = 1 + parts[2], parts[3].tanh()
    attention, mlp = block.attention, block.feed_forward

    normed = block.attention_norm1(stream, attention_scale)
    normed = narrowed_for(normed, attention.to_q, attention.to_k, attention.to_v)
    stream = stream + block.attention_norm2(attention(normed, mask, rotations), attention_gate)
    normed = narrowed_for(block.ffn_norm1(stream, mlp_scale), mlp.w1, mlp.w3)
    return stream + block.ffn_norm2(mlp(normed), mlp_gate)


def _attend(attention: Any, _stock: Any, normed: Tensor, mask: Tensor | None, rotations: Rotations) -> Tensor:
    def by_head(layer: nn.Module, norm: nn.Module | None) -> Tensor:
        heads = layer(normed).unflatten(-1, (attention.heads, -1))
        return heads if norm is None else norm(heads)

    query = attention.layer_ops.rotate(by_head(attention.to_q, attention.norm_q), *rotations, interleaved=True)
    key = attention.layer_ops.rotate(by_head(attention.to_k, attention.norm_k), *rotations, interleaved=True)
    value = by_head(attention.to_v, None)
    key_mask = None if mask is None else mask[:, None, None, :]
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), key_mask
    )
    return attention.to_out[0](attended.transpose(1, 2).flatten(2))


def _feed_forward(mlp: Any, _stock: Any, normed: Tensor) -> Tensor:
    return mlp.w2(mlp.layer_ops.gate(mlp.w1(normed), mlp.w3(normed), "silu"))
