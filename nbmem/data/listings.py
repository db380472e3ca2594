"""Runs a reader on a source, and keeps the listing of media in the cache.

Listing media opens every file, and the panel, each forecast, the launch and the worker each need the listing.
A cached listing is used only while nothing has changed in any folder that its reader looked in. This package's own
folder counts as one, so that upgrading nbmem invalidates the cache.

Texts are not cached: the listing holds all of the text, so reading it back would cost as much as reading the source.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nbmem.data import recognising
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind, WrongKindError
from nbmem.data.layouts import IGNORE, with_roles
from nbmem.data.locating import locate
from nbmem.data.source import DataSource, Reading
from nbmem.errors import InputError
from nbmem.files import write_text_atomically
from nbmem.places import cache_folder
from nbmem.seeds import seed_for

FORMAT_VERSION = 2
CLOCK_TICK_NS = 20_000_000  # The time of a file's last change may lag the clock by this much.

Reader = Callable[..., Listing]  # Called with the folder or file, a `Reading`, and the reader's own arguments.


def list_texts(read: Reader, source: DataSource | str, *arguments: object) -> Listing:
    """Return what `read` finds in a source of texts, with its notices."""
    source = DataSource.of(source)
    found = locate(source, Kind.TEXT)
    reading = Reading.of(source)
    # This comes first, because transcripts would pass for texts. A user who names columns does mean them.
    if not source.columns and not source.is_legacy:
        holds = recognising.kind_in_place_of_text(found, reading)
        if holds:
            raise WrongKindError(source, needs=Kind.TEXT, holds=holds)
    return run_reader(read, found, reading, arguments)


def list_media(
    read: Reader, source: DataSource | str, *arguments: object, needs: Kind, suffixes: tuple[str, ...]
) -> Listing:
    """Return what `read` finds in a source of media, with its notices, from the cache if nothing has changed.

    The reader `needs` that kind of data, in files with these `suffixes`.
    """
    source = DataSource.of(source)
    found = locate(source, needs)
    settings = source.encoding, dict(source.columns), source.is_legacy, source.is_for_validation
    key = seed_for(FORMAT_VERSION, read.__name__, str(found), arguments, settings)
    entry = cache_folder("listings") / f"{key:014x}.json"
    cached = _read_entry(entry)
    if cached:
        return cached
    reading = Reading.of(source)
    reading.folders |= {str(Path(__file__).parent), str(found if found.is_dir() else found.parent)}

    def check_kind() -> None:
        holds = recognising.kind_in_place_of_media(found, suffixes, reading)
        if holds:
            raise WrongKindError(source, needs=needs, holds=holds)

    began_ns = time.time_ns()
    try:
        listing = run_reader(read, found, reading, arguments)
    except InputError:
        check_kind()
        raise
    if listing.examples:
        _write_entry(entry, listing, sorted(reading.folders), began_ns)
    else:
        check_kind()
    return listing


def run_reader(read: Reader, found: Path, reading: Reading, arguments: tuple[object, ...]) -> Listing:
    listing = read(found, reading, *arguments)
    if reading.split_column and not listing.examples and not listing.skipped:
        ignoring = with_roles(reading, {reading.split_column: IGNORE})
        raise InputError(
            f"The data has no rows for training: its column {reading.split_column} says test or validation in each. "
            f"Give it as `validation_data` or, to train on it all the same, set `columns={ignoring}`.",
            setting="columns",
            choices={ignoring: "train on the test and validation rows"},
        )
    listing.notices = reading.notices() + listing.notices
    listing.named_columns = sorted(reading.named_columns)
    return listing


def _read_entry(entry: Path) -> Listing | None:
    """Return the cached listing, unless it is missing, damaged or out of date."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(entry.read_bytes())
        state, _ = _state_of(stored["folders"])
        if state == stored["state"]:
            listing = Listing.from_dict(stored)
            listing.named_columns = stored["named_columns"]
            return listing
    return None


def _write_entry(entry: Path, listing: Listing, folders: list[str], began_ns: int) -> None:
    """Cache a listing, unless a file changed while it was read, or was skipped for a reason that may pass."""
    state, changed_ns = _state_of(folders)
    if changed_ns >= began_ns - CLOCK_TICK_NS:
        return
    if any("cannot be opened" in one.reason or "pip install" in one.reason for one in listing.skipped):
        return
    stored = listing.to_dict() | {"folders": folders, "state": state, "named_columns": listing.named_columns}
    with suppress(OSError):
        write_text_atomically(entry, json.dumps(stored))


def _state_of(folders: list[str]) -> tuple[int, int]:
    """Return a hash of the names, sizes and times of what is in the folders, and the time of the last change."""
    facts = []
    for folder in folders:
        with suppress(OSError, ValueError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_file():
                    stat = entry.stat()
                    facts.append((stat.st_ctime_ns, entry.path, stat.st_size, stat.st_mtime_ns))
                else:
                    facts.append((0, entry.path, 0, 0))
    facts.sort()
    last_change_ns = facts[-1][0] if facts else 0
    return seed_for(facts), last_change_ns
