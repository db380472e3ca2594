"""The worker's training job: plan the run, train it, and log how it ended.

If the GPU runs out of memory in spite of the forecast, the run is planned again for less, and goes on from its last
checkpoint.
"""

import contextlib
import dataclasses
import gc
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbmem.errors import InputError, RunError
from nbmem.files import disk_problem, remove, write_text_atomically
from nbmem.forecast.forecast import Forecast
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.memory.out_of_memory import is_out_of_memory
from nbmem.memory.process_group import ALONE
from nbmem.models.dataset import Dataset
from nbmem.recipe import Recipe, needs_process_group, with_frozen_settings
from nbmem.runs import launcher
from nbmem.runs.backup import Copier, remote_at
from nbmem.runs.folder import RunFolder
from nbmem.runs.record import RunRecord
from nbmem.runs.stored_plan import StoredPlan
from nbmem.training.loop import Loop
from nbmem.units import format_bytes
from nbmem.worker.failures import describe_failure, gist
from nbmem.worker.planning import as_at_the_start, plan_run, reopen_family, write_plan
from nbmem.worker.rendezvous import Rendezvous, is_broken_link
from nbmem.worker.trackers import tracking

MOST_REPLANS = 3
REPLAN_SHARE = 0.85  # The next plan's budget, as a share of the GPU memory that was forecast for the failed one.


def train_and_report(
    recipe: Recipe, folder: Path, hardware: Hardware, force: bool, should_stop: Callable[[], bool]
) -> str:
    """Train a run, with its backup beside it. Whatever happens, end its events with a status, and return that."""
    files = RunFolder(folder)
    is_main = not launcher.is_follower()

    def report(failure: dict[str, Any]) -> None:
        if is_main:
            remove(files.reserve)  # On a full disk, this makes the room to say so.
            files.log("status", status="failed", **failure)
        else:
            print(failure["error"], file=sys.stderr)

    def is_stopping() -> bool:
        return should_stop() or files.stop_request.exists()

    rendezvous = None
    # The backup ends after the status is logged, so that it holds the status too.
    with contextlib.ExitStack() as backing_up:
        try:
            if is_main:
                files.log("worker", pid=os.getpid())
            if needs_process_group(recipe):
                rendezvous = Rendezvous(report)
            if rendezvous and not is_main:
                return follow(files, hardware, should_stop, rendezvous)
            if recipe.backup_place:
                backing_up.enter_context(Copier(files, remote_at(recipe.backup_place)).copying())
            status = train(recipe, files, hardware, force, is_stopping, rendezvous)
            _save_plots(folder)
            remove(files.reserve)
            files.log("status", status=status)
            return status
        except Exception as error:
            failure = describe_failure(error)
            if not disk_problem(error):
                with contextlib.suppress(OSError):
                    traceback.print_exc()
            if rendezvous:
                failure = rendezvous.fail(failure, is_broken_link(error))
            with contextlib.suppress(OSError):  # On a disk that has turned read-only, `Run.error` finds the cause.
                report(failure)
            return "failed"


