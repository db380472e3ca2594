"""The dry run and its peers against GPU measurements that other people published.

`python -m benchmarks.published [--results FILE]`
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import print_table
from benchmarks.published_rows import Row, preset, read_rows, why_not_run
from nbmem import hardware
from nbmem.memory.budget import Budget
from nbmem.places import cache_folder
from nbmem.units import GIB, MIB, format_bytes

Forecasts = dict[str, dict[str, int]]  # By method, then by row.

PEERS = "parameters x 16", "accelerate", "MemTracker"
# By a row's `trace_with_transformers`. Rows that state no release run on the installed one, and some of those use LoRA.
PACKAGES = {
    "4.42": ["transformers==4.42.4", "tokenizers==0.19.1", "huggingface-hub==0.23.5", "numpy==1.26.4"],
    None: ["peft==0.22.0"],
}
# PyTorch's default CUBLAS_WORKSPACE_CONFIG=:4096:2:16:8, once for the forward thread and once for the backward one.
# `max_memory_allocated` counts it, and nbmem files it under overhead.
CUBLAS_BYTES = 2 * (8 * MIB + 128 * 1024)


def is_exact(row: Row) -> bool:
    """Return whether a row gives every setting, and counts only tensors as `peak_bytes` does."""
    return row["grade"] == "exact" and row["metric"] == "max_memory_allocated"


def install(packages: list[str]) -> Path:
    """Install these releases into a folder of their own in nbmem's cache, once, and return the folder."""
    folder = cache_folder("releases") / packages[0].replace("==", "-")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            subprocess.run([*pip, "--target", f"{scratch}/packages", *packages], check=True)
            Path(scratch, "packages").rename(folder)
    return folder


def read_forecasts(results: Path) -> Forecasts:
    """Return the forecasts that the file of results holds so far."""
    forecasts: Forecasts = defaultdict(dict)
    if results.exists():
        for line in map(json.loads, results.read_text().splitlines()):
            forecasts[line["method"]][line["id"]] = line["bytes"]
    return forecasts


def forecast(rows: list[Row], results: Path) -> Forecasts:
    """Make the forecasts that are missing, in one process for each release of transformers, and return them all."""
    known = read_forecasts(results)
    for release, packages in PACKAGES.items():
        jobs = [
            (method, row["id"])
            for method in ("nbmem", *PEERS)
            for row in rows
            if row.get("trace_with_transformers") == release and row["id"] not in known[method]
            if method == "nbmem" or is_exact(row)
        ]
        if jobs:
            folder = install(packages)
            settings = {"PYTHONPATH": str(folder), "HF_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1"}
            command = [sys.executable, "-m", "benchmarks.published_tracing", str(results)]
            subprocess.run(command, input=json.dumps(jobs), text=True, env=os.environ | settings, check=True)
    return read_forecasts(results)


def summary(rows: list[Row], forecasts: dict[str, int], added_bytes: int = 0) -> list[str]:
    """Return the number of rows, the median error, how many are within 8%, and the worst error."""
    errors = [(forecasts[row["id"]] + added_bytes) / row["bytes"] - 1 for row in rows]
    sizes = [abs(error) for error in errors]
    within = sum(size <= 0.08 for size in sizes)
    return [str(len(rows)), f"{statistics.median(sizes):.1%}", str(within), f"{max(errors, key=abs):+.1%}"]


def exact_table(rows: list[Row], forecasts: Forecasts) -> Iterator[list[str]]:
    """Yield a summary for each method. MemTracker cannot trace every row, so nbmem is also given on its rows."""
    exact = list(filter(is_exact, rows))
    tracked = [row for row in exact if forecasts["MemTracker"][row["id"]]]
    for group, methods in ((exact, ("nbmem", "parameters x 16", "accelerate")), (tracked, ("MemTracker", "nbmem"))):
        for method in methods:
            yield [method, *summary(group, forecasts[method])]
            if method in ("nbmem", "MemTracker"):
                yield [f"{method} + cuBLAS's workspace", *summary(group, forecasts[method], CUBLAS_BYTES)]


def model_table(rows: list[Row], forecasts: Forecasts) -> Iterator[list[str]]:
    """Yield a summary of nbmem's errors for each model and grade."""
    groups = defaultdict(list)
    for row in rows:
        if row["metric"] == "max_memory_allocated":
            groups[row["model"], row["grade"], "aside" if row["aside"] else "studied"].append(row)
    for key, group in groups.items():
        yield [*key, *summary(group, forecasts["nbmem"]), summary(group, forecasts["nbmem"], CUBLAS_BYTES)[1]]


def needed_bytes(row: Row, peak_bytes: int) -> int:
    """Return a peak of tensors with the overhead that nbmem adds on this row's GPU."""
    return peak_bytes + Budget(hardware.find(preset(row))).overhead_bytes(peak_bytes)


def overhead_table(rows: list[Row], peaks: dict[str, int]) -> Iterator[list[str]]:
    """Yield the rows that also count overhead.

    Reserved memory leaves out the context. Where a source measured its own context, that replaces nbmem's.
    """
    for row in rows:
        if row["metric"] in ("max_memory_reserved", "nvidia-smi"):
            peak_bytes = peaks[row["id"]]
            context_bytes = Budget(hardware.find(preset(row))).context_bytes
            counted_bytes = row.get("context_bytes", context_bytes) if row["metric"] == "nvidia-smi" else 0
            total_bytes = needed_bytes(row, peak_bytes) - context_bytes + counted_bytes
            sizes = map(format_bytes, (row["bytes"], peak_bytes, total_bytes))
            yield [row["id"], row["grade"], row["metric"], *sizes, f"{total_bytes / row['bytes'] - 1:+.1%}"]


def out_of_memory_table(rows: list[Row], peaks: dict[str, int]) -> Iterator[list[str]]:
    """Yield a verdict on each out-of-memory report. It takes the card's nominal size, and so errs towards "fits"."""
    for row in rows:
        if row["metric"] == "oom":
            card_bytes = int(re.findall(r"(\d+)GB", row["gpu"])[0]) * GIB
            total_bytes = needed_bytes(row, peaks[row["id"]])
            verdict = "FITS" if total_bytes <= card_bytes else "does not fit"
            yield [row["id"], row["grade"], row["gpu"], format_bytes(total_bytes), verdict]


def main(results: Path) -> None:
    everything = read_rows()
    rows = [row for row in everything if not why_not_run(row)]
    forecasts = forecast(rows, results)
    errors = ("rows", "median error", "within 8%", "worst")
    print_table(("exact max_memory_allocated", *errors), exact_table(rows, forecasts))
    print_table(("model", "grade", "part", *errors, "median with cuBLAS's workspace"), model_table(rows, forecasts))
    columns = "row", "grade", "counter", "published", "tensors", "with overhead", "off by"
    print_table(columns, overhead_table(rows, forecasts["nbmem"]))
    print_table(
        ("out of memory", "grade", "card", "forecast", "verdict"), out_of_memory_table(rows, forecasts["nbmem"])
    )
    print_table(("not run", "why"), ((row["id"], why_not_run(row)) for row in everything if why_not_run(row)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--results", type=Path, help="Keeps the forecasts, so that a second run makes only the rest.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.results or Path(scratch, "results.jsonl"))
