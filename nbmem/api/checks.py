"""What can be refused in a moment, before torch is imported or anything is downloaded or written."""

import importlib.util
from pathlib import Path
from typing import Any

from nbmem.data.examples import Example
from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.reading import read_data
from nbmem.recipe import (
    FROZEN,
    Recipe,
    asks_same_length,
    check_precision,
    settings_with,
    uses_deepspeed,
    with_frozen_settings,
)
from nbmem.runs import checkpoints, digests
from nbmem.runs.folder import RunFolder
from nbmem.runs.record import RunRecord
from nbmem.runs.restoring import records_of
from nbmem.settings import Trait, check_patterns

ABSURD_LR = 1.0  # Each step would move every parameter by more than most of them are.


def check_settings(recipe: Recipe, hardware: Hardware) -> None:
    family, source = catalog.find(recipe.model, recipe.random_weights)
    family.check_options(family.read_options(recipe.options))
    if family.parameter_names and recipe.train != "all":
        check_patterns(recipe.train, family.parameter_names(source), family.splits)
    check_precision(with_deepspeed_config(recipe), hardware)


def require_packages(recipe: Recipe) -> None:
    """Those that only training needs, and only with these settings."""
    recipe = with_deepspeed_config(recipe)
    needs = {"deepspeed": f"engine={recipe.engine}"} if uses_deepspeed(recipe) else {}
    needs |= {recipe.tracker: f"tracker={recipe.tracker}"} if recipe.tracker != "off" else {}
    for package, setting in needs.items():
        if not importlib.util.find_spec(package):
            raise InputError(f"{setting} needs a package that is not installed. Run `pip install {package}`.")


def require_data(recipe: Recipe) -> None:
    if not recipe.data:
        family, _ = catalog.find(recipe.model, recipe.random_weights)
        raise InputError(f"There is no data to train on. Set `data`. {family.data_help}")


def check_learning_rate(recipe: Recipe) -> None:
    if recipe.lr != "auto" and (lr := float(recipe.lr)) >= ABSURD_LR:
        digits, exponent = f"{lr:e}".split("e")
        guess = f" Did you mean {float(digits):g}e-{int(exponent)}?" if 3 <= int(exponent) <= 7 else ""
        usual = catalog.find(recipe.model, recipe.random_weights)[0].lr
        raise InputError(
            f"lr={lr:g} would ruin the model in its first step: about {usual:g} is usual.{guess} "
            "To train with it anyway, use force."
        )


def check_resumable(asked: Recipe, folder: RunFolder) -> bool:
    """Whether there is anything left to train. It raises if a setting that froze at the first step has changed."""
    records = records_of(folder)
    run = RunRecord(records.path)
    decided = run.recipe
    if asked.steps != "auto" and int(asked.steps) < (least := max(run.history.saved_step, int(decided.warmup_steps))):
        raise InputError(
            f"The run in {folder.path} needs {least} steps for its checkpoints and warm-up. Set steps no lower."
        )
    now, then = (_frozen(recipe) for recipe in (with_frozen_settings(with_deepspeed_config(asked), decided), decided))
    for name in now:
        if now[name] != then.get(name):
            raise InputError(
                f"The run in {folder.path} has {name}={then.get(name)}, which cannot change to {now[name]} midway. "
                + digests.offer_new_run(folder)
            )
    before = Recipe.load(records.recipe)
    same_length = asks_same_length(asked, before, decided) and asked.patience == before.patience
    same_data = all(getattr(asked, name) == getattr(before, name) for name in settings_with(Trait.DATA))
    return not (run.status == "finished" and same_length and same_data)


def _frozen(recipe: Recipe) -> dict[str, Any]:
    family, source = catalog.find(recipe.model, recipe.random_weights)
    options = family.read_options(recipe.options)
    frozen = {name: options[name] for name in settings_with(Trait.FROZEN, family.options)}
    return {name: getattr(recipe, name) for name in FROZEN} | {"model": source.name} | frozen


def check_data_of_finished(asked: Recipe, folder: RunFolder) -> bool:
    """Raises if it has changed. False where only the worker can tell, which drops what the model cannot take."""
    records = records_of(folder)
    if not Path(asked.data or "").exists():  # A trained model should not need its data.
        return True
    if records.examples.exists():
        check_same_data(read_data(asked)[0].examples, folder)
        return True
    return (records.read_plan() or {}).get("examples") == Dataset.read(asked).fingerprint()


def check_same_data(examples: list[Example], folder: RunFolder) -> None:
    if change := digests.describe_change(records_of(folder), examples):
        raise digests.changed_data_error(folder, change)


def check_can_go_on(folder: RunFolder, hardware: Hardware, force: bool) -> None:
    if not checkpoints.kept(folder.saves):
        raise InputError(f"The run in {folder.path} has no checkpoints left. {digests.offer_new_run(folder)}")
    if (records_of(folder).read_plan() or {}).get("on_gpu") and not hardware.is_gpu and not force:
        raise InputError(
            "This run trained on a GPU, and there is none here. On Colab choose Runtime > Change runtime type. "
            "To go on with the CPU, which is far slower, use force."
        )
