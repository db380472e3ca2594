"""Reads conversations, prompts with their answers, and plain text, as examples for a language model.

Files are read as streams, and each text is kept once, so memory and time grow in step with the data.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbmem.data import suffixes
from nbmem.data.conversations import Conversation, Passage, TextExample
from nbmem.data.decoding import TextFile
from nbmem.data.examples import Listing, Skipped, UnusableError, usable
from nbmem.data.files import HELD_OUT, fold, walk
from nbmem.data.listings import list_texts
from nbmem.data.messages import BadRow, as_text, clean
from nbmem.data.source import DataSource, Reading
from nbmem.data.tables import is_empty
from nbmem.data.text_layouts import PLAIN_TEXT, is_good
from nbmem.data.text_tables import NamedColumns, TextTable, open_text_table

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", "")
# 2,000 characters, and then the rest of the line if that ends within 2,000 more.
_PASSAGE = re.compile(r".{1,2000}(?:[^\n]{0,2000}\n)?", re.DOTALL)
_UNSETTLED_PASSAGES = 3  # Where the last so many of a block end may depend on the next block.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)


def read_chats(source: DataSource | str, prompt_column: str | None = None, answer_column: str | None = None) -> Listing:
    """Return the conversations and the passages in a file, a folder or a Hugging Face dataset."""
    return usable(list_texts(_list_chats, source, NamedColumns(prompt_column, answer_column)), source, "text")


def _list_chats(found: Path, reading: Reading, named: NamedColumns) -> Listing:
    files = _files_to_read(found, reading) if found.is_dir() else [found]
    # Whoever names columns means a table, even in a .txt file.
    are_all_tables = (any(named) or bool(reading.columns)) and not any(_is_table(file) for file in files)
    listing = Listing()
    for file in files:
        try:
            if not _is_table(file) and file.suffix.lower() not in TEXT_SUFFIXES:
                raise UnusableError(file, "is not in a format that nbmem reads: save it as text, CSV or JSON Lines")
            if _is_table(file) or are_all_tables:
                _add_rows(listing, open_text_table(file, reading, named), reading)
            else:
                _add_text(listing, TextFile(file, reading))
        except UnusableError as error:
            if len(files) == 1:
                raise
            listing.skipped.append(error.skipped)
    return listing


# Which files of a folder hold the data.


def _files_to_read(root: Path, reading: Reading) -> list[Path]:
    """Return a folder's files, and note those that are left out: a README, a test split, a table's second format."""
    files = []
    for folder, names in walk(root, reading).items():
        for name in names:
            if _ABOUT_THE_DATA.match(name):
                reading.note(folder / name, "not read, as it seems to describe the data. Rename it, to train on it.")
            else:
                files.append(folder / name)
    training = [file for file in files if not _is_held_out(file.relative_to(root))]
    if training:  # Otherwise the whole folder is such a split, as when it is given as `validation_data`.
        for file in sorted(set(files) - set(training)):
            reading.note(file, "kept out of training by its name. It can be given as `validation_data`.")
        files = training
    first_of_name: dict[tuple[Path, str], Path] = {}
    chosen = []
    for file in files:
        first = first_of_name.setdefault((file.parent, fold(file.stem)), file) if _is_table(file) else file
        if first == file:
            chosen.append(file)
        else:
            reading.note(file, f"not read, as it seems to be a copy of {first.name}.")
    return chosen


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in suffixes.TABLES


def _is_held_out(relative: Path) -> bool:
    """Return whether a path names a test or validation split.

    A document may be about tests, so for one of those, only its whole name or its folder's counts.
    """
    stem = relative.with_suffix("")
    words = re.split(r"[-_. /\d]+", stem.as_posix()) if _is_table(relative) else stem.parts
    return any(HELD_OUT.fullmatch(word) for word in words)


# Tables.


def _add_rows(listing: Listing, text_table: TextTable, reading: Reading) -> None:
    """Add each row to the examples or to the skipped. One that is marked as bad is neither: it is left out as asked."""
    table, match, rows = text_table
    file = str(table.file)
    groups: dict[str, str] = {}  # By the id of a conversation that spans several rows.
    count_before = len(listing.examples)
    marked_bad = 0
    for record in table.records():
        if not record.problem and match.splits.leaves_out(record):
            continue
        try:
            if record.problem:
                raise BadRow(record.problem)
            cells = match.cells(record)
            if match.layout is PLAIN_TEXT and is_good(cells):
                listing.examples.extend(_passages(file, record.number, [as_text(cells["text"])]))
                continue
            turns = rows.turns(cells)
        except BadRow as reason:
            listing.skipped.append(Skipped(TextExample(file, row=record.number).place, str(reason)))
            continue
        if not turns:
            marked_bad += 1
            continue
        conversation = Conversation.of(turns, file, record.number)
        if not is_empty(cells.get("thread")):
            thread = groups.setdefault(str(cells["thread"]), conversation.group)
            conversation = Conversation.of(turns, file, record.number, thread)
        listing.examples.append(conversation)
    if marked_bad and len(listing.examples) == count_before:
        raise UnusableError(table.file, "has only rows that are marked as bad, or as not to train")
    if marked_bad:
        reading.note(table.file, f"{marked_bad:,} of the rows are marked as bad or as not to train, and are left out.")
    if match.layout is PLAIN_TEXT:
        reading.note(table.file, "plain text, of which every token is trained.")


# Plain text.


def _add_text(listing: Listing, text: TextFile) -> None:
    passages = list(_passages(str(text.path), 0, (clean(block) for block in text.blocks())))
    if not passages:
        listing.skipped.append(Skipped(str(text.path), "is empty"))
    listing.examples += passages


def _passages(file: str, row: int, blocks: Iterable[str]) -> Iterator[Passage]:
    """Cut a text into passages, without the empty lines at its start and the white space at its end."""
    texts: list[str] = []
    held = ""
    for block in blocks:
        held = held + block if held else block.lstrip("\n")
        found = _PASSAGE.findall(held)
        texts += found[:-_UNSETTLED_PASSAGES]
        held = "".join(found[-_UNSETTLED_PASSAGES:])
    texts += _PASSAGE.findall(held.rstrip())
    for index, text in enumerate(texts):
        yield Passage(file, text, row=row, variant=len(texts) - 1 - index)
