"""Starting, stopping and exporting a run, and taking up one that is unfinished."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Checkbox, Dropdown, HBox, Text, VBox

from nbmem import places
from nbmem.api import launch
from nbmem.api.run import Run
from nbmem.errors import InputError, error_from
from nbmem.files import printable
from nbmem.places import on_colab
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.ui.controls import (
    Choices,
    Still,
    button,
    card,
    fold,
    named,
    read_from,
    reporting,
    row,
    set_visible,
    write_into,
)
from nbmem.ui.elements import div, note, plain, quiet
from nbmem.ui.live import LiveView
from nbmem.ui.redrawing import Latest
from nbmem.widgets.data_picker import first_free, nearby
from nbmem.widgets.form import Form
from nbmem.widgets.run_folders import State, folder_for, is_done, unfinished_runs

OFFERED_RUNS = 5
ON_COLAB = "To train, run the next cell. Its stop button writes a checkpoint, and running it again resumes."
# The arguments of `Run.export` for each entry of the list.
EXPORTS: dict[str, dict[str, Any]] = {
    "the model": {},
    "the best checkpoint": {"save": "best"},
    "a delta": {"format": "delta"},
    "a LoRA": {"format": "lora"},
    "a file for ComfyUI": {"format": "comfyui"},
}


class RunView:
    """The panel's buttons for a run, its list of unfinished runs (`offers`), and the place of the live view (`live`).

    On Colab a click waits for the running cell and a thread cannot draw, so there a cell of its own does the training.
    """

    def __init__(self, form: Form, load: Callable[[Recipe], None], changed: Callable[[], None], still: Still) -> None:
        self._form = form
        self._load = load
        self._still = still
        self._background = Latest()
        self._run: Run | None = None  # The one that the live view is following.
        self._offered: list[tuple[Path, str, int]] | None = None

        self._out = named(Text(continuous_update=False, layout={"flex": "1 1 120px"}), "out")
        self._out.observe(lambda _: changed(), "value")
        self._force = Checkbox(description="Ignore the forecast", indent=False, layout={"width": "auto"})
        self._start_button = button("Start", self._start, button_style="primary")
        self._stop_button = button("Stop", self._stop, disabled=True, tooltip="Finish the step, and write a checkpoint")
        self._export_as = named(Dropdown(options=list(EXPORTS), layout={"width": "auto"}), "export")
        self._exporting = row(button("Export", lambda: self._background.do(self._export)), self._export_as)
        self._message = named(HTML(), "refusal")
        self._choices = Choices(form.set_value)
        if on_colab():
            acting = VBox([HTML(note(ON_COLAB)), row(button("Look for runs on Drive", self._look_on_drive))])
        else:
            acting = row(self._start_button, self._stop_button, self._force)

        place = fold("Where the run is kept", row(HTML("Run folder"), self._out))
        self.widget = VBox([place, acting, self._exporting, self._message, self._choices.widget])
        self.offers = named(card(), "offers")
        self.live = VBox()

    @property
    def out(self) -> str:
        """The run's folder: as typed, or else the one that suits the recipe."""
        return read_from(self._out).strip() or str(folder_for(self._form.recipe))

    def show(self) -> None:
        """Follow a change in the form."""
        self._message.value = ""
        self._choices.offer(None)
        self._offer_unfinished()
        self._show_buttons()

    def follow_runs(self) -> None:
        """Look whether another cell or another notebook has started or stopped a run."""
        if self._offer_unfinished():
            self._show_buttons()

    def _show_buttons(self) -> None:
        is_following = self._run is not None
        self._stop_button.disabled = not is_following
        try:
            recipe = self._form.recipe
            self._out.placeholder = printable(str(folder_for(recipe)))
        except InputError:
            self._start_button.disabled = True
            return
        has_checkpoint = bool(checkpoints.kept(RunFolder(self.out).saves))
        if is_done(recipe, Path(self.out)):
            self._start_button.description = "Show the result"
        else:
            self._start_button.description = "Resume" if has_checkpoint else "Start"
        self._start_button.disabled = is_following
        set_visible(self._exporting, has_checkpoint and not is_following)

    # Unfinished runs.

    def _look_on_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._offer_unfinished()
            if not self._offered:
                self._message.value = note("There is no unfinished run in MyDrive/nbmem.")

    def _offer_unfinished(self) -> bool:
        """List the unfinished runs, unless one is being followed. Return whether the list has changed."""
        runs = [] if self._run else list(itertools.islice(unfinished_runs(), OFFERED_RUNS))
        offered = [(folder, state.status, state.saved_step) for folder, state in runs]
        if offered == self._offered:
            return False
        self._offered = offered
        rows = [self._offer(folder, state) for folder, state in runs]
        self.offers.children = [HTML(div("title", "Unfinished runs")), *rows]
        set_visible(self.offers, runs)
        return True

    def _offer(self, folder: Path, state: State) -> HBox:
        facts = f"{Path(state.recipe.model).name}, {state.status}"
        if state.status == "running":
            label = "Watch"
        else:
            label = "Resume"
            facts += f" with a checkpoint of step {state.saved_step:,} of {state.recipe.steps}"
        if on_colab():
            label = "Choose"
        text = HTML(f"<b>{plain(nearby(folder))}</b> {quiet(facts)}", layout={"flex": "1"})
        return row(text, button(label, lambda: self._take_up(folder, label)))

    def _take_up(self, folder: Path, label: str) -> None:
        """Fill the form from a run, and do what its button said."""
        with reporting(self._message):
            self._load(launch.asked_of(folder))
            is_default_folder = folder_for(self._form.recipe).absolute() == folder
            write_into(self._out, "" if is_default_folder else nearby(folder))
            if label == "Watch":  # Even if it has stopped since.
                self._follow(Run(folder))
            elif label == "Resume":
                self._start()

    # The buttons.

    def _start(self) -> None:
        if self._run:  # A second click, made before the first had disabled the button.
            return
        with reporting(self._message), self._offering_choices():
            self._follow(launch.start(self._form.recipe, self.out, force=self._force.value))

    def _stop(self) -> None:
        run = self._run
        if run:
            self._stop_button.disabled = True
            run.stop(wait=False)

    def _export(self) -> None:
        with reporting(self._message):
            self._message.value = quiet("Exporting…")
            run = Run(self.out)
            arguments = EXPORTS[self._export_as.value]
            to = None
            if "save" in arguments:  # The best checkpoint goes beside the result, and not in its place.
                to = first_free(lambda number: run.folder / f"best-{number}")
            self._message.value = note(f"Exported to {nearby(run.export(to, **arguments))}", "good")

    @contextlib.contextmanager
    def _offering_choices(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._choices.offer(error)
            raise

    def _follow(self, run: Run) -> None:
        """Show a run's live view until the run ends. If it fails with an error that has choices, offer them."""

        def until_it_ends() -> None:
            try:
                while run.status == "running":
                    view.refresh()
                    time.sleep(0.2)
                view.refresh()
            finally:
                self._run = None
                self.show()
            if run.status == "failed" and "error" in run.history.status:
                self._choices.offer(error_from(run.history.status))

        self._still.show("")
        self._run = run
        view = LiveView(run, run._sample, run._chat, self._still, in_panel=True)
        self.live.children = [view.widget]
        self.show()
        self._background.do(until_it_ends)
