"""One model's trial for `nbmem doctor --models`: train on real data, stop, resume, export and sample.

It goes through the public interface, as a user would. `model_checks` starts it as a process, in a scratch folder that
is its working directory, and reads its findings from a file. That file is written at the start of each stage, so that
even after a kill it says how far the trial came.
"""

import csv
import dataclasses
import json
import math
import os
import statistics
import sys
import threading
import time
from pathlib import Path
from typing import Any

from nbmem import hardware, public_data
from nbmem.api import launch
from nbmem.api.run import Run
from nbmem.errors import InputError, RunError
from nbmem.files import write_text_atomically
from nbmem.models import catalog
from nbmem.recipe import Recipe
from nbmem.units import format_bytes

# The steps before the stop, and again after the resume. Without a fast GPU they are fewer, and the batch is smaller.
STEPS, SLOW_STEPS, SLOW_BATCH_SIZE = 5, 2, 2
# The run is started with this length, so that it cannot finish before it is stopped. A longer one would have
# the base write more rows for replay.
OPEN_ENDED_STEPS = 300
# So few steps may leave a held-out loss about where it was, above all a diffusion model's. A larger rise is a fault.
MOST_LOSS_RISE = 0.05
TABLE_ROWS = 100
# Each model takes those of these options that its family has. They keep samples short, and leave training as it is.
OPTIONS = {"sample_steps": 4, "sample_tokens": 16, "language": "en", "prompt_column": "mr", "answer_column": "ref"}


class Findings:
    """What the trial has found so far, and the file that it is kept in."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._values: dict[str, Any] = {}

    def record(self, **values: Any) -> None:
        self._values |= values
        write_text_atomically(self._file, json.dumps(self._values))


def run_trial(model: str, dataset: str, folder: Path, findings: Findings) -> None:
    """Take a model through every stage in `folder`, and record what is found. Raise if a stage fails."""
    findings.record(stage="getting the data")
    is_fast = hardware.find("here").is_fast_gpu
    steps = STEPS if is_fast else SLOW_STEPS
    recipe = trial_recipe(model, write_data(dataset, folder), is_fast)

    findings.record(stage="training")
    run = launch.start(recipe, folder / "run")
    while run.status == "running" and run.steps < steps:
        time.sleep(0.1)
    _require_status(run.stop(), "stopped")
    steps_before_stop = list(run.history.steps)

    findings.record(stage="resuming and exporting", stopped_at_step=len(steps_before_stop))
    run = launch.start(recipe.replace(steps=len(steps_before_stop) + steps), folder / "run")
    while run.status == "running":
        time.sleep(0.1)
    _require_status(run, "finished")
    if run.history.steps[: len(steps_before_stop)] != steps_before_stop:
        raise RunError("It did not go on from its checkpoint, but took the earlier steps again.")
    figures = _figures(run, first_steps={1, len(steps_before_stop) + 1})
    findings.record(**figures)
    if not run.result:
        raise RunError("It finished, and left no export.")

    findings.record(stage="sampling")
    if not run.sample():
        raise RunError("It made no sample.")

    faults, remarks = judge(figures)
    findings.record(stage="done", ok=not faults, note=" ".join(faults + remarks))


def write_data(dataset: str, folder: Path) -> Path:
    """Download a public dataset and return its folder. Of a larger one only a part is kept, to save time."""
    published = public_data.DATASETS[dataset]
    if dataset == "digits":
        published = dataclasses.replace(published, files=published.files[::3])
    data = folder / "data"
    public_data.write_dataset(published, data, downloads=folder / "downloads")
    if dataset == "restaurants":
        _thin_out_table(data / published.files[0])
    return data


def _thin_out_table(path: Path) -> None:
    """Keep about TABLE_ROWS rows of a CSV file, from all over it, because neighbouring rows share their prompt."""
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    stride = max(1, len(rows) // TABLE_ROWS)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows[::stride]])


def trial_recipe(model: str, data: Path, is_fast: bool) -> Recipe:
    """Return the trial's recipe. Every setting that bears on memory is left to the planner."""
    family, source = catalog.find(model)
    has_no_released_weights = bool(source.entry and not source.hub_id)
    return Recipe(
        model,
        data=data,
        random_weights=has_no_released_weights,
        options={name: value for name, value in OPTIONS.items() if name in family.options},
        batch_size="auto" if is_fast else min(SLOW_BATCH_SIZE, family.batch_size),
        steps=OPEN_ENDED_STEPS,
        warmup_steps=STEPS if is_fast else SLOW_STEPS,
        schedule="constant",  # So that the learning rate does not depend on the length, which the resume changes.
        save_every=OPEN_ENDED_STEPS,
        eval_every=OPEN_ENDED_STEPS,
        backup="off",
        max_skipped=1,  # The data is doctor's choice, and whatever part of it suits the model will do.
    )


