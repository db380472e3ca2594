"""How nbmem 0.1 read data. A run that it began goes on with these rules, or its examples would not be the same."""

import re
from collections.abc import Sequence


def natural_order(folded_name: str) -> list[str | int]:
    """Return the key by which it sorted files. Unlike natsort's, it puts accented letters after z."""
    parts = re.split("([0-9]+)", folded_name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def captions_in(lines: Sequence[str]) -> list[str]:
    """Return its captions for the lines of a file: each line is one, unless the line before ends in a comma."""
    return "\n".join(line for line in lines if line).replace(",\n", ", ").split("\n")
