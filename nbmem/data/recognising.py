"""Tells which kind of data a path holds, so that an error can say "this model needs speech, and this is pictures"."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from nbmem.data import list_columns, media_layouts, suffixes
from nbmem.data.examples import UnusableError
from nbmem.data.files import fold, walk
from nbmem.data.finder import Finder
from nbmem.data.kinds import Kind
from nbmem.data.layouts import clues_for, find_layout, plain
from nbmem.data.media_layouts import holds_files, holds_objects, spell
from nbmem.data.source import Reading
from nbmem.data.tables import Table, read_table

_TEXTS = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", ".lab", ".caption", *suffixes.SUBTITLES)
_LISTS = (*suffixes.TABLES, ".list", ".scp")
_DESCRIPTION = re.compile(r"readme|licen[cs]e|(speakers|chapters|books)\.txt", re.IGNORECASE)
_ANSWERS = {"answer", "answers", "response", "output", "completion", "summary"}


def kind_in_place_of_media(found: Path, wanted: tuple[str, ...], reading: Reading) -> Kind | None:
    """Return the kind of data at a path, unless its files have the `wanted` endings. Called after a reader fails."""
    files = _files_in(found, reading)
    media = [file.name for file in files if suffixes.is_media_name(file.name)]
    if media:
        return _other_kind(media, wanted)
    lists = [file for file in files if file.name.lower().endswith(_LISTS) or file == found]
    if not lists:
        return Kind.TEXT if any(file.name.lower().endswith(_TEXTS) for file in files) else None
    finder = Finder(lists[0].parent, wanted, reading)
    table = _read(lists[0], finder, reading)
    if table is None or not table.row_count:
        return None
    for column in table.columns.values():
        if holds_files(column):
            return _other_kind(column.values, wanted)
    has_ids = any(list_columns.names_files(column, finder.has) for column in table.columns.values())
    has_bytes = any(isinstance(value, bytes) for column in table.columns.values() for value in column.values[:1])
    return None if has_ids or has_bytes else Kind.TEXT


def kind_in_place_of_text(found: Path, reading: Reading) -> Kind | None:
    """Return the kind of media that a path holds, if its only texts are the transcripts or captions of those.

    A folder of documents that have pictures in them is text.
    """
    files = _files_in(found, reading)
    media = [file for file in files if suffixes.is_media_name(file.name)]
    if not media and found.is_dir():
        return None
    stems = {fold(file.stem) for file in media} | {fold(file.name) for file in media}
    texts = [file for file in files if file.name.lower().endswith((*_TEXTS, *_LISTS))]
    others = [file for file in texts if fold(file.stem) not in stems and not _DESCRIPTION.match(file.name)]
    if media and len(others) <= len(texts) / 10:
        return _commonest_kind(file.name for file in media)
    if not others or (len(media) < len(others) and found.is_dir()):
        return None
    return _kind_of_list(others[0], reading)


def _kind_of_list(file: Path, reading: Reading) -> Kind | None:
    """Return the kind of the files that a table lists with one text each, if they are there."""
    finder = Finder(file.parent, suffixes.MEDIA, reading)
    if not _may_list_files(file):
        return None
    table = _read(file, finder, reading)
    if table is None or any(holds_objects(one) or plain(name) in _ANSWERS for name, one in table.columns.items()):
        return None
    match = find_layout(table, media_layouts.SPEECH, {}, spell)
    if table.has_header and match is None:
        return None
    for column in table.columns.values():
        names = [str(value).strip() for value in column.values[: list_columns.FILES_TRIED]]
        is_file_column = holds_files(column) or (not table.has_header and column.name == "column 1")
        present = [finder.find(name)[0] for name in names if is_file_column and finder.has(name)]
        if present:
            return _commonest_kind(present)
    return None


def _may_list_files(file: Path) -> bool:
    """Return whether a file's start looks like a list's. That spares a second reading of a large table of texts."""
    try:
        with file.open("rb") as stream:
            start = stream.read(4096).replace(b"\0", b"").decode("latin-1")
    except OSError:
        return False
    has_ids = re.match(r"\w+[-_]\d+[-\d]*[| ]", start)  # As LJSpeech's and LibriSpeech's lists have.
    is_small_workbook = file.suffix.lower() == ".xlsx" and file.stat().st_size < 2**20
    return bool(has_ids or is_small_workbook or re.search(suffixes.MEDIA_PATTERN + r'[\s",;|]', start))


def _files_in(found: Path, reading: Reading) -> list[Path]:
    if not found.is_dir():
        return [found]
    return [folder / name for folder, names in walk(found, reading).items() for name in names]


def _read(file: Path, finder: Finder, reading: Reading) -> Table | None:
    clues = clues_for(media_layouts.SPEECH, is_file=finder.has)
    try:
        return read_table(file, Reading(reading.encoding), clues, expand=lambda name: True)
    except UnusableError:
        return None


def _other_kind(names: list[str], wanted: tuple[str, ...]) -> Kind | None:
    """Return the kind of these files, unless more than a stray few are wanted, such as an album's cover."""
    names = [name.strip().lower() for name in names if isinstance(name, str)]
    if not names or sum(name.endswith(wanted) for name in names) > len(names) / 10:
        return None
    return _commonest_kind(names)


def _commonest_kind(names: Iterable[str]) -> Kind:
    counts: Counter[Kind] = Counter()
    for name in names:
        if name.lower().endswith(suffixes.AUDIO):
            counts[Kind.SPEECH] += 1
        elif name.lower().endswith(suffixes.VIDEOS):
            counts[Kind.VIDEOS] += 1
        else:
            counts[Kind.PICTURES] += 1
    return counts.most_common(1)[0][0]
