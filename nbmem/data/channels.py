"""Tells which channel of its recording each row of a list means, as where a call has one speaker on each.

Lists count channels from 0 (NeMo, Lhotse, Kaldi), from 1 (NIST) or by letter. All the rows together show which.
"""

from collections.abc import Sequence

from nbmem.data.rows import Row
from nbmem.errors import InputError

LETTERS = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
# Where a format is known to count from 0 or from 1, its numbers are turned into letters, which leave no doubt.
FROM_ZERO = {"0": "a", "1": "b"}
FROM_ONE = {"1": "a", "2": "b"}


class ChannelNames:
    """The way in which one list names channels."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._numbers = {int(row.channel) for row in rows if row.channel.isdecimal()}

    def index(self, row: Row, channel_count: int) -> int | None:
        """Return a row's channel, counted from 0, or None to mix them all. Raise if the list leaves it in doubt."""
        if channel_count == 1:
            return None
        if not row.channel.isdecimal():
            return LETTERS.get(row.channel)
        number = int(row.channel)
        if self._numbers == {channel_count}:  # The column gives the number of channels, and does not choose one.
            return None
        if 0 in self._numbers:
            index = number
        elif channel_count in self._numbers:
            index = number - 1
        else:
            raise InputError(
                f"The list names channel {number} of a recording, and does not show whether its channels count "
                "from 0 or from 1. Write A for the first and B for the second, or to mix the channels, give that "
                "column the role ignore in `columns`.",
                setting="columns",
            )
        if index >= channel_count:
            row.problem = row.problem or f"is listed with channel {number}, but has only {channel_count} channels"
        return index
