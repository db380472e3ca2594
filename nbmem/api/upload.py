"""A run's model, sent to the Hugging Face Hub with a card that says how it was made."""

import textwrap
from pathlib import Path

import yaml

from nbmem.errors import InputError
from nbmem.hub import REPOSITORY, writing_to_hub
from nbmem.models import catalog
from nbmem.recipe import SETTINGS, settings_with
from nbmem.runs.folder import Export
from nbmem.runs.record import RunRecord
from nbmem.settings import Trait


def upload(run: RunRecord, to: str, public: bool) -> str:
    from huggingface_hub import CommitOperationAdd

    if not REPOSITORY.fullmatch(to):
        raise InputError(f"{to} is no name of a repository. Give OWNER/NAME, such as my-name/whisper-sw.")
    if not run.model:
        raise InputError(f"The run in {run.folder} has no model yet. Let it finish, or use `nbmem export` first.")
    files = {file.relative_to(run.model).as_posix(): file for file in sorted(run.model.rglob("*")) if file.is_file()}
    contents = files | {"README.md": model_card(run, to).encode()}
    message = f"Add the weights of step {run.model_step}" if run.model_step else "Add the weights"
    with writing_to_hub(to, "Uploading") as api:
        url = api.create_repo(to, private=not public, exist_ok=True)
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(to, additions, commit_message=message)
    return str(url)


def model_card(run: RunRecord, name: str) -> str:
    """Paths are cut to their last part, because the rest says nothing to others and may name the user."""
    recipe = run.recipe
    entry = listed[1] if (listed := catalog.look_up(recipe.model)) else None
    if Path(recipe.model).is_file():  # One file of a model that the catalog may know, and so its licence.
        entry = catalog.find(recipe.model)[1].entry
    is_folder = not entry and Path(recipe.model).is_absolute()
    base = Path(recipe.model).name if is_folder else entry.hub_id or entry.name if entry else recipe.model
    licence = entry.licence if entry else "as its publisher states"

    def shortened(values: dict) -> dict:
        paths = settings_with(Trait.PATH, SETTINGS | catalog.all_options())
        return {key: Path(value).name if key in paths and value else value for key, value in values.items()}

    shown = recipe.replace(**shortened(recipe.to_dict()) | {"model": base, "options": shortened(dict(recipe.options))})
    step, export = run.model_step, Export.read(run.folder / "model")
    shown = shown.replace(steps=(export and export.steps) or step or recipe.steps)  # It may have been raised since.
    header = {"tags": ["nbmem"]} | ({"base_model": base} if "/" in base and not recipe.random_weights else {})
    lines = [f"---\n{yaml.safe_dump(header)}---", f"# {name}"]
    length = f" for {step:,} steps" if step else ""
    if recipe.random_weights:
        lines.append(f"`{base}`, trained from random weights{length} with nbmem.")
    else:
        lines.append(f"`{base}`, fine-tuned{length} with nbmem.")
        lines.append(f"The base model's licence applies to these weights: {licence.rstrip('.')}.")
    before, after = run.before or {}, run.history.scores.get(step or -1, {})
    counts = run.history.scored_examples
    is_alike = counts.get(0) in (None, counts.get(step or -1))  # In mid-run, error rates may be of fewer examples.
    compared = [key for key in after if None not in (after[key], before.get(key)) and (is_alike or key == "loss")]
    if rows := [f"| {key} | {before[key]:.4g} | {after[key]:.4g} |" for key in compared]:
        lines.append("\n".join(["| On the validation data | Before | After |", "|---|---|---|", *rows]))
    # No text can end an indented block.
    return "\n\n".join([*lines, "## Recipe", textwrap.indent(shown.to_yaml(), "    ")])
