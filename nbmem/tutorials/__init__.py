"""What the notebooks need and users do not: their data, tiny models and teaching charts. It is not public."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from IPython.display import HTML, display
from matplotlib.axes import Axes

from nbmem import hardware, places
from nbmem.api import client, launch
from nbmem.api.run import Run
from nbmem.demo import write_once
from nbmem.models import catalog
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.tutorials.datasets import real_data as real_data
from nbmem.tutorials.practice import practice_data as practice_data
from nbmem.ui.elements import COLOURS, bar, div, heading, legend, page, plain, quiet
from nbmem.ui.plots import Chart
from nbmem.units import CATEGORIES, format_bytes
from nbmem.version import __version__
from nbmem.widgets.data_view import preview_html

TINY_MODELS = Path("runs/tiny")


def greet() -> None:
    here = hardware.find("here")
    size = f"{format_bytes(here.gpu_bytes)} free" if here.gpu_bytes else f"{os.cpu_count()} cores"
    print(f"nbmem {__version__} will train on {here.title} ({size}).")
    if not here.is_gpu:
        print("There is no GPU. On Colab, choose Runtime > Change runtime type > T4 GPU.")


def lasting_place(name: str) -> str | None:
    """For `backup`: Google Drive on Colab, whose own disk is deleted, and elsewhere nothing."""
    return str(places.DRIVE / "MyDrive/nbmem" / name) if places.on_colab() else None


def preview(recipe: Recipe, tokenized: bool = False) -> HTML:
    """Some examples as the model will get them. To be `tokenized`, they need the model's tokenizer downloaded."""
    return HTML(page(preview_html(*(launch.listings if tokenized else read_data)(recipe))))


def for_this_machine(recipe: Recipe, folder: str | Path = TINY_MODELS, **on_a_cpu: Any) -> Recipe:
    """Where there is no GPU: with these changes or, without any, its family's tiny model. It says which."""
    here = hardware.find("here")
    if here.is_gpu and here.has_room_for(recipe.gpus):
        print(f"This trains {recipe.model} on {here.title_for(recipe.gpus)}.")
        return recipe
    if here.is_gpu:
        print(f"There is only one GPU here, so this trains {recipe.model} on that one.")
        return recipe.replace(gpus=1, engine="auto")
    if on_a_cpu:
        print(f"There is no GPU here, so this trains the released {on_a_cpu['model']} in place of {recipe.model}.")
        return recipe.replace(**on_a_cpu)
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    tiny: dict[str, Any] = {}

    def write(new: Path) -> None:
        tiny.update(client.forecaster.ask("tiny", family=family.name, folder=new))

    home = write_once(Path(folder, family.name).absolute(), write)
    moved = {name: home / Path(tiny[name]).name for name in ("model", "data")}
    print(
        f"There is no GPU here, so a tiny model with random weights stands in for {recipe.model}, on made-up data. "
        "The code and the plots are the real ones. It could only make noise, so it makes no samples."
    )
    return Recipe(**tiny | moved).replace(gpus=recipe.gpus, engine=recipe.engine, steps=20, sample_share=0)


def try_out(run: Run, *inputs: str) -> None:
    """Shows `run.sample(*inputs)`, unless that would be a tiny model's noise."""
    if Path(run.recipe.model).is_relative_to(TINY_MODELS.absolute()):
        print("The tiny model has nothing to show. On a GPU, the trained model's samples appear here.")
    else:
        display(run.sample(*inputs))


def keep(run: Run) -> None:
    """Says where the result is, once it is safe there."""
    if run.backup:
        run.confirm_backup()
        print(f"The run is kept. To get it back on another machine: nbmem.resume({run.backup['folder']!r})")
    if run.result:
        files = [run.result] if run.result.is_file() else (one for one in run.result.rglob("*") if one.is_file())
        print(f"The result is in {run.result}, and takes {format_bytes(sum(one.stat().st_size for one in files))}.")


def curve(title: str, values: Sequence[float]) -> HTML:
    def draw(axes: Axes) -> None:
        axes.plot(range(1, len(values) + 1), values, color=COLOURS["weights"])

    return HTML(page(div("stack nbmem-narrow", heading(title), Chart(draw, 7, 2.4, is_still=True).html())))


def waterfall(
    recipe: Recipe, changes: Mapping[str, Mapping[str, Any]], hardware: str = "here", *, measure: bool = False
) -> HTML:
    """A bar for the recipe, and one after each change. The changes add up. `measure` also takes three real steps."""
    rows = []
    for label, change in changes.items():
        recipe = recipe.replace(**change)
        forecast = Estimate.from_dict(launch.ask_forecaster("estimate", recipe, hardware, advice="never"))
        rows.append((label, forecast, launch.ask_forecaster("measure", recipe) if measure else None))
    # The GPU's limit is worth its room only where some bar comes near it.
    limit_bytes, longest_bytes = forecast.limit_bytes - forecast.overhead_bytes, max(row[1].peak_bytes for row in rows)
    html = [div("title", plain(f"Tensors at their peak, on {forecast.hardware}"))]
    for label, forecast, measured_bytes in rows:
        figures = f"<b>{format_bytes(forecast.peak_bytes)}</b> {quiet('forecast')}"
        if measured_bytes:
            figures += f" · <b>{format_bytes(measured_bytes)}</b> {quiet('measured')}"
        span_bytes = max(forecast.peak_bytes, min(limit_bytes, longest_bytes))
        stacked = bar(forecast.breakdown, min(limit_bytes, span_bytes))
        sized = f'<div style="width:{span_bytes / longest_bytes:.1%}">{stacked}</div>'
        html.append(f"<div>{heading(label, figures)}{sized}</div>")
    keys = [(name, name) for name in CATEGORIES] + [("limit", "what the GPU holds")] * (longest_bytes > limit_bytes)
    return HTML(page(div("stack nbmem-narrow", *html, legend(keys))))


def vanishing_updates(update: float = 1e-4, steps: int = 2000) -> HTML:
    """A weight of 1 that gains `update` at every step, held in each of three ways."""
    rng, weights = np.random.default_rng(0), [[1.0, 1.0, 1.0]]
    for _ in range(steps):
        exact, nearest, stochastic = (weight + update for weight in weights[-1])
        gap = float(np.spacing(np.float16(stochastic)))
        weights.append([exact, float(np.float16(nearest)), gap * np.floor(stochastic / gap + rng.random())])
    names = {"weights": "fp32", "limit": "fp16, rounded to nearest", "activations": "fp16, rounded stochastically"}

    def draw(axes: Axes) -> None:
        for colour, values in zip(names, zip(*weights, strict=True), strict=True):
            axes.plot(values, color=COLOURS[colour], linewidth=1.6)

    title = heading(f"A weight through {steps:,} updates of {update:g}")
    return HTML(
        page(div("stack nbmem-narrow", title, Chart(draw, 7, 2.4, is_still=True).html(), legend(names.items())))
    )
