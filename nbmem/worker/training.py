"""Plans a run and trains it. After running out of memory it plans again, and goes on from the last save."""

import dataclasses
import gc
import json
import os
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from nbmem.errors import InputError, RunError
from nbmem.forecast.estimating import Forecast
from nbmem.forecast.tracing import Tracer
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.models.family import load_family
from nbmem.recipe import MEMORY_SETTINGS, Recipe
from nbmem.runs import saves
from nbmem.runs.folder import FORMAT_VERSION, RunFolder, write_whole
from nbmem.runs.resuming import with_frozen_settings
from nbmem.training.data import Data
from nbmem.training.loop import Loop
from nbmem.units import format_bytes
from nbmem.worker.failures import describe_failure

REPLANS, TIGHTER = 3, 0.85


def train_and_report(
    recipe: Recipe, folder: Path, hardware: Hardware, force: bool, should_stop: Callable[[], bool]
) -> str:
    """Ends the folder's events with a status, whatever happens, and returns it."""
    files = RunFolder(folder)
    files.log("worker", pid=os.getpid())
    try:
        status = train(recipe, files, hardware, force, lambda: should_stop() or files.stop_request.exists())
        from nbmem.ui.plots import save_plots

        save_plots(folder)
        files.log("status", status=status)
    except Exception as error:
        traceback.print_exc()
        files.log("status", status=(status := "failed"), **describe_failure(error))
    return status


def train(asked: Recipe, files: RunFolder, hardware: Hardware, force: bool, should_stop: Callable[[], bool]) -> str:
    files.log("phase", doing="Planning", done=0, total=0)
    forecast = _plan(asked, files, hardware, force)
    family, data = forecast.tracer.family, forecast.tracer.data
    write_whole(files.recipe, asked.to_yaml())
    if data.skipped:
        lines = [f"{one.file}: {one.reason}" for one in data.skipped]
        write_whole(files.skipped, "\n".join(lines) + "\n")
        files.log("notice", text=f"Skipped {len(lines):,} of the files, as {files.skipped.name} lists. {lines[0]}")
    for replans in range(REPLANS + 1):
        estimate, plan = forecast.estimate, forecast.plan
        stored = {"version": FORMAT_VERSION, "on_gpu": hardware.is_gpu, "examples": data.fingerprint()}
        stored |= dataclasses.asdict(plan) | {"reasons": estimate.reasons, "estimate": estimate.to_dict()}
        write_whole(files.plan, json.dumps(stored | {"from_data": family.from_data}))
        best_bytes = 2 * forecast.situation.footprint(plan.recipe).result_bytes
        keeps_best = estimate.disk_bytes + best_bytes < 0.8 * hardware.disk_bytes
        budget = Budget.of(asked, hardware)
        gives_way = forecast.situation.gives_way(plan, forecast.tracer.whole(plan))
        try:
            return Loop(
                family, data, plan, budget, files, should_stop, estimate.seconds_per_step, keeps_best, gives_way
            ).run()
        except MemoryError as error:
            raise RunError(f"{error} Raise host_memory, or allow offload=disk.") from None
        except torch.OutOfMemoryError as error:
            cause = ". ".join(str(error).split(". ")[:2]).rstrip(".")
        gc.collect()  # The traceback held the failed step's tensors.
        tighter = int(TIGHTER * min(estimate.limit_bytes, estimate.peak_bytes + estimate.overhead_bytes))
        recipe = with_frozen_settings(asked, plan.recipe).replace(gpu_memory=tighter)
        forecast = dataclasses.replace(forecast, asked=recipe)
        if replans == REPLANS or not forecast.estimate.fits:
            break
        files.log("notice", text=f"{cause}. Going on from the last save, planned for {format_bytes(tighter)}.")
    advice = forecast.advised().advice[1:] or ["Lower batch_size, or train fewer layers."]
    raise RunError(f"{cause}, and no setting left at auto can free enough. {' '.join(advice)}")


def _plan(asked: Recipe, files: RunFolder, hardware: Hardware, force: bool) -> Forecast:
    """Refuses a run that cannot fit before anything is downloaded, if the forecast is sure of it by then."""
    family, data = load_family(asked), Data.read(asked)
    earlier = files.read_plan() if saves.kept(files.saves) else None
    if earlier:
        asked = with_frozen_settings(asked, Recipe(**earlier["recipe"]))
    held = [*files.saves.rglob("*.safetensors"), *files.downloads.glob("*/blobs/*")]
    hardware = dataclasses.replace(hardware, disk_bytes=hardware.disk_bytes + sum(one.stat().st_size for one in held))
    is_fetched = any(family.source.local(name) for name in ("config.json", "model_index.json"))
    if family.source.hub_id and not is_fetched and not asked.random_weights:
        _require_fit(Forecast(asked, Tracer(family, data, hardware), hardware), force)
    data = data.screened(family)
    forecast = Forecast(asked, Tracer(family, data, hardware), hardware)
    if earlier:
        if earlier["examples"] != data.fingerprint():
            raise InputError(
                f"data no longer holds the examples that the run in {files.path} began with. Restore them, or choose "
                f"another folder; `nbmem export {files.path}` gives a model for a new run to start from."
            )
        # Micro-batches reach dropout and BatchNorm, so the earlier choices stay for as long as they fit.
        kept = {name: earlier["recipe"][name] for name in MEMORY_SETTINGS if getattr(asked, name) == "auto"}
        kept.pop("offload", None)
        if (same := dataclasses.replace(forecast, asked=asked.replace(**kept))).estimate.fits:
            return same
    _require_fit(forecast, force)
    return forecast


def _require_fit(forecast: Forecast, force: bool) -> None:
    if not (force or forecast.estimate.fits):
        raise InputError(" ".join([*forecast.advised().advice, "To try anyway, use force."]))
