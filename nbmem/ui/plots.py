"""The plots, drawn with matplotlib. pyplot is never imported: it would take over the notebook's own figures."""

import io
import math
import re
import statistics
import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from nbmem.runs.estimate import Estimate
from nbmem.runs.history import Event, History
from nbmem.runs.record import RunRecord
from nbmem.ui.elements import COLOURS, picture_html, rank_colour
from nbmem.units import CATEGORIES, GIB, MIB, Breakdown, total_bytes

STILL_DPI = 130
PAGE_DPI = 90  # Sets the width of a still plot where there is no style sheet.
MOST_POINTS = 150  # A longer run is drawn in stretches of several steps, so that redrawing does not slow.
INK = "#24292f"  # In a notebook, the page's own text colour takes its place.
LIMIT_IN_VIEW = 3  # A limit above this many times the peak would flatten the plot, so it is not drawn.
_drawing = threading.Lock()  # matplotlib is not thread-safe.


class Chart:
    """One plot for a page, which `draw(axes, *arguments)` fills. It keeps its axes, as making them is most of the cost.

    A live plot is SVG, which takes the page's text colour. One that `is_still` is a PNG, because sites that show saved
    notebooks drop inline SVG.
    """

    def __init__(
        self,
        draw: Callable[..., None],
        width_in: float = 4.3,
        height_in: float = 2.3,
        *,
        is_still: bool = False,
        x_label: str = "",
        y_label: str = "",
    ) -> None:
        self._draw = draw
        self._is_still = is_still
        self._figure = Figure((width_in, height_in), frameon=False, layout="none")  # type: ignore[arg-type]
        # The margins, in inches, leave room for the ticks' labels.
        left = (0.86 if y_label else 0.72) / width_in
        bottom = (0.46 if x_label else 0.26) / height_in
        with _drawing:
            self._axes = _styled(self._figure.add_axes((left, bottom, 0.96 - left, 0.96 - bottom), facecolor="none"))
            # Otherwise each drawing measures every tick, to place a title and labels that are not there.
            self._axes.set_title("", y=1)
            for axis in (self._axes.xaxis, self._axes.yaxis):
                axis.set_label_coords(0, 0)
            label: dict[str, Any] = {"color": INK, "fontsize": 10, "parse_math": False}
            if x_label:
                self._figure.text((left + 0.96) / 2, 0.01, x_label, ha="center", va="bottom", **label)
            if y_label:
                self._figure.text(0.005, (bottom + 0.96) / 2, y_label, rotation=90, ha="left", va="center", **label)

    def html(self, *arguments: Any) -> str:
        """Draw the plot anew from these arguments, and return it as HTML."""
        with _drawing:
            for artist in (*self._axes.lines, *self._axes.collections, *self._axes.texts):
                artist.remove()
            self._draw(self._axes, *arguments)
            return _png_html(self._figure) if self._is_still else _svg_html(self._figure)


def _svg_html(figure: Figure) -> str:
    file = io.StringIO()
    # Text stays text. This is not rc_context, which would also undo what the user's cell sets meanwhile.
    users_setting = matplotlib.rcParams["svg.fonttype"]
    matplotlib.rc("svg", fonttype="none")
    try:
        FigureCanvasSVG(figure).print_svg(file)
    finally:
        matplotlib.rc("svg", fonttype=users_setting)
    document = file.getvalue()
    svg = document[document.index("<svg") :]
    # Its style sheet would apply to the whole page, and its font may not be the page's.
    svg = re.sub(r"<(style|metadata).*?</\1>|font-family:[^;\"]*;?", "", svg, flags=re.S)
    return svg.replace(INK, "currentColor")


def _png_html(figure: Figure) -> str:
    figure.set_dpi(STILL_DPI)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    on_white = Image.alpha_composite(Image.new("RGBA", size, "white"), Image.frombytes("RGBA", size, pixels))
    few_colours = on_white.convert("RGB").quantize(64)  # They keep the saved notebook small.
    return picture_html(few_colours, "plot", "A plot", width=round(figure.get_figwidth() * PAGE_DPI))


# Memory.


class _Peaks(NamedTuple):
    """A run's memory, ready to draw as stairs: `steps[i]` is the worst of the stretch that ends at `ends[i]`."""

    ends: list[int]
    steps: list[Event]
    unit_bytes: int


