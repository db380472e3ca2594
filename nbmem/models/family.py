"""A family puts four parts together: a model, a task, a sampler and an exporter.

Each family is a folder of `nbmem.models`. Its `family.py` has a function `build_family(spec, source, options)`, which
makes the four parts and hands each the options that it reads.
"""

import contextlib
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.exporter import Exporter
from nbmem.models.model import Model, NetworkSpec
from nbmem.models.replay import Replay
from nbmem.models.sampler import Sampler
from nbmem.models.source import Source
from nbmem.models.task import Task
from nbmem.recipe import Recipe
from nbmem.runs.base_pin import BasePin

# Published LoRA recipes use about ten times the learning rate of a full fine-tune.
LORA_LR_FACTOR = 10
LOWEST_LORA_LR, HIGHEST_LORA_LR = 1e-4, 5e-4


@dataclass(frozen=True, eq=False)
class Family:
    """All that is particular to one model. The rest of nbmem knows models only through this."""

    spec: FamilySpec
    source: Source
    options: Mapping[str, Any]
    model: Model
    task: Task[Any]
    sampler: Sampler
    exporter: Exporter
    replay: Replay | None = None  # Only where forgetting can be measured, and trained against.

    def default_lr(self, recipe: Recipe) -> float:
        """Return the learning rate for `auto`: the catalog model's own or else the family's, as the task scales it."""
        entry = self.source.entry
        if not entry and self.source.folder:  # A model that nbmem trained takes the rate of the one it descends from.
            _, entry = catalog.look_up(BasePin.of_export(self.source.folder).root or "") or (None, None)
        lr = entry.lr if entry and entry.lr else self.spec.lr
        if recipe.lora:
            lr = min(max(LORA_LR_FACTOR * lr, LOWEST_LORA_LR), HIGHEST_LORA_LR)
        else:
            lr = min(lr, self.task.highest_default_lr(recipe))
        return float(f"{self.task.lr_share * lr:.3g}")

    def pin(self) -> BasePin:
        """Record which base model this is, and use only its files from here on. Call it after `Task.setup`.

        It downloads no weights. The weight files of a local base are read once, to compute their digests.
        """
        source = self.source
        weight_files: list[Path] = []
        if source.folder and not source.random_weights and not source.usage.pin.name:
            encoders = [encoder.part for encoder in self.task.encoders() if isinstance(encoder.part, NetworkSpec)]
            for network in [self.model.network(), *encoders]:
                with contextlib.suppress(InputError):  # Missing weights are reported if and when they are needed.
                    weight_files += network.weight_files()
        return source.pin(weight_files)


def load_family(recipe: Recipe, downloads: Path | None = None, pin: BasePin | None = None) -> Family:
    """Build the family of the recipe's model. New downloads go to `downloads`, or else to the user's Hub cache.

    A stored run passes its `pin`, even an empty one. The family then uses that base, and refuses another.
    """
    if pin is None:
        pin = catalog.newest_pin(recipe.model)
    spec, source = catalog.find(recipe.model, recipe.random_weights, pin)
    if source.file or recipe.lora or recipe.train != "all":
        source.check_files()  # These runs will read the base's weights, so a change is refused before any long work.
    source = replace(source, downloads=downloads)
    options = spec.read_options(recipe.options)
    module = importlib.import_module(f"nbmem.models.{spec.name}.family")
    family = module.build_family(spec, source, options)
    family.task.configure(recipe)
    return family


def write_tiny(family_name: str, folder: Path) -> Recipe:
    """Write a family's tiny model in the Hub's layout, with a little made-up data. Return a recipe that trains it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return importlib.import_module(f"nbmem.models.{family_name}.tiny").write_tiny(folder)
