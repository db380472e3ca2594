"""A recipe as a YAML file: reading it strictly, and keeping its paths right when the project moves.

A file that nbmem writes notes the folder that it was written to, as `saved_in`. Its relative paths are relative to the
file. Its absolute paths follow the project: if the file has moved, each is first looked for at the same place relative
to the file.
"""

import functools
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from nbmem import data_sets
from nbmem.errors import InputError

# Version 1 has no `saved_in`, and its relative paths may be relative to the working directory.
FORMAT_VERSION = 2
# The options of the families that name a file or a folder.
PATH_OPTIONS = ("control", "prior_data", "reference_audio")
# A model's folder holds one of these.
_MODEL_CONFIGS = ("config.json", "model_index.json", "*.yaml", "*.safetensors", "*.pt")
# The folders that a run writes beside its recipe.yaml.
_RUN_OUTPUTS = ("model", "lora", "samples", "saves")


def to_yaml(values: Mapping[str, Any], folder: Path | None, path_settings: Collection[str]) -> str:
    """Return a recipe's values as YAML. With `folder`, the text is for a file there, and its paths are made to suit."""
    document = {"version": FORMAT_VERSION, **values}
    if folder is not None:
        home = _absolute(folder)
        document = with_paths(document, path_settings, lambda name, path: _seen_from(home, name, path))
        document["saved_in"] = str(home)
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)


