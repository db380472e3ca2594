"""The panel: a recipe as widgets, its forecast, and in Jupyter the run itself."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from IPython import get_ipython
from ipywidgets import HTML, Dropdown, Text

from nbmem.errors import InputError
from nbmem.files import write_text_atomically, writing_to
from nbmem.places import in_notebook, mount_for
from nbmem.recipe import Recipe
from nbmem.ui.controls import Still, button, card, every, fold, named, reporting, root, row, show
from nbmem.ui.elements import note, plain
from nbmem.widgets.data_picker import DataPicker
from nbmem.widgets.data_view import DataView
from nbmem.widgets.forecast_view import ForecastView
from nbmem.widgets.form import Form
from nbmem.widgets.run_view import RunView

LOOK_EVERY_S = 2  # At the data's folder, and at the runs.


class Panel:
    def __init__(self, recipe: Recipe) -> None:
        data, self._still = DataView(), Still()
        self._form = Form(recipe, self._follow_change)
        self._forecast = ForecastView(self._form, data, self._load)
        self._recipe_view = RecipeView(lambda: (self.recipe, self.out), self._load)
        self._runs = RunView(self._form, self._load, self._follow_change, self._still)
        choices = card(self._form.choices, self._runs.widget, self._recipe_view.widget, flex="1 1 280px", min_width="0")
        self._widget = root(
            self._runs.offers,
            card(self._form.questions, DataPicker(self._form.set_data).widget, data.widget),
            row(choices, self._forecast.widget, align="flex-start"),
            self._runs.live,
        )
        self._shown_by: object = None
        if in_notebook():
            self._ipython_display_()
        self._follow_change()  # After it is shown, because on Colab this waits for the forecast.
        every(LOOK_EVERY_S, self._follow_files)

    @property
    def recipe(self) -> Recipe:
        """What the widgets say now."""
        return self._form.recipe

    @property
    def out(self) -> str:
        """The run's folder: as typed, or else one under `runs` that is new or holds this very run."""
        return self._runs.out

    def _load(self, recipe: Recipe) -> None:
        self._form.fill(recipe)
        self._follow_change()

    def _follow_change(self) -> None:
        self._runs.show()
        self._recipe_view.show()
        self._forecast.show()

    def _follow_files(self) -> None:
        if self._forecast.has_other_files():
            self._follow_change()
        self._runs.follow_runs()

    def _ipython_display_(self) -> None:
        """Once for each cell that is run, even if the new panel is also that cell's result."""
        cell = get_ipython().execution_count
        if cell != self._shown_by:
            self._shown_by = cell
            show(self._widget)
            self._still.place()


def panel(recipe: Recipe | None = None) -> Panel:
    """Shows the widgets, starting from `recipe` if there is one. Train with `nbmem.train(panel.recipe, panel.out)`."""
    if not isinstance(recipe, Recipe | None):
        raise InputError(f"A panel starts from a recipe, not from {recipe!r}. Use nbmem.panel(nbmem.Recipe(...)).")
    return Panel(recipe or Recipe())


def as_python(recipe: Recipe, out: str) -> str:
    arguments = "".join(f"    {name}={value!r},\n" for name, value in _stated(recipe).items())
    return f"import nbmem\n\nrecipe = nbmem.Recipe(\n{arguments})\nrun = nbmem.train(recipe, out={out!r})"


def as_command(recipe: Recipe, out: str) -> str:
    stated = _stated(recipe)
    options, words = stated.pop("options", {}), ["nbmem", "train"]
    for name, value in (stated | options | {"out": out}).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        for item in map(str, value if isinstance(value, list) else [value]):
            words += [f"--{flag}={item}"] if item.startswith("-") else [f"--{flag}", item]
    return shlex.join(words)


FORMS: dict[str, Callable[[Recipe, str], str]] = {
    "as Python": as_python,
    "as a command": as_command,
    "as YAML": lambda recipe, _: recipe.to_yaml(),
}


class RecipeView:
    """The recipe outside the panel: as a file, as Python, or as a command."""

    def __init__(self, read: Callable[[], tuple[Recipe, str]], load: Callable[[Recipe], None]) -> None:
        """`read` gives the panel's recipe and its run's folder."""
        self._read, self._load_into_panel = read, load
        self._saved: dict[Path, bytes] = {}  # The files that this panel wrote, which alone it may write again.
        self._form = named(Dropdown(options=list(FORMS), layout={"width": "130px"}), "form")
        self._form.observe(lambda _: self.show(), "value")
        self._path = named(Text("recipe.yaml", layout={"flex": "1"}), "recipe-file")
        self._code, self._message = named(HTML(), "code"), named(HTML(), "filed")
        choices = row(self._form, self._path, button("Save", self._save), button("Load", self._load))
        self.widget = fold("Save, load or copy the recipe", choices, self._message, self._code)

    def show(self) -> None:
        self._message.value = ""
        with reporting(self._code):
            self._code.value = f"<pre>{plain(FORMS[self._form.value](*self._read()))}</pre>"

    def _path_typed(self) -> Path:
        path = Path(self._path.value.strip()).expanduser().absolute()
        mount_for(path)
        return path

    def _save(self) -> None:
        with reporting(self._message), writing_to(path := self._path_typed()):
            if os.path.lexists(path) and not (path in self._saved and path.read_bytes() == self._saved[path]):
                raise InputError(
                    f"{path} exists, and is not as this panel saved it. Choose another name, or delete it."
                )
            write_text_atomically(path, self._read()[0].to_yaml())
            self._saved[path] = path.read_bytes()
            self._message.value = note(f"Saved as {path}", "good")

    def _load(self) -> None:
        with reporting(self._message):
            self._load_into_panel(Recipe.load(path := self._path_typed()))
            self._message.value = note(f"Loaded {path}", "good")


def _stated(recipe: Recipe) -> dict[str, Any]:
    return {name: value for name, value in yaml.safe_load(recipe.to_yaml()).items() if name != "version"}
