"""The value of `data`: one path, a tuple of several that are joined, or a dict that gives each path a weight."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from nbmem import settings
from nbmem.errors import InputError

DataSets = str | tuple[str, ...] | dict[str, float]
_EXPECTED = "a path, a list of paths, or a mapping from paths to weights above 0, such as {a.csv: 3, b.csv: 1}"


def parse(value: Any) -> DataSets:
    """Read a path, a list or a mapping. As text those are written as in YAML."""
    if isinstance(value, str | os.PathLike):
        return _parse_text(os.fspath(value))
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str | os.PathLike):
        return parse(value[0])
    if not isinstance(value, Mapping | list | tuple) or not value:
        raise ValueError(_EXPECTED)
    try:
        paths = tuple(map(_path, value))
        weights = list(map(settings.positive, value.values())) if isinstance(value, Mapping) else []
    except ValueError:
        raise ValueError(_EXPECTED) from None

    if len(set(paths)) < len(paths):
        raise ValueError("each path once. A weight makes one count for more")
    if len(paths) == 1:
        return paths[0]
    return dict(zip(paths, weights, strict=True)) if weights else paths


def from_flags(flags: Sequence[str]) -> Sequence[str] | dict[str, str]:
    """Return what `parse` takes, for the values of a repeated --data. Each is a PATH, or each a PATH=WEIGHT."""
    weighted = dict(filter(None, map(_path_and_weight, flags)))
    if len(flags) == 1 or not weighted:
        return flags
    if len(weighted) < len(flags):
        raise InputError("Name each path in `data` once, with a weight for every one or for none.", setting="data")
    return weighted


def _parse_text(text: str) -> DataSets:
    written = text.strip()
    is_collection = written[:1] + written[-1:] in ("[]", "{}")
    if not is_collection or os.path.lexists(text):
        return text
    try:
        return parse(yaml.load(written, yaml.BaseLoader))  # It leaves every scalar as text.
    except (yaml.YAMLError, RecursionError):
        raise ValueError(_EXPECTED) from None


def _path(value: Any) -> str:
    path = settings.text(value)
    if not path.strip():
        raise ValueError(_EXPECTED)
    return path


def _path_and_weight(flag: str) -> tuple[str, str] | None:
    """Split PATH=WEIGHT. A path may itself end so, as a Parquet partition's does, and is then known by being there."""
    path, _, weight = flag.rpartition("=")
    try:
        float(weight)
    except ValueError:
        return None
    return (path, weight) if path and not os.path.lexists(flag) else None


def paths_of(data: DataSets | os.PathLike | None) -> list[str]:
    """Return every path that a setting names."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)] if data else []
    return list(data or ())


def as_text(data: DataSets) -> str:
    """Return one line that `parse` reads as this value."""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def with_paths(data: Any, change: Callable[[str], str]) -> DataSets:
    """Return a value in any form that `parse` takes, with `change(path)` in place of each path."""
    try:
        parsed = parse(data)
    except ValueError:
        return data  # The recipe says what is wrong with it.
    if isinstance(parsed, str):
        return change(parsed)
    changed = tuple(map(change, parsed))
    if len(set(changed)) < len(changed):
        raise InputError(f"`data` names {max(changed, key=changed.count)} twice. Keep one.", setting="data")
    return dict(zip(changed, parsed.values(), strict=True)) if isinstance(parsed, dict) else changed


def short_names(paths: Sequence[str]) -> list[str]:
    """Return the last part of each path, numbered where two are alike. It shows nothing of the user's folders."""
    names = [Path(path).name for path in paths]
    return [name if names.count(name) == 1 else f"{name} ({at + 1})" for at, name in enumerate(names)]


def without_folders(data: DataSets) -> DataSets:
    """Return the value with `short_names` in place of its paths."""
    paths = paths_of(data)
    return with_paths(data, dict(zip(paths, short_names(paths), strict=True)).__getitem__)
