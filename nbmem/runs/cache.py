"""Listing nbmem's cache, and freeing what no run needs.

`NBMEM_CACHE` may be any folder, and the user may have put files or links anywhere in it. So pruning never deletes a
folder for its name or its place. It deletes single files, and only those that nbmem can prove that it wrote:

- Files in the ledger (`cache_ledger.py`) that have not changed since.
- Files whose names hold nbmem's own hashes or timestamps, which needs no ledger.

The cache has one folder for each kind of content (`KINDS`). That folder may be a link to another disk, but no link
inside it is followed or deleted.
"""

import contextlib
import json
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from nbmem import cache_ledger, places
from nbmem.cache_ledger import files_under
from nbmem.errors import InputError
from nbmem.files import PARTIAL, remove, remove_files, write_text_atomically
from nbmem.runs import checkpoints, own_files
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.hub_backup import DOWNLOAD_PREFIX, downloaded_files
from nbmem.runs.ownership import began_at
from nbmem.runs.record import RunRecord
from nbmem.runs.restoring import name_in_cache
from nbmem.seeds import seed_for

# The cache's folders, each with what it holds. An entry is a file or a folder directly inside one of them.
KINDS = {
    "encoded": "Outputs of frozen encoders",
    "data": "Unpacked zips, tables and datasets",
    "drive": "Data copied from Google Drive",
    "listings": "Listings of data",
    "runs": "Runs that work here and are kept elsewhere",
    "samples": "Samples of read-only runs",
    "hub": "Backups on their way from the Hub",
    "demo": "The demo's clips",
    "digests": "Digests of local base models",
    "tutorials": "The tutorials' data",
}
# An entry of these kinds counts as complete if its folder exists. So it is pruned entirely, or not at all.
_INDIVISIBLE_KINDS = ("data", "demo")
USES = "uses"  # This folder has a record for each run, of the entries that it reads.
ABANDONED_AFTER_S = 3600  # A download or a half-written entry that is younger than this may still be in use.

_SHORT_HASH = "[0-9a-f]{14}"
_LONG_HASH = "[0-9a-f]{32}"
_SHA256 = "[0-9a-f]{64}"
_HALF_WRITTEN = re.compile(rf"\..+\.{_LONG_HASH}{re.escape(PARTIAL)}")
_TIMESTAMPED_SAMPLE = re.compile(rf"{checkpoints.STEP_NAME.pattern}-\d{{8}}-\d{{6}}.*")


@dataclass(frozen=True)
class Entry:
    """One entry of the cache."""

    kind: str
    path: Path
    size_bytes: int  # Of nbmem's own files in it.
    used_by: list[str]  # The folders of the runs that need it.


def note_use(run: RunFolder, paths: Iterable[Path] | None) -> None:
    """Record which files and folders a run reads. None means that the run is starting, and may need any."""
    used = None
    if paths is not None:
        used = sorted({_key(entry) for entry in map(cache_ledger.entry_of, paths) if entry})
    # A run may need no cache, and have none that it can write to.
    with contextlib.suppress(OSError), _pruning_lock():
        record = places.cache_folder(USES) / f"{seed_for(str(run.path)):014x}.json"
        write_text_atomically(record, json.dumps({"folder": str(run.path), "used": used}))


def started_runs() -> list[Path]:
    """Return the folders in which runs were started with this cache. Some may be gone by now."""
    records = map(_read_json, sorted((places.cache_home() / USES).glob("*.json")))
    return [Path(record["folder"]) for record in records if isinstance(record.get("folder"), str)]


def entries() -> list[Entry]:
    """Return the entries that nbmem wrote, each with the runs that need it."""
    return [entry for entry, _ in _entries_with_files()]


def unrecognized() -> list[Path]:
    """Return what lies in the cache's folders and is never pruned, because it may be the user's."""
    return [path for kind, path in _candidates() if not _own_files(kind, path)]


def prune() -> list[Entry]:
    """Delete nbmem's files in the entries that no run needs, and return those entries."""
    if not entries():  # Then not even a lock file is made: this may be a folder that nbmem has never used.
        return []
    pruned = []
    with _pruning_lock():
        for entry, files in _entries_with_files():
            if not entry.used_by:
                _delete(entry, files)
                pruned.append(entry)
    return pruned


