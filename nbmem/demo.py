"""A first run that needs no data: whisper-tiny learns to write down the keys of a telephone."""

import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from nbmem import cache_ledger
from nbmem.data.keypad import write_keypad_clips
from nbmem.files import writing_to
from nbmem.recipe import Recipe


def demo_recipe(folder: Path) -> Recipe:
    """Write the clips into `folder`, and return the recipe. Only the decoder trains, so a CPU is done in minutes."""
    return Recipe(
        "whisper-tiny",
        data=write_once(folder / "train", lambda new: write_keypad_clips(new, clips=40, seed=1), may_be_pruned=True),
        validation_data=write_once(
            folder / "test", lambda new: write_keypad_clips(new, clips=20, seed=2), may_be_pruned=True
        ),
        train="decoder",
        batch_size=4,
        steps=100,
        lr=2e-4,
    )


def write_once(folder: Path, write: Callable[[Path], object], *, may_be_pruned: bool = False) -> Path:
    """Return a folder with the files that `write` makes, without changing any file that exists.

    If `folder` has all those files, it is from an earlier call, and keeps whatever the user has edited in it. If it has
    others, it is the user's own, and `folder-2` takes its place.
    """
    with writing_to(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            new = Path(scratch, folder.name)
            new.mkdir()
            write(new)
            names = [file.relative_to(new) for file in new.rglob("*")]
            candidate = folder
            numbers = itertools.count(2)
            while not all((candidate / name).exists() for name in names):
                if not os.path.lexists(candidate):
                    new.rename(candidate)
                    if may_be_pruned:
                        cache_ledger.record(candidate)
                    break
                candidate = folder.with_name(f"{folder.name}-{next(numbers)}")
            return candidate
