"""nbmem's cache: what it holds, which runs use it, and freeing the rest."""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nbmem import places
from nbmem.files import remove, write_text_atomically
from nbmem.runs.folder import RunFolder
from nbmem.runs.record import RunRecord
from nbmem.seeds import seed_for

USES = "uses"
KINDS = {
    "encoded": "Outputs of frozen encoders",
    "data": "Unpacked zips, tables and datasets",
    "drive": "Data copied from Google Drive",
    "listings": "Listings of data",
    "runs": "Runs that work here and are kept elsewhere",
    "samples": "Samples of read-only runs",
    "hub": "Backups on their way from the Hub",
    "demo": "The demo's clips",
}


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size_bytes: int
    used_by: list[str]  # The folders of the runs that need it.


def note_use(run: RunFolder, paths: Iterable[Path] | None) -> None:
    """The files and folders that a run reads. None while it is starting, and may need anything."""
    home = places.cache_home()
    inside = (path.relative_to(home).parts[:2] for path in paths or () if path.is_relative_to(home))
    used = None if paths is None else sorted({"/".join(parts) for parts in inside})
    with contextlib.suppress(OSError):  # A run may need no cache, and have none that it can write to.
        file = places.cache_folder(USES) / f"{seed_for(str(run.path)):014x}.json"
        write_text_atomically(file, json.dumps({"folder": str(run.path), "used": used}))


def entries() -> list[Entry]:
    """A run uses the cache while it trains, and for as long as it is unfinished."""
    home, uses = places.cache_home(), _uses()
    found = []
    for path in sorted(path for kind in KINDS for path in (home / kind).glob("*")):
        kind = path.parent.name
        users = [folder for folder, used in uses.items() if used is None or f"{kind}/{path.name}" in used]
        users += [str(path)] * (kind == "runs" and not _is_kept_elsewhere(RunFolder(path)) and str(path) not in users)
        found.append(Entry(kind, path, places.held_bytes(path) if path.is_dir() else path.stat().st_size, users))
    return found


def prune() -> list[Entry]:
    """Gives what it freed."""
    unused = [entry for entry in entries() if not entry.used_by]
    for entry in unused:
        remove(entry.path)
    return unused


def _uses() -> dict[str, list[str] | None]:
    uses = {}
    for file in (places.cache_home() / USES).glob("*.json"):
        use = json.loads(file.read_bytes())
        files = RunFolder(use["folder"])
        if files.is_claimed():
            uses[use["folder"]] = use["used"]
        elif files.events.exists() and RunRecord(files.path).status != "finished":
            uses[use["folder"]] = use["used"] or []
    return uses


def _is_kept_elsewhere(files: RunFolder) -> bool:
    """Finished, with its last checkpoint known to be whole in the backup."""
    if not files.events.exists() or (run := RunRecord(files.path)).status != "finished":
        return False
    return bool(run.backup and run.backup["confirmed_step"] == run.history.saved_step and not files.deltas.exists())
