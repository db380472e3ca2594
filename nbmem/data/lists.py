"""Reads a list of media files, such as a metadata.csv, as `Row`s.

First each column gets a role (see `media_layouts`): from the user, by its content, or by its name. Then each record of
the table becomes a `Row`, whose `file` is still the name that the list wrote.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.data import kaldi, list_columns, media_layouts
from nbmem.data.channels import FROM_ZERO
from nbmem.data.delimited import IsFile, filled_width
from nbmem.data.examples import UnusableError
from nbmem.data.layouts import (
    IGNORE,
    Layout,
    Match,
    assign_roles,
    clues_for,
    find_layout,
    match_layout,
    stated_roles,
    with_roles,
)
from nbmem.data.media_layouts import spell
from nbmem.data.rows import LEFT_OUT, Row, make_row
from nbmem.data.source import Reading
from nbmem.data.split_columns import Split, is_named_for_splits, split_of
from nbmem.data.suffixes import is_media_name
from nbmem.data.tables import Column, Record, Table, expanded, is_empty, read_table

_NEMO_TASKS = {"asr": "transcribe", "ast": "translate", "s2t_translation": "translate"}


def open_list(file: Path, reading: Reading, is_file: IsFile) -> Table:
    """Return a list as a table, in which each key of a nested object is a column of its own."""
    # Speech has the most roles, so its names tell a header best, whatever the model uses of it.
    clues = clues_for(media_layouts.SPEECH, reading.columns, is_file, spell)
    table = read_table(file, reading, clues, expand=lambda name: True)
    if not table.row_count:
        raise UnusableError(file, "has a header, but no rows")
    if any(isinstance(value, bytes) for column in table.columns.values() for value in column.values[:1]):
        raise UnusableError(file, "holds the files themselves: give the dataset's name, or a `save_to_disk` folder")
    return table


def read_list(file: Path, reading: Reading, layouts: Sequence[Layout], is_file: IsFile) -> list[Row]:
    """Return a `Row` for each entry of a list. `is_file` tells whether a cell names one of the media files."""
    if kaldi.is_kaldi(file):
        return kaldi.read_rows(file.parent, reading)
    if file.suffix.lower() == ".stm" and not reading.is_legacy:
        return kaldi.read_stm(file, reading)
    table = open_list(file, reading, is_file)
    if len(table.columns) == 1:  # Only names. Each text is then beside its file.
        layouts = [_without_text(layout) for layout in layouts]
    rows = _ListReader(table, reading, layouts, is_file).rows()
    if file.name.endswith(".trans.txt"):  # LibriSpeech names a clip speaker-chapter-number.
        for row in rows:
            row.speaker = row.file.partition("-")[0]
    return rows


def read_json_beside(file: Path, reading: Reading, recording: str) -> list[Row]:
    """Return the rows of a JSON file that stands beside its recording, and so need not name it."""
    clues = clues_for(media_layouts.SPEECH, is_file=is_media_name)
    written = read_table(file, reading, clues, expand=lambda name: True)

    def records() -> Iterator[Record]:
        for record in written.records():
            yield dataclasses.replace(record, cells=record.cells | {"file_name": recording})

    table = Table(file, records, has_objects=True)
    layouts = [*media_layouts.SPEECH, _without_text(media_layouts.SPEECH[0])]
    # Such a file is a recogniser's whole output. In its one record, nothing shows which of the other keys vary.
    return _ListReader(table, reading, layouts, is_media_name, asks=False).rows()


def _without_text(layout: Layout) -> Layout:
    required = {role: names for role, names in layout.required.items() if role != "text"}
    return dataclasses.replace(layout, required=required)


def _likeliest_layout(table: Table, layouts: Sequence[Layout], stated: Mapping[str, str]) -> Layout:
    """Return the layout whose roles are looked for in the cells. That is an edit's only where the names show one."""
    trainable = [layout for layout in layouts if not layout.refusal]
    edits = [layout for layout in trainable if "control" in layout.required]
    edit = find_layout(table, edits, stated, spell)
    return edit.layout if edit else next(layout for layout in trainable if layout not in edits)


