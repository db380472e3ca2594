"""The forecast against torch's CPU allocator, and against the whole process's peak resident memory.

python -m benchmarks.forecast_cpu [tensors|host]
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import soundfile

from benchmarks import harness
from benchmarks.allocator import step_peaks
from nbmem import Recipe, hardware
from nbmem.data.keypad import write_keypad_clips
from nbmem.forecast.trace import Tracer
from nbmem.forecast.wording import describe
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family, write_tiny
from nbmem.units import format_bytes, total_bytes
from nbmem.worker.doctor import plain_plan

LEAN = {"optimizer": "adafactor", "step_in_backward": True}
TECHNIQUES = [
    {},
    {"precision": "fp16-mixed", "checkpointing": 0.5, "optimizer": "adamw-8bit"},
    {"precision": "fp16-true", "checkpointing": "deep"} | LEAN,
    {"precision": "bf16-true", "checkpointing": "blocks", "offload": "disk"} | LEAN,
    {"train": "last:2", "frozen_precision": "nf4"},
]


def released(folder: Path) -> Iterator[Recipe]:
    """Yield recipes of full-sized models. With one clip, the batch that runs is the worst one that is forecast."""
    write_keypad_clips(folder / "clip", clips=1, seed=0)
    clip = {"data": folder / "clip", "batch_size": 1, "lr": 1e-5}
    yield Recipe("whisper-tiny", **clip)
    yield Recipe("ddpm-cifar10", data=harness.shared("data/photos"), batch_size=2, lr=1e-5)
    yield Recipe("wenet-conformer", random_weights=True, **clip)


def tiny_models(folder: Path) -> Iterator[tuple[str, Recipe]]:
    """Yield tiny models of the larger families. Inputs are enlarged, or kernels' fixed buffers would dominate."""
    write_keypad_clips(folder / "long", clips=1, seed=0)
    clip = folder / "long/press-000.wav"
    sound, rate = soundfile.read(clip)
    soundfile.write(clip, sound.repeat(6), rate)
    f5 = write_tiny("f5", folder / "f5")
    yield "tiny f5", f5.replace(data=folder / "long", batch_size=1, options={**f5.options, "batch_frames": 1000})
    for name, size in (("svd", "32x64"), ("hunyuandit", "128"), ("flux", "128")):
        recipe = write_tiny(name, folder / name)
        yield f"tiny {name}", recipe.replace(options={**recipe.options, "resolution": size}, encoders="cache")


def tensors(folder: Path) -> None:
    """Print the forecast of one step against the allocator's peak, for each model with each mix of techniques."""
    errors = []

    def row(name: str, recipe: Recipe, changes: dict) -> list[str]:
        plan = plain_plan(recipe, **changes)
        family = load_family(plan.recipe)
        trace = Tracer(family, Dataset.read(plan.recipe).preprocessed(family), hardware.this_cpu()).step(plan)
        allocator_bytes, _ = step_peaks(plan)
        errors.append(total_bytes(trace.peaks["training"]) / allocator_bytes - 1)
        return [name, describe(changes) or "plain", format_bytes(allocator_bytes), f"{errors[-1]:+.2%}"]

    models = [*((recipe.model, recipe) for recipe in released(folder)), *tiny_models(folder)]
    rows = (row(name, recipe, changes) for name, recipe in models for changes in TECHNIQUES)
    harness.print_table(["model", "settings", "allocator's peak", "forecast off by"], rows)
    sizes = list(map(abs, errors))
    print(f"\n{len(sizes)} recipes: off by {statistics.median(sizes):.2%} at the median, {max(sizes):.2%} at worst.")


def host(folder: Path) -> None:
    """Print the forecast of host RAM against the peak of whole runs, each in a fresh process."""
    lean = {"precision": "fp16-true", "checkpointing": "blocks"} | LEAN
    runs = [
        (recipe.replace(steps=2, **changes), name)
        for recipe in released(folder)
        for name, changes in (("plain", {}), ("lean", lean))
    ]
    rows = (harness.against_forecast(f"{recipe.model}, {name}", harness.train(recipe)) for recipe, name in runs)
    harness.print_table(harness.FORECAST_COLUMNS, rows)


if __name__ == "__main__":
    benchmarks = {"tensors": tensors, "host": host}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))
