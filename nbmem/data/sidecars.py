"""Finds and reads sidecars: the captions, transcripts and subtitles that share a media file's name."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from nbmem.data.decoding import MOST_CAPTION_BYTES, MOST_TEXT_BYTES, TextFile
from nbmem.data.examples import UnusableError
from nbmem.data.files import fold
from nbmem.data.kaldi import read_stm
from nbmem.data.lists import read_json_beside
from nbmem.data.rows import Row, make_row, tidy
from nbmem.data.source import Reading
from nbmem.data.subtitles import find_cues
from nbmem.data.suffixes import SUBTITLES

CAPTIONS = (".txt", ".caption", ".lab", ".normalized.txt")


class Sidecars:
    """Finds sidecars, and lists each folder once to do so. With `is_timed`, they may be subtitles or Whisper's JSON."""

    def __init__(self, reading: Reading, *, is_timed: bool = False) -> None:
        self._reading = reading
        self._is_timed = is_timed
        self._endings: tuple[str, ...] = (*SUBTITLES, *CAPTIONS) if is_timed else CAPTIONS  # Preferred first.
        if is_timed and not reading.is_legacy:
            self._endings += (".stm",)
        self._names_by_folder: dict[Path, dict[str, list[str]]] = {}

    def has_text(self, file: str) -> bool:
        """Return whether a caption or subtitles stand beside a file."""
        return bool(self._find(Path(file), self._endings))

    def has_caption(self, row: Row) -> bool:
        """Return whether a row has a text, from its list or beside its file."""
        is_there = os.path.isfile(row.file)  # noqa: PTH113 (pathlib's raises on a name that is too long)
        return bool(row.text) or (is_there and self.has_text(row.file))

    def read(self, row: Row) -> list[Row]:
        """Return the row with the text that stands beside its file, or a row for each timed piece of that."""
        endings = (*self._endings, ".json") if self._is_timed else self._endings
        files = self._find(Path(row.file), endings)
        if not files:
            return [row]
        if len(files) > 1:
            return [replace(row, problem=f"has both {files[0].name} and {files[1].name}: keep one")]
        try:
            return self._rows(files[0], row)
        except UnusableError as error:
            return [replace(row, problem=f"has its text in {files[0].name}, which {error.skipped.reason}")]

    def _find(self, file: Path, endings: tuple[str, ...]) -> list[Path]:
        names = self._names_in(file.parent)
        for ending in endings:
            for stem in (file.name, file.stem):
                found = names.get(fold(stem) + ending, [])
                if stem + ending in found:
                    return [file.parent / (stem + ending)]
                if found:
                    return [file.parent / name for name in found]
        return []

    def _names_in(self, folder: Path) -> dict[str, list[str]]:
        """Return a folder's names by their folded form. `talk.en.vtt` is also found as `talk.vtt`."""
        if folder not in self._names_by_folder:
            names = defaultdict(list)
            for file in sorted(folder.iterdir()):
                folded = fold(file.name)
                names[folded].append(file.name)
                with_language = re.fullmatch(r"(.+)\.[a-z]{2,3}(?:-\w+)?(\.srt|\.vtt)", folded)
                if with_language:
                    names[with_language[1] + with_language[2]].append(file.name)
            self._names_by_folder[folder] = names
        return self._names_by_folder[folder]

    def _rows(self, file: Path, row: Row) -> list[Row]:
        suffix = file.suffix.lower()
        if suffix == ".json":
            return read_json_beside(file, self._reading, row.file)
        if suffix == ".stm":
            utterances = read_stm(file, self._reading)
            if len({one.file for one in utterances}) != 1:
                raise UnusableError(file, "is not about one recording: give its path as the data")
            return [replace(one, file=row.file) for one in utterances]
        is_caption = suffix not in SUBTITLES
        most_bytes = MOST_CAPTION_BYTES if is_caption else MOST_TEXT_BYTES
        text = TextFile(file, self._reading, most_bytes, is_caption=is_caption).read()
        cues = find_cues(text) if self._is_timed else []
        if is_caption and not cues:
            lines = tuple(tidy(line) for line in text.split("\n"))
            return [replace(row, text=tidy(text), is_blank=not any(lines), lines=lines)]
        pieces = [make_row({"start": start, "end": end, "text": words}) for start, end, words in cues]
        rows = [replace(row, text=one.text, span_s=one.span_s, problem=one.problem) for one in pieces if one.text]
        if not rows:
            raise UnusableError(file, "holds no subtitles")
        return rows