class _ListReader:
    """Gives the columns of one list their roles, and then reads its rows."""

    def __init__(
        self, table: Table, reading: Reading, layouts: Sequence[Layout], is_file: IsFile, *, asks: bool = True
    ) -> None:
        """With `asks=False`, columns of unknown meaning are left out, and raise no question to the user."""
        self._table = table
        self._reading = reading
        self._is_legacy = reading.is_legacy
        self._fixed = stated_roles(table, layouts, reading)  # The roles that do not go by a column's name.
        self._layout = _likeliest_layout(table, layouts, self._fixed)
        self._is_ljspeech = False  # Its columns are then an id, the text as written, and the text as spoken.
        self._bad_row_count = 0
        self._names_by_keys: dict[tuple[str, ...], dict[str, str]] = {}
        refused = find_layout(table, [layout for layout in layouts if layout.refusal], self._fixed, spell)
        if self._is_legacy or not refused:
            self._fix_roles_by_content(is_file)
        leftovers = list_columns.Leftovers(table, self._layout, self._roles())
        self._match: Match = match_layout(
            table,
            layouts,
            reading,
            given=self._fixed,
            spell=spell,
            is_harmless=leftovers.is_harmless if asks else lambda column: True,
            is_telling=leftovers.is_telling if asks else None,
        )

    # The roles.

    def _roles(self) -> dict[str, str]:
        return assign_roles(self._table, self._layout, self._fixed, spell)

    def _column(self, role: str) -> str | None:
        return next((name for name, own_role in self._roles().items() if own_role == role), None)

    def _fix(self, name: str | None, role: str) -> None:
        """Pin a role to a column, unless that column or that role is pinned already, as by the user."""
        is_free = role == IGNORE or (role in self._layout.names and role not in self._fixed.values())
        if name and name not in self._fixed and is_free:
            self._fixed[name] = role

    def _fix_roles_by_content(self, is_file: IsFile) -> None:
        columns = self._table.columns
        by_spelling = {spell(name): name for name in columns}
        if "onset" in by_spelling:  # Beside an onset, an offset is the end. On its own it is the start.
            self._fix(by_spelling.get("offset"), "end")
        if self._is_legacy:  # nbmem 0.1 took no two times from one cell, and only the path from a nested object.
            self._fix(self._column("times"), IGNORE)
            for name in columns:
                is_nested = self._table.has_objects and "." in name and not name.endswith(".path")
                if is_nested or media_layouts.NEWER_NAMES.fullmatch(spell(name)):
                    self._fix(name, IGNORE)
        for name, column in columns.items():
            if media_layouts.holds_objects(column) and any(map(self._pieces, column.values[:10])):
                self._fix(name, "pieces")
        named = self._column("file")
        if named is None or not list_columns.names_files(columns[named], is_file):
            free = [column for name, column in columns.items() if name not in self._fixed]
            found = list_columns.find_file_column(free, is_file)
            if found is None and not self._table.has_header:
                found = next(iter(columns))
            self._fix(found, "file")
        if named is None:
            self._fix_unnamed_roles()
        if not self._column("start"):  # Then a duration is that of the whole file, which the file itself knows better.
            self._fix(self._column("duration"), IGNORE)

    def _fix_unnamed_roles(self) -> None:
        """Find the times and the text of a list that has no header, or one in another language."""
        table = self._table
        if not self._column("file") or table.has_objects:
            return

        def free_columns() -> list[Column]:
            taken = self._roles() | self._fixed
            return [column for name, column in table.columns.items() if name not in taken]

        span = list_columns.find_times(free_columns())
        if span and not self._column("start"):
            self._fix(span[0], "start")
            self._fix(span[1], "end")
        if self._column("text") or "text" not in self._layout.required:
            return
        names = list(table.columns)
        if self._roles() == {names[0]: "file"} and list_columns.is_like_ljspeech(table):
            self._fix(names[2], "text")
            self._fix(names[1], IGNORE)
            self._is_ljspeech = True
        else:
            self._fix(list_columns.find_text_column(table, free_columns()), "text")

    def _names(self, cells: Mapping[str, Any], layout: Layout, fixed: Mapping[str, str]) -> dict[str, str]:
        """Return the key for each role in one object. JSON's rows may differ, as where two lists were joined."""
        keys = (layout.title, *cells)
        if keys not in self._names_by_keys:
            alone = Table(self._table.file, lambda: [Record(1, dict(cells))])
            roles = assign_roles(alone, layout, {name: role for name, role in fixed.items() if name in cells}, spell)
            self._names_by_keys[keys] = {role: name for name, role in roles.items()}
        return self._names_by_keys[keys]

    # The rows.

    def rows(self) -> list[Row]:
        records: Iterable[Record] = self._table.records()
        if self._table.separator:
            records = _with_whole_texts(self._table, self._match.column("text"))
        names = {role: name for name, role in self._match.roles.items()}
        rows = [self._row(record, names) for record in records]
        if self._bad_row_count:
            self._report_bad_rows(are_all_bad=self._bad_row_count == len(rows))
        return [row for row in rows if not _is_annotation(row)]

    def _report_bad_rows(self, are_all_bad: bool) -> None:
        flags = [name for name, role in self._match.roles.items() if role in media_layouts.FLAG_ROLES]
        if are_all_bad:
            ignoring = with_roles(self._reading, dict.fromkeys(flags, IGNORE))
            reason = f"marks every row as bad, in {', '.join(flags)}: to train on them, set `columns={ignoring}`"
            raise UnusableError(self._table.file, reason, setting="columns")
        self._reading.note(self._table.file, f"{self._bad_row_count:,} of the rows are marked as bad, and left out.")

    def _row(self, record: Record, names: dict[str, str]) -> Row:
        if not record.cells:
            return Row(f"{self._table.file}, line {record.number}", problem=record.problem)
        if self._table.has_objects and not record.cells.keys() >= set(names.values()):
            names = names | self._names(record.cells, self._match.layout, self._fixed)
        cells = {role: record.cells[name] for role, name in names.items() if name in record.cells}
        if self._is_ljspeech and is_empty(cells.get("text")) and len(record.cells) > 1:
            cells["text"] = list(record.cells.values())[1]  # With no spoken form, the written one is used.
        row = make_row(self._with_several(cells, self._match.cells(record)), names)
        row.problem = row.problem or (record.problem if self._table.separator else "")
        if not self._is_legacy:
            row.task = _NEMO_TASKS.get(row.task, row.task)
        if names.get("channel") == "channel_selector":  # NeMo's.
            row.channel = FROM_ZERO.get(row.channel, row.channel)
        if row.problem == LEFT_OUT:
            self._bad_row_count += 1
        if self._match.splits.leaves_out(record):
            row.problem = LEFT_OUT
        used = {*names.values(), *self._match.roles}
        row.other_files = tuple(one for name, one in record.cells.items() if name not in used and is_media_name(one))
        if "control" in names and not row.controls:
            row.problem = row.problem or f"has no picture before the edit in {self._table.file.name}"
        if not row.span_s:
            row.pieces = self._pieces(cells.get("pieces"))
        elif names.get("pieces") == "supervisions" and not row.text:  # Lhotse times them from the start of their cut.
            row.pieces = [_delayed(piece, row.span_s[0]) for piece in self._pieces(cells.get("pieces"))]
        for piece in row.pieces:
            piece.channel = piece.channel or row.channel
            piece.speaker = piece.speaker or row.speaker
            piece.language = piece.language or row.language
            piece.task = piece.task or row.task
        return row

    def _with_several(self, cells: dict[str, Any], by_column: Mapping[str, Any]) -> dict[str, Any]:
        """Return the cells as `make_row` takes them. Some roles may have several columns, given in `by_column`."""
        if self._is_legacy:
            return {role: cell for role, cell in cells.items() if role not in media_layouts.NEWER_ROLES}
        return cells | {role: by_column.get(role, {}) for role in media_layouts.SEVERAL_ROLES}

    def _pieces(self, value: Any) -> list[Row]:
        """Return the timed texts in a list such as Whisper's `segments`, or none if it holds anything else."""
        if not isinstance(value, list) or not all(isinstance(piece, dict) for piece in value):
            return []
        rows = []
        for piece in value:
            cells = expanded(piece, lambda name: True)
            names = self._names(cells, media_layouts.PIECE, {})
            if "text" not in names or not names.keys() & {"start", "times"}:
                return []
            by_role = {role: cells[name] for role, name in names.items()}
            flags = {role: {name: cells[name]} for role, name in names.items()}
            row = make_row(self._with_several(by_role, flags), names)
            if self._is_held_out(cells):
                row.problem = LEFT_OUT
            rows.append(row)
        return rows

    def _is_held_out(self, piece: Mapping[str, Any]) -> bool:
        """Return whether a timed text names a split of its own that must not train, as WenetSpeech's do."""
        if self._is_legacy or self._reading.is_for_validation:
            return False
        names = [name for name in piece if is_named_for_splits(name) and name not in self._fixed]
        return any(split_of(piece[name]) is not Split.TRAINING for name in names)


