"""Reads from a base model's weight files whether its head is really tied, and which tokens it has never learned."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import Stored, have_same_values, slices_of

SAME_DIRECTION = 0.99  # The cosine above which two rows give almost the same logit for every input.
NEXT_TO_ZERO = 1e-3  # A row counts as zero if its norm is below this share of the rows' mean norm.


def has_own_head(embedding: Stored | None, head: Stored | None) -> bool:
    """Return whether the files hold a head that differs from the embedding, as when a trainer has untied them."""
    return embedding is not None and head is not None and not have_same_values(embedding, head)


def untrained_tokens(head: Stored, tokens: Sequence[int]) -> list[int]:
    """Return those of the tokens that a frozen head could never be made to choose.

    A token that the base never saw has a row like those of the other unseen tokens, or the mean row, or zeros. No
    hidden state can give it a much higher logit than its twins, or than the mean of all logits.
    """
    with on_host():
        chosen = rows_of(head, tokens)
        directions = F.normalize(chosen, dim=1)
        twins = torch.zeros(len(tokens))  # Each row counts as a twin of itself.
        row_sum = torch.zeros(chosen.shape[1])
        length_sum = 0.0
        for rows in slices_of(head):
            rows = rows.float()
            twins += (F.normalize(rows, dim=1) @ directions.T > SAME_DIRECTION).sum(0)
            row_sum += rows.sum(0)
            length_sum += float(rows.norm(dim=1).sum())
        (_, (row_count, _)), _ = head
        is_mean = directions @ F.normalize(row_sum, dim=0) > SAME_DIRECTION
        is_zero = chosen.norm(dim=1) < NEXT_TO_ZERO * length_sum / row_count
        is_untrained = (twins > 1) | is_mean | is_zero
    return [token for token, untrained in zip(tokens, is_untrained.tolist(), strict=True) if untrained]


def rows_of(head: Stored, tokens: Sequence[int]) -> torch.Tensor:
    """Return the tokens' rows of the head in fp32, without holding the whole head in memory."""
    found = {}
    start = 0
    for rows in slices_of(head):
        for token in tokens:
            if start <= token < start + len(rows):
                found[token] = rows[token - start].to(torch.float32, copy=True)
        start += len(rows)
    return torch.stack([found[token] for token in tokens])
