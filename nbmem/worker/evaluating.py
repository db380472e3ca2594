"""The worker's half of `Run.evaluate`: run the base model and then the result on the same examples.

Nothing is written into the run's folder.
"""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbmem import migrations, places
from nbmem.data.examples import Example, Listing, usable
from nbmem.data.split import leaked
from nbmem.errors import InputError
from nbmem.hardware import Hardware
from nbmem.metrics import METRICS
from nbmem.models.reading import read_data
from nbmem.models.task import Task
from nbmem.questions import Asker
from nbmem.runs.folder import RunFolder
from nbmem.runs.ownership import records_of
from nbmem.runs.stored_plan import StoredPlan
from nbmem.training.general_set import GeneralSet, has_general_inputs
from nbmem.training.loop import with_variants
from nbmem.training.trainer import Trainer
from nbmem.training.validation import validate
from nbmem.units import counted
from nbmem.worker.planning import as_at_the_start
from nbmem.worker.trained import TrainedRun, find_checkpoint

NOBODY = Asker()


def evaluate(
    folder: Path,
    data: str | None,
    metrics: list[str],
    hardware: Hardware,
    needs_outputs: bool = False,
    asker: Asker = NOBODY,
) -> dict[str, Any]:
    """Return each model's tallies, outputs and samples, on `data` or else on the run's own validation examples.

    `metrics` are built-in ones, by default the task's choice. `needs_outputs` is for a function of the user's.
    """
    files = RunFolder(folder)
    checkpoint = find_checkpoint(files, "result")
    trained = TrainedRun(files)
    task, sampler = trained.family.task, trained.family.sampler
    listing = _given_examples(trained, data) if data else _own_examples(trained, files)
    examples = listing.examples
    measures_drift = "drift" in metrics
    if measures_drift and not has_general_inputs(trained.family, trained.recipe):
        raise InputError("Only a pretrained language model, or Whisper with `replay_data`, has a drift to measure.")
    general = GeneralSet.read(records_of(files), trained.data) if measures_drift else None
    names = _metrics_for(task, examples, [name for name in metrics if name != "drift"], needs_outputs)
    requests = [] if any(map(task.label, examples)) else sampler.requests([], examples)
    positions = {example: position for position, example in enumerate(examples)}
    started = time.strftime("%Y%m%d-%H%M%S")

    def measure(trainer: Trainer, side: str, title: str) -> dict[str, Any]:
        def progress(doing: str, done: int = 0, total: int = 0) -> None:
            asker.tell(f"{title}: {doing.lower()} ({done:,} of {total:,})")

        validation = validate(trainer, examples, metrics=names, progress=progress)
        answered = [answer.example for answer in validation.answers]
        samples = []
        if requests:
            asker.tell(f"{title}: sampling")
            with trainer.evaluating():
                stem = places.cache_folder(f"samples/{folder.name}") / f"{started}-{side}"
                samples = sampler.sample(trainer, requests, stem)
        return {
            "tallies": validation.tallies,
            "groups": validation.groups,
            "answers": [answer.to_dict() for answer in validation.answers],
            "order_in_data": sorted(range(len(answered)), key=lambda index: positions[answered[index]]),
            "samples": [dataclasses.asdict(sample) for sample in samples],
        }

    needed = [*examples, *with_variants(trained.family, requests)]
    if general:
        needed += [recording.example for recording in general.held_out if recording.example]
    recipe = trained.recipe_for_many_inputs if data else None
    asker.tell("Loading the base model")
    with trained.loaded([], needed, hardware, recipe) as trainer:
        before = measure(trainer, "before", "The base model")
        if measures_drift:
            general = general or GeneralSet.record(trainer, trained.data, answers=False)  # An older run has none.
            before["drift"] = 0.0
    del trainer  # Or the base model would still be in memory beside the result.
    asker.tell("Loading the result")
    with trained.loaded(checkpoint.result_files, needed, hardware, recipe) as trainer:
        after = measure(trainer, "after", "The result")
        if general:
            after["drift"] = general.drift(trainer)
    return {"metrics": names, "before": before, "after": after, "notices": listing.notices}


def _own_examples(trained: TrainedRun, files: RunFolder) -> Listing:
    """Return the examples that the run validated on. Raise if its data has changed, so that they are not known."""
    if not trained.data.validation:
        raise InputError("The run has no validation examples, or its data is gone. Name the data to evaluate on.")
    records = records_of(files)
    stored = StoredPlan.read(records)
    assert stored
    data = as_at_the_start(trained.data.preprocessed(trained.family), files, stored.fingerprint)
    is_known = migrations.may_be_tokenized_anew(stored.values, trained.family.spec.has_tokens, records.examples)
    if data.is_held_out and data.fingerprint() != stored.fingerprint and not is_known:
        raise InputError(
            "The run's `data` has changed, so what would be held out now may have been trained on. "
            "Restore it, or name the data to evaluate on."
        )
    notices = []
    if not data.is_held_out and stored.validation_fingerprint not in (None, data.validation_fingerprint()):
        notices.append("`validation_data` has changed since the run, so these are not the examples that it scored.")
    return Listing(data.validation, notices=notices + _on_leaks(trained, trained.data.validation))


def _given_examples(trained: TrainedRun, path: str) -> Listing:
    """Read other data as the run would read its `validation_data`."""
    _, listing = read_data(trained.recipe.replace(data=None, validation_data=path))
    assert listing
    on_leaks = _on_leaks(trained, listing.examples)
    listing = usable(trained.family.task.preprocess(listing), path)
    notices = [*on_leaks, *listing.notices]
    if listing.skipped:
        first = listing.skipped[0]
        notices.append(f"The scores leave out {len(listing.skipped):,}. For instance, {first.file} {first.reason}.")
    return Listing(listing.examples, notices=notices)


def _on_leaks(trained: TrainedRun, examples: Sequence[Example]) -> list[str]:
    seen = leaked(examples, trained.data.training)
    if not seen:
        return []
    return [
        f"The run trained on {len(seen):,} of these {counted(len(examples), 'example')}, such as "
        f"{examples[min(seen)].place}. On those, the scores show what was memorized."
    ]


def _metrics_for(task: Task[Any], examples: Sequence[Example], asked: list[str], needs_outputs: bool) -> list[str]:
    """Return the metrics to take. Raise, before any model is loaded, for one that these examples cannot give."""
    suited = task.metrics(examples)
    has_labels = any(map(task.label, examples))
    possible = [*suited, "loss"]
    if has_labels:
        possible += [name for name, metric in METRICS.items() if metric.tally and name not in suited]
    refused = [name for name in asked if name not in possible]
    if needs_outputs and not has_labels:
        refused.append("a function of the label and the output")
    if refused:
        raise InputError(f"This run's examples cannot be scored by {refused[0]}. Choose from: {', '.join(possible)}.")
    if needs_outputs:
        return list(dict.fromkeys([*asked, "exact"]))  # Any metric of the outputs makes the model write them.
    return asked or suited
