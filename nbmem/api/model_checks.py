"""`nbmem doctor --models`: chooses the models, and runs each one's trial apart from all that is the user's.

A trial (`model_trial`) is a process of its own, whose Hub cache and nbmem cache lie in a scratch folder. So whatever it
downloads or writes goes when that folder does, and nothing of the user's can. A crash or a hang ends only that trial.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from nbmem.api.doctor_report import anonymous
from nbmem.errors import InputError
from nbmem.models import catalog, downloads
from nbmem.questions import cause_of_death, child_environment
from nbmem.units import format_seconds

MOST_TRIAL_S = 40 * 60
# For each family, the key in `public_data.DATASETS` of the data that it trains on.
DATASET_OF_FAMILY = {
    "whisper": "digits",
    "wenet": "digits",
    "f5": "voice",
    "language": "restaurants",
    "svd": "video",
    "wan": "video",
    **dict.fromkeys(("ddpm", "sd", "sdxl", "hunyuandit", "flux", "klein", "zimage"), "photos"),
}


@dataclass(frozen=True)
class ChosenModel:
    """A model to try."""

    model: str  # As a recipe names it.
    label: str  # As the report names it. A folder or a repository outside the catalog could name its user.
    dataset: str
    hub_id: str | None


def default_models() -> list[str]:
    """Return the smallest released model of each family that is not gated, the smallest download first."""
    smallest = []
    for family in catalog.families().values():
        released = [model for model in family.models if model.hub_id and "gated" not in model.licence.lower()]
        if released and family.name in DATASET_OF_FAMILY:
            # To the nearest million, so that of two variants of one size the catalog's first is taken.
            smallest.append(min(released, key=lambda model: round(model.parameters, -6)))
    return [model.name for model in sorted(smallest, key=lambda model: model.download_bytes)]


def choose(models: bool | str | Sequence[str] | None) -> list[ChosenModel]:
    """Return the models that doctor's argument asks for. Raise at once if a name is no model."""
    if not models:
        return []
    if models is True:
        names = default_models()
    elif isinstance(models, str | Path):
        names = [str(models)]
    else:
        names = [str(model) for model in models]

    chosen = []
    for number, name in enumerate(dict.fromkeys(names), start=1):
        family, source = catalog.find(name)
        if family.name not in DATASET_OF_FAMILY:
            raise InputError(f"`nbmem doctor` has no data for {family.title}. Leave {name} out.")
        label = source.entry.name if source.entry else f"your model {number} ({family.title})"
        model = name if source.hub_id or source.entry else str(Path(name).expanduser().absolute())
        chosen.append(ChosenModel(model, label, DATASET_OF_FAMILY[family.name], source.hub_id))
    return chosen


def check(chosen: ChosenModel, scratch: Path, measured: dict[str, float], left_s: float) -> dict[str, Any]:
    """Run one model's trial in the folder `scratch`, for `left_s` at most, and return its entry for the report."""
    if left_s <= 0:
        return {"name": chosen.label, "ok": False, "note": "No time was left for it. Try it alone, by its name."}
    started_s = time.monotonic()
    findings_file = scratch / "findings.json"
    findings_file.write_text(json.dumps({"stage": "starting"}))
    request = {"model": chosen.model, "dataset": chosen.dataset, "measured": measured, "findings": str(findings_file)}
    if chosen.hub_id:
        _link_cached_files(chosen.hub_id, scratch / "hub")

    allowed_s = min(left_s, MOST_TRIAL_S)
    exit_code = _run_trial(request, scratch, allowed_s)

    findings = json.loads(findings_file.read_text())
    stage = findings.pop("stage")
    if stage != "done":
        cause = findings.pop("error", None)
        if exit_code is None:
            cause = f"It was given up after {format_seconds(allowed_s)}."
        findings["ok"] = False
        findings["note"] = f"Failed while {stage}. {cause or cause_of_death(exit_code)}"
    private = [str(scratch)]
    if not catalog.look_up(chosen.model):
        private += [chosen.model, chosen.hub_id or Path(chosen.model).name]
    findings["note"] = anonymous(findings["note"], private)
    return {"name": chosen.label} | findings | {"total_seconds": time.monotonic() - started_s}


def _run_trial(request: dict[str, Any], scratch: Path, allowed_s: float) -> int | None:
    """Run the trial's process and return its exit code, or None if it ran out of time and was killed."""
    environment = child_environment() | {
        "NBMEM_CACHE": str(scratch / "cache"),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_XET_CACHE": str(scratch / "xet"),
    }
    command = [sys.executable, "-m", "nbmem.api.model_trial", json.dumps(request)]
    # It ends when its standard input closes, so it never outlives this process.
    with subprocess.Popen(
        command,
        cwd=scratch,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        try:
            return process.wait(allowed_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:  # The time is up, or the user has interrupted.
                _kill_with_descendants(process.pid)


def _kill_with_descendants(pid: int) -> None:
    """Kill a trial and its workers, and wait until they have given back the GPU and stopped writing."""
    trial = psutil.Process(pid)
    descendants = trial.children(recursive=True)
    for process in [trial, *descendants]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=10)


def _link_cached_files(hub_id: str, own_cache: Path) -> None:
    """Make what the user's Hub cache holds of a model appear in the trial's own, so that it is not downloaded again.

    Only links are made, so deleting the trial's cache deletes none of the user's files.
    """
    users_folder = downloads.repository_cache(hub_id)
    own_folder = downloads.repository_cache(hub_id, own_cache)
    for file in users_folder.rglob("*"):
        if not file.is_file() or file.suffix == ".incomplete":
            continue
        relative = file.relative_to(users_folder)
        own_file = own_folder / relative
        own_file.parent.mkdir(parents=True, exist_ok=True)
        if relative.parts[0] not in ("blobs", "snapshots"):
            shutil.copyfile(file, own_file)  # A note such as refs/main, which a download may write to.
        elif file.is_symlink():
            own_file.symlink_to(file.parent.absolute() / file.readlink())  # The blob's name is the file's digest.
        else:
            own_file.symlink_to(file.absolute())
