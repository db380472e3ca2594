"""Forecasts, plans and runs, asked for from a process that never imports torch."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from nbmem import hardware as machines
from nbmem import places, questions, recipe_file
from nbmem.api import checks, client
from nbmem.api.run import Estimate, Run, workers
from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.files import remove, write_text_atomically, writing_to
from nbmem.hardware import Hardware
from nbmem.models import catalog, earlier_runs
from nbmem.models.dataset import read_sides, require_mostly_usable
from nbmem.models.reading import read_data
from nbmem.recipe import Recipe, settings_with
from nbmem.runs import checkpoints, launcher, restoring
from nbmem.runs.cache import note_use
from nbmem.runs.digests import write_digests
from nbmem.runs.folder import RunFolder
from nbmem.runs.ownership import has_progress, records_of
from nbmem.runs.record import has_whole_model, require_own_export
from nbmem.runs.remote import is_backup
from nbmem.runs.restoring import RunFolders
from nbmem.runs.stored_plan import asked_recipe
from nbmem.settings import Trait

RESERVE_BYTES = 2**15  # A run holds a file of this size, and deletes it to log its failure if the disk fills up.
_SAMPLE_FILES_GLOB = "step-[0-9][0-9][0-9][0-9][0-9][0-9]*"

# Forecasts.


def ask_forecaster(job: str, recipe: Recipe, hardware: str = "here", **arguments: Any) -> Any:
    """Check a recipe, and ask the worker that makes forecasts a question about it."""
    places.mount_for(recipe.model, recipe.data, recipe.validation_data)
    machine = machines.find(hardware)
    checks.check_settings(recipe, machine)
    return client.forecaster.ask(job, recipe=recipe, hardware=machine, **arguments)


def estimate(recipe: Recipe, hardware: str = "here") -> Estimate:
    """Forecast a run's memory and time. It needs no weights, and for a catalog model no network."""
    return Estimate.from_dict(ask_forecaster("estimate", recipe, hardware, advice="always"))


def planned(recipe: Recipe, hardware: str = "here") -> Estimate:
    """Return the forecast of a run that fits. Raise, with advice, if it does not."""
    answer = Estimate.from_dict(ask_forecaster("estimate", recipe, hardware, advice="if-unfit"))
    if not answer.fits:
        raise InputError(" ".join(answer.advice))
    return answer


def plan(recipe: Recipe, hardware: str = "here") -> Recipe:
    """Return the recipe with every `auto` decided: the fastest settings that fit."""
    return planned(recipe, hardware).recipe


def listings(recipe: Recipe, all_texts: bool = False) -> tuple[Listing, Listing | None]:
    """Return `data` and `validation_data` as the model will see them. That may download a tokenizer.

    Of tokenized examples, only those that a preview shows have their text, unless `all_texts` is set.
    """
    spec, _ = catalog.find(recipe.model, recipe.random_weights)
    if not spec.has_tokens:
        return read_sides(recipe)
    places.mount_for(recipe.data, recipe.validation_data)
    listing, validation = client.forecaster.ask("tokenized", recipe=recipe, all_texts=all_texts)
    return Listing.from_dict(listing), Listing.from_dict(validation) if validation else None


# Runs.


def train(recipe: Recipe, out: str | os.PathLike, *, force: bool = False) -> Run:
    """Train as `start` does, and show the run until it ends. An interrupt saves and stops it."""
    run = start(recipe, out, force=force).watch()
    if not places.in_notebook():  # There the live view ends with this summary.
        from nbmem.ui.terminal import run_text

        print(run_text(run), file=sys.stderr)
    return run


def resume(folder: str | os.PathLike, *, force: bool = False) -> Run:
    """Go on with a run from its last checkpoint, and show it until it ends."""
    return train(asked_of(folder), folder, force=force)


