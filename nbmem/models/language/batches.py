"""Groups sequences into batches, and makes a row's tensors. A batch has one padded row for each sequence."""

import heapq
import random
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import torch

from nbmem.data.conversations import Conversation
from nbmem.models.language.model import IGNORED
from nbmem.models.language.sequences import Sized, Tokenized
from nbmem.models.model import Tensors

SORTED_BATCHES = 16  # This many batches at a time are sorted by length, for less padding in a still random order.
by_tokens = attrgetter("tokens")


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


def batches_by_conversation(examples: Sequence[Sized], batch_size: int, rng: random.Random) -> list[list[Sized]] | None:
    """Return an epoch's batches with each conversation's sequences side by side, or None if each has only one.

    A template that rewrites earlier turns makes a sequence of each answer. Within a batch, they share those turns.
    """
    conversations: list[list[Sized]] = []
    for example in examples:
        if conversations and _continues(example, conversations[-1][-1]):
            conversations[-1].append(example)
        else:
            conversations.append([example])
    if len(conversations) == len(examples):
        return None
    order = [example for sequences in rng.sample(conversations, len(conversations)) for example in sequences]
    starts = range(0, len(order), batch_size)
    return [[order[(start + offset) % len(order)] for offset in range(batch_size)] for start in starts]


def _continues(example: Sized, before: Sized) -> bool:
    """Return whether a sequence is a later one of the same conversation as the sequence before it."""
    if not (isinstance(example, Tokenized) and isinstance(before, Tokenized)):
        return False
    return isinstance(example.source, Conversation) and example.source is before.source and example.part > before.part


def row_inputs(sequence: Sized) -> Tensors:
    """Return a row's `ids` and `labels`. The labels are already shifted: each is the next token, or `IGNORED`.

    Padding is recognised by its label and not by its id, so a model whose pad token is its EOS still learns to stop.
    """
    assert isinstance(sequence, Tokenized), "Only a forecast has examples without ids, and it asks for no inputs."
    ids = sequence.ids.astype(np.int64)
    labels = np.append(np.where(sequence.is_trained, ids, IGNORED)[1:], IGNORED)
    return {"ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
