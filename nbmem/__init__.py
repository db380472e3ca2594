"""Full fine-tuning of big models on a free Colab GPU, with the memory forecast first."""

import importlib
from typing import TYPE_CHECKING, Any

from nbmem.errors import InputError, RunError
from nbmem.recipe import Recipe
from nbmem.runs.checkup import doctor
from nbmem.runs.estimate import Estimate
from nbmem.runs.launch import estimate, plan, resume, start, train
from nbmem.runs.run import Run

if TYPE_CHECKING:
    from nbmem.own.preparing import prepare
    from nbmem.own.watching import dry_run, track
    from nbmem.ui.panel import panel

__version__ = "0.1.0"
__all__ = [
    "Estimate",
    "InputError",
    "Recipe",
    "Run",
    "RunError",
    "doctor",
    "dry_run",
    "estimate",
    "panel",
    "plan",
    "prepare",
    "resume",
    "start",
    "track",
    "train",
]

# These import torch or ipywidgets, which take seconds.
_ON_DEMAND = {"prepare": "own.preparing", "dry_run": "own.watching", "track": "own.watching", "panel": "ui.panel"}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'nbmem' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nbmem.{_ON_DEMAND[name]}"), name)


def __dir__() -> list[str]:
    return __all__
