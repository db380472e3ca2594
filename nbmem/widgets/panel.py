"""The panel: a recipe as widgets, its data, its forecast, and in Jupyter the run itself.

The form is the one source of the recipe. After every edit, each of the other views reads it again.
"""

from IPython import get_ipython

from nbmem.errors import InputError
from nbmem.places import in_notebook
from nbmem.recipe import Recipe
from nbmem.ui.controls import Still, card, root, row, show
from nbmem.ui.redrawing import every
from nbmem.widgets.data_picker import DataPicker
from nbmem.widgets.data_view import DataView
from nbmem.widgets.forecast_view import ForecastView
from nbmem.widgets.form import Form
from nbmem.widgets.recipe_view import RecipeView
from nbmem.widgets.run_view import RunView

LOOK_EVERY_S = 2  # At the data's folder, and at the runs.


class Panel:
    """The widgets that `nbmem.panel` shows."""

    def __init__(self, recipe: Recipe) -> None:
        self._still = Still()
        self._form = Form(recipe, self._follow_change)
        data = DataView(self._form.set_value)
        picker = DataPicker(lambda path: self._form.set_value("data", path))
        self._forecast = ForecastView(self._form, data, self._load)
        self._recipe_view = RecipeView(lambda: (self.recipe, self.out), self._load)
        self._runs = RunView(self._form, self._load, self._follow_change, self._still)

        choices = card(self._form.choices, self._runs.widget, self._recipe_view.widget, flex="1 1 280px", min_width="0")
        self._widget = root(
            self._runs.offers,
            card(self._form.questions, picker.widget, data.widget),
            row(choices, self._forecast.widget, align="flex-start"),
            self._runs.live,
        )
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
        """Show the panel, once in each cell, even where a new panel is also that cell's result."""
        cell = get_ipython().execution_count
        if cell != self._shown_in_cell:
            self._shown_in_cell = cell
            show(self._widget)
            self._still.place()


def panel(recipe: Recipe | None = None) -> Panel:
    """Show the widgets, starting from `recipe` if there is one. Train with `nbmem.train(panel.recipe, panel.out)`."""
    if not isinstance(recipe, Recipe | None):
        raise InputError(f"A panel starts from a recipe, not from {recipe!r}. Use nbmem.panel(nbmem.Recipe(...)).")
    return Panel(recipe or Recipe())
