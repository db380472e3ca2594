"""Reads a table of conversations about pictures, by way of the reader of texts.

The pictures are first taken out of the table. A column of them is dropped, and one inside a message leaves a numbered
mark. What remains is a table of texts in any layout that `text_layouts` knows. The pictures are then put back into
the conversations that it gives.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbmem.data import layouts
from nbmem.data.cells import BadRow
from nbmem.data.chats import add_rows
from nbmem.data.conversations import ASSISTANT, PICTURE_MARK, USER, Conversation, Preference, Turn
from nbmem.data.examples import Example, Listing, Skipped, UnusableError
from nbmem.data.finder import Finder
from nbmem.data.illustrated import Illustrated
from nbmem.data.layouts import IGNORE, name_a_few, plain
from nbmem.data.messages import as_dialogue, as_messages, names, read_prompt
from nbmem.data.picture_cells import PICTURE_SUFFIXES, file_of, is_picture, sources_in, with_marks
from nbmem.data.source import Reading
from nbmem.data.tables import Column, Record, Table, expanded, read_table
from nbmem.data.text_layouts import ANSWERS, DOCUMENTS, LABELS, LAYOUTS, MESSAGES, PROMPTS
from nbmem.data.text_tables import NamedColumns, open_text_table
from nbmem.errors import InputError

DEFAULT_QUESTION = "Read the text in this picture."
CHECKED_CELLS = 20  # How many of a column's cells are looked at, to tell whether it holds pictures.

_PICTURE_NAMES = names(
    "image images img imgs picture pictures photo photos image_path image_paths img_path image_file image_files "
    "image_url image_urls image_name file_name file_names file_path file path"
)
_NAMES_OF_FILES = names("file_name file_names file_path file path")  # A table of texts may have these too.
# Unicode keeps these two for programs' own use.
_NUMBERED_MARK = "\ufdd2{}\ufdd3"
_ANY_MARK = re.compile(f"\ufdd2(\\d+)\ufdd3|{re.escape(PICTURE_MARK)}")
# LLaVA sets a mark apart with a newline, which is not part of the question.
_NEWLINE_BESIDE_MARK = re.compile(f"(?<={PICTURE_MARK})\n|\n(?={PICTURE_MARK}\\s*$)")


class PictureTable:
    """One table, and the pictures that its rows show."""

    def __init__(
        self, file: Path, reading: Reading, named: NamedColumns, image_column: str | None, question: str | None
    ) -> None:
        self._file = file
        self._reading = reading
        self._named = named
        self._question = question
        self._marks = _Marks(Finder(file.parent, PICTURE_SUFFIXES, reading))
        asked_for = [name.strip() for name in image_column.split(",")] if image_column else []
        asked = [*reading.columns, *filter(None, named), *asked_for, *_PICTURE_NAMES]
        self._table = read_table(file, reading, layouts.clues_for(LAYOUTS, asked, self._marks.finder.has))
        self._candidates = [one.name for one in self._table.columns.values() if self._holds_pictures(one)]
        self._columns = [self._column_named(name) for name in asked_for] or self._choose_columns()
        self._files_by_row: dict[int, list[str]] = {}

    @property
    def has_pictures(self) -> bool:
        """Return whether a column holds pictures, or any message does."""
        if self._columns:
            return True
        cells = (cell for record in self._table.records() for cell in record.cells.values())
        return any(with_marks(cell, lambda _: "") for cell in cells)

    def add_rows(self, listing: Listing) -> None:
        """Add each row to the examples or to the skipped."""
        rows = Listing()
        if self._columns:
            self._reading.note(self._file, f"the pictures are in {name_a_few(self._columns)}.")
        add_rows(rows, open_text_table(self._file, self._reading, self._named, self._as_texts), self._reading)
        listing.skipped += rows.skipped
        for example in rows.examples:
            try:
                listing.examples.append(self._with_pictures(example))
            except BadRow as reason:
                listing.skipped.append(Skipped(example.place, str(reason)))

    @property
    def columns(self) -> list[str]:
        """Return the names of the columns that hold or name pictures."""
        return [*self._columns, *self._candidates]

    @property
    def has_questions(self) -> bool:
        """Return whether the rows say what to ask, as opposed to holding only answers."""
        return self._has_questions([name for name in self._table.columns if name not in self.columns])

    def turns_of(self, record: Record, read: Callable[[Record], Sequence[Turn]]) -> list[Turn]:
        """Return the turns that `read` makes of one row's texts, with that row's pictures in their places."""
        sources = [source for name in self._columns for source in sources_in(record.cells.get(name))]
        listed = [file_of(source, self._marks.finder) for source in sources]
        marked = replace(record, cells={name: self._marks.in_cell(cell) for name, cell in record.cells.items()})
        return self._marks.resolve(read(marked), listed)

    # Which columns hold the pictures.

    def _column_named(self, name: str) -> str:
        column = layouts.find_column(self._table, name)
        if column is None:
            reason = f"has no column {name} for `image_column`: it has {name_a_few(list(self._table.columns))}"
            raise UnusableError(self._file, reason, setting="image_column")
        return column

    def _holds_pictures(self, column: Column) -> bool:
        """Return whether a column holds pictures. Under a name that says so, it does even if none is found."""
        if self._stated_role(column.name) or as_messages(next(iter(column.values), None)):
            return False
        sources = [source for cell in column.values[:CHECKED_CELLS] for source in sources_in(cell)]
        name = _without_number(column.name)
        if name in _PICTURE_NAMES and name not in _NAMES_OF_FILES:
            return bool(sources)
        if name in _NAMES_OF_FILES:
            return any(is_picture(source) or self._is_found(source) for source in sources)
        return all(map(is_picture, sources)) and any(map(self._is_found, sources))

    def _is_found(self, source: str | bytes) -> bool:
        try:
            return is_picture(file_of(source, self._marks.finder))
        except BadRow:
            return False

    def _choose_columns(self) -> list[str]:
        """Return the columns of pictures, without those that only say what a picture's file was once called."""
        if len({_without_number(name) for name in self._candidates}) <= 1:  # Such as image_1 and image_2.
            return self._candidates
        by_files: dict[tuple[str, ...], str] = {}  # An id may name the same files again.
        for name in self._candidates:
            cells = self._table.columns[name].values[:CHECKED_CELLS]
            sources = [source for cell in cells for source in sources_in(cell) if self._is_found(source)]
            by_files.setdefault(tuple(file_of(source, self._marks.finder) for source in sources), name)
        found = [name for files, name in by_files.items() if files]
        if len(found) <= 1:
            return found or self._candidates[:1]
        choices = {name: f"only {name}" for name in found} | {",".join(found): "all of them, in this order"}
        raise InputError(
            f"{self._file} has several columns of pictures: {name_a_few(found)}. Say which the model is to see, as in "
            f"`image_column={found[0]}` or `image_column={','.join(found)}`.",
            setting="image_column",
            choices=choices,
        )

    def _stated_role(self, column: str) -> str:
        stated = {plain(name): role.lower() for name, role in self._reading.columns.items()}
        stated |= {plain(name): role for role, name in self._named._asdict().items() if name}
        return stated.get(plain(column), "")

    # Taking the pictures out.

    def _as_texts(self, table: Table) -> Table:
        """Return the table without its pictures, and with a question if it has none.

        `table` is this one as the reader of texts has read it, where each key of an object may be a column.
        """
        dropped = {*self._columns, *self._candidates}

        def is_kept(name: str) -> bool:
            return name not in dropped and name.partition(".")[0] not in dropped

        kept = [name for name in self._table.columns if is_kept(name)]
        added = self._question_to_add(kept)
        # The objects of a message are lists, so they are never spread over columns, and the two tables' rows agree.
        wrappers = {name.partition(".")[0] for name in table.columns if name not in self._table.columns}
        renamed = {name: "messages" for name in kept if self._holds_exchanges(name)}

        def is_spread(name: str) -> bool:
            return name.partition(".")[0] in wrappers and name not in table.columns and not is_only_answer

        is_only_answer = bool(added) and len(kept) == 1  # An object is then the answer, as JSON.

        def records() -> Iterator[Record]:
            for record in self._table.records():
                cells = {renamed.get(name, name): cell for name, cell in record.cells.items() if is_kept(name)}
                try:
                    sources = [source for name in self._columns for source in sources_in(record.cells.get(name))]
                    self._files_by_row[record.number] = [file_of(source, self._marks.finder) for source in sources]
                    cells = {name: self._marks.in_cell(cell) for name, cell in cells.items()}
                except BadRow as reason:
                    record = replace(record, problem=record.problem or str(reason))
                yield replace(record, cells=added | expanded(cells, is_spread))

        own = self._table
        return Table(own.file, records, has_header=own.has_header, has_objects=own.has_objects, separator=own.separator)

    def _holds_exchanges(self, name: str) -> bool:
        """Return whether this is The Cauldron's column `texts`, whose objects each hold a question and its answer."""
        values = self._table.columns[name].values
        return plain(name) == "texts" and bool(values) and bool(as_dialogue(values[0]))

    def _question_to_add(self, columns: Sequence[str]) -> dict[str, str]:
        """Return the cell that each row needs in order to have a question."""
        if not self._has_questions(columns):
            if not self._question:
                self._reading.note(self._file, default_question_note())
            return {"prompt": self._question or DEFAULT_QUESTION}
        if self._question:
            raise InputError(
                f"{self._file} has questions of its own, so `prompt` would have no effect. Remove it, or give their "
                "column the role ignore in `columns`.",
                setting="prompt",
            )
        return {}

    def _has_questions(self, columns: Sequence[str]) -> bool:
        if {self._stated_role(name) for name in columns} & {"prompt", "messages"} or self._named.prompt:
            return True
        free = [name for name in columns if self._stated_role(name) not in (IGNORE, "answer")]
        if not self._table.has_header:
            return len(columns) > 1 and bool(free)
        spelled = {plain(name) for name in free}
        has_answers = len(free) < len(columns) or spelled & set(names(f"{ANSWERS} {LABELS}"))
        if spelled & set(names(f"{PROMPTS} {MESSAGES} q")) or (has_answers and spelled & set(names(DOCUMENTS))):
            return True
        first_cells = [cell for name in free for cell in self._table.columns[name].values[:1]]
        return any(map(as_messages, first_cells)) or any(map(self._holds_exchanges, free))

    # Putting them back.

    def _with_pictures(self, example: Example) -> Example:
        if not isinstance(example, Conversation):
            raise BadRow("has no answer to learn")
        turns = self._marks.resolve(example.turns, self._files_by_row[example.row])
        if not any(turn.pictures for turn in turns):
            return example
        if isinstance(example, Preference):
            raise InputError(
                f"{self._file} holds preference pairs about pictures, which nbmem cannot train. To train on the "
                "better answers alone, give the column of the rejected ones the role ignore in `columns`.",
                setting="columns",
            )
        try:
            return Illustrated.showing(turns, example.file, example.row, example.thread)
        except UnusableError as error:
            raise BadRow(f"has the picture {error.skipped.file}, which {error.skipped.reason}") from None


