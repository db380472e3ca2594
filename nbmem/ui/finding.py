"""The runs that are here already, and a folder for the next."""

import contextlib
import itertools
import os
from pathlib import Path

from nbmem import catalog
from nbmem.errors import InputError
from nbmem.recipe import Recipe
from nbmem.runs import launch
from nbmem.runs.resuming import FROZEN
from nbmem.runs.run import Run

RUNS = Path("runs")
PLACES = (RUNS, Path(), Path("/content/drive/MyDrive/nbmem"))


def unfinished_runs() -> list[Run]:
    """Those that are training or can go on from a save, the latest first."""
    found = [events for place in PLACES for events in place.glob("*/events.jsonl")]
    runs = []
    for events in sorted(found, key=lambda events: -events.stat().st_mtime):
        with contextlib.suppress(InputError, KeyError):  # Another program's events, perhaps.
            run = Run(events.parent)
            if run.recipe and (run.status == "running" or (run.status != "finished" and run.history.saved_step)):
                runs.append(run)
    return runs


def folder_for(recipe: Recipe) -> Path:
    """The folder of the run that this recipe would go on with, or else a new one."""
    name = Path(os.path.abspath(recipe.model)).name  # noqa: PTH100  `resolve` would follow a link to another name.
    folders = (RUNS / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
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
