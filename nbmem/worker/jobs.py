"""The jobs that have an answer."""

import contextlib
import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.files import remove
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family, load_family, write_tiny
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.folder import Extraction, RunFolder, write_record
from nbmem.runs.history import History
from nbmem.runs.record import RunRecord, require_own_export
from nbmem.runs.restoring import checkpoints_in_backup, records_of
from nbmem.training import export as exporting
from nbmem.training.adapter import Adapter
from nbmem.training.loop import open_trainer, with_variants
from nbmem.training.trainer import Trainer
from nbmem.worker.doctor import examine, take_steps
from nbmem.worker.planning import read_plan


@dataclasses.dataclass
class Asker:
    """Whoever waits for the answer."""

    tell: Callable[[str], None] = lambda doing: None
    has_withdrawn: Callable[[], bool] = lambda: False


asker = Asker()
KEPT_TRACERS = 4
_tracers: dict[str, Tracer] = {}
_listed: dict[str, Dataset] = {}
_loaded: dict[tuple[Path, int], Trainer] = {}  # The model that a chat is with, by its checkpoint and that one's time.
_unload = contextlib.ExitStack()


def forecast(recipe: Recipe, hardware: Hardware, listing: str = "") -> Forecast:
    """The panel names each `listing` of the data that it makes. For the same one, the data is not read again."""
    data = _listed.get(listing) or Dataset.read(recipe)
    if listing:
        _listed.clear()
        _listed[listing] = data
    key = json.dumps([recipe.model, recipe.random_weights, recipe.options, hardware.title], default=str)
    tracer = _tracers.pop(key, None)
    if tracer is None or (tracer.data.training, tracer.data.validation) != (data.training, data.validation):
        family = load_family(recipe)
        if recipe.random_weights and data.training:
            family.task.setup(data.training)  # From scratch, the model's shape may follow from the data.
        tracer = Tracer(family, data, hardware, lambda: asker.has_withdrawn())
    _tracers[key] = tracer
    if len(_tracers) > KEPT_TRACERS:
        del _tracers[next(iter(_tracers))]
    return Forecast(recipe, tracer, hardware)


def estimate(recipe: Recipe, hardware: Hardware, advice: str, listing: str = "") -> dict[str, Any]:
    """`advice` is always, if-unfit or never."""
    answer = forecast(recipe, hardware, listing)
    advised = advice == "always" or (advice == "if-unfit" and not answer.estimate.fits)
    return (answer.advised() if advised else answer.estimate).to_dict()


def savings(recipe: Recipe, hardware: Hardware, listing: str = "") -> list[dict[str, Any]]:
    return forecast(recipe, hardware, listing).savings()


def tokenized(recipe: Recipe) -> list[dict[str, Any] | None]:
    """The listings of `data` and of `validation_data`, as the model will see them."""

    def as_seen(listing: Listing) -> dict[str, Any]:
        screened = family.task.preprocess(listing)
        examples = [{name: getattr(one, name) for name in names} for one in screened.examples]
        return dataclasses.asdict(dataclasses.replace(screened, examples=[])) | {"examples": examples}

    family, listings = load_family(recipe), read_data(recipe)
    names = [field.name for field in dataclasses.fields(Example)]
    family.task.setup(listings[0].examples)
    return [as_seen(listing) if listing else None for listing in listings]


def sample(folder: Path, asked: list[str], hardware: Hardware) -> list[dict[str, Any]]:
    files = RunFolder(folder)
    checkpoint = _find_checkpoint(files, "result")
    samples = places.cache_folder(f"samples/{folder.name}") if places.is_read_only(folder) else files.samples
    samples.mkdir(exist_ok=True)
    stem = samples / f"step-{checkpoint.step:06d}-{time.strftime('%Y%m%d-%H%M%S')}"
    with _trying(files, checkpoint, asked, hardware) as (trainer, requests), trainer.evaluating():
        asker.tell("Sampling")
        return [dataclasses.asdict(one) for one in trainer.family.sampler.sample(trainer, requests, stem)]


def chat(folder: Path, conversation: str, hardware: Hardware) -> str:
    """The model stays loaded for the next message. So a worker that chats is asked nothing else."""
    files = RunFolder(folder)
    key = folder, max((one.stat().st_mtime_ns for one in checkpoints.kept(files.saves)), default=0)
    if key not in _loaded:
        _loaded.clear()
        _unload.close()
        _loaded[key], _ = _unload.enter_context(
            _trying(files, _find_checkpoint(files, "result"), [conversation], hardware)
        )
    with (trainer := _loaded[key]).evaluating():
        return trainer.family.sampler.sample(
            trainer, trainer.family.sampler.requests([conversation], []), files.samples
        )[0].text


@contextlib.contextmanager
def _trying(
    files: RunFolder, checkpoint: Checkpoint, asked: list[str], hardware: Hardware
) -> Iterator[tuple[Trainer, list[Example]]]:
    plan, family, data = _reopen(files)
    if not (requests := family.sampler.requests(asked, data.validation)):
        raise InputError("The run's data is gone, so there are no usual samples. Name the files or prompts to try.")
    examples = with_variants(family, requests)
    with _loaded_alone(files, family, plan, examples, checkpoint.result_files, hardware) as trainer:
        yield trainer, requests


