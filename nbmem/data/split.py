"""Which examples are held out for validation when the user names none."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence

from nbmem.data.examples import Example
from nbmem.seeds import seed_for

SHARE = 0.05
MOST_EXAMPLES = 64
MOST_SHARE_GIVEN_UP = 0.2  # What training may lose for the sake of holding out whole speakers or recordings.


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Training and validation examples, in their given order. A single example serves as both."""
    if len(examples) < 2:
        return list(examples), list(examples)
    wanted = min(MOST_EXAMPLES, math.ceil(SHARE * len(examples)))
    # Names without the folder that they share, so that a copy of the data elsewhere splits alike.
    shared = len(os.path.commonpath({example.file for example in examples}))
    recordings = [example.file[shared:] for example in examples]
    speakers = [example.speaker or recording for example, recording in zip(examples, recordings, strict=True)]
    most = max(wanted, int(MOST_SHARE_GIVEN_UP * len(examples)))
    held = _whole_groups(speakers, wanted, most) or _whole_groups(recordings, wanted, most)
    # With only a few long recordings, the end of the last one is the least like the rest.
    held = held or list(range(len(examples) - wanted, len(examples)))
    scored = sorted(held[index * len(held) // MOST_EXAMPLES] for index in range(MOST_EXAMPLES))
    absent = set(held)
    training = [example for index, example in enumerate(examples) if index not in absent]
    return training, [examples[index] for index in dict.fromkeys(scored)]


def _whole_groups(names: list[str], wanted: int, most: int) -> list[int]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    held: list[int] = []
    for name in sorted(groups, key=seed_for):
        if len(held) < wanted and len(held) + len(groups[name]) <= most:
            held += groups[name]
    return held if 2 * len(held) >= wanted else []
