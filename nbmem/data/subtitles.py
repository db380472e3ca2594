"""Reads timed text: SRT, VTT, Audacity's labels, and the lines that Whisper prints.

pysubs2 and webvtt-py are not used, because both lose the cues whose times have no milliseconds.
"""

import html
import re
from collections.abc import Iterator

Cue = tuple[str, str, str]  # The start and the end as they are written, and the words.

_TIMING = re.compile(r"^[ \t]*(\d\S{0,20})[ \t]*-+>[ \t]*(\d\S*).*$", re.MULTILINE)
_MARKUP = re.compile(
    r"<rt>[^<]*</rt>|</?(?:[bciuv]|font|lang|ruby)(?:[ .][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.IGNORECASE
)
_TIMED_LINE = re.compile(r"\[?(\d[\d:]*[.,]\d+)(?:\t| +| *-+> *)(\d[\d:]*[.,]\d+)(?:\]|\t|$)(.*)")


def find_cues(text: str) -> list[Cue]:
    """Return the cues of a text, or none if it is not timed."""
    lines = [line for line in text.split("\n") if line.strip()]
    timed_lines = [_TIMED_LINE.match(line) for line in lines]
    if all(timed_lines):
        return [(line[1], line[2], line[3]) for line in timed_lines if line]
    return list(_subtitle_cues(text))


def _subtitle_cues(text: str) -> Iterator[Cue]:
    # YouTube's automatic captions roll: each cue shows the line before, and then its own.
    is_rolling = bool(re.search(r"<[\d:.]+><c>", text))
    _, *parts = _TIMING.split(text)
    cues = list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))
    for number, (start, end, body) in enumerate(cues, 1):
        if is_rolling:
            words = "".join(body.split("\n")[2:3])
        else:
            words = re.split(r"\n\s*\n", body)[0]
            if words == body and number < len(cues):  # No blank line sets the next cue's number apart.
                words = re.sub(r"\n\d+\s*$", "", words)
        yield start, end, html.unescape(_MARKUP.sub("", words))
