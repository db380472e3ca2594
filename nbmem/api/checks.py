"""What can be refused in a moment: before torch is imported, and before anything is downloaded or written."""

import importlib.util
from pathlib import Path

from nbmem import migrations
from nbmem.data.examples import Example
from nbmem.data_sets import paths_of
from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.dataset import Dataset
from nbmem.models.general_data import check_replay
from nbmem.models.reading import read_data
from nbmem.recipe import (
    FROZEN_SETTINGS,
    Recipe,
    asks_same_length,
    check_precision,
    settings_with,
    uses_deepspeed,
    with_frozen_settings,
)
from nbmem.runs import checkpoints, digests
from nbmem.runs.folder import RunFolder
from nbmem.runs.ownership import records_of
from nbmem.runs.record import RunRecord
from nbmem.runs.stored_plan import StoredPlan, asked_recipe
from nbmem.settings import Trait, check_patterns

ABSURD_LR = 0.05  # Each step would move every parameter by more than the size of most.

# Any run.


def check_settings(recipe: Recipe, hardware: Hardware) -> None:
    """Raise if the model is unknown, or if an option, `train` or the precision does not suit it or the machine."""
    spec, source = catalog.find(recipe.model, recipe.random_weights)
    spec.check_options(spec.read_options(recipe.options))
    if spec.parameter_names and recipe.train != "all":
        check_patterns(recipe.train, spec.parameter_names(source), spec.splits)
    check_replay(recipe, spec)
    check_precision(with_deepspeed_config(recipe), hardware)


def require_packages(recipe: Recipe) -> None:
    """Raise if a setting needs an optional package that is not installed."""
    recipe = with_deepspeed_config(recipe)
    if uses_deepspeed(recipe):
        _require_package("deepspeed", "engine", recipe.engine)
    if recipe.tracker != "off":
        _require_package(recipe.tracker, "tracker", recipe.tracker)


def _require_package(package: str, setting: str, value: str) -> None:
    if not importlib.util.find_spec(package):
        raise InputError(
            f"`{setting}={value}` needs a package that is not installed. Run `pip install {package}`.", setting=setting
        )


def require_data(recipe: Recipe) -> None:
    """Raise if the recipe names no data."""
    if not recipe.data:
        raise InputError(f"There is no data to train on. Set `data`. {_spec_of(recipe).data_help}", setting="data")


def check_learning_rate(recipe: Recipe) -> None:
    """Raise if the learning rate can only be a slip, such as 3e4 for 3e-4."""
    if recipe.lr == "auto" or recipe.lr < ABSURD_LR:
        return
    message = f"`lr={recipe.lr:g}` would ruin the model in its first steps: the default is {_spec_of(recipe).lr:g}."
    digits, exponent = f"{recipe.lr:e}".split("e")
    if 3 <= int(exponent) <= 7:  # With a minus sign, these exponents are those of common learning rates.
        message += f" Did you mean {float(digits):g}e-{int(exponent)}?"
    raise InputError(f"{message} To train with it anyway, use `force`.", setting="lr")


def _spec_of(recipe: Recipe) -> FamilySpec:
    spec, _ = catalog.find(recipe.model, recipe.random_weights)
    return spec


# A run that has begun.


def check_resumable(asked: Recipe, folder: RunFolder) -> bool:
    """Raise if `asked` changes a setting that is fixed once a run begins. Return whether any work is left."""
    records = records_of(folder)
    run = RunRecord(records.path)
    decided = run.recipe
    fewest_steps = max(run.history.saved_step, int(decided.warmup_steps))
    if asked.steps != "auto" and asked.steps < fewest_steps:
        raise InputError(
            f"The run in {folder.path} needs {fewest_steps} steps for its checkpoints and warm-up. "
            "Set `steps` no lower.",
            setting="steps",
        )
    stored = StoredPlan.read(records)
    _require_same_base(asked, decided, stored, folder)
    before = asked_recipe(records, folder)
    _require_same_frozen_settings(asked, before, decided, folder)

    if stored and migrations.has_other_validation_data(stored.values, before.validation_data, asked.validation_data):
        raise _cannot_change("validation_data", before.validation_data, asked.validation_data, folder)
    same_length = asks_same_length(asked, before, decided) and asked.patience == before.patience
    same_data = all(getattr(asked, name) == getattr(before, name) for name in settings_with(Trait.DATA))
    return not (run.status == "finished" and same_length and same_data)


