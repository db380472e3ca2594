"""Reads what a trained model is to be run on: a folder, a table, a file of prompts, or a list.

Unlike training data, inputs have no labels, and none is left out: a row that cannot be read keeps its place, with the
reason. Each keeps its own cells too, for the predictions to be written beside.
"""

import functools
import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbmem.data import archives, layouts, list_columns, media_layouts, suffixes
from nbmem.data.cells import BadRow
from nbmem.data.channels import ChannelNames
from nbmem.data.clips import Clip
from nbmem.data.conversations import USER, Turn
from nbmem.data.cutting import during
from nbmem.data.decoding import TextFile
from nbmem.data.examples import UnusableError
from nbmem.data.files import walk
from nbmem.data.finder import Finder
from nbmem.data.illustrated import pictures_of
from nbmem.data.layouts import EVERY_OTHER, Match, name_a_few
from nbmem.data.picture_cells import with_pictures_as_files
from nbmem.data.picture_tables import PictureTable
from nbmem.data.prompt_tables import PromptReader
from nbmem.data.rows import Row, make_row
from nbmem.data.sound import audio_example, count_channels
from nbmem.data.source import Reading
from nbmem.data.tables import Record, Table, expanded, is_empty, read_table
from nbmem.data.text_layouts import LAYOUTS
from nbmem.data.text_tables import NamedColumns, TextTable
from nbmem.errors import InputError

LINES_SUFFIXES = (".txt", ".text", ".list")  # Such a file has a prompt, or a file's name, on each line.
DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")  # In a folder, each such file is one prompt.
_ROLES_BESIDE_A_FILE = ("start", "end", "duration", "times", "channel", "language", "task")


@dataclass(frozen=True, slots=True)
class Input:
    """One thing to run the model on: a file, a typed prompt, or turns."""

    cells: dict[str, Any]  # Its own columns.
    place: str  # Where the user finds it.
    file: str = ""
    listed: Row | None = None  # What a table says of the file, such as which stretch of it is meant.
    prompt: str = ""
    turns: tuple[Turn, ...] = ()
    problem: str = ""  # Why it cannot be used, as a sentence.

    def clip(self) -> Clip:
        """Return the sound that is meant. Raise if the file cannot be read."""
        clip = audio_example(self.file)
        row = self.listed
        if row is None:
            return clip
        clip = replace(clip, language=row.language, task=row.task)
        if row.channel:
            clip = replace(clip, channel=int(row.channel))
        if row.span_s is None:
            return clip
        start_s, end_s = row.span_s
        if start_s >= clip.duration_s:
            span = during(start_s, end_s) if end_s < math.inf else f"from {start_s:.2f} s"
            raise UnusableError(self.file, f"lasts {clip.duration_s:.2f} s, but is listed {span}: times are in seconds")
        return replace(clip, start_s=start_s, duration_s=min(end_s, clip.duration_s) - start_s)


