"""A run's plan: made from its recipe and from what earlier starts decided, and kept in plan.json."""

import dataclasses
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from nbmem.data.examples import Skipped
from nbmem.errors import InputError
from nbmem.files import write_text_atomically
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.memory.tensor_files import write_tensors
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.recipe import MEMORY_SETTINGS, Recipe, allows, asks_same_length, with_frozen_settings
from nbmem.run_plan import Plan
from nbmem.runs import checkpoints
from nbmem.runs.digests import changed_data_error
from nbmem.runs.estimate import stored_fields
from nbmem.runs.folder import FORMAT_VERSION, RunFolder
from nbmem.units import MIB

PROBE_MIB = 64


def plan_run(asked: Recipe, files: RunFolder, hardware: Hardware, force: bool) -> Forecast:
    """Refuses a run that cannot fit before anything is downloaded, if the forecast is sure of it by then."""
    family, data = load_family(asked), Dataset.read(asked)
    earlier = files.read_plan() if checkpoints.kept(files.saves) else None
    if earlier:
        asked = _going_on(asked, Recipe.load(files.recipe), Recipe(**earlier["recipe"]))
        family.task.from_data = earlier.get("from_data") or {}  # None would be a new run's.
    downloaded = [blob for blob in files.downloads.glob("*/blobs/*") if blob.suffix != ".incomplete"]  # Never resumed.
    held = [*files.saves.rglob("*.safetensors"), *downloaded]
    hardware = dataclasses.replace(hardware, disk_bytes=hardware.disk_bytes + sum(one.stat().st_size for one in held))
    if asked.max_hours:
        hardware = dataclasses.replace(hardware, disk_bytes_per_s=_saving_bytes_per_s(files))
    is_fetched = any(family.source.local(name) for name in ("config.json", "model_index.json"))
    if family.source.hub_id and not is_fetched and not asked.random_weights:
        _require_fit(Forecast(asked, Tracer(family, data, hardware), hardware), force)
    data = data.preprocessed(family)
    if earlier and (data := as_at_the_start(data, files, earlier["examples"])).fingerprint() != earlier["examples"]:
        raise changed_data_error(files, "their names, texts or order differ")
    forecast = Forecast(asked, Tracer(family, data, hardware), hardware)
    if earlier:
        # Micro-batches reach dropout and BatchNorm, so the earlier choices stay for as long as they fit.
        then = Recipe(**earlier["recipe"])
        kept = {name: getattr(then, name) for name in MEMORY_SETTINGS if getattr(asked, name) == "auto"}
        kept.pop("offload", None)
        if then.gpus == asked.gpus and allows(asked, **kept):
            same = dataclasses.replace(forecast, asked=asked.replace(**kept))
            if same.estimate.fits:
                return same
    _require_fit(forecast, force)
    return forecast


def _saving_bytes_per_s(files: RunFolder) -> float:
    """The last checkpoint may be the first, and the time for it must be known by then."""
    started_s, noise = time.monotonic(), torch.frombuffer(bytearray(os.urandom(MIB)), dtype=torch.uint8)
    with tempfile.TemporaryDirectory(dir=files.path, prefix=".nbmem-") as folder:
        specs = {str(index): (noise.dtype, noise.shape) for index in range(PROBE_MIB)}
        write_tensors(Path(folder, "probe"), specs, lambda _: noise)
    return PROBE_MIB * MIB / (time.monotonic() - started_s)


def _going_on(asked: Recipe, before: Recipe, decided: Recipe) -> Recipe:
    """A run that was sized to `max_hours` keeps its length, unless it is asked for another."""
    frozen = with_frozen_settings(asked, decided)
    if not asked.max_hours:
        return frozen
    is_same = asks_same_length(asked, before, decided)
    return frozen.replace(steps=decided.steps, epochs=None) if is_same else frozen.replace(steps=asked.steps)


def as_at_the_start(data: Dataset, files: RunFolder, fingerprint: str) -> Dataset:
    """Without the files that the release which began the run had to skip, and that this one can use."""
    if data.fingerprint() == fingerprint or not files.skipped.exists():
        return data
    names = {Path(line.partition(": ")[0]).name for line in files.skipped.read_text(encoding="utf-8").splitlines()}
    training, validation = (
        [one for one in side if Path(one.file).name not in names] for side in (data.training, data.validation)
    )
    left_out = {one.file for one in data.training + data.validation if Path(one.file).name in names}
    skipped = data.skipped + [Skipped(file, "was skipped when the run began") for file in sorted(left_out)]
    return dataclasses.replace(data, training=training, validation=validation, skipped=skipped)


def write_plan(forecast: Forecast, files: RunFolder) -> dict[str, Any]:
    tracer, estimate = forecast.tracer, forecast.estimate
    stored = {"version": FORMAT_VERSION, "on_gpu": forecast.hardware.is_gpu, "examples": tracer.data.fingerprint()}
    stored |= dataclasses.asdict(forecast.plan) | {"reasons": estimate.reasons, "estimate": estimate.to_dict()}
    stored |= {"from_data": tracer.family.task.from_data, "chats": tracer.family.sampler.chats}
    write_text_atomically(files.plan, json.dumps(stored))
    return stored


def read_plan(stored: dict[str, Any]) -> Plan:
    return Plan(**stored_fields(Plan, stored | {"recipe": Recipe(**stored["recipe"]).decided()}))


def _require_fit(forecast: Forecast, force: bool) -> None:
    if not (force or forecast.estimate.fits):
        raise InputError(" ".join([*forecast.advised().advice, "To try anyway, use force."]))
