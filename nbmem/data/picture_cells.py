"""Finds the pictures in the cells of a table: in a column of their own, or among the parts of a message.

A picture is the name of a file, or is held in the cell itself: as bytes in Parquet, or as base64 in JSON. One that is
held is written to the cache, so that from here on every picture is a file.
"""

import base64
import binascii
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbmem.data import parquet, suffixes
from nbmem.data.archives import unpacked as unpacked_once
from nbmem.data.cells import BadRow, unpacked
from nbmem.data.conversations import PICTURE_MARK
from nbmem.data.examples import UnusableError
from nbmem.data.finder import Finder
from nbmem.data.messages import Message, as_messages
from nbmem.data.tables import is_empty
from nbmem.files import atomic_write, writing_to
from nbmem.places import cache_folder

PICTURE_SUFFIXES = (*suffixes.IMAGES, ".gif")
PARQUET_PICTURE_ROWS = 16  # So many rows of pictures are in RAM at once.
_PART_TYPES = ("image", "image_url", "input_image")
# The keys under which a part, or a cell that is an object, holds its picture. `datasets` writes bytes and a path.
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "base64", "source", "data")
_MESSAGE_KEYS = ("images", "image")  # A message's own list of pictures, as Ollama writes it.
_CONTENT_KEYS = ("content", "value", "text")
_SUFFIX_BY_START = {
    rb"\x89PNG": ".png",
    rb"\xff\xd8": ".jpg",
    rb"RIFF....WEBP": ".webp",
    rb"GIF8": ".gif",
    rb"BM": ".bmp",
    rb"II\*\0|MM\0\*": ".tif",
    rb"....ftypavi": ".avif",
    rb"....ftyp(hei|mif)": ".heic",
}
# A data URI, or the base64 of a PNG, a JPEG or a WebP.
_BASE64 = re.compile(r"data:image/[\w.+-]+;base64,|(?=(iVBORw0KGgo|/9j/|UklGR)[\w+/]{40})")
_WEB_ADDRESS = re.compile(r"https?://", re.IGNORECASE)


def sources_in(cell: Any) -> list[str | bytes]:
    """Return the name or the content of each picture in a cell that holds none, one, or a list."""
    cell = unpacked(cell)
    if isinstance(cell, list):
        return [source for item in cell for source in sources_in(item)]
    if isinstance(cell, dict):
        return next((sources_in(cell[key]) for key in _SOURCE_KEYS if not is_empty(cell.get(key))), [])
    if is_empty(cell):
        return []
    return [cell if isinstance(cell, bytes) else str(cell).strip()]


def is_picture(source: str | bytes) -> bool:
    """Return whether this is a picture's content, or is named as a picture's file is."""
    if isinstance(source, bytes):
        return bool(_suffix_of(source))
    return bool(_BASE64.match(source)) or source.partition("?")[0].lower().endswith(PICTURE_SUFFIXES)


def file_of(source: str | bytes, finder: Finder) -> str:
    """Return the file of a picture, or raise a BadRow."""
    if isinstance(source, bytes):
        return _cached(source)
    encoded = _BASE64.match(source)
    if encoded:
        try:
            return _cached(base64.b64decode(source[encoded.end() :]))
        except (binascii.Error, ValueError):
            raise BadRow("has a picture whose base64 is damaged") from None
    if _WEB_ADDRESS.match(source):
        raise BadRow(f"has a picture at {source[:80]}, which nbmem does not download: save it, and list the file")
    try:
        return finder.find(source.removeprefix("file://"))[0]
    except UnusableError as error:
        raise BadRow(f"has the picture {source[:200]}, which {error.skipped.reason}") from None


def with_marks(cell: Any, mark_for: Callable[[str | bytes], str]) -> list[Message] | None:
    """Return a cell's messages with a text in place of each picture, or None if it holds no messages with pictures.

    `mark_for` gives that text. A part that only says where a picture belongs, as in TRL's sets, becomes `PICTURE_MARK`.
    """
    if not isinstance(cell, list | dict) and not (isinstance(cell, str) and "image" in cell):
        return None
    messages = as_messages(cell)
    marked = [_message_with_marks(message, mark_for) for message in messages]
    return marked if marked != messages else None


def _message_with_marks(message: Message, mark_for: Callable[[str | bytes], str]) -> Message:
    key = next((key for key in _CONTENT_KEYS if key in message), "content")
    content = message.get(key, "")
    listed = [source for name in _MESSAGE_KEYS for source in sources_in(message.get(name))]
    parts = content if isinstance(content, list) else [content]
    if not listed and not any(map(_is_picture_part, parts)):
        return message
    texts = [_text_part(mark_for(source)) for source in listed]
    for part in parts:
        if _is_picture_part(part):
            texts.append(_text_part("".join(map(mark_for, sources_in(part))) or PICTURE_MARK))
        elif isinstance(part, dict):
            texts.append({"type": "text"} | part)
        else:
            texts.append(_text_part(part))
    return {name: value for name, value in message.items() if name not in _MESSAGE_KEYS} | {key: texts}


def _is_picture_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in _PART_TYPES or list(part) == ["image"]  # Qwen's own examples give no type.


def _text_part(text: Any) -> dict[str, Any]:
    return {"type": "text", "text": text}


# Pictures that a table holds itself.


def with_pictures_as_files(file: Path) -> Path:
    """Return a table that names its pictures: the file itself or, if it is Parquet that holds them, a copy in JSON.

    A table is read several times, and a sample of each column stays in RAM. Neither should carry the pictures along.
    """
    if file.suffix.lower() != ".parquet":
        return file
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            if "binary" not in str(pyarrow.parquet.read_schema(stream).types):
                return file
        status = file.stat()
        name = f"{file.stem}.jsonl"
        identity = "pictures", str(file), status.st_size, status.st_mtime_ns
        rows = parquet.read_rows(file, PARQUET_PICTURE_ROWS)
        return unpacked_once(identity, lambda folder: _write_rows(rows, file.parent, folder / name)) / name
    except (OSError, pyarrow.ArrowException) as error:
        raise UnusableError(file, f"cannot be read as Parquet ({error}): save it as CSV") from error


def _write_rows(rows: Iterator[dict[str, Any]], home: Path, to: Path) -> None:
    """Write the rows as JSON Lines, and their pictures as files beside that. `home` is where names count from."""

    def named(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
            return named(value["bytes"]) if value["bytes"] or not value["path"] else str(home / value["path"])
        if isinstance(value, dict):
            return {key: named(item) for key, item in value.items()}
        if isinstance(value, list):
            return [named(item) for item in value]
        if isinstance(value, bytes):
            file = to.with_name(_name_for(value))
            file.write_bytes(value)
            return file.name
        return value

    with to.open("w") as lines:
        for row in rows:
            print(json.dumps(named(row), default=str), file=lines)


def _cached(content: bytes) -> str:
    file = cache_folder("pictures") / _name_for(content)
    if not file.exists():
        with writing_to(file.parent), atomic_write(file, shared=True) as partial:
            partial.write_bytes(content)
    return str(file)


def _name_for(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32] + (_suffix_of(content) or ".bin")


def _suffix_of(content: bytes) -> str:
    return next((suffix for start, suffix in _SUFFIX_BY_START.items() if re.match(start, content, re.DOTALL)), "")