@dataclass(frozen=True)
class InputReader:
    """Reads the inputs of one model."""

    file_suffixes: tuple[str, ...]  # Of the files that the model is run on, if any.
    takes_prompts: bool
    reading: Reading = field(default_factory=Reading)
    # The roles that the run's settings gave to columns. They hold for a table that has those columns.
    usual_roles: Mapping[str, str] = field(default_factory=dict)
    image_column: str | None = None  # The run's option.
    edits: bool = False  # Whether its files are pictures to edit, of which each may come with an instruction.

    def names_inputs(self, asked: str) -> bool:
        """Return whether a text that could be a prompt is the path of a file of prompts. One word is, even mistyped."""
        if not self.takes_prompts or not asked.lower().endswith((*LINES_SUFFIXES, *suffixes.TABLES)):
            return False
        return len(asked.split()) == 1 or os.path.isfile(os.path.expanduser(asked))  # noqa: PTH111, PTH113

    def from_list(self, asked: Sequence[str]) -> list[Input]:
        """Return an input for each prompt, or for each file if the model takes no prompts."""
        self._require_no_columns("a list")
        if self.takes_prompts:
            return [_typed(text, f"Prompt {number}") for number, text in enumerate(asked, 1)]
        return [Input({"file": name}, name, file=str(Path(name).expanduser().absolute())) for name in asked]

    def from_path(self, path: Path, trained_on: TextTable | None = None) -> list[Input]:
        """Return the inputs in a folder or a file. A table's columns have the roles of those it was `trained_on`."""
        suffix = path.suffix.lower()
        if not os.path.exists(path):  # noqa: PTH110 (pathlib's raises on a name that is too long)
            raise InputError(f"There is no folder or file at {path}. Check the path.")
        if path.is_dir() or suffix == ".zip":
            found = self._from_folder(path if path.is_dir() else archives.unzip(path), trained_on)
        elif suffix in self.file_suffixes:
            self._require_no_columns(path)
            found = [Input({"file": path.name}, str(path), file=str(path))]
        elif suffix in (*suffixes.TABLES, *suffixes.UNREAD_TABLES) or self.reading.columns:
            found = self._from_table(path, trained_on)
        elif suffix in LINES_SUFFIXES:
            found = list(self._from_lines(path))
        elif suffix in DOCUMENT_SUFFIXES and self.takes_prompts:
            found = [self._document(path, path.name)]
        else:
            raise InputError(f"This model cannot be run on {path}. Give it {self._wanted()}.")
        if not found:
            raise InputError(f"{path} holds nothing to run the model on. Give it {self._wanted()}.")
        return found

    def _wanted(self) -> str:
        wanted = []
        if self.takes_prompts:
            wanted.append("a table of prompts, a .txt file with one on each line, or a folder of texts")
        if self.file_suffixes:
            wanted.append(f"files such as {' or '.join(self.file_suffixes[:2])}, a folder of them, or a table of them")
        return "; or ".join(wanted)

    def _require_no_columns(self, source: object) -> None:
        if self.reading.columns:
            raise InputError(f"`columns` is for a table, and {source} is none. Remove it.", setting="columns")

    # Folders and lines.

    def _from_folder(self, root: Path, trained_on: TextTable | None) -> list[Input]:
        files = [folder / name for folder, names in walk(root, self.reading).items() for name in names]
        media = [file for file in files if file.suffix.lower() in self.file_suffixes]
        tables = [file for file in files if file.suffix.lower() in suffixes.TABLES]
        if self.takes_prompts and tables and not media:
            if len(tables) > 1:
                names = name_a_few([file.relative_to(root).as_posix() for file in tables])
                raise InputError(f"{root} holds several tables: {names}. Name the one to run the model on.")
            self.reading.note(tables[0], "the only table of its folder, and the only file that is read.")
            return self._from_table(tables[0], trained_on)
        if self.takes_prompts and len(tables) == 1 and self._asks_about_pictures(tables[0]):
            self.reading.note(tables[0], "its rows are read, since they say what to ask about each picture.")
            return self._from_table(tables[0], trained_on)
        self._require_no_columns(root)
        if media or not self.takes_prompts:
            return [Input({"file": file.relative_to(root).as_posix()}, str(file), file=str(file)) for file in media]
        documents = [file for file in files if file.suffix.lower() in DOCUMENT_SUFFIXES]
        return [self._document(file, file.relative_to(root).as_posix()) for file in documents]

    def _asks_about_pictures(self, file: Path) -> bool:
        try:
            pictures = self._picture_table(with_pictures_as_files(file))
        except UnusableError:
            return False
        return pictures.has_pictures and self._asks_questions(pictures, self.usual_roles)

    def _document(self, file: Path, name: str) -> Input:
        try:
            text = "".join(TextFile(file, self.reading).blocks()).strip()
        except UnusableError as error:
            return Input({"file": name}, str(file), problem=str(error))
        return replace(_typed(text, str(file)), cells={"file": name})

    def _from_lines(self, file: Path) -> Iterator[Input]:
        finder = Finder(file.parent, self.file_suffixes, self.reading)
        for number, line in enumerate(TextFile(file, self.reading).lines(), 1):
            place = f"{file}, line {number}"
            if line.strip() and self.takes_prompts:
                yield _typed(line.strip(), place)
            elif line.strip():
                yield _with_file(Input({"file": line.strip()}, place), Row(line.strip()), finder)

    # Tables.

    def _from_table(self, file: Path, trained_on: TextTable | None) -> list[Input]:
        if self.takes_prompts and self.file_suffixes:
            file = with_pictures_as_files(file)
        finder = Finder(file.parent, self.file_suffixes, self.reading)
        named = [*self.reading.columns, *self.usual_roles, *(trained_on.table.columns if trained_on else ())]
        if self.takes_prompts:
            is_file = finder.has if self.file_suffixes else None
            clues = layouts.clues_for((*LAYOUTS, *media_layouts.CAPTIONED_PICTURES), named, is_file)
        else:
            known = [media_layouts.TO_EDIT] if self.edits else media_layouts.SPEECH
            clues = layouts.clues_for(known, named, finder.has, media_layouts.spell)
        table = read_table(file, self.reading, clues)

        def is_spread(name: str) -> bool:
            return not self.takes_prompts or any(other.startswith(f"{name}.") for other in named)

        def flat(record: Record) -> Record:
            return replace(record, cells=expanded(record.cells, is_spread))

        records = self._with_whole_lines(table)
        columns = Table(file, lambda: map(flat, records), has_header=table.has_header)
        if not records:
            return []
        self._require_named_columns(columns)
        if self.takes_prompts:
            read = self._reader_of_prompts(columns, trained_on)
        else:
            read = functools.partial(_from_listed_file, self._match_files(columns, finder), finder)
        inputs = []
        for record in records:
            cells = dict.fromkeys(table.columns if table.separator else (), "") | record.cells
            one = Input(cells, f"{file}, row {record.number}")
            try:
                if record.problem:
                    raise BadRow(record.problem)
                inputs.append(read(one, flat(record)))
            except BadRow as reason:
                inputs.append(replace(one, problem=f"{one.place} {reason}."))
        return _with_channel_numbers(inputs)

    def _reader_of_prompts(self, table: Table, trained_on: TextTable | None) -> Callable[[Input, Record], Input]:
        """Return what gives an input the turns of its row. For a model that reads pictures, those may be all it has."""
        pictures = self._picture_table(table.file) if self.file_suffixes else None
        prompts = None
        if not pictures or self._asks_questions(pictures, table.columns):
            beside = pictures.columns if pictures else ()
            prompts = PromptReader.of(table, self._reading_of_texts(), trained_on, self.usual_roles, beside)

        def read(one: Input, record: Record) -> Input:
            if prompts:
                turns = pictures.turns_of(record, prompts.turns) if pictures else prompts.turns(record)
                return replace(one, turns=tuple(turns))
            assert pictures
            files = pictures_of(pictures.turns_of(record, lambda _: [Turn(USER, "")]))
            if not files:
                raise BadRow("has neither a picture nor a question")
            parts = [{"type": "image", "image": file} for file in files]
            return replace(one, prompt=json.dumps([{"role": USER, "content": parts}]))

        return read

    def _picture_table(self, file: Path) -> PictureTable:
        named = ",".join(name for name, role in self.reading.columns.items() if role == "file")
        return PictureTable(file, self._reading_of_texts(), NamedColumns(), named or self.image_column, None)

    def _reading_of_texts(self) -> Reading:
        columns = {name: role for name, role in self.reading.columns.items() if role != "file"}
        return replace(self.reading, columns=columns)

    def _asks_questions(self, pictures: PictureTable, columns: Collection[str]) -> bool:
        """Return whether a table of pictures says what to ask. A `text` beside a picture is its answer."""
        usual = [role for name, role in self.usual_roles.items() if name in columns]
        return pictures.has_questions or bool({"prompt", "messages"} & {*usual, *self.reading.columns.values()})

    def _with_whole_lines(self, table: Table) -> list[Record]:
        """Return a table's records. In one with a single column, an unquoted separator is a part of the text."""
        records = list(table.records())
        if len(table.columns) > 1 or not table.separator or not any(record.problem for record in records):
            return records
        lines = list(TextFile(table.file, self.reading).lines())
        (name,) = table.columns
        for at, record in enumerate(records):
            if record.problem and lines[record.number - 1].startswith(record.cells[name]):
                records[at] = Record(record.number, {name: lines[record.number - 1]})
        return records

    def _require_named_columns(self, table: Table) -> None:
        for name in self.reading.columns:
            if name != EVERY_OTHER and layouts.find_column(table, name) is None:
                reason = f"has no column {name} for `columns`: it has {name_a_few(list(table.columns))}"
                raise UnusableError(table.file, reason, setting="columns")

    def _match_files(self, table: Table, finder: Finder) -> Match:
        """Return the columns that say which file a row is about, and which part of it."""
        layout = media_layouts.TO_EDIT if self.edits else media_layouts.SPEECH[0]
        usual = {name: role for name, role in self.usual_roles.items() if name in table.columns}
        if self.edits:  # In training, the file was the picture after the edit.
            usual = {name: "file" if role == "control" else role for name, role in usual.items() if role != "file"}
        stated = usual | layouts.stated_roles(table, [layout], self.reading)
        roles = layouts.assign_roles(table, layout, stated, media_layouts.spell)
        column = Match(layout, roles).column("file")
        if column is None or (column not in stated and not list_columns.names_files(table.columns[column], finder.has)):
            column = list_columns.find_file_column(list(table.columns.values()), finder.has)
        if column is None:
            raise InputError(
                f"No column of {table.file} names files: it has {name_a_few(list(table.columns))}. "
                "Say which does, as in `columns=NAME=file`.",
                setting="columns",
                choices={layouts.with_roles(self.reading, {name: "file"}): name for name in table.columns},
            )
        wanted = ("text",) if self.edits else _ROLES_BESIDE_A_FILE
        kept = {name: role for name, role in roles.items() if role in wanted and name != column}
        return Match(layout, kept | {column: "file"})


