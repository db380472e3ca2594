"""A run in a notebook: its progress while it trains, and its summary once it has ended."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from IPython.display import display
from ipywidgets import Widget

from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import Event, History
from nbmem.runs.record import RunRecord
from nbmem.ui import summary
from nbmem.ui.controls import OneAtATime, Still, card, named, root, show
from nbmem.ui.elements import bar, div, note, page, plain, quiet, title
from nbmem.ui.lean import HTML, VBox
from nbmem.ui.paths import nearby
from nbmem.ui.redrawing import Throttle
from nbmem.ui.run_charts import MemoryCharts, RunCharts
from nbmem.ui.terminal import phase_text
from nbmem.ui.trial import Chatter, Sampler, Trial
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_score, format_seconds

# The share of one core that redrawing may take from training.
PLOTS_CORE_SHARE = 0.022
TEXT_CORE_SHARE = 0.004


@contextlib.contextmanager
def live_view(run: RunRecord, sample: Sampler, chat: Chatter) -> Iterator[Callable[[], None]]:
    """Show a run in the running cell. The context gives the function that redraws it."""
    still = Still()
    still.place()
    view = LiveView(run, sample, chat, still)
    show(root(card(view.widget), in_place_of=still))
    yield view.refresh


def memory_view() -> Callable[..., None]:
    """Show the memory of a loop in the notebook's own process, and return the function that redraws it.

    It needs no widgets, so the last plot is saved with the notebook.
    """
    output = display({"text/html": page(quiet("Waiting for the first step."))}, raw=True, display_id=True)
    throttle = Throttle(PLOTS_CORE_SHARE)
    live_charts = MemoryCharts()

    def draw(steps: Sequence[Event], final: bool = False) -> None:
        def update() -> None:
            charts = MemoryCharts(is_still=True) if final else live_charts
            output.update({"text/html": page(div("row nbmem-narrow", charts.html(steps, None)))}, raw=True)

        if steps and output:
            throttle.draw((len(steps), dict(steps[-1]), final), update, at_once=final)

    return draw


class LiveView:
    """The widgets of one run. Each part is redrawn only when what it shows has changed.

    A page that is reloaded gets its widgets back from the kernel, so they hold everything. `still` gets a copy of the
    summary, which is saved with the notebook.
    """

    def __init__(
        self,
        run: RunRecord,
        sample: Sampler,
        chat: Chatter,
        still: Still,
        in_panel: bool = False,
        above_trial: Sequence[Widget] = (),
    ) -> None:
        self.jobs = OneAtATime()  # Each loads the model, and there may be no room for it twice.
        self.has_ended = False
        self._run = run
        self._files = RunFolder(run.folder)
        self._still = still
        self._in_panel = in_panel
        self._above_trial = above_trial
        self._sample = sample
        self._chat = chat
        self._trial: Trial | None = None
        self._parts = {name: named(HTML(), name) for name in ("progress", "metrics", "plots", "outputs")}
        self.widget = VBox(list(self._parts.values()))
        self._charts: RunCharts | None = None
        self._text_throttle = Throttle(TEXT_CORE_SHARE)
        self._samples_throttle = Throttle(TEXT_CORE_SHARE)
        self._plots_throttle = Throttle(PLOTS_CORE_SHARE, shortest_wait_s=1.0)
        name = nearby(run.folder)
        still.show(note(f"{name} was training when this was saved. To see it now, run nbmem.panel()."))

    def refresh(self) -> None:
        """Read the run's folder, and redraw what is due."""
        if self.has_ended:
            return
        if self._run.status != "running":
            self._draw_summary()
            return
        history = self._run.history
        is_stopping = self._files.stop_request.exists()
        # Each tuple holds all that one part of the view depends on. The part is redrawn when its tuple changes.
        plots_state = len(history.steps), len(history.scores), self._files.plan.exists()
        text_state = plots_state, history.phase, len(history.notices), history.saved_step, history.backup, is_stopping
        self._text_throttle.draw(text_state, lambda: self._draw_text(history, is_stopping))
        self._plots_throttle.draw(plots_state, lambda: self._draw_plots(history))
        self._samples_throttle.draw(list(history.samples), self._draw_samples)

    def close(self) -> None:
        """Free the memory of a model that was loaded to be tried."""
        if self._trial:
            self._trial.close()

    def _draw_summary(self) -> None:
        html = summary.summary_html(self._run, self._in_panel)
        children = [named(HTML(html), "result")]
        if self._run.history.saved_step:
            self._trial = Trial(self._run, self._sample, self._chat, self.jobs)
            children += [*self._above_trial, self._trial.widget]
        self.widget.children = children
        self._still.show(div("card", html))
        for part in self._parts.values():
            part.value = ""  # Or every reload of the page would fetch it again.
        self.has_ended = True

    def _draw_text(self, history: History, is_stopping: bool) -> None:
        worded = in_panel_words if self._in_panel else str
        parts = [_progress_html(nearby(self._run.folder), is_stopping, history, self._run.forecast)]
        parts += [note(worded(notice)) for notice in history.notices]
        if history.saved_step:
            parts.append(quiet(f"The last checkpoint is of step {history.saved_step:,}."))
        if history.overfitting:
            parts.append(note(worded(history.overfitting), "warning"))
        self._parts["progress"].value = div("stack", *parts, summary.backup_html(history))
        self._parts["metrics"].value = summary.scores_html(self._run)

    def _draw_plots(self, history: History) -> None:
        forecast = self._run.forecast
        if forecast:
            self._charts = self._charts or RunCharts()
            self._parts["plots"].value = self._charts.html(history, forecast) + summary.peak_html(self._run)

    def _draw_samples(self) -> None:
        self._parts["outputs"].value = summary.examples_html(self._run)


def _progress_html(name: str, is_stopping: bool, history: History, forecast: Estimate | None) -> str:
    done = len(history.steps)
    total = int(forecast.recipe.steps) if forecast else 0
    facts = [f"step {done:,} of {total:,}"] if total else []
    step_s = history.seconds_per_step
    if step_s:
        facts += [f"loss {format_score('loss', history.steps[-1]['loss'])}", f"{format_seconds(step_s)} a step"]
        if done >= total:
            facts.append("now scoring and exporting the result")
        elif not is_stopping:
            facts.append(f"{format_seconds((total - done) * step_s)} of training left")
    doing = "Stopping" if is_stopping else phase_text(history)
    top = title(f"{name}: {doing}", plain(" · ".join(facts)))
    return f"<div>{top}{bar({'weights': done}, max(total, done), thin=True)}</div>"
