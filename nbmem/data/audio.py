"""Speech with its transcripts: short clips as they are, and long recordings cut at their listed times."""

import io
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from nbmem.data import ffmpeg
from nbmem.data.archives import unpacked
from nbmem.data.clips import Clip
from nbmem.data.columns import NAMES, Row
from nbmem.data.examples import Example, Listing, Skipped, UnusableError
from nbmem.data.files import AUDIO, VIDEOS, usable
from nbmem.data.sources import find_rows, listed_once
from nbmem.data.text import note
from nbmem.errors import InputError

LONGEST_PAUSE_S = 5.0  # A longer gap between neighbours may hold speech that nobody transcribed.
SLACK_S = 1.0  # How far subtitles may overlap, or outlast their recording.
SILENCE = 1e-4  # Of full scale: three steps of 16-bit sound, which dither alone can reach.
CANCELLED = 0.1  # A mix with less than this share of its loudest channel's energy has lost the speech.
NEAR_START_S = 60.0
_UNINDEXED = (".mp3", ".aac")  # To find a time in these, a decoder goes through all that comes before it.
_UNSPACED = "[\u0e00-\u0eff\u3000-\u30ff\u4e00-\u9fff\uff00-\uffef]"  # Thai, Lao, Japanese and Chinese.


def read_audio(path: str, *, min_s: float, max_s: float, keep_silent: bool = False) -> Listing:
    """With `keep_silent`, a transcript that is there but empty gives an example with no text."""
    listing = listed_once(_list_audio, path, min_s, max_s, keep_silent)
    return usable(listing, path, "audio files (such as WAV, FLAC, MP3, OGG or M4A)")


def _list_audio(found: Path, min_s: float, max_s: float, keep_silent: bool) -> Listing:
    by_file = defaultdict(list)
    for row in find_rows(found, (*AUDIO, *VIDEOS), NAMES):
        by_file[row.file].append(row)
    listing = Listing()
    for file, rows in by_file.items():
        try:
            clips = list(_clips(file, rows, max_s, keep_silent))
        except UnusableError as error:
            clips = [error.skipped]
        for clip in clips:
            if isinstance(clip, Skipped):
                listing.skipped.append(clip)
            elif reason := _wrong_length(clip, min_s, max_s):
                listing.skipped.append(Skipped(file, reason))
            else:
                listing.examples.append(clip)
    return listing


def audio_example(file: str) -> Clip:
    file = str(Path(file).expanduser().absolute())
    return Clip(file, duration_s=_duration_s(file))


def load_audio(example: Example, sample_rate: int) -> np.ndarray:
    """Float32, with the channels mixed to one."""
    file = example.file
    if example.start_s > NEAR_START_S and file.lower().endswith(_UNINDEXED):
        with suppress(InputError, OSError):  # Without room for the copy, the original is only slower.
            file = _indexed(file)
    if (sound := _open(file)) is not None:
        with sound, suppress(soundfile.LibsndfileError):  # ffmpeg reads past damage that stops libsndfile.
            sound.seek(round(example.start_s * sound.samplerate))
            channels = sound.read(round(example.duration_s * sound.samplerate) or -1, "float32", always_2d=True)
            return soxr.resample(_mixed(channels), sound.samplerate, sample_rate)
    lead_s = min(example.start_s, 0.5)  # Lossy decoders need what came just before.
    length = ["-t", f"{lead_s + example.duration_s:.6f}"] if example.duration_s else []
    filters = f"aresample={sample_rate}:first_pts=0:rematrix_maxval=1,aformat=channel_layouts=mono|stereo"
    output = ["-map", "0:a:0", *length, "-af", filters, "-c:a", "pcm_f32be", "-f", "au"]  # AU need state no length.
    raw = ffmpeg.run(file, *output, start_s=example.start_s - lead_s)
    channels = soundfile.read(io.BytesIO(raw), dtype="float32", always_2d=True)[0][round(lead_s * sample_rate) :]
    return _mixed(channels[: round(example.duration_s * sample_rate) or None])


