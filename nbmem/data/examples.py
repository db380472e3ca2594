"""What every reader returns, and which of the examples are held out for validation when the user names none."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from nbmem.errors import InputError

MOST_FILES = 2_000_000  # In a folder or a zip, and rows in a list. Far above real use: it stops a wrong path at once.
Turn = tuple[str, str, bool]  # Of a conversation: the role, what is said, and whether that is trained.


@dataclass(frozen=True, slots=True)
class Example:
    """One thing to learn from. It says where the content is and how large, and holds none of it but text."""

    file: str
    text: str = ""
    start_s: float = 0.0  # Where in a longer recording this clip begins.
    duration_s: float = 0.0
    height: int = 0
    width: int = 0
    variant: int = 0  # Tells apart the augmentations of one file, such as a flip, or a document's passages.
    segments: tuple[tuple[float, float, str], ...] = ()  # Of a cut from a long recording: start, end in the clip, text.
    speaker: str = ""
    fps: float = 0.0  # Of the video file, before any stride. A frame folder has none, and its times count frames.
    language: str = ""  # As its list spells it, where that has a column for it.
    task: str = ""  # Likewise.
    captions: tuple[str, ...] = ()  # Where a picture has several to choose from. `text` is the first.
    repeats: int = 1  # How often an epoch of training meets it.
    is_prior: bool = False  # A picture of the subject's class, for prior preservation.
    is_recoloured: bool = False  # It is converted as it loads: a picture by its colour profile, a video from HDR.
    row: int = 0  # Where `file` is a table of texts.
    turns: tuple[Turn, ...] = ()
    tokens: int = 0  # This and what follows are known once a language model's tokenizer has seen it.
    trained_tokens: int = 0
    trained: tuple[tuple[int, int], ...] = ()  # The start and the end of each part of `text` that the loss is on.

    @property
    def extent(self) -> tuple[float, ...]:
        """Orders examples of one kind by the memory that they need."""
        return self.duration_s, self.height * self.width, len(self.text)

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}" if self.row else self.file

    def pieces(self) -> list[tuple[str, bool]]:
        """`text`, cut where the loss begins and ends, with whether each piece is trained."""
        edges = [0, *(edge for span in self.trained for edge in span), len(self.text)]
        return [(self.text[start:end], bool(at % 2)) for at, (start, end) in enumerate(itertools.pairwise(edges))]


@dataclass(frozen=True, slots=True)
class Skipped:
    file: str
    reason: str  # Continues a sentence that begins with the file: "has no caption".


@dataclass
class Listing:
    examples: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # How it was read, such as which columns were used.
    prior: list[Example] = field(default_factory=list)  # To train on beside the examples, and never to validate on.

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Listing":
        examples = [Example(**one) for one in values["examples"]]
        return cls(examples, [Skipped(**one) for one in values["skipped"]], values["notices"])


class UnusableError(InputError):
    """One file is at fault. A reader skips it and goes on; anywhere else this is the user's message."""

    def __init__(self, file: object, reason: str) -> None:
        super().__init__(f"{file} {reason}.")
        self.skipped = Skipped(str(file), reason)
