"""Tables of text, in which no cell names a file, as records: delimited text, XLSX, JSON and Parquet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbmem.data.columns import Row
from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.data.old_lists import SEPARATORS, TOP_ROWS, Table, filled_width, json_records, read_sheet, split_cells
from nbmem.data.text import MOST_LIST_BYTES, read_text

TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".psv", ".parquet", ".xlsx")
Records = dict[int, dict[str, Any] | str]  # By the number of their row. A text says what is wrong with that row.
Rank = Callable[[list[str]], int]  # How many of these cells are the names of columns that are looked for.


def read_records(file: Path, rank: Rank) -> Records:
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return dict(enumerate(_parquet_rows(file), 1))
    if suffix == ".xlsx":
        return _under_header(file, read_sheet(file), rank)
    text = read_text(file)
    if text.count("\n") > MOST_FILES:
        raise UnusableError(file, f"has more than the limit of {MOST_FILES:,} lines")
    if suffix in TABLES[:3] or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return dict(enumerate(_json_rows(file, text), 1))
    top = "\n".join(text.lstrip("\n").split("\n", TOP_ROWS)[:TOP_ROWS])

    def fitness(separator: str) -> tuple[int, int, bool]:
        """Known names tell most. Then comes how many rows have as many cells as each other, which sentences do not."""
        rows = list(csv.reader(io.StringIO(top[: csv.field_size_limit()]), delimiter=separator))
        widths = Counter(len(cells) for cells in rows if len(cells) > 1)
        named = max((rank(cells) + (len(cells) > 1) for cells in rows if rank(cells)), default=0)
        is_one_column = bool(rows) and len(rows[0]) == 1 and rank(rows[0]) > 0
        return named, (separator == ",") if is_one_column else max(widths.values(), default=0), separator != ","

    return _under_header(file, _cells(text, max(SEPARATORS, key=fitness)), rank)


def _cells(text: str, separator: str) -> Table:
    """By the standard where the file keeps to it, and otherwise as a list that was typed by hand."""
    limit = csv.field_size_limit(MOST_LIST_BYTES)
    try:
        with suppress(csv.Error):
            table = list(csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True))
            # A spreadsheet that knew no such separator has quoted each whole row.
            if not all(len(cells) == 1 and separator in cells[0] for cells in table if cells):
                return table
    finally:
        csv.field_size_limit(limit)
    return split_cells(text, separator)


def _under_header(file: Path, table: Table, rank: Rank) -> Records:
    """Titles and notes may stand above the header, and there may be none."""
    rows = {number: cells for number, cells in enumerate(table, 1) if filled_width(cells)}
    if not rows:
        raise UnusableError(file, "is empty")
    top = list(rows)[:TOP_ROWS]
    widths = Counter(filled_width(rows[number]) for number in top)
    width = max(widths, key=lambda width: (widths[width], width))
    like_names = [number for number in top if all(map(_is_like_a_name, rows[number]))]
    wide = [number for number in top if filled_width(rows[number]) >= width]
    # One usual name may be a cell of the data, such as the label "question", but hardly two, or one at the top.
    named = [number for number in like_names if rank(rows[number]) > (number not in wide[:2])]
    set_apart = len(wide) > 2 and wide[1] > wide[0] + 1 and wide[2] == wide[1] + 1 and wide[1] in like_names
    first = max(named, key=lambda number: rank(rows[number])) if named else wide[int(set_apart)]
    has_header = first in like_names or rank(rows[first]) > 1
    header = rows[first][: filled_width(rows[first])] if has_header else [""] * width
    names = [name.strip() or f"column {index}" for index, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise UnusableError(file, f"has two columns named {twice[0]}: rename one")
    if has_header and not header[0].strip():
        names[0] = "index"  # As pandas writes it.
    overfull = "has more cells than there are columns: put quotes around a text that holds the separator"
    return {
        number: overfull if filled_width(cells) > len(names) else dict(zip(names, cells, strict=False))
        for number, cells in rows.items()
        if number >= first + has_header and cells != rows[first] * has_header  # Files that were joined repeat it.
    }


def _is_like_a_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 3 and not re.search(r"[.?!。？！]\s*$|^\s*\d+\s*$", cell)


def _json_rows(file: Path, text: str) -> list[dict[str, Any] | str]:
    rows = [_json_row(record) for record in json_records(file, text)]
    if len(rows) != 1 or isinstance(whole := rows[0], str):
        return rows
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and not {"role", "from"} & lists[0][0].keys():  # Such as {"data": [...]}.
        return [one if isinstance(one, dict) else "is no object" for one in lists[0]]
    if all(isinstance(value, dict) and "0" in value for value in whole.values()):  # By column, as pandas writes it.
        return [{name: column.get(key) for name, column in whole.items()} for key in next(iter(whole.values()))]
    return rows


def _json_row(record: dict[str, Any] | Row) -> dict[str, Any] | str:
    if isinstance(record, Row):
        return record.problem
    if list(record) == ["file"]:  # That is how a value without a name arrives.
        return {"messages" if isinstance(record["file"], list) else "text": record["file"]}
    return record


def _parquet_rows(file: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    try:
        with file.open("rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream)
            if table.metadata.num_rows > MOST_FILES:
                raise UnusableError(file, f"has more than the limit of {MOST_FILES:,} rows")
            return table.read().to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise UnusableError(file, f"cannot be read as Parquet ({error})") from error
