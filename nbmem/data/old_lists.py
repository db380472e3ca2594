"""List files as rows: delimited text, XLSX, JSON, and Kaldi's folder of tables."""

import csv
import datetime
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbmem.data.columns import TIMES, Columns, Row, find_roles, find_text, find_times, is_spelled_out, note_columns
from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.data.suffixes import MEDIA
from nbmem.data.text import MOST_LIST_BYTES, note, read_text

Table = list[list[str]]
TOP_ROWS = 50  # How far down the header may be.
SAMPLED_ROWS = 1000  # Enough to tell what a column holds.
SEPARATORS = ",;\t|"
FILE_END = rf"(?i:{'|'.join(map(re.escape, MEDIA))})"
_IS_MEDIA = re.compile(rf"{FILE_END}\s*$").search


def read_list(file: Path, wanted: Collection[str], is_file: Callable[[str], bool]) -> list[Row]:
    """`wanted` are the roles of the columns to use, and `is_file` tells whether a cell names one of the files."""
    if file.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet"):
        raise UnusableError(file, "is not in a format that nbmem reads: save it as CSV or XLSX")
    if file.suffix.lower() == ".xlsx":
        return _table_rows(file, read_sheet(file), "", wanted)
    if file.name in ("wav.scp", "text") and file.with_name("wav.scp").exists():
        return _kaldi_rows(file.parent)
    text = read_text(file).strip("\n")
    if not text.strip():
        raise UnusableError(file, "is empty")
    if text.count("\n") > MOST_FILES:
        raise UnusableError(file, f"has more than the limit of {MOST_FILES:,} rows")
    if re.match(r'\s*(\[\s*)?\{\s*"', text) or file.suffix.lower() in (".json", ".jsonl"):
        return json_rows(file, text, wanted)
    separator = _separator([line for line in text.split("\n", TOP_ROWS)[:TOP_ROWS] if line.strip()], is_file)
    if separator != " ":
        return _table_rows(file, split_cells(text, separator, is_file), separator, wanted)
    rows = _table_rows(file, [line.split(maxsplit=1) for line in text.split("\n")], separator, wanted)
    if file.name.endswith(".trans.txt"):  # LibriSpeech names a clip speaker-chapter-number.
        return [replace(row, speaker=row.file.partition("-")[0]) for row in rows]
    return rows


def _header_rank(cells: list[str]) -> int:
    return len({"file", "text"} & find_roles(cells).keys())


def _separator(lines: list[str], is_file: Callable[[str], bool]) -> str:
    """csv.Sniffer counts characters, and so takes a sentence's commas for it. This looks beside the files' names."""
    for line, separator in itertools.product(lines, SEPARATORS):
        if _header_rank(line.split(separator)) == 2:
            return separator
    for line in lines:
        if beside := re.search(rf'{FILE_END}"? *([{SEPARATORS}])|([{SEPARATORS}])[^{SEPARATORS}]*{FILE_END}"?$', line):
            return beside[1] or beside[2]
    spaced = [match[1] for line in lines if (match := re.match(rf"(\S+) +[^ {SEPARATORS}]", line))]
    if len(spaced) > len(lines) / 2 and 2 * sum(map(is_file, spaced)) >= len(spaced) and not is_file(lines[0]):
        return " "
    after_ids = [match[1] for line in lines if (match := re.match(rf"[^{SEPARATORS}]*([{SEPARATORS}])", line))]
    return max(SEPARATORS, key=after_ids.count)


def split_cells(text: str, separator: str, is_file: Callable[[str], bool] = lambda _: False) -> Table:
    """By the csv module, a row at a time: in typed lists and in LJSpeech, a quote is often part of what is said."""
    lines, start = text.split("\n"), 0
    records: list[tuple[list[str], list[str] | None]] = []  # The lines of each row, and its cells if they are quoted.
    while start < len(lines):
        cells, count = _quoted_row(lines, start, separator) if '"' in lines[start] else (None, 1)
        if cells and any(_holds_rows(cell, separator, is_file) for cell in cells):
            cells, count = None, 1
        records.append((lines[start : start + count], cells))
        start += count
    # Tabs and pipes are mostly written with no quoting at all, and then a quote around a cell is part of its text.
    has_strays = any('"' in raw[0] and not cells for raw, cells in records)
    needs_quotes = any(raw[0].startswith('"') or re.search('["|\n]', "".join(cells)) for raw, cells in records if cells)
    is_literal = (separator in "\t|" and has_strays) or (separator == "|" and not needs_quotes)
    table = []
    for raw, cells in records:
        if cells and len(cells) == 1 and separator in cells[0] and not _IS_MEDIA(cells[0]):
            table += split_cells(cells[0], separator)  # A spreadsheet that knew no such separator quoted the row.
        elif cells and (not is_literal or '"' in "".join(cells)):
            table.append(cells)
        else:
            table += [line.split(separator) for line in raw]
    return table