def _mixed(channels: np.ndarray) -> np.ndarray:
    """Their mean or, where they cancel, as they do when one is wired the wrong way round, the loudest."""
    channels = np.nan_to_num(channels, posinf=1, neginf=-1)
    mean, energies = channels.mean(axis=1), np.square(channels).sum(axis=0)
    return channels[:, energies.argmax()].copy() if np.square(mean).sum() < CANCELLED * energies.max() else mean


def _indexed(file: str) -> str:
    """The same packets in a container that has an index, made once in the cache."""

    def copy(folder: Path) -> None:
        ffmpeg.run(file, "-map", "0:a:0", "-c", "copy", to=f"file:{folder / 'indexed.mov'}")

    stat = Path(file).stat()
    return str(unpacked((file, stat.st_size, stat.st_mtime_ns), copy) / "indexed.mov")


def _open(file: str) -> soundfile.SoundFile | None:
    """None for what is left to ffmpeg: other formats, and an MP3 that states no length, which libsndfile guesses."""
    try:
        with Path(file).open("rb") as stream:
            start = stream.read(10)
            if start.startswith(b"ID3"):
                stream.seek(10 + sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:]))))
            if start.startswith((b"ID3", b"\xff")) and not re.search(b"Xing|Info", stream.read(64)):
                return None
        if not start:
            raise UnusableError(file, "is empty")
        return soundfile.SoundFile(os.fsencode(file))
    except OSError as error:
        raise UnusableError(file, f"cannot be opened ({error.strerror})") from error
    except soundfile.LibsndfileError:
        return None


def _duration_s(file: str) -> float:
    if (sound := _open(file)) is None:
        duration_s = max((end_s for _, end_s in ffmpeg.timeline(file, "0:a:0")), default=0.0)
    else:
        with sound:
            duration_s = sound.frames / sound.samplerate
            if sound.frames and _is_cut_off(sound):
                raise UnusableError(file, "ends earlier than its header says: copy it again")
    if duration_s <= 0:
        raise UnusableError(file, "is empty")
    ffmpeg.check_duration(file, duration_s)
    return duration_s


def _is_silent(file: str) -> bool:
    """It stops at the first sound, so that only a silent file is read to its end."""
    if (sound := _open(file)) is not None:
        with sound, suppress(soundfile.LibsndfileError):
            return not any((np.abs(block) > SILENCE).any() for block in sound.blocks(8192, dtype="float32"))
    trim = f"silenceremove=start_periods=1:start_threshold={SILENCE}:detection=peak"
    return not ffmpeg.run(file, "-map", "0:a:0", "-af", trim, "-frames:a", "1", "-f", "u8")


def _is_cut_off(sound: soundfile.SoundFile) -> bool:
    if sound.format in ("WAV", "WAVEX"):
        sizes = re.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)
        # Programs that stream a WAV state the largest size that there is.
        return sizes is not None and int(sizes[2]) + 1024 < int(sizes[1]) < 2**31 - 2**16
    try:
        sound.seek(max(0, sound.frames - 2048))
        return not len(sound.read(1))
    except soundfile.LibsndfileError:
        return True


def _clips(file: str, rows: list[Row], max_s: float, keep_silent: bool) -> Iterator[Example | Skipped]:
    usable_rows = [row for row in rows if not row.problem and (row.text or row.parts or (keep_silent and row.is_blank))]
    duration_s = _duration_s(file) if usable_rows else 0.0
    # A record with timed parts stays one clip if it can, and is cut at them if it must.
    rows = [
        part
        for row in rows
        for part in (row.parts if row.parts and not row.problem and (duration_s > max_s or not row.text) else [row])
    ]
    for row in rows:
        row.file = file
        if not row.text and not row.problem and not (keep_silent and row.is_blank):
            missing = ": it is empty, as for silence" if row.is_blank else ", in a metadata.csv or in a .txt beside it"
            row.problem = f"has no transcript{_during(*row.span_s) if row.span_s else missing}"
    if any(row.text and not row.problem for row in rows) and _is_silent(file):
        raise UnusableError(file, "is silent, but has a transcript: record or convert it again")
    yield from (Skipped(file, row.problem) for row in rows if row.problem)
    if not usable_rows:
        return
    if file.lower().endswith(VIDEOS) and len(ffmpeg.streams(file, "Audio")) > 1:
        note(file, "of several sound tracks, only the first is used.")
    start_s, end_s = rows[0].span_s or (0, 0)
    if len(rows) == 1 and start_s > 0.05 and abs(end_s - start_s - duration_s) < 0.05:
        rows[0].span_s = None  # The times are those of the recording that this clip was already cut from.
    whole = [row for row in rows if not row.span_s and not row.problem]
    if len({row.text for row in whole}) > 1:
        yield Skipped(file, "is listed with different transcripts: keep one, or add start and end columns")
    else:
        yield from (_example(row, duration_s=duration_s, segments=_segments(row, duration_s)) for row in whole)
    yield from _cut(file, rows, duration_s, max_s)