def _require_same_base(asked: Recipe, decided: Recipe, stored: StoredPlan | None, folder: RunFolder) -> None:
    """Raise unless `asked` names the model that the run began from, wherever that is now."""
    if _canonical_name(asked.model) == _canonical_name(decided.model):
        return
    if stored is None or not stored.has_pin:
        # Without a pin, a folder that is still at its old place too may be another model of the same name.
        if Path(decided.model).exists() or not _has_moved(decided.model, asked.model):
            raise _cannot_change("model", decided.model, asked.model, folder)
        return
    try:
        _, source = catalog.find(asked.model, asked.random_weights, stored.pin)
        source.check_files()
    except InputError as error:
        raise InputError(f"{error} {digests.offer_new_run(folder)}", setting="model") from None


def _canonical_name(model: str) -> str:
    """Return one name for all the spellings of a catalog model, such as its Hub id."""
    name, revision = catalog.split_revision(model)
    listed = catalog.look_up(name)
    return f"{listed[1].name}@{revision or ''}" if listed else model


def _require_same_frozen_settings(asked: Recipe, before: Recipe, decided: Recipe, folder: RunFolder) -> None:
    now = with_frozen_settings(with_deepspeed_config(asked), decided)
    for name in FROZEN_SETTINGS:
        if name != "model" and getattr(now, name) != getattr(decided, name):
            raise _cannot_change(name, getattr(decided, name), getattr(now, name), folder)

    spec = _spec_of(asked)
    options_now, asked_then, options_then = (spec.read_options(one.options) for one in (asked, before, decided))
    paths = settings_with(Trait.PATH, spec.options)
    for name in settings_with(Trait.FROZEN, spec.options):
        has_moved = name in paths and _has_moved(options_then[name], options_now[name])
        is_still_auto = options_now[name] == asked_then[name] == "auto"
        if options_now[name] != options_then[name] and not (has_moved or is_still_auto):
            raise _cannot_change(name, options_then[name], options_now[name], folder)


def _has_moved(then: str | None, now: str | None) -> bool:
    """Return whether two paths look like one file or folder before and after a move."""
    if not (then and now):
        return False
    return Path(then).is_absolute() and Path(now).exists() and Path(then).name == Path(now).name


def _cannot_change(name: str, then: object, now: object, folder: RunFolder) -> InputError:
    return InputError(
        f"The run in {folder.path} has `{name}={then}`, which cannot change to {now} midway. "
        + digests.offer_new_run(folder),
        setting=name,
    )


def read_for_run(recipe: Recipe, folder: RunFolder) -> list[Example]:
    """Read the data as the run in `folder` reads it, and raise if that has changed since the run began."""
    records = records_of(folder)
    stored = StoredPlan.read(records)
    is_legacy = stored is not None and stored.is_legacy
    listing, _ = read_data(recipe, is_legacy)
    if stored:
        listing.examples = migrations.as_read_then(listing.examples, stored.data_rules)
    # An older release derived other labels from the same texts, so for those only the files' digests are compared.
    is_legacy_text = is_legacy and _spec_of(recipe).has_tokens
    change = digests.describe_change(records, listing.examples, compare_labels=not is_legacy_text)
    if change:
        raise digests.changed_data_error(folder, change)
    return listing.examples


def check_data_of_finished(asked: Recipe, folder: RunFolder) -> bool:
    """Raise if a finished run's data has changed. Return True if it is the same, or False if the worker must check."""
    records = records_of(folder)
    if not all(Path(path).exists() for path in paths_of(asked.data)):  # A trained model must not need its data.
        return True
    if records.examples.exists():
        read_for_run(asked, folder)
        return True
    # The stored fingerprint is of the preprocessed examples, so a mismatch with the raw ones proves nothing.
    stored = StoredPlan.read(records)
    return stored is not None and stored.fingerprint == Dataset.read(asked, data_rules=stored.data_rules).fingerprint()


def check_can_go_on(folder: RunFolder, hardware: Hardware, force: bool) -> None:
    """Raise if the run has lost its checkpoints, or would go from a GPU to a CPU by mistake."""
    if not checkpoints.kept(folder.saves):
        raise InputError(f"The run in {folder.path} has no checkpoints left. {digests.offer_new_run(folder)}")
    stored = StoredPlan.read(records_of(folder))
    if stored and stored.on_gpu and not hardware.is_gpu and not force:
        raise InputError(
            "This run trained on a GPU, and there is none here. On Colab choose Runtime > Change runtime type. "
            "To go on with the CPU, which is far slower, use `force`."
        )
