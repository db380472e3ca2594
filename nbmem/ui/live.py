"""A run as it trains: progress, memory beside its forecast, the loss, and at the end the result."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from IPython.display import display
from ipywidgets import HTML

from nbmem.files import printable
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import Event, History
from nbmem.runs.record import RunRecord
from nbmem.ui.controls import Throttle, card, named, root, set_visible, show
from nbmem.ui.elements import bar, div, gauge, heading, legend, note, page, plain, quiet, rank_colour, sizes_legend
from nbmem.ui.markup import metrics_table, samples_table, worst_table
from nbmem.ui.plots import Chart, draw_host, draw_loss, draw_memory
from nbmem.ui.terminal import backup_text
from nbmem.ui.trial import Chatter, Sampler, Trial
from nbmem.units import format_bytes, format_score, format_seconds

PLOTS_CORE_SHARE, TEXT_CORE_SHARE = 0.022, 0.004
_NO_BAR = div("bar nbmem-thin nbmem-blank")  # So that a plot without a gauge lines up with the others.


@contextlib.contextmanager
def live_view(run: RunRecord, sample: Sampler, chat: Chatter) -> Iterator[Callable[[], None]]:
    view = LiveView(run, sample, chat, shows_error=False)  # The cell raises it.
    show(root(view.widget))
    yield view.refresh


def memory_view() -> Callable[..., None]:
    """For a loop in the notebook's own process. It needs no widgets, so the last plot is saved with the notebook."""
    output = display({"text/html": page(quiet("Waiting for the first step."))}, raw=True, display_id=True)
    charts, throttle = _MemoryCharts(), Throttle(PLOTS_CORE_SHARE)

    def draw(steps: Sequence[Event], final: bool = False) -> None:
        def update() -> None:
            output.update({"text/html": page(div("row nbmem-narrow", charts.html(steps, None)))}, raw=True)

        if steps and output:
            throttle.draw((len(steps), dict(steps[-1])), update, at_once=final)

    return draw


class _MemoryCharts:
    def __init__(self) -> None:
        self._device, self._host = Chart(draw_memory), Chart(draw_host)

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
            f"<div>{device}{self._device.svg(steps, forecast)}{keys}</div>"
            f"<div>{host}{self._host.svg(steps, forecast)}</div>"
        )


class LiveView:
    """Each part is drawn only when what it shows has changed."""

    def __init__(self, run: RunRecord, sample: Sampler, chat: Chatter, shows_error: bool = True) -> None:
        self._run, self._files, self._shows_error = run, RunFolder(run.folder), shows_error
        self._progress, self._plots, self._metrics, self._samples = (
            named(HTML(), name) for name in ("progress", "plots", "metrics", "samples")
        )
        self._trial = Trial(sample, chat)
        self.widget = card(self._progress, self._plots, self._metrics, self._samples, self._trial.widget)
        self._memory_charts, self._loss_chart = _MemoryCharts(), Chart(draw_loss)
        self._text_pace, self._samples_pace = Throttle(TEXT_CORE_SHARE), Throttle(TEXT_CORE_SHARE)
        self._plots_pace = Throttle(PLOTS_CORE_SHARE, shortest_wait_s=1.0)

    def refresh(self) -> None:
        status, history = self._run.status, self._run.history
        ended, is_stopping = status != "running", self._files.stop_request.exists()
        counts = len(history.steps), len(history.scores), self._files.plan.exists()
        said = status, is_stopping, history.phase, len(history.notices), history.saved_step, history.backup
        self._text_pace.draw((counts, said), lambda: self._draw_text(status, history, is_stopping), at_once=ended)
        self._plots_pace.draw(counts, lambda: self._draw_plots(history), at_once=ended)
        sampled = list(history.samples), len(history.worst), history.best_step
        self._samples_pace.draw(sampled, lambda: self._draw_samples(history), at_once=ended)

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
        notes = [*map(note, history.notices), self._outcome_html(status, history)]
        if overfitting := history.overfitting:
            notes.append(note(overfitting, "warning"))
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
        set_visible(self._trial.widget, can_be_tried)

    def _outcome_html(self, status: str, history: History) -> str:
        folder, saved_step = self._run.folder, history.saved_step
        if status == "finished":
            model, result = self._run.model, self._run.result
            places = [f"The trained model is in {model}"] * bool(model)
            places += [f"The {'adapter' if self._run.recipe.lora else 'delta'} is in {result}"] * (result != model)
            return note(". ".join(places), "good")
        if status == "failed":
            return note(self._run.error, "bad") if self._shows_error else ""
        if status == "running":
            return quiet(f"Writing to {folder}" + (f", last checkpoint at step {saved_step:,}" if saved_step else ""))
        if saved_step:
            return note(f"Step {saved_step:,} is saved. To go on: nbmem.resume({str(folder)!r})")
        return note("It stopped before its first checkpoint.")

    def _draw_plots(self, history: History) -> None:
        if not (forecast := self._run.forecast):
            return
        loss = (
            heading("Loss")
            + _NO_BAR
            + self._loss_chart.svg(history.steps, history.scores, forecast)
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
        if inputs := [one.input for samples in columns.values() for one in samples]:
            self._trial.asked.placeholder = printable(f"Such as {inputs[0]}")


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
