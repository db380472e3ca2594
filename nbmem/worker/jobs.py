"""The questions that the worker answers. Each is a function whose arguments and result travel as JSON."""

import contextlib
import dataclasses
import inspect
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.data.examples import Example, Listing
from nbmem.data.source import Reading
from nbmem.errors import InputError
from nbmem.files import remove
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.models.dataset import Dataset, read_sides
from nbmem.models.family import load_family, write_tiny
from nbmem.questions import Asker
from nbmem.recipe import Recipe
from nbmem.runs import checkpoints
from nbmem.runs.checkpoints import Checkpoint
from nbmem.runs.folder import Extraction, RunFolder, write_record
from nbmem.runs.record import require_own_export
from nbmem.training import export as exporting
from nbmem.training.adapter_files import read_adapter
from nbmem.training.formats import default_file_name
from nbmem.training.loop import with_variants
from nbmem.training.trainer import Trainer
from nbmem.ui.terminal import shown_indices
from nbmem.worker.doctor import examine, take_steps
from nbmem.worker.evaluating import evaluate
from nbmem.worker.predicting import input_reader, predict
from nbmem.worker.trained import TrainedRun, data_if_any, find_checkpoint

KEPT_TRACERS = 4
NOBODY = Asker()  # For a direct call: it drops progress, and never withdraws the question.

# What a worker keeps between questions.
_tracers: dict[str, Tracer] = {}  # With their dry runs, by model and machine, the most recently used last.
_listed: dict[str, Dataset] = {}  # The data of the latest forecast, by the panel's name for that reading of it.
_chatting: dict[
    tuple[Path, int, float], Trainer
] = {}  # A chat's model, by its run, its checkpoint's time and strength.
_end_chat = contextlib.ExitStack()  # Closing it unloads that model.


def run(name: str, arguments: dict[str, Any], asker: Asker) -> Any:
    """Answer one question. A job that takes an `asker` is given it."""
    job = JOBS[name]
    if "asker" in inspect.signature(job).parameters:
        return job(**arguments, asker=asker)
    return job(**arguments)


# Before a run.


def forecast(recipe: Recipe, hardware: Hardware, listing: str = "", asker: Asker = NOBODY) -> Forecast:
    """Return a forecast that reuses the dry runs of earlier ones.

    `listing` is the panel's name for one reading of the data. While that is the same, the data is not read again.
    """
    data = _listed.get(listing)
    if data is None:
        _listed.clear()  # Before reading, so that two large texts are never in RAM together.
        data = Dataset.read(recipe)
    if listing:
        _listed[listing] = data
    key = json.dumps(
        [recipe.model, recipe.random_weights, recipe.objective, recipe.options, hardware.title], default=str
    )
    tracer = _tracers.pop(key, None)
    if tracer is None or tracer.data != data or not tracer.family.task.is_configured_for(recipe):
        family = load_family(recipe)
        if recipe.random_weights and data.training:
            family.task.setup(data.training)  # From scratch, the model's shape may follow from the data.
        tracer = Tracer(family, data, hardware, asker.has_withdrawn)
    _tracers[key] = tracer
    if len(_tracers) > KEPT_TRACERS:
        least_recent = next(iter(_tracers))
        del _tracers[least_recent]
    return Forecast(recipe, tracer, hardware)


def estimate(
    recipe: Recipe, hardware: Hardware, advice: str, listing: str = "", asker: Asker = NOBODY
) -> dict[str, Any]:
    """Return an `Estimate`. Advice can take longer than the rest, so `advice` is `always`, `if-unfit` or `never`."""
    answer = forecast(recipe, hardware, listing, asker)
    if advice == "always" or (advice == "if-unfit" and not answer.estimate.fits):
        return answer.advised().to_dict()
    return answer.estimate.to_dict()


def savings(recipe: Recipe, hardware: Hardware, listing: str = "", asker: Asker = NOBODY) -> list[dict[str, Any]]:
    """Return what each technique that is not in use yet would save."""
    return forecast(recipe, hardware, listing, asker).savings()