def _typed(text: str, place: str) -> Input:
    return Input({"prompt": text}, place, prompt=text, problem="" if text.strip() else f"{place} is empty.")


def _from_listed_file(match: Match, finder: Finder, one: Input, record: Record) -> Input:
    cells = match.cells(record)
    if is_empty(cells["file"]):
        raise BadRow("names no file")
    return _with_file(one, make_row(cells, {role: name for name, role in match.roles.items()}), finder)


def _with_file(one: Input, row: Row, finder: Finder) -> Input:
    try:
        if row.problem:
            raise UnusableError(row.file, row.problem)
        file, _ = finder.find(row.file)
    except UnusableError as error:
        return replace(one, problem=str(error))
    return replace(one, file=file, listed=row)


def _with_channel_numbers(inputs: list[Input]) -> list[Input]:
    """Give each listed channel its number from 0. Whether a list counts from 0, 1 or A shows only in all its rows."""
    names = ChannelNames([one.listed for one in inputs if one.listed])
    numbered = []
    for one in inputs:
        if one.listed and one.listed.channel:
            try:
                index = names.index(one.listed, count_channels(one.file))
                if one.listed.problem:
                    raise UnusableError(one.file, one.listed.problem)
                one = replace(one, listed=replace(one.listed, channel="" if index is None else str(index)))
            except UnusableError as error:
                one = replace(one, problem=str(error))
        numbered.append(one)
    return numbered
