"""Runs side by side: as a table in a terminal, and with curves and samples in a notebook."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from nbmem.files import printable
from nbmem.metrics import metric_named
from nbmem.runs.folder import RunFolder, Sample
from nbmem.runs.record import RunRecord
from nbmem.ui.elements import heading, legend, note, page, plain, quiet, rank_colour, table
from nbmem.ui.evaluation import TONES
from nbmem.ui.markup import samples_table
from nbmem.ui.plots import Chart, draw_losses, draw_validation_losses
from nbmem.ui.terminal import table_text
from nbmem.units import format_bytes, format_score, format_seconds
from nbmem.verdict import Judgement, Names, judge, main_metric

ABSENT = "-"
SAME_BASE_LOSS = (
    0.01  # Two runs measure the same loss if their base models' differ by less, as precision may make them.
)
# A title, and a cell for each run.
Row = tuple[str, list[str]]
# The rows of measurements: each title, with its key in `_facts` and the function that formats the value.
_MEASURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Measured on": ("hardware", str),
    "Peak GPU memory": ("peak_bytes", format_bytes),
    "Peak in host RAM": ("host_peak_bytes", format_bytes),
    "A step": ("seconds_per_step", format_seconds),
    "All steps": ("training_seconds", format_seconds),
}


class Comparison:
    """Several runs, which it reads afresh each time that it is shown."""

    def __init__(self, runs: Sequence[RunRecord]) -> None:
        self._runs = runs
        home = os.path.commonpath([run.folder.parent for run in runs])
        self._names = [str(run.folder.relative_to(home)) for run in runs]

    def to_dict(self) -> dict[str, Any]:
        """Return the `verdict`, the `settings` that differ with each run's value, and the facts of the `runs`."""
        verdict = "\n".join(verdict for verdict, _ in self._verdicts())
        return {"verdict": verdict, "settings": self._differing_settings(), "runs": [_facts(run) for run in self._runs]}

    def __repr__(self) -> str:
        rows = [["", *self._names], *([title, *cells] for title, cells in self._rows())]
        lines = [*(verdict for verdict, _ in self._verdicts()), table_text(rows), *self._warnings()]
        for asked, answers in self._samples_by_input().items():
            lines += ["", asked, *(f"  {name}: {sample.file or sample.text}" for name, sample in answers.items())]
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        rows = [["", *(f"<b>{plain(name)}</b>" for name in self._names)]]
        rows += [[quiet(title), *map(plain, cells)] for title, cells in self._rows()]
        histories = [run.history for run in self._runs]
        validation = Chart(draw_validation_losses, 9, 2.6, is_still=True, x_label="Step", y_label="Validation loss")
        training = Chart(draw_losses, 9, 2, is_still=True, x_label="Step", y_label="Loss")
        keys = legend((rank_colour(index), name) for index, name in enumerate(self._names))
        answers = self._samples_by_input()
        columns = {
            name: [by_run.get(name, Sample(asked, "No sample")) for asked, by_run in answers.items()]
            for name in self._names
        }
        return page(
            *(note(verdict, TONES[outcome]) for verdict, outcome in self._verdicts()),
            table(rows),
            *(note(line, "warning") for line in self._warnings()),
            heading("Validation loss") + validation.html(histories) + keys,
            heading("Training loss", quiet("Lines are training, and dots validation")) + training.html(histories),
            samples_table(columns) if answers else "",
        )

    def _verdicts(self) -> list[tuple[str, str]]:
        """Return each finished run's verdict, and then each run against the first. Each comes with its outcome."""
        judgements = zip(self._names, [run.judgement for run in self._runs], strict=True)
        verdicts = [(f"{name}: {judgement}", judgement.outcome) for name, judgement in judgements if judgement]
        against_first = filter(None, map(self._against_first, range(1, len(self._runs))))
        return [*verdicts, *((str(judgement), judgement.outcome) for judgement in against_first)]

    def _against_first(self, index: int) -> Judgement | None:
        """Judge a run's result against the first run's, if both have finished and scored the very same examples."""
        first, other = runs = self._runs[0], self._runs[index]
        before, after = (run.history.tallies.get(run.history.result_step) for run in runs)
        are_finished = first.status == other.status == "finished"
        if not (are_finished and before and after and _have_same_validation(runs)):
            return None
        name = main_metric(before, after)
        # The loss is on a scale of its own for each model and each objective, and the base's loss shows that.
        base_losses = [(run.before or {}).get("loss") or math.nan for run in runs]
        if name == "loss" and not math.isclose(*base_losses, rel_tol=SAME_BASE_LOSS):
            return None
        names = Names(f"the run {self._names[0]}", f"the run {self._names[index]}")
        return judge(metric_named(name), before[name], after[name], first.history.groups, names=names)

    def _differing_settings(self) -> dict[str, list[Any]]:
        """Return the settings and options in which the runs differ, each with a value for each run."""
        settings_by_run = []
        for run in self._runs:
            settings = run.recipe.to_dict()
            options = settings.pop("options")
            settings_by_run.append(options | settings)
        names = dict.fromkeys(name for settings in settings_by_run for name in settings)
        values = {name: [settings.get(name) for settings in settings_by_run] for name in names}
        return {name: some for name, some in values.items() if any(value != some[0] for value in some)}

    def _rows(self) -> list[Row]:
        facts = [_facts(run) for run in self._runs]
        rows: list[Row] = []
        for name, values in self._differing_settings().items():
            rows.append((name, [ABSENT if value is None else str(value) for value in values]))
        rows.append(("Status", [f"{run['status']} at step {run['steps']:,}" for run in facts]))
        for metric in dict.fromkeys(name for run in facts for name in run["before"]):
            for when in ("before", "latest"):
                cells = [format_score(metric, run[when][metric]) if metric in run[when] else ABSENT for run in facts]
                rows.append((f"{metric_named(metric).title}, {when}", cells))
        for title, (key, write) in _MEASURES.items():
            rows.append((title, [write(run[key]) if run[key] else ABSENT for run in facts]))
        return rows

    def _warnings(self) -> list[str]:
        if self._share_their_validation():
            return []
        return ["The runs validate on different data, so their metrics do not compare."]

    def _share_their_validation(self) -> bool:
        """Return whether all runs validate on the same data: by its digest if each has one, or else by settings."""
        by_digest = _have_same_validation(self._runs)
        if by_digest is not None:
            return by_digest
        differing = self._differing_settings()
        if "validation_data" in differing:
            return False
        return "data" not in differing or bool(self._runs[0].recipe.validation_data)

    def _samples_by_input(self) -> dict[str, dict[str, Sample]]:
        """Return, for each file or prompt that was sampled, each run's answer by the run's name."""
        answers: dict[str, dict[str, Sample]] = {}
        for name, run in zip(self._names, self._runs, strict=True):
            for sample in _latest_samples(run):
                answers.setdefault(sample.input, {})[name] = sample
        return answers


