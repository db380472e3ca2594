"""Many examples, and many steps, on the tiny Whisper: python -m benchmarks.scale [examples|steps]"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

import nbmem
from benchmarks import harness
from nbmem.api import client
from nbmem.ui.controls import Still
from nbmem.ui.live import LiveView
from nbmem.units import format_bytes


def examples(tiny: nbmem.Recipe, folder: Path) -> None:
    """Print the time to the first step, and the memory, of runs on 10,000 and 100,000 clips."""

    def row(count: int) -> list:
        data = folder / f"{count}-clips"
        data.mkdir()
        clips = sorted(Path(tiny.data).glob("*.wav"))
        for index in range(count):
            (data / f"{index}.wav").hardlink_to(clips[index % len(clips)])
        (data / "metadata.csv").write_text("file,text\n" + "".join(f"{at}.wav,clip {at}\n" for at in range(count)))
        started_s = time.time()
        run = nbmem.train(tiny.replace(data=data, steps=20), folder / f"{count}-run")
        first, last = run.history.steps[0], run.history.steps[-1]
        return [
            f"{count:,}",
            f"{first['time'] - started_s:.0f}",
            *map(format_bytes, (run.peak_bytes, last["host_bytes"])),
        ]

    harness.print_table(["examples", "s to the first step", "tensors", "worker"], map(row, (10_000, 100_000)))


def steps(tiny: nbmem.Recipe, folder: Path) -> None:
    """Print memory and the time to redraw as a long run goes on. This process draws, as a notebook's kernel does."""
    run = nbmem.start(tiny.replace(steps=2000, batch_size=1), folder / "long")
    view = LiveView(run, run._sample, run._chat, Still())
    marks = [200, 1000, 2000]  # The steps that are still to be measured at.
    rows = []
    while marks:
        view.refresh()
        time.sleep(0.2)
        assert run.status != "failed", run.error
        if run.steps >= marks[0]:
            step = run.history.steps[marks.pop(0) - 1]
            draws_s = []
            for _ in range(5):
                started_s = time.process_time()
                view._draw_plots(run.history)
                draws_s.append(time.process_time() - started_s)
            sizes = step["peak_bytes"], step["host_bytes"], psutil.Process().memory_info().rss
            rows.append([step["step"], *map(format_bytes, sizes), f"{statistics.median(draws_s):.2f}"])
    run.stop()
    harness.print_table(["step", "tensors", "worker", "kernel", "s to redraw"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        recipe = nbmem.Recipe(**client.ask_once("tiny", family="whisper", folder=Path(name, "tiny")))
        benchmarks = {"examples": examples, "steps": steps}
        for benchmark in sys.argv[1:] or benchmarks:
            benchmarks[benchmark](recipe, Path(name))
