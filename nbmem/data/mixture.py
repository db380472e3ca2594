"""Mixes several data sets by weight.

A set's weight is its share of the examples that train, whatever its size. An epoch is one pass over the set with the
greatest weight, and takes from each other set what its weight asks for. So a small set repeats. A large one gives a
part, and the next epoch goes on where that part ended, so that a long enough run meets all of it.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.seeds import seed_for


class WeightedSet(NamedTuple):
    """One of the sets in `data`. Its examples are known by their files, which outlast tokenizing and cutting."""

    name: str
    weight: float
    files: frozenset[str]


@dataclass(frozen=True)
class Mixture:
    """Which of the training examples each set has, by their positions, and how many of them an epoch takes."""

    sets: tuple[WeightedSet, ...]
    positions: tuple[list[int], ...]  # Shuffled, so that any part of a set stands for the whole.
    quotas: tuple[int, ...]
    unweighted: list[int]  # Examples of no set, such as a DreamBooth's class pictures. Every epoch has them all.

    @classmethod
    def of(cls, sets: Sequence[WeightedSet], training: Sequence[Example]) -> Self:
        """Find each set's examples among the training ones. Raise if a set has none."""
        set_of_file = {file: index for index, one in reversed(list(enumerate(sets))) for file in one.files}
        positions: list[list[int]] = [[] for _ in sets]
        unweighted = []
        for position, example in enumerate(training):
            if example.file in set_of_file and not example.is_prior:
                positions[set_of_file[example.file]].append(position)
            else:
                unweighted.append(position)
        for index, (one, own) in enumerate(zip(sets, positions, strict=True)):
            if not own:
                raise InputError(
                    f"{one.name} has no example of its own that suits the model, so its weight cannot be met. "
                    "`nbmem data` shows what was skipped. Fix it, or remove it from `data`.",
                    setting="data",
                )
            random.Random(seed_for("mixture", index)).shuffle(own)

        heaviest_weight, its_size = max((one.weight, len(own)) for one, own in zip(sets, positions, strict=True))
        quotas = tuple(max(1, round(its_size * one.weight / heaviest_weight)) for one in sets)
        return cls(tuple(sets), tuple(positions), quotas, unweighted)

    def epoch(self, training: Sequence[Example], number: int) -> list[Example]:
        """Return the examples of an epoch, counted from 0. Every epoch has equally many."""
        chosen = list(self.unweighted)
        for own, quota in zip(self.positions, self.quotas, strict=True):
            chosen += [own[at % len(own)] for at in range(number * quota, (number + 1) * quota)]
        return [training[position] for position in sorted(chosen)]

    def with_repeats(self, training: Sequence[Example], batch_size: int) -> list[Example]:
        """Return each example as often as one batch may hold it."""
        chosen = list(self.unweighted)
        for own, quota in zip(self.positions, self.quotas, strict=True):
            chosen += own * min(batch_size, math.ceil(quota / len(own)))
        return [training[position] for position in sorted(chosen)]

    def describe(self) -> str:
        """Return a sentence on what an epoch takes from each set."""
        parts = [
            f"{quota:,} from the {len(own):,} of {one.name}"
            for one, own, quota in zip(self.sets, self.positions, self.quotas, strict=True)
        ]
        return f"By their weights, an epoch takes these examples: {', '.join(parts)}."
