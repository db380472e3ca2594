"""Splits delimited text (CSV and its kin) into cells, and finds the header among its rows.

A file that keeps to the CSV standard is streamed through the csv module. Many do not: in typed lists and in LJSpeech a
quote is often part of what is said. pandas and pyarrow fail on those, or join rows in silence, so they are split here a
row at a time. The invariant is that a stray quote never swallows the rows after it.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from nbmem.data.decoding import TextFile
from nbmem.data.suffixes import MEDIA_PATTERN, is_media_name

SEPARATORS = ",;\t|"
TOP_ROWS = 50  # How far down the header may be.
MOST_LINES_IN_A_ROW = 2000  # In a file with stray quotes. It keeps the search for a closing quote linear.
MOST_CELL_CHARACTERS = 2**31 - 1
FEWEST_ROWS_TO_COMPARE = 6  # To tell a header by the cells under it.
ROWS_PER_CLASS = 3
_NUMBER_OR_DATE = re.compile(r"[-+#]?\d[-+/.,:\dT ]*(?:[AP]M)? ?(?:Z|GMT[-+\d:]*)?|#VALUE!")

Cells = list[str]
IsFile = Callable[[str], bool]


@dataclass(frozen=True)
class Clues:
    """What the caller knows about a table, which tells its separator and its header from its content."""

    is_known: Callable[[str], bool]  # Whether a cell is the name of a column that the caller knows.
    is_file: IsFile | None = None  # For a list of media files: whether a cell names one of them.

    def count_known(self, cells: Iterable[str]) -> int:
        """Return how many different known names the cells hold."""
        return sum(self.is_known(cell) for cell in set(cells))


def filled_width(cells: Sequence[str]) -> int:
    """Return the number of cells, without the empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def is_code_fence(line: str) -> bool:
    """Return whether a line is only the ``` around a table that was copied from a chat or a README."""
    return line.startswith("```") and bool(re.fullmatch(r"```\w*\s*", line))


# The separator.


def find_separator(file: TextFile, clues: Clues) -> str:
    """Return the separator. csv.Sniffer only counts characters, and so takes a sentence's commas for it."""
    lines = list(itertools.islice((line for line in file.lines() if line.strip()), TOP_ROWS))
    if clues.is_file:
        return _separator_of_files(lines, clues, clues.is_file)
    top = "\n".join(lines)[: 2**17 - 1]  # The csv module takes no longer cell by default.
    return max(SEPARATORS, key=lambda separator: _fitness(top, separator, clues))


def _fitness(top: str, separator: str, clues: Clues) -> tuple[int, int, bool]:
    """Score a separator: first by the known names that it sets apart, then by how many rows it makes equally wide."""
    rows = list(csv.reader(io.StringIO(top), delimiter=separator))
    names = 0
    for cells in rows:
        known = clues.count_known(cells)
        if known:
            names = max(names, known + 1 if len(cells) > 1 else known)
    has_one_column = bool(rows) and len(rows[0]) == 1 and clues.is_known(rows[0][0])
    if has_one_column:  # Any separator is then part of a text. CSV's is the one that a program would have quoted.
        equally_wide = int(separator == ",")
    else:
        equally_wide = max(Counter(len(cells) for cells in rows if len(cells) > 1).values(), default=0)
    return names, equally_wide, separator != ","


def _separator_of_files(lines: list[str], clues: Clues, is_file: IsFile) -> str:
    """Return what stands between the header's names, or else beside the files' names. That may be a space."""
    above_files = itertools.takewhile(lambda line: not re.search(MEDIA_PATTERN, line), lines)
    headers = [(clues.count_known(line.split(one)), one) for line in above_files for one in SEPARATORS]
    after_name = rf'{MEDIA_PATTERN}"? *([{SEPARATORS}])'
    before_last_name = rf'([{SEPARATORS}])[^{SEPARATORS}]*{MEDIA_PATTERN}"?$'
    # Of equally good headers the last counts, because notes stand above the real one.
    known, separator = max(reversed(headers), key=lambda header: header[0], default=(0, ""))
    if known > 1:
        return separator
    for line in lines:
        beside = re.search(f"{after_name}|{before_last_name}", line)
        if beside:
            return beside[1] or beside[2]
    first_words = re.findall(rf"^(\S+) +[^ \n{SEPARATORS}]", "\n".join(lines), re.MULTILINE)
    are_files = 2 * sum(map(is_file, first_words)) >= len(first_words)
    if len(first_words) > len(lines) / 2 and are_files and not is_file(lines[0]):
        return " "
    after_ids = re.findall(rf"^[^\n{SEPARATORS}]*([{SEPARATORS}])", "\n".join(lines), re.MULTILINE)
    return max(SEPARATORS, key=after_ids.count)


