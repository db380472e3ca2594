"""Two jobs taking turns at the whole machine. A shared machine's speed drifts by more than they differ."""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import psutil

TURN_S = 0.25  # Short beside a step, and long beside the time that the caches take to fill again.


@contextlib.contextmanager
def paused(root: psutil.Process) -> Iterator[None]:
    processes = [root, *root.children(recursive=True)]
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def in_turns(first: Callable[[], Any], second: Callable[[], Any]) -> list[Any]:
    """Their results. Each runs in a fresh process and is paused half of the time, even once the other has ended."""
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh) as one, ProcessPoolExecutor(1, fresh) as other:
        waiting = itertools.cycle([psutil.Process(pool.submit(os.getpid).result()) for pool in (one, other)])
        jobs = [one.submit(first), other.submit(second)]
        while not all(job.done() for job in jobs):
            with paused(next(waiting)):
                time.sleep(TURN_S)
        return [job.result() for job in jobs]
