"""From examples to batches on the host, and the order in which training meets them."""

import functools
import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem.data.examples import Example
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.models.task import Encoder
from nbmem.recipe import Decided
from nbmem.seeds import seed_for
from nbmem.techniques.encoder_cache import EncoderCache


def applies(encoder: Encoder, example: Example) -> bool:
    """A prompt to sample from has no file."""
    return encoder.reads == "text" or bool(example.file)


def for_encoder(index: int, inputs: Tensors) -> Tensors:
    """Marks what a resident encoder is to be run on, so that it can travel in the same batch."""
    return {f"{index}/{name}": tensor for name, tensor in inputs.items()}


class Collator:
    """`caches` has, for each of the family's encoders, its cache or None."""

    def __init__(self, family: Family, caches: Sequence[EncoderCache | None]) -> None:
        self._family, self._encoders = family, list(zip(family.task.encoders(), caches, strict=True))

    def cache_folders(self) -> list[Path]:
        return [cache.folder for _, cache in self._encoders if cache]

    def for_training(self, examples: Sequence[Example], seed: int, ranks: ProcessGroup = ALONE) -> Tensors:
        """This rank's share, or the first example if it has none."""
        places = range(ranks.index, len(examples), ranks.count) or range(1)
        return self._batch([examples[at] for at in places], [seed_for(seed, at) for at in places], training=True)

    def padded_alike(self, batch: Tensors, ranks: ProcessGroup) -> Tensors:
        """As one process would pad the whole batch, because padding leaks into some models' outputs."""
        if not ranks.are_real:
            return batch
        shapes = ranks.gather({name: tensor.shape[1:] for name, tensor in batch.items()})
        with on_host():
            return {name: self._stack(name, list(rows), [one[name] for one in shapes]) for name, rows in batch.items()}

    def for_validation(self, examples: Sequence[Example]) -> Tensors:
        seeds = [seed_for(Path(one.file).name, one.start_s, one.variant, one.text) for one in examples]
        return self._batch(examples, seeds, training=False)

    def _batch(self, examples: Sequence[Example], seeds: list[int], training: bool) -> Tensors:
        with on_host():
            rows = [self._row(example, seed, training) for example, seed in zip(examples, seeds, strict=True)]
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            return {name: self._stack(name, some, [one.shape for one in some]) for name, some in columns.items()}

    def _row(self, example: Example, seed: int, training: bool) -> Tensors:
        row = self._family.task.inputs(example, torch.Generator().manual_seed(seed), training)
        for index, (encoder, cache) in enumerate(self._encoders):
            if applies(encoder, example):
                row = row | (cache.read(example) if cache else for_encoder(index, encoder.inputs(example)))
        return row

    def _stack(self, name: str, tensors: list[Tensor], shapes: Sequence[Sequence[int]]) -> Tensor:
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        stacked = tensors[0].new_full((len(tensors), *shape), self._family.task.padding.get(name.rpartition("/")[2], 0))
        for row, tensor in zip(stacked, tensors, strict=True):
            row[tuple(map(slice, tensor.shape))] = tensor
        return stacked


def size_of(batch: Tensors) -> int:
    return len(next(iter(batch.values())))


def split(batch: Tensors, size: int) -> list[Tensors]:
    """After padding, so that what leaks from it into a model's outputs does not depend on the micro-batch."""
    with on_host():
        starts = range(0, size_of(batch), size)
        return [{name: tensor[at : at + size] for name, tensor in batch.items()} for at in starts]


class Schedule:
    """The examples and the learning rate of any step, from the recipe alone. Steps count from 1."""

    def __init__(self, family: Family, examples: Sequence[Example], recipe: Decided) -> None:
        self._family, self._examples, self.recipe = family, examples, recipe
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffle)
        self.steps_per_epoch = len(self._epoch(0))

    def examples(self, step: int) -> list[Example]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        rng = random.Random(seed_for(self.recipe.seed, "variants", step))
        return [self._family.task.vary(example, rng) for example in self._epoch(epoch)[index]]

    def examples_used(self, steps: int | None = None) -> list[Example]:
        """In so many steps, or else in the recipe's."""
        if (steps := steps or self.recipe.steps) < self.steps_per_epoch:
            return [example for step in range(1, steps + 1) for example in self.examples(step)]
        return [variant for example in self._examples for variant in self._family.task.variants(example)]

    def lr(self, step: int) -> float:
        """A straight rise through the warm-up. A fall would reach zero after the last step, so that step counts too."""
        steps, warmup = self.recipe.steps, self.recipe.warmup_steps
        if step <= warmup:
            return self.recipe.lr * (step / warmup)
        left = (steps + 1 - step) / (steps - warmup)
        shares = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}
        return self.recipe.lr * shares[self.recipe.schedule]

    def _shuffle(self, epoch: int) -> list[list[Example]]:
        rng = random.Random(seed_for(self.recipe.seed, "order", epoch))
        return self._family.task.batches(self._examples, self.recipe.batch_size, rng)
