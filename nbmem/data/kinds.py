"""The kinds of data, and the error for data that is not of the kind that a model learns from."""

from enum import Enum

from nbmem.errors import InputError


class Kind(Enum):
    """A kind of data. Its value names it in a message."""

    SPEECH = "speech recordings"
    PICTURES = "pictures"
    VIDEOS = "videos"
    TEXT = "text"


class WrongKindError(InputError):
    """The data is valid, but of another kind. `nbmem.models.reading` adds the models that suit it."""

    def __init__(self, place: object, *, needs: Kind, holds: Kind) -> None:
        super().__init__(f"This model needs {needs.value}, and this is {holds.value}: {place}.")
        self.holds = holds
