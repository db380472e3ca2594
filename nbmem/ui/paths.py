"""Paths as the panel shows and makes them."""

import itertools
import os
from collections.abc import Callable
from pathlib import Path


def nearby(path: Path) -> str:
    """Return a path as short as it can be: relative, if it is inside the working directory."""
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def first_free(numbered: Callable[[int], Path]) -> Path:
    """Return the first of the paths `numbered(1)`, `numbered(2)`... at which there is nothing yet."""
    return next(path for path in map(numbered, itertools.count(1)) if not os.path.lexists(path))
