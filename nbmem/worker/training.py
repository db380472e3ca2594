"""Plans a run and trains it. After running out of memory it plans again, and goes on from the last checkpoint."""

import contextlib
import dataclasses
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nbmem.errors import InputError, RunError
from nbmem.files import disk_problem, remove, write_text_atomically
from nbmem.forecast.forecast import Forecast
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.memory.process_group import ALONE
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.places import is_on_hub
from nbmem.recipe import Recipe, needs_process_group, with_frozen_settings
from nbmem.runs import launcher
from nbmem.runs.backup import Copier, FolderCopier
from nbmem.runs.folder import RunFolder
from nbmem.runs.hub_backup import HubCopier, HubCopy
from nbmem.runs.record import RunRecord
from nbmem.training.loop import Loop
from nbmem.units import format_bytes
from nbmem.worker.failures import describe_failure, gist
from nbmem.worker.planning import as_at_the_start, plan_run, read_plan, write_plan
from nbmem.worker.rendezvous import Rendezvous, is_broken_link
from nbmem.worker.trackers import tracking

REPLANS, TIGHTER = 3, 0.85


def train_and_report(
    recipe: Recipe, folder: Path, hardware: Hardware, force: bool, should_stop: Callable[[], bool]
) -> str:
    """Ends the folder's events with a status, whatever happens, and returns it."""
    files, leads = RunFolder(folder), not launcher.is_follower()

    def report(failure: dict[str, Any]) -> None:
        if leads:
            remove(files.reserve)
            files.log("status", status="failed", **failure)
        else:
            print(failure["error"], file=sys.stderr)

    def is_stopping() -> bool:
        return should_stop() or files.stop_request.exists()

    rendezvous = None
    with contextlib.ExitStack() as until_reported:
        try:
            if leads:
                files.log("worker", pid=os.getpid())
            rendezvous = Rendezvous(report) if needs_process_group(recipe) else None
            if rendezvous and not leads:
                return follow(files, hardware, should_stop, rendezvous)
            if recipe.backup:
                until_reported.enter_context(_copier(files, recipe.backup).copying())
            status = train(recipe, files, hardware, force, is_stopping, rendezvous)
            from nbmem.ui.plots import save_plots

            with contextlib.suppress(OSError):  # A chart is never worth a run.
                save_plots(folder)
            remove(files.reserve)
            files.log("status", status=status)
            return status
        except Exception as error:
            failure = describe_failure(error)
            if not disk_problem(error):
                with contextlib.suppress(OSError):
                    traceback.print_exc()
            with contextlib.suppress(OSError):  # On a disk that has turned read-only, `Run.error` finds the cause.
                report(rendezvous.fail(failure, is_broken_link(error)) if rendezvous else failure)
            return "failed"


def train(
    asked: Recipe,
    files: RunFolder,
    hardware: Hardware,
    force: bool,
    should_stop: Callable[[], bool],
    rendezvous: Rendezvous | None = None,
) -> str:
    files.log("phase", doing="Planning", done=0, total=0)
    forecast = plan_run(asked, files, hardware, force)
    family, data = forecast.tracer.family, forecast.tracer.data
    files.log("planned")
    write_text_atomically(files.recipe, asked.to_yaml())
    for text in data.notices + forecast.disk.on_keeping(forecast.plan):
        files.log("notice", text=text)
    if data.skipped:
        lines = [f"{one.file}: {one.reason}" for one in data.skipped]
        write_text_atomically(files.skipped, "\n".join(lines) + "\n")
        kind = "rows or files" if family.spec.has_tokens else "files"
        files.log("notice", text=f"Skipped {len(lines):,} of the {kind}, as {files.skipped.name} lists. {lines[0]}")
    data = data.on_local_disk(lambda text: files.log("notice", text=text))
    with tracking(forecast.plan.recipe, files):
        for replans in range(REPLANS + 1):
            stored = write_plan(forecast, files)
            if rendezvous:
                rendezvous.announce(stored)
                rendezvous.join(hardware.is_gpu)
            try:
                budget, ranks = Budget.of(asked, hardware), rendezvous.ranks if rendezvous else ALONE
                return _run(Loop(family, data, forecast.plan, budget, files, should_stop, ranks), rendezvous)
            except torch.OutOfMemoryError as error:
                if rendezvous:
                    raise
                cause = gist(error)
            gc.collect()  # The traceback held the failed step's tensors.
            forecast = _tighter(asked, forecast, files)
            if replans == REPLANS or not forecast.estimate.fits:
                break
            budget_text = format_bytes(forecast.estimate.limit_bytes)
            files.log("notice", text=f"{cause}. Going on from the last checkpoint, planned for {budget_text}.")
    advice = forecast.advised().advice[1:] or ["Lower batch_size, or train fewer layers."]
    raise RunError(f"{cause}, and no setting left at auto can free enough. {' '.join(advice)}")


def follow(files: RunFolder, hardware: Hardware, should_stop: Callable[[], bool], rendezvous: Rendezvous) -> str:
    """As any rank but the first: with the leader's plan, and writing nothing to the folder."""
    stored = rendezvous.hear_plan()
    plan = read_plan(stored)
    family = load_family(plan.recipe)
    family.task.from_data = stored["from_data"]
    data = as_at_the_start(Dataset.read(plan.recipe).preprocessed(family), files, stored["examples"])
    if data.fingerprint() != stored["examples"]:
        raise InputError(f"{plan.recipe.data} holds other examples than on rank 0's machine. Make them the same.")
    rendezvous.join(hardware.is_gpu)
    return _run(
        Loop(family, data, plan, Budget.of(plan.recipe, hardware), files, should_stop, rendezvous.ranks), rendezvous
    )


def _copier(files: RunFolder, backup: str) -> Copier:
    return HubCopier(files, HubCopy.at(backup)) if is_on_hub(backup) else FolderCopier(files, RunFolder(backup))


def _run(loop: Loop, rendezvous: Rendezvous | None) -> str:
    try:
        status = loop.run()
    except MemoryError as error:
        raise RunError(f"{error} Raise host_memory, or allow offload=disk.") from None
    if rendezvous:
        rendezvous.leave()
    return status


def _tighter(asked: Recipe, forecast: Forecast, files: RunFolder) -> Forecast:
    estimate, decided = forecast.estimate, RunRecord(files.path).recipe  # With its length as the clock has left it.
    budget_bytes = int(TIGHTER * min(estimate.limit_bytes, estimate.peak_bytes + estimate.overhead_bytes))
    recipe = with_frozen_settings(asked, decided).replace(gpu_memory=budget_bytes)
    return dataclasses.replace(
        forecast, asked=recipe.replace(steps="auto") if "steps" in forecast.plan.timed else recipe
    )
