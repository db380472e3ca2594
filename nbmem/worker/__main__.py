"""Reads one job a line from standard input, and writes one reply a line. torch is imported when a job needs it."""

import gc
import itertools
import json
import logging
import os
import queue
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from nbmem.hardware import Hardware
from nbmem.recipe import Recipe
from nbmem.worker.failures import describe_failure, explanation


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What libraries print must not be taken for a reply.
    gc.set_threshold(200_000)  # Importing and tracing make millions of objects, and hardly any garbage.
    _hide_hub_kernels()
    jobs: queue.Queue[dict[str, Any]] = queue.Queue()
    stop, withdrawn = threading.Event(), threading.Event()
    threading.Thread(target=_listen, args=(os.environ.pop("NBMEM_JOB", ""), jobs, stop, withdrawn), daemon=True).start()

    def send(reply: dict[str, Any]) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    if os.environ.pop("NBMEM_OWN_LAUNCHER", ""):
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    while True:
        job = jobs.get()
        name = job.pop("job")
        os.chdir(job.pop("directory"))
        arguments = {key: _READERS.get(key, lambda value: value)(value) for key, value in job.items()}
        if name == "train":
            _train(arguments, stop)
        try:
            from nbmem.worker.jobs import JOBS, asker

            asker.tell, asker.has_withdrawn = lambda doing: send({"doing": doing}), withdrawn.is_set
            reply = {"answer": JOBS[name](**arguments)}
        except Exception as error:
            reply = describe_failure(error)
            if not explanation(error):
                reply["error"] += f"\n{traceback.format_exc()}"
        send(reply)


_READERS: dict[str, Any] = {
    "recipe": lambda values: Recipe(**values),
    "hardware": lambda values: Hardware(**values | {"capability": tuple(values["capability"])}),
    "folder": Path,
}


def _hide_hub_kernels() -> None:
    """We call none. But diffusers imports bitsandbytes, which on some CPUs asks the hub for one and warns."""
    sys.modules["kernels"] = None  # type: ignore[assignment]
    logging.getLogger("bitsandbytes.backends.cpu.ops").disabled = True


def _listen(first_job: str, jobs: queue.Queue, stop: threading.Event, withdrawn: threading.Event) -> None:
    """The end of the input is the parent's death. A run then saves before it ends."""
    is_training = False
    for line in itertools.chain(filter(None, [first_job]), os.fdopen(os.dup(sys.stdin.fileno()))):
        job = json.loads(line)
        if job["job"] == "withdraw":
            withdrawn.set()
            continue
        withdrawn.clear()
        is_training = job["job"] == "train"
        jobs.put(job)
    if not is_training:
        os._exit(0)
    stop.set()


def _end_with_launcher() -> None:
    """It holds the claim on the run's folder."""
    launcher = os.getppid()
    while os.getppid() == launcher != 1:
        time.sleep(0.2)
    os._exit(1)


def _train(arguments: dict[str, Any], stop: threading.Event) -> None:
    def interrupt(number: int, _: Any) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # So that a second one kills.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    from nbmem.worker.training import train_and_report

    status = train_and_report(**arguments, should_stop=stop.is_set)
    sys.stdout.flush()
    os._exit(int(status == "failed"))  # Tearing the libraries down in order takes seconds, and saves nothing.


if __name__ == "__main__":
    main()