def _quoted_row(lines: list[str], start: int, separator: str) -> tuple[list[str] | None, int]:
    """The cells and the number of lines of the row that begins there, unless its quotes are not CSV's."""

    def as_typed(line: str) -> str:  # With \" for a quote, or spaces around a quoted cell.
        return re.sub(f'(?<=") +(?=[{separator}]|$)|(?<=[{separator}]) +(?=")', "", line.replace('\\"', '""'))

    typed = f'[^{separator}]*(?: [{separator}]|[{separator}] )|.*\\\\"|.*" +(?:[{separator}]|$)'
    found: tuple[list[str] | None, int] = None, 1
    for mend in (str, as_typed) if re.match(typed, lines[start]) else (str,):
        rest = (mend(lines[at]) + "\n" for at in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=separator, strict=True)
        with suppress(csv.Error):
            cells = next(reader)
            raw = "\n".join(map(mend, lines[start : start + reader.line_num]))
            if all(cell.replace('"', '""') in raw for cell in cells if '"' in cell):  # No bare cell holds a quote.
                return cells, reader.line_num
            if separator in ",;":
                found = cells, reader.line_num
    return found


def _holds_rows(cell: str, separator: str, is_file: Callable[[str], bool]) -> bool:
    """Whether a quote that one row opened, and a later one happened to close, has swallowed those between."""
    later = [line.split(separator) for line in cell.split("\n")[1:] if line.strip()]
    if any(_IS_MEDIA(part) for parts in later for part in parts[:-1]):
        return True
    names = [part.strip() for line in cell.split("\n") for part in line.split(separator)] if later else []
    return all(len(parts) > 1 for parts in later[:-1] or later) and any(map(is_file, names))


def _table_rows(file: Path, table: Table, separator: str, wanted: Collection[str]) -> list[Row]:
    table = [cells for cells in table if any(map(str.strip, cells))]
    first_file = next((index for index, cells in enumerate(table) if any(map(_IS_MEDIA, cells))), 0)
    above = table[: min(first_file, TOP_ROWS) or TOP_ROWS] if separator != " " else []
    headers = [cells for cells in above if _header_rank(cells) == 2]
    headers = headers or [cells for cells in above[: first_file or 1] if "file" in find_roles(cells)]
    if headers:  # Notes above the header, such as "Name,Description", can look like one.
        header = max(reversed(headers), key=lambda cells: len(find_roles(cells)))
        body = table[table.index(header) + 1 :]
    else:
        body = table[first_file:]
        header = _infer_header(file, body, separator, "text" in wanted)
    columns = Columns(header, wanted)
    columns.check(file)
    if not body:
        raise UnusableError(file, "has a header, but no rows")
    if "text" in wanted and separator:
        body, misfits = _fitted(file, body, separator, columns)
    else:
        misfits = set()
    rows = list(map(columns.read, body))
    for index in misfits:
        rows[index].problem = f"has too many cells in {file.name}: put quotes around a text that holds {separator!r}"
    given = {index: name.strip() for index, name in enumerate(header) if headers and name.strip()}
    filled = {index for cells in body for index, cell in enumerate(cells) if cell.strip()}
    names = {at: given.get(at, f"column {at + 1}") for at in sorted({*filled, *given, *columns.roles.values()})}
    note_columns(file, {names[index]: role for role, index in columns.roles.items()}, list(names.values()))
    return rows


