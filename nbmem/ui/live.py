"""A run as it trains, in a notebook.

Its progress, its memory beside the forecast, its loss, and at the end its result.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from IPython.display import display
from ipywidgets import HTML

from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import Event, History
from nbmem.runs.record import RunRecord
from nbmem.ui.controls import Still, card, named, root, set_visible, show
from nbmem.ui.elements import bar, div, gauge, heading, legend, note, page, plain, quiet, rank_colour, sizes_legend
from nbmem.ui.markup import memory_title, metrics_table, samples_table, worst_table
from nbmem.ui.plots import Chart, draw_host, draw_loss, draw_memory
from nbmem.ui.redrawing import Throttle
from nbmem.ui.terminal import backup_text, phase_text
from nbmem.ui.trial import Chatter, Sampler, Trial
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes, format_score, format_seconds

# The share of one core that redrawing may take from training.
PLOTS_CORE_SHARE = 0.022
TEXT_CORE_SHARE = 0.004
_NO_BAR = '<div style="height:13px"></div>'  # So that a plot without a gauge lines up with the others.


@contextlib.contextmanager
def live_view(run: RunRecord, sample: Sampler, chat: Chatter) -> Iterator[Callable[[], None]]:
    """Show a run in the running cell. The context gives the function that redraws it."""
    still = Still()
    still.place()
    view = LiveView(run, sample, chat, still)
    show(root(view.widget))
    yield view.refresh


def memory_view() -> Callable[..., None]:
    """Show the memory of a loop in the notebook's own process, and return the function that redraws it.

    It needs no widgets, so the last plot is saved with the notebook.
    """
    output = display({"text/html": page(quiet("Waiting for the first step."))}, raw=True, display_id=True)
    throttle = Throttle(PLOTS_CORE_SHARE)
    live_charts = _MemoryCharts()

    def draw(steps: Sequence[Event], final: bool = False) -> None:
        def update() -> None:
            charts = _MemoryCharts(is_still=True) if final else live_charts
            output.update({"text/html": page(div("row nbmem-narrow", charts.html(steps, None)))}, raw=True)

        if steps and output:
            throttle.draw((len(steps), dict(steps[-1]), final), update, at_once=final)

    return draw


class _MemoryCharts:
    """The plots of GPU memory and of host RAM, each under a line with its latest figure."""

    def __init__(self, is_still: bool = False) -> None:
        self._device = Chart(draw_memory, is_still=is_still)
        self._host = Chart(draw_host, is_still=is_still)

    def html(self, steps: Sequence[Event], forecast: Estimate | None) -> str:
        latest = steps[-1] if steps else {}
        device_title, host_title = self._titles(latest, forecast)
        rank_keys = [
            (rank_colour(rank), f"rank {rank} {format_bytes(size_bytes)}")
            for rank, size_bytes in enumerate(latest.get("rank_peak_bytes", []))
        ]
        keys = sizes_legend(latest.get("breakdown", {})) + legend(rank_keys)
        return (
            f"<div>{device_title}{self._device.html(steps, forecast)}{keys}</div>"
            f"<div>{host_title}{self._host.html(steps, forecast)}</div>"
        )

    def _titles(self, step: Event, forecast: Estimate | None) -> tuple[str, str]:
        title = memory_title(forecast)
        if not step:
            waiting = quiet("from the first step")
            return heading(title, waiting) + _NO_BAR, heading("Host RAM", waiting) + _NO_BAR
        if forecast:
            return (
                gauge(title, step["breakdown"], forecast.limit_bytes, thin=True),
                gauge("Host RAM", {"overhead": step["host_bytes"]}, forecast.host_limit_bytes, thin=True),
            )
        return (
            heading(title, format_bytes(sum(step["breakdown"].values()))),
            heading("Host RAM", format_bytes(step["host_bytes"])),
        )


class LiveView:
    """The widgets of one run. Each part is redrawn only when what it shows has changed.

    When the run ends, all but the box for trying the model moves to `still`, which is saved with the notebook.
    """

    def __init__(self, run: RunRecord, sample: Sampler, chat: Chatter, still: Still, in_panel: bool = False) -> None:
        self._run = run
        self._files = RunFolder(run.folder)
        self._still = still
        self._in_panel = in_panel
        self._parts = {name: named(HTML(), name) for name in ("progress", "plots", "metrics", "samples")}
        self._trial = Trial(sample, chat)
        self.widget = card(*self._parts.values(), self._trial.widget)
        self._memory_charts = _MemoryCharts()
        self._loss_chart = Chart(draw_loss)
        self._text_throttle = Throttle(TEXT_CORE_SHARE)
        self._samples_throttle = Throttle(TEXT_CORE_SHARE)
        self._plots_throttle = Throttle(PLOTS_CORE_SHARE, shortest_wait_s=1.0)

    def refresh(self) -> None:
        """Read the run's folder, and redraw what is due."""
        status = self._run.status
        history = self._run.history
        has_ended = status != "running"
        is_stopping = self._files.stop_request.exists()
        if has_ended:
            self._memory_charts = _MemoryCharts(is_still=True)
            self._loss_chart = Chart(draw_loss, is_still=True)

        # Each tuple holds all that one part of the view depends on. The part is redrawn when its tuple changes.
        plots_state = has_ended, len(history.steps), len(history.scores), self._files.plan.exists()
        messages_state = history.phase, len(history.notices), history.saved_step, history.backup
        text_state = plots_state, messages_state, status, is_stopping
        samples_state = list(history.samples), len(history.worst), history.best_step
        self._text_throttle.draw(text_state, lambda: self._draw_text(status, history, is_stopping), at_once=has_ended)
        self._plots_throttle.draw(plots_state, lambda: self._draw_plots(history), at_once=has_ended)
        self._samples_throttle.draw(samples_state, lambda: self._draw_samples(history), at_once=has_ended)

        if has_ended:
            parts = [div(name, part.value) for name, part in self._parts.items()]
            self._still.show(div("card nbmem-stack nbmem-summary", *parts))
            self.widget.children = [self._trial.widget]
            set_visible(self.widget, history.saved_step)

    def _worded(self, message: object) -> str:
        return in_panel_words(message) if self._in_panel else str(message)

    def _draw_text(self, status: str, history: History, is_stopping: bool) -> None:
        forecast = self._run.forecast
        notes = [note(self._worded(notice)) for notice in history.notices]
        notes.append(self._outcome_html(status, history))
        overfitting = history.overfitting
        if overfitting:
            notes.append(note(self._worded(overfitting), "warning"))
        if history.backup:
            notes.append(note(backup_text(history), "warning" if history.backup["problem"] else "plain"))
        self._parts["progress"].value = div("stack", _progress_html(status, is_stopping, history, forecast), *notes)
        self._parts["metrics"].value = div("stack", _peak_html(history, forecast), _metrics_html(history))

        can_be_tried = status != "running" and history.saved_step > 0
        if can_be_tried:
            self._trial.chats = (self._files.read_plan() or {}).get("chats", False)
            self._trial.asked.placeholder = _tried_on(self._run.recipe)
        set_visible(self._trial.widget, can_be_tried)

    def _outcome_html(self, status: str, history: History) -> str:
        saved_step = history.saved_step
        if status == "finished":
            return note(_result_text(self._run), "good")
        if status == "failed":
            return note(self._worded(self._run.error), "bad") if self._in_panel else ""  # `train` raises it.
        if status == "running":
            checkpoint = f", last checkpoint at step {saved_step:,}" if saved_step else ""
            return quiet(f"Writing to {self._run.folder}{checkpoint}")
        if saved_step:
            going_on = "press “Resume”" if self._in_panel else "run this cell again"
            return note(f"Step {saved_step:,} is saved. To go on, {going_on}.")
        return note("It stopped before its first checkpoint.")

    def _draw_plots(self, history: History) -> None:
        forecast = self._run.forecast
        if not forecast:
            return
        loss_plot = self._loss_chart.html(history.steps, history.scores, forecast)
        keys = legend([("weights", "training"), ("gradients", "validation")])  # Keys of `COLOURS`, then labels.
        loss = f"<div>{heading('Loss')}{_NO_BAR}{loss_plot}{keys}</div>"
        self._parts["plots"].value = div("row", self._memory_charts.html(history.steps, forecast), loss)

    def _draw_samples(self, history: History) -> None:
        columns = {
            _when(step): [self._files.read_sample(described) for described in history.samples[step]]
            for step in _first_and_last(history.samples, history)
        }
        samples = samples_table(columns) if columns else ""
        worst = worst_table(history.worst) if history.worst else ""
        self._parts["samples"].value = samples + worst


