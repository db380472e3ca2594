"""Several ranks: python -m benchmarks.ranks [forecasts|measured|deepspeed]"""

import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.data.keypad import write_keypad_clips
from nbmem.forecast.wording import describe
from nbmem.units import format_bytes
from nbmem.worker.jobs import forecast

PLAIN = {"precision": "fp32", "optimizer": "adamw", "step_in_backward": False, "offload": "off", "micro_batch_size": 1}
FORECASTS = [  # Each with a batch of one clip for each GPU.
    ("2080ti", 1, {"precision": "fp32"}),
    ("2080ti", 2, {"precision": "fp32"}),
    ("2080ti", 2, PLAIN | {"engine": "fsdp", "checkpointing": "blocks"}),
    ("2080ti", 8, PLAIN | {"engine": "fsdp", "checkpointing": "blocks"}),
    ("2080ti", 8, PLAIN | {"engine": "zero3", "checkpointing": "blocks"}),
    ("3090", 4, PLAIN | {"engine": "ddp", "checkpointing": "off"}),
    ("3090", 4, PLAIN | {"engine": "zero1", "checkpointing": "off"}),
    ("3090", 4, PLAIN | {"engine": "zero3", "checkpointing": "off"}),
    ("3090", 4, PLAIN | {"engine": "fsdp", "checkpointing": "blocks"}),
]


def forecasts() -> None:
    """Print the forecasts that docs/several-gpus.md quotes."""

    def row(recipe: Recipe, card: str) -> list:
        answer = forecast(recipe, hardware.find(card)).estimate
        names = "engine", "precision", "optimizer", "checkpointing", "step_in_backward", "offload"
        sizes = answer.peak_bytes, answer.peak_bytes + answer.overhead_bytes, answer.host_bytes
        plan = describe({name: getattr(answer.recipe, name) for name in names})
        fits = "yes" if answer.fits else answer.verdict
        return [
            recipe.model,
            f"{recipe.gpus} x {card}",
            plan,
            *map(format_bytes, sizes),
            f"{answer.seconds_per_step:.0f}",
            fits,
        ]

    cases = [(Recipe("whisper-large-v3", gpus=n, batch_size=n, **asked), card) for card, n, asked in FORECASTS]
    cases += [
        (Recipe("flux.1-dev", gpus=2, **asked), "kaggle")
        for asked in ({}, {"train": "last:4", "frozen_precision": "nf4"})
    ]
    columns = "model", "GPUs", "plan", "tensors on each", "with overhead", "host RAM", "s a step", "fits"
    harness.print_table(columns, (row(*case) for case in cases))


def measured(engines: tuple[str, ...] = ("ddp", "fsdp")) -> None:
    """Train whisper-small on two CPU ranks, and print its memory beside the forecast."""
    with tempfile.TemporaryDirectory() as folder:
        write_keypad_clips(Path(folder), clips=3, seed=0)
        whole = {"data": folder, "gpus": 2, "batch_size": 2, "steps": 2, "checkpointing": "blocks", "sample_share": 0}
        results = ((one, harness.train(Recipe("whisper-small", engine=one, **whole | PLAIN))) for one in engines)
        rows = ([*harness.against_forecast(*pair), pair[1]["losses"]] for pair in results)
        harness.print_table([*harness.FORECAST_COLUMNS, "losses"], rows)


if __name__ == "__main__":
    benchmarks = {"forecasts": forecasts, "measured": measured, "deepspeed": lambda: measured(("zero3",))}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
