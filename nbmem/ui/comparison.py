"""Runs side by side: as a table in a terminal, and with curves and samples in a notebook."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from nbmem.files import printable
from nbmem.runs.folder import RunFolder, Sample
from nbmem.runs.record import RunRecord
from nbmem.ui.elements import heading, legend, note, page, plain, quiet, rank_colour, table
from nbmem.ui.markup import METRIC_NAMES, samples_table
from nbmem.ui.plots import Chart, draw_losses
from nbmem.units import format_bytes, format_score, format_seconds

ABSENT = "-"
Row = tuple[str, list[str]]


class Comparison:
    """It reads the runs afresh each time that it is shown."""

    def __init__(self, runs: Sequence[RunRecord]) -> None:
        self._runs = runs
        home = os.path.commonpath([run.folder.parent for run in runs])
        self._names = [str(run.folder.relative_to(home)) for run in runs]

    def to_dict(self) -> dict[str, Any]:
        """`settings` has those that differ, each with a value for each of the `runs`."""
        return {"settings": self._settings(), "runs": [_facts(run) for run in self._runs]}

    def __repr__(self) -> str:
        rows = [["", *self._names], *([name, *cells] for name, cells in self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] + self._warnings()
        for asked, answers in self._samples_by_input().items():
            lines += ["", asked, *(f"  {name}: {one.file or one.text}" for name, one in answers.items())]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        rows = [["", *(f"<b>{plain(name)}</b>" for name in self._names)]]
        rows += [[quiet(name), *map(plain, cells)] for name, cells in self._rows()]
        curves = Chart(draw_losses, 9, 2.6).html([run.history for run in self._runs])
        keys = legend((rank_colour(index), name) for index, name in enumerate(self._names))
        answers, no_answer = self._samples_by_input(), "No sample"
        columns = {
            name: [by_run.get(name, Sample(asked, no_answer)) for asked, by_run in answers.items()]
            for name in self._names
        }
        return page(
            table(rows),
            *(note(line, "warning") for line in self._warnings()),
            heading("Loss", quiet("Lines are training, and dots validation")) + curves + keys,
            samples_table(columns) if answers else "",
        )

    def _settings(self) -> dict[str, list[Any]]:
        recipes = [run.recipe.to_dict() for run in self._runs]
        flat = [recipe.pop("options") | recipe for recipe in recipes]
        values = {name: [one.get(name) for one in flat] for some in flat for name in some}
        return {name: some for name, some in values.items() if any(one != some[0] for one in some)}

    def _rows(self) -> list[Row]:
        facts = [_facts(run) for run in self._runs]
        rows = [
            (name, [ABSENT if one is None else str(one) for one in some]) for name, some in self._settings().items()
        ]
        rows.append(("Status", [f"{one['status']} at step {one['steps']:,}" for one in facts]))
        for metric in dict.fromkeys(name for one in facts for name in one["before"]):
            for moment in ("before", "latest"):
                cells = [
                    format_score(metric, one[moment][metric]) if metric in one[moment] else ABSENT for one in facts
                ]
                rows.append((f"{METRIC_NAMES.get(metric, metric)}, {moment}", cells))
        measures: dict[str, tuple[str, Callable[[Any], str]]] = {
            "Measured on": ("hardware", str),
            "Peak on the device": ("peak_bytes", format_bytes),
            "Peak in host RAM": ("host_peak_bytes", format_bytes),
            "A step": ("seconds_per_step", format_seconds),
            "All steps": ("training_seconds", format_seconds),
        }
        return rows + [
            (name, [show(one[key]) if one[key] else ABSENT for one in facts]) for name, (key, show) in measures.items()
        ]

    def _warnings(self) -> list[str]:
        differing = self._settings().keys() & {"data", "validation_data"}
        is_one_set = "validation_data" not in differing and self._runs[0].recipe.validation_data
        if is_one_set or not differing:
            return []
        return ["The runs validate on different data, so their metrics do not compare."]

    def _samples_by_input(self) -> dict[str, dict[str, Sample]]:
        answers: dict[str, dict[str, Sample]] = {}
        for name, run in zip(self._names, self._runs, strict=True):
            for one in _latest_samples(run):
                answers.setdefault(one.input, {})[name] = one
        return answers


def _latest_samples(run: RunRecord) -> list[Sample]:
    samples = run.history.samples
    latest = samples[max(samples)] if any(samples) else []  # Step 0's are the base model's.
    return list(map(RunFolder(run.folder).read_sample, latest))


def _facts(run: RunRecord) -> dict[str, Any]:
    history, forecast = run.history, run.forecast
    scores = history.scores
    return {
        "folder": str(run.folder),
        "status": run.status,
        "steps": run.steps,
        "before": scores.get(0, {}),
        "latest": scores.get(history.best_step or max(scores), {}) if any(scores) else {},
        "hardware": forecast and forecast.hardware,
        "peak_bytes": history.peak_bytes,
        "host_peak_bytes": history.host_peak_bytes,
        "seconds_per_step": history.seconds_per_step,
        "training_seconds": sum(step["seconds"] for step in history.steps),
        "samples": [dataclasses.asdict(one) for one in _latest_samples(run)],
    }