def _delete(entry: Entry, files: list[Path]) -> None:
    if entry.kind in _INDIVISIBLE_KINDS:
        # It is renamed first, so that a kill cannot leave a part of it that passes for the whole.
        aside = entry.path.with_name(f".pruned.{uuid.uuid4().hex}{PARTIAL}")
        remove(entry.path.rename(aside))
    else:
        remove_files(files, within=entry.path)
    cache_ledger.forget(entry.path)


def _pruning_lock() -> filelock.BaseFileLock:
    """Return the lock that makes a starting run wait until a prune has ended."""
    cache_ledger.folder().mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(cache_ledger.folder() / "pruning.lock")


def _key(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def _candidates() -> Iterator[tuple[str, Path]]:
    for kind in sorted(KINDS):
        for path in sorted((places.cache_home() / kind).glob("*")):
            yield kind, path


def _entries_with_files() -> Iterator[tuple[Entry, list[Path]]]:
    uses = _read_uses()
    for kind, path in _candidates():
        files = _own_files(kind, path)
        if not files:
            continue
        users = [run for run, used in uses.items() if used is None or _key(path) in used]
        if kind == "runs" and str(path) not in users and not _is_safe_in_backup(RunFolder(path)):
            users.append(str(path))
        yield Entry(kind, path, sum(file.lstat().st_size for file in files if file.exists()), users), files


# Which files are nbmem's.


def _own_files(kind: str, entry: Path) -> list[Path]:
    """Return the files of an entry that nbmem wrote, and that pruning it would delete."""
    if entry.is_symlink():
        return []
    try:
        if _HALF_WRITTEN.fullmatch(entry.name):
            return _if_abandoned(list(files_under(entry)))
        files = cache_ledger.recorded_files(entry)
        if kind in _INDIVISIBLE_KINDS:
            is_all_ours = bool(files) and files == set(files_under(entry))
            return sorted(files) if is_all_ours else []
        if kind in _RECOGNIZERS:
            files.update(_RECOGNIZERS[kind](entry))
    except OSError:  # It cannot be read, or another process has just renamed it.
        return []
    return sorted(file for file in files if not file.is_symlink())


def _if_abandoned(files: list[Path]) -> list[Path]:
    is_abandoned = all(time.time() - file.lstat().st_mtime > ABANDONED_AFTER_S for file in files)
    return files if is_abandoned else []


def _encoder_outputs(entry: Path) -> list[Path]:
    if not re.fullmatch(_LONG_HASH, entry.name):
        return []
    files = [file for file in entry.glob("*") if file.is_file()]
    outputs = [file for file in files if re.fullmatch(rf"{_LONG_HASH}\.safetensors", file.name)]
    return outputs + _if_abandoned([file for file in files if _HALF_WRITTEN.fullmatch(file.name)])


def _listing(entry: Path) -> list[Path]:
    if not re.fullmatch(rf"{_SHORT_HASH}\.json", entry.name):
        return []
    return [entry] if {"folders", "state"} <= _read_json(entry).keys() else []


def _digest(entry: Path) -> list[Path]:
    """Recognize the cached digest of a model's file: both its name and its content are a SHA-256 in hex."""
    is_named_by_hash = re.fullmatch(_SHA256, entry.name) and entry.is_file()
    if not is_named_by_hash or entry.stat().st_size != len(entry.name):
        return []
    return [entry] if re.fullmatch(_SHA256, entry.read_text(errors="replace")) else []


def _samples(entry: Path) -> list[Path]:
    if RunFolder(entry.parent).first_event() or RunFolder(entry).first_event():  # The user has put a run here.
        return []
    return [file for file in entry.glob("step-*") if file.is_file() and _TIMESTAMPED_SAMPLE.fullmatch(file.name)]


def _hub_downloads(entry: Path) -> list[Path]:
    if not re.fullmatch(DOWNLOAD_PREFIX + _SHORT_HASH, entry.name):
        return []
    return _if_abandoned(downloaded_files(RunFolder(entry)))


def _working_run(entry: Path) -> list[Path]:
    """Return the files of a run that nbmem itself put into the cache. Its name holds the hash of its backup's path.

    A run that the user trained into a folder called `runs` has no such name.
    """
    run = RunFolder(entry)
    if not run.first_event():
        return []
    try:
        history = RunRecord(entry).history
    except InputError:
        return []
    if not history.backup or entry.name != name_in_cache(RunFolder(history.backup["folder"])):
        return []
    ended_at = history.status.get("time", 0)
    result_names = {name for name in own_files.result_names(run) if not _was_edited(run, name, ended_at)}
    other_names = {run.skipped.name, run.output.name, run.stop_request.name, run.reserve.name, ".lock"}
    files = []
    for file in files_under(entry):
        name = own_files.name_of(file, run)
        if name in other_names or own_files.part_of(name, result_names):
            files.append(file)
    return files


def _was_edited(run: RunFolder, name: str, ended_at: float) -> bool:
    """Return whether an exported file has changed since both the end of the run and the latest export."""
    folder, _, _ = name.partition("/")
    exported_at = (run.path / folder / Export.NAME).stat().st_mtime
    file = run.path / name
    return file.exists() and file.stat().st_mtime > max(ended_at, exported_at)


# For the kinds whose files can be told without the ledger, a function that finds them in one entry.
_RECOGNIZERS: dict[str, Callable[[Path], list[Path]]] = {
    "encoded": _encoder_outputs,
    "listings": _listing,
    "digests": _digest,
    "samples": _samples,
    "hub": _hub_downloads,
    "runs": _working_run,
}


# Which entries are in use.


def _read_uses() -> dict[str, list[str] | None]:
    """Return the entries that each run needs, by its folder. None stands for all of them."""
    uses: dict[str, list[str] | None] = {}
    for file in sorted((places.cache_home() / USES).glob("*.json")):
        record = _read_json(file)
        if not isinstance(record.get("folder"), str):  # Damaged, or not nbmem's. The run's next start rewrites its own.
            continue
        run = RunFolder(record["folder"])
        used = record.get("used") if isinstance(record.get("used"), list) else None
        if run.is_claimed():
            uses[str(run.path)] = None if used is None else used + _base_in_cache(run)
        elif run.first_event():
            # Even a finished run needs its base, to export again.
            uses[str(run.path)] = _base_in_cache(run) if _has_finished(run) else (used or []) + _base_in_cache(run)
    return uses


def _base_in_cache(run: RunFolder) -> list[str]:
    """Return the entry that holds the run's base model, if it started from a run that works in the cache."""
    try:
        entry = cache_ledger.entry_of(run.path / RunRecord(run.path).recipe.model)
    except (InputError, OSError, KeyError, TypeError):
        return []
    return [_key(entry)] if entry and entry != run.path else []


def _has_finished(run: RunFolder) -> bool:
    try:
        return RunRecord(run.path).status == "finished"
    except (InputError, OSError):  # A run that cannot be read keeps what it has.
        return False


def _is_safe_in_backup(run: RunFolder) -> bool:
    """Return whether the run has finished, and its backup has its last full checkpoint and its result."""
    if not _has_finished(run) or run.deltas.exists():  # With deltas, the only exact checkpoint is the one here.
        return False
    history = RunRecord(run.path).history
    if history.backup["confirmed_step"] != history.saved_step:
        return False
    # With `patience` the result may be an earlier step's weights, which the last checkpoint cannot give back.
    if history.result_step != history.saved_step and not history.backup["model"]:
        return False
    backup = RunFolder(history.backup["folder"])
    if places.needs_mount(backup.path):  # Confirming a backup unmounts Drive, so the confirmation is all there is.
        return True
    if began_at(backup) != began_at(run):  # It has been deleted since it was confirmed.
        return False
    original = checkpoints.step_folder(run.saves, history.saved_step)
    copy = backup.saves / original.name
    tensor_files = [file for file in checkpoints.own_files(original) if file.name != checkpoints.MANIFEST]
    return all(_have_same_size(file, copy / file.name) for file in tensor_files)


def _have_same_size(original: Path, copy: Path) -> bool:
    return copy.exists() and copy.stat().st_size == original.stat().st_size


def _read_json(file: Path) -> dict:
    """Return the JSON object in a file, or an empty one if it holds anything else."""
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
