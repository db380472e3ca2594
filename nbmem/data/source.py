"""`DataSource`, which a reader of data is handed, and `Reading`, the state that it keeps while it reads."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class DataSource:
    """Where a user's data is, with the settings that say how to read it."""

    path: str  # A folder, a file, or the name of a Hugging Face dataset.
    encoding: str | None = None  # Of text that is not Unicode. None detects it.
    columns: Mapping[str, str] = field(default_factory=dict)  # The role of a table's column, by the column's name.
    # For a run that nbmem 0.1 began, which must go on with the examples that it had: ask nothing, and read as then.
    is_legacy: bool = False
    is_for_validation: bool = False  # A table with a column of splits then gives its validation rows.
    may_hold_edits: bool = False  # Whether the model can learn from pictures before and after an edit.
    shares_options: bool = False  # Whether the run has another set, for which an option may be meant.

    @classmethod
    def of(cls, source: "DataSource | str") -> "DataSource":
        """Return the source itself, or for a plain path, a source with the default settings."""
        if isinstance(source, DataSource):
            return source
        return cls(source)

    def __str__(self) -> str:
        return self.path


@dataclass
class Reading:
    """One reading of a source: its settings, what there is to tell the user, and what the result depends on."""

    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    is_legacy: bool = False
    is_for_validation: bool = False
    split_column: str = ""  # The last column that kept rows out of training, for naming a held-out split.
    named_columns: set[str] = field(default_factory=set)  # Those names in `columns` that a table had.
    folders: set[str] = field(default_factory=set)  # Only a change in one of these can change the result.
    last_encoding: str = ""  # Of the last file that was not Unicode.
    caption_encodings: dict[Path, str | None] = field(default_factory=dict)  # The one that a folder's captions share.
    # {file: {the text of a notice: how that notice names the file}}
    _notes: dict[str, dict[str, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: DataSource) -> "Reading":
        """Begin a reading with a source's settings."""
        return cls(source.encoding, source.columns, source.is_legacy, source.is_for_validation)

    def note(self, file: str | Path, text: str, sample: str = "") -> None:
        """Record how a file was read. A `sample` of the file is shown beside its name."""
        name = Path(file).name
        if sample:
            name += f" ({sample})"
        self._notes.setdefault(str(file), {})[text] = name

    def forget(self, file: str | Path) -> None:
        """Drop the notes on a file that turned out not to be data."""
        self._notes.pop(str(file), None)

    def notices(self) -> list[str]:
        """Return the notes as sentences. What holds for many files is said once."""
        names_by_text = defaultdict(list)
        for notes in self._notes.values():
            for text, name in notes.items():
                names_by_text[text].append(name)
        notices = []
        for text, names in names_by_text.items():
            if len(names) == 1:
                notices.append(f"{names[0]}: {text}")
            else:
                notices.append(f"{names[0]} and {len(names) - 1:,} more: {text}")
        return notices
