"""What the benchmarks share. Run each from the repository's root, as `python -m benchmarks.NAME`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import nbmem
from nbmem.questions import child_environment
from nbmem.units import format_bytes


def shared(path: str) -> Path:
    found = Path(__file__).parents[2] / "shared" / path
    if not found.exists():
        sys.exit(f"Skipped: this needs the reference data in ../shared/{path}")
    return found


def train(recipe: nbmem.Recipe, **options: Any) -> dict[str, Any]:
    """One run in a fresh process, from load to export. Gives its JSON, with the forecast under `forecast`."""
    with tempfile.TemporaryDirectory() as folder:
        run = nbmem.train(recipe, folder, **options)
        phases = {phase: format_bytes(size) for phase, size in run.forecast.phases.items()}
        print(f"Forecast: {phases}. Sampled at steps {list(run.history.samples)}.", file=sys.stderr)
        return run.to_dict() | {"forecast": run.forecast, "steps_s": [step["seconds"] for step in run.history.steps]}


def train_with_peer(module: str, recipe: nbmem.Recipe, folder: Path, *arguments: Path) -> dict[str, Any]:
    """Another library's run, in a fresh process with our worker's allocator settings. Gives the JSON that it prints."""
    recipe.save(folder / "peer.yaml")
    command = [sys.executable, "-m", f"benchmarks.{module}", folder / "peer.yaml", *arguments]
    output = subprocess.run(command, env=child_environment(), stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def against_forecast(name: str, result: dict[str, Any]) -> list[str]:
    """A row for `FORECAST_COLUMNS`, from what `train` gave."""
    forecast, row = result["forecast"], [name]
    for forecast_bytes, key in ((forecast.peak_bytes, "peak_bytes"), (forecast.host_bytes, "host_peak_bytes")):
        row += [format_bytes(result[key]), f"{forecast_bytes / result[key] - 1:+.1%}"]
    return [*row, f"{result['seconds_per_step']:.1f}"]


FORECAST_COLUMNS = "run", "tensors", "forecast off by", "whole process", "forecast off by", "s a step"


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """As Markdown, a row at a time, so that a long benchmark shows what it has."""
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
