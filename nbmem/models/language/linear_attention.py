"""Qwen3.5's linear attention layer, made safe to train in fp16.

The problem: the delta rule's output can be tiny, and the norm after it multiplies it, and so its gradient, by up to a
thousand. transformers rounds that output to 16 bits in between, where the gradient overflows fp16. Under autocast it
also runs the rule's products in fp16.

The method: only the projections compute in 16 bits. Everything between them is in fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, apply_mask_to_padding_states

from nbmem.models.language.delta_rule import gated_delta_rule

LENGTH_EPSILON = 1e-6  # Added to the squared length of a query or a key, as in transformers.


def replace_layers(decoder: Any) -> None:
    """Put `LinearAttention` in the place of transformers' layers, in a decoder that has no weights yet."""
    for index, block in enumerate(decoder.layers):
        if hasattr(block, "linear_attn"):
            block.linear_attn = LinearAttention(decoder.config, index)


class LinearAttention(Qwen3_5GatedDeltaNet):
    """Has the parameters of transformers' layer. Generation, which has a cache and no gradients, is left to that."""

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Tensor:  # type: ignore[override]
        cache_names = "cache", "cache_params"  # The second is that of older releases of transformers.
        if any(kwargs.get(name) is not None for name in cache_names):
            return super().forward(hidden_states, attention_mask=attention_mask, **kwargs)
        hidden_states = apply_mask_to_padding_states(hidden_states, attention_mask)
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b
        mixed, gate, decay_input, beta_input = (projection(hidden_states) for projection in projections)

        with torch.autocast("cuda" if mixed.is_cuda else "cpu", enabled=False):
            query, key, value = self._queries_keys_and_values(mixed)
            log_decay = -self.A_log.float().exp() * F.softplus(decay_input.float() + self.dt_bias)
            output = gated_delta_rule(query, key, value, log_decay, beta_input.float().sigmoid())
            output = F.rms_norm(output, [self.head_v_dim], self.norm.weight.float(), self.layer_norm_epsilon)
            output = output.flatten(-2) * F.silu(gate.float())
        return self.out_proj(output.to(mixed.dtype))

    def _queries_keys_and_values(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convolve the projection over each token's last few, and split it into heads, in fp32."""
        channels_first = mixed.mT.to(torch.float32, memory_format=torch.contiguous_format)
        padding = self.conv_kernel_size - 1
        convolved = F.conv1d(channels_first, self.conv1d.weight.float(), padding=padding, groups=self.conv_dim)
        activated = ACT2FN[self.activation](convolved[..., : mixed.shape[1]]).mT
        query, key, value = activated.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)

        query = self._for_each_value_head(query, length=self.head_k_dim**-0.5)
        key = self._for_each_value_head(key, length=1.0)
        return query, key, value.unflatten(-1, (self.num_v_heads, self.head_v_dim))

    def _for_each_value_head(self, vectors: Tensor, length: float) -> Tensor:
        """Split queries or keys into heads of this length. Each serves several consecutive heads of the values."""
        heads = vectors.unflatten(-1, (self.num_k_heads, self.head_k_dim))
        heads = heads * (length * (heads.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt())
        if self.num_v_heads == self.num_k_heads:
            return heads
        return heads.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
