"""Turns the bytes of a user's text file into text.

A file with a byte order mark, or one that is valid UTF-8, is Unicode. Any other is read as the setting `encoding` says,
or else as chardetng, the detector of Firefox, finds it to be. Every kind of line end becomes a newline.

A file is read a block at a time, so that a caller who takes it by lines or by blocks never holds all of it.
"""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import chardetng_py

from nbmem.data.examples import UnusableError
from nbmem.data.source import Reading
from nbmem.units import GIB, MIB, format_bytes

MOST_TEXT_BYTES = 2 * GIB
MOST_CAPTION_BYTES = MIB
BLOCK_BYTES = MIB
SAMPLE_BYTES = 256 * 1024  # The most bytes of non-ASCII lines that the detector is given. It needs far fewer.
SAMPLED_CAPTIONS = 500
SENTENCE_BYTES = 12  # A caption of this length is long enough to have its encoding detected on its own.
# Bytes of another encoding are valid UTF-8 by chance only in a few short lines. A larger share is UTF-8 itself.
MIXED_SHARE = 0.25
# UTF-32's marks come first, because one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The detector names encodings as the web does. There, these names stand for the larger sets that Windows writes.
_CODECS = {"shift_jis": "cp932", "euc-kr": "cp949", "big5": "big5hkscs"}
_LINE_END = re.compile(r"(?<!\r)\r*\n|\r")  # A file that was written twice on Windows ends its lines in \r\r\n.
_CURE = "save it as UTF-8, or set `encoding` (such as gbk, cp1251 or utf-16-le)"


class TextFile:
    """A text file whose encoding is known, and which can be read any number of times."""

    def __init__(
        self, path: Path, reading: Reading, most_bytes: int = MOST_TEXT_BYTES, *, is_caption: bool = False
    ) -> None:
        """Find the encoding. A caption is too short to tell its own, so those in its folder are judged together."""
        self.path = path
        try:
            if path.stat().st_size > most_bytes:
                raise UnusableError(path, f"is larger than the limit of {format_bytes(most_bytes)}")
            self.encoding = _unicode_encoding(path) or _other_encoding(path, reading, is_caption)
        except OSError as error:
            raise UnusableError(path, f"cannot be opened ({error.strerror})") from error

    def blocks(self) -> Iterator[str]:
        """Yield the text in pieces of about a mebibyte, which may end anywhere."""
        held = ""
        for decoded in _decode(self.path, self.encoding):
            block = held + decoded.replace("\ufeff", "")
            # The next block may go on with a line end, and zeros at the very end of a file are padding.
            whole = block.rstrip("\r\0")
            held = block[len(whole) :]
            yield _with_newlines(whole)
        yield _with_newlines(held.rstrip("\0"))

    def lines(self) -> Iterator[str]:
        """Yield each line, without its newline."""
        unfinished: list[str] = []
        for block in self.blocks():
            *finished, rest = block.split("\n")
            if finished:
                finished[0] = "".join([*unfinished, finished[0]])
                unfinished.clear()
                yield from finished
            unfinished.append(rest)
        yield "".join(unfinished)

    def read(self) -> str:
        """Return the whole text."""
        return "".join(self.blocks())


def _with_newlines(text: str) -> str:
    return _LINE_END.sub("\n", text) if "\r" in text else text


def _decode(path: Path, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    with path.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            yield decoder.decode(block)
    yield decoder.decode(b"", final=True)


def _is_encoded_in(path: Path, encoding: str) -> bool:
    characters = 0
    zeros = 0
    try:
        for block in _decode(path, encoding):
            characters += len(block)
            zeros += block.rstrip("\0").count("\0")
    except UnicodeError:
        return False
    return zeros <= characters / 10  # More zeros mean UTF-16 without a byte order mark.


def _unicode_encoding(path: Path) -> str | None:
    """Return the encoding that the file's mark names, or UTF-8 if the file is valid in that."""
    with path.open("rb") as stream:
        start = stream.read(4)
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            if not _is_encoded_in(path, encoding):
                raise UnusableError(path, f"begins as {encoding}, but is damaged: save it as UTF-8")
            return encoding
    return "utf-8" if _is_encoded_in(path, "utf-8") else None


def _other_encoding(path: Path, reading: Reading, is_caption: bool) -> str:
    """Return the encoding of a file that is not Unicode, and note it with a word of the file."""
    lines = _lines_beyond_ascii(path)
    if reading.encoding:
        encoding = reading.encoding
    elif reading.is_legacy:
        encoding = "cp1252"
    elif is_caption:
        encoding = _encoding_of_caption(path, reading)
    else:
        encoding = detect(lines)
    if not reading.encoding and _has_utf8_lines(lines, encoding):
        raise UnusableError(path, f"has lines in UTF-8 and lines in another encoding: {_CURE}", setting="encoding")
    if not _is_encoded_in(path, encoding):
        raise UnusableError(path, f"is neither UTF-8 nor {encoding}: {_CURE}", setting="encoding")
    reading.last_encoding = encoding
    word = re.search(r"\w{0,15}[^\x00-\x7f]\w{0,15}", next(_decode(path, encoding)))
    reading.note(path, f"not UTF-8, so read as {encoding}.", word[0] if word else "")
    return encoding


def detect(lines: Iterable[bytes]) -> str:
    """Return Python's name for the encoding of lines that are not UTF-8."""
    name = chardetng_py.detect(b"\n".join(lines) + b"\n").lower()
    return codecs.lookup(_CODECS.get(name, name)).name


def _encoding_of_caption(path: Path, reading: Reading) -> str:
    """Return the encoding of the captions in its folder, taken together, as one alone is often too short to tell."""
    folder = path.parent
    if folder not in reading.caption_encodings:
        alike = (file for file in sorted(folder.iterdir()) if file.suffix == path.suffix and file.is_file())
        others = itertools.islice((file for file in alike if not _is_encoded_in(file, "utf-8")), SAMPLED_CAPTIONS)
        captions = [b"\n".join(_lines_beyond_ascii(file)) for file in others]
        together = detect(captions)
        # If most longer captions disagree, the files come from several machines, and each is detected on its own.
        sentences = [caption for caption in captions if len(caption) >= SENTENCE_BYTES]
        agreeing = [caption for caption in sentences if detect([caption]) == together]
        is_shared = not sentences or len(agreeing) > len(sentences) / 2
        reading.caption_encodings[folder] = together if is_shared else None
    return reading.caption_encodings[folder] or detect(_lines_beyond_ascii(path))


def _lines_beyond_ascii(path: Path) -> list[bytes]:
    """Return a file's first lines that tell anything about its encoding."""
    lines = []
    size_bytes = 0
    with path.open("rb") as stream:
        while size_bytes < SAMPLE_BYTES and (line := stream.readline()):
            if not line.isascii():
                lines += line.splitlines()
                size_bytes += len(line)
    return lines


def _has_utf8_lines(lines: list[bytes], encoding: str) -> bool:
    """Return whether some of the lines are UTF-8, as where two files were joined."""
    utf8_bytes = 0
    for line in lines:
        if not line.isascii() and line.decode(errors="ignore").encode() == line:
            utf8_bytes += len(line)
    if encoding == "cp1252":  # Western words are never valid UTF-8 by chance.
        return utf8_bytes > 0
    return utf8_bytes > MIXED_SHARE * sum(len(line) for line in lines)
