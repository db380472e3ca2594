"""Scores tool calls against those of a label.

Both come as `Turn.shown` writes them: any text, and then a line of JSON for each call. The order of calls and of their
arguments does not count, and 2 equals 2.0. All else must be equal, the case of a string too, since a program gets it.
"""

import json
from collections import Counter
from collections.abc import Hashable
from typing import Any

Call = tuple[str, frozenset[tuple[str, Hashable]]]  # A function's name, and each argument with its value.


def right_calls(label: str, output: str) -> tuple[float, float]:
    """Count an answer as right if it makes just the label's calls. Where the label makes none, so must the answer."""
    return float(Counter(calls_in(label)) == Counter(calls_in(output))), 1


def right_functions(label: str, output: str) -> tuple[float, float]:
    """Count an answer as right if it calls just the label's functions. A label without calls does not count."""
    wanted, called = (Counter(name for name, _ in calls_in(text)) for text in (label, output))
    return (float(wanted == called), 1) if wanted else (0, 0)


def right_arguments(label: str, output: str) -> tuple[float, float]:
    """Return how many of the label's arguments the answer gives to the right function, and how many there are."""
    wanted, given = (
        Counter((name, argument) for name, arguments in calls_in(text) for argument in arguments)
        for text in (label, output)
    )
    return (wanted & given).total(), wanted.total()


def calls_in(shown: str) -> list[Call]:
    """Return the calls with which an answer ends."""
    calls = []
    for line in reversed(shown.strip().split("\n")):
        try:
            call = json.loads(line)
        except (ValueError, RecursionError):
            break
        if not (
            isinstance(call, dict) and call.keys() == {"name", "arguments"} and isinstance(call["arguments"], dict)
        ):
            break
        calls.append((str(call["name"]), frozenset((key, _hashable(one)) for key, one in call["arguments"].items())))
    return calls[::-1]


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value  # In Python, true would equal 1.
