"""What `nbmem doctor` found, as JSON and as tables. It names no user, host or folder, so that it can be published."""

import contextlib
import dataclasses
import getpass
import io
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbmem import places
from nbmem.units import format_bytes

# What doctor measures, by the names of Hardware's fields.
MEASURED_LABELS = {
    "flops_16_per_s": "16-bit matrix product",
    "flops_32_per_s": "fp32 matrix product",
    "attention_flops_per_s": "attention, forward",
    "attention_backward_flops_per_s": "attention, backward",
    "memory_bytes_per_s": "copy in GPU memory",
    "link_bytes_per_s": "to and from host RAM",
    "disk_bytes_per_s": "disk",
    "context_bytes": "CUDA on the GPU",
    "runtime_bytes": "CUDA in host RAM",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The machine, what was measured on it, and one entry for each check and each model. See docs/doctor.md."""

    machine: dict[str, str]
    checks: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    measured: dict[str, Any] = dataclasses.field(default_factory=dict)
    models: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(entry["ok"] for entry in self.checks + self.models)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | dataclasses.asdict(self)

    def __repr__(self) -> str:
        """Return the report as Markdown tables, which read well in a terminal and in a bug report."""
        facts = list(self.machine.items())
        facts += [(MEASURED_LABELS[name], _with_unit(name, value)) for name, value in self.measured.items()]
        check_columns = ["check", "result", "loss off by", "gradient off by", "peak", "forecast"]
        parts = [_table(["machine", ""], facts), _table(check_columns, [_check_row(one) for one in self.checks])]
        if self.models:
            columns = ["model", "result", "plan", "validation loss"]
            columns += [f"{figure} (forecast)" for figure in ("GPU memory", "host RAM", "a step")]
            parts.append(_table(columns, [_model_row(model) for model in self.models]))

        entries = self.checks + self.models
        notes = [f"- {entry['name']}: {entry['note']}" for entry in entries if entry["note"]]
        if notes:
            parts.append("\n".join(notes))
        failed = sum(not entry["ok"] for entry in entries)
        parts.append(f"{failed} of the checks failed." if failed else "Every check passed.")
        return "\n\n".join(parts)


def is_report_file(path: Path) -> bool:
    """Return whether a file begins as the JSON of a report does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'{\s*"ok": \w+,\s*"machine": {\s*"nbmem"', file.read(100)))


def anonymous(message: str, private: Sequence[str] = ()) -> str:
    """Return a message's first line without the `private` texts, the user, the host, or any folder of a path."""
    line = message.strip().partition("\n")[0]
    # These may have spaces in them, which would end a path below. The longest goes first, as one may hold another.
    known_paths = {str(places.cache_home()), str(Path.home()), *private} - {"/"}
    for text in sorted(known_paths, key=len, reverse=True):
        line = re.sub(rf"(?<![\w/]){re.escape(text)}(?!\w)", "/...", line)
    line = re.sub(r"(?<![\w:/])(/[^\s/'\"]+)+/", ".../", line).replace("/...", "...")
    names = [platform.node()]
    with contextlib.suppress(OSError, KeyError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        line = re.sub(rf"\b{re.escape(name)}\b", "...", line)
    return line


def _check_row(check: dict[str, Any]) -> list[str]:
    row = [check["name"], _result(check)]
    if "peak_bytes" in check:
        row += [_number(check["loss_error"], ".1e"), _number(check["gradient_error"], ".1e")]
        row += [format_bytes(check["peak_bytes"]), format_bytes(check["forecast_bytes"])]
    return row


def _model_row(model: dict[str, Any]) -> list[str]:
    row = [model["name"], _result(model)]
    if "peak_bytes" in model:
        loss = "no validation"
        if model["loss_falls"] is not None:
            loss = f"{_number(model['loss_before'], '.4g')} to {_number(model['loss_after'], '.4g')}"
        row += [
            model["plan"],
            loss,
            f"{format_bytes(model['peak_bytes'])} ({format_bytes(model['forecast_bytes'])})",
            f"{format_bytes(model['host_peak_bytes'])} ({format_bytes(model['host_forecast_bytes'])})",
            f"{model['seconds_per_step']:.3g} s ({model['forecast_seconds_per_step']:.3g} s)",
        ]
    return row


def _result(entry: dict[str, Any]) -> str:
    return "ok" if entry["ok"] else "FAIL"


def _number(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)


def _with_unit(name: str, value: float) -> str:
    if "flops" in name:
        return f"{value / 1e12:.3g} TFLOP/s"
    if name.endswith("per_s"):
        return f"{format_bytes(value)}/s"
    return format_bytes(value)


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    # So wide that no cell wraps, which would break the Markdown.
    Console(file=text, width=1000, color_system=None, markup=False, emoji=False, force_jupyter=False).print(table)
    return text.getvalue().strip()
