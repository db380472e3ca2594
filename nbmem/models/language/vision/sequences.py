"""A training sequence that knows the pictures whose tokens it holds."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from nbmem.data.illustrated import Illustrated, IllustratedPreview, Size
from nbmem.models.language.sequences import Tokenized
from nbmem.models.language.vision.pictures import PictureProcessor


@dataclass(frozen=True, slots=True, kw_only=True)
class Pictured(Tokenized):
    """A sequence of a run with pictures. It holds the first `picture_count` of its conversation's, which may be 0."""

    picture_count: int

    @classmethod
    def of(cls, sequence: Tokenized, pictures: PictureProcessor) -> "Pictured":
        """Find how many pictures a sequence has. It lacks the later ones if it ends before its conversation does."""
        tokens_left = int((sequence.ids == pictures.token_id).sum())
        count = 0
        while tokens_left > 0 and isinstance(sequence.source, Illustrated):
            tokens_left -= pictures.tokens(sequence.source.sizes[count]).replaced
            count += 1
        return cls(
            **{one.name: getattr(sequence, one.name) for one in dataclasses.fields(Tokenized)}, picture_count=count
        )

    @property
    def pictures(self) -> tuple[str, ...]:
        """Return the files of its pictures."""
        return self._first_of("pictures")

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Return the sizes of its pictures."""
        return self._first_of("sizes")

    @property
    def files(self) -> tuple[str, ...]:
        return self.source.files

    @property
    def encoded_files(self) -> tuple[str, ...]:
        return self.pictures

    def moved(self, new_path: Callable[[str], str]) -> Self:
        source = self.source.moved(new_path)
        return replace(self, file=source.file, text=source.text, source=source)

    @property
    def identity(self) -> Hashable:
        return self.ids.tobytes(), self._first_of("digests")

    @property
    def fingerprint_key(self) -> tuple[str, str, float]:
        return Path(self.file).name, " ".join([*self._first_of("digests"), self.decoded()]), 0.0

    def preview(self, *, with_text: bool = True) -> IllustratedPreview:
        plain = Tokenized.preview(self, with_text=with_text)
        values = {one.name: getattr(plain, one.name) for one in dataclasses.fields(plain)}
        return IllustratedPreview(**values, pictures=self.pictures)

    def _first_of(self, name: str) -> tuple[Any, ...]:
        return getattr(self.source, name)[: self.picture_count] if self.picture_count else ()
