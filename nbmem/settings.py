"""How one setting is declared, and the parsers of its values. A recipe's fields and a family's options are settings.

Every parser takes text as well as Python values, because the command line, the widgets and YAML all hand over text.
It returns the value in one canonical form, or raises a ValueError whose message says what it expects.
"""

import codecs
import enum
import fnmatch
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from nbmem.errors import InputError, suggest

_EXACT_INTEGERS = 2**53  # Numbers are read as floats, which hold every integer below this.
_UNITS_IN_AN_HOUR = {"h": 1, "m": 60, "s": 3600}
_DURATION_PART = re.compile(r"(\d+\.?\d*|\.\d+)\s*(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*")
_POWER_OF_PREFIX = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Trait(enum.Flag):
    """What the rest of nbmem must know about a setting. Every list of settings is derived from these flags."""

    NONE = 0
    FROZEN = enum.auto()  # It changes the training's numbers, so it cannot change once a run has begun.
    TRACED = enum.auto()  # The dry run depends on it. That always holds for the model and its options.
    PLANNED = enum.auto()  # At `auto`, the planner chooses it to make the run fit.
    PREPARE = enum.auto()  # `nbmem.prepare` takes it as an argument.
    PATH = enum.auto()  # It may name a file or a folder of the user's.
    DATA = enum.auto()  # It says which examples there are, or how they are read.
    COMMON = enum.auto()  # The panel lists it first in its collapsed section of settings.


@dataclass(frozen=True)
class Setting:
    """One setting's default, help and allowed values, from which its flag, its widget and its errors are made."""

    default: Any
    help: str
    # Reads values that are not among `choices`. Without it, only those are allowed.
    parse: Callable[[Any], Any] | None = None
    choices: tuple[str, ...] = ()
    _: KW_ONLY
    traits: Trait = Trait.FROZEN
    # What `auto` becomes where no planner decides it: the value of a plain PyTorch loop.
    plain: Any = "auto"
    # Its label in the panel, where the name will not do.
    label: str = ""
    # The placeholder of the panel's text box.
    hint: str = ""
    # For each value, the reason that the planner gives for choosing it.
    why: Mapping[Any, str] = field(default_factory=dict, hash=False)

    def labelled(self, name: str) -> str:
        """Return what the panel calls the setting with this name."""
        return self.label or name.replace("_", " ").capitalize()

    def read(self, name: str, value: Any) -> Any:
        """Return the value in its canonical form, or the default for an empty one. Raise if it is not allowed."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return self.default
        word = str(value).strip().lower()
        if word in self.choices:
            return word
        if value is False and "off" in self.choices:
            return "off"
        if self.parse is None:
            raise InputError(f"`{name}` cannot be {value!r}. {suggest(word, self.choices)}", setting=name)
        try:
            return self.parse(value)
        except ValueError as expected:
            allowed = f"{', '.join(self.choices)} or {expected}" if self.choices else str(expected)
            raise InputError(f"`{name}` cannot be {value!r}. Use {allowed}.", setting=name) from None


# Text.


def text(value: Any) -> str:
    """Read a string or a path."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return os.fspath(value)


def encoding(value: Any) -> str:
    """Read the name of a text encoding."""
    try:
        name = codecs.lookup(text(value).strip()).name
        b" ".decode(name, "ignore")  # This refuses codecs that do not give text, such as base64.
    except (LookupError, ValueError):
        raise ValueError("the name of a text encoding, such as cp1252, cp1251, gbk or shift_jis") from None
    return name


def texts(value: Any) -> tuple[str, ...]:
    """Read a list of strings, or one string with an item on each line."""
    items = value if isinstance(value, list | tuple) else text(value).splitlines()
    return tuple(text(item).strip() for item in items if text(item).strip())


def patterns(value: Any) -> str:
    """Read words or glob patterns, as a list or with commas between them."""
    return ",".join(part.strip() for item in texts(value) for part in item.split(",") if part.strip())


def pairs(value: Any) -> str:
    """Read `NAME=VALUE` pairs, given as a mapping, as a list, or as one text with commas between them."""
    if isinstance(value, Mapping):
        value = [f"{name}={role}" for name, role in value.items()]
    written = ",".join(texts(value))
    if not re.fullmatch(r"(?:[^=]+=[^=,]+,)*[^=]+=[^=,]+,?", written):
        raise ValueError("pairs such as frage=prompt, antwort=answer")
    return ",".join(f"{name}={role}" for name, role in as_mapping(written).items())


def as_mapping(written_pairs: str | None) -> dict[str, str]:
    """Turn the text that `pairs` returns into a dict. A column's name may hold commas, but a value may not."""
    found = re.findall(r"([^=]+)=([^=,]+),?", written_pairs or "")
    return {name.strip(): value.strip() for name, value in found}


