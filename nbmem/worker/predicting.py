"""The worker's half of `Run.predict`: run a trained model over many inputs, and write its outputs beside them.

All inputs are checked before the model is loaded. A batch that fails is tried again in halves, down to the one request
that is at fault, so neither a bad input nor a full GPU costs the others. What is done so far is written out from time
to time, under another name, for a session that ends early.
"""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbmem import places, settings
from nbmem.data.cutting import join_texts
from nbmem.data.inputs import Input, InputReader
from nbmem.data.source import Reading
from nbmem.errors import InputError
from nbmem.files import free_name, writing_to
from nbmem.hardware import Hardware
from nbmem.memory.out_of_memory import is_out_of_memory
from nbmem.models.predictor import Prediction, Predictor
from nbmem.questions import Asker
from nbmem.runs import predictions
from nbmem.runs.folder import RunFolder
from nbmem.runs.predictions import Speech
from nbmem.training.loop import with_variants
from nbmem.training.trainer import Trainer
from nbmem.units import counted, format_seconds
from nbmem.worker.trained import TrainedRun, find_checkpoint

NOBODY = Asker()
FIRST_BATCH_SIZE = 16  # Without gradients and an optimizer there is room for more than in training. If not, it halves.
SAVED_EVERY_S = 60
NO_ROOM = "There is not enough GPU memory for it."


@dataclass
class _Job:
    """One input, and how far its prediction is."""

    input: Input
    requests: list[Any] = field(default_factory=list)
    outputs: list[Prediction] = field(default_factory=list)
    error: str = ""

    def row(self, folder: Path) -> dict[str, Any]:
        """Return its row of the table in `folder`."""
        texts = [os.path.relpath(one.file, folder) if one.file else one.text for one in self.outputs]
        prediction = texts[0] if len(texts) == 1 else join_texts(filter(None, texts))
        return predictions.row_of(self.input.cells, None if self.error else prediction, self.error)

    def said(self) -> Iterator[Speech]:
        for clip, output in zip(self.requests, self.outputs, strict=True):
            yield Speech(clip.start_s, clip.start_s + clip.duration_s, output.text)


def input_reader(trained: TrainedRun, predictor: Predictor, reading: Reading) -> InputReader:
    """Return the reader of what this run's model is run on."""
    only_files, options = trained.family.spec.tried_on_files, trained.family.options
    roles = {name: role.lower() for name, role in settings.as_mapping(trained.recipe.columns).items()}
    roles |= {options[f"{role}_column"]: role for role in ("prompt", "answer") if options.get(f"{role}_column")}
    suffixes = predictor.file_suffixes or only_files
    takes_prompts = not (only_files or predictor.edits)
    return InputReader(suffixes, takes_prompts, reading, roles, options.get("image_column"), predictor.edits)


