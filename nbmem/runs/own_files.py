"""Which files in a run's folder are nbmem's own.

The user may keep files in a run's folder, in its backup and in the backup's repository on the Hub. Whatever sends,
replaces or deletes files there asks this module, and leaves all others alone. Names are relative to the run's folder,
with forward slashes.
"""

import enum
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from nbmem.runs import checkpoints
from nbmem.runs.folder import Export, RunFolder

CLAIM = "backup.json"
EXPORT_FOLDERS = ("model", "lora")
ADAPTER_CONFIG = "adapter_config.json"  # In an adapter's folder, the settings that peft reads.
_PLOTS = ("memory.png", "loss.png")
_SAMPLE = re.compile(rf"samples/{checkpoints.STEP_NAME.pattern}[^/]*")
_IN_CHECKPOINT = re.compile(rf"saves/(?:deltas/)?({checkpoints.STEP_NAME.pattern}|{checkpoints.BEST})/([^/]+)")


class Part(enum.StrEnum):
    """What a file of nbmem's belongs to."""

    RECORD = "record"  # The recipe, the plan, the events, the data's digests and a backup's claim.
    VIEW = "view"  # Samples and plots.
    CHECKPOINT = "checkpoint"
    BEST = "best"
    RESULT = "result"  # The exported model or adapter.


def part_of(name: str, result_names: Collection[str]) -> Part | None:
    """Return what the file of this name belongs to, or None if it is not nbmem's.

    An export's files can have any names, so the caller lists them.
    """
    if name == CLAIM or name in checkpoints.RECORDS:
        return Part.RECORD
    if name in _PLOTS or _SAMPLE.fullmatch(name):
        return Part.VIEW
    if name in result_names:
        return Part.RESULT
    in_checkpoint = _IN_CHECKPOINT.fullmatch(name)
    if not in_checkpoint or in_checkpoint[2] not in checkpoints.FILE_NAMES:
        return None
    return Part.BEST if in_checkpoint[1] == checkpoints.BEST else Part.CHECKPOINT


def records(run: RunFolder) -> list[Path]:
    """Return the small files that describe a run. The events come last, so that they never run ahead of the rest."""
    files = run.recipe, run.plan, run.examples, run.general, run.reference, run.events
    return [file for file in files if file.exists()]


def views(run: RunFolder) -> list[Path]:
    """Return the run's plots and samples. nbmem makes no links there, so any link is the user's."""
    candidates = [*run.plots, *sorted(run.samples.glob("step-*"))]
    files = [file for file in candidates if file.is_file() and not file.is_symlink()]
    return [file for file in files if part_of(name_of(file, run), ()) is Part.VIEW]


def name_of(file: Path, run: RunFolder) -> str:
    """Return a file's name relative to the run's folder."""
    return file.relative_to(run.path).as_posix()


def stays_inside(name: str) -> bool:
    """Return whether a name from a stored record, which anyone may have edited, stays inside its folder."""
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts


def exported_names(folder: Path) -> list[str]:
    """Return the files in an export's manifest, and the manifest itself, relative to the export's folder."""
    export = Export.read(folder)
    if not export:
        return []
    return [name for name in (*export.files, Export.NAME) if stays_inside(name)]


def result_names(run: RunFolder) -> set[str]:
    """Return the files that the manifests of the run's model and adapter list."""
    return {f"{folder}/{name}" for folder in EXPORT_FOLDERS for name in exported_names(run.path / folder)}


def result_folder(run: RunFolder) -> Path:
    """Return the export that a backup gets: a LoRA run's adapter, or else the model."""
    plan = run.read_plan() or {}
    is_lora = plan.get("recipe", {}).get("lora")
    return run.export_path("lora" if is_lora else "model")


def result_sizes(run: RunFolder) -> dict[str, int]:
    """Return the size of each file in `result_folder` that a backup gets, by its name there.

    A pipeline's frozen encoders are left out. They can be many times the rest, and `nbmem export` puts them back.
    """
    folder = result_folder(run)
    export = Export.read(folder)
    if not export:
        return {}
    return {name: (folder / name).stat().st_size for name in exported_names(folder) if name not in export.frozen}
