"""Conversations with pictures: as they are read, and as `nbmem data` shows them."""

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

from nbmem.data.conversations import Conversation, Preview, Turn
from nbmem.data.examples import UnusableError
from nbmem.data.pixels import image_example
from nbmem.files import sha256

Size = tuple[int, int]  # A picture's height and width, in pixels.

REMEMBERED_PICTURES = 200_000
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])\1{3,}")


class PictureFacts(NamedTuple):
    """What is known of a picture without its pixels."""

    size: Size
    digest: str  # Of the file's content.


def inspect_picture(file: str) -> PictureFacts:
    """Return a picture's size and digest, or raise an UnusableError. A file is read again only once it has changed."""
    try:
        status = Path(file).stat()
    except (OSError, ValueError):
        raise UnusableError(file, "was not found") from None
    return _inspect(file, status.st_size, status.st_mtime_ns)


@functools.lru_cache(REMEMBERED_PICTURES)
def _inspect(file: str, *_version: int) -> PictureFacts:
    return PictureFacts(image_example(file).size, sha256(Path(file))[:16])


def pictures_of(turns: Sequence[Turn]) -> tuple[str, ...]:
    """Return the files of the turns' pictures, in order."""
    return tuple(file for turn in turns for file in turn.pictures)


@dataclass(frozen=True, slots=True, kw_only=True)
class Illustrated(Conversation):
    """A conversation that shows one or more pictures. Make one with `Illustrated.showing`.

    Its `text` names the pictures' files. Wherever examples are compared, their digests stand in for those names. So
    the data may move, and two copies of one picture are the same picture.
    """

    kind: ClassVar[str] = "illustrated conversation"

    sizes: tuple[Size, ...] = ()
    digests: tuple[str, ...] = ()

    @classmethod
    def showing(cls, turns: Sequence[Turn], file: str, row: int = 0, thread: str = "") -> "Illustrated":
        """Make a conversation of these turns. Raise an UnusableError if one of their pictures cannot be read."""
        sizes, digests = zip(*map(inspect_picture, pictures_of(turns)), strict=True)
        plain = Conversation.of(turns)
        return cls(file, plain.text, row=row, outline=plain.outline, thread=thread, sizes=sizes, digests=digests)

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.file, *self.pictures)))

    @property
    def encoded_files(self) -> tuple[str, ...]:
        return self.pictures

    def moved(self, new_path: Callable[[str], str]) -> Self:
        plain = self._with_picture_names(new_path)
        return replace(self, file=new_path(self.file), text=plain.text, outline=plain.outline)

    @property
    def group(self) -> str:
        """Return its first picture's digest, so that all questions about a picture are on one side of the split."""
        return self.digests[0]

    @property
    def identity(self) -> Hashable:
        return self._by_content.text

    def contained_identities(self) -> Iterator[Hashable]:
        return self._by_content.contained_identities()

    @property
    def fingerprint_key(self) -> tuple[str, str, float]:
        return self._by_content.fingerprint_key

    @property
    def label_key(self) -> tuple[str, float, str, str]:
        return self._by_content.label_key

    @property
    def _by_content(self) -> Conversation:
        return self._with_picture_names(dict(zip(self.pictures, self.digests, strict=True)).__getitem__)

    def _with_picture_names(self, rename: Callable[[str], str]) -> Conversation:
        turns = [turn._replace(pictures=tuple(map(rename, turn.pictures))) for turn in self.turns]
        return Conversation.of(turns, self.file, self.row)


@dataclass(frozen=True, slots=True, kw_only=True)
class IllustratedPreview(Preview):
    """A training sequence as the model sees it, with the files of its pictures."""

    kind: ClassVar[str] = "illustrated preview"

    pictures: tuple[str, ...] = ()

    def pieces(self) -> list[tuple[str, bool]]:
        """Return the pieces with each run of a picture's tokens counted, as in `<image>×64`."""
        return [
            (text if trains else _REPEATED_TOKEN.sub(_counted, text), trains) for text, trains in Preview.pieces(self)
        ]


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}×{len(run[0]) // len(run[1]):,}"
