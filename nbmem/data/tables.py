"""The one reader of tables: it turns delimited text, XLSX, JSON, JSON Lines or Parquet into named columns.

It knows nothing of what a column means, which is for `layouts` to say. It goes through the file once to find every
column, even one that only the last row has, and again each time that the rows are asked for. CSV, JSON Lines and
Parquet are streamed, so memory does not grow with their length.

A cell of delimited text or of a workbook is always a string. JSON and Parquet keep their types, and their nesting.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem.data import delimited, json_rows, parquet, suffixes
from nbmem.data.decoding import TextFile
from nbmem.data.delimited import Cells, Clues, filled_width
from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.data.sheets import read_sheet
from nbmem.data.source import Reading

SAMPLED_VALUES = 1000  # Enough to tell what a column holds.
PARQUET_BATCH_ROWS = 256
TOO_MANY_CELLS = "has more cells than there are columns: put quotes around a text that holds the separator"


@dataclass(slots=True)
class Record:
    """One row of a table."""

    number: int  # Counted from 1, as an editor counts lines or a spreadsheet rows.
    cells: dict[str, Any]  # By the column's name. A column that the row lacks is left out.
    problem: str = ""  # Why it cannot be used. Continues a sentence that begins with the row.
    surplus: Cells | None = None  # In delimited text, the cells after the last column.


@dataclass
class Column:
    """What one column holds, as far as that tells its meaning."""

    name: str
    values: list[Any] = field(default_factory=list)  # The first thousand that are not empty.
    filled: int = 0  # How many rows have a value.
    varies: bool = False  # Whether any two values differ.

    def add(self, value: Any) -> None:
        if is_empty(value):
            return
        self.filled += 1
        if len(self.values) < SAMPLED_VALUES:
            self.values.append(value)
        if not self.varies and value != self.values[0]:
            self.varies = True


def is_empty(value: Any) -> bool:
    """Return whether a cell says nothing. 0 and false do say something."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict | bytes):
        return not value
    return value is None or value != value  # Only NaN differs from itself.


class Table:
    """Named columns, and the rows under them. Without a header, the names are "column 1" and so on."""

    def __init__(
        self,
        file: Path,
        records: Callable[[], Iterable[Record]],
        names: Iterable[str] = (),
        *,
        has_header: bool = True,
        has_objects: bool = False,
        separator: str = "",
        padding: int = 0,
    ) -> None:
        self.file = file
        self.records = records  # Gives the rows, each time that it is called.
        self.has_header = has_header
        self.has_objects = has_objects  # Whether its rows are objects with keys of their own, as in JSON or Parquet.
        self.separator = separator  # Empty unless it is delimited text.
        self.padding = padding  # How many empty cells end the header, as where a spreadsheet has filled up the rows.
        self.columns = {name: Column(name) for name in names}
        self.row_count = 0
        for record in records():
            self.row_count += 1
            if self.row_count > MOST_FILES:
                raise UnusableError(file, f"has more than the limit of {MOST_FILES:,} rows")
            for name, value in record.cells.items():
                if name not in self.columns:
                    self.columns[name] = Column(name)
                self.columns[name].add(value)


def read_table(file: Path, reading: Reading, clues: Clues, expand: Callable[[str], bool] | None = None) -> Table:
    """Read a table of any format. `layouts.clues_for` gives the clues.

    Where `expand` accepts a column's name, each key of an object in that column becomes a column, such as `audio.path`.
    """
    suffix = file.suffix.lower()
    if suffix in suffixes.UNREAD_TABLES:
        raise UnusableError(file, "is not in a format that nbmem reads: save it as CSV or XLSX")
    if suffix == ".parquet":
        return _table_of_objects(file, lambda: enumerate(_parquet_rows(file), 1), expand)
    if suffix == ".xlsx":
        rows = read_sheet(file, reading, clues)
        return _table_of_cells(file, lambda: rows, "", clues)
    text = TextFile(file, reading)
    if not any(block.strip() for block in text.blocks()):
        raise UnusableError(file, "is empty")
    if suffix in suffixes.JSON or json_rows.looks_like_json(text):
        return _table_of_objects(file, json_rows.row_reader(text, lists_files=bool(clues.is_file)), expand)
    separator = delimited.find_separator(text, clues)
    return _table_of_cells(file, delimited.row_reader(text, separator, clues), separator, clues)


def _parquet_rows(file: Path) -> Iterator[dict[str, Any]]:
    import pyarrow

    try:
        yield from parquet.read_rows(file, PARQUET_BATCH_ROWS)
    except (OSError, pyarrow.ArrowException) as error:
        raise UnusableError(file, f"cannot be read as Parquet ({error}): save it as CSV") from error


def _table_of_objects(
    file: Path, rows: Callable[[], json_rows.NumberedRows], expand: Callable[[str], bool] | None
) -> Table:
    def records() -> Iterator[Record]:
        for number, row in rows():
            if row is None:
                yield Record(number, {}, "is not valid JSON")
            elif expand:
                yield Record(number, expanded(row, expand))
            else:
                yield Record(number, row)

    return Table(file, records, has_objects=True)


def expanded(row: dict[str, Any], expand: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    """Return the row with the keys of its objects as cells of their own, at any depth."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and expand(name):
            cells |= expanded(value, expand, f"{name}.")
        else:
            cells[name] = value
    return cells


def _table_of_cells(file: Path, rows: Callable[[], Iterable[Cells]], separator: str, clues: Clues) -> Table:
    def filled_rows() -> Iterator[tuple[int, Cells]]:
        for number, cells in enumerate(rows(), 1):
            width = filled_width(cells)
            if width > 1 or (width == 1 and not delimited.is_code_fence(cells[0])):
                yield number, cells

    top = dict(itertools.islice(filled_rows(), delimited.TOP_ROWS))
    if not top:
        raise UnusableError(file, "is empty")
    head = delimited.find_head(top, separator, clues)
    names = _column_names(head)

    def records() -> Iterator[Record]:
        for number, cells in filled_rows():
            if number < head.first_row or cells == head.header:  # Files that were joined repeat their header.
                continue
            surplus = cells[head.width :]
            problem = TOO_MANY_CELLS if filled_width(surplus) else ""
            yield Record(number, dict(zip(names, cells, strict=False)), problem, surplus)

    padding = len(head.header) - head.width if head.header else 0
    return Table(file, records, names, has_header=bool(head.header), separator=separator, padding=padding)


def _column_names(head: delimited.Head) -> list[str]:
    """Return a different name for each column."""
    names: dict[str, None] = {}
    for index in range(head.width):
        name = head.header[index].strip() if head.header else ""
        if head.header and index == 0 and not name:
            name = "index"  # pandas writes its index under no name.
        if name in names:
            name = f"{name} (column {index + 1})"
        names[name or f"column {index + 1}"] = None
    return list(names)
