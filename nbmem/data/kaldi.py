"""Reads Kaldi's data folder: `wav.scp` and `text`, and `segments` and `utt2spk` if it has them, joined by key.

It also reads NIST's STM files, in which Kaldi's recipes get many of their transcripts.
"""

import re
from pathlib import Path

from nbmem.data.channels import FROM_ONE, FROM_ZERO
from nbmem.data.decoding import TextFile
from nbmem.data.examples import UnusableError
from nbmem.data.rows import LEFT_OUT, Row, make_row, without_codes
from nbmem.data.source import Reading

_STM_LINE = re.compile(
    r"(?P<file>\S+)\s+(?P<channel>\S+)\s+(?P<speaker>\S+)\s+(?P<start>[\d.]+)\s+(?P<end>[\d.]+)"
    r"\s*(?:<[^<>\s]*,[^<>\s]*>|<[oO]>)?(?P<text>.*)"  # Labels such as <o,f0,male> may stand before the text.
)


def is_kaldi(file: Path) -> bool:
    """Return whether a file is the `wav.scp` or the `text` of a Kaldi data folder."""
    return file.name in ("wav.scp", "text") and file.with_name("wav.scp").exists()


def read_rows(folder: Path, reading: Reading) -> list[Row]:
    """Return a row for each utterance. A command in `wav.scp` is never run."""
    files = _read_pairs(folder / "wav.scp", reading)
    texts = _read_pairs(folder / "text", reading)
    segments = _read_pairs(folder / "segments", reading) if (folder / "segments").is_file() else {}
    speakers = _read_pairs(folder / "utt2spk", reading) if (folder / "utt2spk").is_file() else {}
    rows = []
    for key in (segments or files) | texts:
        recording, *span = segments.get(key, "").split() or [key]
        cells = {"file": files.get(recording, key).strip('"'), "speaker": speakers.get(key, "")}
        cells |= dict(zip(("start", "end", "channel"), span[:2] if reading.is_legacy else span, strict=False))
        if key in texts:
            cells["text"] = texts[key]
        row = make_row(cells)
        row.channel = FROM_ZERO.get(row.channel, row.channel)
        if recording not in files:
            row.problem = "is not in wav.scp"
        elif row.file.endswith("|"):
            row = Row(key, problem="is a command in wav.scp, and nbmem runs none: give the audio file's path")
        rows.append(row)
    return rows


def read_stm(file: Path, reading: Reading) -> list[Row]:
    """Return a row for each line of an STM file: a recording, its channel, the speaker, two times and the text."""
    rows = []
    for number, line in enumerate(TextFile(file, reading).lines(), 1):
        if not line.strip() or line.startswith(";;"):
            continue
        cells = _STM_LINE.fullmatch(line.strip())
        if cells is None:
            raise UnusableError(file, f"is not in the STM format in line {number}")
        row = make_row(cells.groupdict())
        row.channel = FROM_ONE.get(row.channel, row.channel)
        if row.text.lower() == "ignore_time_segment_in_scoring":
            row.problem = LEFT_OUT
        rows.append(row)
    return rows


def _read_pairs(file: Path, reading: Reading) -> dict[str, str]:
    """Return the rest of each line, by its first word."""
    values: dict[str, str] = {}
    for line in TextFile(file, reading).lines():
        words = without_codes(line.replace("\t", " ")).split(maxsplit=1)
        if not words:
            continue
        key, *rest = words
        value = "".join(rest).strip()
        if values.setdefault(key, value) != value:
            raise UnusableError(file, f"has two different lines for {key}: keep one")
    return values