def boolean(value: Any) -> bool:
    """Read true or false, in any of their common spellings."""
    word = str(value).strip().lower()
    if word in ("true", "yes", "on", "1"):
        return True
    if word in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


# Numbers.


def _number(value: Any, expected: str, accept: Callable[[float], bool]) -> float:
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError(expected) from None
    if not (math.isfinite(number) and accept(number)):
        raise ValueError(expected)
    return number


def count(value: Any) -> int:
    """Read a whole number from 1 up."""
    return int(_number(value, "a whole number from 1 up", lambda n: 1 <= n < _EXACT_INTEGERS and n.is_integer()))


def rank(value: Any) -> int:
    """Read the rank of a LoRA adapter."""
    return int(_number(value, "a rank from 1 to 1024, such as 16", lambda n: 1 <= n <= 1024 and n.is_integer()))


def whole(value: Any) -> int:
    """Read a whole number from 0 up."""
    return int(_number(value, "a whole number from 0 up", lambda n: 0 <= n < _EXACT_INTEGERS and n.is_integer()))


def positive(value: Any) -> float:
    """Read a number above 0."""
    return _number(value, "a number above 0", lambda n: n > 0)


def non_negative(value: Any) -> float:
    """Read a number from 0 up."""
    return _number(value, "a number from 0 up", lambda n: n >= 0)


def share(value: Any) -> float:
    """Read a fraction from 0 to 1."""
    return _number(value, "a share from 0 to 1", lambda n: 0 <= n <= 1)


def hours(value: Any) -> float:
    """Read a time as hours: a bare number of them, or with units, as in `45 min` and `1h 30m`."""
    written = str(value).strip().lower()
    parts = _DURATION_PART.findall(written)
    if parts and not _DURATION_PART.sub("", written):
        value = sum(float(number) / _UNITS_IN_AN_HOUR[unit[0]] for number, unit in parts)
    return _number(value, "hours above 0, or a time with its unit, such as 45 min or 1 h 30 min", lambda n: n > 0)


# Sizes of pictures and of memory.


def resolution(value: Any) -> str:
    """Read a picture's size: `768` for a square, or `576x1024` as height x width."""
    sides = value if isinstance(value, list | tuple) else re.split("[x×]", str(value).lower())
    sides = [str(side).strip() for side in sides]
    if len(sides) not in (1, 2) or not all(side.isdecimal() and int(side) for side in sides):
        raise ValueError("a size such as 768, or 576x1024 as height x width")
    return "x".join(sides)


def height_and_width(size: str) -> tuple[int, int]:
    """Split the text that `resolution` returns into height and width."""
    sides = size.split("x")
    return int(sides[0]), int(sides[-1])


def size_bytes(value: Any) -> int:
    """Return the bytes of `6GiB`, `500 MB` or a bare count of bytes."""
    expected = ValueError("a size with its unit, such as 6GiB or 500MiB")
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b?)", str(value).strip().lower())
    if not match:
        raise expected
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    size = float(number) * base ** _POWER_OF_PREFIX[prefix]
    if size < 1024:  # Whoever writes 6 does not mean bytes.
        raise expected
    return int(size)


def size(value: Any) -> str:
    """Read a size of memory. It stays text, so that a saved recipe shows it as it was written."""
    size_bytes(value)
    return str(value).replace(" ", "")


# The value of `train`: words and glob patterns that select parameters.


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Return whether a pattern matches a parameter's whole name, or the name of a module that holds it."""
    return any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def words(patterns: str | None) -> list[str]:
    """Split a comma-separated setting, such as `train`, into a list."""
    return patterns.split(",") if patterns else []


def split_patterns(train: str, splits: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the glob patterns that `train` stands for, given a family's named splits. `last:N` is left out."""
    found: list[str] = []
    for word in words(train):
        if word == "all":
            found.append("*")
        elif word in splits:
            found += splits[word]
        elif not word.startswith("last:"):
            found.append(word)
    return found


def last_blocks(train: str) -> int:
    """Return the N of `last:N` in `train`, or 0 if it has none."""
    counts = [int(word.removeprefix("last:")) for word in words(train) if re.fullmatch(r"last:\d+", word)]
    return max(counts, default=0)


def check_patterns(train: str, names: Sequence[str], splits: Mapping[str, Sequence[str]]) -> None:
    """Raise if a word of `train` selects none of the parameters with these names."""
    for word in words(train):
        if last_blocks(word) or any(matches(name, split_patterns(word, splits)) for name in names):
            continue
        raise InputError(
            f"`train={word}` matches no parameter that can be trained. Use {', '.join(['all', *splits])}, last:N, "
            f"or a pattern over names such as {names[len(names) // 2]}.",
            setting="train",
        )