def _delayed(row: Row, by_s: float) -> Row:
    if row.span_s is None:
        return row
    start_s, end_s = row.span_s
    return dataclasses.replace(row, span_s=(start_s + by_s, end_s + by_s))


def _is_annotation(row: Row) -> bool:
    """Return whether a row is a spreadsheet's line of units or of totals, which was never meant as an example."""
    return not row.text and not row.pieces and row.file.lower().rstrip(":") in ("", "total", "sum")


def _with_whole_texts(table: Table, text_column: str | None) -> Iterator[Record]:
    """Yield the records of delimited text, with each text that an unquoted separator has split put together again.

    Only a text in the last column can be. Any other row with too many cells keeps its problem.
    """
    records = list(table.records())
    surpluses = _surpluses(table, records) if text_column else itertools.repeat([])
    is_text_last = text_column == list(table.columns)[-1]
    for record, surplus in zip(records, surpluses, strict=False):
        # Cells under the empty end of a header are columns without a name. A sentence would go on with a space.
        is_unnamed_column = 0 < len(surplus) <= table.padding and not surplus[0].startswith(" ")
        is_side_note = is_unnamed_column and not surplus[0]
        if surplus and text_column and is_text_last and not is_unnamed_column:
            record.cells[text_column] = table.separator.join([record.cells[text_column], *surplus])
            record.problem = ""
        elif filled_width(surplus) and not is_side_note:
            cure = f"put quotes around a text that holds {table.separator!r}"
            record.problem = f"has too many cells in {table.file.name}: {cure}"
        else:
            record.problem = ""
        yield record


def _surpluses(table: Table, records: list[Record]) -> list[list[str]]:
    """Return each row's cells beyond the last column, without mere padding. Raise if they make up another column."""
    written = [record.surplus or [] for record in records]
    # A spreadsheet pads every row to the width of its widest, and some programs end every line in a separator.
    trailing = min(len(cells) - filled_width(cells) for cells in written)
    surpluses = []
    for cells in written:
        length = filled_width(cells) if len(cells) == table.padding else len(cells) - trailing
        surpluses.append(cells[:length])
    # Sentences hold commas, but hardly ever a tab or a pipe: where many rows have one more of those, it is a column.
    longer = sum(1 for cells in surpluses if filled_width(cells))
    are_many_longer = table.separator in ("\t", "|") and longer > len(records) / 2
    are_all_equally_longer = len(records) > 2 and all(surpluses) and len(set(map(len, surpluses))) == 1
    if are_many_longer or are_all_equally_longer:
        reason = "has more cells in its rows than in its header: name every column, or quote the texts"
        raise UnusableError(table.file, reason)
    return surpluses
