"""Reads an Excel workbook as rows of text, each cell as the user sees it."""

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from nbmem.data.delimited import TOP_ROWS, Cells, Clues
from nbmem.data.examples import UnusableError
from nbmem.data.source import Reading
from nbmem.units import GIB

MOST_UNPACKED_BYTES = GIB
# The error values of Excel, Sheets and LibreOffice. Excel translates its own, and shows a too narrow cell as #####.
SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?(?:NAME|NOM|NOME|NOMBRE|NAAM|NAZWA|ИМЯ|VALUE|VALEUR|VALORE?|WERT|WAARDE|ЗНАЧ|REF|BEZUG|RIF|ССЫЛКА|NUM|ZAHL"
    r"|ЧИСЛО|NULL|NULO|DIV/0|ДЕЛ/0|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR)[!?]"
    r"|#(?:N/[ABD]|NV|Н/Д|GETTING_DATA|#{4,})|Err:5\d\d"
)


def read_sheet(file: Path, reading: Reading, clues: Clues) -> list[Cells]:
    """Return the rows of the sheet that holds the table: the one with a known header, or else the longest."""
    sheets = _visible_sheets(file)
    headed = [rows for rows in sheets if any(clues.count_known(cells) > 1 for cells in rows[:TOP_ROWS])]
    if len(headed) > 1:
        # Notes on another sheet may look like a header, as "Name, Description" does. Only a table names files.
        headed = [rows for rows in headed if _names_files(rows, clues)] or headed
    if len(headed) > 1:
        raise UnusableError(file, f"has a table on {len(headed)} sheets: keep one, or save one as CSV")
    if sum(1 for rows in sheets if rows) > 1:
        reading.note(file, "only the sheet that holds the table is read.")
    return max(headed or sheets, key=len, default=[])


def _names_files(rows: list[Cells], clues: Clues) -> bool:
    if not clues.is_file:
        return False
    return any(clues.is_file(cell) for cells in rows[:TOP_ROWS] for cell in cells)


def _visible_sheets(file: Path) -> list[list[Cells]]:
    import openpyxl

    sheets = []
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than the limit for a workbook")
        with warnings.catch_warnings(action="ignore"), file.open("rb") as stream:
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write a wrong size, which would hide rows.
                if sheet.sheet_state == "visible":
                    sheets.append([[_shown_text(cell) for cell in cells] for cells in sheet.iter_rows()])
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise.
        raise UnusableError(file, f"cannot be read as a workbook ({error}): save it as CSV") from error
    return sheets


def _shown_text(cell: Any) -> str:
    """Return a cell as its number format shows it, so that 007 stays 007. pandas gives only the value."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e" or isinstance(value, datetime.date):
        return "#VALUE!"  # What was typed is lost, so a date is reported as an error value is.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and cell.number_format == "0%":
        return f"{value:.0%}"
    if isinstance(value, int | float) and value == int(value):
        is_padded = not cell.number_format.strip("0")
        return str(int(value)).zfill(len(cell.number_format) if is_padded else 0)
    return str(value).replace("_x000D_", "")
