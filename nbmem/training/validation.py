"""Scores the model that is in memory on some examples, and keeps each example's share of every metric.

There are two passes. The first takes the loss of all examples. The second has the model write its own outputs, which
can take far longer, so it may stop early. The examples are therefore scored in a fixed, shuffled order: any beginning
of it is a fair sample, and two models' scores can be paired as far as both go.
"""

import functools
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from nbmem.data.examples import Example
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.metrics import METRICS, Tallies, Tally, scores_of, tally_outputs
from nbmem.models.family import Family
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.task import Label, Task
from nbmem.recipe import Decided
from nbmem.training.encoding import Progress
from nbmem.training.loader import Collator, split

# The model answers so many examples between two looks at the clock: few at first, and then more, which is faster.
FIRST_CHUNKS = (4, 4, 8, 16)
LARGEST_CHUNK = 32


class Validated(LoadedModel, Protocol):
    """What validation needs of a `Trainer`."""

    family: Family
    recipe: Decided
    collator: Collator
    engine: Any

    def evaluating(self) -> AbstractContextManager[None]: ...

    def on_device(self, host_batch: Tensors) -> Tensors: ...


class Answer(NamedTuple):
    """What the model wrote for an example, beside what it should have."""

    example: Example
    label: Label
    output: str

    def to_dict(self, most_characters: int | None = None) -> dict[str, Any]:
        """Return it for JSON, with each text cut to so many characters."""
        texts = {"input": self.label.input, "label": self.label.text, "output": self.output}
        texts = {name: text[:most_characters] for name, text in texts.items()}
        return {"place": self.example.place, "file": self.label.file} | texts


class Validation(NamedTuple):
    """What one validation found. Every list is in the order of `scoring_order`."""

    tallies: Tallies  # Of the loss first, and then of the metric that decides the verdict.
    groups: list[int]  # For each example, the position of the first that has the same origin.
    answers: list[Answer]  # For as many examples as the model answered.
    answering_s: float  # The time that those answers took.

    @property
    def scores(self) -> dict[str, float]:
        """The value of each metric."""
        return scores_of(self.tallies)


def validate(
    trainer: Validated,
    examples: Sequence[Example],
    *,
    progress: Progress,
    answered: int | None = None,
    answering_limit_s: float = math.inf,
    metrics: Sequence[str] | None = None,
    ranks: ProcessGroup = ALONE,
) -> Validation:
    """Score the examples by the loss, and the first `answered` of them, by default all, by the model's own outputs.

    Answering ends early where more of it would outlast `answering_limit_s`. `metrics` replaces the task's choice.
    """
    task = trainer.family.task
    order = scoring_order(task, examples)
    names = task.metrics(examples) if metrics is None else metrics
    chosen = [METRICS[name] for name in names]
    to_answer = []
    if any(metric.tally for metric in chosen):
        to_answer = [example for example in order[:answered] if task.label(example)]

    with trainer.evaluating():
        tallies = _tally_batches(trainer, examples, order, ranks, progress)
        started_s = time.monotonic()
        answers = _answer(trainer, to_answer, answering_limit_s, ranks, progress)
        answering_s = time.monotonic() - started_s if answers else 0.0

    tallies |= tally_outputs(chosen, [one.label.text for one in answers], [one.output for one in answers])
    tallies = {name: tallies[name] for name in ("loss", *names) if name in tallies}
    first_positions: dict[Hashable, int] = {}
    groups = [first_positions.setdefault(task.origin(example), at) for at, example in enumerate(order)]
    return Validation(tallies, groups, answers, answering_s)


def scoring_order(task: Task[Any], examples: Sequence[Example]) -> list[Example]:
    """Return the examples shuffled, the same way at every call, with those that have a label first."""
    shuffled = random.Random(0).sample(list(examples), len(examples))
    return sorted(shuffled, key=lambda example: task.label(example) is None)


def _sharing(trainer: Validated, ranks: ProcessGroup) -> ProcessGroup:
    """Return the ranks that share the work. Under a sharded engine none do: every rank takes part in every pass."""
    return ALONE if trainer.engine.in_lockstep else ranks


def _tally_batches(
    trainer: Validated, examples: Sequence[Example], order: Sequence[Example], ranks: ProcessGroup, progress: Progress
) -> Tallies:
    """Return the tallies that a forward pass gives, such as the loss's, for each example of `order`."""
    task = trainer.family.task
    sharing = _sharing(trainer, ranks)
    # The batches are made as one process would make them, because padding leaks into some models' outputs.
    batches = task.validation_batches(examples, trainer.recipe.batch_size)
    batches_by_rank = [batches[index :: sharing.count] for index in range(sharing.count)]

    own: Tallies = defaultdict(list)
    for rows in sharing.in_rounds(batches_by_rank[sharing.index], functools.partial(progress, "Validating")):
        for micro_batch in split(trainer.collator.for_validation(rows), trainer.batch_size):
            for name, each_row in task.tallies(trainer, trainer.on_device(micro_batch)).items():
                own[name] += each_row

    by_rank = sharing.gather(dict(own))
    all_rows = [row for some in batches_by_rank for rows in some for row in rows]
    return {
        name: _by_example(order, all_rows, [tally for found in by_rank for tally in found.get(name, [])])
        for name in by_rank[0]
    }


def _by_example(examples: Sequence[Example], rows: Sequence[Example], tallies: Sequence[Tally]) -> list[Tally]:
    """Return one tally for each example, from those of the rows that were validated.

    A task may validate several variants of one example, as DDPM does at several levels of noise. They are added up.
    """
    positions = defaultdict(list)
    for at, example in enumerate(examples):
        positions[example].append(at)
    in_turn = {example: itertools.cycle(each) for example, each in positions.items()}  # One may be listed twice.
    summed: list[Tally] = [[0.0] * len(tallies[0]) for _ in examples]
    for row, tally in zip(rows, tallies, strict=True):
        at = next(in_turn.get(row) or in_turn[replace(row, variant=0)])
        summed[at] = [earlier + value for earlier, value in zip(summed[at], tally, strict=True)]
    return summed


def _answer(
    trainer: Validated, examples: Sequence[Example], limit_s: float, ranks: ProcessGroup, progress: Progress
) -> list[Answer]:
    """Return the model's answers to the examples, or to as many of the first as it can give within `limit_s`."""
    task = trainer.family.task
    sharing = _sharing(trainer, ranks)
    chunks = list(_chunks(examples))
    started_s = time.monotonic()
    outputs: list[str] = []
    for start in range(0, len(chunks), sharing.count):
        one_for_each_rank = chunks[start : start + sharing.count]
        if outputs:
            s_per_example = (time.monotonic() - started_s) / len(outputs)
            if ranks.broadcast(s_per_example * (len(outputs) + sum(map(len, one_for_each_rank))) > limit_s):
                break
        progress("Scoring its answers", len(outputs), len(examples))
        has_share = sharing.index < len(one_for_each_rank)
        own = task.outputs(trainer, one_for_each_rank[sharing.index]) if has_share else []
        outputs += [output for some in sharing.gather(own) for output in some]
    labelled = [(example, task.label(example)) for example in examples]
    return [
        Answer(example, label, output) for (example, label), output in zip(labelled, outputs, strict=False) if label
    ]


def _chunks(examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
    sizes = itertools.chain(FIRST_CHUNKS, itertools.repeat(LARGEST_CHUNK))
    start = 0
    while start < len(examples):
        size = next(sizes)
        yield examples[start : start + size]
        start += size
