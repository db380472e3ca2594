"""Which folder a recipe's run belongs in, and which runs wait to be resumed."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbmem import places
from nbmem.api.run import Run
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.recipe import Recipe, asks_same_length
from nbmem.runs.folder import RunFolder
from nbmem.runs.ownership import records_of
from nbmem.runs.restoring import default_place
from nbmem.settings import Trait
from nbmem.widgets.form import values_having


class State(NamedTuple):
    """The little that the panel needs to know of a run."""

    status: str
    saved_step: int
    recipe: Recipe  # With every `auto` decided.
    began_at: float

    @property
    def is_unfinished(self) -> bool:
        """Whether the run is training, or can go on from a checkpoint."""
        return self.status == "running" or (self.status != "finished" and self.saved_step > 0)


def state_of(folder: Path) -> State | None:
    """Return the state of the run in a folder, or None if it holds none."""
    files = records_of(RunFolder(folder))
    with contextlib.suppress(OSError, InputError, KeyError):  # No run, or another program's events.
        events = files.events.stat()
        # This is asked at every edit. So a run is read once while it trains, and after that only if its events change.
        version = "running" if files.is_claimed() else (events.st_mtime_ns, events.st_size)
        return _read_state(files.path, version)
    return None


@functools.lru_cache(maxsize=256)
def _read_state(folder: Path, version: object) -> State:
    """Read a run's state. `version` serves only as part of the cache's key."""
    run = Run(folder)
    return State(run.status, run.history.saved_step, run.recipe, run.history.began_at)


def unfinished_runs() -> Iterator[tuple[Path, State]]:
    """Yield the unfinished runs in the places where users keep them, the latest first."""
    homes = [default_place(), Path(), *(drive / "MyDrive" / "nbmem" for drive in places.mounted_drives())]
    homes += [*places.KAGGLE_INPUT.glob("*/runs"), *places.KAGGLE_INPUT.glob("*/*/*/runs")]
    found = [events for home in homes for events in home.glob("*/events.jsonl")]
    offered = set()  # By when they began, so that a run and its backup are offered once.
    for events in sorted(found, key=lambda events: events.stat().st_mtime, reverse=True):
        folder = events.parent.absolute()
        state = state_of(folder)
        if state and state.is_unfinished and state.began_at not in offered:
            offered.add(state.began_at)
            yield folder, state


def folder_for(recipe: Recipe) -> Path:
    """Return the folder of the run that this recipe would go on with, or else a new one."""
    name = Path(os.path.abspath(recipe.model)).name  # noqa: PTH100  `resolve` would follow a link to another name.
    folders = (default_place() / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists() or _holds(folder, recipe))


def is_done(recipe: Recipe, folder: Path) -> bool:
    """Return whether the folder holds this recipe's run, with nothing left to train."""
    state = state_of(folder)
    if not (state and state.status == "finished" and _holds(folder, recipe)):
        return False
    before = _asked_in(folder)
    return asks_same_length(recipe, before, state.recipe) and recipe.patience == before.patience


def _holds(folder: Path, recipe: Recipe) -> bool:
    """Return whether the run in this folder could go on with this recipe."""
    state = state_of(folder)
    if not state:
        return False
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    try:
        if _fixed_values(_asked_in(folder), family) != _fixed_values(recipe, family):
            return False
    except InputError:  # It is of another family, or its recipe is damaged.
        return False
    if recipe.steps == "auto" or not state.saved_step:
        return True
    return recipe.steps >= max(state.saved_step, int(state.recipe.warmup_steps))  # A run cannot go back.


def _asked_in(folder: Path) -> Recipe:
    """Return the recipe that the run was started with, before any `auto` was decided."""
    return Recipe.load(records_of(RunFolder(folder)).recipe)


def _fixed_values(recipe: Recipe, family: FamilySpec) -> dict[str, Any]:
    """Return the settings that cannot change when a run is resumed, with every path resolved."""
    values = values_having(Trait.FROZEN, recipe, family) | values_having(Trait.DATA, recipe, family)
    for name in values_having(Trait.PATH, recipe, family):
        if values.get(name):
            values[name] = Path(values[name]).expanduser().resolve()
    return values
