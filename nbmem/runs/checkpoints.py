"""Finding, verifying and pruning the checkpoints in a run's `saves` folder, without torch.

A checkpoint is a folder, `step-000123` or `best`. It holds safetensors files and a manifest with the SHA-256 of each.
`training/checkpoint.py` writes them.
"""

import json
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.files import PARTIAL, remove, remove_files, sha256

FORMAT_VERSION = 1
BEST = "best"
MANIFEST = "save.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"
AVERAGE = "average.safetensors"
# In a backup, each checkpoint also holds a copy of the run's records.
RECORDS = (
    "recipe.yaml",
    "plan.json",
    "events.jsonl",
    ".nbmem-examples.json",
    ".nbmem-general.safetensors",
    ".nbmem-reference.safetensors",
)
FILE_NAMES = (MANIFEST, WEIGHTS, OPTIMIZER, AVERAGE, *RECORDS)

STEP_NAME = re.compile(r"step-\d{6,}")
# What `atomic_write` calls a checkpoint until it is complete. nbmem 0.1.0 left out the first dot.
_UNFINISHED_NAME = re.compile(rf"\.?({STEP_NAME.pattern}|{BEST}){re.escape(PARTIAL)}")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its manifest."""

    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read the manifest, without checking the other files against it."""
        return cls(folder, json.loads((folder / MANIFEST).read_bytes()))

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each file, by its name. A manifest cannot name a file outside its folder."""
        return {Path(name).name: digest for name, digest in self.manifest["sha256"].items()}

    @property
    def is_delta(self) -> bool:
        """Whether it holds the weights as their quantized change from the base model."""
        return self.manifest.get("is_delta", False)

    @property
    def weights_file(self) -> Path:
        return self.folder / WEIGHTS

    @property
    def result_files(self) -> list[Path]:
        """The files that make up the trained model. Where two hold a tensor, the later one counts."""
        return [self.folder / name for name in (WEIGHTS, AVERAGE) if name in self.hashes]


def step_folder(saves: Path, step: int) -> Path:
    """Return where the checkpoint of `step` is, or would be."""
    return saves / f"step-{step:06d}"


def step_of(folder: Path) -> int:
    """Return the step in a checkpoint folder's name."""
    return int(folder.name.removeprefix("step-"))


def kept(saves: Path) -> list[Path]:
    """Return the checkpoint folders, oldest first. Some may be damaged: only `verified` can tell."""
    folders = [folder for folder in saves.glob("step-*") if STEP_NAME.fullmatch(folder.name) and exists(folder)]
    return sorted(folders, key=step_of)


def exists(folder: Path) -> bool:
    """Return whether any part of a checkpoint is in `folder`. After pruning, it may still hold the user's files."""
    return any((folder / name).exists() for name in FILE_NAMES)


def last_step(saves: Path) -> int:
    """Return the step of the newest checkpoint folder, or 0 if there is none."""
    return max((step_of(folder) for folder in kept(saves)), default=0)


def unfinished(saves: Path) -> list[Path]:
    """Return the checkpoints that a killed process left half written."""
    return [folder for folder in saves.glob(f"*{PARTIAL}") if _UNFINISHED_NAME.fullmatch(folder.name)]


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Write a checkpoint's manifest, which is the last of its files."""
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def verified(folder: Path) -> Checkpoint | None:
    """Return the checkpoint in `folder`, or None if any of its files is missing or damaged."""
    try:
        checkpoint = Checkpoint.open(folder)
        if checkpoint.manifest["version"] == FORMAT_VERSION:
            is_intact = all(sha256(folder / name) == digest for name, digest in checkpoint.hashes.items())
            return checkpoint if is_intact else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise InputError(f"The checkpoint {folder} was written by a newer nbmem. Upgrade nbmem to read it.")


def newest_whole(folders: Iterable[Path], notify: Callable[[str], None] = lambda _: None) -> Checkpoint | None:
    """Return the newest of these checkpoints that is intact. Of two with the same step, the first named wins."""
    for folder in sorted(folders, key=step_of, reverse=True):
        checkpoint = verified(folder)
        if checkpoint:
            return checkpoint
        notify(f"The checkpoint {folder} is damaged or incomplete, so it is passed over.")
    return None


def last_good(saves: Path, notify: Callable[[str], None] = lambda _: None) -> Checkpoint | None:
    """Return the newest intact checkpoint, or None if there are no checkpoints.

    Raise if all are damaged, because only the user may decide to give them up and start again.
    """
    folders = kept(saves)
    checkpoint = newest_whole(folders, notify)
    if folders and not checkpoint:
        raise InputError(f"Every checkpoint in {saves} is damaged. Restore one, or train into a new folder.")
    return checkpoint


def best_loss(saves: Path) -> float:
    """Return the validation loss of the best checkpoint, or infinity if there is none."""
    try:
        return float(Checkpoint.open(saves / BEST).manifest["loss"])
    except (OSError, ValueError, KeyError, TypeError):
        return math.inf


def best_step(saves: Path) -> int | None:
    """Return the step of the best checkpoint, or None if none is kept."""
    try:
        return Checkpoint.open(saves / BEST).step
    except (OSError, ValueError, KeyError, TypeError):
        return None


def own_files(folder: Path) -> list[Path]:
    """Return the files that nbmem wrote in a checkpoint's folder. Return none for a link, which the user made."""
    if folder.is_symlink():
        return []
    return [folder / name for name in FILE_NAMES if (folder / name).is_file()]


def delete(folder: Path) -> None:
    """Delete a checkpoint. Files that the user has put into its folder stay, and a link is only unlinked."""
    if folder.is_symlink():
        folder.unlink()
    else:
        remove_files(own_files(folder), within=folder)


def make_room(saves: Path, keep_step: int) -> None:
    """Delete every checkpoint but that of `keep_step` and the best, so that there is room to write another."""
    for folder in unfinished(saves):
        remove(folder)
    for folder in kept(saves):
        if step_of(folder) != keep_step:
            delete(folder)
