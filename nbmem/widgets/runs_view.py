"""The list of runs, and under it the one that is on screen: its progress or its result, or two runs side by side.

All of it is read from the runs' folders, so a new panel can show whatever an earlier one did.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from nbmem import places
from nbmem.api import launch
from nbmem.api.run import Run, compare
from nbmem.errors import error_from
from nbmem.files import printable
from nbmem.ui.controls import Choices, Setter, Still, button, card, named, replace_children, reporting, row, set_visible
from nbmem.ui.elements import div, note, quiet, title
from nbmem.ui.lean import HTML, Dropdown, Select, VBox
from nbmem.ui.live import LiveView
from nbmem.ui.paths import nearby
from nbmem.ui.redrawing import Latest
from nbmem.widgets.result_actions import ResultActions, Strength
from nbmem.widgets.run_folders import State, all_runs, state_of, training_here

REFRESH_EVERY_S = 0.2
MOST_ROWS = 5
NO_COMPARISON = "Compare it with…"
_OUTCOMES = {"better": "better than the base", "worse": "worse than the base", "cannot tell": "no clear change"}


class RunsView:
    """The card “Your runs”. `take_up` fills the form from a run, and `changed` is called when one starts or ends."""

    def __init__(
        self, take_up: Callable[[Path], None], set_value: Setter, changed: Callable[[], None], still: Still
    ) -> None:
        self._take_up = take_up
        self._changed = changed
        self._still = still
        self._lock = threading.RLock()  # The user's clicks, the run's follower and the panel's polling all draw here.
        self._is_drawing = False
        self._listed: dict[Path, str] = {}
        self._run: Run | None = None  # The one on screen.
        self._view: LiveView | None = None
        self._strength: Strength
        self._shown_state: State | None = None  # What it was when its summary was drawn.

        self._list = named(Select(layout={"width": "100%"}), "runs")
        self._list.observe(lambda _: self._open_chosen(), "index")
        self._other = named(Dropdown(layout={"width": "auto"}), "compared")
        self._other.observe(lambda _: self._compare(), "index")
        self._stop_button = named(
            button("Stop", self._stop, button_style="danger", tooltip="Finish the step, and write a checkpoint"), "stop"
        )
        self._resume_button = button("Resume this run", self._resume, button_style="primary")
        settings = button("Use its settings", self._use_settings, tooltip="Put this run's settings into the form")
        self._controls = row(self._stop_button, self._resume_button, settings, self._other)
        self._message = named(HTML(), "run-message")
        self._choices = Choices(set_value)
        self._comparison = named(HTML(), "comparison")
        self._screen = named(VBox(), "on-screen")
        self._title = HTML()
        top = [self._title]
        if places.on_colab():
            top.append(row(button("Look for runs on Drive", self._look_on_drive)))
        parts = [self._list, self._controls, self._message, self._choices.widget, self._comparison, self._screen]
        self.widget = card(*top, *parts)
        set_visible(self._controls, False)
        self._list_runs()

    def open(self, folder: Path) -> None:
        """Put a run on screen, and follow it for as long as it trains."""
        with self._lock, reporting(self._message):
            run = Run(folder)
            if self._view:
                self._view.close()
            strength = self._strength = Strength(run)
            view = LiveView(
                run,
                lambda inputs, on_progress: run._sample(inputs, on_progress, strength.value),
                lambda messages: run._chat(messages, strength.value),
                self._still,
                in_panel=True,
                above_trial=[strength.widget],
            )
            self._run = run
            self._view = view
            self._shown_state = None
            self._stop_button.disabled = False
            self._choices.offer(None)
            replace_children(self._screen, [view.widget])
            self._list_runs(anew=True)
            self._refresh(view)
            if not (view.has_ended or places.on_colab()):
                Latest().do(lambda: self._follow(view))

    def look(self) -> None:
        """Look whether another cell or another notebook has changed a run."""
        with self._lock:
            state = state_of(self._run.folder) if self._run else None
            if self._run and not state:  # Its folder is gone.
                self._clear()
            self._list_runs()
            if self._run and self._view:
                if self._view.has_ended and state != self._shown_state:
                    self.open(self._run.folder)
                elif places.on_colab():
                    self._refresh(self._view)

    # The list.

    def _list_runs(self, anew: bool = False) -> None:
        """Bring the list up to date. `anew` also ends any comparison."""
        runs = dict(all_runs())
        state = state_of(self._run.folder) if self._run else None
        if self._run and state:  # It may be in a place where runs are not looked for.
            runs.setdefault(self._run.folder, state)
        listed = {folder: _described(folder, state) for folder, state in runs.items()}
        if listed == self._listed and self._title.value and not anew:
            return
        shown = self._run.folder if self._run else None
        compared = None if anew else self._other.value
        others = [folder for folder in listed if folder != shown]
        self._listed = listed
        self._is_drawing = True
        try:
            self._list.options = list(listed.values())
            self._list.index = list(listed).index(shown) if shown in listed else None
            self._other.options = [(NO_COMPARISON, None), *((listed[folder], folder) for folder in others)]
            self._other.index = others.index(compared) + 1 if compared in others else 0
        finally:
            self._is_drawing = False
        self._list.rows = max(2, min(len(listed), MOST_ROWS))
        self._title.value = title("Your runs", quiet("Click one to open it." if listed else "There are none yet."))
        set_visible(self._list, listed)
        set_visible(self._other, others)
        set_visible(self.widget, listed or places.on_colab())
        self._show_comparison()

    def _open_chosen(self) -> None:
        with self._lock:
            if not self._is_drawing and self._list.index is not None:
                self.open(list(self._listed)[self._list.index])

    def _look_on_drive(self) -> None:
        with reporting(self._message):
            places.mount_for(places.DRIVE)
            self._list_runs()
            if not any(map(places.is_on_drive, self._listed)):
                self._message.value = note("There is no other run in MyDrive/nbmem.")

    def _compare(self) -> None:
        with self._lock:
            if not self._is_drawing:
                self._show_comparison()

    def _show_comparison(self) -> None:
        """Show the run on screen beside the one that it is compared with, in place of its own result."""
        other = self._other.value
        set_visible(self._screen, not other)
        self._comparison.value = ""
        if self._run and other:
            with reporting(self._comparison):
                self._comparison.value = div("stack", compare(self._run, other)._repr_html_())

    # The run on screen.

    def _follow(self, view: LiveView) -> None:
        while view is self._view and not view.has_ended:
            time.sleep(REFRESH_EVERY_S)
            with self._lock:
                self._refresh(view)
        self._changed()

    def _refresh(self, view: LiveView) -> None:
        """Redraw the run's view. Once it has ended, add what can be done with its result."""
        run = self._run
        if not run or view is not self._view or view.has_ended:
            return
        view.refresh()
        set_visible(self._controls, True)
        set_visible(self._stop_button, not view.has_ended)
        set_visible(self._resume_button, view.has_ended and run.status != "finished" and run.history.saved_step)
        if not view.has_ended:
            return
        self._shown_state = state_of(run.folder)
        if run.history.saved_step:
            self._screen.children = [view.widget, ResultActions(run, view.jobs, self._strength).widget]
        if run.status == "failed" and "error" in run.history.status:
            self._choices.offer(error_from(run.history.status))
        self._list_runs()

    def _clear(self) -> None:
        self._run = None
        self._view = None
        replace_children(self._screen, ())
        set_visible(self._controls, False)
        self._still.show("")
        self._list_runs(anew=True)

    def _stop(self) -> None:
        if self._run:
            self._stop_button.disabled = True
            self._run.stop(wait=False)

    def _use_settings(self) -> None:
        if self._run:
            with reporting(self._message):
                self._take_up(self._run.folder)
                self._message.value = note(f"The form has the settings of {nearby(self._run.folder)}.")

    def _resume(self) -> None:
        """Go on with the run on screen, by its own settings, whatever the form says by now."""
        run = self._run
        if not run or run.status == "running":  # The second click of two.
            return
        busy = training_here()
        with reporting(self._message):
            if busy:
                self._message.value = note(f"{nearby(busy)} is training. Stop it, or wait for it.")
            elif places.on_colab():
                self._take_up(run.folder)
                self._message.value = note(f"The form has the settings of {nearby(run.folder)}. Now run the next cell.")
            else:
                self.open(launch.start(launch.asked_of(run.folder), run.folder).folder)
                self._changed()


def _described(folder: Path, state: State) -> str:
    """Return a run's line in the list."""
    status = "training" if state.status == "running" else state.status
    if state.status == "finished":
        status += f": {_OUTCOMES[state.outcome]}"
    elif state.status != "running" and state.saved_step:
        status += f" with a checkpoint of step {state.saved_step:,} of {state.recipe.steps:,}"
    model = Path(state.recipe.model).name + (", LoRA" if state.recipe.lora else "")
    began = time.strftime("%d %b %H:%M", time.localtime(state.began_at))
    return printable(" · ".join([nearby(folder), model, status, began]))
