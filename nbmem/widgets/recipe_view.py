"""The panel's recipe outside the panel: as a file, as Python, or as a command."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from ipywidgets import HTML, Dropdown, Text

from nbmem.errors import InputError
from nbmem.files import write_text_atomically, writing_to
from nbmem.places import mount_for
from nbmem.recipe import Recipe
from nbmem.ui.controls import button, fold, named, reporting, row
from nbmem.ui.elements import note, plain


def as_python(recipe: Recipe, out: str) -> str:
    """Return a program that trains the recipe."""
    arguments = "".join(f"    {name}={value!r},\n" for name, value in _stated(recipe).items())
    return f"import nbmem\n\nrecipe = nbmem.Recipe(\n{arguments})\nrun = nbmem.train(recipe, out={out!r})"


def as_command(recipe: Recipe, out: str) -> str:
    """Return a shell command that trains the recipe."""
    stated = _stated(recipe)
    options = stated.pop("options", {})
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
        self._saved: dict[Path, bytes] = {}  # What this panel has saved. It overwrites no other file.
        self._form = named(Dropdown(options=list(FORMS), layout={"width": "130px"}), "form")
        self._form.observe(lambda _: self.show(), "value")
        self._path = named(Text("recipe.yaml", layout={"flex": "1"}), "recipe-file")
        self._code = named(HTML(), "code")
        self._message = named(HTML(), "filed")
        choices = row(self._form, self._path, button("Save", self._save), button("Load", self._load))
        self.widget = fold("Save, load or copy the recipe", choices, self._message, self._code)

    def show(self) -> None:
        """Follow a change in the form."""
        self._message.value = ""
        with reporting(self._code):
            recipe, out = self._read()
            self._code.value = f"<pre>{plain(FORMS[self._form.value](recipe, out))}</pre>"

    def _typed_path(self) -> Path:
        path = Path(self._path.value.strip()).expanduser().absolute()
        mount_for(path)
        return path

    def _save(self) -> None:
        with reporting(self._message):
            path = self._typed_path()
            with writing_to(path):
                is_our_own = path in self._saved and path.is_file() and path.read_bytes() == self._saved[path]
                if os.path.lexists(path) and not is_our_own:
                    raise InputError(f"{path} exists, and is not as this panel saved it. Choose another name.")
                recipe, _ = self._read()
                write_text_atomically(path, recipe.to_yaml(path.parent))
                self._saved[path] = path.read_bytes()
            self._message.value = note(f"Saved as {path}", "good")

    def _load(self) -> None:
        with reporting(self._message):
            path = self._typed_path()
            self._load_into_panel(Recipe.load(path))
            self._message.value = note(f"Loaded {path}", "good")