# The cells.


def row_reader(file: TextFile, separator: str, clues: Clues) -> Callable[[], Iterable[Cells]]:
    """Return a function that gives the file's rows, each time that it is called."""
    if separator == " ":
        return lambda: (line.split(maxsplit=1) for line in file.lines())
    # A list of files is never taken on trust: two stray quotes in it make valid CSV of the rows between them.
    if not clues.is_file:
        is_spaced = _has_space_after_separators(file, separator)
        if _is_standard(file, separator, is_spaced):
            return lambda: _standard_rows(file, separator, is_spaced)
    rows = split_cells(list(file.lines()), separator, clues.is_file)
    return lambda: rows


def _has_space_after_separators(file: TextFile, separator: str) -> bool:
    """Return whether it was typed as `a, b, c`. In any other file, spaces that begin a cell are its indentation."""
    lines = [line for line in itertools.islice(file.lines(), TOP_ROWS) if separator in line]
    if not lines:
        return False
    first_is_spaced = not re.search(f"[{separator}][^ {separator}]", lines[0])
    spaced = sum(f"{separator} " in line for line in lines)
    quoted = sum(bool(re.search(f'[{separator}] "[^{separator}]', line)) for line in lines)
    is_never_tight = not any(f'{separator}"' in line for line in lines)
    return (first_is_spaced and spaced > len(lines) / 2) or (is_never_tight and quoted > len(lines) / 2)


def _standard_rows(file: TextFile, separator: str, is_spaced: bool) -> Iterator[Cells]:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))  # A cell may hold a whole document.
    lines = (line + "\n" for line in file.lines())
    return csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=is_spaced)


def _is_standard(file: TextFile, separator: str, is_spaced: bool) -> bool:
    """Return whether the csv module, in its strict mode, reads the whole file as it was meant."""
    # A spreadsheet that did not know the separator has quoted each whole row, which is valid, but not what was meant.
    is_each_row_quoted = True
    try:
        for cells in _standard_rows(file, separator, is_spaced):
            if cells and not (len(cells) == 1 and separator in cells[0]):
                is_each_row_quoted = False
    except csv.Error:
        return False
    return not is_each_row_quoted


@dataclass(frozen=True, slots=True)
class _Row:
    lines: list[str]
    unquoted: Cells | None  # Its cells by CSV's rules, if it has quotes and they keep to those.


def split_cells(lines: list[str], separator: str, is_file: IsFile | None = None) -> list[Cells]:
    """Split lines into rows of cells, where some quotes may be CSV's and others part of a text."""
    rows = []
    start = 0
    while start < len(lines):
        rows.append(_next_row(lines, start, separator, is_file))
        start += len(rows[-1].lines)
    quotes_are_text = _quotes_are_text(rows, separator)
    table = []
    for row in rows:
        cells = row.unquoted
        if cells and len(cells) == 1 and separator in cells[0] and not is_media_name(cells[0]):
            table += split_cells(cells[0].split("\n"), separator)  # A spreadsheet has quoted the whole row.
        elif cells and (not quotes_are_text or '"' in "".join(cells)):
            table.append(cells)
        else:
            table += [line.split(separator) for line in row.lines]
    return table


def _quotes_are_text(rows: list[_Row], separator: str) -> bool:
    """Return whether a quote around a cell is part of its text. Tabs and pipes are mostly written with no quoting."""
    if separator not in "\t|":
        return False
    if any('"' in row.lines[0] and not row.unquoted for row in rows):
        return True
    for row in rows:
        needs_quoting = row.unquoted and re.search('["|\n]', "".join(row.unquoted))
        if needs_quoting or row.lines[0].startswith('"'):
            return False
    return separator == "|"


