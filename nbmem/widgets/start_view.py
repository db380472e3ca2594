"""The button that trains what the form says, with a sentence on what it will do, and where."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nbmem import hardware
from nbmem.api import checks, launch
from nbmem.errors import InputError
from nbmem.files import printable
from nbmem.places import on_colab
from nbmem.recipe import Recipe
from nbmem.runs.folder import RunFolder
from nbmem.ui.controls import Choices, button, fold, named, read_from, reporting, row, write_into
from nbmem.ui.elements import note, quiet
from nbmem.ui.lean import HTML, Text, VBox
from nbmem.ui.paths import nearby
from nbmem.ui.wording import in_panel_words
from nbmem.widgets.form import Form
from nbmem.widgets.run_folders import folder_for, holds, is_done, state_of, training_here

ON_COLAB = "To train, run the next cell. Its stop button writes a checkpoint, and running it again resumes."
ON_CPU = "With no GPU here, it trains on the CPU, which is far slower than a T4."
SHOW = "Show the result"
WATCH = "Watch"


class _Intent(NamedTuple):
    """What the button would do now."""

    label: str
    html: str
    is_possible: bool = True


class StartView:
    """Starts or resumes the form's run. `show_run` is called with its folder, and `check` may refuse a recipe.

    On Colab a click waits for the running cell and a thread cannot draw, so there a cell of its own does the training.
    """

    def __init__(
        self, form: Form, show_run: Callable[[Path], None], check: Callable[[Recipe], None], changed: Callable[[], None]
    ) -> None:
        self._form = form
        self._show_run = show_run
        self._check = check
        self._on_machine = "" if hardware.find("here").is_gpu else ON_CPU
        self._out = named(Text(continuous_update=False, layout={"flex": "1 1 120px"}), "out")
        self._out.observe(lambda _: changed(), "value")
        self._button = button("Start", self._press, button_style="primary")
        self._intent = named(HTML(layout={"flex": "1"}), "intent")
        self._message = named(HTML(), "refusal")
        self._choices = Choices(form.set_value)
        acting = [self._button, self._intent, form.force]
        if on_colab():
            acting = [HTML(note(ON_COLAB)), self._intent]
        place = fold("Where the run is kept", lambda: [row(HTML("Run folder"), self._out)])
        self.widget = VBox([row(*acting), self._message, self._choices.widget, place])

    @property
    def out(self) -> str:
        """The run's folder: as typed, or else the one that suits the recipe."""
        return read_from(self._out).strip() or str(folder_for(self._form.recipe))

    def aim_at(self, folder: Path) -> None:
        """Make this folder the form's. It is typed in only if the recipe would not find it by itself."""
        is_default_folder = folder_for(self._form.recipe).absolute() == folder
        write_into(self._out, "" if is_default_folder else nearby(folder))

    def show(self) -> None:
        """Follow a change in the form."""
        self._message.value = ""
        self._choices.offer(None)
        self.show_intent()

    def show_intent(self) -> None:
        """Follow a change in the runs."""
        try:
            recipe = self._form.recipe
            self._out.placeholder = printable(str(folder_for(recipe)))
            intent = self._intent_for(recipe)
        except InputError:  # The forecast's card names the mistake.
            intent = _Intent("Start", quiet("A setting must be corrected first."), is_possible=False)
        self._button.description = intent.label
        self._button.disabled = not intent.is_possible
        self._intent.value = intent.html

    def _intent_for(self, recipe: Recipe) -> _Intent:
        folder = Path(self.out).expanduser().absolute()
        name = nearby(folder)
        state = state_of(folder)
        if state and state.status == "running" and holds(folder, recipe):
            return _Intent(WATCH, quiet(f"This run is training, in {name}."))
        if is_done(recipe, folder):
            return _Intent(SHOW, quiet(f"This run has finished, in {name}. Change a setting for a new one."))
        busy = training_here()
        if busy:
            return _Intent("Start", quiet(f"{nearby(busy)} is training. Stop it, or wait for it."), is_possible=False)
        if not (state and state.saved_step):
            return _Intent("Start", quiet(f"A new run, which is kept in {name}. {self._on_machine}"))
        conflict = "" if holds(folder, recipe) else _conflict(recipe, folder, state.recipe)
        if conflict:
            advice = f"{name} holds another run, {conflict}. Empty “Run folder”, or name another folder there."
            return _Intent("Start", note(advice, "bad"), is_possible=False)
        return _Intent("Resume", quiet(f"It goes on with {name}, from step {state.saved_step:,}."))

    def _press(self) -> None:
        with reporting(self._message):
            recipe = self._form.recipe
            intent = self._intent_for(recipe)  # Afresh, because this may be the second click of two.
            if intent.label in (SHOW, WATCH):
                self._show_run(Path(self.out).expanduser().absolute())
            elif intent.is_possible:
                self._start(recipe, is_new=intent.label == "Start")

    def _start(self, recipe: Recipe, is_new: bool) -> None:
        force = self._form.force.value
        try:
            if is_new:
                self._check(recipe)
            run = launch.start(recipe, self.out, force=force)
        except InputError as error:
            self._choices.offer(error)
            raise
        self._show_run(run.folder)


def _conflict(recipe: Recipe, folder: Path, its_recipe: Recipe) -> str:
    """Say why the run in `folder` cannot go on with this recipe, or return "" if it can."""
    try:
        checks.check_resumable(recipe, RunFolder(folder))
    except InputError as error:
        if error.setting == "model" or not error.setting:
            return f"of {Path(its_recipe.model).name}"
        return in_panel_words(f"whose `{error.setting}` cannot change to this")
    return ""
