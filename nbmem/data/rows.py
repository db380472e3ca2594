"""`Row`: what a list, or a caption or subtitle file, says of one media file, before that file has been opened."""

import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from natsort import natsorted

from nbmem.data import times
from nbmem.data.layouts import plain
from nbmem.data.sheets import SPREADSHEET_ERROR

# The `problem` of a row that its list marks as bad, or as held out. It is no fault, so it is not reported as skipped.
LEFT_OUT = "is left out by its list"
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "x", "ok", "good", "valid", "validated", "correct"), True),
    **dict.fromkeys(("accept", "accepted", "approved", "keep", "include", "pass", "passed"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "bad", "invalid", "invalidated", "incorrect", "wrong"), False),
    **dict.fromkeys(("reject", "rejected", "skip", "drop", "delete", "exclude", "fail", "failed"), False),
}


@dataclass(slots=True)
class Row:
    """A file, or a stretch of one, and what is said of it."""

    file: str
    text: str = ""
    speaker: str = ""
    language: str = ""
    task: str = ""
    channel: str = ""  # As its list names it, in lower case.
    span_s: tuple[float, float] | None = None  # Its start and its end. An infinite end is the file's.
    problem: str = ""  # Why it cannot be used. Continues a sentence that begins with the file.
    is_blank: bool = False  # Whether it has a cell or a file for its text, and that is empty.
    lines: tuple[str, ...] = ()  # If the text is from a caption file, that file's lines, blank ones included.
    alternatives: tuple[str, ...] = ()  # Where its cell is a list of texts. `text` is the first.
    pieces: list["Row"] = field(default_factory=list)  # Its text again, in timed pieces.
    controls: tuple[str, ...] = ()  # If it is the result of an edit, the pictures that it was made from.
    mask: str = ""  # The picture that says which parts of it count.
    other_files: tuple[str, ...] = ()  # The media files that its unused cells name.


def tidy(text: str) -> str:
    """Return a text on one line, with plain spaces, no control codes, and accents composed as tokenizers expect."""
    # The look-behind tries a run of spaces once, and not again from each of them.
    one_line = re.sub(r"(?<! ) *[\t\n\r\xa0\u202f\u2028]\s*", " ", text)
    return unicodedata.normalize("NFC", without_codes(one_line)).strip()


def without_codes(line: str) -> str:
    """Return a line without a terminal's colour codes, control codes, and halves of surrogate pairs."""
    return re.sub(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f\ud800-\udfff]", "", line)


def make_row(cells: Mapping[str, Any], names: Mapping[str, str] | None = None) -> Row:
    """Return the row for cells by their role. The columns' `names`, by role, tell the unit of each time."""
    written = {role: _as_text(value) for role, value in cells.items()}
    row = Row(written.get("file", ""), language=written.get("language", ""), task=written.get("task", ""))
    row.controls = _files_in(cells.get("control", {}))
    row.mask = written.get("mask", "")
    row.channel = written.get("channel", "").lower()
    row.speaker = unicodedata.normalize("NFKC", written.get("speaker", "")).casefold().rstrip(".")
    if isinstance(cells.get("text"), list):
        texts = [tidy(text) for text in cells["text"] if isinstance(text, str) and text.strip()]
        row.alternatives = tuple(texts)
        row.text = texts[0] if texts else ""
    else:
        row.text = _unescaped(tidy(written.get("text", "")))
    row.is_blank = "text" in cells and not row.text
    for role in ("text", "language", "task"):
        if SPREADSHEET_ERROR.fullmatch(written.get(role, "")):
            row.problem = f"has a {role} that a spreadsheet turned into a date or an error: format it as text"
    pair = times.as_pair(cells.get("times"))
    if pair:
        written["start"] = pair[0]
        written["end"] = pair[1] or "-1"  # transformers' pipeline gives its last piece no end.
    elif written.get("times"):
        row.problem = f"is listed at {written['times']!r}: give a start and a later end, as 1:02.5-1:04"
    if written.get("start") or written.get("end"):
        try:
            row.span_s = _span_s(written, names or {})
        except ValueError:
            span = f"{written.get('start', '')!r} to {written.get('end') or written.get('duration', '')!r}"
            row.problem = f"is listed from {span}: give a start and a later end, as 62.5 or 1:02.5"
    _set_translation(row, written.get("target_language", ""))
    if _is_marked_as_bad(cells):
        row.problem = LEFT_OUT
    return row


def _files_in(by_column: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names in some cells, each a name or a list of them. Numbered columns go in their numbers' order."""
    names = []
    for column in natsorted(by_column):
        cell = by_column[column]
        names += [_as_text(name) for name in (cell if isinstance(cell, list) else [cell])]
    return tuple(dict.fromkeys(filter(None, names)))


def as_flag(value: Any) -> bool | None:
    """Return whether a cell says yes or no, or None if it says neither."""
    return _FLAGS.get(_as_text(value).lower())


def _is_marked_as_bad(cells: Mapping[str, Any]) -> bool:
    """Return whether one of a row's flags keeps it out of training. Under `bad`, a reason does so too."""
    if any(as_flag(value) is False for value in cells.get("good", {}).values()):
        return True
    reasons = [_as_text(value).lower() for value in cells.get("bad", {}).values()]
    return any(reason not in ("", "0", "0.0", "false", "no", "n", "keep", "ok") for reason in reasons)


def _set_translation(row: Row, text_language: str) -> None:
    """Mark a row as a translation if its text is in another language than its speech."""
    spoken = re.split("[-_]", row.language.lower())[0]
    written = re.split("[-_]", text_language.lower())[0]
    if not spoken or not written or spoken == written:
        return
    if written in ("en", "eng", "english"):
        row.task = "translate"
    else:
        row.problem = row.problem or f"is translated into {text_language}, and Whisper translates only into English"


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, list | dict | bytes) or value != value:  # Only NaN differs from itself.
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value).strip()


def _unescaped(text: str) -> str:
    """Undo the doubled quotes of a text that was escaped for CSV once more than it was read."""
    doubled = text.count('""')
    if doubled >= 2 and text.count('"') == 2 * doubled:
        return text.replace('""', '"')
    return text


def _span_s(written: Mapping[str, str], names: Mapping[str, str]) -> tuple[float, float] | None:
    """Return the start and the end, or None for the whole file. Raise a ValueError if they make no sense."""

    def read_s(role: str) -> float:
        value = times.seconds(written.get(role, ""))
        name = names.get(role) or names.get("times", "")
        return value / 1000 if times.is_in_milliseconds(plain(name)) else value

    start_s = read_s("start")
    # Kaldi says "to the end of the file" with an end of -1, and NeMo with an offset that has no duration.
    is_lone_offset = plain(names.get("start", "")).endswith("offset") and not written.get("duration")
    if written.get("end") == "-1" or (is_lone_offset and not written.get("end")):
        return (start_s, math.inf) if start_s else None
    end_s = read_s("end") if written.get("end") else start_s + read_s("duration")
    if end_s <= start_s:
        raise ValueError
    return start_s, end_s
