"""Cuts a long recording into clips at the times of its texts.

Neighbouring texts are merged, up to the model's longest clip, and keep their own times as the clip's segments. The
invariant is that a clip holds no speech without a text: it never spans a row that was skipped, or a long pause.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nbmem.data.clips import Clip
from nbmem.data.examples import Skipped
from nbmem.data.rows import Row

LONGEST_PAUSE_S = 5.0  # A longer gap between neighbours may hold speech that nobody transcribed.
SLACK_S = 1.0  # How far subtitles may overlap, or outlast their recording.
_UNSPACED = "[\u0e00-\u0eff\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef]"  # Thai, Lao, Japanese and Chinese.


@dataclass(frozen=True, slots=True)
class _Piece:
    start_s: float
    end_s: float
    row: Row


def cut(file: str, rows: list[Row], duration_s: float, max_s: float) -> Iterator[Clip | Skipped]:
    """Yield the clips for a recording's timed rows, and what is skipped because it lies past the recording's end."""
    merged: list[_Piece] = []
    for listed in _in_order(rows):
        row = listed.row
        is_outside = listed.start_s >= duration_s or duration_s + SLACK_S < listed.end_s < math.inf
        if is_outside and not row.problem:
            span = during(listed.start_s, listed.end_s)
            yield Skipped(file, f"lasts {duration_s:.2f} s, but has a text {span}: times are in seconds")
        is_usable = not row.problem and not is_outside
        piece = _Piece(listed.start_s, min(listed.end_s, duration_s), row)
        if merged and not (is_usable and _continues(merged, piece, max_s)):
            yield _merge(file, merged)
            merged = []
        if is_usable:
            start_s = max(piece.start_s, merged[-1].end_s) if merged else piece.start_s
            merged.append(_Piece(start_s, piece.end_s, row))
    if merged:
        yield _merge(file, merged)


def _in_order(rows: list[Row]) -> list[_Piece]:
    """Return the timed rows by their start. A row with unreadable times keeps its place, so that no clip spans it."""
    pieces = []
    last_end_s = 0.0
    for row in rows:
        if row.span_s:
            pieces.append(_Piece(*row.span_s, row))
            last_end_s = row.span_s[1]
        elif row.problem:
            pieces.append(_Piece(last_end_s - 1e-6, last_end_s, row))
    return sorted(pieces, key=lambda piece: piece.start_s)


def _continues(merged: list[_Piece], piece: _Piece, max_s: float) -> bool:
    """Return whether a piece can join the clip that is being merged."""
    last = merged[-1]
    adjoins = -SLACK_S <= piece.start_s - last.end_s <= LONGEST_PAUSE_S and piece.end_s > last.end_s
    is_same_voice = _voice(piece.row) == _voice(last.row)
    fits = round(piece.end_s - merged[0].start_s, 6) <= max_s
    return adjoins and is_same_voice and fits and bool(piece.row.text and last.row.text)


def _voice(row: Row) -> tuple[str, str, str]:
    return row.speaker, row.language, row.task


def _merge(file: str, pieces: list[_Piece]) -> Clip:
    first = pieces[0]
    segments = tuple(
        (round(piece.start_s - first.start_s, 6), round(piece.end_s - first.start_s, 6), piece.row.text)
        for piece in pieces
    )
    text = join_texts(piece.row.text for piece in pieces)
    return Clip(
        file,
        text,
        start_s=first.start_s,
        duration_s=segments[-1][1],
        segments=segments if text else (),
        speaker=first.row.speaker,
        language=first.row.language,
        task=first.row.task,
    )


def join_texts(texts: Iterable[str]) -> str:
    """Join texts with a space between them, unless their script has none."""
    return re.sub(f"(?<={_UNSPACED})\n(?={_UNSPACED})", "", "\n".join(texts)).replace("\n", " ")


def during(start_s: float, end_s: float) -> str:
    """Return a span of time, for a message."""
    return f"from {start_s:.2f} to {end_s:.2f} s"