def start(recipe: Recipe, out: str | os.PathLike, *, force: bool = False) -> Run:
    """Start training in a child process, and return at once. If `out` holds this run already, it goes on from there.

    `force` trains even if the forecast says that the run cannot fit, or if the learning rate looks like a slip.
    """
    if launcher.is_follower():
        raise InputError("Under a launcher, use the command line: `torchrun ... -m nbmem train ...`.")
    if places.is_on_hub(out):
        recipe, out = restoring.named_by_hub_backup(recipe, out)
    places.mount_for(out, recipe.backup, recipe.data, recipe.model)
    recipe = anchored(recipe)
    folders = RunFolders.of(recipe, RunFolder(out))
    recipe = recipe.replace(backup=folders.backup_setting)
    folder = folders.work
    if folder.is_claimed():
        return _attach(recipe, folder, out)

    folders.fetch_records()
    latest = folders.latest  # The run's folder or its backup, whichever has come further.
    folders.check(force)
    resumes = has_progress(latest)
    if recipe.lora and not resumes:
        require_own_export(folder, folder.export_path("lora"), is_new=True)
    client.free_memory()  # Before the free RAM is counted.
    recipe, machine = launcher.as_launched(recipe, machines.find("here", folder.path))
    checks.check_settings(recipe, machine)

    is_trained = resumes and not checks.check_resumable(recipe, latest)
    # Under a launcher the other ranks are waiting for this one, so even a finished run starts its worker.
    is_done = is_trained and folders.has_whole_export and not launcher.launched_ranks()
    if is_done and checks.check_data_of_finished(recipe, latest):
        workers.pop(latest.path, None)  # Or `watch` would raise the error of an earlier, refused start.
        return Run(latest.path)
    try:
        examples = _check_to_go_on(recipe, latest, machine, force) if resumes else _check_to_begin(recipe, force)
    except InputError as error:
        if is_trained and not has_whole_model(latest) and checkpoints.kept(latest.saves):
            advice = f"The run has finished, and `nbmem export {latest.path} --to FOLDER` makes its model all the same."
            raise InputError(f"{error} {advice}", setting=error.setting, choices=error.choices) from None
        raise

    folders.restore()
    job = questions.describe_job("train", recipe=recipe, folder=folder.path, hardware=machine, force=force)
    with begin(recipe, folder, examples) as claim, folder.output.open("ab") as output:
        folders.claim_backup()
        ranks = 1 if launcher.launched_ranks() else recipe.gpus
        # The worker inherits the locked file, so the folder stays claimed for exactly as long as it lives.
        workers[folder.path] = client.spawn(output, output, (claim.fileno(),), job, ranks)
    client.forecaster.close()  # A panel's thread may have started it again meanwhile.
    return Run(folder.path)


def follow(recipe: Recipe, out: str | os.PathLike) -> int:
    """Train as any rank but the main one of the user's own launcher, and return the exit status."""
    recipe, machine = launcher.as_launched(recipe, machines.find("here", out))
    folder = RunFolders.of(recipe, RunFolder(out)).work
    job = questions.describe_job("train", recipe=recipe, folder=folder.path, hardware=machine, force=False)
    worker = client.spawn(sys.stderr, sys.stderr, (), job)
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # The main rank decides what an interrupt means.
            return 0 if worker.wait() == 0 else 1


def asked_of(folder: str | os.PathLike) -> Recipe:
    """Return the recipe that a run was started with, `auto`s included, with its paths as they are now."""
    if places.is_on_hub(folder):
        return asked_of(restoring.records_on_hub(str(folder)).path).replace(backup=str(folder))
    places.mount_for(folder)
    files = RunFolder(folder)
    records = records_of(files)
    Run(records.path)  # This raises if the folder holds no run.
    recipe = asked_recipe(records, files)
    if recipe.backup_place and (is_backup(files) or places.is_read_only(files.path)):
        recipe = recipe.replace(backup=None)  # The folder may be on a machine that cannot reach that backup.
    return recipe.replace(gpus=launcher.launched_ranks() or recipe.gpus)