def _fitted(file: Path, body: Table, separator: str, columns: Columns) -> tuple[Table, set[int]]:
    """The rows with a text that held the separator, unquoted, put together again, and those that still do not fit."""
    width, padded = filled_width(columns.header), len(columns.header)
    # A spreadsheet pads every row to the width of its widest, and some programs end every line in a separator.
    trailing = min(max(0, len(cells) - max(filled_width(cells), width)) for cells in body)
    body = [
        cells[: max(filled_width(cells), width) if len(cells) == padded else len(cells) - trailing] for cells in body
    ]
    longer = {index: cells for index, cells in enumerate(body) if len(cells) > width}
    # Sentences hold commas, but hardly ever a tab or a pipe: where many rows have one more of those, it is a column.
    is_column = separator in "\t|" and sum(filled_width(cells) > width for cells in body) > len(body) / 2
    if is_column or (len(longer) == len(body) > 2 and len(set(map(len, body))) == 1):
        raise UnusableError(
            file, "has more cells in its rows than in its header: name every column, or quote the texts"
        )
    misfits = set()
    for index, cells in longer.items():
        is_unnamed = width < len(cells) <= padded and not cells[width].startswith(" ")
        if columns.roles.get("text") == width - 1 and not is_unnamed:
            body[index] = [*cells[: width - 1], separator.join(cells[width - 1 :])]
        elif filled_width(cells) > width and (
            cells[width] or not is_unnamed
        ):  # After an empty column, it is a side note.
            misfits.add(index)
    return body, misfits


def filled_width(cells: Sequence[str]) -> int:
    """Without the empty cells at the end."""
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _infer_header(file: Path, body: Table, separator: str, needs_text: bool) -> list[str]:
    if not body:
        raise UnusableError(file, "is empty")
    widths = list(map(filled_width, body))
    width = min((width for width in widths if width > 1), default=1)
    position = next((index for index, cell in enumerate(body[0]) if _IS_MEDIA(cell)), 0)
    if separator in ("\t", "|") and widths.count(3) > len(body) / 2:
        width = 3  # A few rows may lack their last cell.
    sample = [cells[:width] for cells, filled in zip(body, widths, strict=True) if filled >= width][:SAMPLED_ROWS]
    columns = list(zip(*sample, strict=True))
    roles = {position: "file"}
    if (start := find_times(columns)) is not None:
        roles |= {start: "start", start + 1: "end"}
    others = {index: cells for index, cells in enumerate(columns) if index not in roles}
    triples = [cells[1:3] for cells, filled in zip(body, widths, strict=True) if filled == 3]
    text = None
    if not needs_text or not others:
        return [roles.get(index, "") for index in range(max(roles) + 1)]
    if (
        list(roles) == [0]
        and len(triples) > len(body) / 2
        and is_spelled_out(*zip(*triples[:SAMPLED_ROWS], strict=True))
    ):
        text, width = 2, 3
        for cells in (cells for cells, filled in zip(body, widths, strict=True) if filled == 2):
            cells[2:] = cells[1:2]  # It had nothing to spell out.
    elif len(others) == 1:
        [text] = others
    elif separator not in (",", ";"):
        text = find_text(dict(others))
    elif len(body) > 2 and len(set(widths)) == 1:  # A comma may as well be the text's own, unless only numbers follow.
        worded = [index for index, cells in others.items() if not "".join(cells).isdigit()]
        text = worded[0] if len(worded) == 1 else None
    if text is None:
        raise UnusableError(file, "does not say which column is the text: give it a header with file_name and text")
    return [(roles | {text: "text"}).get(index, "other") for index in range(max(width, position + 1))]


def read_sheet(file: Path) -> Table:
    import openpyxl

    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_LIST_BYTES:
                raise ValueError("it unpacks to more than the limit for a list")
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
            tables = []
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
                if sheet.sheet_state == "visible":
                    tables.append([[_cell_text(cell) for cell in cells] for cells in sheet.iter_rows()])
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise UnusableError(file, f"cannot be read as a workbook ({error}): save it as CSV") from error
    headed = [table for table in tables if any(_header_rank(cells) == 2 for cells in table[:TOP_ROWS])]
    if len(headed) > 1:
        raise UnusableError(file, f"has a list on {len(headed)} sheets: keep one, or save one as CSV")
    if sum(map(bool, tables)) > 1:
        note(file, "only the sheet that holds the list is read.")
    return max(headed or tables, key=len, default=[])


def _cell_text(cell: Any) -> str:
    if cell.data_type == "e" or isinstance(cell.value, datetime.date):
        return "#VALUE!"  # What was typed is lost.
    if isinstance(cell.value, bool):
        return str(cell.value).upper()
    if isinstance(cell.value, int | float) and cell.number_format == "0%":
        return f"{cell.value:.0%}"
    if isinstance(cell.value, int | float) and cell.value == int(cell.value):
        return str(int(cell.value)).zfill(0 if cell.number_format.strip("0") else len(cell.number_format))
    return "" if cell.value is None else str(cell.value).replace("_x000D_", "")


