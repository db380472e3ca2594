"""Starting, stopping and exporting a run, and taking up one that is unfinished."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ipywidgets import HTML, Checkbox, Dropdown, HBox, Text, VBox

from nbmem import places
from nbmem.api import launch
from nbmem.api.run import Run
from nbmem.errors import InputError
from nbmem.files import printable
from nbmem.places import on_colab
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.ui.controls import (
    Latest,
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
from nbmem.widgets.data_picker import nearby
from nbmem.widgets.form import Form
from nbmem.widgets.run_folders import State, folder_for, is_done, unfinished_runs

OFFERED_RUNS = 5
ON_COLAB = "To train, run the next cell. Its stop button writes a checkpoint, and running it again resumes."
EXPORTS: dict[str, dict[str, Any]] = {
    "the model": {},
    "the best checkpoint": {"save": "best"},
    "a delta": {"format": "delta"},
    "a LoRA": {"format": "lora"},
    "a file for ComfyUI": {"format": "comfyui"},
}


class RunView:
    """On Colab a click waits for the running cell and a thread cannot draw, so there a cell of its own trains."""

    def __init__(self, form: Form, load: Callable[[Recipe], None], changed: Callable[[], None], still: Still) -> None:
        self._form, self._load, self._still, self._aside = form, load, still, Latest()
        self._run: Run | None = None  # While it is followed.
        self._offered: list[tuple[Path, str, int]] | None = None
        self._out = named(Text(continuous_update=False, layout={"flex": "1 1 120px"}), "out")
        self._out.observe(lambda _: changed(), "value")
        self._force = Checkbox(description="Ignore the forecast", indent=False, layout={"width": "auto"})
        self._start_button = button("Start", self._start, button_style="primary")
        self._stop_button = button("Stop", self._stop, disabled=True, tooltip="Finish the step, and write a checkpoint")
        self._message, self.live, self.offers = named(HTML(), "refusal"), VBox(), named(card(), "offers")
        self._export_as = named(Dropdown(options=list(EXPORTS), layout={"width": "auto"}), "export")
        self._exporting = row(button("Export", lambda: self._aside.do(self._export)), self._export_as)
        place = row(HTML("Run folder"), self._out)
        if on_colab():
            acting = VBox([HTML(note(ON_COLAB)), row(button("Look for runs on Drive", self._look_on_drive))])
        else:
            acting = row(self._start_button, self._stop_button, self._force)
        self.widget = VBox([fold("Where the run is kept", place), acting, self._exporting, self._message])

    @property
    def out(self) -> str:
        return read_from(self._out).strip() or str(folder_for(self._form.recipe))

    def show(self) -> None:
        """Follows a change in the form."""
        self._message.value = ""
        self._offer_unfinished()
        self._show_buttons()

    def follow_runs(self) -> None:
        """Another cell or another notebook may have started or stopped one."""
        if self._offer_unfinished():
            self._show_buttons()

    def _show_buttons(self) -> None:
        self._stop_button.disabled = not self._run
        try:
            self._out.placeholder = printable(str(folder_for(recipe := self._form.recipe)))
        except InputError:
            self._start_button.disabled = True
            return
        is_saved = checkpoints.kept(RunFolder(self.out).saves)
        label = "Show the result" if is_done(recipe, Path(self.out)) else "Resume" if is_saved else "Start"
        self._start_button.description, self._start_button.disabled = label, bool(self._run)
        set_visible(self._exporting, is_saved and not self._run)

    def _look_on_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._offer_unfinished()
            if not self._offered:
                self._message.value = note("There is no unfinished run in MyDrive/nbmem.")

    def _offer_unfinished(self) -> bool:
        """Says whether the offers have changed."""
        runs = [] if self._run else list(itertools.islice(unfinished_runs(), OFFERED_RUNS))
        if (offered := [(folder, state.status, state.saved_step) for folder, state in runs]) == self._offered:
            return False
        self._offered = offered
        self.offers.children = [HTML(div("title", "Unfinished runs")), *itertools.starmap(self._offer, runs)]
        set_visible(self.offers, runs)
        return True

    def _offer(self, folder: Path, state: State) -> HBox:
        saved = f" with a checkpoint of step {state.saved_step:,} of {state.recipe.steps}" * (state.status != "running")
        facts = quiet(f"{Path(state.recipe.model).name}, {state.status}{saved}")
        label = "Choose" if on_colab() else "Watch" if state.status == "running" else "Resume"
        text = HTML(f"<b>{plain(nearby(folder))}</b> {facts}", layout={"flex": "1"})
        return row(text, button(label, lambda: self._take_up(folder, label)))

    def _take_up(self, folder: Path, label: str) -> None:
        with reporting(self._message):
            self._load(launch.asked_of(folder))
            is_usual = folder_for(self._form.recipe).absolute() == folder
            write_into(self._out, "" if is_usual else nearby(folder))
            if label == "Watch":  # Even if it has stopped since.
                self._follow(Run(folder))
            elif label == "Resume":
                self._start()

    def _start(self) -> None:
        if self._run:  # A second click, made before the first had disabled the button.
            return
        with reporting(self._message):
            self._follow(launch.start(self._form.recipe, self.out, force=self._force.value))

    def _stop(self) -> None:
        if run := self._run:
            self._stop_button.disabled = True
            run.stop(wait=False)

    def _export(self) -> None:
        with reporting(self._message):
            self._message.value, run, asked = quiet("Exporting…"), Run(self.out), EXPORTS[self._export_as.value]
            to = None
            if "save" in asked:  # Beside the result, and not in its place.
                numbered = (run.folder / f"best-{number}" for number in itertools.count(1))
                to = next(one for one in numbered if not os.path.lexists(one))
            self._message.value = note(f"Exported to {nearby(run.export(to, **asked))}", "good")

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

        self._still.show("")
        self._run, view = run, LiveView(run, run._sample, run._chat, self._still, in_panel=True)
        self.live.children = [view.widget]
        self.show()
        self._aside.do(until_it_ends)
