"""The example of speech models."""

from dataclasses import dataclass

from nbmem.data.examples import Example


@dataclass(frozen=True, slots=True, kw_only=True)
class Clip(Example):
    """A recording, or a stretch of one, with its transcript as `text`."""

    start_s: float = 0.0  # Where in the file the clip begins.
    duration_s: float = 0.0
    # For a clip cut from a long recording: each timed piece's start and end within the clip, and its text.
    segments: tuple[tuple[float, float, str], ...] = ()
    speaker: str = ""
    language: str = ""  # As the user's table spells it, if that has such a column.
    task: str = ""  # Likewise.
