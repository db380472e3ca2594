"""Makes a run's plan, from its recipe and from what earlier starts decided, and writes it to plan.json."""

import dataclasses
import json
import os
import tempfile
import time
from pathlib import Path

import torch

from nbmem import migrations
from nbmem.data.examples import Skipped
from nbmem.errors import InputError
from nbmem.files import write_text_atomically
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.libraries import installed_version
from nbmem.memory.tensor_files import write_tensors
from nbmem.models.dataset import Dataset, require_mostly_usable
from nbmem.models.family import Family, load_family
from nbmem.recipe import MEMORY_SETTINGS, Recipe, allows, asks_same_length, with_frozen_settings
from nbmem.runs import backup, checkpoints
from nbmem.runs.digests import changed_data_error
from nbmem.runs.folder import FORMAT_VERSION, RunFolder
from nbmem.runs.stored_plan import DATA_RULES, StoredPlan
from nbmem.training.general_set import GeneralSet, require_same_general_data
from nbmem.units import MIB
from nbmem.version import __version__

PROBE_MIB = 64  # The size of the file that is written to time the disk.
RECORDED_LIBRARIES = "torch", "transformers", "diffusers"  # The model card states the versions that trained.


def plan_run(asked: Recipe, files: RunFolder, hardware: Hardware, force: bool) -> Forecast:
    """Read the data and plan the run. Raise if it cannot fit, or if it cannot go on from its earlier starts.

    Nothing large is downloaded. For a model on the Hub, a run that surely cannot fit is refused before anything is.
    """
    earlier = earlier_plan(files)
    if earlier:
        family = reopen_family(asked, earlier)
        asked = _going_on(asked, Recipe.load(files.recipe), earlier.recipe)
    else:
        family = load_family(asked)
    as_read = Dataset.read(asked, data_rules=earlier.data_rules if earlier else DATA_RULES)
    hardware = _with_room_and_speed(hardware, files, asked)

    def forecast_for(data: Dataset) -> Forecast:
        return Forecast(asked, Tracer(family, data, hardware), hardware)

    has_configs = any(family.source.local(name) for name in ("config.json", "model_index.json"))
    if family.source.hub_id and not has_configs and not asked.random_weights:
        _require_fit(forecast_for(as_read), force)

    data = as_read.preprocessed(family)
    if earlier:
        data = as_at_the_start(data, files, earlier.fingerprint)
        _require_same_examples(data, family, files, earlier)
        general = GeneralSet.read(files, data)
        if general:
            require_same_general_data(general.fingerprint, data)
    else:
        _require_mostly_usable(as_read, data, asked.max_skipped)
    del as_read  # A large text would otherwise be in RAM both as read and as tokens.
    if asked.patience and not data.validation:
        raise InputError(
            "`patience` goes by the validation loss, and no example can be held out. Set `validation_data`.",
            setting="validation_data",
        )

    forecast = forecast_for(data)
    if earlier:
        forecast = _with_earlier_choices(forecast, earlier.recipe)
    _require_fit(forecast, force)
    share_left = max(0.0, 1 - checkpoints.last_step(files.saves) / forecast.plan.recipe.steps)
    backup.require_backup_decision(asked, files, share_left * forecast.estimate.total_seconds)
    return forecast


def earlier_plan(files: RunFolder) -> StoredPlan | None:
    """Return the plan that this start must go on with. Return None if no earlier start reached a checkpoint."""
    return StoredPlan.read(files) if checkpoints.kept(files.saves) else None


def reopen_family(recipe: Recipe, stored: StoredPlan) -> Family:
    """Build the family of a stored run: on the base that it began from, with what its task derived then."""
    family = load_family(recipe, pin=stored.pin)
    family.task.from_data = stored.task_state
    return family


def write_plan(forecast: Forecast, files: RunFolder) -> StoredPlan:
    """Write plan.json, and return its content."""
    family = forecast.tracer.family
    data = forecast.tracer.data
    values = {
        "version": FORMAT_VERSION,
        **forecast.plan.to_dict(),
        "on_gpu": forecast.hardware.is_gpu,
        "reasons": forecast.estimate.reasons,
        "estimate": forecast.estimate.to_dict(),
        "base": family.pin().to_dict(),
        "libraries": {"nbmem": __version__} | {name: installed_version(name) for name in RECORDED_LIBRARIES},
        "data_rules": data.data_rules,
        "examples": data.fingerprint(),
        "validation_examples": data.validation_fingerprint(),
        "validation_sources": data.validation_source_fingerprint(),
        "from_data": family.task.from_data,
        "chats": family.sampler.chats,
        "reads_pictures": family.sampler.reads_pictures,
    }
    write_text_atomically(files.plan, json.dumps(values))
    return StoredPlan(values)


