"""The checkpoints in a run folder: finding them, verifying them, and making room."""

import json
import math
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.files import PARTIAL, sha256

FORMAT_VERSION = 1
MANIFEST, BEST = "save.json", "best"
WEIGHTS, OPTIMIZER, AVERAGE = "weights.safetensors", "optimizer.safetensors", "average.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, json.loads((folder / MANIFEST).read_bytes()))

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def is_delta(self) -> bool:
        """Whether it holds the weights as their change from the base model, in 4 bits."""
        return self.manifest.get("is_delta", False)

    @property
    def weights_file(self) -> Path:
        return self.folder / WEIGHTS

    @property
    def result_files(self) -> list[Path]:
        """What the trained model is made of. Where two hold a tensor, the later one counts."""
        return [self.folder / name for name in (WEIGHTS, AVERAGE) if name in self.manifest["sha256"]]


def step_folder(saves: Path, step: int) -> Path:
    return saves / f"step-{step:06d}"


def step_of(folder: Path) -> int:
    return int(folder.name[5:])


def kept(saves: Path) -> list[Path]:
    """Oldest first."""
    folders = (folder for folder in saves.glob("step-*") if folder.name[5:].isdecimal())
    return sorted(folders, key=step_of)


def last_step(saves: Path) -> int:
    """By name: whether that checkpoint is whole takes reading it."""
    return max(map(step_of, kept(saves)), default=0)


def unfinished(saves: Path) -> list[Path]:
    """What a kill left half written."""
    return [folder for name in ("step-*", BEST) for dot in ("", ".") for folder in saves.glob(dot + name + PARTIAL)]


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def verified(folder: Path) -> Checkpoint | None:
    """The checkpoint, unless any of it is missing or damaged."""
    try:
        checkpoint = Checkpoint.open(folder)
        version, hashes = checkpoint.manifest["version"], checkpoint.manifest["sha256"]
        is_whole = version != FORMAT_VERSION or all(sha256(folder / Path(name).name) == hashes[name] for name in hashes)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version != FORMAT_VERSION:
        raise InputError(f"The checkpoint {folder} was written by a newer nbmem. Upgrade nbmem to read it.")
    return checkpoint if is_whole else None


def newest_whole(folders: Iterable[Path], notify: Callable[[str], None] = lambda _: None) -> Checkpoint | None:
    """Of two of one step, the one that is named first."""
    for folder in sorted(folders, key=step_of, reverse=True):
        if checkpoint := verified(folder):
            return checkpoint
        notify(f"The checkpoint {folder} is damaged or incomplete, so it is passed over.")
    return None


def last_good(saves: Path, notify: Callable[[str], None] = lambda _: None) -> Checkpoint | None:
    """None if there are no checkpoints. If there are only damaged ones, it is for the user to give them up."""
    if not (checkpoint := newest_whole(kept(saves), notify)) and kept(saves):
        raise InputError(f"Every checkpoint in {saves} is damaged. Restore one, or train into a new folder.")
    return checkpoint


def best_loss(saves: Path) -> float:
    try:
        return float(Checkpoint.open(saves / BEST).manifest["loss"])
    except (OSError, ValueError, KeyError, TypeError):
        return math.inf


def make_room(saves: Path, keep_step: int) -> None:
    """Before a checkpoint is written: only the last good one stays, so that there are never more than two."""
    for folder in [*unfinished(saves), *kept(saves)]:
        if folder != step_folder(saves, keep_step):
            shutil.rmtree(folder, ignore_errors=True)
