"""Reads speech with its transcripts: short clips as they are, and long recordings cut at their listed times.

Speech models take all that they need of the data from this module, including the decoder.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nbmem.data import ffmpeg, media_layouts, sound
from nbmem.data.channels import ChannelNames
from nbmem.data.clips import Clip, Segment
from nbmem.data.cutting import SLACK_S, cut, during, join_texts
from nbmem.data.discovery import Wanted, find_rows
from nbmem.data.examples import Listing, Skipped, UnusableError, usable
from nbmem.data.kinds import Kind
from nbmem.data.listings import list_media
from nbmem.data.rows import LEFT_OUT, Row
from nbmem.data.sound import audio_example, load_audio
from nbmem.data.source import DataSource, Reading
from nbmem.data.suffixes import AUDIO, VIDEOS

__all__ = ["SLACK_S", "audio_example", "join_texts", "load_audio", "read_audio"]

SAME_TIME_S = 0.05  # Times that differ by less than this are taken as the same time, rounded differently.
_WANTED = Wanted((*AUDIO, *VIDEOS), media_layouts.SPEECH)


def read_audio(source: DataSource | str, *, min_s: float, max_s: float, keep_silent: bool = False) -> Listing:
    """Return the clips in a source. With `keep_silent`, a transcript that is there but empty gives one with no text."""
    listing = list_media(_list_audio, source, min_s, max_s, keep_silent, needs=Kind.SPEECH, suffixes=_WANTED.suffixes)
    return usable(listing, source, "audio files (such as WAV, FLAC, MP3, OGG or M4A)")


def _list_audio(found: Path, reading: Reading, min_s: float, max_s: float, keep_silent: bool) -> Listing:
    all_rows = find_rows(found, reading, _WANTED)
    channel_names = ChannelNames([part for row in all_rows for part in (row, *row.pieces)])
    rows_by_file = defaultdict(list)
    for row in all_rows:
        rows_by_file[row.file].append(row)
    listing = Listing()
    for file, rows in rows_by_file.items():
        try:
            results = list(_clips_of(file, rows, reading, channel_names, max_s, keep_silent))
        except UnusableError as error:
            results = [error.skipped]
        for result in results:
            if isinstance(result, Skipped):
                if result.reason != LEFT_OUT:
                    listing.skipped.append(result)
            elif min_s <= result.duration_s <= max_s:
                listing.examples.append(result)
            else:
                listing.skipped.append(Skipped(file, _length_fault(result, min_s, max_s)))
    return listing


def _clips_of(
    file: str, rows: list[Row], reading: Reading, channel_names: ChannelNames, max_s: float, keep_silent: bool
) -> Iterator[Clip | Skipped]:
    """Yield the clips that one file's rows describe, and a `Skipped` for each row that cannot be used."""
    for row in rows:
        if len(row.alternatives) > 1 or (row.alternatives and reading.is_legacy):
            row.problem = row.problem or "has several texts: give one in each row"
        elif not row.pieces:
            _check_text(row, keep_silent)
    if all(row.problem for row in rows):
        yield from (Skipped(file, row.problem) for row in rows)
        return
    duration_s = sound.measure_duration_s(file)
    rows = _whole_or_in_pieces(rows, is_too_long=duration_s > max_s)
    for row in rows:
        _check_text(row, keep_silent)
    if any(row.text and not row.problem for row in rows) and sound.is_silent(file):
        raise UnusableError(file, "is silent, but has a transcript: record or convert it again")
    channel_count = sound.count_channels(file) if any(row.channel for row in rows) else 1
    rows_by_channel = defaultdict(list)
    for row in rows:
        rows_by_channel[channel_names.index(row, channel_count)].append(row)
    yield from (Skipped(file, row.problem) for row in rows if row.problem)
    if file.lower().endswith(VIDEOS) and len(ffmpeg.streams(file, "Audio")) > 1:
        reading.note(file, "of several sound tracks, only the first is used.")
    for channel, own_rows in rows_by_channel.items():
        for result in _clips_of_channel(file, own_rows, reading, duration_s, max_s):
            yield replace(result, channel=channel) if isinstance(result, Clip) else result


def _clips_of_channel(
    file: str, rows: list[Row], reading: Reading, duration_s: float, max_s: float
) -> Iterator[Clip | Skipped]:
    """Yield the whole file for a row without times, and the clips that the timed rows cut from it."""
    if len(rows) == 1 and _was_cut_already(rows[0], duration_s):
        rows[0].span_s = None
    whole = [row for row in rows if not row.span_s and not row.problem]
    if len({row.text for row in whole}) > 1:
        yield Skipped(file, "is listed with different transcripts: keep one, or add start and end columns")
    else:
        yield from (_whole_clip(file, row, duration_s, reading) for row in whole)
    yield from cut(file, rows, duration_s, max_s)


def _check_text(row: Row, keep_silent: bool) -> None:
    """Set the row's `problem` if it has no transcript."""
    if row.text or row.problem or (keep_silent and row.is_blank):
        return
    if row.span_s:
        row.problem = f"has no transcript {during(*row.span_s)}"
    elif row.is_blank:
        row.problem = "has no transcript: it is empty, as for silence"
    else:
        row.problem = "has no transcript, in a metadata.csv or in a .txt beside it"


def _whole_or_in_pieces(rows: list[Row], is_too_long: bool) -> list[Row]:
    """Return the rows, with each row that cannot be one clip replaced by its timed pieces, if it has any."""
    result = []
    for row in rows:
        must_be_apart = any(piece.problem == LEFT_OUT or piece.channel != row.channel for piece in row.pieces)
        if row.pieces and not row.problem and (is_too_long or must_be_apart or not row.text):
            result += row.pieces
        else:
            result.append(row)
    return result


def _was_cut_already(row: Row, duration_s: float) -> bool:
    """Return whether a row's times are those of a longer recording, from which its file was cut."""
    if not row.span_s:
        return False
    start_s, end_s = row.span_s
    return start_s > SAME_TIME_S and abs(end_s - start_s - duration_s) < SAME_TIME_S


def _whole_clip(file: str, row: Row, duration_s: float, reading: Reading) -> Clip:
    segments = _segments(row, duration_s)
    if row.pieces and not segments:
        reading.note(file, "the timed pieces do not add up to the text, so their times are not used.")
    return Clip(
        file,
        row.text,
        duration_s=duration_s,
        segments=segments,
        speaker=row.speaker,
        language=row.language,
        task=row.task,
    )


def _segments(row: Row, duration_s: float) -> tuple[Segment, ...]:
    """Return the timed pieces of a whole clip, if they are in order and say the same as its text."""
    timed = [(*piece.span_s, piece.text) for piece in row.pieces if piece.span_s and piece.span_s[0] < duration_s]
    said = "".join(text for _, _, text in timed)
    if said.replace(" ", "") != row.text.replace(" ", "") or timed != sorted(timed):
        return ()
    return tuple((start_s, min(end_s, duration_s), text) for start_s, end_s, text in timed if text)


def _length_fault(clip: Clip, min_s: float, max_s: float) -> str:
    lasts = f"lasts {clip.duration_s:.2f} s"
    if clip.segments:
        lasts = f"has a text {during(clip.start_s, clip.start_s + clip.duration_s)} that {lasts}"
    if clip.duration_s < min_s:
        return f"{lasts}, which is too short for this model's {min_s:g} s"
    fix = "split that text" if clip.segments else "cut it, or add subtitles or start and end columns"
    return f"{lasts}, which is too long for this model's {max_s:g} s: {fix}"
