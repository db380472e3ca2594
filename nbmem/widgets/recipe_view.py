"""The panel's recipe outside the panel: as a file, as Python, or as a command."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from nbmem import data_sets
from nbmem.errors import InputError
from nbmem.files import write_text_atomically, writing_to
from nbmem.places import mount_for
from nbmem.recipe import Recipe
from nbmem.runs.folder import RunFolder
from nbmem.ui.controls import button, fold, named, reporting, row
from nbmem.ui.elements import note, plain
from nbmem.ui.lean import HTML, Dropdown, Text
from nbmem.ui.paths import first_free


def as_python(recipe: Recipe, out: str) -> str:
    """Return a program that trains the recipe."""
    arguments = "".join(f"    {name}={value!r},\n" for name, value in _stated(recipe).items())
    return f"import nbmem\n\nrecipe = nbmem.Recipe(\n{arguments})\nrun = nbmem.train(recipe, out={out!r})"


def as_command(recipe: Recipe, out: str) -> str:
    """Return a shell command that trains the recipe."""
    stated = _stated(recipe)
    options = stated.pop("options", {})
    if recipe.data:
        stated["data"] = data_sets.as_text(recipe.data)
    words = ["nbmem", "train"]
    for name, value in (stated | options | {"out": out}).items():
        words += _flag_words(name.replace("_", "-"), value)
    return shlex.join(words)


def _flag_words(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [word for item in value for word in _flag_words(flag, item)]
    if str(value).startswith("-"):  # As a word of its own, it would be taken for a flag.
        return [f"--{flag}={value}"]
    return [f"--{flag}", str(value)]


def _stated(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that differ from their defaults, as plain values."""
    return {name: value for name, value in yaml.safe_load(recipe.to_yaml()).items() if name != "version"}


FORMS: dict[str, Callable[[Recipe, str], str]] = {
    "as Python": as_python,
    "as a command": as_command,
    "as YAML": lambda recipe, _: recipe.to_yaml(),
}


class RecipeView:
    """The section "Save, load or copy the recipe". `read` gives the panel's recipe and its run's folder."""

    def __init__(self, read: Callable[[], tuple[Recipe, str]], load: Callable[[Recipe], None]) -> None:
        self._read = read
        self._load_into_panel = load
        self._saved: dict[Path, bytes] = {}  # What this panel has saved or loaded. It overwrites no other file.
        self._form = named(Dropdown(options=list(FORMS), layout={"width": "130px"}), "form")
        self._form.observe(lambda _: self.show(), "value")
        self._path = named(Text("recipe.yaml", layout={"flex": "1"}), "recipe-file")
        self._code = named(HTML(), "code")
        self._message = named(HTML(), "filed")
        choices = row(self._form, self._path, button("Save", self._save), button("Load", self._load))
        self.widget = fold("Save, load or copy the recipe", lambda: [choices, self._message, self._code])

    def show(self) -> None:
        """Follow a change in the form."""
        self._message.value = ""
        with reporting(self._code):
            recipe, out = self._read()
            self._code.value = f"<pre>{plain(FORMS[self._form.value](recipe, out))}</pre>"

    def _typed_path(self) -> Path:
        name = self._path.value.strip()
        path = Path(name).expanduser().absolute()
        if not name or path.is_dir():
            raise InputError("Type the name of a file, such as recipe.yaml.")
        mount_for(path)
        return path

    def _save(self) -> None:
        with reporting(self._message):
            path = self._typed_path()
            recipe, _ = self._read()
            with writing_to(path):
                kept = self._make_way(path)
                write_text_atomically(path, recipe.to_yaml(path.parent))
                self._saved[path] = path.read_bytes()
            remark = f". The earlier file had comments, so it is kept as {kept.name}" if kept else ""
            self._message.value = note(f"Saved as {path}{remark}", "good")

    def _make_way(self, path: Path) -> Path | None:
        """Raise unless the file may be replaced. If it has comments, which would be lost, return a copy of it."""
        if not os.path.lexists(path):
            return None
        files = RunFolder(path.parent)
        if path == files.recipe and files.events.exists():
            raise InputError(f"{path} is the record of a run, which must not change. Choose another name.")
        if not (path.is_file() and path.read_bytes() == self._saved.get(path)):
            raise InputError(f"{path} exists, and is not as this panel saved or loaded it. Choose another name.")
        if not re.search(rb"(^|\s)#", self._saved[path]):
            return None
        copy = first_free(lambda number: path.with_stem(f"{path.stem}-before-{number}"))
        copy.write_bytes(self._saved[path])
        return copy

    def _load(self) -> None:
        with reporting(self._message):
            path = self._typed_path()
            self._load_into_panel(Recipe.load(path))
            self._saved[path] = path.read_bytes()
            self._message.value = note(f"Loaded {path}", "good")
