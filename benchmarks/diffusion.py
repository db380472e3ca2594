"""Forecasts and runs the picture and video models: `python -m benchmarks.diffusion [NAME ...]`.

`forecasts` and `batches` are dry runs for a free Colab T4, and run by default. The other names each train one model
here for real, at full size with random weights. That takes many minutes, and for Flux 45 GiB of disk. `allocator`
holds the forecasts of SD 1.5 and SDXL against torch's allocator.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import nbmem
from benchmarks.allocator import count_allocations, peak_bytes
from benchmarks.harness import FORECAST_COLUMNS, against_forecast, print_table, shared, train
from nbmem import Recipe, hardware
from nbmem.api import launch
from nbmem.runs.folder import RunFolder
from nbmem.units import format_bytes
from nbmem.worker import training
from nbmem.worker.jobs import forecast

LEANEST = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "deep"}
LEAN = LEANEST | {"checkpointing": "blocks"}
SMALL_CLIP = {"resolution": "320x512"}

FORECASTS = {
    "SVD-XT, 576x1024": Recipe("svd-xt"),
    "SVD-XT, 576x1024, leanest": Recipe("svd-xt", **LEANEST),
    "SVD-XT `temporal`, 320x512": Recipe("svd-xt", train="temporal", precision="fp16-mixed", options=SMALL_CLIP),
    "HunyuanDiT, 1024 px": Recipe("hunyuandit-v1.2"),
    "HunyuanDiT, 1024 px, leanest": Recipe("hunyuandit-v1.2", **LEANEST),
    "HunyuanDiT, 1024 px, batch 8": Recipe("hunyuandit-v1.2", batch_size=8, micro_batch_size=8),
    "Flux, 512 px": Recipe("flux.1-dev"),
    "Flux, 1024 px": Recipe("flux.1-dev", options={"resolution": 1024}),
    "Flux `last:4`, the rest nf4, 512 px": Recipe("flux.1-dev", train="last:4", frozen_precision="nf4"),
    "SD 1.5, 512 px": Recipe("sd-1.5"),
    "SDXL, 1024 px": Recipe("sdxl"),
    "SDXL, 1024 px, leanest": Recipe("sdxl", **LEANEST),
    "FLUX.2 klein, 1024 px": Recipe("flux.2-klein-4b"),
    "Z-Image, 1024 px": Recipe("z-image"),
    "Wan, 33 frames of 480x832": Recipe("wan2.1-1.3b"),
}
BATCHES = {
    "SVD-XT, 320x512": Recipe("svd-xt", options=SMALL_CLIP, **LEANEST),
    "HunyuanDiT, 1024 px": Recipe("hunyuandit-v1.2", **LEANEST),
    "Flux `last:4`, the rest nf4, 512 px": Recipe("flux.1-dev", train="last:4", frozen_precision="nf4", **LEANEST),
}
REAL_RUNS = {
    "svd": ("videos/webb_wide", Recipe("svd-xt", options={"resolution": "128x192", "frames": 8}, **LEAN)),
    "svd-temporal": (
        "videos/webb_wide",
        Recipe(
            "svd-xt",
            train="temporal",
            precision="fp16-mixed",
            checkpointing="blocks",
            options={"resolution": "128x192", "frames": 8},
        ),
    ),
    "hunyuandit": ("photos", Recipe("hunyuandit-v1.2", options={"resolution": 512, "prompt": "a photo"}, **LEAN)),
    "sd": ("photos", Recipe("sd-1.5", options={"resolution": 512, "prompt": "a photo"}, batch_size=1, **LEAN)),
    "sdxl": ("photos", Recipe("sdxl", options={"resolution": 512, "prompt": "a photo"}, **LEAN)),
    "flux": (
        "photos",
        Recipe(
            "flux.1-dev",
            options={"resolution": 256, "prompt": "a photo"},
            gpu_memory="10GiB",
            host_memory="2GiB",
            **LEAN,
        ),
    ),
}


def estimate(recipe: Recipe) -> nbmem.Estimate:
    """Forecast a recipe for a T4 in this process, which keeps the traces that several questions share."""
    return forecast(recipe, hardware.find("t4")).estimate


def forecast_rows() -> Iterator[list[object]]:
    for name, recipe in FORECASTS.items():
        answer = estimate(recipe)
        plan = answer.recipe
        settings = f"{plan.precision}, {plan.optimizer}, checkpointing {plan.checkpointing}, offload {plan.offload}"
        sizes = answer.peak_bytes, answer.host_bytes, answer.disk_bytes, answer.moved_bytes_per_step
        fits = "yes" if answer.fits else answer.verdict
        yield [name, settings, *map(format_bytes, sizes), f"{answer.seconds_per_step:.0f}", fits]


def largest_batch(recipe: Recipe) -> int:
    """Return the largest batch that passes at once with nothing offloaded, or 0 if none does.

    Memory grows about in line with the batch, so each try aims where the line through the last two meets the limit.
    """
    fitting = 0
    too_large = sys.maxsize
    size = 1
    last_size = last_spare_bytes = None
    while too_large - fitting > 1:
        answer = estimate(recipe.replace(batch_size=size, micro_batch_size=size, offload="off"))
        if answer.fits:
            fitting = size
        else:
            too_large = size
        spare_bytes = answer.limit_bytes - answer.peak_bytes - answer.overhead_bytes
        if last_size and last_spare_bytes != spare_bytes:
            aim = size + spare_bytes * (size - last_size) // (last_spare_bytes - spare_bytes)
        else:
            aim = 4 * size
        last_size, last_spare_bytes = size, spare_bytes
        size = min(max(aim, fitting + 1), too_large - 1)
    return fitting


@contextlib.contextmanager
def prepared(name: str) -> Iterator[tuple[Recipe, Path]]:
    """Give the recipe of a real run and a scratch folder, with an empty cache for as long as this lasts."""
    data, recipe = REAL_RUNS[name]
    options = {**recipe.options, "sample_steps": 1}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, NBMEM_CACHE=f"{folder}/cache"):
        source = shared(f"data/{data}")
        if data == "photos":  # One to train on and one to validate on, because each takes minutes.
            two = Path(folder, "two")
            two.mkdir()
            for photo in sorted(file for file in source.iterdir() if file.suffix in (".png", ".jpg"))[:2]:
                shutil.copy(photo, two)
            source = two
            options["buckets"] = False  # A small photo would otherwise train below the resolution that is measured.
        steps = 2 if name.startswith("sd") else 1
        yield (
            recipe.replace(data=source, options=options, random_weights=True, steps=steps, sample_share=1),
            Path(folder),
        )


def real_run(name: str) -> list[str]:
    with prepared(name) as (recipe, _):
        return against_forecast(name, train(recipe))


def under_the_profiler(name: str) -> list[str]:
    """Train under torch's profiler. Like the forecast, it counts the kernels' scratch memory, which a run does not."""
    with prepared(name) as (recipe, scratch):
        folder = RunFolder(scratch / "run")
        with launch.begin(recipe, folder), count_allocations() as profiler:
            folder.log("status", status=training.train(recipe, folder, hardware.find("here"), False, lambda: False))
        run = nbmem.Run(folder.path)
        allocator_bytes = peak_bytes(profiler)
        sizes = run.peak_bytes, allocator_bytes, run.forecast_bytes
        return [name, *map(format_bytes, sizes), f"{run.forecast_bytes / allocator_bytes - 1:+.1%}"]


def main(names: list[str]) -> None:
    known = ["forecasts", "batches", "allocator", *REAL_RUNS]
    unknown = set(names) - set(known)
    if unknown:
        sys.exit(f"There is no benchmark called {unknown.pop()}. Choose from: {', '.join(known)}.")
    if "forecasts" in names:
        columns = "model", "plan", "GPU tensors", "host RAM", "disk", "moved a step", "s a step", "fits"
        print_table(columns, forecast_rows())
    if "batches" in names:
        rows = (
            [name, *(largest_batch(recipe.replace(encoders=where)) for where in ("resident", "cache"))]
            for name, recipe in BATCHES.items()
        )
        print_table(("model", "encoders resident", "encoders cached"), rows)
    if "allocator" in names:
        columns = "run", "tensors", "allocator's peak", "forecast", "off by"
        print_table(columns, map(under_the_profiler, ("sd", "sdxl")))
    real = [name for name in names if name in REAL_RUNS]
    if real:
        print_table(FORECAST_COLUMNS, map(real_run, real))


if __name__ == "__main__":
    main(sys.argv[1:] or ["forecasts", "batches"])
