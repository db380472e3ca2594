"""Reads the rows of a JSON or JSON Lines file.

JSON Lines are streamed, and a broken line costs only its own row. pandas and pyarrow refuse the whole file for one, and
give each column one type, which turns the transcript 1.50 into 1.5.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from nbmem.data.decoding import TextFile
from nbmem.data.examples import UnusableError
from nbmem.data.suffixes import is_media_name

NumberedRows = Iterable[tuple[int, dict[str, Any] | None]]  # None stands for a line that is not valid JSON.


class WrittenFloat(float):
    """A JSON number that `str` gives back as it was written."""

    __slots__ = ("_written",)

    def __init__(self, written: str) -> None:
        self._written = written

    def __str__(self) -> str:
        return self._written


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, parse_constant=lambda _: None, strict=False)
# Strings are matched too, so that what only looks like one of these inside a string is kept.
_STRING_OR_SLIP = re.compile(r'("(?:[^"\\]++|\\.)*+")|^[ \t]*(?://|#|```).*|,(?=\s*+[]}])', re.MULTILINE)


def _decode(text: str) -> Any:
    """Decode JSON, with the slips of a file that was edited by hand: lines of comment, and a comma at a list's end."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        with suppress(json.JSONDecodeError):
            return _DECODER.decode(_STRING_OR_SLIP.sub(lambda found: found[1] or "", text))
        raise error


def _is_blank(line: str) -> bool:
    """Return whether a line holds no data: nothing, a comment, or the ``` around copied code."""
    return not line or line.isspace() or line.lstrip().startswith(("//", "#", "```"))


def looks_like_json(file: TextFile) -> bool:
    """Return whether the file begins with an object, or with an array of objects."""
    return bool(re.match(r'(```\w*)?\s*+(\[\s*+)?\{\s*"', next(file.blocks())))


def row_reader(file: TextFile, lists_files: bool) -> Callable[[], NumberedRows]:
    """Return a function that gives the file's rows, each time that it is called.

    In a list of files, a row is about one file: a lone object is one row, and a lone string is the file's name.
    """
    if not _is_json_lines(file):
        text = file.read()
        try:
            document = _decode(text)
        except (ValueError, RecursionError) as error:
            has_whole_lines = re.search(r"^[ \t]*(\{.*\}|\[\s*\{.*\}\s*\]),?[ \t]*$", text, re.MULTILINE)
            if not has_whole_lines:
                raise UnusableError(file.path, f"is not valid JSON ({error})") from error
        else:
            values = _values_in(document, lists_files)
            return lambda: ((number, _as_row(value, lists_files)) for number, value in enumerate(values, 1))
    return lambda: _line_rows(file, lists_files)


def _is_json_lines(file: TextFile) -> bool:
    """Return whether the first line is a whole value, and more follows."""
    lines = (line for line in file.lines() if not _is_blank(line))
    first = next(lines, "")
    if next(lines, None) is None:
        return False
    try:
        _decode(first)
    except (ValueError, RecursionError):
        return False
    return True


def _line_rows(file: TextFile, lists_files: bool) -> Iterator[tuple[int, dict[str, Any] | None]]:
    for number, line in enumerate(file.lines(), 1):
        if _is_blank(line) or not line.strip("[] \t"):  # An array may be written a row to a line.
            continue
        try:
            value = _decode(line.rstrip(", \t"))
        except (ValueError, RecursionError):
            yield number, None
        else:
            yield number, _as_row(value, lists_files)


def _as_row(value: Any, lists_files: bool) -> dict[str, Any]:
    """Return a JSON value as a row. A value that is no object becomes one cell, with the likeliest column name."""
    if isinstance(value, dict):
        return value
    if lists_files:
        return {"file": value}
    if isinstance(value, list):
        return {"messages": value}
    return {"text": value}


def _values_in(document: Any, lists_files: bool) -> list[Any]:
    """Return the rows of a document: an array, or an object that holds them in one of several ways."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or not document:
        return [document]
    if lists_files and _is_coco(document):
        return _coco_rows(document)
    # {"a.wav": "its text"}, or an object in place of the text. kohya's metadata names its files without their endings.
    is_kohyas = lists_files and all(isinstance(said, dict) and "caption" in said for said in document.values())
    if is_kohyas or all(is_media_name(name) for name in document):
        return [
            (said if isinstance(said, dict) else {"text": said}) | {"file": name} for name, said in document.items()
        ]
    if all(isinstance(column, dict) and "0" in column for column in document.values()):  # By column, as pandas writes.
        numbers = next(iter(document.values()))
        return [{name: column.get(number) for name, column in document.items()} for number in numbers]
    arrays = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(arrays) == 1 and _are_rows(arrays[0], lists_files):  # {"version": 1, "data": [...]}
        return arrays[0]
    return [document]


def _is_coco(document: dict[str, Any]) -> bool:
    """Return whether a document is COCO's: a list of pictures, and a list of captions that refer to them by id."""

    def all_have(name: str, keys: set[str]) -> bool:
        objects = document.get(name)
        return isinstance(objects, list) and all(isinstance(one, dict) and keys <= one.keys() for one in objects)

    return all_have("images", {"id", "file_name"}) and all_have("annotations", {"image_id", "caption"})


def _coco_rows(document: dict[str, Any]) -> list[dict[str, Any]]:
    captions = defaultdict(list)
    for annotation in document["annotations"]:
        captions[str(annotation["image_id"])].append(annotation["caption"])
    return [image | {"captions": captions[str(image["id"])]} for image in document["images"]]


def _are_rows(objects: list[dict[str, Any]], lists_files: bool) -> bool:
    """Return whether these are a table's rows, and not the parts of one row: its messages, or its timed texts."""
    if lists_files:
        return any(is_media_name(value) for value in objects[0].values())
    return not {"role", "from"} & objects[0].keys()
