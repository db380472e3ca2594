"""What the tutorials' cells call, so that they stay short: their data, and stand-ins for a GPU. It is not public."""

import os
from pathlib import Path
from typing import Any

from IPython.display import HTML, display

from nbmem import hardware, places
from nbmem.api import client, launch
from nbmem.api.run import Run
from nbmem.demo import write_once
from nbmem.models import catalog
from nbmem.models.dataset import read_sides
from nbmem.public_data import DATASETS, write_dataset
from nbmem.recipe import Recipe
from nbmem.tutorials.charts import curve as curve
from nbmem.tutorials.charts import vanishing_updates as vanishing_updates
from nbmem.tutorials.charts import waterfall as waterfall
from nbmem.tutorials.derived_datasets import DERIVED
from nbmem.ui.elements import page
from nbmem.ui.preview import preview_html
from nbmem.units import format_bytes
from nbmem.version import __version__

TINY_MODELS = Path("runs/tiny")


def greet() -> None:
    """Print what the notebook will train on, and how to get a GPU if there is none."""
    here = hardware.find("here")
    size = f"{format_bytes(here.gpu_bytes)} free" if here.gpu_bytes else f"{os.cpu_count()} cores"
    print(f"nbmem {__version__} will train on {here.title} ({size}).")
    if not here.is_gpu:
        print("There is no GPU. On Colab, choose Runtime > Change runtime type > T4 GPU.")


def real_data(name: str, folder: str = "data") -> str:
    """Download one of the public datasets once, print its credit, and return its folder. Edits there stay."""
    published = DATASETS[name]
    downloads = places.cache_folder("tutorials")
    home = write_once(Path(folder, name), lambda new: write_dataset(published, new, downloads))
    print(published.credit)
    return str(home)


def derived_data(name: str, folder: str = "data") -> str:
    """Make data from one of the public datasets once, print its credit and what was changed, and return its folder."""
    derived = DERIVED[name]
    source = Path(real_data(derived.source, folder))
    print(derived.change)
    return str(write_once(Path(folder, name), lambda new: derived.write(source, new)))


def lasting_place(name: str) -> str | None:
    """Return a value for `backup`: a folder on Google Drive on Colab, whose own disk is deleted, and elsewhere none."""
    return str(places.DRIVE / "MyDrive/nbmem" / name) if places.on_colab() else None


def preview(recipe: Recipe, tokenized: bool = False) -> HTML:
    """Show some examples as the model will get them. With `tokenized`, this downloads the model's tokenizer."""
    listing, validation = launch.listings(recipe) if tokenized else read_sides(recipe)
    return HTML(page(preview_html(listing, validation)))


def for_this_machine(recipe: Recipe, folder: str | Path = TINY_MODELS, **on_a_cpu: Any) -> Recipe:
    """Return a recipe that this machine can train, and print what that is.

    Without a GPU it is the recipe with the changes `on_a_cpu`, or if none are given its family's tiny model.
    """
    here = hardware.find("here")
    if here.is_gpu and here.has_room_for(recipe.gpus):
        print(f"This trains {recipe.model} on {here.title_for(recipe.gpus)}.")
        return recipe
    if here.is_gpu:
        print(f"There is only one GPU here, so this trains {recipe.model} on that one.")
        return recipe.replace(gpus=1, engine="auto")
    if on_a_cpu:
        print(f"There is no GPU here, so this trains the released {on_a_cpu['model']} in place of {recipe.model}.")
        # The place of the backup stays free for the real model's run, on a later day with a GPU.
        backup = f"{recipe.backup_place.rstrip('/')}-cpu" if recipe.backup_place else recipe.backup
        return recipe.replace(backup=backup, **on_a_cpu)
    tiny = _tiny_recipe(recipe, Path(folder))
    print(
        f"There is no GPU here, so a tiny model with random weights stands in for {recipe.model}, on made-up data. "
        "The code and the plots are the real ones. It could only make noise, so it makes no samples, and its sizes, "
        "its notes and its verdict say nothing about the real model."
    )
    if "prompt" in catalog.find(recipe.model, recipe.random_weights)[0].options:
        tiny = tiny.replace(options={**tiny.options, "prompt": "red"})  # Its tokenizers know only a few letters.
    return tiny.replace(gpus=recipe.gpus, engine=recipe.engine, steps=20, sample_share=0)


def _tiny_recipe(recipe: Recipe, folder: Path) -> Recipe:
    """Write the tiny model of the recipe's family into `folder`, and return the recipe that trains it."""
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    values: dict[str, Any] = {}

    def write(new: Path) -> None:
        values.update(client.forecaster.ask("tiny", family=family.name, folder=new))

    home = write_once((folder / family.name).absolute(), write)
    for name in ("model", "data"):  # `write_once` wrote them to a temporary folder, and then moved that.
        values[name] = home / Path(values[name]).name
    return Recipe(**values)


def try_out(run: Run, *inputs: str) -> None:
    """Show `run.sample(*inputs)`, unless that would be a tiny model's noise."""
    if Path(run.recipe.model).is_relative_to(TINY_MODELS.absolute()):
        print("The tiny model has nothing to show. On a GPU, the trained model's samples appear here.")
    else:
        display(run.sample(*inputs))


def keep(run: Run) -> None:
    """Wait until the backup is safe, and print where the result is."""
    if run.backup:
        run.confirm_backup()
        print(f"The run is kept. To get it back on another machine: nbmem.resume({run.backup['folder']!r})")
    if run.result:
        size_bytes = run.result.stat().st_size if run.result.is_file() else places.held_bytes(run.result)
        print(f"The result is in {run.result}, and takes {format_bytes(size_bytes)}.")
