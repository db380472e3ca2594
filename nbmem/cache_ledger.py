"""A record of the files that nbmem has written into its cache.

`NBMEM_CACHE` may be any folder, even a home folder or a project with a `data/` of its own. So a file's place proves
nothing, and `nbmem cache --prune` asks this ledger. A file counts as nbmem's only while it has the size and the
modification time that were recorded: one that the user has edited is theirs.

A cache entry is a path two levels down, such as `data/0123456789abcd`. Each entry has one ledger file, with a JSON line
for each of its files. Lines are only appended, so several processes can write at once. A line that is lost or damaged
only keeps its file from being pruned.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from nbmem import places

FOLDER_NAME = ".nbmem-ledger"


def folder() -> Path:
    """Return the folder that holds the ledger files. It may not exist yet."""
    return places.cache_home() / FOLDER_NAME


def record(path: Path) -> None:
    """Record that nbmem has just written this file, or all of this folder. Paths outside the cache are ignored."""
    entry = entry_of(path)
    if entry is None:
        return
    with contextlib.suppress(OSError):
        ledger = _ledger_file(entry)
        ledger.parent.mkdir(parents=True, exist_ok=True)
        with ledger.open("ab", buffering=0) as stream:  # Unbuffered, so that lines of two processes never mix.
            for file in files_under(path):
                stream.write(_line(file))


def recorded_files(entry: Path) -> set[Path]:
    """Return the files of a cache entry that nbmem wrote, and that have not changed since."""
    try:
        lines = set(_ledger_file(entry).read_bytes().splitlines(keepends=True))
    except OSError:
        return set()
    unchanged = set()
    for file in files_under(entry):
        with contextlib.suppress(FileNotFoundError):  # Another process may be renaming it.
            if _line(file) in lines:
                unchanged.add(file)
    return unchanged


def forget(entry: Path) -> None:
    """Delete the record of an entry that has been pruned."""
    _ledger_file(entry).unlink(missing_ok=True)


def entry_of(path: Path) -> Path | None:
    """Return the cache entry that holds `path`, or None if there is none."""
    home = places.cache_home()
    if not path.is_relative_to(home):
        return None
    parts = path.relative_to(home).parts
    if len(parts) < 2:
        return None
    return home / parts[0] / parts[1]


def files_under(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else every file below it. A link counts as a file, and is never followed."""
    if path.is_symlink() or path.is_file():
        yield path
        return
    for parent, folder_names, file_names in os.walk(path):
        linked_folders = [name for name in folder_names if Path(parent, name).is_symlink()]
        for name in file_names + linked_folders:
            yield Path(parent, name)


def _ledger_file(entry: Path) -> Path:
    return folder() / entry.parent.name / entry.name


def _line(file: Path) -> bytes:
    status = file.lstat()
    name = file.relative_to(places.cache_home()).as_posix()
    return json.dumps([name, status.st_size, status.st_mtime_ns]).encode() + b"\n"
