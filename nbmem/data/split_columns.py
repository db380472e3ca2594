"""Finds the column that says which split each row of a table is in, so that test and validation rows never train.

Such a table may also be given as `validation_data`. It then gives its validation rows, or else its test rows.
"""

import functools
import re
import unicodedata
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum
from typing import Any

from nbmem.data.source import Reading
from nbmem.data.tables import Column, Record, Table

LONGEST_NAME = 40  # In characters. A longer cell is a text, and is not matched against the splits' names.


class Split(Enum):
    """A split of a dataset. Its value is a regular expression for the names that it goes by."""

    TRAINING = "train|training"
    VALIDATION = "validation|validate|valid|val|dev|development|eval|evaluation"
    TEST = "test|testing|devtest|hold[-_ ]?out|held[-_ ]?out"


# What well-known sets write after a split's name: dev-clean, train-other-500, val2017, TEST_NET, test_sft, testA.
_VARIANT = r"(?:[-_. ]?(?:clean|other|net|meeting|(?:un)?seen|(?:mis)?matched|sft|gen|set|data|images|\d++|[ab]))*"
_COLUMN_NAME = re.compile(
    r"(?:.*\.|(?:data|dataset|original|official)[-_ ]?)?(?:split|set|subset|partition|fold)s?(?:[-_ ]?(?:name|type))?",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=256)
def split_named(name: str) -> Split | None:
    """Return the split that a cell, a folder's name or a file's stem names, if it names one."""
    if len(name) > LONGEST_NAME:
        return None
    bare = unicodedata.normalize("NFKC", name).strip().strip("{}[]'\".")  # GigaSpeech writes {TEST}.
    for split in Split:
        if re.fullmatch(f"(?:public|private)?(?:{split.value}){_VARIANT}", bare, re.IGNORECASE):
            return split
    return None


def split_of(cell: Any) -> Split:
    """Return the split of a row with this cell, which may list several. Any that is not held out is for training."""
    for name in _as_list(cell):
        split = split_named(name) if isinstance(name, str) else None
        if split in (Split.VALIDATION, Split.TEST):
            return split
    return Split.TRAINING


def is_named_for_splits(name: str) -> bool:
    """Return whether a column's name is `split`, `subset` or the like."""
    return bool(_COLUMN_NAME.fullmatch(name.strip()))


def is_split_column(column: Column) -> bool:
    """Return whether a column holds splits. Under a name such as `usage`, it must hold several, and nothing else."""
    splits = {split_named(str(name)) for cell in column.values for name in _as_list(cell)}
    if is_named_for_splits(column.name):
        return bool(splits - {None})
    return None not in splits and Split.TRAINING in splits and len(splits) > 1


@dataclass(frozen=True)
class SplitFilter:
    """Chooses a table's rows by their split."""

    columns: tuple[str, ...] = ()
    kept: Split = Split.TRAINING

    def leaves_out(self, record: Record) -> bool:
        """Return whether a row is in another split than the one that is being read."""
        return bool(self.columns) and self.split_of(record) is not self.kept

    def split_of(self, record: Record) -> Split:
        """Return the split that a row's cells name."""
        return split_of([name for column in self.columns for name in _as_list(record.cells.get(column))])


def _as_list(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def find_split_filter(table: Table, reading: Reading, taken: Container[str]) -> SplitFilter:
    """Return the filter for a table's rows, and note what it leaves out. The `taken` columns mean something else."""
    free = [column for name, column in table.columns.items() if name not in taken]
    # The name alone will do here, as a column's sampled values may all come before its first held-out row.
    columns = tuple(column.name for column in free if is_named_for_splits(column.name) or is_split_column(column))
    if not columns or reading.is_legacy:
        return SplitFilter()
    for_training = SplitFilter(columns)
    splits = {for_training.split_of(record) for record in table.records() if not record.problem}
    if splits <= {Split.TRAINING}:
        return SplitFilter()
    if not reading.is_for_validation:
        reading.split_column = columns[0]
        text = f"rows whose {columns[0]} says test or validation are kept out of training."
        reading.note(table.file, f"{text} To score on them, give the same data as `validation_data`.")
        return for_training
    if Split.TRAINING not in splits:  # The user has set these rows apart already.
        return SplitFilter()
    kept = Split.VALIDATION if Split.VALIDATION in splits else Split.TEST
    reading.note(table.file, f"only the rows whose {columns[0]} says {kept.name.lower()} validate.")
    return SplitFilter(columns, kept)