def _require_status(run: Run, expected: str) -> None:
    if run.status != expected:
        raise RunError(run.error or f"It should have {expected}, and has {run.status}.")


def _figures(run: Run, first_steps: set[int]) -> dict[str, Any]:
    """Return what a finished run measured, each beside its forecast. The `first_steps` of its starts are not timed."""
    forecast, recipe = run.forecast, run.recipe
    assert forecast
    plan = f"{recipe.precision}, {recipe.optimizer}, batch {recipe.batch_size}"
    if recipe.offload != "off":
        plan += f", offload={recipe.offload}"

    losses = list(run.losses)
    before, after = None, None
    loss_falls = None  # It stays unknown if the data had nothing to hold out.
    if run.before and run.after:
        before, after = _if_finite(run.before.get("loss")), _if_finite(run.after.get("loss"))
        losses += [before, after]
        loss_falls = before is not None and after is not None and after < before

    steps_s = [step["seconds"] for step in run.history.steps if step["step"] not in first_steps]
    return {
        "plan": plan,
        "was_planned_again": recipe.gpu_memory is not None,  # A run sets itself a budget after running out of memory.
        "steps": run.steps,
        "loss_before": before,
        "loss_after": after,
        "loss_is_finite": all(_if_finite(loss) is not None for loss in losses),
        "loss_falls": loss_falls,
        "peak_bytes": run.peak_bytes,
        "forecast_bytes": forecast.peak_bytes,
        "overhead_bytes": forecast.overhead_bytes,
        "host_peak_bytes": run.history.host_peak_bytes,
        "host_forecast_bytes": forecast.host_bytes,
        "seconds_per_step": statistics.median(steps_s),
        "forecast_seconds_per_step": forecast.seconds_per_step,
    }


def _if_finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None


def judge(figures: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return sentences on what the figures show: first the faults, and then what is only worth a remark."""
    faults, remarks = [], []
    if not figures["loss_is_finite"]:
        faults.append("A loss was not finite.")
    elif figures["loss_falls"] is False:
        before, after = figures["loss_before"], figures["loss_after"]
        if after == before:
            faults.append("The validation loss did not change at all, so nothing trained.")
        elif after > (1 + MOST_LOSS_RISE) * before:
            faults.append(f"The validation loss rose by more than {MOST_LOSS_RISE:.0%}.")
        else:
            remarks.append("The validation loss did not fall in so few steps.")

    if figures["was_planned_again"]:
        faults.append("It ran out of GPU memory as planned, and had to be planned again.")
    # On a GPU the measured peak includes the libraries' workspaces, which the forecast counts as overhead.
    excess_bytes = figures["peak_bytes"] - figures["forecast_bytes"] - figures["overhead_bytes"]
    if excess_bytes > 0.03 * figures["forecast_bytes"]:
        faults.append(f"It took {format_bytes(excess_bytes)} more GPU memory than was forecast, overhead included.")
    return faults, remarks


def _exit_when_input_closes() -> None:
    """End this process when doctor is gone. A run then stops too, because its own input closes."""
    os.read(sys.stdin.fileno(), 1)  # Unbuffered, so that this thread holds no lock when the process ends.
    os._exit(1)


def main() -> None:
    request = json.loads(sys.argv[1])
    threading.Thread(target=_exit_when_input_closes, daemon=True).start()
    findings = Findings(Path(request["findings"]))
    try:
        hardware.remember(hardware.find("here"), request["measured"])  # This process has a cache of its own.
        run_trial(request["model"], request["dataset"], Path.cwd(), findings)
    except (InputError, RunError) as error:
        findings.record(error=str(error))
    except Exception as error:
        findings.record(error=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
