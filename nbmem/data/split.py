"""Keeps training and validation apart, so that a validation score says how the model does on what it has not seen.

Two rules hold. No example is on both sides, nor is one that repeats or contains one on the other side. And every
example that is held out is scored, so none is wasted.
"""

import filecmp
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbmem.data.examples import Example, Listing
from nbmem.seeds import seed_for
from nbmem.units import counted
from nbmem.verdict import FEWEST_TO_TELL

VALIDATION_SHARE = 0.05
FEWEST_EXAMPLES = 2  # The loss on one example says more about that example than about the model.
SPARE_SHARE = 0.2  # What a small set gives up, so that a verdict can tell.
ENOUGH_EXAMPLES = 50  # They mostly tell a gain from 50% of right answers to 75%.
MOST_EXAMPLES = 200
# Pictures and videos are judged by a loss that has the same noise for both models, so fewer tell. Each costs more, too.
ENOUGH_PICTURES = 10
MOST_PICTURES = 64
LARGEST_GROUP = 64  # A speaker or a recording is held out whole if it has up to this many examples.
LARGEST_SHARE = 1 / 3  # What training gives up at most, so that whole speakers or recordings can be held out.


def hold_out(examples: Sequence[Example], wanted: int | None = None) -> tuple[list[Example], list[Example]]:
    """Return the training and the validation examples, each in their given order.

    It prefers whole groups, such as speakers, then whole files, and else takes the last examples. There are no
    validation examples where none can be kept apart from the rest, as with a single one. `wanted` is about how
    many to hold out, by default as many as suit the data.
    """
    if len(examples) < 2:
        return list(examples), []
    if wanted:
        return _split(examples, wanted)
    wanted = _wanted_count(examples)
    while True:
        training, validation = _split(examples, wanted)
        # Each held-out example takes its relatives with it, which may come to far more than was wanted.
        if wanted == 1 or 0 < len(validation) <= max(wanted, LARGEST_SHARE * len(examples)):
            return training, validation
        wanted //= 2


def _split(examples: Sequence[Example], wanted: int) -> tuple[list[Example], list[Example]]:
    # Files go by their names without the folder that they share, so that a copy of the data elsewhere splits alike.
    shared_length = len(os.path.commonpath({example.file for example in examples}))
    files = [example.file[shared_length:] for example in examples]
    groups = [example.group or file for example, file in zip(examples, files, strict=True)]
    last = range(len(examples) - wanted, len(examples))  # The end of a recording is the least like the rest of it.
    chosen = _whole_groups(groups, wanted) or _whole_groups(files, wanted) or last

    held = _with_relatives(examples, set(chosen))
    validation = [examples[index] for index in sorted(held)]
    overlapping = _overlapping(examples, validation)
    training = [example for index, example in enumerate(examples) if index not in held and index not in overlapping]
    if len(validation) > len(training):
        return list(examples), []
    return training, validation


def without_leaks(listing: Listing, validation: Listing) -> Listing:
    """Return `listing` without the examples that the user's own validation data has too.

    If it has them all, the user means to score the training data, as when looking for wrong labels. They then stay.
    """
    shared = leaked(listing.examples, validation.examples)
    if not shared:
        return listing
    if len(shared) == len(listing.examples):
        notice = "All of `data` is in `validation_data`, so the scores show what was memorized, not what was learned."
        return replace(listing, notices=[*listing.notices, notice])
    kept = [example for index, example in enumerate(listing.examples) if index not in shared]
    notice = (
        f"Training leaves out {counted(len(shared), 'example')} that `validation_data` has too, "
        f"such as {listing.examples[min(shared)].place}."
    )
    return replace(listing, examples=kept, notices=[*listing.notices, notice])


def leaked(examples: Sequence[Example], others: Sequence[Example]) -> set[int]:
    """Return the indices of the examples whose content `others` has too, in whole or in part."""
    return _relatives(examples, others) | _overlapping(examples, others) | _copies(examples, others)


def _wanted_count(examples: Sequence[Example]) -> int:
    """Return how many examples to hold out: enough for a verdict if the data can spare them, and else very few."""
    count = len(examples)
    is_visual = examples[0].size != (0, 0)
    enough, most = (ENOUGH_PICTURES, MOST_PICTURES) if is_visual else (ENOUGH_EXAMPLES, MOST_EXAMPLES)
    spare = int(SPARE_SHARE * count)
    fewest = min(enough, spare) if spare >= FEWEST_TO_TELL else min(FEWEST_EXAMPLES, count // 4)
    return min(most, max(math.ceil(VALIDATION_SHARE * count), fewest))


def _whole_groups(names: list[str], wanted: int) -> list[int]:
    """Return the indices of about `wanted` examples that make up whole groups, or none if the groups are too large."""
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    shuffled = sorted(groups, key=seed_for)
    most_for_large_groups = max(wanted, min(LARGEST_GROUP, int(LARGEST_SHARE * len(names))))
    for most in (wanted, most_for_large_groups):
        held: list[int] = []
        for name in shuffled:
            if len(held) < wanted and len(held) + len(groups[name]) <= most:
                held += groups[name]
        if 2 * len(held) >= wanted:
            return held
    return []


def _with_relatives(examples: Sequence[Example], held: set[int]) -> set[int]:
    """Return these indices with those of all examples that `_relatives` links to them, directly or through others."""
    while True:
        grown = held | _relatives(examples, [examples[index] for index in held])
        if grown == held:
            return held
        held = grown


def _relatives(examples: Sequence[Example], others: Sequence[Example]) -> set[int]:
    """Return the indices of the examples that equal one of `others`, contain one, or are contained in one.

    A conversation that is listed turn by turn is such a case: each of its rows contains the rows before it.
    """
    identities = {other.identity for other in others}
    with_contained = identities | {inner for other in others for inner in other.contained_identities()}
    return {
        index
        for index, example in enumerate(examples)
        if example.identity in with_contained or not identities.isdisjoint(example.contained_identities())
    }


def _overlapping(examples: Sequence[Example], others: Sequence[Example]) -> set[int]:
    """Return the indices of the examples that share a stretch of a recording with one of `others`."""
    stretches_by_file = defaultdict(list)
    for other in others:
        _, duration_s = other.span_s
        if duration_s:
            stretches_by_file[other.file].append(other)
    return {
        index
        for index, example in enumerate(examples)
        if any(example.overlaps(other) for other in stretches_by_file.get(example.file, ()))
    }


def _copies(examples: Sequence[Example], others: Sequence[Example]) -> set[int]:
    """Return the indices of the examples whose file was copied, with its name and its label, to one of `others`."""

    def key(example: Example) -> tuple:
        return os.path.basename(example.file), example.label_key  # noqa: PTH119  A Path for each row would be slow.

    def is_copy(example: Example) -> bool:
        namesakes = files_by_key.get(key(example), ())
        return any(Path(file).is_file() and filecmp.cmp(example.file, file, shallow=False) for file in namesakes)

    files_by_key = defaultdict(set)
    for other in others:
        files_by_key[key(other)].add(other.file)
    return {index for index, example in enumerate(examples) if is_copy(example)}
