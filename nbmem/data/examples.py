"""What every reader returns: examples, and the files or rows that it had to skip.

Each kind of data has its own type of example: `Clip`, `Picture`, `Video`, `Conversation` and `Passage`. Code that
serves every kind sees only `Example`, and asks its properties, which the types override.

The properties whose names end in `_key` are hashed into what runs and caches store. Their values must never change,
or a stored run would not recognise its own data.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

from nbmem.errors import InputError

MOST_FILES = 2_000_000  # The limit on a folder's or a zip's files, and on a table's rows. It stops a wrong path.
SKIPPED_NAMED = 3  # How many skipped files a refusal names.


@dataclass(frozen=True, slots=True)
class Example:
    """One thing to learn from. It says where the content is, and holds none of it but the text."""

    # The type's name in JSON. Setting it registers a subclass for `from_dict`. Any other is written as its parent.
    kind: ClassVar[str] = "example"

    file: str
    text: str = ""
    _: KW_ONLY
    variant: int = 0  # Tells apart several examples made from one, such as a picture and its mirror image.
    repeats: int = 1  # How often an epoch trains on it.
    is_prior: bool = False  # Whether it is for prior preservation, as DreamBooth's class images are.

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _TYPES[cls.kind] = cls

    @property
    def encoded_files(self) -> tuple[str, ...]:
        """Return the files whose content an encoder sees."""
        return (self.file,)

    @property
    def files(self) -> tuple[str, ...]:
        """Return every file that it needs, its own first."""
        return (self.file,)

    def moved(self, new_path: Callable[[str], str]) -> Self:
        """Return the example with each of its `files` at another path."""
        return dataclasses.replace(self, file=new_path(self.file))

    @property
    def span_s(self) -> tuple[float, float]:
        """Return where in its file it starts, and how long it lasts. Both are 0 for what has no time."""
        return 0.0, 0.0

    @property
    def size(self) -> tuple[int, int]:
        """Return its height and its width in pixels. Both are 0 for what has no picture."""
        return 0, 0

    @property
    def texts(self) -> tuple[str, ...]:
        """Return every text that it may train with."""
        return (self.text,)

    @property
    def group(self) -> str:
        """Return the name of its group, such as its speaker, or "". The validation split keeps a group together."""
        return ""

    @property
    def place(self) -> str:
        """Return where a user finds it: the file, and the row if that is a table."""
        return self.file

    @property
    def identity(self) -> Hashable:
        """Return a value that is equal for examples of the same content, such as a file that is listed twice."""
        return self.place, self.span_s[0], self.variant

    def contained_identities(self) -> Iterable[Hashable]:
        """Return the identities of the shorter examples that it contains, as a conversation does its beginnings."""
        return ()

    @property
    def extent(self) -> tuple[float, ...]:
        """Return a value that orders examples of one kind by the memory that they need."""
        height, width = self.size
        return self.span_s[1], height * width, len(self.text)

    @property
    def fingerprint_key(self) -> tuple[str, str, float]:
        """Return its part of the fingerprint of a run's data. That leaves out the folder, so the data may move."""
        return Path(self.file).name, " ".join(self.texts), round(self.span_s[0], 3)

    @property
    def label_key(self) -> tuple[str, float, str, str]:
        """Return its label: the text, the start, and for speech the language and the task."""
        return self.text, round(self.span_s[0], 3), "", ""

    @property
    def seed_key(self) -> tuple[str, float, int, str]:
        """Return what seeds its noise in validation, so that each validation draws the same."""
        return Path(self.file).name, self.span_s[0], self.variant, self.text

    @property
    def encoder_key(self) -> tuple[Any, ...]:
        """Return all that an encoder's output depends on, beside the content of its `encoded_files`."""
        return ((*self.span_s, *self.size, self.variant),)

    def overlaps(self, other: "Example") -> bool:
        """Return whether the two share a stretch of one recording or video."""
        start_s, duration_s = self.span_s
        other_start_s, other_duration_s = other.span_s
        shared_s = min(start_s + duration_s, other_start_s + other_duration_s) - max(start_s, other_start_s)
        return self.file == other.file and shared_s > 1e-3

    def to_dict(self) -> dict[str, Any]:
        """Return its kind and that kind's fields, for JSON."""
        return {"kind": self.kind} | {name: getattr(self, name) for name in _field_names(self.kind)}

    @staticmethod
    def from_dict(values: dict[str, Any]) -> "Example":
        """Rebuild an example of the right type from what `to_dict` gave."""
        fields = {name: _as_tuples(value) for name, value in values.items() if name != "kind"}
        return _TYPES[values.get("kind", Example.kind)](**fields)


_TYPES: dict[str, type[Example]] = {Example.kind: Example}


@functools.cache
def _field_names(kind: str) -> list[str]:
    return [one.name for one in dataclasses.fields(_TYPES[kind])]


def _as_tuples(value: Any) -> Any:
    """Turn JSON's lists back into tuples, so that the example can be hashed."""
    if isinstance(value, list):
        return tuple(_as_tuples(item) for item in value)
    return value


@dataclass(frozen=True, slots=True)
class Skipped:
    """A file or a row that was meant as an example, and cannot be used."""

    file: str
    reason: str  # Continues a sentence that begins with the file: "has no caption".


@dataclass
class Listing:
    """All that a reader found."""

    examples: list[Example] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)  # What is simply not data, such as a README, is a notice.
    notices: list[str] = field(default_factory=list)  # How it was read, such as which columns were used.
    prior: list[Example] = field(default_factory=list)  # To train on beside the examples, and never to validate on.
    named_columns: list[str] = field(default_factory=list)  # Those names in the setting `columns` that a table had.

    def to_dict(self) -> dict[str, Any]:
        """Return the listing as `nbmem data --json` prints it."""
        return {
            "examples": [example.to_dict() for example in self.examples],
            "skipped": [dataclasses.asdict(skipped) for skipped in self.skipped],
            "notices": self.notices,
            "prior": [example.to_dict() for example in self.prior],
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Listing":
        """Rebuild a listing from what `to_dict` gave."""
        return cls(
            examples=[Example.from_dict(example) for example in values["examples"]],
            skipped=[Skipped(**skipped) for skipped in values["skipped"]],
            notices=values["notices"],
            prior=[Example.from_dict(example) for example in values.get("prior", [])],
        )


class UnusableError(InputError):
    """One file is at fault. A reader skips it and goes on; anywhere else this is the user's message."""

    def __init__(self, file: object, reason: str, *, setting: str | None = None) -> None:
        super().__init__(f"{file} {reason}.", setting=setting)
        self.skipped = Skipped(str(file), reason)


def usable(listing: Listing, source: object, wanted: str = "examples") -> Listing:
    """Return the listing, or raise with the first few reasons if it has no example."""
    if listing.examples:
        return listing
    if not listing.skipped:
        raise InputError(f"{source} holds no {wanted}. Check the path.")
    sentences = [f"Nothing in {source} can be used."]
    sentences += [f"{skipped.file} {skipped.reason}." for skipped in listing.skipped[:SKIPPED_NAMED]]
    if len(listing.skipped) > SKIPPED_NAMED:
        sentences.append(f"{len(listing.skipped) - SKIPPED_NAMED:,} more were skipped.")
    raise InputError(" ".join(sentences))
