"""`Clip`, the type of example that speech models train on."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

from nbmem.data.examples import Example

Segment = tuple[float, float, str]  # A piece of a transcript: its start and its end within the clip, and its text.


@dataclass(frozen=True, slots=True, kw_only=True)
class Clip(Example):
    """A recording, or a stretch of one, with its transcript as `text`."""

    kind: ClassVar[str] = "clip"

    start_s: float = 0.0  # Where in the file the clip begins.
    duration_s: float = 0.0
    segments: tuple[Segment, ...] = ()  # Empty unless the transcript came with times.
    speaker: str = ""
    language: str = ""  # As the user's table spells it, if that has such a column.
    task: str = ""  # Likewise.
    channel: int | None = None  # Counted from 0. None mixes them all.

    @property
    def span_s(self) -> tuple[float, float]:
        return self.start_s, self.duration_s

    @property
    def is_translation(self) -> bool:
        """Return whether its task says that the text translates the speech, in a spelling such as `<|translate|>`."""
        task = self.task.strip("<|> ").lower()
        return "translat" in task or task in ("ast", "st")

    @property
    def group(self) -> str:
        return self.speaker

    @property
    def identity(self) -> Hashable:
        return self.file, self.start_s, self.variant, self.channel

    @property
    def encoder_key(self) -> tuple[Any, ...]:
        key = super(Clip, self).encoder_key  # A dataclass with slots is a new class, which a bare super() misses.
        return key if self.channel is None else (*key, self.channel)

    @property
    def label_key(self) -> tuple[str, float, str, str]:
        return self.text, round(self.start_s, 3), self.language, self.task
