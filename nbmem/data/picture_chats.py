"""Reads the data of a model that reads pictures: tables of conversations, or pictures with an answer beside each.

Data without any picture is left to the reader of texts, so such a model reads it exactly as any other language model.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nbmem.data import suffixes
from nbmem.data.cells import clean
from nbmem.data.chats import files_to_read, read_chats
from nbmem.data.conversations import ASSISTANT, PICTURE_MARK, USER, Turn
from nbmem.data.decoding import MOST_TEXT_BYTES, TextFile
from nbmem.data.examples import Listing, UnusableError, usable
from nbmem.data.files import fold
from nbmem.data.illustrated import Illustrated
from nbmem.data.kinds import Kind
from nbmem.data.listings import run_reader
from nbmem.data.locating import locate
from nbmem.data.picture_cells import PICTURE_SUFFIXES, with_pictures_as_files
from nbmem.data.picture_tables import DEFAULT_QUESTION, PictureTable, default_question_note
from nbmem.data.source import DataSource, Reading
from nbmem.data.text_tables import NamedColumns
from nbmem.errors import InputError

ANSWER_SUFFIXES = (".txt", ".gt.txt", ".md", ".tex", ".json", ".caption")  # The preferred one first.
_PICTURE_NAME = re.compile("|".join(map(re.escape, PICTURE_SUFFIXES)).encode(), re.IGNORECASE)


class PictureOptions(NamedTuple):
    """The options that say how to read the data."""

    prompt_column: str | None = None
    answer_column: str | None = None
    image_column: str | None = None
    prompt: str | None = None  # The question for data that has none.


class _OnlyText(Exception):
    """The data has no pictures."""


def read_picture_chats(source: DataSource | str, options: PictureOptions) -> Listing:
    """Return the conversations in a file, a folder or a Hugging Face dataset, with their pictures if they have any."""
    source = DataSource.of(source)
    try:
        if source.is_legacy:
            raise _OnlyText
        return usable(run_reader(_list_chats, locate(source, Kind.TEXT), Reading.of(source), (options,)), source)
    except _OnlyText:
        pass
    if options.prompt:
        raise InputError(
            f"`prompt` is the question for each picture, and {source} has none. Remove it.", setting="prompt"
        )
    return read_chats(source, options.prompt_column, options.answer_column)


def _list_chats(found: Path, reading: Reading, options: PictureOptions) -> Listing:
    files = files_to_read(found, reading) if found.is_dir() else [found]
    pictures = [file for file in files if file.name.lower().endswith(PICTURE_SUFFIXES)]
    answers = _answers_beside(pictures, files)
    paired = {*pictures, *answers.values()}
    others = [file for file in files if file not in paired]
    listing = Listing()
    tables = _open_tables(others, reading, options, listing)
    if any(table.has_pictures for table in tables):
        for table in tables:
            table.add_rows(listing)
        return listing
    if not pictures or len(answers) < len(others):  # Documents may have pictures in them, and are still texts.
        if options.image_column:
            raise InputError(
                f"`image_column` has no effect, as {found} holds no table. Remove it.", setting="image_column"
            )
        raise _OnlyText
    for name in ("prompt_column", "answer_column", "image_column"):
        if getattr(options, name):
            raise InputError(f"`{name}` has no effect, as {found} holds no table of pictures. Remove it.", setting=name)
    for file in others:
        reading.note(file, "not read, as it is the answer to no picture.")
    return _list_answered_pictures(pictures, answers, reading, options.prompt)


def _open_tables(
    files: Sequence[Path], reading: Reading, options: PictureOptions, listing: Listing
) -> list[PictureTable]:
    """Return the tables among the files. One that cannot be read is skipped, unless it is the only one."""
    named = NamedColumns(options.prompt_column, options.answer_column)
    candidates = [file for file in files if file.suffix.lower() in suffixes.TABLES or _lists_pictures(file)]
    tables = []
    for file in candidates:
        try:
            tables.append(
                PictureTable(with_pictures_as_files(file), reading, named, options.image_column, options.prompt)
            )
        except UnusableError as error:
            if error.setting:
                raise
            listing.skipped.append(error.skipped)
    return tables


def _lists_pictures(file: Path) -> bool:
    """Return whether a .txt file's first line names a picture, as in PaddleOCR's lists."""
    if file.suffix.lower() != ".txt":
        return False
    try:
        with file.open("rb") as stream:
            return bool(_PICTURE_NAME.search(stream.readline(4096)))
    except OSError:
        return False


# Pictures with an answer beside each.


def _answers_beside(pictures: Sequence[Path], files: Sequence[Path]) -> dict[Path, Path]:
    """Return, by picture, the file of the same name that holds its answer."""
    by_name = {(file.parent, fold(file.name)): file for file in files}
    answers = {}
    for picture in pictures:
        names = [fold(stem) + suffix for suffix in ANSWER_SUFFIXES for stem in (picture.name, picture.stem)]
        beside = [by_name[picture.parent, name] for name in names if (picture.parent, name) in by_name]
        if beside:
            answers[picture] = beside[0]
    return answers


def _list_answered_pictures(
    pictures: Sequence[Path], answers: dict[Path, Path], reading: Reading, question: str | None
) -> Listing:
    listing = Listing()
    for picture in pictures:
        if not question:
            reading.note(picture, default_question_note())
        try:
            if picture not in answers:
                raise UnusableError(picture, "has no answer, in a .txt beside it or in a table such as metadata.csv")
            # Its lines are kept, unlike a caption's: they are the document's own.
            answer = clean(TextFile(answers[picture], reading, MOST_TEXT_BYTES, is_caption=True).read()).strip()
            if not answer:
                raise UnusableError(answers[picture], "is empty")
            asked = Turn(USER, PICTURE_MARK + clean(question or DEFAULT_QUESTION), pictures=(str(picture),))
            listing.examples.append(Illustrated.showing([asked, Turn(ASSISTANT, answer, True)], str(picture)))
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return listing
