"""How long a forecast of whisper-large-v3 takes, and how much RAM: `python -m benchmarks.forecast_speed`."""

import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

import nbmem
from benchmarks import harness
from nbmem.api import launch
from nbmem.units import format_bytes

MODEL = "whisper-large-v3"
DECIDED = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "blocks"}


def from_cold(*arguments: str) -> list[str]:
    """Run a command in a new process. Return it, its time, and the most RAM that it and its worker held."""
    started_s = time.monotonic()
    peak_bytes = 0
    command = [sys.executable, "-m", "nbmem", *arguments, "--model", MODEL, "--hardware", "t4"]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak_bytes = max(peak_bytes, sum(one.memory_info().rss for one in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert process.returncode == 0
    return [f"nbmem {' '.join(arguments)}", f"{time.monotonic() - started_s:.1f}", format_bytes(peak_bytes)]


def rows() -> Iterator[list[str]]:
    """Yield the table's rows: first the commands from cold, and then the panel's questions to a warm worker."""
    yield from_cold("estimate")
    yield from_cold("estimate", *(f"--{name.replace('_', '-')}={value}" for name, value in DECIDED.items()))
    yield from_cold("plan")
    recipe = nbmem.Recipe(MODEL)
    launch.ask_forecaster("estimate", recipe, "t4", advice="never")
    for change in ({"batch_size": 4}, {"train": "decoder"}, {"optimizer": "adafactor"}, DECIDED, {}):
        started_s = time.monotonic()
        launch.ask_forecaster("estimate", recipe.replace(**change), "t4", advice="never")
        yield [f"the panel's question, changed by {change or 'nothing'}", f"{time.monotonic() - started_s:.2f}", ""]


if __name__ == "__main__":
    harness.print_table(["", "seconds", "RAM, both processes"], rows())
