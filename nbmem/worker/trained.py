"""A run's trained model, opened again after the run: to try it, or to export it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbmem import settings
from nbmem.data.conversations import TextExample
from nbmem.data.examples import Example
from nbmem.data.inputs import LINES_SUFFIXES, Input, InputReader
from nbmem.data.source import Reading
from nbmem.data.text_tables import NamedColumns, TextTable, open_text_table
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
from nbmem.training.strength import check_strength
from nbmem.training.strength_trials import load_strength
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

    @contextlib.contextmanager
    def loaded(
        self,
        saved: Sequence[Path],
        examples: Sequence[Example],
        hardware: Hardware,
        recipe: Recipe | None = None,
        strength: float = 1.0,
    ) -> Iterator[Trainer]:
        """Load the base with the `saved` weights over it, ready for these examples. `recipe` replaces the run's."""
        check_strength(strength, self.recipe)
        plan = dataclasses.replace(self._stored.plan, recipe=recipe.decided() if recipe else self.recipe)
        budget = Budget.of(plan.recipe, hardware)
        if self._stored.recipe.engine != "ddp":
            # One device must now hold what the ranks shared. Weights beyond half of its memory are offloaded.
            offload_bytes = max(0, self._weight_bytes(plan.recipe) - budget.device_bytes(0) // 2)
            plan = dataclasses.replace(plan, offload_bytes=offload_bytes)
        elif plan.recipe.encoders != self.recipe.encoders:
            # Training never had the encoder beside the rest. Where the two do not fit, as much again is offloaded.
            added_bytes = self._weight_bytes(plan.recipe) - self._weight_bytes(self.recipe)
            if self._stored.values["estimate"]["peak_bytes"] + added_bytes > budget.device_bytes(0):
                plan = dataclasses.replace(plan, offload_bytes=plan.offload_bytes + added_bytes)
        device = Device(hardware, limit_bytes=budget.enforced_bytes)
        with open_trainer(self.family, plan, device, examples, lambda *_: None, saved, trains=False) as trainer:
            if strength != 1:
                load_strength(trainer, saved, strength)
            yield trainer

    @property
    def recipe_for_many_inputs(self) -> Recipe:
        """The recipe with an encoder that is part of the model kept in it, since caching its outputs would fill a disk.

        Networks of their own, such as a text encoder, still run beforehand, as they may not fit beside the model.
        """
        are_all_inside = all(isinstance(encoder.part, str) for encoder in self.family.task.encoders())
        return self.recipe.replace(encoders="resident") if are_all_inside else self.recipe

    def read_inputs(self, reader: InputReader, path: Path) -> list[Input]:
        """Return the inputs at a path. A table's prompts are put together as those of the run's own data were."""
        is_table = path.is_dir() or path.suffix.lower() not in LINES_SUFFIXES
        return reader.from_path(path, self._training_table() if is_table else None)

    def _training_table(self) -> TextTable | None:
        """Return the table of texts that the run's first example came from, if there is one."""
        first = next(iter(self.data.training), None)
        if not isinstance(first, TextExample) or not first.row:
            return None
        options = self.family.options
        reading = Reading(self.recipe.encoding, settings.as_mapping(self.recipe.columns), self._stored.is_legacy)
        try:
            named = NamedColumns(options["prompt_column"], options["answer_column"])
            return open_text_table(Path(first.file), reading, named)
        except InputError:  # It has pictures, for instance.
            return None

    def _weight_bytes(self, recipe: Recipe) -> int:
        return Footprint.of(self.family, build_frozen_as_asked(self.family, recipe), recipe).weight_bytes


def data_if_any(recipe: Recipe, data_rules: int = DATA_RULES) -> Dataset:
    """Return the recipe's data, or an empty dataset if it cannot be read. A trained model must not need its data."""
    try:
        return Dataset.read(recipe, data_rules=data_rules)
    except InputError:
        return data_if_any(recipe.replace(replay_data=None), data_rules) if recipe.replay_data else Dataset()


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
