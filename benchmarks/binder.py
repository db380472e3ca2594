"""The memory that the first two notebooks take, with every process that they start: python -m benchmarks.binder"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

import nbclient
import nbformat
import psutil

from benchmarks import harness
from nbmem.tutorials.packing import tutorials
from nbmem.units import format_bytes


def children_bytes() -> int:
    """An upper bound: pages that several processes share count for each."""
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total_bytes += process.memory_info().rss
    return total_bytes


def peak_bytes(name: str) -> int:
    notebook, most_bytes = nbformat.read(tutorials()[name], as_version=4), 0
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        running = pool.submit(nbclient.execute, notebook, cwd=folder, timeout=None)
        while wait([running], timeout=0.5).not_done:
            most_bytes = max(most_bytes, children_bytes())
        running.result()
    return most_bytes


if __name__ == "__main__":
    harness.print_table(
        ["notebook", "peak"], ([name, format_bytes(peak_bytes(name))] for name in ("quickstart", "memory"))
    )
