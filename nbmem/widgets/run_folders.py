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
from nbmem.recipe import Recipe, asks_same_length
from nbmem.runs.folder import RunFolder
from nbmem.runs.restoring import records_of, usual_place
from nbmem.settings import Trait
from nbmem.widgets.form import values_having


class State(NamedTuple):
    status: str
    saved_step: int
    recipe: Recipe  # As decided.
    began_at: object


def state_of(folder: Path) -> State | None:
    """This is asked at every edit, so a run's events are read only when they have changed and it has ended."""
    files = records_of(RunFolder(folder))
    with contextlib.suppress(OSError, InputError, KeyError):  # No run, or another program's events.
        stat = files.events.stat()
        return _read_state(files.path, files.is_claimed() or (stat.st_mtime_ns, stat.st_size))
    return None


@functools.lru_cache(maxsize=256)
def _read_state(folder: Path, version: object) -> State:
    run = Run(folder)
    return State(run.status, run.history.saved_step, run.recipe, run.history.began_at)


def unfinished_runs() -> Iterator[tuple[Path, State]]:
    """Those that are training or can go on from a checkpoint, the latest first."""
    homes = [usual_place(), Path(), *(drive / "MyDrive" / "nbmem" for drive in places.mounted_drives())]
    homes += [*places.KAGGLE_INPUT.glob("*/runs"), *places.KAGGLE_INPUT.glob("*/*/*/runs")]
    found = [events for home in homes for events in home.glob("*/events.jsonl")]
    offered = set()  # By when they began, so that a run and its copy are offered once.
    for events in sorted(found, key=lambda events: -events.stat().st_mtime):
        state = state_of(folder := events.parent.absolute())
        is_unfinished = state and (state.status == "running" or (state.status != "finished" and state.saved_step))
        if state and is_unfinished and state.began_at not in offered:
            offered.add(state.began_at)
            yield folder, state


def folder_for(recipe: Recipe) -> Path:
    """The folder of the run that this recipe would go on with, or else a new one."""
    name = Path(os.path.abspath(recipe.model)).name  # noqa: PTH100  `resolve` would follow a link to another name.
    folders = (usual_place() / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists() or _holds(folder, recipe))


def is_done(recipe: Recipe, folder: Path) -> bool:
    """Whether the folder holds this run, with nothing left to train."""
    if not ((state := state_of(folder)) and state.status == "finished" and _holds(folder, recipe)):
        return False
    before = Recipe.load(records_of(RunFolder(folder)).recipe)
    return asks_same_length(recipe, before, state.recipe) and recipe.patience == before.patience


def _holds(folder: Path, recipe: Recipe) -> bool:
    family, _ = catalog.find(recipe.model, recipe.random_weights)

    def identity(one: Recipe) -> dict[str, Any]:
        values = values_having(Trait.FROZEN, one, family) | values_having(Trait.DATA, one, family)
        paths = values_having(Trait.PATH, one, family).keys() & values.keys()
        return values | {name: Path(values[name]).expanduser().resolve() for name in paths if values[name]}

    try:
        if not (state := state_of(folder)) or identity(Recipe.load(records_of(RunFolder(folder)).recipe)) != identity(
            recipe
        ):
            return False
    except InputError:
        return False
    if recipe.steps == "auto" or not state.saved_step:
        return True
    return int(recipe.steps) >= max(state.saved_step, int(state.recipe.warmup_steps))  # A run cannot go back.
