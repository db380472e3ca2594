"""Forecasts and runs, asked for from a process that never imports torch."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from nbmem import hardware as machines
from nbmem import places
from nbmem.api import checks, client
from nbmem.api.run import Estimate, Run, workers
from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.files import remove, write_text_atomically, writing_to
from nbmem.hardware import Hardware
from nbmem.models import catalog
from nbmem.models.reading import read_data
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.runs import checkpoints, launcher
from nbmem.runs.backup import Claim
from nbmem.runs.cache import note_use
from nbmem.runs.digests import write_digests
from nbmem.runs.folder import RunFolder
from nbmem.runs.hub_backup import HubCopy
from nbmem.runs.record import has_whole_model, require_own_export
from nbmem.runs.restoring import RunFolders, has_progress, records_of, work_for_hub
from nbmem.settings import Trait

RESERVE_BYTES = 2**15


def ask_forecaster(job: str, recipe: Recipe, hardware: str = "here", **arguments: Any) -> Any:
    places.mount_for(recipe.model, recipe.data, recipe.validation_data)
    machine = machines.find(hardware)
    checks.check_settings(recipe, machine)
    return client.forecaster.ask(job, recipe=recipe, hardware=machine, **arguments)


def estimate(recipe: Recipe, hardware: str = "here") -> Estimate:
    """Forecasts the whole run, with no weights, and for a catalog name no network."""
    return Estimate.from_dict(ask_forecaster("estimate", recipe, hardware, advice="always"))


def planned(recipe: Recipe, hardware: str = "here") -> Estimate:
    answer = Estimate.from_dict(ask_forecaster("estimate", recipe, hardware, advice="if-unfit"))
    if not answer.fits:
        raise InputError(" ".join(answer.advice))
    return answer


def plan(recipe: Recipe, hardware: str = "here") -> Recipe:
    """The recipe with every `auto` decided: the fastest settings that fit."""
    return planned(recipe, hardware).recipe


def listings(recipe: Recipe) -> tuple[Listing, Listing | None]:
    """`data` and `validation_data` as the model will see them. For a language model, that downloads its tokenizer."""
    read = read_data(recipe)
    if not catalog.find(recipe.model, recipe.random_weights)[0].has_tokens:
        return read
    listing, held = client.forecaster.ask("tokenized", recipe=recipe)
    return Listing.from_dict(listing), held and Listing.from_dict(held)


def start(recipe: Recipe, out: str | os.PathLike, *, force: bool = False) -> Run:
    """Starts training in a child process, and returns. If `out` holds this run already, it goes on from there.

    `force` trains even if the forecast says that the run cannot fit, or if the learning rate looks like a slip.
    """
    if launcher.is_follower():
        raise InputError("Under a launcher, use the command line: `torchrun ... -m nbmem train ...`.")
    if places.is_on_hub(out):
        if recipe.backup and not (
            places.is_on_hub(recipe.backup) and HubCopy.at(recipe.backup) == HubCopy.at(str(out))
        ):
            raise InputError(f"{out} is on the Hub, so it is the backup. Leave backup unset.")
        recipe, out = recipe.replace(backup=out), work_for_hub(str(out)).path
    places.mount_for(out, recipe.backup, recipe.data, recipe.model)
    recipe = _anchored(recipe)
    folders = RunFolders.of(recipe, RunFolder(out))
    recipe, folder = recipe.replace(backup=folders.backup_place), folders.work
    if folder.is_claimed():
        if recipe != _anchored(Recipe.load(folder.recipe)) or launcher.launched_ranks():
            raise InputError(f"Another run is training in {out}. Stop it first, or choose another folder.")
        return Run(folder.path)
    if folders.hub:
        folders.hub.fetch_records()
    latest = folders.latest
    folders.check(force)
    if recipe.lora and not has_progress(latest):
        require_own_export(folder, folder.export_path("lora"), is_new=True)
    client.free_memory()  # Before the free RAM is counted.
    recipe, machine = launcher.as_launched(recipe, machines.find("here", folder.path))
    checks.check_settings(recipe, machine)
    resumes = has_progress(latest)
    is_trained = resumes and not checks.check_resumable(recipe, latest)
    # A launcher's other ranks are waiting for this one, so it goes through with them.
    is_done = is_trained and folders.has_whole_export and not launcher.launched_ranks()
    if is_done and checks.check_data_of_finished(recipe, latest):
        workers.pop(latest.path, None)  # Whatever the last one refused is not asked for now.
        return Run(latest.path)
    try:
        examples = _checked_examples(recipe, latest if resumes else None, machine, force)
    except InputError as error:
        if is_trained and not has_whole_model(latest) and checkpoints.kept(latest.saves):
            advice = f"The run has finished, and `nbmem export {latest.path} --to FOLDER` makes its model all the same."
            raise InputError(f"{error} {advice}") from None
        raise
    if folders.hub:
        folders.hub.create()
    folders.restore()
    job = client.describe_job("train", recipe=recipe, folder=folder.path, hardware=machine, force=force)
    with begin(recipe, folder, examples) as claim, folder.output.open("ab") as output:
        if folders.backup:
            with writing_to(folders.backup.path):
                Claim.make(folder, folders.backup)
        if folders.hub:
            folders.hub.claim(folder)
        ranks = 1 if launcher.launched_ranks() else recipe.gpus
        workers[folder.path] = client.spawn(output, output, (claim.fileno(),), job, ranks)
    client.forecaster.close()  # A panel's thread may have started it again meanwhile.
    return Run(folder.path)


def _checked_examples(recipe: Recipe, earlier: RunFolder | None, machine: Hardware, force: bool) -> list[Example]:
    if earlier:
        checks.check_can_go_on(earlier, machine, force)
        require_own_export(earlier, earlier.model)
    elif not force:
        checks.check_learning_rate(recipe)
    checks.require_packages(recipe)
    checks.require_data(recipe)
    examples = read_data(recipe)[0].examples
    if earlier:
        checks.check_same_data(examples, earlier)
    return examples


def follow(recipe: Recipe, out: str | os.PathLike) -> int:
    """Trains as any but the first rank of the user's own launcher, and returns the exit status."""
    recipe, machine = launcher.as_launched(recipe, machines.find("here", out))
    folder = RunFolders.of(recipe, RunFolder(out)).work
    job = client.describe_job("train", recipe=recipe, folder=folder.path, hardware=machine, force=False)
    worker = client.spawn(sys.stderr, sys.stderr, job=job)
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # The first rank decides what it means.
            return int(worker.wait() != 0)