def json_rows(file: Path, text: str, wanted: Collection[str], recording: str = "") -> list[Row]:
    """A file that stands beside its `recording` need not name it."""
    rows = []
    used: dict[str, str] = {}
    layouts: dict[tuple[str, ...], Columns] = {}
    for record in json_records(file, text):
        if isinstance(record, Row):
            rows.append(record)
            continue
        columns = layouts.get(keys := tuple(record)) or layouts.setdefault(keys, Columns(keys, wanted))
        rows.append(row := _json_row(record, columns))
        used |= {keys[index]: role for role, index in columns.roles.items()}
        row.file = recording or row.file
        for key in keys if "start" in wanted and "text" in wanted and not row.span_s else ():
            if parts := _timed_parts(record[key], row):
                row.parts, used[key] = parts, "timed text"
                break
    if layouts and not recording and not any(row.file and (row.parts or row.text or row.is_blank) for row in rows):
        next(iter(layouts.values())).check(file)
    note_columns(file, used, list(dict.fromkeys(key for keys in layouts for key in keys)))
    return rows


def _json_row(record: dict[str, Any], columns: Columns) -> Row:
    values = [value.get("path") if isinstance(value, dict) else value for value in record.values()]
    cells = ["" if value is None else value if isinstance(value, str) else json.dumps(value) for value in values]
    row = columns.read(cells)
    if "text" in columns.roles and isinstance(values[columns.roles["text"]], list):
        row.problem = "has several texts: give one in each row"
    return row


def _timed_parts(value: Any, whole: Row) -> list[Row]:
    """From a list within a record, such as Whisper's `segments` or the `chunks` of transformers' pipeline."""
    parts = []
    for record in value if isinstance(value, list) and all(isinstance(one, dict) for one in value) else []:
        if isinstance(times := record.get("timestamp"), list):
            record = dict(zip(TIMES[:2], (time or "-1" for time in times), strict=False)) | record
        columns = Columns(tuple(record))
        if not {"text", "start"} <= columns.roles.keys():
            return []
        part = _json_row(record, columns)
        inherited = {name: getattr(part, name) or getattr(whole, name) for name in ("speaker", "language", "task")}
        parts.append(replace(part, **inherited))
    return parts


def json_records(file: Path, text: str) -> Iterator[dict[str, Any] | Row]:
    """Of JSON Lines, an array, or a mapping from files to their texts. A Row stands for what is broken."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
    try:
        values = [decoder.decode(text)]
    except (ValueError, RecursionError) as error:
        if not re.search(r"^[ \t]*(\{.*\}|\[\s*\{.*\}\s*\]),?[ \t]*$", text, re.MULTILINE):
            raise UnusableError(file, f"is not valid JSON ({error})") from error
        values = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                values += [decoder.decode(line.rstrip(", \t"))] if line.strip("[] \t") else []
            except (ValueError, RecursionError):
                values.append(Row(f"{file}, line {number}", problem="is not valid JSON"))
    whole = values[0] if len(values) == 1 else values
    if isinstance(whole, dict) and all(re.search(f"{FILE_END}$", name) for name in whole):
        whole = [(cell if isinstance(cell, dict) else {"text": cell}) | {"file": name} for name, cell in whole.items()]
    for value in whole if isinstance(whole, list) else [whole]:
        yield value if isinstance(value, dict | Row) else {"file": value}


def _kaldi_rows(folder: Path) -> list[Row]:
    def table(name: str) -> dict[str, str]:
        if name in ("segments", "utt2spk") and not (folder / name).is_file():
            return {}
        lines = [line.split(maxsplit=1) for line in read_text(folder / name).split("\n")]
        values: dict[str, str] = {}
        for key, *rest in filter(None, lines):
            if values.setdefault(key, value := "".join(rest).strip()) != value:
                raise UnusableError(folder / name, f"has two different lines for {key}: keep one")
        return values

    files, texts, segments, speakers = map(table, ("wav.scp", "text", "segments", "utt2spk"))
    rows, columns = [], Columns(("file", "text", "speaker", "start", "end"))
    for key in segments | texts if segments else files | texts:
        recording, *times = segments.get(key, "").split() or [key]
        cells = [files.get(recording, key).strip('"'), texts.get(key, ""), speakers.get(key, ""), *times]
        row = columns.read(cells)
        row.is_blank &= key in texts
        if recording not in files:
            row = replace(row, problem="is not in wav.scp")
        elif row.file.endswith("|"):
            row = Row(key, problem="is a command in wav.scp, and nbmem runs none: give the audio file's path")
        rows.append(row)
    return rows
