"""Which files a user's path holds, and where the text of each is written: in a list, or in a file beside it."""

import contextlib
import html
import json
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbmem.data.columns import Columns, Row
from nbmem.data.examples import Example, Listing, Skipped, UnusableError
from nbmem.data.files import MEDIA, Finder, fold, locate, walk
from nbmem.data.lists import json_rows, read_list
from nbmem.data.text import ENCODING, MOST_CAPTION_BYTES, READING, Reading, note, read_text, reading, tidy
from nbmem.files import write_text_atomically
from nbmem.places import cache_folder
from nbmem.seeds import seed_for

CLOCK_TICK_NS = 20_000_000  # The time of a file's last change may lag the clock by this much.
_TABLES = (".csv", ".tsv", ".psv", ".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".jsonl", ".list", ".scp")
_LISTS = (*_TABLES, ".json", ".txt", ".data", ".trn", ".stm")
_USUAL_LISTS = (r"metadata\.(csv|tsv|xlsx|jsonl)", r"data\.list", r"wav\.scp", r"train\.(csv|tsv|jsonl)")
_TRAINING = re.compile(r"train(-(clean|other)-\d+)?", re.IGNORECASE)  # The longer names are LibriSpeech's.
HELD_OUT = re.compile("(test|validation|valid|val|dev|eval)(-clean|-other)?", re.IGNORECASE)
_SUBTITLES = (".srt", ".vtt")
_CAPTIONS = (".txt", ".caption", ".lab", ".normalized.txt")
_TIMING = re.compile(r"^[ \t]*(\d\S{0,20})[ \t]*-+>[ \t]*(\d\S*).*$", re.MULTILINE)
_MARKUP = re.compile(
    r"<rt>[^<]*</rt>|</?(?:[bciuv]|font|lang|ruby)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)
# A line of Audacity's labels, or of what Whisper prints.
_TIMED_LINE = re.compile(r"\[?(\d[\d:]*[.,]\d+)(?:\t| +| *-+> *)(\d[\d:]*[.,]\d+)(?:\]|\t|$)(.*)")


def listed_once(read: Callable[..., Listing], path: str, *arguments: object, has_media: bool = True) -> Listing:
    """`read(folder or file, *arguments)` with its notices, from the cache if no folder that it looked in has changed.

    Reading opens every file. The panel, each forecast, the launch and the worker all ask, from several processes.
    """
    path = str(path)
    found = locate(path, has_media)
    name = f"{seed_for(read.__name__, str(found), arguments, ENCODING.get()):014x}.json"
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        kept = json.loads((cache_folder("listings") / name).read_bytes())
        if _state(kept["folders"])[0] == kept["state"]:
            examples = [Example.from_dict(values) for values in kept["examples"]]
            return Listing(examples, [Skipped(*values) for values in kept["skipped"]], kept["notices"])
    # The readers' own folder counts too, so that another version of them reads again.
    record = Reading(folders={str(Path(__file__).parent), str(found if found.is_dir() else found.parent)})
    began_ns, token = time.time_ns(), READING.set(record)
    try:
        listing = read(found, *arguments)
    finally:
        READING.reset(token)
    listing.notices = record.notices()
    state, changed_ns = _state(folders := sorted(record.folders))
    may_pass = any(re.search("cannot be opened|pip install", one.reason) for one in listing.skipped)
    if changed_ns < began_ns - CLOCK_TICK_NS and not may_pass and has_media:
        kept = {"folders": folders, "state": state, "notices": listing.notices}
        kept["examples"], kept["skipped"] = (
            [one.to_dict() for one in listing.examples],
            [(one.file, one.reason) for one in listing.skipped],
        )
        with contextlib.suppress(OSError):
            write_text_atomically(cache_folder("listings") / name, json.dumps(kept))
    return listing


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _state(folders: list[str]) -> tuple[int, int]:
    """A hash of the names, sizes and times of what is in the folders, and the time of the last change."""
    facts = []
    for folder in folders:
        with contextlib.suppress(OSError, ValueError), os.scandir(folder) as entries:
            for entry in entries:
                stat = entry.stat() if entry.is_file() else None
                facts.append(
                    (stat.st_ctime_ns, entry.path, stat.st_size, stat.st_mtime_ns) if stat else (0, entry.path)
                )
    return seed_for(sorted(facts)), max(facts, default=(0,))[0]


def find_rows(found: Path, suffixes: tuple[str, ...], wanted: Collection[str]) -> list[Row]:
    """A row for each file with one of these suffixes, or for each timed part of it. Those with a problem are kept.

    `wanted` are the roles that the reader has a use for, as `columns.NAMES` calls them.
    """
    beside = Beside(wanted)
    if found.is_dir():
        rows = list(_folder_rows(found, suffixes, beside))
    elif found.suffix.lower() in suffixes:
        rows = [Row(str(found))]
    elif found.suffix.lower() in (*MEDIA, *_SUBTITLES):
        raise UnusableError(found, "is not what this model learns from: give the folder, or a list")
    else:
        rows = _listed_rows(found, Finder(found.parent, suffixes), wanted)
    if "text" not in wanted:
        return rows
    return [
        part
        for row in rows
        for part in ([row] if row.text or row.problem or row.span_s or row.parts else beside.read(row))
    ]


def _folder_rows(root: Path, suffixes: tuple[str, ...], beside: "Beside") -> Iterator[Row]:
    tree = walk(root)
    lists: dict[Path, Path] = {}  # The list that governs each folder.
    listed: set[str] = set()
    held_out: set[Path] = set()
    training = {folder.parent for folder in tree if _TRAINING.fullmatch(folder.name) and folder != root}
    for folder, names in tree.items():
        files = [str(folder / name) for name in names if name.lower().endswith(suffixes)]
        if folder.parent in held_out:
            held_out.add(folder)
            continue
        if folder.parent in lists:
            lists[folder] = lists[folder.parent]
        elif folder.parent in training and HELD_OUT.fullmatch(folder.name):
            held_out.add(folder)
            yield Row(str(folder), problem="is kept out of training by its name: give it as validation_data")
            continue
        elif "text" in beside.wanted:
            captioned = bool(files) and all(beside.find(file, beside.endings) for file in files)
            chosen, rows = _choose_list(folder, names, Finder(folder, suffixes), beside.wanted, captioned)
            yield from rows
            listed.update(row.file for row in rows)
            if chosen:
                lists[folder] = chosen
        else:
            for name in (name for name in names if name.lower().endswith(_TABLES)):
                note(folder / name, "not read, as every file in the folder counts. To follow a list, give its path.")
        problem = f"is not in {lists[folder].name}" if folder in lists else ""
        yield from (Row(file, problem=problem) for file in files if file not in listed)


def _choose_list(
    folder: Path, names: list[str], finder: Finder, wanted: Collection[str], captioned: bool
) -> tuple[Path | None, list[Row]]:
    """The folder's list and its rows or, if it has none, why the files that looked like one are not."""
    for pattern in _USUAL_LISTS:
        usual = [name for name in names if re.fullmatch(pattern, name.lower())]
        if len(usual) > 1:
            raise UnusableError(folder, f"has both {usual[0]} and {usual[1]}: give the path of the one to use")
        if usual:
            return folder / usual[0], _listed_rows(folder / usual[0], finder, wanted)
    stems = {fold(name).partition(".")[0] for name in names if name.lower().endswith(MEDIA)}
    others = [name for name in names if name.lower().endswith(_TABLES) or fold(name).partition(".")[0] not in stems]
    working, failures = {}, []
    for name in [] if captioned else [name for name in others if name.lower().endswith(_LISTS)]:
        try:
            rows = _listed_rows(folder / name, finder, wanted)
            # A stray caption such as "cat, asleep" beside cat.jpg reads as a list of one row.
            fewest = 2 if len(stems) > 1 and not name.lower().endswith(_TABLES) else 1
            if sum(bool(row.text or row.parts) and not row.problem for row in rows) < fewest:
                first = next((f" ({row.file} {row.problem})" for row in rows if row.problem), "")
                cure = "list each file and its text under the header file_name,text"
                raise UnusableError(folder / name, f"gives a text for no file in its folder{first}: {cure}")
            working[name] = rows
        except UnusableError as error:
            if name.lower().endswith(_TABLES) or _names_files(folder / name, finder):
                failures.append(Row(error.skipped.file, problem=error.skipped.reason))
            reading().notes.pop(str(folder / name), None)
    if len(working) > 1:
        raise UnusableError(folder, f"has several lists ({', '.join(list(working)[:3])}): give the path of one")
    return next(((folder / name, rows) for name, rows in working.items()), (None, failures))


def _names_files(file: Path, finder: Finder) -> bool:
    """Whether it was meant as a list, and is not a README or the caption of a file that is gone."""
    try:
        with file.open(encoding="utf-8", errors="ignore") as stream:
            lines = stream.read(4096).replace("\0", "").splitlines()
    except OSError:
        return False
    naming = sum(any(map(finder.has, re.findall(r"[\w./\\-]+", line))) for line in lines)
    return naming > 1 or any(suffix in line for line in lines[:1] for suffix in finder.suffixes)


def _listed_rows(file: Path, finder: Finder, wanted: Collection[str]) -> list[Row]:
    rows = read_list(file, wanted, finder.has)
    claims: dict[str, list[tuple[int, str, Row]]] = defaultdict(list)
    for row in rows:
        if not row.file:
            row.file, row.problem = str(file), f"has a row that names no file ({row.text[:40]!r})"
            continue
        name = row.file
        try:
            row.file, ignored = finder.find(name)
            claims[row.file].append((ignored, name, row))
        except UnusableError as error:
            row.problem = row.problem or f"is in {file.name}, but {error.skipped.reason}"
    for rivals in claims.values():  # A missing file must not pass its text to a namesake from another folder.
        fewest = min(ignored for ignored, _, _ in rivals)
        tied = len({name for ignored, name, _ in rivals if ignored == fewest}) > 1
        for ignored, name, row in rivals:
            if ignored > fewest or (ignored and tied):
                row.file, row.problem = name, f"is in {file.name}, but was not found"
    return rows


class Beside:
    """The captions and subtitles that share a file's name."""

    def __init__(self, wanted: Collection[str] = ("text",)) -> None:
        self.wanted, self.is_timed = wanted, "start" in wanted
        self.endings = (*_SUBTITLES, *_CAPTIONS) if self.is_timed else _CAPTIONS
        self.folders: dict[Path, dict[str, list[str]]] = {}

    def find(self, file: str, endings: tuple[str, ...] = _CAPTIONS) -> list[Path]:
        path = Path(file)
        if path.parent not in self.folders:
            names = self.folders.setdefault(path.parent, defaultdict(list))
            for other in sorted(path.parent.iterdir()):
                names[fold(other.name)].append(other.name)
                if language := re.fullmatch(r"(.+)\.[a-z]{2,3}(?:-\w+)?(\.srt|\.vtt)", fold(other.name)):
                    names[language[1] + language[2]].append(other.name)
        for ending in endings:
            for stem in (path.name, path.stem):
                if found := self.folders[path.parent].get(fold(stem) + ending):
                    return [path.parent / name for name in ([stem + ending] if stem + ending in found else found)]
        return []

    def read(self, row: Row) -> list[Row]:
        files = self.find(row.file, (*self.endings, ".json") if self.is_timed else self.endings)
        if not files:
            return [row]
        if len(files) > 1:
            return [replace(row, problem=f"has both {files[0].name} and {files[1].name}: keep one")]
        try:
            return self._rows(files[0], row)
        except UnusableError as error:
            return [replace(row, problem=f"has its text in {files[0].name}, which {error.skipped.reason}")]

    def _rows(self, file: Path, row: Row) -> list[Row]:
        suffix = file.suffix.lower()
        text = read_text(file, MOST_CAPTION_BYTES) if suffix in _CAPTIONS else read_text(file)
        if suffix == ".json":
            return json_rows(file, text, self.wanted, recording=row.file)
        lines = [line for line in text.split("\n") if line.strip()]
        timed = [match for line in lines if (match := _TIMED_LINE.match(line))]
        if self.is_timed and lines and len(timed) == len(lines):
            cues = [match.groups() for match in timed]
        elif self.is_timed and (suffix in _SUBTITLES or _TIMING.search(text)):
            cues = list(_cues(text))
        else:
            return [replace(row, text=tidy(text), is_blank=not tidy(text), lines=tuple(filter(None, map(tidy, lines))))]
        parts = [part for part in map(Columns(("start", "end", "text")).read, cues) if part.text]
        if not parts:
            raise UnusableError(file, "holds no subtitles")
        return [replace(row, text=part.text, span_s=part.span_s, problem=part.problem) for part in parts]


def _cues(text: str) -> Iterator[tuple[str, str, str]]:
    """Start, end and words of SRT or VTT. pysubs2 and webvtt-py both lose cues whose times have no milliseconds."""
    rolling = bool(re.search(r"<[\d:.]+><c>", text))  # YouTube's automatic captions show each line three times.
    _, *parts = _TIMING.split(text)
    for start, end, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if rolling:
            words = "".join(body.split("\n")[2:3])
        else:
            words = re.split(r"\n\s*\n", body)[0]
            if words == body and body is not parts[-1]:  # No blank line before the next cue's number.
                words = re.sub(r"\n\d+\s*$", "", words)
        yield start, end, html.unescape(_MARKUP.sub("", words))
