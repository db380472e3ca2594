"""Reads times as people write them, in a table's cells and in its header."""

import re
import unicodedata

_MILLISECONDS = "(?:ms|msecs?|millis|milliseconds?)"
# What may stand around the name of a time, as in "Segment Start Time (s)", once spaces and punctuation are gone.
_NAME = re.compile(
    "(?:segment|clip|audio|video|time|t)?(start|begin|onset|offset|end|stop|duration)(?:time|timestamp|at)?(?:in)?"
    f"(?:s|secs?|seconds?|hhmmss|mmss|{_MILLISECONDS})?"
)
_TIME = re.compile(r"(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?(?P<seconds>\d*+[.,]?\d*(?:[eE][-+]?\d+)?) ?(?:s|sec)?")


def seconds(time: str) -> float:
    """Return the seconds in 62.5, 62,5 or 1:02.5. Raise a ValueError for anything else."""
    parts = _TIME.fullmatch(unicodedata.normalize("NFKC", time).strip())
    if not parts:
        raise ValueError(time)
    return 3600 * int(parts["hours"] or 0) + 60 * int(parts["minutes"] or 0) + float(parts["seconds"].replace(",", "."))


def is_time(value: object) -> bool:
    """Return whether a cell can be read as a time, as any number can that is not negative."""
    try:
        seconds(str(value))
    except ValueError:
        return False
    return True


def as_pair(value: object) -> tuple[str, str] | None:
    """Return the start and the end in a cell such as [1.5, 3] or "0:01-0:03". An end that is left open is empty."""
    if isinstance(value, list) and len(value) == 2 and is_time(value[0]):
        return str(value[0]), "" if value[1] is None else str(value[1])
    if not isinstance(value, str) or not re.search(r"[.:\[(]", value):  # Such as 2024-05 or 1-2 may be anything.
        return None
    parts = re.split(r"-+>?|–|, | to ", value.strip("[]() "))
    if len(parts) == 2 and all(map(is_time, parts)):
        return parts[0].strip(), parts[1].strip()
    return None


def bare_name(plain_name: str) -> str:
    """Return `start` for `segmentstarttimes`, the plain form of "Segment Start Time (s)". Other names are unchanged."""
    time = _NAME.fullmatch(plain_name)
    return time[1] if time else plain_name


def is_in_milliseconds(plain_name: str) -> bool:
    """Return whether a column's name ends in that unit."""
    return bool(re.search(f"{_MILLISECONDS}$", plain_name)) and not plain_name.endswith("froms")  # That is `from_s`.