class _Marks:
    """Stands numbered marks in for the pictures of messages, and turns them into pictures again."""

    def __init__(self, finder: Finder) -> None:
        self.finder = finder
        self._numbers: dict[str, int] = {}  # By file.
        self._files: list[str] = []

    def in_cell(self, cell: Any) -> Any:
        """Return a cell with a mark in place of each picture in its messages."""
        return with_marks(cell, self._mark_for) or cell

    def resolve(self, turns: Sequence[Turn], listed: Sequence[str]) -> list[Turn]:
        """Return the turns with their pictures.

        `listed` are the row's pictures from a column. Each goes where the next `PICTURE_MARK` stands or, if the row
        has no such mark, before its first question.
        """
        if any("\ufdd2" in turn.text for turn in turns if turn.role == ASSISTANT):
            raise BadRow("has a picture in an answer, and a model writes only text")
        prompts = [turn.text for turn in turns if turn.role != ASSISTANT]
        places = sum(text.count(PICTURE_MARK) for text in prompts)
        if places and places != len(listed):
            raise BadRow(
                f"has {places} of {PICTURE_MARK} for a picture, and lists {len(listed)}: give each its picture"
            )
        turns = list(turns)
        if not places:
            in_messages = {self._files[int(mark[1])] for text in prompts for mark in _ANY_MARK.finditer(text)}
            listed = [file for file in listed if file not in in_messages]
            first = next(at for at, turn in enumerate(turns) if turn.role == USER)
            turns[first] = turns[first]._replace(text=PICTURE_MARK * len(listed) + turns[first].text)
        remaining = iter(listed)
        return [turn if turn.role == ASSISTANT else self._resolve_turn(turn, remaining) for turn in turns]

    def _resolve_turn(self, turn: Turn, listed: Iterator[str]) -> Turn:
        files = [self._files[int(mark[1])] if mark[1] else next(listed) for mark in _ANY_MARK.finditer(turn.text)]
        text = _ANY_MARK.sub(PICTURE_MARK, _NEWLINE_BESIDE_MARK.sub("", turn.text))
        return turn._replace(text=text, pictures=tuple(files))

    def _mark_for(self, source: str | bytes) -> str:
        file = file_of(source, self.finder)
        if file not in self._numbers:
            self._numbers[file] = len(self._files)
            self._files.append(file)
        return _NUMBERED_MARK.format(self._numbers[file])


def read_picture_turns(conversation: str) -> list[Turn]:
    """Return the turns of a conversation in JSON whose messages may have pictures, or [] if it is anything else."""
    marks = _Marks(Finder(Path.cwd(), (), Reading()))
    turns = read_prompt(marks.in_cell(conversation))
    return marks.resolve(turns, []) if any("\ufdd2" in turn.text for turn in turns) else turns


def default_question_note() -> str:
    """Return the notice for data that has answers and no questions."""
    return f'no question, so each picture is asked "{DEFAULT_QUESTION}" Set `prompt` to ask another.'


def _without_number(name: str) -> str:
    return plain(name).rstrip("0123456789")
