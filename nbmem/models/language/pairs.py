"""Preference pairs as tokens: two sequences that begin alike, and their sizes for a forecast."""

import hashlib
import heapq
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from nbmem.data.conversations import Conversation, Passage, Preference, Preview, TextPreference
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.models.language.lengths import BYTES_PER_TOKEN, EXACTLY_COUNTED, TOKENS_PER_TURN
from nbmem.models.language.packing import common_start
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Tokenized

REJECTED_HEADING = "\n\nRejected:\n"  # In a preview, between the chosen sequence and the rejected answer.


class PairSize(NamedTuple):
    """A pair's numbers of tokens."""

    longer: int
    shorter: int
    shared: int  # The start that both sequences have.

    @property
    def packed(self) -> int:
        """The tokens that are computed, if the shared start is computed once."""
        return self.longer + self.shorter - self.shared


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair(Tokenized):
    """The sequence that ends in the chosen answer, which knows the rejected one too."""

    rejected: Tokenized
    digest: int  # Of both sequences' tokens, and of which of them are trained.

    @classmethod
    def of(cls, chosen: Tokenized, rejected: Tokenized) -> "Pair":
        """Make a pair of two sequences."""
        content = [(side.ids.tolist(), side.spans) for side in (chosen, rejected)]
        digest = int.from_bytes(hashlib.sha256(repr(content).encode()).digest()[:8], signed=True)
        return cls(**{one.name: getattr(chosen, one.name) for one in fields(chosen)}, rejected=rejected, digest=digest)

    @property
    def identity(self) -> Hashable:
        return self.digest

    @property
    def fingerprint_key(self) -> tuple[str, str, float]:
        name, rejected, start_s = self.rejected.fingerprint_key
        return name, self.decoded() + REJECTED_HEADING + rejected, start_s

    def preview(self, *, with_text: bool = True) -> Preview:
        """Return the chosen sequence, and under it the rejected answer."""
        chosen = Tokenized.preview(self, with_text=with_text)
        rejected = self.rejected.preview(with_text=with_text)
        counted = replace(
            chosen, tokens=size_of(self).packed, trained_tokens=self.trained_tokens + self.rejected.trained_tokens
        )
        if not with_text:
            return counted
        prompt_length = rejected.trained[0][0]
        text = chosen.text + REJECTED_HEADING
        shift = len(text) - prompt_length
        trained = chosen.trained + tuple((start + shift, end + shift) for start, end in rejected.trained)
        return replace(counted, text=text + rejected.text[prompt_length:], trained=trained)


def is_pair(example: Example) -> bool:
    """Return whether an example has a rejected answer, whether it is as read or tokenized."""
    return isinstance(example, Preference | TextPreference | Pair)


def tokenize_pairs(listing: Listing, processor: TextProcessor) -> Listing:
    """Return the listing's pairs. One that cannot be compared whole is skipped, because an answer is never cut."""
    result = Listing(skipped=list(listing.skipped), notices=list(listing.notices))
    for example in listing.examples:
        try:
            result.examples.append(_tokenized(example, processor))
        except _Unusable as reason:
            result.skipped.append(Skipped(example.place, str(reason)))
    if any(isinstance(example, Conversation) for example in listing.examples):
        result.notices += processor.template.changes
    if any(isinstance(example, TextPreference) for example in listing.examples):
        result.notices.append("Pairs of plain texts get no chat template, and are compared after the start they share.")
    return result


class _Unusable(ValueError):
    """An example gives no pair. The message continues a sentence that begins with its row."""


def _tokenized(example: Example, processor: TextProcessor) -> Pair:
    if not isinstance(example, Preference | TextPreference):
        raise _Unusable("has no rejected answer, which `objective=dpo` needs")
    chosen = _one_sequence(example, processor)
    rejected = _one_sequence(example.rejected, processor)
    shared = common_start(chosen.ids, rejected.ids)
    if shared in (chosen.tokens, rejected.tokens):
        raise _Unusable("has the same answer as chosen and as rejected, once the model's template has written them")
    if isinstance(example, TextPreference):
        chosen, rejected = _trained_from(max(shared, 1), chosen), _trained_from(max(shared, 1), rejected)
    return Pair.of(chosen, rejected)


def _one_sequence(side: Conversation | Passage, processor: TextProcessor) -> Tokenized:
    listing = processor.sequencer.tokenize(Listing([side]))
    if listing.skipped:
        raise _Unusable(listing.skipped[0].reason)
    sequences = [sequence for sequence in listing.examples if isinstance(sequence, Tokenized)]
    answers = side.answer_count if isinstance(side, Conversation) else 1
    if sum(len(sequence.spans) for sequence in sequences) != answers:
        raise _Unusable(f"has an answer that does not end within `max_tokens={processor.max_tokens}`: raise that")
    if len(sequences) > 1:
        raise _Unusable("differs in several answers, and the model's chat template rewrites the earlier: keep one")
    return sequences[0]


def _trained_from(start: int, sequence: Tokenized) -> Tokenized:
    return replace(sequence, spans=((start, sequence.tokens),), trained_tokens=sequence.tokens - start)


# Sizes.


def size_of(pair: Pair) -> PairSize:
    """Return the size of a pair. What it shares is its prompt: how its answers begin is left to chance."""
    shorter, longer = sorted([pair.tokens, pair.rejected.tokens])
    return PairSize(longer, shorter, pair.spans[0][0])


def sizes_of(examples: Sequence[Example], processor: TextProcessor) -> list[PairSize]:
    """Return the pairs' sizes. A forecast's pairs are not tokenized, and are estimated as in `lengths.py`."""
    if all(isinstance(example, Pair) for example in examples):
        return [size_of(example) for example in examples if isinstance(example, Pair)]
    pairs = [example for example in examples if isinstance(example, Preference | TextPreference)]
    estimates = [_estimated_size(pair, processor.max_tokens) for pair in pairs]
    if not pairs or not processor.tokenizer_folder():
        return estimates
    longest = heapq.nlargest(EXACTLY_COUNTED, pairs, key=lambda pair: len(pair.text) + len(pair.rejected_text))
    counted = tokenize_pairs(Listing(list(longest)), processor)
    if counted.skipped:
        return estimates
    # The longest pairs all fit, so no other is larger than they.
    sizes = sizes_of(counted.examples, processor)
    smallest = min(sizes, key=lambda size: size.packed)
    others = heapq.nsmallest(len(pairs) - len(longest), estimates, key=lambda size: size.packed)
    return sizes + [min(size, smallest, key=lambda size: size.packed) for size in others]


def _estimated_size(pair: Preference | TextPreference, max_tokens: int) -> PairSize:
    if isinstance(pair, Preference):
        turn_count = len(pair.outline)
        first_answer = [is_trained for _, _, is_trained in pair.outline].index(True)
        prompt = pair.text[: sum(length for _, length, _ in pair.outline[:first_answer])]
    else:
        turn_count = 1
        prompt = pair.shared_start
    lengths = [
        len(text.encode()) // BYTES_PER_TOKEN + TOKENS_PER_TURN * turn_count for text in (pair.text, pair.rejected_text)
    ]
    shorter, longer = sorted(min(length, max_tokens) for length in lengths)
    # A pair that seems too long may be skipped, and then says nothing of what the pairs that fit will share.
    shared = len(prompt.encode()) // BYTES_PER_TOKEN if longer < max_tokens else 0
    return PairSize(longer, shorter, shared)
