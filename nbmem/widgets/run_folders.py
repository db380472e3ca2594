"""Which runs there are, and which folder a recipe's run belongs in."""

import contextlib
import functools
import itertools
import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from nbmem import places
from nbmem.api import checks, launch
from nbmem.api.run import Run, workers
from nbmem.data import suffixes
from nbmem.data_sets import paths_of, with_paths
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.recipe import Recipe, asks_same_length
from nbmem.runs import cache
from nbmem.runs.folder import RunFolder
from nbmem.runs.ownership import records_of
from nbmem.runs.remote import is_backup
from nbmem.runs.restoring import default_place
from nbmem.settings import Trait
from nbmem.widgets.form import values_having

_EDITED_IN_PLACE = (*suffixes.TABLES, ".list", ".scp")
_checked_again_at_ns = 0  # When the user last had the data read afresh. Any file may have changed by then.


class State(NamedTuple):
    """The little that the panel needs to know of a run."""

    status: str
    saved_step: int
    recipe: Recipe  # With every `auto` decided.
    began_at: float
    started_at: float  # Its latest start or resume.
    outcome: str  # Of the verdict. It is empty until the run has finished.


def state_of(folder: Path) -> State | None:
    """Return the state of the run in a folder, or None if it holds none."""
    files = records_of(RunFolder(folder))
    with contextlib.suppress(OSError, InputError, KeyError):  # No run, or another program's events.
        events = files.events.stat()
        # This is asked at every edit. So a run is read once while it trains, and after that only if its events change.
        version = files.first_event()["time"] if files.is_claimed() else (events.st_mtime_ns, events.st_size)
        return _read_state(files.path, version)
    return None


@functools.lru_cache(maxsize=1024)
def _read_state(folder: Path, version: object) -> State:
    """Read a run's state. `version` serves only as part of the cache's key."""
    run = Run(folder)
    history = run.history
    judgement = run.judgement
    outcome = judgement.outcome if judgement else ""
    return State(run.status, history.saved_step, run.recipe, history.began_at, history.started_at, outcome)


def all_runs() -> list[tuple[Path, State]]:
    """Return the runs in the places where users keep them, the latest first. A run and its backup count as one."""
    homes = [default_place(), Path(), *(drive / "MyDrive" / "nbmem" for drive in places.mounted_drives())]
    homes += [*places.KAGGLE_INPUT.glob("*/runs"), *places.KAGGLE_INPUT.glob("*/*/*/runs")]
    folders = [events.parent.absolute() for home in homes for events in home.glob("*/events.jsonl")]
    folders += [folder for folder in cache.started_runs() if folder.is_relative_to(Path.cwd())]
    folders += [folder for folder, worker in list(workers.items()) if worker and worker.poll() is None]
    states = {folder: state_of(folder) for folder in folders}
    found = [(folder, state) for folder, state in states.items() if state]
    # Of a run's copies, the one that has come furthest stands for it, and among equals the run itself.
    found.sort(key=lambda one: (one[1].status == "running", one[1].saved_step, not is_backup(RunFolder(one[0]))))
    distinct = {state.began_at: (folder, state) for folder, state in found}
    return sorted(distinct.values(), key=lambda one: one[1].began_at, reverse=True)


def training_here() -> Path | None:
    """Return the folder of a run that this notebook has started, and that is still training."""
    return next((folder for folder, worker in list(workers.items()) if worker.poll() is None), None)


def folder_for(recipe: Recipe) -> Path:
    """Return the folder of the run that this recipe would go on with, or else a new one."""
    name = Path(os.path.abspath(recipe.model)).name  # noqa: PTH100  `resolve` would follow a link to another name.
    folders = (default_place() / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists() or holds(folder, recipe))


def is_done(recipe: Recipe, folder: Path) -> bool:
    """Return whether the folder holds this recipe's run, with nothing left to train."""
    state = state_of(folder)
    if not (state and state.status == "finished" and holds(folder, recipe)):
        return False
    before = _asked_in(folder)
    return asks_same_length(recipe, before, state.recipe) and recipe.patience == before.patience


def holds(folder: Path, recipe: Recipe) -> bool:
    """Return whether the run in this folder could go on with this recipe."""
    state = state_of(folder)
    if not state:
        return False
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    try:
        asked = _asked_in(folder)
        if _fixed_values(asked, family) != _fixed_values(recipe, family):
            return False
    except InputError:  # It is of another family, or its recipe is damaged.
        return False
    if not state.saved_step:
        return True
    changed_at_ns = data_changed_at_ns(recipe)
    if max(changed_at_ns) > 1e9 * state.began_at and not _has_same_data(folder.absolute(), changed_at_ns):
        return False
    if recipe.steps == "auto":
        return True
    return recipe.steps >= max(state.saved_step, int(state.recipe.warmup_steps))  # A run cannot go back.


@functools.lru_cache(maxsize=256)
def _has_same_data(folder: Path, changed_at_ns: tuple[int, ...]) -> bool:
    """Return whether files that are newer than a run hold its examples all the same, as after a copy."""
    try:
        checks.read_for_run(_asked_in(folder), RunFolder(folder))
    except InputError:
        return False
    return True


def data_changed_at_ns(recipe: Recipe) -> tuple[int, ...]:
    """Return when the data last changed. A folder's time changes when a file comes or goes, not when one is edited.

    So the times of the tables in it count too.
    """
    times_ns = [_checked_again_at_ns]
    for name in [*paths_of(recipe.data), *paths_of(recipe.validation_data)]:
        with contextlib.suppress(OSError, ValueError, RuntimeError):  # It is missing, or is no valid path.
            times_ns += [path.stat().st_mtime_ns for path in _with_its_tables(name)]
    return tuple(times_ns)


def distrust_times() -> None:
    """Take the data to have changed just now, as it may have where no time tells: in a subfolder, or a caption."""
    global _checked_again_at_ns
    _checked_again_at_ns = time.time_ns()


def _with_its_tables(name: str) -> Iterable[Path]:
    path = Path(name).expanduser()
    if not path.is_dir():
        return [path]
    return [path, *_tables_in(path.absolute(), path.stat().st_mtime_ns)]


@functools.lru_cache(maxsize=16)
def _tables_in(folder: Path, changed_at_ns: int) -> list[Path]:
    """List a folder, which may be huge, only when its time has changed. Of many tables, a few stand for all."""
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in _EDITED_IN_PLACE)[:100]


def _asked_in(folder: Path) -> Recipe:
    """Return the recipe that the run was started with, before any `auto` was decided."""
    return Recipe.load(records_of(RunFolder(folder)).recipe)


def _fixed_values(recipe: Recipe, family: FamilySpec) -> dict[str, Any]:
    """Return the settings that cannot change when a run is resumed, with every path resolved."""
    recipe = launch.anchored(recipe)  # A run as the `model` stands for its result.
    values = values_having(Trait.FROZEN, recipe, family) | values_having(Trait.DATA, recipe, family)
    for name in values_having(Trait.PATH, recipe, family):
        if values.get(name):
            values[name] = with_paths(values[name], _resolved) if name == "data" else _resolved(values[name])
    return values


def _resolved(path: str) -> str:
    return str(Path(path).expanduser().resolve())
