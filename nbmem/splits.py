"""How `train` and `fp32_layers` name parameters."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence

from nbmem.errors import InputError


def matches(name: str, patterns: Iterable[str]) -> bool:
    """A pattern matches a whole name, or the name of a module that holds it."""
    return any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def words(patterns: str | None) -> list[str]:
    return patterns.split(",") if patterns else []


def split_patterns(train: str, splits: Mapping[str, Sequence[str]]) -> list[str]:
    named = [word for word in words(train) if not word.startswith("last:")]
    return [pattern for word in named for pattern in (["*"] if word == "all" else splits.get(word, [word]))]


def last_blocks(train: str) -> int:
    return max((int(word[5:]) for word in words(train) if re.fullmatch(r"last:\d+", word)), default=0)


def check_patterns(train: str, names: Sequence[str], splits: Mapping[str, Sequence[str]]) -> None:
    for word in words(train):
        if not last_blocks(word) and not any(matches(name, split_patterns(word, splits)) for name in names):
            raise InputError(
                f"train={word} matches no parameter that can be trained. Use {', '.join(['all', *splits])}, last:N, "
                f"or a pattern over names such as {names[len(names) // 2]}."
            )