def draw_memory(axes: Axes, steps: Sequence[Event], forecast: Estimate | None) -> None:
    """Draw each step's peak on the GPU by category, for the fullest rank, and a line for each rank."""
    marks = {"forecast": forecast.peak_bytes, "limit": forecast.limit_bytes} if forecast else {}
    peaks = _scale_to_peaks(axes, steps, "peak_bytes", marks, forecast)
    if not peaks.steps:
        return
    _stack(axes, peaks.ends, [step["breakdown"] for step in peaks.steps], peaks.unit_bytes, step="pre")
    by_rank = [step.get("rank_peak_bytes", []) for step in peaks.steps]
    for rank in range(len(by_rank[-1])):
        # A run may have been resumed with more ranks than it began with.
        sizes = [ranks[rank] / peaks.unit_bytes if rank < len(ranks) else math.nan for ranks in by_rank]
        gap = 3 * rank or 0.01  # Equal ranks lie on top of each other, and must show through the dashes.
        axes.step(peaks.ends, sizes, where="pre", color=rank_colour(rank), lw=2, dashes=(3, gap), label=f"rank {rank}")


def draw_host(axes: Axes, steps: Sequence[Event], forecast: Estimate | None) -> None:
    """Draw the host RAM in use after each step."""
    marks = {"forecast": forecast.host_bytes, "limit": forecast.host_limit_bytes} if forecast else {}
    peaks = _scale_to_peaks(axes, steps, "host_bytes", marks, forecast)
    sizes = [step["host_bytes"] / peaks.unit_bytes for step in peaks.steps]
    axes.fill_between(peaks.ends, sizes, step="pre", color=COLOURS["overhead"], alpha=0.6, linewidth=0)


def draw_timeline(axes: Axes, forecast: Estimate) -> None:
    """Draw the forecast memory through one step: the forward pass, the backward pass and the update."""
    moments = forecast.timeline
    unit_bytes = _scale_bytes(axes, max(map(total_bytes, moments)), {"limit": forecast.limit_bytes})
    _stack(axes, range(len(moments)), moments, unit_bytes)
    end = max(1, len(moments) - 1)
    axes.set_xlim(0, end)
    axes.set_xticks([0.04 * end, 0.96 * end], ["start", "end"])


def _scale_to_peaks(
    axes: Axes, steps: Sequence[Event], key: str, marks_bytes: dict[str, int], forecast: Estimate | None
) -> _Peaks:
    """Scale both axes for the steps' values under `key`, and return the worst step of each stretch."""
    stretches = _stretches(steps)
    worst = [max(stretch, key=itemgetter(key)) for stretch in stretches]
    ends = [stretch[-1]["step"] for stretch in stretches]
    if steps:  # The first stair needs a left edge.
        ends.insert(0, steps[0]["step"] - 1)
        worst.insert(0, worst[0])
    _scale_steps(axes, steps, forecast)
    unit_bytes = _scale_bytes(axes, max((step[key] for step in worst), default=0), marks_bytes)
    return _Peaks(ends, worst, unit_bytes)


# The loss.


def draw_loss(axes: Axes, steps: Sequence[Event], scores: dict[int, dict], forecast: Estimate | None) -> None:
    """Draw a run's training loss as a line, and its validation losses as dots."""
    _scale_losses(axes, _plot_loss(axes, steps, scores, COLOURS["weights"], COLOURS["gradients"]))
    _scale_steps(axes, steps, forecast)


def draw_losses(axes: Axes, histories: Sequence[History]) -> None:
    """Draw the losses of several runs, each in its own colour."""
    drawn: list[float] = []
    for index, history in enumerate(histories):
        colour = rank_colour(index)
        drawn += _plot_loss(axes, history.steps, history.scores, colour, colour)
    _scale_losses(axes, drawn)
    _scale_steps(axes, max((history.steps for history in histories), key=len), None)


def draw_validation_losses(axes: Axes, histories: Sequence[History]) -> None:
    """Draw the validation losses of several runs, each in its own colour."""
    drawn: list[float] = []
    for index, history in enumerate(histories):
        losses = {step: loss for step, loss in history.validation_losses.items() if loss is not None}
        axes.plot(list(losses), list(losses.values()), "o-", color=rank_colour(index), markersize=4, clip_on=False)
        drawn += losses.values()
    _scale_losses(axes, drawn)
    _scale_steps(axes, max((history.steps for history in histories), key=len), None)


def _plot_loss(
    axes: Axes, steps: Sequence[Event], scores: dict[int, dict], line_colour: str, dot_colour: str
) -> list[float]:
    """Draw one run's losses, and return those that were drawn. One that is not finite leaves a gap."""
    stretches = _stretches(steps)
    losses = [_mean_loss(stretch) for stretch in stretches]
    ends = [stretch[-1]["step"] for stretch in stretches]
    axes.plot(ends, losses, color=line_colour, linewidth=1.4, label="training")
    validated = {step: one["loss"] for step, one in scores.items() if one.get("loss") is not None}
    axes.plot(
        list(validated)[-MOST_POINTS:],
        list(validated.values())[-MOST_POINTS:],
        "o",
        color=dot_colour,
        markersize=5,
        clip_on=False,
        label="validation",
    )
    return [loss for loss in (*losses, *validated.values()) if not math.isnan(loss)]


