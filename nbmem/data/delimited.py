"""Cells from text with commas, semicolons, tabs or pipes.

The csv module takes any cell that begins with a quote for a quoted one. In hand-written lists and in LJSpeech such
a quote is often speech, and it would lose the quote or swallow the following rows.
"""

import re

from nbmem.data.files import MEDIA

SEPARATORS = ",;\t|"
FILE_END = rf"(?i:{'|'.join(map(re.escape, MEDIA))})"
_HOLDS_A_ROW = re.compile(rf"\n.*{FILE_END}[{SEPARATORS}]")


def split_cells(text: str, separator: str) -> list[list[str]]:
    literal = [line.split(separator) for line in text.split("\n")]
    if '"' not in text:
        return literal
    text, end = f"{text}\n", f"(?P<end>[{separator}\n])"
    quoted = re.compile(rf' *"(?:(?P<doubled>(?:[^"]|"")*+)|(?P<escaped>(?:[^"\\]|\\.)*+))" *{end}')
    unquoted = re.compile(rf"(?P<cell>[^{separator}\n]*){end}")
    rows: list[list[str]] = [[]]
    position, stray_quotes, needed_quotes = 0, False, False
    while position < len(text):
        match = quoted.match(text, position)
        if match and not _HOLDS_A_ROW.search(match[0][:-1]):
            cell = match["escaped"].replace('\\"', '"') if match["escaped"] else match["doubled"].replace('""', '"')
            needed_quotes |= not rows[-1] or '"' in cell or separator in cell or "\n" in cell
        else:
            match = unquoted.match(text, position)
            assert match
            cell = match["cell"]
            stray_quotes |= '"' in cell
        rows[-1].append(cell)
        if match["end"] == "\n":
            rows.append([])
        position = match.end()
    # Tabs and pipes are mostly written with no quoting at all, and then every quote is part of the text.
    if (separator in "\t|" and stray_quotes) or (separator == "|" and not needed_quotes):
        return literal
    return rows[:-1]
