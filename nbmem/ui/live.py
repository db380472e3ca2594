"""A run as it trains: progress, memory beside its forecast, the loss, and at the end the result."""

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
from nbmem.ui.controls import Still, Throttle, card, named, root, set_visible, show
from nbmem.ui.elements import bar, div, gauge, heading, legend, note, page, plain, quiet, rank_colour, sizes_legend
from nbmem.ui.markup import metrics_table, samples_table, worst_table
from nbmem.ui.plots import Chart, draw_host, draw_loss, draw_memory
from nbmem.ui.terminal import backup_text
from nbmem.ui.trial import Chatter, Sampler, Trial
from nbmem.ui.wording import in_panel_words
from nbmem.units import format_bytes, format_score, format_seconds

PLOTS_CORE_SHARE, TEXT_CORE_SHARE = 0.022, 0.004
_NO_BAR = div("bar nbmem-thin nbmem-blank")  # So that a plot without a gauge lines up with the others.


@contextlib.contextmanager
def live_view(run: RunRecord, sample: Sampler, chat: Chatter) -> Iterator[Callable[[], None]]:
    (still := Still()).place()
    view = LiveView(run, sample, chat, still)
    show(root(view.widget))
    yield view.refresh


def memory_view() -> Callable[..., None]:
    """For a loop in the notebook's own process. It needs no widgets, so the last plot is saved with the notebook."""
    output = display({"text/html": page(quiet("Waiting for the first step."))}, raw=True, display_id=True)
    throttle, charts_by_finality = Throttle(PLOTS_CORE_SHARE), {one: _MemoryCharts(one) for one in (False, True)}

    def draw(steps: Sequence[Event], final: bool = False) -> None:
        def update() -> None:
            charts = charts_by_finality[final].html(steps, None)
            output.update({"text/html": page(div("row nbmem-narrow", charts))}, raw=True)

        if steps and output:
            throttle.draw((len(steps), dict(steps[-1]), final), update, at_once=final)

    return draw


class _MemoryCharts:
    def __init__(self, is_still: bool = False) -> None:
        self._device, self._host = (Chart(draw, is_still=is_still) for draw in (draw_memory, draw_host))

    def html(self, steps: Sequence[Event], forecast: Estimate | None) -> str:
        breakdown, host_bytes = (steps[-1]["breakdown"], steps[-1]["host_bytes"]) if steps else ({}, 0)
        if not steps:
            device, host = (
                heading(name, quiet("from the first step")) + _NO_BAR for name in ("Device memory", "Host RAM")
            )
        elif forecast:
            device = gauge("Device memory", breakdown, forecast.limit_bytes, thin=True)
            host = gauge("Host RAM", {"overhead": host_bytes}, forecast.host_limit_bytes, thin=True)
        else:
            device = heading("Device memory", format_bytes(sum(breakdown.values())))
            host = heading("Host RAM", format_bytes(host_bytes))
        ranks = enumerate(steps[-1].get("rank_peak_bytes", []) if steps else [])
        keys = sizes_legend(breakdown) + legend(
            (rank_colour(at), f"rank {at} {format_bytes(size)}") for at, size in ranks
        )
        return (
            f"<div>{device}{self._device.html(steps, forecast)}{keys}</div>"
            f"<div>{host}{self._host.html(steps, forecast)}</div>"
        )


