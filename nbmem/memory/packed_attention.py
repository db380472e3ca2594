"""Causal attention over several sequences that are packed into one row, with no tokens x tokens mask.

The queries are the row's tokens, sequence after sequence. A sequence may have more keys than queries: its start is
then another sequence's too, and was put into the row only once. Its keys are gathered from wherever they are, and its
queries are aligned with the last of them.

    the row       S S S a a b b b      Two sequences that both start with S S S.
    queries       S S S a a | b b b
    keys          S S S a a | S S S b b b

Here each sequence gets a call of its own. On a GPU, techniques/fused_layers.py serves them all with one call of torch's
kernel for sequences of several lengths.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Sequences:
    """Where the sequences of a packed row are. The counts are on the host, and the tensors on the device."""

    query_counts: list[int]
    key_counts: list[int]
    query_bounds: Tensor  # The running totals of the counts, from 0, in int32.
    key_bounds: Tensor
    key_places: Tensor | None  # Each key's index in the row. None if no start is shared, so keys are the row itself.
    _masks: dict[tuple, Tensor] = field(default_factory=dict)  # The layers of a model share them.

    def mask(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor | None:
        """Return what is added to one sequence's scores, or None if plain causal attention is right."""
        if window and window >= keys:
            window = None
        if queries == keys and not window:
            return None
        key = queries, keys, window, like.dtype
        if key not in self._masks:
            hidden = like.new_full((queries, keys), -torch.inf)
            mask = hidden.triu(keys - queries + 1)
            if window:
                mask += hidden.tril(keys - queries - window)
            self._masks[key] = mask
        return self._masks[key]


@dataclass(frozen=True)
class Scoring:
    """How one layer makes its attention weights."""

    scale: float | None = None  # None is one over the root of a head's width.
    dropout: float = 0.0
    window: int | None = None  # How many tokens a query sees, itself included.
    cap: float | None = None  # Bounds the scores as cap * tanh(score / cap).


def gathered(tensor: Tensor, sequences: Sequences) -> Tensor:
    """Return the keys or the values of every sequence in full."""
    if sequences.key_places is None:
        return tensor
    return take_tokens(tensor, sequences.key_places)


def take_tokens(row: Tensor, places: Tensor) -> Tensor:
    """Return `row[:, places]`. A token that is taken several times has its gradients added in a fixed order."""
    if row.device.type == "cpu":
        return row.index_select(1, places)
    return row.squeeze(0)[places].unsqueeze(0)  # On CUDA, the backward pass of `index_select` adds atomically.


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat each head of keys or values, so that every query head has its own."""
    repeated = tensor.unsqueeze(3).expand(-1, -1, -1, heads // tensor.shape[2], -1)
    return repeated.flatten(2, 3).contiguous()


def attend_in_turn(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scoring: Scoring) -> Tensor:
    """Attend one sequence at a time. Only one with a shared start or a window needs a mask, of its own size."""
    queries = query.split(sequences.query_counts, 1)
    keys = gathered(key, sequences).split(sequences.key_counts, 1)
    values = gathered(value, sequences).split(sequences.key_counts, 1)
    attended = []
    for own_query, own_key, own_value in zip(queries, keys, values, strict=True):
        mask = sequences.mask(own_query.shape[1], own_key.shape[1], scoring.window, query)
        if scoring.cap:
            attended.append(_attend_with_cap(own_query, own_key, own_value, mask, scoring))
            continue
        by_head = F.scaled_dot_product_attention(
            own_query.transpose(1, 2),
            own_key.transpose(1, 2),
            own_value.transpose(1, 2),
            mask,
            scoring.dropout,
            is_causal=mask is None,
            scale=scoring.scale,
            enable_gqa=query.shape[2] != key.shape[2],
        )
        attended.append(by_head.transpose(1, 2))
    return torch.cat(attended, 1)


def _attend_with_cap(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """Attend within one sequence whose scores are capped, as Gemma 2's are. No kernel of torch's does that."""
    assert scoring.cap
    _, tokens, heads, width = query.shape
    query, key, value = (with_heads(tensor, heads).transpose(1, 2) for tensor in (query, key, value))
    scores = query @ key.mT * (scoring.scale or width**-0.5)
    scores = scoring.cap * torch.tanh(scores / scoring.cap)
    if mask is None:
        mask = scores.new_full((tokens, tokens), -torch.inf).triu(1)
    weights = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype)
    return (F.dropout(weights, scoring.dropout) @ value).transpose(1, 2)