def _require_fit(forecast: Forecast, force: bool) -> None:
    if not (force or forecast.estimate.fits):
        raise InputError(" ".join([*forecast.advised().advice, "To try anyway, use `force`."]))


def _require_mostly_usable(as_read: Dataset, preprocessed: Dataset, max_skipped: float) -> None:
    """Raise if the reader and the model together skip too much. It counts examples as the user's files list them."""
    # An example that is repeated is the same object each time, so it counts once.
    without_repeats = {id(example) for example in as_read.training + as_read.validation if not example.is_prior}
    skipped_by_model = len(preprocessed.skipped) - len(as_read.skipped)
    require_mostly_usable(max(0, len(without_repeats) - skipped_by_model), preprocessed.skipped, max_skipped)


def _with_room_and_speed(hardware: Hardware, files: RunFolder, asked: Recipe) -> Hardware:
    """Return the machine, with what this run holds of the disk counted as free, and with that disk's speed."""
    # An unfinished download is never resumed, so it only takes room.
    downloaded = [blob for blob in files.downloads.glob("*/blobs/*") if blob.suffix != ".incomplete"]
    held_bytes = sum(file.stat().st_size for file in [*files.saves.rglob("*.safetensors"), *downloaded])
    hardware = dataclasses.replace(hardware, disk_bytes=hardware.disk_bytes + held_bytes)
    if asked.max_hours or asked.session_hours:
        # The last checkpoint may be the only one, so its time must be known beforehand.
        hardware = dataclasses.replace(hardware, disk_bytes_per_s=_saving_bytes_per_s(files))
    return hardware


def _saving_bytes_per_s(files: RunFolder) -> float:
    """Time the writing of a small checkpoint of noise into the run's folder."""
    started_s = time.monotonic()
    noise = torch.frombuffer(bytearray(os.urandom(MIB)), dtype=torch.uint8)
    with tempfile.TemporaryDirectory(dir=files.path, prefix=".nbmem-") as folder:
        specs = {str(index): (noise.dtype, noise.shape) for index in range(PROBE_MIB)}
        write_tensors(Path(folder, "probe"), specs, lambda _: noise)
    return PROBE_MIB * MIB / (time.monotonic() - started_s)


# Going on with an earlier start.


def _going_on(asked: Recipe, before: Recipe, decided: Recipe) -> Recipe:
    """Return `asked` with what the earlier start decided. A run sized to `max_hours` keeps its length by default."""
    frozen = with_frozen_settings(asked, decided)
    if not asked.max_hours:
        return frozen
    if asks_same_length(asked, before, decided):
        return frozen.replace(steps=decided.steps, epochs=None)
    return frozen.replace(steps=asked.steps)


def _with_earlier_choices(forecast: Forecast, earlier: Recipe) -> Forecast:
    """Keep the memory settings that the planner chose before, if they still fit.

    The size of a micro-batch affects dropout and BatchNorm, so other choices would change the run's numbers.
    """
    asked = forecast.asked
    choices = {name: getattr(earlier, name) for name in MEMORY_SETTINGS if getattr(asked, name) == "auto"}
    choices.pop("offload", None)  # It changes no number, and this machine may need more of it, or less.
    if earlier.gpus != asked.gpus or not allows(asked, **choices):
        return forecast
    same = dataclasses.replace(forecast, asked=asked.replace(**choices))
    return same if same.estimate.fits else forecast


def as_at_the_start(data: Dataset, files: RunFolder, fingerprint: str) -> Dataset:
    """Leave out the files that the run skipped when it began, and that a later release could use."""
    if data.fingerprint() == fingerprint:
        return data
    names = migrations.names_skipped_at_the_start(files.skipped)
    left_out = {str(file) for file in data.files() if file.name in names}
    return dataclasses.replace(
        data,
        training=[example for example in data.training if example.file not in left_out],
        validation=[example for example in data.validation if example.file not in left_out],
        skipped=data.skipped + [Skipped(file, "was skipped when the run began") for file in sorted(left_out)],
    )


def _require_same_examples(data: Dataset, family: Family, files: RunFolder, earlier: StoredPlan) -> None:
    """Raise unless the run trains and validates on what it began with. Its scores would not compare otherwise."""
    recorded = earlier.validation_fingerprint  # Where there is none, `api.checks` has compared the paths' names.
    if recorded and not data.is_held_out and data.validation_fingerprint() != recorded:
        raise changed_data_error(files, "the scores before and after would be of different ones", "validation_data")
    if data.fingerprint() == earlier.fingerprint:
        return
    if migrations.may_be_tokenized_anew(earlier.values, family.spec.has_tokens, files.examples):
        files.log("new validation")
        return
    raise changed_data_error(files, "their names, texts or order differ")
