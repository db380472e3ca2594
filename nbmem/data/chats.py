"""Reads conversations, prompts with their answers, preference pairs and plain text, as examples for a language model.

Files are read as streams, and each text is kept once, so memory and time grow in step with the data.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from nbmem.data import suffixes
from nbmem.data.cells import BadRow, clean
from nbmem.data.class_labels import unify_spellings
from nbmem.data.conversations import Conversation, Passage, TextExample
from nbmem.data.decoding import TextFile
from nbmem.data.examples import Listing, Skipped, UnusableError, usable
from nbmem.data.files import HELD_OUT, fold, walk
from nbmem.data.listings import list_texts
from nbmem.data.messages import as_text
from nbmem.data.preferences import read_pair
from nbmem.data.source import DataSource, Reading
from nbmem.data.split_columns import Split, split_named
from nbmem.data.tables import is_empty
from nbmem.data.text_layouts import PLAIN_TEXT, is_good
from nbmem.data.text_tables import NamedColumns, TextTable, open_text_table

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".tex", "")
# 2,000 characters, and then the rest of the line if that ends within 2,000 more.
_PASSAGE = re.compile(r".{1,2000}(?:[^\n]{0,2000}\n)?", re.DOTALL)
_UNSETTLED_PASSAGES = 3  # A block's last passages are cut again with the next block, which may move their ends.
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)


def read_chats(source: DataSource | str, prompt_column: str | None = None, answer_column: str | None = None) -> Listing:
    """Return the conversations and the passages in a file, a folder or a Hugging Face dataset."""
    return usable(list_texts(_list_chats, source, NamedColumns(prompt_column, answer_column)), source, "text")


def _list_chats(found: Path, reading: Reading, named: NamedColumns) -> Listing:
    files = files_to_read(found, reading) if found.is_dir() else [found]
    # Whoever names columns means a table, even in a .txt file.
    are_all_tables = (any(named) or bool(reading.columns)) and not any(_is_table(file) for file in files)
    listing = Listing()
    for file in files:
        try:
            if not _is_table(file) and file.suffix.lower() not in TEXT_SUFFIXES:
                raise UnusableError(file, "is not in a format that nbmem reads: save it as text, CSV or JSON Lines")
            if _is_table(file) or are_all_tables:
                add_rows(listing, open_text_table(file, reading, named), reading)
            else:
                _add_text(listing, TextFile(file, reading))
        except UnusableError as error:
            if len(files) == 1:
                raise
            listing.skipped.append(error.skipped)
    if not reading.is_legacy:
        unify_spellings(listing)
    return listing


# Which files of a folder hold the data.


def files_to_read(root: Path, reading: Reading) -> list[Path]:
    """Return a folder's files, and note those that are left out: a README, a test split, a table's second format."""
    files = []
    for folder, names in walk(root, reading).items():
        for name in names:
            if _ABOUT_THE_DATA.match(name):
                reading.note(folder / name, "not read, as it seems to describe the data. Rename it, to train on it.")
            else:
                files.append(folder / name)
    files = _files_of_split(root, files, reading)
    first_of_name: dict[tuple[Path, str], Path] = {}
    chosen = []
    for file in files:
        first = first_of_name.setdefault((file.parent, fold(file.stem)), file) if _is_table(file) else file
        if first == file:
            chosen.append(file)
        else:
            reading.note(file, f"not read, as it seems to be a copy of {first.name}.")
    return chosen


def _files_of_split(root: Path, files: list[Path], reading: Reading) -> list[Path]:
    """Return the files to train on or, if the folder is given as `validation_data`, those to validate on."""
    held_out = {file for file in files if _is_held_out(file.relative_to(root))}
    splits = {file: _splits_named_in(file.relative_to(root)) for file in files}
    has_training_split = any(Split.TRAINING in named for named in splits.values())
    if has_training_split and not reading.is_legacy:  # Beside `train`, a name such as `holdout` is a split's too.
        held_out.update(file for file in files if splits[file] & {Split.VALIDATION, Split.TEST})
    if not held_out or len(held_out) == len(files):
        return files
    if reading.is_for_validation and not reading.is_legacy:
        return [file for file in files if file in held_out] if has_training_split else files
    for file in sorted(held_out):
        reading.note(file, "kept out of training by its name. It can be given as `validation_data`.")
    return [file for file in files if file not in held_out]


def _splits_named_in(relative: Path) -> set[Split | None]:
    """Return the splits that a path's folders and stem name. A page such as evaluation.md is named for its topic."""
    names = list(relative.parent.parts)
    if _is_table(relative) or relative.suffix.lower() == ".txt":
        names.append(relative.stem)
    return {split_named(name) for name in names}


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in suffixes.TABLES


def _is_held_out(relative: Path) -> bool:
    """Return whether a path names a test or validation split.

    For a table, any word in the path counts. A document may be about tests, so only its whole name or a folder's does.
    """
    stem = relative.with_suffix("")
    words = re.split(r"[-_. /\d]+", stem.as_posix()) if _is_table(relative) else stem.parts
    return any(HELD_OUT.fullmatch(word) for word in words)


# Tables.


def add_rows(listing: Listing, text_table: TextTable, reading: Reading) -> None:
    """Add each row to the examples or to the skipped. Rows that the table marks as bad are only counted in a notice."""
    table, match, rows = text_table
    file = str(table.file)
    groups: dict[str, str] = {}  # By the id of a conversation that spans several rows.
    count_before = len(listing.examples)
    marked_bad = 0
    example: TextExample | None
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
            if "rejected" in cells:
                example = read_pair(rows, cells, file, record.number)
            else:
                turns = rows.turns(cells)
                example = Conversation.of(turns, file, record.number) if turns else None
        except BadRow as reason:
            listing.skipped.append(Skipped(TextExample(file, row=record.number).place, str(reason)))
            continue
        if example is None:
            marked_bad += 1
            continue
        if isinstance(example, Conversation) and not is_empty(cells.get("thread")):
            example = replace(example, thread=groups.setdefault(str(cells["thread"]), example.group))
        listing.examples.append(example)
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