def train(recipe: Recipe, out: str | os.PathLike, *, force: bool = False) -> Run:
    """As `start`, and then shows the run until it ends. An interrupt saves and stops it."""
    return start(recipe, out, force=force).watch()


def resume(folder: str | os.PathLike, *, force: bool = False) -> Run:
    """Goes on with a run from its last checkpoint, and shows it until it ends."""
    return train(asked_of(folder), folder, force=force)


def asked_of(folder: str | os.PathLike) -> Recipe:
    """The recipe that a run was started with, `auto`s included."""
    if places.is_on_hub(folder):
        (copy := HubCopy.at(str(folder))).fetch_records()
        if not copy.mirror.recipe.exists():
            raise InputError(f"{copy} holds no checkpoint of a run. Check the name, and that your token can read it.")
        return asked_of(copy.mirror.path).replace(backup=str(copy))
    places.mount_for(folder)
    recipe = Recipe.load(RunFolder(Run(records_of(RunFolder(folder)).path).folder).recipe)
    if Claim.read(RunFolder(folder)) or places.is_read_only(RunFolder(folder).path):
        recipe = recipe.replace(backup=None)  # The folder may have come far from where its backup was.
    return recipe.replace(gpus=launcher.launched_ranks() or recipe.gpus)


def begin(recipe: Recipe, folder: RunFolder, examples: Sequence[Example] = ()) -> IO[bytes]:
    """Claims the folder and notes the start. Returns the claim."""
    is_new = not folder.path.exists()
    with writing_to(folder.path), contextlib.ExitStack() as on_failure:
        folder.path.mkdir(parents=True, exist_ok=True)
        claim = on_failure.enter_context(folder.claim())
        on_failure.callback(remove, folder.path if is_new else folder.reserve)
        folder.reserve.write_bytes(os.urandom(RESERVE_BYTES))  # Some disks keep zeros in no room at all.
        folder.stop_request.unlink(missing_ok=True)
        anew = not has_progress(folder)
        folder.log_start(anew)
        note_use(folder, None)
        if anew:
            attempt = [folder.plan, folder.skipped, folder.examples, *folder.samples.glob("step-*")]
            for stale in (
                *attempt,
                folder.saves / checkpoints.BEST,
                folder.deltas,
                *checkpoints.unfinished(folder.saves),
            ):
                remove(stale)
            write_text_atomically(folder.recipe, recipe.to_yaml())
            if examples:
                write_digests(folder, examples)
        on_failure.pop_all()
    return claim


def _anchored(recipe: Recipe) -> Recipe:
    """With absolute paths, so that the run can be resumed from any directory."""
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    options = {name: value for name, value in family.read_options(recipe.options).items() if name in recipe.options}
    values, found = recipe.to_dict() | options, {}
    for name in settings_with(Trait.PATH, SETTINGS | dict(family.options)):
        is_listed = name == "model" and recipe.model.lower() in catalog.models()
        if values.get(name) and not is_listed and (path := Path(values[name]).expanduser().absolute()).exists():
            found[name] = os.path.normpath(path)  # What is not there may be a name on the Hub.
    options |= {name: found.pop(name) for name in options.keys() & found.keys()}
    return recipe.replace(**found, options=options)
