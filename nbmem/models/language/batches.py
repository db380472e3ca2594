"""Which examples share a step and a sequence, and their tensors."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbmem.data.examples import Example, Listing
from nbmem.models.model import Tensors

IGNORED = -100
BYTES_PER_TOKEN, TOKENS_PER_TURN = 3, 20  # Rather too many tokens than too few, in English.
EXACTLY_COUNTED = 64
SORTED_BATCHES = 16  # So many batches at a time are sorted by length. That spares padding, and leaves the order random.


@dataclass(frozen=True, slots=True)
class Packed(Example):
    parts: tuple[Example, ...] = ()


def guess_lengths(
    examples: Sequence[Example], max_tokens: int, screen: Callable[[Listing], Listing] | None
) -> list[Example]:
    """About what `screen` would make of them, in a moment. The longest conversations, which set the peak, it does."""
    chats = sorted((one for one in examples if one.turns), key=lambda one: -len(one.text.encode()))
    counted = screen(Listing(chats[:EXACTLY_COUNTED])).examples if screen else []
    are_all_short = bool(counted) and len(counted) == len(chats[:EXACTLY_COUNTED])
    most = max(one.tokens for one in counted) if are_all_short else max_tokens
    lengths = [
        min(most, len(one.text.encode()) // BYTES_PER_TOKEN + TOKENS_PER_TURN * len(one.turns))
        for one in chats[len(counted) :]
    ]
    documents: Counter[tuple[str, int]] = Counter()
    for one in examples:
        documents[one.file, one.row] += 0 if one.turns else len(one.text.encode()) // BYTES_PER_TOKEN + 2
    lengths += [min(max_tokens, left) for whole in documents.values() for left in range(whole, 0, -max_tokens)]
    return counted + [Example("", tokens=length, trained_tokens=0 if are_all_short else length) for length in lengths]


def by_length(batches: Sequence[list[Example]], rng: random.Random) -> list[list[Example]]:
    """As many batches of the same examples."""
    size, regrouped = len(batches[0]), []
    for start in range(0, len(batches), SORTED_BATCHES):
        alike = sorted((one for batch in batches[start : start + SORTED_BATCHES] for one in batch), key=_tokens)
        regrouped += [alike[at : at + size] for at in range(0, len(alike), size)]
    return rng.sample(regrouped, len(regrouped))


def longest(examples: Sequence[Example], batch_size: int) -> list[Example]:
    """The worst batch. The last of an epoch is filled up with repeats, so it may hold the longest ones twice."""
    repeats = -len(examples) % batch_size
    order = sorted(examples, key=_tokens, reverse=True)
    return sorted(order + (order * batch_size)[:repeats], key=_tokens, reverse=True)[:batch_size]


def pack(examples: Sequence[Example], row_tokens: int, most_rows: int) -> list[Example]:
    """The fewest rows of that length. Each example goes to the shortest row, so that all are padded little."""
    fewest = min(most_rows, -(-sum(map(_tokens, examples)) // row_tokens))
    for count in range(fewest, most_rows + 1):
        rows: list[list[Example]] = [[] for _ in range(count)]
        for example in sorted(examples, key=_tokens, reverse=True):
            min(rows, key=lambda row: sum(map(_tokens, row))).append(example)
        if all(sum(map(_tokens, row)) <= row_tokens for row in rows):
            break
    return [Packed(row[0].file, tokens=sum(map(_tokens, row)), parts=tuple(row)) for row in rows if row]


def row_inputs(example: Example, with_positions: bool) -> Tensors:
    """`labels` has, at each token, the next one if that is trained. Padding goes by that, and never by a token's id."""
    parts: Sequence[Any] = example.parts if isinstance(example, Packed) else [example]
    ids, is_trained = (np.concatenate([getattr(one, name) for one in parts]) for name in ("ids", "is_trained"))
    inputs = {"ids": ids, "labels": np.append(np.where(is_trained, ids, IGNORED)[1:], IGNORED)}
    if with_positions:
        inputs["positions"] = np.concatenate([np.arange(one.tokens) for one in parts])
    return {name: torch.from_numpy(values).long() for name, values in inputs.items()}


def _tokens(example: Example) -> int:
    return example.tokens