def tokenized(recipe: Recipe, all_texts: bool = True) -> list[dict[str, Any] | None]:
    """Return the listings of `data` and of `validation_data`, as the model will see them.

    Without `all_texts`, only the examples that a preview shows have their text. The others have only their counts.
    """
    task = load_family(recipe).task
    listing, validation = read_sides(recipe)
    task.setup(listing.examples)
    listing = task.preprocess(listing)
    if validation:
        validation = task.preprocess(validation)
    return [_as_previews(one, all_texts).to_dict() if one else None for one in (listing, validation)]


def _as_previews(listing: Listing, all_texts: bool) -> Listing:
    if all_texts:
        return listing
    examples: list[Any] = listing.examples
    shown = set(shown_indices(len(examples)))
    previews = [example.preview(with_text=index in shown) for index, example in enumerate(examples)]
    return dataclasses.replace(listing, examples=previews)


def measure(recipe: Recipe, hardware: Hardware) -> int:
    """Return the peak bytes of a few real steps. Nothing is saved."""
    return take_steps(forecast(recipe, hardware).plan, hardware)[1]


def tiny(family: str, folder: Path) -> dict[str, Any]:
    """Write a family's tiny model with a little data, and return the recipe that trains it."""
    return write_tiny(family, folder).to_dict()


def doctor(hardware: Hardware, check: str | None, folder: Path) -> dict[str, Any]:
    """Run one of `nbmem doctor`'s checks, or with none measure the machine."""
    os.environ["NBMEM_CACHE"] = str(folder)  # So that it leaves nothing behind.
    return examine(hardware, check, folder)


# Trying a trained model.


def sample(
    folder: Path, asked: list[str], hardware: Hardware, strength: float = 1.0, asker: Asker = NOBODY
) -> list[dict[str, Any]]:
    """Return the samples of a run's result for these files or prompts."""
    files = RunFolder(folder)
    checkpoint = find_checkpoint(files, "result")
    samples = places.cache_folder(f"samples/{folder.name}") if places.is_read_only(folder) else files.samples
    samples.mkdir(exist_ok=True)
    stem = samples / f"step-{checkpoint.step:06d}-{time.strftime('%Y%m%d-%H%M%S')}"
    with _ready_to_sample(files, checkpoint, asked, hardware, strength) as (trainer, requests), trainer.evaluating():
        asker.tell("Sampling")
        return [dataclasses.asdict(one) for one in trainer.family.sampler.sample(trainer, requests, stem)]


def chat(folder: Path, conversation: str, hardware: Hardware, strength: float = 1.0) -> str:
    """Return the next answer in a conversation. The model stays loaded, so ask this worker nothing else."""
    files = RunFolder(folder)
    saved_at_ns = max((one.stat().st_mtime_ns for one in checkpoints.kept(files.saves)), default=0)
    key = folder, saved_at_ns, strength
    if key not in _chatting:
        _chatting.clear()
        _end_chat.close()
        ready = _ready_to_sample(files, find_checkpoint(files, "result"), [conversation], hardware, strength)
        _chatting[key], _ = _end_chat.enter_context(ready)
    trainer = _chatting[key]
    sampler = trainer.family.sampler
    with trainer.evaluating():
        return sampler.sample(trainer, sampler.requests([conversation], []), files.samples)[0].text


@contextlib.contextmanager
def _ready_to_sample(
    files: RunFolder, checkpoint: Checkpoint, asked: list[str], hardware: Hardware, strength: float
) -> Iterator[tuple[Trainer, list[Example]]]:
    trained = TrainedRun(files)
    requests = _requests(trained, asked)
    if not requests:
        raise InputError("The run's data is gone, so there are no default samples. Name the files or prompts to try.")
    needed = with_variants(trained.family, requests)
    with trained.loaded(checkpoint.result_files, needed, hardware, strength=strength) as trainer:
        yield trainer, requests


