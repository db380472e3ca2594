"""What trying a model gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    input: str  # The file or prompt that it answers.
    text: str = ""  # A transcript, where that is the result.
    file: str | None = None  # An image, a sound or a video, where that is the result.

    def __str__(self) -> str:
        return f"{self.input}: {self.file or self.text}"


class Samples(list[Sample]):
    """A list that shows its pictures, sounds and texts in a notebook."""

    def _repr_html_(self) -> str:
        from nbmem.ui.markup import samples_html

        return samples_html(self)
