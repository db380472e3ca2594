"""The model card of an upload: the base model, its licence, the validation results, the libraries and the recipe.

A card is for other people. So every path in it is cut to its last part, because the rest may name the user.
"""

import importlib.metadata
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from nbmem.data_sets import without_folders
from nbmem.models import catalog
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.runs.base_pin import BasePin
from nbmem.runs.folder import Export, RunFolder
from nbmem.runs.own_files import ADAPTER_CONFIG
from nbmem.runs.record import RunRecord
from nbmem.settings import Trait
from nbmem.ui.terminal import drift_text
from nbmem.version import __version__

# The library that loads an export, by a file that only its exports have. The first that is found counts.
_LIBRARIES = {
    "model_index.json": "diffusers",
    "pytorch_lora_weights.safetensors": "diffusers",
    ADAPTER_CONFIG: "peft",
    "train.yaml": "wenet",
    "config.json": "transformers",
    "vocab.txt": "f5-tts",
}
# The Hub takes only its own identifiers for `license`. Each is listed under words in the catalog's name for it.
_HUB_LICENCES = {
    "Apache-2.0": "apache-2.0",
    "MIT": "mit",
    "CC-BY-NC-4.0": "cc-by-nc-4.0",
    "CreativeML OpenRAIL-M": "creativeml-openrail-m",
    "CreativeML Open RAIL++-M": "openrail++",
    "The Llama 3.1 Community License": "llama3.1",
    "The Llama 3.2 Community License": "llama3.2",
}


def model_card(run: RunRecord, name: str, export_folder: Path | None = None) -> str:
    """Return the card for the repository `name`, as Markdown. By default it describes the run's `model` folder."""
    folder = export_folder or run.folder / "model"
    export = Export.read(folder)
    step = export.step if export else run.model_step
    base = _base_of(run, folder)
    library = next((library for file, library in _LIBRARIES.items() if (folder / file).exists()), None)

    # The run may have been made longer since this export.
    steps = (export.steps if export else None) or step or run.recipe.steps
    recipe = _without_paths(run.recipe).replace(model=base.title, steps=steps)
    sections = [
        _front_matter(base, library, recipe.random_weights),
        f"# {name}",
        _verdict(run, step),
        _origin(base, step, recipe.random_weights),
        _results_table(run, step),
        _versions(run),
        "## Recipe",
        textwrap.indent(recipe.to_yaml(), "    "),  # No text can end an indented block, as it could a fenced one.
    ]
    return "\n\n".join(section for section in sections if section)


def _base_of(run: RunRecord, export_folder: Path) -> BasePin:
    """Return what is known of the base model. A run that was stored without a pin has only its recipe's `model`."""
    plan = RunFolder(run.folder).read_plan() or {}
    for pin in (BasePin.of_export(export_folder), BasePin.from_dict(plan.get("base"))):
        if pin.name:
            return pin

    model = run.recipe.model
    listed = catalog.look_up(model)
    entry = listed[1] if listed else None
    if Path(model).is_file():  # One file of a model that the catalog may know.
        _, source = catalog.find(model)
        entry = source.entry
    if entry:
        return BasePin(name=entry.hub_id or entry.name, root=entry.hub_id, licence=entry.licence)
    if Path(model).is_absolute():
        earlier = BasePin.of_export(Path(model))  # The folder may be another run's export.
        return BasePin(name=Path(model).name, root=earlier.root, licence=earlier.licence)
    return BasePin(name=model, root=model if "/" in model else None)


def _front_matter(base: BasePin, library: str | None, has_random_weights: bool) -> str:
    """Return the YAML header from which the Hub links the base model and offers code for loading."""
    header: dict[str, Any] = {"tags": ["nbmem"]}
    if library:
        header["library_name"] = library
    if base.root and not has_random_weights:
        header["base_model"] = base.root
        if base.commit and base.hub_id == base.root and not base.local_files:
            header["base_model_revision"] = base.commit
    if base.licence and not has_random_weights:
        known = [identifier for words, identifier in _HUB_LICENCES.items() if base.licence.startswith(words)]
        header["license"] = known[0] if known else "other"
    return f"---\n{yaml.safe_dump(header)}---"


def _origin(base: BasePin, step: int | None, has_random_weights: bool) -> str:
    length = f" for {step:,} steps" if step else ""
    if has_random_weights:
        return f"`{base.name}`, trained from random weights{length} with nbmem."
    sentences = [f"`{base.title}`, fine-tuned{length} with nbmem."]
    if base.ancestors:
        chain = ", and that from ".join(f"`{title}`" for title in base.ancestors)
        sentences.append(f"That model was trained from {chain}.")
    if base.root and not any(base.root in title for title in (base.title, *base.ancestors)):
        sentences.append(f"That model comes from `{base.root}`.")
    licence = (base.licence or "as its publisher states").rstrip(".")
    sentences.append(f"The base model's licence applies to these weights: {licence}.")
    return " ".join(sentences)


def _verdict(run: RunRecord, step: int | None) -> str:
    """Return the verdict on the weights of `step`, and what they forgot. It is empty if they were not validated."""
    history = run.history
    if not step or step not in history.scores:
        return ""
    sentences = [str(history.judgement_at(step))]
    if history.forgetting and step == history.result_step:
        sentences.append(drift_text(history.forgetting["drift"]))
    return " ".join(sentences)


def _results_table(run: RunRecord, step: int | None) -> str:
    """Return the metrics before and after, or an empty string if none can be compared."""
    history = run.history
    if not step or not run.before:
        return ""
    # In mid-run, metrics other than the loss may have been taken on fewer examples.
    has_same_examples = history.scored_examples.get(0) in (None, history.scored_examples.get(step))
    rows = []
    for metric, after in history.scores.get(step, {}).items():
        before = run.before.get(metric)
        if before is not None and after is not None and (has_same_examples or metric == "loss"):
            rows.append(f"| {metric} | {before:.4g} | {after:.4g} |")
    if not rows:
        return ""
    return "\n".join(["| On the validation data | Before | After |", "|---|---|---|", *rows])


def _versions(run: RunRecord) -> str:
    """Return the libraries that trained the model. If the run has no record of them, return this machine's."""
    plan = RunFolder(run.folder).read_plan() or {}
    versions = plan.get("libraries")
    introduction = "The model was trained with:"
    if not versions:
        versions = {"nbmem": __version__}
        versions |= {name: importlib.metadata.version(name) for name in ("torch", "transformers", "diffusers")}
        introduction = "The model was uploaded with:"
    lines = [f"- {name} {version}" for name, version in versions.items()]
    return "\n".join(["## Library versions", "", introduction, "", *lines])


def _without_paths(recipe: Recipe) -> Recipe:
    path_settings = settings_with(Trait.PATH, SETTINGS | catalog.all_options())

    def shortened(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: without_folders(one) if name in path_settings and one else one for name, one in values.items()}

    # Where the backup is says nothing about the model, and may name a private repository.
    # Nor do the prompts of its samples, which may hold the paths of pictures.
    options = {name: value for name, value in recipe.options.items() if name != "sample_prompts"}
    return recipe.replace(**shortened(recipe.to_dict()) | {"options": shortened(options), "backup": None})
