"""The charts with which the tutorials teach."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from IPython.display import HTML
from matplotlib.axes import Axes

from nbmem.api import launch
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.ui.elements import COLOURS, bar, div, heading, legend, page, quiet, title
from nbmem.ui.plots import Chart
from nbmem.units import CATEGORIES, format_bytes


class _Stage(NamedTuple):
    """One bar of a waterfall."""

    label: str
    forecast: Estimate
    measured_bytes: int | None


def curve(name: str, values: Sequence[float]) -> HTML:
    """Plot one value for each step."""

    def draw(axes: Axes) -> None:
        axes.plot(range(1, len(values) + 1), values, color=COLOURS["weights"])

    return HTML(
        page(div("stack nbmem-narrow", heading(name), Chart(draw, 7, 2.4, is_still=True, x_label="step").html()))
    )


def waterfall(
    recipe: Recipe, changes: Mapping[str, Mapping[str, Any]], hardware: str = "here", *, measure: bool = False
) -> HTML:
    """Draw a bar of the peak memory after each change to the recipe. The changes add up.

    With `measure`, each is also trained for three real steps.
    """
    stages = []
    for label, change in changes.items():
        recipe = recipe.replace(**change)
        forecast = Estimate.from_dict(launch.ask_forecaster("estimate", recipe, hardware, advice="never"))
        measured_bytes = launch.ask_forecaster("measure", recipe) if measure else None
        stages.append(_Stage(label, forecast, measured_bytes))

    last = stages[-1].forecast
    limit_bytes = last.limit_bytes - last.overhead_bytes
    longest_bytes = max(stage.forecast.peak_bytes for stage in stages)
    keys = [(name, name) for name in CATEGORIES]
    if longest_bytes > limit_bytes:
        keys.append(("limit", "what the GPU holds"))
    top = title(f"Memory at its peak, on {last.hardware}")
    bars = [_stage_html(stage, limit_bytes, longest_bytes) for stage in stages]
    return HTML(page(div("stack nbmem-narrow", top, *bars, legend(keys))))


def _stage_html(stage: _Stage, limit_bytes: int, longest_bytes: int) -> str:
    figures = f"<b>{format_bytes(stage.forecast.peak_bytes)}</b> {quiet('forecast')}"
    if stage.measured_bytes:
        figures += f" · <b>{format_bytes(stage.measured_bytes)}</b> {quiet('measured')}"
    # The full width is the longest bar's and not the GPU's limit, which could dwarf them all.
    stacked = bar(stage.forecast.breakdown, limit_bytes, whole=longest_bytes)
    return f"<div>{heading(stage.label, figures)}{stacked}</div>"


def vanishing_updates(update: float = 1e-4, steps: int = 2000) -> HTML:
    """Plot a weight of 1 that gains `update` at every step, when it is held in each of three ways."""
    rng = np.random.default_rng(0)
    exact, nearest, stochastic = [1.0], [1.0], [1.0]
    for _ in range(steps):
        exact.append(exact[-1] + update)
        nearest.append(float(np.float16(nearest[-1] + update)))
        # Adding a random share of the gap between fp16 values, and rounding down, is right on average.
        unrounded = stochastic[-1] + update
        gap = float(np.spacing(np.float16(unrounded)))
        stochastic.append(gap * np.floor(unrounded / gap + rng.random()))
    lines = [
        ("weights", "fp32", exact),
        ("limit", "fp16, rounded to nearest", nearest),
        ("activations", "fp16, rounded stochastically", stochastic),
    ]

    def draw(axes: Axes) -> None:
        for colour, _, values in lines:
            axes.plot(values, color=COLOURS[colour], linewidth=1.6)

    top = heading(f"A weight through {steps:,} updates of {update:g}")
    keys = legend((colour, name) for colour, name, _ in lines)
    return HTML(page(div("stack nbmem-narrow", top, Chart(draw, 7, 2.4, is_still=True, x_label="update").html(), keys)))