def _segments(row: Row, duration_s: float) -> tuple[tuple[float, float, str], ...]:
    """Those of a whole clip, if they are in order and say the same as its text."""
    timed = [(*part.span_s, part.text) for part in row.parts if part.span_s and part.span_s[0] < duration_s]
    if "".join(text for *_, text in timed).replace(" ", "") != row.text.replace(" ", "") or timed != sorted(timed):
        if row.parts:
            note(row.file, "the timed parts do not add up to the text, so their times are not used.")
        return ()
    return tuple((start_s, min(end_s, duration_s), text) for start_s, end_s, text in timed if text)


def _cut(file: str, rows: list[Row], duration_s: float, max_s: float) -> Iterator[Example | Skipped]:
    """Neighbours by one speaker, merged. No clip spans a row that was skipped, whose speech would have no text."""
    timed, end_s = [], 0.0
    for row in rows:
        if row.span_s or row.problem:
            start_s, end_s = row.span_s or (end_s - 1e-6, end_s)
            timed.append((start_s, end_s, row))
    run: list[tuple[float, float, Row]] = []
    for start_s, end_s, row in sorted(timed, key=lambda part: part[0]):
        outside = start_s >= duration_s or duration_s + SLACK_S < end_s < math.inf
        if outside and not row.problem:
            yield Skipped(
                file, f"lasts {duration_s:.2f} s, but has a text{_during(start_s, end_s)}: times are in seconds"
            )
        end_s = min(end_s, duration_s)
        if run:
            last_end_s, last = run[-1][1:]
            adjoins = -SLACK_S <= start_s - last_end_s <= LONGEST_PAUSE_S and end_s > last_end_s
            if (
                row.problem
                or outside
                or not adjoins
                or (row.speaker, row.language, row.task) != (last.speaker, last.language, last.task)
                or not (row.text and last.text)
                or round(end_s - run[0][0], 6) > max_s
            ):
                yield _merge(file, run)
                run = []
        if not row.problem and not outside:
            run.append((max(start_s, run[-1][1]) if run else start_s, end_s, row))
    if run:
        yield _merge(file, run)


def _merge(file: str, run: list[tuple[float, float, Row]]) -> Clip:
    start_s, _, first = run[0]
    segments = tuple((round(start - start_s, 6), round(end - start_s, 6), row.text) for start, end, row in run)
    text = join_texts(text for _, _, text in segments)
    clip = _example(first, start_s=start_s, duration_s=segments[-1][1], segments=segments if text else ())
    return replace(clip, text=text)


def join_texts(texts: Iterable[str]) -> str:
    """With a space between them, unless their script has none."""
    return re.sub(f"(?<={_UNSPACED})\n(?={_UNSPACED})", "", "\n".join(texts)).replace("\n", " ")


def _example(row: Row, **where: Any) -> Clip:
    return Clip(row.file, row.text, speaker=row.speaker, language=row.language, task=row.task, **where)


def _wrong_length(clip: Example, min_s: float, max_s: float) -> str:
    lasts = f"lasts {clip.duration_s:.2f} s"
    if clip.segments:
        lasts = f"has a text{_during(clip.start_s, clip.start_s + clip.duration_s)} that {lasts}"
    if clip.duration_s > max_s:
        fix = "split that text" if clip.segments else "cut it, or add subtitles or start and end columns"
        return f"{lasts}, which is too long for this model's {max_s:g} s: {fix}"
    return f"{lasts}, which is too short for this model's {min_s:g} s" if clip.duration_s < min_s else ""


def _during(start_s: float, end_s: float) -> str:
    return f" from {start_s:.2f} to {end_s:.2f} s"
