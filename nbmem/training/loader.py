"""From examples to batches on the host, and the order in which training meets them."""

import functools
import math
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem.data.examples import Example
from nbmem.data.mixture import Mixture
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.models.replay import Recording
from nbmem.models.task import Encoder
from nbmem.recipe import Decided
from nbmem.seeds import seed_for
from nbmem.techniques.encoder_cache import EncoderCache


def applies(encoder: Encoder, example: Example) -> bool:
    """Return whether an example has input for this encoder. A prompt to sample from has text, but no file."""
    return encoder.reads == "text" or bool(example.file)


def for_encoder(index: int, inputs: Tensors) -> Tensors:
    """Rename an encoder's inputs to `INDEX/NAME`, so that they can share a batch with the model's own inputs."""
    return {f"{index}/{name}": tensor for name, tensor in inputs.items()}


class Collator:
    """Turns examples into a padded batch of host tensors.

    `caches` has an entry for each of the task's encoders. Where it is a cache, the batch gets the encoder's outputs
    from there. Where it is None, the batch gets the encoder's inputs, and the encoder runs on the device.
    """

    def __init__(self, family: Family, caches: Sequence[EncoderCache | None]) -> None:
        self._task = family.task
        self._encoders = list(zip(family.task.encoders(), caches, strict=True))

    def cache_folders(self) -> list[Path]:
        """Return the folders of the caches that batches are read from."""
        return [cache.folder for _, cache in self._encoders if cache]

    def for_training(self, examples: Sequence[Example], seed: int, ranks: ProcessGroup = ALONE) -> Tensors:
        """Return this rank's share of a step's batch. A rank with no share gets the first example, as a filler."""
        positions = range(ranks.index, len(examples), ranks.count)
        if not positions:
            positions = range(1)
        # An example's noise depends on its position in the whole batch, and so not on the number of ranks.
        return self._batch([examples[at] for at in positions], [seed_for(seed, at) for at in positions], training=True)

    def for_validation(self, examples: Sequence[Example]) -> Tensors:
        """Return a batch without augmentation, in which each example has the same noise at every call."""
        seeds = [seed_for(*example.seed_key) for example in examples]
        return self._batch(examples, seeds, training=False)

    def for_replay(self, recordings: Sequence[Recording]) -> Tensors:
        """Return a batch of a general set's rows."""
        with on_host():
            rows = [tensors | (self._encoder_inputs(example) if example else {}) for tensors, example in recordings]
            return self._stack_rows(rows)

    def padded_alike(self, batch: Tensors, ranks: ProcessGroup) -> Tensors:
        """Pad a rank's share as one process would pad the whole batch. Padding leaks into some models' outputs."""
        if not ranks.are_real:
            return batch
        shapes = ranks.gather({name: tensor.shape[1:] for name, tensor in batch.items()})
        with on_host():
            return {name: self._stack(name, list(rows), [one[name] for one in shapes]) for name, rows in batch.items()}

    def _batch(self, examples: Sequence[Example], seeds: list[int], training: bool) -> Tensors:
        with on_host():
            rows = [self._row(example, seed, training) for example, seed in zip(examples, seeds, strict=True)]
            return self._stack_rows(rows)

    def _stack_rows(self, rows: Sequence[Tensors]) -> Tensors:
        batch = {}
        for name in rows[0]:
            tensors = [row[name] for row in rows]
            batch[name] = self._stack(name, tensors, [tensor.shape for tensor in tensors])
        return batch

    def _row(self, example: Example, seed: int, training: bool) -> Tensors:
        row = self._task.inputs(example, torch.Generator().manual_seed(seed), training)
        return row | self._encoder_inputs(example)

    def _encoder_inputs(self, example: Example) -> Tensors:
        """Return each encoder's outputs for an example if they are cached, and else its inputs."""
        row: Tensors = {}
        for index, (encoder, cache) in enumerate(self._encoders):
            if not applies(encoder, example):
                continue
            if cache:
                row |= cache.read(example)
            else:
                row |= for_encoder(index, encoder.inputs(example))
        return row

    def _stack(self, name: str, tensors: list[Tensor], shapes: Sequence[Sequence[int]]) -> Tensor:
        """Stack tensors, each padded at the end of every dimension to the largest size among `shapes`."""
        shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
        without_encoder_index = name.rpartition("/")[2]
        stacked = tensors[0].new_full((len(tensors), *shape), self._task.padding.get(without_encoder_index, 0))
        for row, tensor in zip(stacked, tensors, strict=True):
            row[tuple(slice(size) for size in tensor.shape)] = tensor
        return stacked


def size_of(batch: Tensors) -> int:
    """Return the number of rows in a batch."""
    return len(next(iter(batch.values())))


def split(batch: Tensors, size: int) -> list[Tensors]:
    """Cut a batch into micro-batches. They keep the whole batch's padding, so the loss does not depend on `size`."""
    with on_host():
        starts = range(0, size_of(batch), size)
        return [{name: tensor[at : at + size] for name, tensor in batch.items()} for at in starts]


class Schedule:
    """Gives the examples and the learning rate of any step, from the recipe alone. Steps count from 1.

    It has no state to save, which is why a resumed run meets the same batches as one that never stopped.
    """

    def __init__(
        self, family: Family, examples: Sequence[Example], recipe: Decided, mixture: Mixture | None = None
    ) -> None:
        self.recipe = recipe  # The loop replaces it when the run's length changes.
        self._task = family.task
        self._examples = examples
        self._mixture = mixture
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffle)
        self.steps_per_epoch = len(self._epoch(0))

    def examples(self, step: int) -> list[Example]:
        """Return the examples of a step, each in the variant that this step uses."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        rng = random.Random(seed_for(self.recipe.seed, "variants", step))
        batches = self._epoch(epoch)
        # A mixture's epochs have other examples each, and a task that packs them may then make a batch fewer.
        return [self._task.vary(example, rng) for example in batches[index % len(batches)]]

    def examples_used(self, steps: int | None = None) -> list[Example]:
        """Return every variant that a run of so many steps may meet, for the encoders to cache."""
        steps = steps or self.recipe.steps
        if steps < self.steps_per_epoch or (self._mixture and steps * self.recipe.batch_size < len(self._examples)):
            return [example for step in range(1, steps + 1) for example in self.examples(step)]
        return [variant for example in self._examples for variant in self._task.variants(example)]

    def lr(self, step: int) -> float:
        """Return a step's learning rate: a straight rise through the warm-up, and then the `schedule`."""
        steps = self.recipe.steps
        warmup_steps = self.recipe.warmup_steps
        if step <= warmup_steps:
            return self.recipe.lr * (step / warmup_steps)
        if self.recipe.schedule == "constant":
            return self.recipe.lr
        # This would reach zero one step after the last, so that the last step is not wasted.
        share_left = (steps + 1 - step) / (steps - warmup_steps)
        if self.recipe.schedule == "cosine":
            return self.recipe.lr * ((1 - math.cos(math.pi * share_left)) / 2)
        return self.recipe.lr * share_left

    def _shuffle(self, epoch: int) -> list[list[Example]]:
        rng = random.Random(seed_for(self.recipe.seed, "order", epoch))
        examples = self._mixture.epoch(self._examples, epoch) if self._mixture else self._examples
        return self._task.batches(examples, self.recipe.batch_size, rng)
