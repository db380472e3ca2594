"""The panel: a recipe as widgets, its data, its forecast, and the runs with their results.

The form is the one source of the recipe. After every edit, each of the other views reads it again. What is shown of a
run comes from that run's folder, and never from the form.
"""

import contextlib
from pathlib import Path

from IPython import get_ipython
from ipywidgets import Widget

from nbmem.api import launch
from nbmem.errors import InputError
from nbmem.places import in_notebook
from nbmem.recipe import Recipe
from nbmem.ui.controls import Still, card, named, root, row, show
from nbmem.ui.elements import title
from nbmem.ui.lean import HTML, VBox, change_layout
from nbmem.ui.redrawing import every
from nbmem.widgets.data_picker import DataPicker
from nbmem.widgets.data_view import DataView
from nbmem.widgets.forecast_view import ForecastView
from nbmem.widgets.form import Form
from nbmem.widgets.recipe_view import RecipeView
from nbmem.widgets.run_folders import all_runs, state_of
from nbmem.widgets.runs_view import RunsView
from nbmem.widgets.start_view import StartView

LOOK_EVERY_S = 2  # At the data's folder, and at the runs.
ABOVE_THE_FORM = "-1"  # As the CSS `order` of the runs' card.


class Panel:
    """The widgets that `nbmem.panel` shows."""

    def __init__(self, recipe: Recipe | None) -> None:
        self._still = Still()
        self._form = form = Form(recipe or Recipe(), self._follow_change)
        data = DataView(form.set_value)
        self._picker = DataPicker(lambda path: form.set_value("data", path))
        self._forecast = ForecastView(form, data, self._load)
        self._recipe_view = RecipeView(lambda: (self.recipe, self.out), self._load)
        self._start = StartView(form, self._show_run, self._forecast.check_for_slips, self._follow_change)
        self._runs = RunsView(self._take_up, form.set_value, self._start.show_intent, self._still)

        questions = card(
            _step("1. What do you want to train?", form.subject),
            _step("2. Your data", form.data, self._picker.widget, data.widget),
            _step("3. The model to start from", form.model),
        )
        how = _step("4. How it trains", form.method, self._forecast.method_costs, form.choices)
        self._widget = root(
            questions,
            row(card(how, flex="1 1 280px", min_width="0"), self._forecast.widget, align="flex-start"),
            card(_step("5. Train", self._start.widget, self._recipe_view.widget)),
            self._runs.widget,
            in_place_of=self._still,
        )
        self._open_earlier_run(has_recipe=recipe is not None)
        self._shown_in_cell: object = None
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
        return self._start.out

    def _open_earlier_run(self, has_recipe: bool) -> None:
        """Put earlier runs first, and open one: the one that is training, the recipe's own, or else the latest."""
        runs = all_runs()
        if not runs:
            return
        change_layout(self._runs.widget, order=ABOVE_THE_FORM)
        candidates = [folder for folder, state in runs if state.status == "running"]
        with contextlib.suppress(InputError):
            candidates.append(Path(self.out).absolute() if has_recipe else runs[0][0])
        folder = next((folder for folder in candidates if state_of(folder)), None)
        if folder:
            self._runs.open(folder)

    def _show_run(self, folder: Path) -> None:
        """Show the form's run right under the button that was just pressed."""
        change_layout(self._runs.widget, order=None)
        self._runs.open(folder)
        self._start.show_intent()

    def _take_up(self, folder: Path) -> None:
        self._form.fill(launch.asked_of(folder))
        self._start.aim_at(folder)
        self._follow_change()

    def _load(self, recipe: Recipe) -> None:
        self._form.fill(recipe)
        self._follow_change()

    def _follow_change(self) -> None:
        self._picker.show(self._form.text_of("data"))
        self._start.show()
        self._recipe_view.show()
        self._forecast.show()

    def _follow_files(self) -> None:
        if self._forecast.has_other_files():
            self._follow_change()
        self._runs.look()
        self._start.show_intent()

    def _ipython_display_(self) -> None:
        """Show the panel, once in each cell, even where a new panel is also that cell's result."""
        cell = get_ipython().execution_count
        if cell != self._shown_in_cell:
            self._shown_in_cell = cell
            show(self._widget)
            self._still.place()


def _step(question: str, *children: Widget) -> VBox:
    return named(VBox([HTML(title(question)), *children]), "step")


def panel(recipe: Recipe | None = None) -> Panel:
    """Show the widgets, starting from `recipe` if there is one. Train with `nbmem.train(panel.recipe, panel.out)`."""
    if not isinstance(recipe, Recipe | None):
        raise InputError(f"A panel starts from a recipe, not from {recipe!r}. Use nbmem.panel(nbmem.Recipe(...)).")
    return Panel(recipe)