def _have_same_validation(runs: Sequence[RunRecord]) -> bool | None:
    """Return whether the runs' validation examples have one digest, or None if they have no kind of it in common."""
    plans = [RunFolder(run.folder).read_plan() or {} for run in runs]
    for kind in ("validation_sources", "validation_examples"):  # The second differs with the tokenizer.
        digests = {plan.get(kind) for plan in plans}
        if None not in digests:
            return len(digests) == 1
    return None


def _latest_samples(run: RunRecord) -> list[Sample]:
    samples = run.history.samples
    latest_step = max((step for step in samples if step <= (run.history.best_step or step)), default=0)
    if latest_step == 0:  # The samples of step 0 are the base model's.
        return []
    return [RunFolder(run.folder).read_sample(described) for described in samples[latest_step]]


def _facts(run: RunRecord) -> dict[str, Any]:
    history = run.history
    forecast = run.forecast
    latest_step = history.best_step or max(history.scores, default=0)
    return {
        "folder": str(run.folder),
        "status": run.status,
        "steps": run.steps,
        "verdict": run.verdict,
        "before": run.before or {},
        "latest": run.after or (history.scores.get(latest_step, {}) if latest_step else {}),
        "hardware": forecast.hardware if forecast else None,
        "peak_bytes": history.peak_bytes,
        "host_peak_bytes": history.host_peak_bytes,
        "seconds_per_step": history.seconds_per_step,
        "training_seconds": sum(step["seconds"] for step in history.steps),
        "samples": [dataclasses.asdict(sample) for sample in _latest_samples(run)],
    }