def _next_row(lines: list[str], start: int, separator: str, is_file: IsFile | None) -> _Row:
    """Return the row that begins at a line. It takes in more lines only where a quoted cell spans them."""
    single_line = _Row([lines[start]], None)
    if '"' not in lines[start]:
        return single_line
    row, is_clean = _quoted_row(lines, start, separator, mend=False)
    if not is_clean and _is_typed(lines[start], separator):
        mended, _ = _quoted_row(lines, start, separator, mend=True)
        row = mended or row
    if row is None or any(_holds_rows(cell, separator, is_file) for cell in row.unquoted or []):
        return single_line
    return row


def _quoted_row(lines: list[str], start: int, separator: str, *, mend: bool) -> tuple[_Row | None, bool]:
    """Read one row by CSV's rules. Return it, or None, and whether every quote in it kept to those rules."""
    taken = []

    def following_lines() -> Iterator[str]:
        for at in range(start, min(start + MOST_LINES_IN_A_ROW, len(lines))):
            taken.append(_as_csv(lines[at], separator) if mend else lines[at])
            yield taken[-1] + "\n"

    try:
        cells = next(csv.reader(following_lines(), delimiter=separator, strict=True))
    except csv.Error:
        return None, False
    written = "\n".join(taken)
    is_clean = all(cell.replace('"', '""') in written for cell in cells if '"' in cell)
    if not is_clean and separator not in ",;":  # Beside tabs or pipes, a bare quote means that nothing is quoted.
        return None, False
    return _Row(lines[start : start + len(taken)], cells), is_clean


def _is_typed(line: str, separator: str) -> bool:
    """Return whether a line seems typed by hand: with a backslash before a quote, or spaces beside a separator."""
    space_beside_separator = f"[^{separator}]*(?: [{separator}]|[{separator}] )"
    space_after_quote = f'.*" +(?:[{separator}]|$)'
    return '\\"' in line or bool(re.match(f"{space_beside_separator}|{space_after_quote}", line))


def _as_csv(line: str, separator: str) -> str:
    """Mend what people type: a backslash before a quote, and spaces around a quoted cell."""
    return re.sub(f'(?<=") +(?=[{separator}]|$)|(?<=[{separator}]) +(?=")', "", line.replace('\\"', '""'))


def _holds_rows(cell: str, separator: str, is_file: IsFile | None) -> bool:
    """Return whether a quote that one row opened, and a later one happened to close, has swallowed those between."""
    first, *others = (line.split(separator) for line in cell.split("\n"))
    later = [parts for parts in others if "".join(parts).strip()]
    if any(is_media_name(part) for parts in later for part in parts[:-1]):
        return True
    if not later or not is_file:
        return False
    are_like_rows = all(len(parts) > 1 for parts in later[:-1] or later)
    return are_like_rows and any(is_file(part.strip()) for parts in (first, *later) for part in parts)


# The header.


@dataclass(frozen=True)
class Head:
    """How a table begins. Titles and notes may stand above its header, and it may have none."""

    header: Cells | None
    first_row: int  # The number of the first row of data.
    width: int


def find_head(top: dict[int, Cells], separator: str, clues: Clues) -> Head:
    """Return the head of a table, from its first rows that are not empty, by their numbers."""
    if clues.is_file:
        top = _without_titles(top, clues.is_file)
        number = _header_above_files(top, separator, clues, clues.is_file)
    else:
        number = _header_above_texts(top, clues)
    if number is not None:
        return Head(top[number], number + 1, filled_width(top[number]))
    if not clues.is_file:
        width = _commonest_width(top.values())
        return Head(None, _wide_rows(top)[0], width)
    first_row = _first_with_file(top) or min(top)
    return Head(None, first_row, _width_of_list([cells for at, cells in top.items() if at >= first_row], separator))


def _without_titles(top: dict[int, Cells], is_file: IsFile) -> dict[int, Cells]:
    """Drop the title rows above a list that names its files by ids: rows that are narrower, and name no file."""
    if _first_with_file(top) is not None:
        return top
    width = _commonest_width(top.values())
    first = next(number for number, cells in top.items() if filled_width(cells) >= width or any(map(is_file, cells)))
    return {number: cells for number, cells in top.items() if number >= first}