def _requests(trained: TrainedRun, asked: list[str]) -> list[Example]:
    """Return the requests for the user's files or prompts, with those that a file of prompts holds in its place."""
    sampler, examples = trained.family.sampler, trained.data.to_sample_from
    predictor = sampler.predictor(examples)
    reader = input_reader(trained, predictor, Reading())
    if not any(map(reader.names_inputs, asked)):
        return sampler.requests(asked, examples)
    requests = []
    for text in asked:
        if not reader.names_inputs(text):
            requests += sampler.requests([text], examples)
            continue
        for one in trained.read_inputs(reader, Path(text).expanduser().absolute()):
            if one.problem:
                raise InputError(f"{one.problem} Mend it, or use `nbmem predict`, which goes on with the rest.")
            requests += predictor.requests(one)
    return requests


# Exporting.


def export(
    folder: Path,
    to: str | None,
    save: str,
    format: str,
    rank: int | None = None,
    hardware: Hardware | None = None,
    strength: float = 1.0,
    asker: Asker = NOBODY,
) -> str:
    """Export a run's checkpoint, and return the path. With `hardware`, an extracted adapter is also validated."""
    files = RunFolder(folder)
    checkpoint = find_checkpoint(files, save)
    if to:
        target = Path(to)
    elif places.is_read_only(folder):
        raise InputError(f"{folder} is read-only. Name a new path to export to.")
    else:
        target = files.path / default_file_name(format, strength)
        require_own_export(files, target)

    trained = TrainedRun(files)
    saved = checkpoint.result_files
    written = exporting.export(
        trained.family, trained.recipe, saved, target, format, checkpoint.step, rank, strength, asker.tell
    )
    if not to and target.is_file():  # One file has no manifest beside it, so this event marks it as nbmem's own.
        files.log("export", file=target.name, step=checkpoint.step)
    if format == "lora" and not trained.recipe.lora:
        remove(target / Extraction.NAME)  # It would describe an earlier adapter.
        if hardware and trained.data.validation:
            _validate_extracted(trained, checkpoint, target, hardware)
    return str(written)


def _validate_extracted(trained: TrainedRun, checkpoint: Checkpoint, folder: Path, hardware: Hardware) -> None:
    """Write, beside an extracted adapter, the validation losses of the base, the full fine-tune and the adapter.

    All three are measured now, because the run may not have validated this step, or not on this machine.
    """
    examples = trained.data.preprocessed(trained.family).validation
    adapter = read_adapter(folder)
    assert adapter

    def loss(saved: list[Path], recipe: Recipe | None = None) -> float:
        with trained.loaded(saved, examples, hardware, recipe) as trainer:
            return trainer.validate(examples, scored=False, progress=lambda *_: None).scores["loss"]

    with_adapter = trained.recipe.replace(lora=adapter.rank, train=[f"{layer}.weight" for layer in adapter.factors])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        adapter_file = Path(scratch, "adapter.safetensors")
        adapter.write_as_checkpoint(adapter_file)
        extraction = Extraction(
            adapter.rank,
            base_loss=loss([]),
            trained_loss=loss(checkpoint.result_files),
            adapter_loss=loss([adapter_file], with_adapter),
        )
    write_record(extraction, folder / Extraction.NAME)


def merge(recipe: Recipe, trained: str, to: str, format: str, strength: float = 1.0, asker: Asker = NOBODY) -> str:
    """Put exported tensors, a delta or an adapter back into the recipe's model, and write that to `to`."""
    family = exporting.family_to_merge(recipe, Path(trained))
    family.task.setup(data_if_any(recipe).training)
    saved = [Path(trained)]
    return str(exporting.export(family, recipe, saved, Path(to), format, strength=strength, notify=asker.tell))


JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job
    for job in (estimate, savings, tokenized, measure, tiny, doctor, evaluate, sample, predict, chat, export, merge)
}
