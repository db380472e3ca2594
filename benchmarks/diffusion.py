"""The picture and video models: `python -m benchmarks.diffusion [NAME ...]`.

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
    """In this process, which keeps the traces that several questions share."""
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
    """That passes at once with nothing offloaded, or 0. Memory grows about in line with it, which guides the search."""
    fitting, too_large, size, before = 0, sys.maxsize, 1, None
    while too_large - fitting > 1:
        answer = estimate(recipe.replace(batch_size=size, micro_batch_size=size, offload="off"))
        fitting, too_large = (size, too_large) if answer.fits else (fitting, size)
        spare_bytes = answer.limit_bytes - answer.peak_bytes - answer.overhead_bytes
        if before and before[1] != spare_bytes:
            aim = size + spare_bytes * (size - before[0]) // (before[1] - spare_bytes)
        else:
            aim = 4 * size
        before, size = (size, spare_bytes), min(max(aim, fitting + 1), too_large - 1)
    return fitting


@contextlib.contextmanager
def prepared(name: str) -> Iterator[tuple[Recipe, Path]]:
    """With a scratch folder, and an empty cache."""
    data, recipe = REAL_RUNS[name]
    options = {**recipe.options, "sample_steps": 1}
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, NBMEM_CACHE=f"{folder}/cache"):
        source = shared(f"data/{data}")
        if data == "photos":  # One to train on and one to validate on, for each pass takes minutes.
            (two := Path(folder, "two")).mkdir()
            for photo in sorted(one for one in source.iterdir() if one.suffix in (".png", ".jpg"))[:2]:
                shutil.copy(photo, two)
            source = two
        whole = {"random_weights": True, "steps": 2 if name.startswith("sd") else 1, "sample_share": 1}
        yield recipe.replace(data=source, options=options, **whole), Path(folder)


def real_run(name: str) -> list[str]:
    with prepared(name) as (recipe, _):
        return against_forecast(name, train(recipe))


def under_the_profiler(name: str) -> list[str]:
    """A run counts only its tensors. The allocator, like the forecast, counts the kernels' scratch memory too."""
    with prepared(name) as (recipe, scratch):
        with launch.begin(recipe, folder := RunFolder(scratch / "run")), count_allocations() as profiler:
            folder.log("status", status=training.train(recipe, folder, hardware.find("here"), False, lambda: False))
        run, allocator_bytes = nbmem.Run(folder.path), peak_bytes(profiler)
        sizes = run.peak_bytes, allocator_bytes, run.forecast_bytes
        return [name, *map(format_bytes, sizes), f"{run.forecast_bytes / allocator_bytes - 1:+.1%}"]


def main(names: list[str]) -> None:
    if unknown := set(names) - set(known := ["forecasts", "batches", "allocator", *REAL_RUNS]):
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
    if real := [name for name in names if name in REAL_RUNS]:
        print_table(FORECAST_COLUMNS, map(real_run, real))


if __name__ == "__main__":
    main(sys.argv[1:] or ["forecasts", "batches"])
