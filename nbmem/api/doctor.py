"""`nbmem doctor`: this machine, its measured rates, and each technique run on it."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from nbmem import hardware, places
from nbmem.api import client
from nbmem.errors import InputError, RunError
from nbmem.files import write_text_atomically, writing_to
from nbmem.hardware import Hardware
from nbmem.units import format_bytes
from nbmem.version import __version__

LIBRARIES = "torch", "transformers", "diffusers", "accelerate", "bitsandbytes", "ipywidgets", "numpy"
MEASURED = {  # By Hardware's field.
    "flops_16_per_s": "16-bit matrix",
    "flops_32_per_s": "fp32 matrix",
    "attention_flops_per_s": "attention",
    "attention_backward_flops_per_s": "its backward",
    "memory_bytes_per_s": "memory",
    "link_bytes_per_s": "to and from RAM",
    "disk_bytes_per_s": "disk",
    "context_bytes": "GPU context",
    "runtime_bytes": "CUDA in RAM",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Names no user, host or folder, so it is fit to paste into a bug report."""

    machine: dict[str, str]
    checks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    measured: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(check["ok"] for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | dataclasses.asdict(self)

    def __repr__(self) -> str:
        facts = self.machine | {MEASURED[name]: _with_unit(name, value) for name, value in self.measured.items()}
        lines = [f"{name:<17}{value}" for name, value in facts.items()]
        lines += ["", f"{'':<6}{'technique':<24}{'loss off by':>12}{'gradient':>12}{'peak':>11}{'forecast':>11}"]
        for check in self.checks:
            line = f"{'ok' if check['ok'] else 'FAIL':<6}{check['name']:<24}"
            if "peak_bytes" in check:
                errors = check["loss_error"], check["gradient_error"]
                line += "".join(f"{'not finite':>12}" if error is None else f"{error:>12.1e}" for error in errors)
                line += "".join(f"{format_bytes(check[key]):>11}" for key in ("peak_bytes", "forecast_bytes"))
            lines.append(f"{line}  {check['note']}".rstrip())
        failed = sum(not check["ok"] for check in self.checks)
        return "\n".join([*lines, "", f"{failed} of the checks failed." if failed else "Every check passed."])


def doctor(report: str | os.PathLike | None = None) -> Report:
    """Takes a minute or a few, and needs no network. Later forecasts on this machine use the rates that it measures.

    `report` names a file for all of it as JSON, to send to the maintainers.
    """
    path = None if report is None else _report_path(report)
    client.forecaster.close()  # It remembers forecasts made with the old rates.
    here = hardware.find("here")
    found = Report(_describe(here))
    with writing_to(Path("nbmem's cache")):  # On the disk that offloading would use.
        scratch = tempfile.TemporaryDirectory(dir=places.cache_folder("doctor"))
    print("Training a model with each technique", end="", file=sys.stderr, flush=True)
    with scratch, contextlib.closing(client.Worker()) as worker:
        _examine(here, worker, scratch.name, found)
    print(file=sys.stderr)
    if found.measured:
        hardware.remember(here, found.measured)
    if path:
        with writing_to(path):
            write_text_atomically(path, json.dumps(found.to_dict(), indent=2) + "\n")
    return found


def _examine(here: Hardware, worker: client.Worker, folder: str, found: Report) -> None:
    def ask(check: str | None) -> dict[str, Any]:
        print(".", end="", file=sys.stderr, flush=True)
        try:
            return worker.ask(
                "doctor", hardware=dataclasses.replace(here, **found.measured), check=check, folder=folder
            )
        except (InputError, RunError) as error:
            worker.close()  # An error on a GPU can poison every later call.
            found.checks.append({"name": check or "opening the device", "ok": False, "note": _anonymous(error)})
            return {}

    if not (first := ask(None)):
        return
    found.machine.update(first["versions"])
    found.measured.update(first["measured"])
    has_restarted = False
    for name in first["checks"]:
        if answer := ask(name):
            found.checks.append({"name": name} | answer)
        elif name == "plain fp32":
            return  # Every later check is held against it, and would fail the same way.
        else:
            has_restarted = True
    if not has_restarted:  # A new worker has loaded only some of the kernels.
        found.measured.update(ask("context").get("measured", {}))


def _report_path(report: str | os.PathLike) -> Path:
    """Refused now, and not after minutes of checks."""
    path = Path(report).expanduser()
    with writing_to(path):
        if path.exists() and not (path.is_file() and _is_report(path)):
            raise InputError(f"{path} exists, and is no earlier report. Name a new file, such as doctor.json.")
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb'{\s*"ok": \w+,\s*"machine": {\s*"nbmem"', file.read(100)))


def _anonymous(error: Exception) -> str:
    """Its first line, with each path cut down to its last name."""
    line = str(error).strip().partition("\n")[0].replace(f"{Path.home()}/", "/home/")
    return re.sub(r"(?<![\w:/])(/[^\s/'\"]+)+/", ".../", line)


def _describe(here: Hardware) -> dict[str, str]:
    capability = ".".join(map(str, here.capability))
    device = (
        f"{format_bytes(here.gpu_bytes)} free, capability {capability}" if here.gpu_bytes else "standing in for a GPU"
    )
    return {
        "nbmem": __version__,
        "python": f"{platform.python_version()} on {platform.platform()}{', Colab' * places.on_colab()}",
        "device": f"{here.title}, {device}",
        "free": f"{format_bytes(here.host_bytes)} of RAM, {format_bytes(here.disk_bytes)} of disk",
    } | {library: _version(library) for library in LIBRARIES}


def _with_unit(name: str, value: float) -> str:
    return f"{value / 1e12:.3g} TFLOP/s" if "flops" in name else format_bytes(value) + "/s" * name.endswith("per_s")


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
