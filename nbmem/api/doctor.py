"""`nbmem doctor`: measures this machine, checks each technique on it and, if asked, trains released models on it.

This side imports no torch. The checks run in a worker (`nbmem.worker.doctor`), and the models in `model_checks`.
"""

import contextlib
import dataclasses
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from nbmem import hardware, libraries, places
from nbmem.api import client, model_checks
from nbmem.api.doctor_report import Report, anonymous, is_report_file
from nbmem.errors import InputError, RunError
from nbmem.files import write_text_atomically, writing_to
from nbmem.hardware import Hardware
from nbmem.units import format_bytes
from nbmem.version import __version__

LISTED_LIBRARIES = (*libraries.NEWEST_TESTED, "ipywidgets", "numpy")
SESSION_S = 3 * 3600  # Users report three to four hours of a free GPU at a stretch.
SCRATCH_LOCK = "nbmem-doctor.lock"


def doctor(report: str | os.PathLike | None = None, models: bool | str | Sequence[str] | None = None) -> Report:
    """Measure this machine and check each technique on it. Later forecasts here use the measured rates.

    That takes a few minutes and needs no network. `report` names a file for the result as JSON.

    `models` also downloads released models, and takes each through a short run on real data. It is a list of names, or
    True for the smallest model of each family that is not gated.
    """
    deadline_s = time.monotonic() + SESSION_S
    path = None if report is None else _checked_report_path(report)
    chosen_models = model_checks.choose(models)
    client.free_memory()  # The forecaster also remembers forecasts that were made with the old rates.
    here = hardware.find("here")
    found = Report(_describe_machine(here))
    found.models.extend({"name": one.label, "ok": False, "note": "doctor ended before it."} for one in chosen_models)

    with _scratch_folder() as scratch:
        _run_checks(here, scratch, found)
    if found.measured:
        hardware.remember(here, found.measured)
    _write(found, path)

    if found.measured:  # Otherwise the GPU could not even be opened.
        for index, model in enumerate(chosen_models):
            print(f"Training {model.label} ({index + 1} of {len(chosen_models)})", file=sys.stderr, flush=True)
            with _scratch_folder() as scratch:
                found.models[index] = model_checks.check(model, scratch, found.measured, deadline_s - time.monotonic())
            _write(found, path)  # A session that is cut off still leaves what it has found.
    return found


def _run_checks(here: Hardware, scratch: Path, found: Report) -> None:
    """Add the measurements and the result of every check to the report."""
    worker = client.Worker()

    def ask(check: str | None) -> dict[str, Any]:
        """Return the worker's answer. If it raises, add that to the report as a failed check, and return {}."""
        print(".", end="", file=sys.stderr, flush=True)
        try:
            measured_here = dataclasses.replace(here, **found.measured)
            return worker.ask("doctor", hardware=measured_here, check=check, folder=scratch)
        except (InputError, RunError) as error:
            worker.close()  # An error on a GPU can poison every later call. The next question starts a new worker.
            found.checks.append({"name": check or "opening the device", "ok": False, "note": anonymous(str(error))})
            return {}

    print("Training a model with each technique", end="", file=sys.stderr, flush=True)
    try:
        opening = ask(None)
        if not opening:
            return
        found.machine.update(opening["versions"])
        found.measured.update(opening["measured"])
        has_restarted = False
        for name in opening["checks"]:
            answer = ask(name)
            if answer:
                found.checks.append({"name": name} | answer)
            elif name == "plain fp32":
                return  # Every later check is held against it, and would fail in the same way.
            else:
                has_restarted = True
        if not has_restarted:  # A new worker has loaded only some of the kernels, so its context would be too small.
            found.measured.update(ask("context").get("measured", {}))
    finally:
        worker.close()
        print(file=sys.stderr)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yield a new folder in nbmem's cache, which is on the disk that offload uses, and delete it afterwards.

    It holds a lock while it is in use. A folder whose lock is free was left by a doctor that was killed, perhaps with
    gigabytes of downloads in it, and is deleted first.
    """
    with writing_to(Path("nbmem's cache")):
        home = places.cache_folder("doctor")
        for lock in home.glob(f"*/{SCRATCH_LOCK}"):
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, timeout=0):
                shutil.rmtree(lock.parent, ignore_errors=True)
        scratch = tempfile.TemporaryDirectory(dir=home, ignore_cleanup_errors=True)
    with scratch, filelock.FileLock(Path(scratch.name, SCRATCH_LOCK)):
        yield Path(scratch.name)


def _checked_report_path(report: str | os.PathLike) -> Path:
    """Return the report's path. Raise at once, and not after minutes of checks, if it must not or cannot be written."""
    path = Path(report).expanduser()
    with writing_to(path):
        if path.exists() and not is_report_file(path):
            raise InputError(f"{path} exists, and is no earlier report. Name a new file, such as doctor.json.")
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def _write(found: Report, path: Path | None) -> None:
    if path:
        with writing_to(path):
            write_text_atomically(path, json.dumps(found.to_dict(), indent=2) + "\n")


def _describe_machine(here: Hardware) -> dict[str, str]:
    system = platform.platform()
    if places.on_colab():
        system += ", Colab"
    elif places.on_kaggle():
        system += ", Kaggle"
    if here.gpu_bytes:
        major, minor = here.capability
        device = f"{here.title}, {format_bytes(here.gpu_bytes)} free, capability {major}.{minor}"
    else:
        device = f"{here.title}, standing in for a GPU"
    facts = {
        "nbmem": __version__,
        "python": f"{platform.python_version()} on {system}",
        "device": device,
        "free": f"{format_bytes(here.host_bytes)} of RAM, {format_bytes(here.disk_bytes)} of disk",
    }
    for library in LISTED_LIBRARIES:
        facts[library] = libraries.installed_version(library) or "not installed"
    untested = libraries.newer_than_tested()
    if untested:
        facts["untested"] = untested
    return facts
