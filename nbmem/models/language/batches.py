"""Groups sequences into batches by length, packs several into one row of a batch, and makes a row's tensors."""

import heapq
import random
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch

from nbmem.models.language.model import IGNORED
from nbmem.models.language.sequences import Sized, Tokenized
from nbmem.models.model import Tensors

SORTED_BATCHES = 16  # This many batches at a time are sorted by length, for less padding in a still random order.
by_tokens = attrgetter("tokens")


@dataclass(frozen=True, slots=True, kw_only=True)
class Packed(Sized):
    """Several sequences that share one row of a batch, and cannot attend to each other."""

    parts: tuple[Sized, ...]


def regroup_by_length(batches: Sequence[list[Sized]], rng: random.Random) -> list[list[Sized]]:
    """Return the same examples in the same number of batches, each of similar lengths, in a random order."""
    batch_size = len(batches[0])
    regrouped = []
    for start in range(0, len(batches), SORTED_BATCHES):
        neighbours = [example for batch in batches[start : start + SORTED_BATCHES] for example in batch]
        neighbours.sort(key=by_tokens)
        regrouped += [neighbours[at : at + batch_size] for at in range(0, len(neighbours), batch_size)]
    return rng.sample(regrouped, len(regrouped))


def longest_batch(examples: Sequence[Sized], batch_size: int) -> list[Sized]:
    """Return the batch with the most tokens that an epoch can have.

    An epoch's last batch is filled up with repeated examples, so the longest examples may be in one batch twice.
    """
    longest = heapq.nlargest(batch_size, examples, key=by_tokens)
    repeat_count = -len(examples) % batch_size
    repeats = [longest[at % len(longest)] for at in range(repeat_count)]
    return heapq.nlargest(batch_size, longest + repeats, key=by_tokens)


def pack(examples: Sequence[Sized], row_tokens: int, most_rows: int) -> list[Sized]:
    """Put the examples into the fewest rows of `row_tokens` that hold them, or else into `most_rows`.

    Each example, from the longest down, goes to the shortest row. So the rows are alike, and need little padding.
    """
    fewest_rows = min(most_rows, -(-_total_tokens(examples) // row_tokens))
    for row_count in range(fewest_rows, most_rows + 1):
        rows: list[list[Sized]] = [[] for _ in range(row_count)]
        for example in sorted(examples, key=by_tokens, reverse=True):
            min(rows, key=_total_tokens).append(example)
        if all(_total_tokens(row) <= row_tokens for row in rows):
            break
    return [Packed(row[0].file, tokens=_total_tokens(row), parts=tuple(row)) for row in rows if row]


def row_inputs(example: Sized, *, with_positions: bool) -> Tensors:
    """Return a row's `ids` and `labels`. The labels are already shifted: each is the next token, or `IGNORED`.

    Padding is recognised by its label and not by its id, so a model whose pad token is its EOS still learns to stop.
    """
    parts = example.parts if isinstance(example, Packed) else (example,)
    sequences = [part for part in parts if isinstance(part, Tokenized)]
    assert len(sequences) == len(parts), "Only a forecast has examples without ids, and it asks for no inputs."
    ids = np.concatenate([sequence.ids for sequence in sequences], dtype=np.int64)
    is_trained = np.concatenate([sequence.is_trained for sequence in sequences])
    targets = np.where(is_trained, ids, IGNORED)
    inputs = {"ids": ids, "labels": np.append(targets[1:], IGNORED)}
    if with_positions:
        inputs["positions"] = np.concatenate([np.arange(sequence.tokens) for sequence in sequences])
    return {name: torch.from_numpy(values).long() for name, values in inputs.items()}


def _total_tokens(examples: Sequence[Sized]) -> int:
    return sum(example.tokens for example in examples)