def _progress_html(status: str, is_stopping: bool, history: History, forecast: Estimate | None) -> str:
    done = len(history.steps)
    total = int(forecast.recipe.steps) if forecast else 0
    facts = [f"step {done:,} of {total:,}"] if total else []
    step_s = history.seconds_per_step
    if step_s:
        facts += [f"loss {format_score('loss', history.steps[-1]['loss'])}", f"{format_seconds(step_s)} a step"]
        if status == "running":
            facts.append(f"{format_seconds(max(0, total - done) * step_s)} left")

    if status != "running":
        title = status.capitalize()
    elif is_stopping:
        title = "Stopping"
    else:
        title = phase_text(history)
    top = div("spread", div("title", plain(title)), f"<span>{plain(' · '.join(facts))}</span>")
    return f"<div>{top}{bar({'weights': done}, max(total, done), thin=True)}</div>"


def _result_text(run: RunRecord) -> str:
    sentences = []
    if run.model:
        sentences.append(f"The trained model is in {run.model}")
    if run.result != run.model:
        kind = "adapter" if run.recipe.lora else "delta"
        sentences.append(f"The {kind} is in {run.result}")
    return ". ".join(sentences)


def _tried_on(recipe: Recipe) -> str:
    """Return what the model is tried on, such as "A prompt"."""
    try:
        spec, _ = catalog.find(recipe.model, recipe.random_weights)
    except InputError:  # The base model is missing. “Try the model” reports that.
        return ""
    return spec.tried_on


def _peak_html(history: History, forecast: Estimate | None) -> str:
    if not (forecast and history.steps):
        return ""
    return quiet(
        f"The peak is {format_bytes(history.peak_bytes)}, measured on {forecast.hardware}; "
        f"the forecast was {format_bytes(forecast.peak_bytes)}. "
        f"Host RAM peaked at {format_bytes(history.host_peak_bytes)}."
    )


def _metrics_html(history: History) -> str:
    steps = _first_and_last(history.scores, history)
    if not steps:
        return ""
    columns = {_when(step): history.scores[step] for step in steps}
    return metrics_table(columns, [history.scored_examples.get(step) for step in steps])


def _first_and_last(by_step: dict, history: History) -> list[int]:
    """Return the first and the last of these steps. Where the best checkpoint is the result, that is the last."""
    steps = [step for step in by_step if not history.best_step or step <= history.best_step]
    return sorted({min(steps), max(steps)}) if steps else []


def _when(step: int) -> str:
    return f"After step {step:,}" if step else "Before"
