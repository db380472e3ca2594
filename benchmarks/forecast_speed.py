"""How long forecasts take, and how much RAM: `python -m benchmarks.forecast_speed [MODEL ...]`."""

import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

import nbmem
from benchmarks import harness
from nbmem.api import launch
from nbmem.units import format_bytes

MODELS = "whisper-small", "whisper-large-v3", "qwen3-0.6b", "qwen3-8b", "sdxl", "flux.1-dev"
# Each but the first needs new dry runs, as the memory settings are planned again.
CHANGES = {"steps": 100}, {"batch_size": 2}, {"train": "last:4"}, {"lora": 16}


def from_cold(model: str) -> list[str]:
    """Plan in a new process. Return the time, and the most RAM that it and its worker held."""
    started_s = time.monotonic()
    peak_bytes = 0
    command = [sys.executable, "-m", "nbmem", "plan", "--model", model, "--hardware", "t4"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak_bytes = max(peak_bytes, sum(one.memory_info().rss for one in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert process.returncode == 0
    return [f"{time.monotonic() - started_s:.1f}", format_bytes(peak_bytes)]


def after_changes(model: str) -> Iterator[str]:
    """Yield the time that the panel waits for each change, once its first forecast is in."""
    recipe = nbmem.Recipe(model)
    launch.ask_forecaster("estimate", recipe, "t4", advice="never")
    for change in CHANGES:
        started_s = time.monotonic()
        launch.ask_forecaster("estimate", recipe.replace(**change), "t4", advice="never")
        yield f"{time.monotonic() - started_s:.1f}"


if __name__ == "__main__":
    changed = [f"`{name}={value}`" for change in CHANGES for name, value in change.items()]
    rows = ([model, *from_cold(model), *after_changes(model)] for model in sys.argv[1:] or MODELS)
    harness.print_table(["model", "first plan, s", "RAM, both processes", *changed], rows)
