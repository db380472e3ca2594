"""Measures how much of its gain a run keeps when it is resumed from a delta checkpoint five times.

python -m benchmarks.delta_resumes [whisper|smollm2]

The gain is the fall of the validation loss from the base model's. These small models have room for full checkpoints,
so the storage plan is replaced by the one that a large model gets on a free Colab, which keeps only deltas.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import nbmem
from benchmarks import harness
from benchmarks.language import restaurants
from benchmarks.quality import spoken_digits
from nbmem import hardware
from nbmem.api import launch
from nbmem.forecast.disk import DiskModel
from nbmem.run_plan import StoragePlan
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.worker.training import train

RESUMES = 5
STEPS_BETWEEN = 8
STEPS = (RESUMES + 1) * STEPS_BETWEEN
SETTINGS = {
    "steps": STEPS,
    "save_every": STEPS,
    "eval_every": STEPS,
    "warmup_steps": 4,
    "batch_size": 1,
    "lr": "auto",
    "optimizer": "adafactor",  # As in the plans that keep deltas.
    "sample_share": 0,
}
RECIPES = {
    "whisper": lambda: spoken_digits(**SETTINGS).replace(validation_data=None, train="decoder", encoders="cache"),
    "smollm2": lambda: restaurants(**SETTINGS).replace(train="last:6"),
}
ONLY_DELTAS = StoragePlan(backs_up_deltas=True, exports_model=False)


def train_until(recipe: nbmem.Recipe, out: Path, last_step: int | None = None) -> nbmem.Run:
    """Start or resume the run in this process, and stop it after `last_step`."""
    folder = RunFolder(out)
    with launch.begin(recipe, folder):
        run = nbmem.Run(out)
        status = train(recipe, folder, hardware.this_cpu(), False, lambda: run.steps == last_step)
        folder.log("status", status=status)
    return run


def measure(name: str) -> list[str]:
    """Return a row that compares an undisturbed run with one that is resumed from deltas."""
    recipe = RECIPES[name]()
    with tempfile.TemporaryDirectory() as folder:
        exact = train_until(recipe, Path(folder, "exact"))
        with mock.patch.object(DiskModel, "storage_plan", return_value=ONLY_DELTAS):
            for count in range(1, RESUMES + 1):
                stopped = train_until(recipe, Path(folder, "resumed"), count * STEPS_BETWEEN)
                assert checkpoints.last_good(stopped.folder / "saves").is_delta
            resumed = train_until(recipe, Path(folder, "resumed"))
        losses = [exact.before["loss"], exact.after["loss"], resumed.after["loss"]]
    base_loss, exact_loss, resumed_loss = losses
    kept_gain = (base_loss - resumed_loss) / (base_loss - exact_loss)
    return [recipe.model, *(f"{loss:.4f}" for loss in losses), f"{kept_gain:.1%}"]


if __name__ == "__main__":
    columns = ["model", "base loss", "undisturbed", f"resumed {RESUMES} times", "of the gain"]
    harness.print_table(columns, (measure(name) for name in sys.argv[1:] or RECIPES))
