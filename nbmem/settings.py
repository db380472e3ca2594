"""How one setting is declared and read. Recipe fields and family options are both settings.

Every parser takes text as well as Python values, because the command line, the widgets and YAML all hand over text.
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


class Trait(enum.Flag):
    """What the rest of nbmem must know of a setting. Every list of settings is derived from these."""

    NONE = 0
    FROZEN = enum.auto()  # It decides the numbers, so it cannot change once a run has begun.
    TRACED = enum.auto()  # The dry run depends on it. That always holds for the model and its options.
    PLANNED = enum.auto()  # At auto, the planner chooses it to make the run fit.
    PREPARE = enum.auto()  # `nbmem.prepare` takes it.
    PATH = enum.auto()  # It may name a file or a folder of the user's.
    DATA = enum.auto()  # It says which examples there are, or how they are read.
    COMMON = enum.auto()  # Among the settings that the panel folds away, it comes first.


@dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    parse: Callable[[Any], Any] | None = None  # For values outside `choices`. Its ValueError says what is expected.
    choices: tuple[str, ...] = ()
    _: KW_ONLY
    traits: Trait = Trait.FROZEN
    plain: Any = "auto"  # What `auto` becomes where nothing plans: as in a plain PyTorch loop.
    label: str = ""  # For the panel, where the name will not do.
    hint: str = ""  # For the panel's box, where a value may lie outside `choices`.
    why: Mapping[Any, str] = field(default_factory=dict, hash=False)  # The planner's reason for choosing each value.

    def labelled(self, name: str) -> str:
        return self.label or name.replace("_", " ").capitalize()

    def read(self, name: str, value: Any) -> Any:
        """The value in its one canonical form, or an InputError that names the setting."""
        if value is None or (isinstance(value, str) and not value.strip()):
            return self.default
        word = str(value).strip().lower()
        if word in self.choices:
            return word
        if value is False and "off" in self.choices:
            return "off"
        if self.parse is None:
            raise InputError(f"{name} cannot be {value!r}. {suggest(word, self.choices)}")
        try:
            return self.parse(value)
        except ValueError as expected:
            allowed = " or ".join(filter(None, [", ".join(self.choices), str(expected)]))
            raise InputError(f"{name} cannot be {value!r}. Use {allowed}.") from None


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("text")
    return str(value)


def encoding(value: Any) -> str:
    try:
        b" ".decode(name := codecs.lookup(text(value).strip()).name, "ignore")  # Refuses codecs such as base64.
    except (LookupError, ValueError):
        raise ValueError("the name of a text encoding, such as cp1252, cp1251, gbk or shift_jis") from None
    return name


def texts(value: Any) -> tuple[str, ...]:
    """A list, or one text with an item on each line."""
    items = value if isinstance(value, list | tuple) else text(value).splitlines()
    return tuple(text(item).strip() for item in items if text(item).strip())


def patterns(value: Any) -> str:
    """Words or glob patterns, as a list or with commas between them."""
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
    """Split what `pairs` gives. A name may hold commas, as a column's may, so a pair ends after its value."""
    found = re.findall(r"([^=]+)=([^=,]+),?", written_pairs or "")
    return {name.strip(): value.strip() for name, value in found}


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def _number(value: Any, expected: str, accept: Callable[[float], bool]) -> float:
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError(expected) from None
    if not (math.isfinite(number) and accept(number)):
        raise ValueError(expected)
    return number


def count(value: Any) -> int:
    return int(_number(value, "a whole number from 1 up", lambda n: 1 <= n < 2**53 and n.is_integer()))


def rank(value: Any) -> int:
    return int(_number(value, "a rank from 1 to 1024, such as 16", lambda n: 1 <= n <= 1024 and n.is_integer()))


def whole(value: Any) -> int:
    return int(_number(value, "a whole number from 0 up", lambda n: 0 <= n < 2**53 and n.is_integer()))


def positive(value: Any) -> float:
    return _number(value, "a number above 0", lambda n: n > 0)


def non_negative(value: Any) -> float:
    return _number(value, "a number from 0 up", lambda n: n >= 0)


def share(value: Any) -> float:
    return _number(value, "a share from 0 to 1", lambda n: 0 <= n <= 1)


def resolution(value: Any) -> str:
    """`768`, or `576x1024` as height x width."""
    sides = value if isinstance(value, list | tuple) else re.split("[x×]", str(value).lower())
    sides = [str(side).strip() for side in sides]
    if len(sides) not in (1, 2) or not all(side.isdecimal() and int(side) for side in sides):
        raise ValueError("a size such as 768, or 576x1024 as height x width")
    return "x".join(sides)


def height_and_width(size: str) -> tuple[int, int]:
    sides = size.split("x")
    return int(sides[0]), int(sides[-1])


def size_bytes(value: Any) -> int:
    """`6GiB`, `500 MB` or a count of bytes. A small bare number is refused: whoever writes 6 does not mean bytes."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b|b?)", str(value).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if not match or size < 1024:
        raise ValueError("a size with its unit, such as 6GiB or 500MiB")
    return int(size)


def size(value: Any) -> str:
    size_bytes(value)
    return str(value).replace(" ", "")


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
