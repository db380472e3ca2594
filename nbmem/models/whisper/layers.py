"""The layers of transformers' Whisper that nbmem replaces. They have the same weights, and give the same results."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperAttention

_CACHES_AND_MASKS = "cache", "past_key_values", "attention_mask"  # transformers has renamed the first.


class FrameAttention(WhisperAttention):
    """Attention to the 1,500 frames of sound, without the original's copies of queries, keys and values."""

    def forward(self, hidden_states: Tensor, key_value_states: Tensor | None = None, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in _CACHES_AND_MASKS):
            return super().forward(hidden_states, key_value_states, **kwargs)
        frames = hidden_states if key_value_states is None else key_value_states
        projected = self.q_proj(hidden_states), self.k_proj(frames), self.v_proj(frames)
        query, key, value = (one.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for one in projected)
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=self.dropout * self.training)
        return self.out_proj(mixed.transpose(1, 2).flatten(2)), None


class VocabularyHead(nn.Linear):
    """Given labels it returns each token's loss, so that the logits can be made a few rows at a time."""

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor:
        logits = super().forward(hidden)
        if labels is None:
            return logits
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none").view(labels.shape)