def begin(recipe: Recipe, folder: RunFolder, examples: Sequence[Example] = ()) -> IO[bytes]:
    """Claim a run's folder and log the start. Return the open file that holds the claim."""
    is_new_folder = not folder.path.exists()
    with writing_to(folder.path), contextlib.ExitStack() as on_failure:
        folder.path.mkdir(parents=True, exist_ok=True)
        claim = on_failure.enter_context(folder.claim())
        on_failure.callback(remove, folder.path if is_new_folder else folder.reserve)
        folder.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # Random, because some disks compress zeros.
        folder.stop_request.unlink(missing_ok=True)
        is_fresh_start = not has_progress(folder)
        folder.log_start(is_fresh_start)
        note_use(folder, None)
        if is_fresh_start:
            _clear_failed_attempt(folder)
            write_text_atomically(folder.recipe, recipe.to_yaml(folder.path))
            if examples:
                write_digests(folder, examples)
        on_failure.pop_all()
    return claim


def _attach(recipe: Recipe, folder: RunFolder, out: str | os.PathLike) -> Run:
    """Return the run that is training in `folder`, if it is the one that `recipe` asks for."""
    if recipe != anchored(Recipe.load(folder.recipe)) or launcher.launched_ranks():
        raise InputError(f"Another run is training in {out}. Stop it first, or choose another folder.")
    return Run(folder.path)


def _check_to_begin(recipe: Recipe, force: bool) -> list[Example]:
    """Raise if a new run would fail or go wrong. Return its examples."""
    catalog.require_one_meaning(recipe.model)
    if not force:
        checks.check_learning_rate(recipe)
    checks.require_packages(recipe)
    checks.require_data(recipe)
    listing, _ = read_data(recipe)
    require_mostly_usable(len(listing.examples), listing.skipped, recipe.max_skipped)
    return listing.examples


def _check_to_go_on(recipe: Recipe, earlier: RunFolder, machine: Hardware, force: bool) -> list[Example]:
    """Raise if the run in `earlier` cannot go on. Return its examples."""
    checks.check_can_go_on(earlier, machine, force)
    require_own_export(earlier, earlier.model)
    checks.require_packages(recipe)
    checks.require_data(recipe)
    return checks.read_for_run(recipe, earlier)


def _clear_failed_attempt(folder: RunFolder) -> None:
    """Delete what an earlier start wrote before it reached a checkpoint."""
    records = folder.plan, folder.skipped, folder.examples, folder.general, folder.reference
    for file in (*records, *folder.samples.glob(_SAMPLE_FILES_GLOB)):
        remove(file)
    checkpoints.delete(folder.saves / checkpoints.BEST)
    checkpoints.make_room(folder.saves, keep_step=0)
    checkpoints.make_room(folder.deltas, keep_step=0)


def anchored(recipe: Recipe) -> Recipe:
    """Return the recipe with absolute paths and parsed options, so that its run can be resumed from any directory."""

    def absolute(name: str, value: str) -> str:
        is_catalog_name = name == "model" and "/" not in value and catalog.look_up(value) is not None
        if is_catalog_name or (name == "backup" and value == "off"):
            return value
        path = Path(value).expanduser().absolute()
        if name == "model" and not catalog.look_up(value) and earlier_runs.is_run(path):
            if recipe.random_weights:
                raise InputError(
                    f"`random_weights` would drop all that the run in {value} has learned. Remove it.",
                    setting="random_weights",
                    choices={"false": "Start from the run's weights"},
                )
            path = earlier_runs.result_of(value, path)
        return os.path.normpath(path) if path.exists() else value  # What is not there may be a name on the Hub.

    spec, _ = catalog.find(recipe.model, recipe.random_weights)
    options = {name: value for name, value in spec.read_options(recipe.options).items() if name in recipe.options}
    values = recipe.to_dict() | {"options": options}
    return Recipe(**recipe_file.with_paths(values, settings_with(Trait.PATH), absolute))
