"""Whether runs end inside `max_hours`, and use most of it: python -m benchmarks.max_hours [NUMBER ...]

Each is timed from outside, around the whole command, and has a backup, validations and samples.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.language import restaurants
from benchmarks.quality import spoken_digits
from nbmem.models.family import write_tiny

# Far more steps than fit, so that the limit is what ends each run.
OPEN = {"steps": 10**6, "warmup_steps": "auto", "lr": "auto", "sample_share": 0.1}
RUNS = [
    ("whisper-tiny", 3, lambda _: spoken_digits(batch_size=2).replace(validation_data=None)),
    ("whisper-tiny, decoder", 3, lambda _: spoken_digits(batch_size=2, train="decoder").replace(validation_data=None)),
    ("SmolLM2-135M", 3, lambda _: restaurants(batch_size=2)),
    ("SmolLM2-135M, LoRA", 3, lambda _: restaurants(batch_size=2, lora=8)),
    ("ddpm-cifar10", 2, lambda _: nbmem.Recipe("ddpm-cifar10", data=harness.shared("data/photos"), batch_size=2)),
    *(
        (f"tiny {family}", 1.5, lambda folder, family=family: write_tiny(family, folder))
        for family in ("flux", "svd", "f5", "wenet", "whisper")
    ),
]


def row(number: int) -> list:
    title, minutes, make = RUNS[number]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make(folder).replace(**OPEN, max_hours=minutes / 60, backup=folder / "copy").save(folder / "recipe.yaml")
        started_s = time.monotonic()
        command = [sys.executable, "-m", "nbmem", "train", folder / "recipe.yaml", "--out", folder / "run"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        share, run = (time.monotonic() - started_s) / 60 / minutes, nbmem.Run(folder / "run")
        assert run.status == "finished" and run.backup["model"]
        return [title, minutes, run.steps, f"{share:.0%}"]


if __name__ == "__main__":
    harness.print_table(["run", "minutes", "steps", "used"], map(row, map(int, sys.argv[1:] or range(len(RUNS)))))
