"""Gives each class one spelling, where the answers are the names of classes that people have typed."""

from collections import Counter
from dataclasses import replace

from nbmem.data.conversations import Conversation
from nbmem.data.examples import Example, Listing
from nbmem.data.layouts import name_a_few

LONGEST_LABEL = 40
EXAMPLES_PER_CLASS = 3  # With fewer, the answers may be free text, in which case and spaces are to be learned.
LEAST_MAJORITY = 3  # A spelling replaces another only if it is so many times as common.


def unify_spellings(listing: Listing) -> None:
    """Replace each rare spelling of a label, such as "heating" or "Heating " among many "Heating", and say so."""
    counts: Counter[str] = Counter()
    for example in listing.examples:
        label = _label_of(example)
        if not label:
            return
        counts[label] += 1
    usual: dict[str, str] = {}
    for label, _ in counts.most_common():
        usual.setdefault(_folded(label), label)
    slips = {
        label: usual[_folded(label)]
        for label, count in counts.items()
        if LEAST_MAJORITY * count <= counts[usual[_folded(label)]]
    }
    if not slips or EXAMPLES_PER_CLASS * len(usual) > counts.total():
        return
    listing.examples = [_relabelled(example, slips) for example in listing.examples]
    changes = name_a_few([f"{slip!r} as {label!r}" for slip, label in slips.items()])
    listing.notices.append(f"Labels that differ only in case or spaces are read as one: {changes}.")


def _label_of(example: Example) -> str:
    """Return a plain conversation's last answer if that is short enough to be a label, and otherwise ""."""
    if type(example) is not Conversation or example.has_tools:
        return ""
    _, length, _ = example.outline[-1]
    return example.text[len(example.text) - length :] if length <= LONGEST_LABEL else ""


def _folded(label: str) -> str:
    return " ".join(label.casefold().split())


def _relabelled(example: Example, slips: dict[str, str]) -> Example:
    label = _label_of(example)
    if label not in slips:
        return example
    assert isinstance(example, Conversation)
    *asked, answer = example.turns
    mended = Conversation.of([*asked, answer._replace(text=slips[label])])
    return replace(example, text=mended.text, outline=mended.outline)
