"""Where a run goes, starting and stopping it, and the runs that wait to be resumed."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from ipywidgets import HTML, Checkbox, HBox, Text, VBox

from nbmem import places
from nbmem.errors import InputError
from nbmem.hardware import on_colab
from nbmem.recipe import Recipe
from nbmem.runs import launch, saves
from nbmem.runs.folder import RunFolder
from nbmem.runs.run import Run
from nbmem.ui.controls import button, card, named, reporting, row, set_visible
from nbmem.ui.elements import div, note, plain, quiet
from nbmem.ui.finding import folder_for, unfinished_runs
from nbmem.ui.form import Form
from nbmem.ui.live import LiveView
from nbmem.ui.pacing import Latest

OFFERED_RUNS = 5
ON_COLAB = (
    "To train, run the next cell: nbmem.train(panel.recipe, panel.out). "
    "Its stop button saves the run, and running it again resumes."
)


class RunView:
    """On Colab a click waits for the running cell and a thread cannot draw, so there a cell of its own trains."""

    def __init__(self, form: Form, load: Callable[[Recipe], None], changed: Callable[[], None]) -> None:
        self._form, self._load, self._aside = form, load, Latest()
        self._run: Run | None = None  # While it is followed.
        self._out = named(Text(continuous_update=False, layout={"flex": "1 1 200px"}), "out")
        self._out.observe(lambda _: changed(), "value")
        self._force = Checkbox(description="Ignore the forecast", indent=False, layout={"width": "auto"})
        self._start_button = button("Start", self._start, button_style="primary")
        self._stop_button = button("Stop", self._stop, disabled=True, tooltip="Finish the step, and save")
        self._message, self.live, self.offers = named(HTML(), "refusal"), VBox(), named(card(), "offers")
        place = HTML("Run folder"), self._out
        if on_colab():
            self.widget = VBox(
                [
                    row(*place, button("Look for runs on Drive", self._look_on_drive)),
                    HTML(note(ON_COLAB)),
                    self._message,
                ]
            )
        else:
            self.widget = VBox([row(*place, self._force, self._start_button, self._stop_button), self._message])
        self._offer_unfinished()

    @property
    def out(self) -> str:
        return self._out.value.strip() or str(folder_for(self._form.recipe))

    def show(self) -> None:
        """Follows a change in the form."""
        self._message.value = ""
        self._stop_button.disabled = not self._run
        try:
            self._out.placeholder = str(folder_for(self._form.recipe))
        except InputError:
            self._start_button.disabled = True
            return
        self._start_button.description = "Resume" if saves.kept(RunFolder(self.out).saves) else "Start"
        self._start_button.disabled = bool(self._run)

    def _look_on_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._offer_unfinished()
            if len(self.offers.children) == 1:
                self._message.value = note("There is no unfinished run in MyDrive/nbmem.")

    def _offer_unfinished(self) -> None:
        runs = unfinished_runs()[:OFFERED_RUNS]
        self.offers.children = [HTML(div("title", "Unfinished runs")), *map(self._offer, runs)]
        set_visible(self.offers, runs)

    def _offer(self, run: Run) -> HBox:
        recipe, is_running = run.recipe, run.status == "running"
        step = f"step {run.steps:,}" if is_running else f"a save of step {run.history.saved_step:,}"
        state = f"{Path(recipe.model).name}, {run.status} {'at' if is_running else 'with'} {step} of {recipe.steps}"
        label = "Choose" if on_colab() else "Watch" if is_running else "Resume"
        text = HTML(f"<b>{plain(_nearby(run.folder))}</b> {quiet(state)}", layout={"flex": "1"})
        return row(text, button(label, lambda: self._take_up(run)))

    def _take_up(self, run: Run) -> None:
        with reporting(self._message):
            self._load(launch.asked_of(run.folder))
            is_usual = folder_for(self._form.recipe).absolute() == run.folder
            self._out.value = "" if is_usual else _nearby(run.folder)
            if not on_colab():
                self._follow(Run(run.folder)) if run.status == "running" else self._start()

    def _start(self) -> None:
        if self._run:  # A second click, made before the first had disabled the button.
            return
        with reporting(self._message):
            self._follow(launch.start(self._form.recipe, self.out, force=self._force.value))

    def _stop(self) -> None:
        if run := self._run:
            self._stop_button.disabled = True
            run.stop(wait=False)

    def _follow(self, run: Run) -> None:
        def until_it_ends() -> None:
            try:
                while run.status == "running":
                    view.refresh()
                    time.sleep(0.2)
                view.refresh()
            finally:
                self._run = None
                self.show()

        self._run, view = run, LiveView(run)
        self.live.children = [view.widget]
        set_visible(self.offers, False)
        self.show()
        self._aside.do(until_it_ends)


def _nearby(folder: Path) -> str:
    return os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