def _mean_loss(steps: Sequence[Event]) -> float:
    finite = [step["loss"] for step in steps if step["loss"] is not None]
    return statistics.fmean(finite) if finite else math.nan


def _scale_losses(axes: Axes, losses: Sequence[float]) -> None:
    axes.set_ylim(min([0, *losses]), 1.08 * max([0, *losses]) or 1)
    axes.yaxis.set_major_formatter("{x:g}")


# The PNG files in a run's folder, and what all plots share.


def save_plots(folder: Path) -> None:
    """Write memory.png and loss.png into a run's folder."""
    run = RunRecord(folder)
    history = run.history
    forecast = run.forecast
    if not (history.steps and forecast):
        return
    memory = Figure((10, 3.6), layout="constrained")
    loss = Figure((6, 3.6), layout="constrained")
    device_axes, host_axes = map(_styled, memory.subplots(1, 2, width_ratios=(3, 2)))
    loss_axes = _styled(loss.subplots())
    draw_memory(device_axes, history.steps, forecast)
    draw_host(host_axes, history.steps, forecast)
    draw_loss(loss_axes, history.steps, history.scores, forecast)
    titles = {device_axes: f"Tensors, measured on {forecast.hardware}", host_axes: "Host RAM", loss_axes: "Loss"}
    for axes, title in titles.items():
        axes.set_title(title, loc="left", fontsize=11, color=INK, parse_math=False)
        axes.set_xlabel("step", color=INK)
    for name, figure in (("memory", memory), ("loss", loss)):
        figure.legend(loc="outside lower center", ncols=len(CATEGORIES) + 2, frameon=False)
        figure.savefig(run.folder / f"{name}.png", dpi=110, facecolor="white")


def _styled(axes: Axes) -> Axes:
    for side, spine in axes.spines.items():
        spine.set(visible=side == "bottom", color=INK, alpha=0.35)
    axes.tick_params(left=False, bottom=False, length=0, pad=5, labelsize=10, labelcolor=INK)
    axes.grid(False)
    axes.grid(axis="y", color=INK, alpha=0.12, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 4, 5, 10]))
    return axes


def _stretches(steps: Sequence[Event]) -> list[Sequence[Event]]:
    """Cut the steps into at most `MOST_POINTS` stretches of equal length."""
    length = math.ceil(len(steps) / MOST_POINTS) or 1
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def _stack(axes: Axes, places: Sequence[int], breakdowns: Sequence[Breakdown], unit_bytes: int, **how: Any) -> None:
    layers = [[breakdown[name] / unit_bytes for breakdown in breakdowns] for name in CATEGORIES]
    axes.stackplot(places, layers, colors=[COLOURS[name] for name in CATEGORIES], labels=CATEGORIES, lw=0, **how)


def _scale_steps(axes: Axes, steps: Sequence[Event], forecast: Estimate | None) -> None:
    """Set the x axis. For a long run it grows as training goes on, or the first steps would be a sliver."""
    done = steps[-1]["step"] if steps else 0
    total = int(forecast.recipe.steps) if forecast else done
    axes.set_xlim(0, max(1, done, min(total, max(MOST_POINTS, 1.5 * done))))


def _scale_bytes(axes: Axes, most_bytes: int, marks_bytes: dict[str, int]) -> int:
    """Set the axis of memory, draw the forecast and the limit as lines, and return the axis's unit."""
    most_bytes = max(most_bytes, marks_bytes.get("forecast", 0))
    marks_bytes = {name: size for name, size in marks_bytes.items() if size <= LIMIT_IN_VIEW * most_bytes}
    top_bytes = 1.15 * max([most_bytes, *marks_bytes.values()]) or MIB
    unit, unit_bytes = ("GiB", GIB) if top_bytes >= GIB else ("MiB", MIB)
    axes.set_ylim(0, top_bytes / unit_bytes)
    axes.yaxis.set_major_formatter(f"{{x:g}} {unit}")
    placed: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "fontsize": 9}
    if marks_bytes.get("forecast"):
        height = marks_bytes["forecast"] / unit_bytes
        axes.axhline(height, color=INK, linestyle="--", linewidth=1)
        axes.text(0.01, height, "forecast", color=INK, va="bottom", **placed)
    if marks_bytes.get("limit"):
        height = marks_bytes["limit"] / unit_bytes
        axes.axhline(height, color=COLOURS["limit"], linewidth=1.3)
        tag = {"boxstyle": "round,pad=0.2", "color": COLOURS["limit"]}  # It may lie on top of any colour.
        axes.text(1, height, "limit", color="white", ha="right", va="center", bbox=tag, **placed)
    return unit_bytes