def predict(
    folder: Path,
    inputs: str | list[str],
    to: str | None,
    hardware: Hardware,
    *,
    columns: str | None = None,
    encoding: str | None = None,
    strength: float = 1.0,
    asker: Asker = NOBODY,
) -> dict[str, Any]:
    """Write the predictions for a path's inputs, or for a list. Return the `path`, `rows`, `failed` and `notices`."""
    files = RunFolder(folder)
    checkpoint = find_checkpoint(files, "result")
    trained = TrainedRun(files)
    predictor = trained.family.sampler.predictor(trained.data.to_sample_from)
    target = Path(to) if to else _default_destination(files)
    predictions.check_destination(target)

    reader = input_reader(trained, predictor, Reading(encoding, settings.as_mapping(columns)))
    found = reader.from_list(inputs) if isinstance(inputs, list) else trained.read_inputs(reader, Path(inputs))
    if predictions.is_for_subtitles(target):
        _check_subtitles(target, predictor, found)
    jobs = _prepare(found, predictor, asker)
    with writing_to(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        output = _Output(target, jobs, writes_files=predictor.writes_files)

    asker.tell("Loading the model")
    needed = with_variants(trained.family, [request for job in jobs for request in job.requests])
    recipe = trained.recipe_for_many_inputs
    try:
        with trained.loaded(checkpoint.result_files, needed, hardware, recipe, strength) as trainer:
            if predictor.requests_at_once > 1:
                trainer.batch_size = FIRST_BATCH_SIZE
            _run(trainer, predictor, jobs, output, asker)
        _require_some(jobs)
        with writing_to(target):
            target = output.finish()
    finally:
        output.tidy()
    return {
        "path": str(target),
        "rows": [job.row(target.parent) for job in jobs],
        "failed": [{"input": job.input.place, "error": job.error} for job in jobs if job.error],
        "notices": [*reader.reading.notices(), *_on_cut_off(jobs)],
    }


def _default_destination(files: RunFolder) -> Path:
    is_read_only = places.is_read_only(files.path)
    folder = places.cache_folder(f"samples/{files.path.name}") if is_read_only else files.path
    return free_name(folder / "predictions.csv")


def _check_subtitles(target: Path, predictor: Predictor, inputs: Sequence[Input]) -> None:
    if not predictor.hears_speech:
        raise InputError("This model's predictions go into a table. End `to` in .csv, .tsv or .jsonl.", setting="to")
    recordings = {one.file for one in inputs if one.file}
    if target.suffix and len(recordings) > 1:
        raise InputError(
            f"An SRT file holds one recording, and there are {len(recordings):,}. For a folder with a file for each, "
            f"set `to={target.with_suffix('')}`.",
            setting="to",
        )


def _prepare(inputs: Sequence[Input], predictor: Predictor, asker: Asker) -> list[_Job]:
    """Make each input's requests, or find out why it has none."""
    jobs = []
    progress = _Progress("Reading the inputs", len(inputs), asker)
    for done, one in enumerate(inputs):
        progress.show(done)
        job = _Job(one, error=one.problem)
        if not job.error:
            try:
                job.requests = predictor.requests(one)
            except InputError as error:
                job.error = str(error)
        jobs.append(job)
    _require_some(jobs)
    return jobs


def _require_some(jobs: Sequence[_Job]) -> None:
    if all(job.error for job in jobs):
        lead = f"None of the {len(jobs):,} inputs can be used. For instance: " if len(jobs) > 1 else ""
        raise InputError(lead + jobs[0].error)


def _run(trainer: Trainer, predictor: Predictor, jobs: Sequence[_Job], output: "_Output", asker: Asker) -> None:
    """Give each job its outputs, or an error."""
    work = [(number, request) for number, job in enumerate(jobs) for request in job.requests]

    def attempt(some: Sequence[tuple[int, Any]]) -> str:
        """Return what went wrong, once the failed attempt's tensors have been freed."""
        try:
            with trainer.evaluating():
                outputs = predictor.predict(trainer, [request for _, request in some], output.stem(some[0][0]))
        except InputError as error:
            return str(error)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            trainer.batch_size = max(1, min(trainer.batch_size, len(some)) // 2)
            return NO_ROOM
        for (number, _), one in zip(some, outputs, strict=True):
            jobs[number].outputs.append(one)
        return ""

    def run_or_halve(some: Sequence[tuple[int, Any]]) -> None:
        error = attempt(some)
        if error and len(some) > 1:
            run_or_halve(some[: len(some) // 2])
            run_or_halve(some[len(some) // 2 :])
        elif error:
            jobs[some[0][0]].error = error

    progress = _Progress("Predicting", len(jobs), asker)
    for start in range(0, len(work), predictor.requests_at_once):
        done = work[start][0]
        progress.show(done, share=start / len(work))
        output.keep(done)
        try:
            run_or_halve(work[start : start + predictor.requests_at_once])
        except BaseException:
            output.keep(done, now=True)
            raise


def _on_cut_off(jobs: Sequence[_Job]) -> list[str]:
    cut_off = [job for job in jobs if any(output.is_cut_off for output in job.outputs)]
    if not cut_off:
        return []
    return [f"The model did not end {counted(len(cut_off), 'answer')} by itself, such as for {cut_off[0].input.place}."]


class _Progress:
    """Tells the user how far some work is, a few times a second at most."""

    def __init__(self, doing: str, total: int, asker: Asker) -> None:
        self._doing = doing
        self._total = total
        self._asker = asker
        self._began_s = time.monotonic()
        self._shown_s = -1.0

    def show(self, done: int, share: float = 0.0) -> None:
        elapsed_s = time.monotonic() - self._began_s
        if elapsed_s - self._shown_s < 0.3:
            return
        self._shown_s = elapsed_s
        left = f", {format_seconds(elapsed_s * (1 - share) / share)} left" if share else ""
        self._asker.tell(f"{self._doing} ({done:,} of {self._total:,}{left})")


class _Output:
    """The destination, with the table of what is done so far and the folder of any pictures or sounds beside it."""

    def __init__(self, target: Path, jobs: Sequence[_Job], *, writes_files: bool) -> None:
        self._target = target
        self._jobs = jobs
        self._kept_at_s = time.monotonic()
        self._kept_count = 0
        suffix = ".csv" if predictions.is_for_subtitles(target) else target.suffix
        self._unfinished = free_name(target.with_name(f"{target.stem}-unfinished{suffix}"))
        self._unfinished.touch()  # It shows before any long work that the folder can be written to.
        self._unfinished.unlink()
        self._writes_files = writes_files
        self._folder = free_name(target.with_suffix(""))
        if writes_files:
            self._folder.mkdir()

    def stem(self, index: int) -> Path:
        """Return how the names of the files for a job begin."""
        return self._folder / f"{index + 1:06d}"

    def keep(self, done: int, *, now: bool = False) -> None:
        """Write the first jobs to the unfinished table, if it is time to."""
        if done and (now or time.monotonic() - self._kept_at_s > SAVED_EVERY_S):
            predictions.write_table(self._unfinished, [job.row(self._target.parent) for job in self._jobs[:done]])
            self._kept_at_s = time.monotonic()
            self._kept_count = done

    def finish(self) -> Path:
        """Write every job to the destination, and return that. If a file has taken its name meanwhile, it stays."""
        if self._target.suffix:
            self._target = free_name(self._target)
        if predictions.is_for_subtitles(self._target):
            self._write_subtitles()
        else:
            predictions.write_table(self._target, [job.row(self._target.parent) for job in self._jobs])
        self._kept_count = 0
        return self._target

    def tidy(self) -> None:
        """Remove the unfinished table, unless it holds work that the destination lacks, and a folder left empty."""
        if not self._kept_count:
            self._unfinished.unlink(missing_ok=True)
        if self._writes_files and not any(self._folder.iterdir()):
            self._folder.rmdir()

    def _write_subtitles(self) -> None:
        by_recording: dict[str, list[Speech]] = {}
        for job in self._jobs:
            if not job.error:
                by_recording.setdefault(job.input.file, []).extend(job.said())
        root = Path(os.path.commonpath([Path(job.input.file).parent for job in self._jobs if job.input.file]))
        for recording, said in by_recording.items():
            predictions.write_subtitles(self._target, Path(recording), root, said)
