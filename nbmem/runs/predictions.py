"""The files that predictions are written to: a table in CSV, TSV or JSON Lines, or subtitles in SRT."""

import csv
import io
import json
import math
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nbmem.errors import InputError
from nbmem.files import atomic_write, free_name, printable, write_text_atomically

PREDICTION, ERROR = "prediction", "error"
SEPARATORS = {".csv": ",", ".tsv": "\t"}
TABLE_SUFFIXES = (*SEPARATORS, ".jsonl", ".ndjson")
LINE_CHARACTERS = 42  # Of a subtitle, which has two lines at most.
# A spreadsheet takes a cell that begins so for a formula, in East Asian locales in full width too.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@－＝＋＠]")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?")


class Speech(NamedTuple):
    """What is said in one stretch of a recording."""

    start_s: float
    end_s: float
    text: str


def is_for_subtitles(to: Path) -> bool:
    """Return whether a path is for SRT: one file or, without an ending, a folder with one for each recording."""
    return to.suffix.lower() in (".srt", "")


def check_destination(to: Path) -> None:
    """Raise unless predictions can be written to this path, and it is new."""
    if os.path.lexists(to):
        raise InputError(f"{to} exists already. Name a new path, so that nothing is overwritten.", setting="to")
    if to.suffix.lower() not in TABLE_SUFFIXES and not is_for_subtitles(to):
        raise InputError(
            f"Predictions cannot be written as {to.suffix}. End `to` in .csv, .tsv or .jsonl, or for speech in .srt.",
            setting="to",
        )


def row_of(cells: dict[str, Any], prediction: str | None, error: str) -> dict[str, Any]:
    """Return an input's cells, as JSON can hold them, with its prediction. Columns of the same names are renamed."""
    row = {}
    for name, cell in cells.items():
        while name in (PREDICTION, ERROR) or name in row:
            name = f"input_{name}"
        row[name] = _as_json(cell)
    row[PREDICTION] = prediction
    return row | {ERROR: error} if error else row


def write_table(file: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Write the rows in the format that the file's ending names."""
    if file.suffix.lower() not in SEPARATORS:
        write_text_atomically(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        return
    names = list(dict.fromkeys(name for row in rows for name in row))
    names.sort(key=lambda name: (name == ERROR, name == PREDICTION))
    text = io.StringIO()
    writer = csv.writer(text, delimiter=SEPARATORS[file.suffix.lower()])
    writer.writerow(map(_as_cell, names))
    writer.writerows([_as_cell(row.get(name)) for name in names] for row in rows)
    content = printable(text.getvalue())
    with atomic_write(file) as partial:
        # Excel reads UTF-8 only after a byte order mark, which other programs may take for a part of the first name.
        partial.write_bytes(content.encode("ascii" if content.isascii() else "utf-8-sig"))


def _as_json(cell: Any) -> Any:
    """Return a cell of Parquet or of JSON as strict JSON can hold it."""
    if isinstance(cell, dict):
        return {str(key): _as_json(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [_as_json(value) for value in cell]
    if isinstance(cell, bytes):
        return f"({len(cell):,} bytes)"
    if isinstance(cell, float):
        return cell if math.isfinite(cell) else None
    return cell if cell is None or isinstance(cell, str | int) else str(cell)


def _as_cell(value: Any) -> str:
    """Return a value for CSV. An apostrophe before a text keeps a spreadsheet from running it as a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


# Subtitles.


def write_subtitles(to: Path, recording: Path, root: Path, said: Sequence[Speech]) -> None:
    """Write a recording's subtitles to the file `to` or, in the folder `to`, to the place that it has below `root`."""
    file = to if to.suffix else free_name(to / recording.relative_to(root).with_suffix(".srt"))
    file.parent.mkdir(parents=True, exist_ok=True)
    cues = [cue for speech in sorted(said) for cue in _cues(speech)]
    blocks = (
        f"{number}\n{_time(start)} --> {_time(end)}\n{text}\n\n" for number, (start, end, text) in enumerate(cues, 1)
    )
    write_text_atomically(file, "".join(blocks))


def _cues(speech: Speech) -> Iterator[Speech]:
    """Cut a text into subtitles of two lines. Within its stretch, each gets time in proportion to its length."""
    text = " ".join(speech.text.replace("-->", "->").split())
    even_width = len(text) / math.ceil(len(text) / LINE_CHARACTERS) if text else 0
    # Lines of even length, with room for the word that would overhang each, leave no single word for the last cue.
    lines = textwrap.wrap(text, min(LINE_CHARACTERS, math.ceil(even_width) + 6), break_on_hyphens=False)
    seconds_per_character = (speech.end_s - speech.start_s) / max(1, sum(map(len, lines)))
    start_s = speech.start_s
    for first in range(0, len(lines), 2):
        pair = lines[first : first + 2]
        end_s = start_s + seconds_per_character * sum(map(len, pair))
        yield Speech(start_s, end_s, "\n".join(pair))
        start_s = end_s


def _time(seconds: float) -> str:
    whole_s, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole_s // 3600:02d}:{whole_s // 60 % 60:02d}:{whole_s % 60:02d},{milliseconds:03d}"
