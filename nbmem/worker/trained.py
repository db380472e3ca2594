"""A run's trained model, opened again after the run: to try it, or to export it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.forecast.footprint import Footprint
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.runs.ownership import records_of
from nbmem.runs.restoring import checkpoints_in_backup
from nbmem.runs.stored_plan import DATA_RULES, StoredPlan, asked_recipe, with_paths_of
from nbmem.training.build import build_frozen_as_asked
from nbmem.training.loop import open_trainer
from nbmem.training.trainer import Trainer
from nbmem.worker.planning import reopen_family


class TrainedRun:
    """The family, the recipe and the data of a run that has a checkpoint, for use on a single device."""

    def __init__(self, files: RunFolder) -> None:
        records = records_of(files)
        stored = StoredPlan.read(records)
        if stored is None:
            raise InputError(f"The run in {files.path} has lost its {files.plan.name}. Restore it.")
        self._stored = stored
        recipe = with_paths_of(stored.recipe, asked_recipe(records, files))
        self.recipe = recipe.replace(gpus=1, engine="ddp", deepspeed_config=None).decided()
        self.family = reopen_family(self.recipe, stored)
        self.data = data_if_any(self.recipe, stored.data_rules)
        self.family.task.setup(self.data.training)

    def loaded(
        self, saved: Sequence[Path], examples: Sequence[Example], hardware: Hardware, recipe: Recipe | None = None
    ) -> contextlib.AbstractContextManager[Trainer]:
        """Load the base with the `saved` weights over it, ready for these examples. `recipe` replaces the run's."""
        plan = dataclasses.replace(self._stored.plan, recipe=recipe.decided() if recipe else self.recipe)
        budget = Budget.of(plan.recipe, hardware)
        if self._stored.recipe.engine != "ddp":
            # One device must now hold what the ranks shared. Weights beyond half of its memory are offloaded.
            model = build_frozen_as_asked(self.family, plan.recipe)
            weight_bytes = Footprint.of(self.family, model, plan.recipe).weight_bytes
            plan = dataclasses.replace(plan, offload_bytes=max(0, weight_bytes - budget.device_bytes(0) // 2))
        device = Device(hardware, limit_bytes=budget.enforced_bytes)
        return open_trainer(self.family, plan, device, examples, lambda *_: None, saved, trains=False)


def data_if_any(recipe: Recipe, data_rules: int = DATA_RULES) -> Dataset:
    """Return the recipe's data, or an empty dataset if it cannot be read. A trained model must not need its data."""
    try:
        return Dataset.read(recipe, data_rules=data_rules)
    except InputError:
        return Dataset()


def find_checkpoint(files: RunFolder, name: str) -> Checkpoint:
    """Return a run's checkpoint by its step, or as `last`, `best` or `result`.

    If the run's own copy of a step's checkpoint is damaged, the backup's is used.
    """
    kept = checkpoints.kept(files.saves)
    if not kept:
        raise InputError(f"The run in {files.path} has no checkpoint yet. Train it for a step or more.")
    best_step = History(records_of(files).events).refresh().best_step
    if name == "result":
        name = "best" if best_step else "last"
    known = [*(str(checkpoints.step_of(folder)) for folder in kept), "best", "last"]
    if name not in known:
        raise InputError(f"No checkpoint of step {name} is kept. Choose from: {', '.join(known)}.")

    best = files.saves / checkpoints.BEST
    if name == "best" and checkpoints.exists(best):  # Without that folder, the last is normally the best.
        checkpoint = checkpoints.verified(best)
    elif name == "best" and best_step and best_step < checkpoints.last_step(files.saves):  # A full backup drops it.
        raise InputError(
            f"The best checkpoint, of step {best_step:,}, is not in {files.saves}. Use the run's own folder, or "
            "export the last checkpoint with `--save last`."
        )
    else:
        candidates = kept + checkpoints_in_backup(files)
        if name.isdecimal():
            candidates = [folder for folder in candidates if checkpoints.step_of(folder) == int(name)]
        checkpoint = checkpoints.newest_whole(candidates)
    if not checkpoint:
        raise InputError(f"The checkpoint `{name}` in {files.saves} is damaged. Restore it, or choose another.")
    return checkpoint