def read(file: Path, path_settings: Collection[str]) -> dict[str, Any]:
    """Return the values in a recipe's file, as text for each setting to parse, with paths that work from here."""
    try:
        values = yaml.load(file.read_bytes(), _TextLoader)
    except OSError as error:
        raise InputError(f"The recipe {file} cannot be read: {error.strerror}. Check the path.") from None
    except yaml.YAMLError as error:
        raise InputError(f"The recipe {file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"The recipe {file} should hold lines such as `model: whisper-tiny`.")
    if values.pop("version", "1") not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
        raise InputError(f"The recipe {file} was written by a newer nbmem. Upgrade nbmem to read it.")

    home = _absolute(file.parent)
    saved_in = values.pop("saved_in", None)
    old_home = Path(saved_in) if isinstance(saved_in, str) else None

    def locate(name: str, path: str) -> str:
        if Path(path).is_absolute():
            return str(_after_a_move(name, Path(path), home, old_home) or path)
        return _beside(file, name, path, is_certain=old_home is not None)

    return with_paths(values, path_settings, locate)


def as_written(value: Any) -> Any:
    """Return a value as `read` gives it back from a file: with text for each scalar, and lists for tuples."""
    if isinstance(value, Mapping):
        return {name: as_written(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_written(item) for item in value]
    if isinstance(value, bool | float):  # YAML writes true, and 1.0e-05.
        return yaml.safe_dump(value).splitlines()[0]
    return None if value is None else str(value)


def says_where_it_was_saved(file: Path) -> bool:
    """Return whether a recipe's file has `saved_in`, by which `read` follows a project that has moved."""
    return "saved_in" in yaml.load(file.read_bytes(), _TextLoader)


def with_paths(values: dict[str, Any], names: Collection[str], change: Callable[[str, str], str]) -> dict[str, Any]:
    """Return the values with `change(name, path)` in place of each setting and option that may be a path."""
    changed = dict(values)
    for name in names:
        if name == "data" and changed.get(name):
            changed[name] = data_sets.with_paths(changed[name], functools.partial(change, name))
        elif isinstance(changed.get(name), str) and changed[name].strip():
            changed[name] = change(name, changed[name])
    if isinstance(changed.get("options"), dict):
        changed["options"] = with_paths(changed["options"], PATH_OPTIONS, change)
    return changed


def _seen_from(home: Path, name: str, path: str) -> str:
    """Rewrite a path that is relative to the working directory, so that it is relative to `home`."""
    if Path(path).is_absolute() or home == Path.cwd() or not _is_there(name, path, Path(path)):
        return path
    return os.path.relpath(path, home)


def _beside(file: Path, name: str, path: str, is_certain: bool) -> str:
    """Rewrite a path that is relative to the recipe's file, so that it works from the working directory.

    What is not beside the file stays as it is: it may be in the working directory, or be a name on the Hub.
    `is_certain` says that nbmem wrote the file, and so meant the path to be beside it.
    """
    beside = _absolute(file.parent / path)
    here = _absolute(Path(path))
    if _absolute(file.parent) == Path.cwd() or not _is_there(name, path, beside):
        return path
    names_the_folder = Path(path).name in ("", "..")  # As in `data: .`, which exists from anywhere.
    if _is_there(name, path, here) and not (is_certain or names_the_folder or beside.samefile(here)):
        raise InputError(
            f"`{name}` in {file} is {path}, which could be {beside} or {here}. Write the whole path.",
            setting=name,
            choices={str(beside): "Beside the recipe", str(here): "In the working directory"},
        )
    return str(beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside)


def _after_a_move(name: str, path: Path, home: Path, old_home: Path | None) -> Path | None:
    """Return where an absolute path is now that the recipe is in `home`, or None if it is not known to have moved."""
    if old_home == home:
        return None
    if old_home is not None:
        # The project is the deepest folder that held both the recipe and the path. If the recipe's folder still ends
        # as it did inside the project, then the project as a whole was moved or copied.
        project = Path(os.path.commonpath([path, old_home]))
        inside = old_home.relative_to(project).parts
        is_in_place = home.parts[len(home.parts) - len(inside) :] == inside
        moved = _absolute(home / os.path.relpath(path, old_home))
        if _exists(moved) and (is_in_place or not _exists(path)):
            return moved
    if name == "backup" or _exists(path):  # A backup's folder need not exist yet, and its Drive may not be mounted.
        return None
    # The recipe may have been sent on with its data beside it. But a run's own `model` is not the base that it lost.
    is_run_output = path.name in _RUN_OUTPUTS and _exists(home / "events.jsonl")
    if _exists(home / path.name) and not is_run_output:
        return home / path.name
    return None


def _is_there(name: str, written: str, path: Path) -> bool:
    """Return whether `path`, which a setting's `written` value may stand for, is an input.

    A backup is none. For `model`, a folder counts only if it holds a model, because a run's folder may be called after
    its model. A run counts if it has a result, and is named by a path with a slash that is not its own base's Hub id.
    """
    if name == "model" and _exists(path) and path.is_dir():
        if "/" in written and _exists(path / "model" / "nbmem.json") and _exists(path / "recipe.yaml"):
            return read(path / "recipe.yaml", ()).get("model") != written
        files = (file for pattern in _MODEL_CONFIGS for file in path.glob(pattern))
        return any(file.name != "recipe.yaml" for file in files)
    return name != "backup" and _exists(path)


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110  Unlike Path.exists, it never raises for a forbidden or overlong path.


def _absolute(path: Path) -> Path:
    """Return the absolute path without `..`. Symbolic links are not resolved."""
    return Path(os.path.normpath(path.absolute()))


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text, for each setting to parse. YAML itself takes `no` for false, and `1e-5` for text."""

    DEEPEST = 4  # The document, `options`, one option's list, and an item of that list.
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Refuse deep nesting, which can overflow the stack, and aliases that can stand for billions of values."""
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > self.DEEPEST:
            raise yaml.YAMLError("it is nested more deeply than any setting. Use plain values, and lists of them.")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias and not isinstance(node, yaml.ScalarNode):
            raise yaml.YAMLError("an alias stands for a list or a mapping. Write it out.")
        return node

    def construct_scalar(self, node: Any) -> Any:
        """Read an unquoted `null` or `~` as None."""
        if node.style is None and node.value in ("null", "~"):
            return None
        return node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Refuse a key that stands twice, of which YAML would silently keep the last."""
        values = super().construct_mapping(node, deep)
        if None in values:
            raise yaml.YAMLError("null is not the name of a setting. Remove that line.")
        for name, count in Counter(key.value for key, _ in node.value).items():
            if count > 1:
                raise yaml.YAMLError(f"{name} is set twice. Keep one.")
        return values