def _commonest_width(rows: Iterable[Cells]) -> int:
    counts = Counter(filled_width(cells) for cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _width_of_list(rows: list[Cells], separator: str) -> int:
    """Return the number of columns in a list of files. A sentence's unquoted commas only ever widen a row."""
    narrowest = min((filled_width(cells) for cells in rows if filled_width(cells) > 1), default=1)
    if separator in ("\t", "|"):
        counts = Counter(filled_width(cells) for cells in rows)
        commonest, count = counts.most_common(1)[0]
        if count > len(rows) / 2:  # A few rows may lack their last cell.
            return max(commonest, narrowest)
    return narrowest


def _first_with_file(top: dict[int, Cells]) -> int | None:
    return next((number for number, cells in top.items() if any(map(is_media_name, cells))), None)


def _is_like_a_header(cells: Cells) -> bool:
    """Return whether every cell could be a name: short, and no sentence, number or date."""
    for cell in map(str.strip, cells):
        is_sentence = len(cell) > 40 or len(cell.split()) > 3 or cell.endswith(tuple(".?!。？！"))
        if is_sentence or _NUMBER_OR_DATE.fullmatch(cell):
            return False
    return True


def _header_above_files(top: dict[int, Cells], separator: str, clues: Clues, is_file: IsFile) -> int | None:
    """Return the number of the header's row in a list of files, if it has one."""
    if separator == " ":
        return None
    first_file = _first_with_file(top)
    above = [number for number in top if first_file is None or number < first_file]
    # Of equally good rows the last counts: notes above the header, such as "Name,Description", can look like one.
    best = max(reversed(above), key=lambda number: clues.count_known(top[number]), default=None)
    if best is None or clues.count_known(top[best]) > 1:
        return best
    if first_file is None:  # The rows name their files by ids, so only the first row can be told from them.
        candidates = [number for number in above[:1] if not any(map(is_file, top[number]))]
        rows = list(top.values())[1:]
    else:
        candidates = above[::-1]
        rows = [cells for number, cells in top.items() if number >= first_file]
    width = _width_of_list(rows, separator) if rows else 1
    for number in candidates:
        cells = top[number]
        if clues.count_known(cells) and filled_width(cells) >= min(width, 2):
            return number
        is_like_an_id = first_file is None and re.search(r"\d", cells[0])
        if filled_width(cells) == width and _is_like_a_header(cells) and not is_like_an_id:
            return number
    return None


def _wide_rows(top: dict[int, Cells]) -> list[int]:
    """Return the numbers of the rows that are as wide as the table, but for a first one that a gap shows is a note."""
    width = _commonest_width(top.values())
    wide = [number for number, cells in top.items() if filled_width(cells) >= width]
    if len(wide) > 2 and wide[1] > wide[0] + 1 and wide[2] == wide[1] + 1 and _is_like_a_header(top[wide[1]]):
        return wide[1:]
    return wide


def _header_above_texts(top: dict[int, Cells], clues: Clues) -> int | None:
    """Return the number of the header's row in a table of texts, if it has one."""
    wide = _wide_rows(top)
    named = []
    for number, cells in top.items():
        # One known name may be a cell of the data, such as the label "question", but hardly two, or one at the top.
        fewest = 1 if number in wide[:2] else 2
        if _is_like_a_header(cells) and clues.count_known(cells) >= fewest:
            named.append(number)
    if named:
        return max(named, key=lambda number: clues.count_known(top[number]))
    first, *rest = (top[number] for number in wide)
    if _is_like_a_header(first) or clues.count_known(first) > 1:
        return wide[0]
    # A name may be a whole question, as in a survey. It then shows by being unlike the cells under it.
    columns = ([cell.strip() for cell in column] for column in zip(first, *rest, strict=False))
    return wide[0] if any(_is_unlike(name, cells) for name, *cells in columns) else None


def _is_unlike(name: str, cells: Cells) -> bool:
    """Return whether words stand above nothing but numbers or dates, or above a few classes of which they are none."""
    counts = Counter(filter(None, cells))
    is_worded = re.search(r"[^\W\d_]{2}", name) and not _NUMBER_OR_DATE.fullmatch(name)
    if counts.total() < FEWEST_ROWS_TO_COMPARE or name in counts or not is_worded:
        return False
    are_numbers = all(_NUMBER_OR_DATE.fullmatch(cell) for cell in counts)
    return are_numbers or min(counts.values()) >= ROWS_PER_CLASS
