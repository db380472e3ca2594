"""SRT and VTT subtitles as timed rows of their recording."""

import html
import re
from pathlib import Path

from nbmem.data import limits
from nbmem.data.columns import Row, read_row
from nbmem.data.examples import UnusableError
from nbmem.data.text import read_text

_TIMING = re.compile(r"^[ \t]*(\d\S*)[ \t]*-+>[ \t]*(\d\S*).*$", re.MULTILINE)
_MARKUP = re.compile(r"<rt>.*?</rt>|</?(?:[bciuv]|font|lang|ruby)(?:[ .][^>]*)?>|<[\d:.]+>|\{\\[^}]*\}", re.IGNORECASE)


def read_subtitles(file: Path, recording: str) -> list[Row]:
    text = read_text(file, limits.LIST_BYTES)
    rolling = bool(re.search(r"<[\d:.]+><c>", text))  # YouTube's automatic captions show each line three times.
    _, *parts = _TIMING.split(text)
    rows = []
    for start, end, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if rolling:
            words = "".join(body.split("\n")[2:3])
        else:
            words = re.split(r"\n\s*\n", body)[0]
            if words == body and body is not parts[-1]:  # No blank line before the next cue's number.
                words = re.sub(r"\n\d+\s*$", "", words)
        row = read_row(("file", "text", "start", "end"), ["", html.unescape(_MARKUP.sub("", words)), start, end])
        row.file = recording
        if row.text:
            rows.append(row)
    if not rows:
        raise UnusableError(file, "holds no subtitles")
    return rows
