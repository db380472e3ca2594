"""The runs that are here already, and a folder for the next."""

import contextlib
import itertools
import os
from pathlib import Path

from nbmem import catalog, places
from nbmem.errors import InputError
from nbmem.recipe import Recipe
from nbmem.runs import launch
from nbmem.runs.restoring import usual_place
from nbmem.runs.resuming import FROZEN
from nbmem.runs.run import Run


def unfinished_runs() -> list[Run]:
    """Those that are training or can go on from a save, the latest first."""
    homes = [usual_place(), Path(), places.DRIVE / "MyDrive" / "nbmem"]
    homes += [*places.KAGGLE_INPUT.glob("*/runs"), *places.KAGGLE_INPUT.glob("*/*/*/runs")]
    found = [events for home in homes for events in home.glob("*/events.jsonl")]
    runs: dict[float, Run] = {}  # By when they began, so that a run and its copy are offered once.
    for events in sorted(found, key=lambda events: -events.stat().st_mtime):
        with contextlib.suppress(InputError, KeyError):  # Another program's events, perhaps.
            run = Run(events.parent)
            if run.recipe and (run.status == "running" or (run.status != "finished" and run.history.saved_step)):
                runs.setdefault(run.history.began_at, run)
    return list(runs.values())


def folder_for(recipe: Recipe) -> Path:
    """The folder of the run that this recipe would go on with, or else a new one."""
    name = Path(os.path.abspath(recipe.model)).name  # noqa: PTH100  `resolve` would follow a link to another name.
    folders = (usual_place() / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists() or _holds(folder, recipe))


def _holds(folder: Path, recipe: Recipe) -> bool:
    family, _ = catalog.find(recipe.model, recipe.random_weights)

    def identity(one: Recipe) -> list:
        places = [path and Path(path).expanduser().resolve() for path in (one.model, one.data, one.validation_data)]
        options = family.read_options(one.options) | {"sample_prompts": None}
        return [places, options, *(getattr(one, name) for name in FROZEN if name != "model")]

    try:
        return identity(launch.asked_of(folder)) == identity(recipe)
    except InputError:
        return False