def train(
    asked: Recipe,
    files: RunFolder,
    hardware: Hardware,
    force: bool,
    should_stop: Callable[[], bool],
    rendezvous: Rendezvous | None = None,
) -> str:
    """Plan and train a run as its main rank. Return `finished` or `stopped`."""
    files.log("phase", doing="Planning", done=0, total=0)
    forecast = plan_run(asked, files, hardware, force)
    files.log("planned")
    write_text_atomically(files.recipe, asked.to_yaml(files.path))
    _report_on_data(forecast, files)
    family = forecast.tracer.family
    data = forecast.tracer.data.on_local_disk(lambda text: files.log("notice", text=text))
    budget = Budget.of(asked, hardware)

    with tracking(forecast.plan.recipe, files):
        for replans in range(MOST_REPLANS + 1):
            stored = write_plan(forecast, files)
            if rendezvous:
                rendezvous.announce(stored.values)
                rendezvous.join(hardware.is_gpu)
            ranks = rendezvous.ranks if rendezvous else ALONE
            try:
                return _run(Loop(family, data, forecast.plan, budget, files, should_stop, ranks), rendezvous)
            except Exception as error:
                if rendezvous or not is_out_of_memory(error):
                    raise
                cause = gist(error)
            gc.collect()  # The traceback held the failed step's tensors.
            forecast = _planned_for_less(asked, forecast, files)
            if replans == MOST_REPLANS or not forecast.estimate.fits:
                break
            limit = format_bytes(forecast.estimate.limit_bytes)
            files.log("notice", text=f"{cause}. Going on from the last checkpoint, planned for {limit}.")

    # The first piece of advice is the verdict on the smaller budget, which the user never asked for.
    advice = forecast.advised().advice[1:] or ["Lower `batch_size`, or train fewer layers."]
    raise RunError(f"{cause}, and no setting left at auto can free enough. {' '.join(advice)}")


def follow(files: RunFolder, hardware: Hardware, should_stop: Callable[[], bool], rendezvous: Rendezvous) -> str:
    """Train as any rank but the main one: by the main rank's plan, and writing nothing to the folder."""
    stored = StoredPlan(rendezvous.wait_for_plan())
    plan = stored.plan
    family = reopen_family(plan.recipe, stored)
    data = Dataset.read(plan.recipe, data_rules=stored.data_rules).preprocessed(family)
    data = as_at_the_start(data, files, stored.fingerprint)
    if data.fingerprint() != stored.fingerprint:
        raise InputError(f"{plan.recipe.data} holds other examples than on rank 0's machine. Make them the same.")
    rendezvous.join(hardware.is_gpu)
    budget = Budget.of(plan.recipe, hardware)
    return _run(Loop(family, data, plan, budget, files, should_stop, rendezvous.ranks), rendezvous)


def _run(loop: Loop, rendezvous: Rendezvous | None) -> str:
    try:
        status = loop.run()
    except MemoryError as error:
        raise RunError(f"{error} Raise `host_memory`, or allow `offload=disk`.") from None
    if rendezvous:
        rendezvous.leave()
    return status


def _report_on_data(forecast: Forecast, files: RunFolder) -> None:
    """Log how the data was read and how the result will be kept, and list what was skipped."""
    data = forecast.tracer.data
    for text in data.notices + forecast.disk.on_keeping(forecast.plan):
        files.log("notice", text=text)
    if data.skipped:
        lines = [f"{one.file}: {one.reason}" for one in data.skipped]
        write_text_atomically(files.skipped, "\n".join(lines) + "\n")
        kind = "rows or files" if forecast.tracer.family.spec.has_tokens else "files"
        files.log("notice", text=f"Skipped {len(lines):,} of the {kind}, as {files.skipped.name} lists. {lines[0]}")


def _planned_for_less(asked: Recipe, failed: Forecast, files: RunFolder) -> Forecast:
    """Return a forecast for less GPU memory, in which every setting that affects the numbers stays as it was."""
    estimate = failed.estimate
    budget_bytes = int(REPLAN_SHARE * min(estimate.limit_bytes, estimate.peak_bytes + estimate.overhead_bytes))
    decided = RunRecord(files.path).recipe  # From the folder, because the clock may have changed its length.
    recipe = with_frozen_settings(asked, decided).replace(gpu_memory=budget_bytes)
    if "steps" in failed.plan.timed:  # The leaner plan is slower, so fewer steps fit into `max_hours`.
        recipe = recipe.replace(steps="auto")
    return dataclasses.replace(failed, asked=recipe)


def _save_plots(folder: Path) -> None:
    from nbmem.ui.plots import save_plots  # matplotlib takes RAM, which training has now given back.

    with contextlib.suppress(OSError):  # A chart that cannot be written must not fail a run that has trained.
        save_plots(folder)
