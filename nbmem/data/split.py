"""Which examples are held out for validation."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence

from nbmem.data.examples import Example
from nbmem.seeds import seed_for

VALIDATION_SHARE = 0.05
FEWEST_EXAMPLES, MOST_EXAMPLES = 2, 64  # The loss on one example tells more of that example than of the model.
FEWEST_GROUPS = 3  # Training gives up a third of the examples at most to hold out whole speakers or recordings.


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Training and validation examples, in their given order. A single example serves as both."""
    if len(examples) < 2:
        return list(examples), list(examples)
    wanted = min(
        MOST_EXAMPLES, max(math.ceil(VALIDATION_SHARE * len(examples)), min(FEWEST_EXAMPLES, len(examples) // 4))
    )
    # Names without the folder that they share, so that a copy of the data elsewhere splits alike.
    shared = len(os.path.commonpath({example.file for example in examples}))
    recordings = [example.file[shared:] for example in examples]
    speakers = [example.speaker or recording for example, recording in zip(examples, recordings, strict=True)]
    held = _whole_groups(speakers, wanted) or _whole_groups(recordings, wanted)
    absent = set(held)
    if not held:  # One or two long recordings: the end of the last is the least like the rest.
        held = list(range(len(examples) - wanted, len(examples)))
        absent = set(held) | _overlapping(examples, held[0])
    # A file may be listed several times, with the same text or with others.
    places = [(one.file, one.start_s, one.row, one.variant) for one in examples]
    seen = {places[index] for index in held}
    repeated = {index for index, place in enumerate(places) if place in seen}
    if len(absent | repeated) < len(examples):
        absent |= repeated
    validated = {held[index * len(held) // MOST_EXAMPLES] for index in range(MOST_EXAMPLES)}
    training = [example for index, example in enumerate(examples) if index not in absent]
    return training, [examples[index] for index in sorted(validated)]


def _whole_groups(names: list[str], wanted: int) -> list[int]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    order = sorted(groups, key=seed_for)
    for most in (wanted, max(wanted, len(names) // FEWEST_GROUPS)):
        held: list[int] = []
        for name in order:
            if len(held) < wanted and len(held) + len(groups[name]) <= most:
                held += groups[name]
        if 2 * len(held) >= wanted:
            return held
    return []


def _overlapping(examples: Sequence[Example], first_held: int) -> set[int]:
    """Earlier windows that share frames with the first one held out. The very first always stays to train on."""
    held = examples[first_held]
    earlier = [index for index in range(1, first_held) if examples[index].file == held.file]
    return {
        index for index in earlier if 0 < held.start_s - examples[index].start_s < examples[index].duration_s - 1e-3
    }