class LiveView:
    """Each part is drawn only when what it shows has changed. At the end, all but the controls move to `still`."""

    def __init__(self, run: RunRecord, sample: Sampler, chat: Chatter, still: Still, in_panel: bool = False) -> None:
        self._run, self._files, self._still, self._in_panel = run, RunFolder(run.folder), still, in_panel
        self._words: Callable[[object], str] = in_panel_words if in_panel else str
        self._progress, self._plots, self._metrics, self._samples = (
            named(HTML(), name) for name in ("progress", "plots", "metrics", "samples")
        )
        self._trial = Trial(sample, chat)
        self._parts = self._progress, self._plots, self._metrics, self._samples
        self.widget = card(*self._parts, self._trial.widget)
        self._memory_charts, self._loss_chart = _MemoryCharts(), Chart(draw_loss)
        self._text_pace, self._samples_pace = Throttle(TEXT_CORE_SHARE), Throttle(TEXT_CORE_SHARE)
        self._plots_pace = Throttle(PLOTS_CORE_SHARE, shortest_wait_s=1.0)

    def refresh(self) -> None:
        status, history = self._run.status, self._run.history
        ended, is_stopping = status != "running", self._files.stop_request.exists()
        if ended:
            self._memory_charts, self._loss_chart = _MemoryCharts(is_still=True), Chart(draw_loss, is_still=True)
        counts = ended, len(history.steps), len(history.scores), self._files.plan.exists()
        said = status, is_stopping, history.phase, len(history.notices), history.saved_step, history.backup
        self._text_pace.draw((counts, said), lambda: self._draw_text(status, history, is_stopping), at_once=ended)
        self._plots_pace.draw(counts, lambda: self._draw_plots(history), at_once=ended)
        sampled = list(history.samples), len(history.worst), history.best_step
        self._samples_pace.draw(sampled, lambda: self._draw_samples(history), at_once=ended)
        if ended:
            names = "progress", "plots", "metrics", "samples"
            parts = (div(name, part.value) for name, part in zip(names, self._parts, strict=True))
            self._still.show(div("card nbmem-stack nbmem-summary", *parts))
            self.widget.children = [self._trial.widget]
            set_visible(self.widget, history.saved_step)

    def _draw_text(self, status: str, history: History, is_stopping: bool) -> None:
        forecast, done = self._run.forecast, len(history.steps)
        total = int(forecast.recipe.steps) if forecast else 0
        facts = [f"step {done:,} of {total:,}"] if total else []
        if step_s := history.seconds_per_step:
            facts += [f"loss {format_score('loss', history.steps[-1]['loss'])}", f"{format_seconds(step_s)} a step"]
            facts += [f"{format_seconds(max(0, total - done) * step_s)} left"] * (status == "running")
        title = status.capitalize()
        if status == "running":
            phase = history.phase
            title = phase["doing"] + (f" ({phase['done']:,} of {phase['total']:,})" if phase["total"] else "")
            title = "Stopping" if is_stopping else title
        top = div("spread", div("title", plain(title)), f"<span>{plain(' · '.join(facts))}</span>")
        notes = [*(note(self._words(notice)) for notice in history.notices), self._outcome_html(status, history)]
        if overfitting := history.overfitting:
            notes.append(note(self._words(overfitting), "warning"))
        if history.backup:
            notes.append(note(backup_text(history), "warning" if history.backup["problem"] else "plain"))
        progress = bar({"weights": done}, max(total, done), thin=True)
        self._progress.value = div("stack", f"<div>{top}{progress}</div>", *notes)
        columns = {_when(step): history.scores[step] for step in _first_and_last(history.scores, history)}
        counts = [history.scored_examples.get(step) for step in _first_and_last(history.scores, history)]
        self._metrics.value = div(
            "stack", _peak_html(history, forecast), metrics_table(columns, counts) if columns else ""
        )
        if can_be_tried := status != "running" and history.saved_step:
            self._trial.chats = (self._files.read_plan() or {}).get("chats", False)
            self._trial.asked.placeholder = _tried_on(self._run.recipe)
        set_visible(self._trial.widget, can_be_tried)

    def _outcome_html(self, status: str, history: History) -> str:
        folder, saved_step = self._run.folder, history.saved_step
        if status == "finished":
            model, result = self._run.model, self._run.result
            places = [f"The trained model is in {model}"] * bool(model)
            places += [f"The {'adapter' if self._run.recipe.lora else 'delta'} is in {result}"] * (result != model)
            return note(". ".join(places), "good")
        if status == "failed":
            return note(self._words(self._run.error), "bad") if self._in_panel else ""  # A cell raises it.
        if status == "running":
            return quiet(f"Writing to {folder}" + (f", last checkpoint at step {saved_step:,}" if saved_step else ""))
        if saved_step:
            going_on = "press “Resume”" if self._in_panel else "run this cell again"
            return note(f"Step {saved_step:,} is saved. To go on, {going_on}.")
        return note("It stopped before its first checkpoint.")

    def _draw_plots(self, history: History) -> None:
        if not (forecast := self._run.forecast):
            return
        loss = (
            heading("Loss")
            + _NO_BAR
            + self._loss_chart.html(history.steps, history.scores, forecast)
            + legend([("weights", "training"), ("gradients", "validation")])
        )
        self._plots.value = div("row", self._memory_charts.html(history.steps, forecast), f"<div>{loss}</div>")

    def _draw_samples(self, history: History) -> None:
        read = RunFolder(self._run.folder).read_sample
        columns = {
            _when(step): list(map(read, history.samples[step])) for step in _first_and_last(history.samples, history)
        }
        self._samples.value = (samples_table(columns) if columns else "") + (
            worst_table(history.worst) if history.worst else ""
        )


def _tried_on(recipe: Recipe) -> str:
    try:
        return catalog.find(recipe.model, recipe.random_weights)[0].tried_on
    except InputError:  # The base model is gone, which trying it will say.
        return ""


def _peak_html(history: History, forecast: Estimate | None) -> str:
    if not (forecast and history.steps):
        return ""
    peak, foreseen = format_bytes(history.peak_bytes), format_bytes(forecast.peak_bytes)
    host = f"Host RAM peaked at {format_bytes(history.host_peak_bytes)}."
    return quiet(f"The peak is {peak}, measured on {forecast.hardware}; the forecast was {foreseen}. {host}")


def _first_and_last(by_step: dict, history: History) -> list[int]:
    """Where the best checkpoint is the result, that is the last."""
    steps = [step for step in by_step if step <= (history.best_step or step)]
    return sorted({min(steps), max(steps)}) if steps else []


def _when(step: int) -> str:
    return f"After step {step:,}" if step else "Before"