def _loaded_alone(
    files: RunFolder, family: Family, plan: Plan, examples: list[Example], saved: list[Path], hardware: Hardware
) -> contextlib.AbstractContextManager[Trainer]:
    budget, run = Budget.of(plan.recipe, hardware), RunRecord(records_of(files).path)
    if run.forecast and run.recipe.engine != "ddp":  # One device must now hold what the ranks shared.
        weight_bytes = run.forecast.parameters * (2 if plan.recipe.compute_precision.endswith("true") else 4)
        plan = dataclasses.replace(plan, offload_bytes=max(0, weight_bytes - budget.device_bytes(0) // 2))
    device = Device(hardware, limit_bytes=budget.enforced_bytes)
    return open_trainer(family, plan, device, examples, lambda *_: None, saved, trains=False)


def export(
    folder: Path, to: str | None, save: str, format: str, rank: int | None = None, hardware: Hardware | None = None
) -> str:
    """With `hardware`, an adapter that is extracted is also validated there."""
    files = RunFolder(folder)
    checkpoint = _find_checkpoint(files, save)
    if not to and places.is_read_only(folder):
        raise InputError(f"{folder} is read-only. Name a new path to export to.")
    target = Path(to) if to else files.export_path(format)
    if not to:
        require_own_export(files, target)
    plan, family, data = _reopen(files)
    exporting.export(family, plan.recipe, checkpoint.result_files, target, format, checkpoint.step, rank)
    if not to and target.is_file():
        files.log("export", file=target.name, step=checkpoint.step)
    if format == "lora" and not plan.recipe.lora:
        remove(target / Extraction.NAME)
        if hardware and data.validation:
            _validate_extracted(files, checkpoint, target, hardware)
    return str(target)


def _validate_extracted(files: RunFolder, checkpoint: Checkpoint, folder: Path, hardware: Hardware) -> None:
    """All three losses are measured now, because the run may not have validated this step, or on this machine."""
    plan, family, data = _reopen(files)
    examples, adapter = data.preprocessed(family).validation, Adapter.read(folder)
    assert adapter

    def loss(recipe: Recipe, saved: list[Path]) -> float:
        with _loaded_alone(
            files, family, dataclasses.replace(plan, recipe=recipe.decided()), examples, saved, hardware
        ) as one:
            return one.validate(examples, scored=False, progress=lambda *_: None).scores["loss"]

    rank = len(next(iter(adapter.factors.values()))[0])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        adapter.write_as_checkpoint(file := Path(scratch, "adapter.safetensors"))
        adapted = plan.recipe.replace(lora=rank, train=[f"{layer}.weight" for layer in adapter.factors])
        losses = loss(plan.recipe, []), loss(plan.recipe, checkpoint.result_files), loss(adapted, [file])
    write_record(Extraction(rank, *losses), folder / Extraction.NAME)


def merge(recipe: Recipe, trained: str, to: str, format: str) -> str:
    family = load_family(recipe)
    family.task.setup(_data_if_any(recipe).training)
    exporting.export(family, recipe, [Path(trained)], Path(to), format)
    return to


def measure(recipe: Recipe, hardware: Hardware) -> int:
    """The peak of a few real steps, with nothing saved."""
    return take_steps(forecast(recipe, hardware).plan, hardware)[1]


def tiny(family: str, folder: Path) -> dict[str, Any]:
    return write_tiny(family, folder).to_dict()


def doctor(hardware: Hardware, check: str | None, folder: Path) -> dict[str, Any]:
    os.environ["NBMEM_CACHE"] = str(folder)  # It leaves nothing behind.
    return examine(hardware, check, folder)


def _find_checkpoint(files: RunFolder, name: str) -> Checkpoint:
    """The backup's stands in for one that is damaged here."""
    if not (kept := checkpoints.kept(files.saves)):
        raise InputError(f"The run in {files.path} has no checkpoint yet. Train it for a step or more.")
    if name == "result":
        name = "best" if History(records_of(files).events).refresh().best_step else "last"
    if name not in (known := [*(str(checkpoints.step_of(one)) for one in kept), "best", "last"]):
        raise InputError(f"No checkpoint of step {name} is kept. Choose from: {', '.join(known)}.")
    if name == "best" and (best := files.saves / checkpoints.BEST).exists():  # Or the last is the best.
        checkpoint = checkpoints.verified(best)
    else:
        folders = kept + checkpoints_in_backup(files)
        checkpoint = checkpoints.newest_whole(
            one for one in folders if name in ("best", "last", str(checkpoints.step_of(one)))
        )
    if not checkpoint:
        raise InputError(f"The checkpoint `{name}` in {files.saves} is damaged. Restore it, or choose another.")
    return checkpoint


def _data_if_any(recipe: Recipe) -> Dataset:
    try:
        return Dataset.read(recipe)
    except InputError:
        return Dataset()  # A trained model should not need its data.


def _reopen(files: RunFolder) -> tuple[Plan, Family, Dataset]:
    stored = records_of(files).read_plan() or {}
    plan = read_plan(stored)
    family = load_family(recipe := plan.recipe)
    data, family.task.from_data = _data_if_any(recipe), stored.get("from_data") or {}
    family.task.setup(data.training)
    alone = recipe.replace(gpus=1, engine="ddp", deepspeed_config=None).decided()
    return dataclasses.replace(plan, recipe=alone), family, data


JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job for job in (estimate, savings, tokenized, sample, chat, export, merge, measure, tiny, doctor)
}
