"""Estimates the sequences that examples will become, for a forecast, which must answer in a moment.

The longest conversations set the peak of memory, so those are really tokenized if the tokenizer is on this machine.
The lengths of all other examples are estimated from their size in bytes.
"""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np

from nbmem.data.conversations import Conversation, Passage
from nbmem.data.examples import Example, Listing
from nbmem.models.language.packing import common_start
from nbmem.models.language.sequences import Sized, Tokenized

# These two overestimate the tokens of English text.
BYTES_PER_TOKEN = 3
TOKENS_PER_TURN = 20
TEXT_START_AND_END_TOKENS = 2
EXACTLY_COUNTED = 64  # How many of the longest conversations are really tokenized.


def estimate_sequences(
    examples: Sequence[Example], max_tokens: int, tokenize: Callable[[Listing], Listing] | None
) -> list[Sized]:
    """Return the estimated size of each training sequence. `tokenize` is None until the tokenizer is downloaded."""
    conversations = [example for example in examples if isinstance(example, Conversation)]
    longest = heapq.nlargest(EXACTLY_COUNTED, conversations, key=_size_bytes) if tokenize else []
    sample = tokenize(Listing(list(longest))) if tokenize else Listing()
    counted = [sequence for sequence in sample.examples if isinstance(sequence, Sized)]
    # If even the longest conversations all fit, no other has more tokens, or more trained ones, than they.
    counted_are_longest = bool(counted) and not sample.skipped
    most_tokens = max(sequence.tokens for sequence in counted) if counted_are_longest else max_tokens
    # A template that rewrites earlier turns makes one sequence of each answer. The sample shows whether this one does.
    has_sequence_per_answer = len(counted) > len(longest) - len(sample.skipped)

    @functools.cache  # A million examples need only a few thousand objects.
    def stand_in(tokens: int, may_all_train: bool) -> Sized:
        # Only the maximum of `trained_tokens` is used, so 0 leaves that to the sequences that were counted.
        return Sized("", tokens=tokens, trained_tokens=tokens if may_all_train else 0)

    sequences = counted
    already_counted = {id(conversation) for conversation in longest}
    for conversation in conversations:
        if id(conversation) in already_counted:
            continue
        tokens = _size_bytes(conversation) // BYTES_PER_TOKEN + TOKENS_PER_TURN * len(conversation.outline)
        parts = conversation.answer_count if has_sequence_per_answer else 1
        for part in range(1, parts + 1):
            sequences.append(stand_in(min(most_tokens, tokens * part // parts), not counted_are_longest))
    for text_tokens in _tokens_of_texts(examples):
        sequences += [stand_in(min(max_tokens, left), True) for left in range(text_tokens, 0, -max_tokens)]
    return sequences


def shared_start_tokens(examples: Sequence[Example], tokenize: Callable[[Listing], Listing] | None) -> int:
    """Return how many tokens all the examples' sequences begin with alike, such as those of a system prompt."""
    sequences = [example.ids for example in examples if isinstance(example, Tokenized)]
    if sequences:
        start = sequences[0]
        for ids in sequences:
            start = start[: common_start(start, ids)]
            if not len(start):
                break
        return len(start)
    if not examples or not all(isinstance(example, Conversation) for example in examples):
        return 0
    # What the first and the last in alphabetical order have in common, all those between them have too.
    first, last = min(examples, key=attrgetter("text")), max(examples, key=attrgetter("text"))
    if tokenize:
        counted = tokenize(Listing([first, last]))
        return 0 if counted.skipped else shared_start_tokens(counted.examples, None)
    first_bytes, last_bytes = (np.frombuffer(example.text.encode(), np.uint8) for example in (first, last))
    return common_start(first_bytes, last_bytes) // BYTES_PER_TOKEN


def _tokens_of_texts(examples: Sequence[Example]) -> list[int]:
    size_bytes: Counter[tuple[str, int]] = Counter()
    for example in examples:
        if isinstance(example, Passage):
            size_bytes[example.file, example.row] += _size_bytes(example)
    return [size // BYTES_PER_TOKEN + TEXT_START_AND_END_TOKENS for size in size_bytes.values()]


def _size_bytes(example: Example) -> int:
    return len(example.text) if example.text.isascii() else len(example.text.encode())
