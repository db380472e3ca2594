"""Runs the base model over the examples once, so that a loss can compare with it and need no second model.

A new run has the base in memory anyway, before its first step. The numbers are kept twice: in the cache, for another
run on the same base and data, and in the run's folder, which its backup takes along. So a run resumes with the very
numbers that it began with, on any machine. Only for examples that neither place has is the base loaded again.
"""

import contextlib
import functools
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.files import atomic_write
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.memory.torch_compat import on_host
from nbmem.models.family import Family
from nbmem.models.reference import Reference
from nbmem.places import cache_home
from nbmem.recipe import Decided
from nbmem.seeds import seed_for
from nbmem.training.encoding import Progress
from nbmem.training.loader import split
from nbmem.training.trainer import Trainer

FORMAT_VERSION = 1
CACHED_EVERY_S = 60  # So that a pass which is cut off is not lost.


class ReferencePass:
    """Fills a task's `Reference`. For a task without one, it does nothing. Every rank makes the same calls."""

    def __init__(self, family: Family, recipe: Decided, ranks: ProcessGroup) -> None:
        self._family = family
        self._reference = family.task.reference
        self._recipe = recipe
        self._ranks = ranks

    def lacks(self, examples: Sequence[Example]) -> bool:
        """Take what the cache has, and return whether the base model must still run on some of these examples."""
        if self._reference and self._reference.missing(examples):
            self.read(self._cache_file)
        return bool(self._reference and self._reference.missing(examples))

    def fill(self, base: Trainer, examples: Sequence[Example], progress: Progress) -> None:
        """Run the base model on the examples that are not known yet.

        The batches are those that validation would make of them. So on examples that are filled together and then
        validated, the base differs from its reference by exactly nothing, even in 16 bits.
        """
        reference = self._reference
        if not reference or not self.lacks(examples):
            return
        batches = self._family.task.validation_batches(reference.missing(examples), self._recipe.batch_size)
        ranks = ALONE if base.engine.in_lockstep else self._ranks
        report = functools.partial(progress, "Scoring the data with the base model")
        computed = []
        cached_s = time.monotonic()
        with base.evaluating():
            for group in ranks.in_rounds(batches[ranks.index :: ranks.count], report):
                micro_batches = split(base.collator.for_validation(group), base.batch_size)
                rows = [
                    row for one in micro_batches for row in reference.compute(base.model, base.on_device(one)).tolist()
                ]
                known = [(reference.key(example), row) for example, row in zip(group, rows, strict=True)]
                _add(reference, known)
                computed += known
                if time.monotonic() - cached_s > CACHED_EVERY_S:
                    self._write_to_cache()
                    cached_s = time.monotonic()
        for of_one_rank in ranks.gather(computed):
            _add(reference, of_one_rank)
        self._write_to_cache()

    def read(self, file: Path) -> None:
        """Add the numbers in the main rank's file to those that are known. A missing or damaged file adds none."""
        if not self._reference:
            return
        stored = []
        if self._ranks.is_main:
            with contextlib.suppress(OSError, InputError, KeyError), on_host():
                tensors = TensorFile(file)
                stored = list(zip(tensors.read("keys").tolist(), tensors.read("values").tolist(), strict=True))
        _add(self._reference, self._ranks.broadcast(stored))

    def write(self, file: Path) -> None:
        """Write all the numbers that are known, if this is the main rank."""
        if not (self._reference and self._reference.values and self._ranks.is_main):
            return
        values = self._reference.values
        with on_host():
            tensors = {"keys": torch.tensor(list(values)), "values": torch.tensor(list(values.values()))}
            specs = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
            with atomic_write(file, shared=True) as partial:
                write_tensors(partial, specs, tensors.__getitem__)

    def _write_to_cache(self) -> None:
        with contextlib.suppress(OSError):  # The cache only saves time.
            self._cache_file.parent.mkdir(parents=True, exist_ok=True)
            self.write(self._cache_file)

    @functools.cached_property
    def _cache_file(self) -> Path:
        """The file for this base, as this run computes with it. Quantized frozen layers make it another model."""
        recipe = self._recipe
        pin = self._family.pin()
        weights = recipe.seed if recipe.random_weights else None
        base = pin.name, sorted(pin.commits.items()), sorted(pin.local_files.items()), weights
        arithmetic = recipe.precision, recipe.fp32_layers, recipe.frozen_precision, recipe.train, bool(recipe.lora)
        name = seed_for(FORMAT_VERSION, base, arithmetic, self._reference and self._reference.settings)
        return cache_home() / f"encoded/reference-{name:014x}/reference.safetensors"


def _add(reference: Reference, known: Sequence[Sequence]) -> None:
    """Add (key, numbers) pairs. What a run has begun with stays."""
    for key, row in known:
        reference.values.setdefault(key, row)
