"""The worker's entry point. Given a job in NBMEM_JOB it trains that run, and otherwise it answers questions.

torch is imported only once the worker listens for its parent's end, because that import takes seconds.
"""

import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from nbmem import questions
from nbmem.hardware import Hardware
from nbmem.recipe import Recipe


def main() -> None:
    """Train or answer, until the parent is gone."""
    gc.set_threshold(200_000)  # Importing and tracing make millions of objects, and hardly any garbage.
    training_job = os.environ.pop("NBMEM_JOB", "")
    if training_job:
        _train(json.loads(training_job))
    questions.serve(_answer)


def _answer(job: str, arguments: dict[str, Any], asker: questions.Asker) -> Any:
    from nbmem.memory.patches import without_hub_kernels

    with without_hub_kernels():
        from nbmem.worker import jobs

        return jobs.run(job, _from_json(arguments), asker)


def _from_json(arguments: dict[str, Any]) -> dict[str, Any]:
    """Rebuild the arguments that are more than JSON. They are known by their names."""
    rebuilt = dict(arguments)
    if "recipe" in arguments:
        rebuilt["recipe"] = Recipe(**arguments["recipe"])
    if "hardware" in arguments:
        capability = tuple(arguments["hardware"]["capability"])
        rebuilt["hardware"] = Hardware(**arguments["hardware"] | {"capability": capability})
    if "folder" in arguments:
        rebuilt["folder"] = Path(arguments["folder"])
    return rebuilt


def _train(job: dict[str, Any]) -> NoReturn:
    """Train a run. A signal or the parent's end makes it save and stop."""
    stop = threading.Event()

    def interrupt(number: int, _: Any) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # So that a second one kills.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    threading.Thread(target=_stop_with_parent, args=(stop,), daemon=True).start()
    if os.environ.pop("NBMEM_OWN_LAUNCHER", ""):
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    os.chdir(job["directory"])

    from nbmem.memory.patches import without_hub_kernels

    with without_hub_kernels():
        from nbmem.worker.training import train_and_report

        run = _from_json(job)
        status = train_and_report(run["recipe"], run["folder"], run["hardware"], run["force"], stop.is_set)
    sys.stdout.flush()
    os._exit(1 if status == "failed" else 0)  # Tearing the libraries down in order takes seconds, and saves nothing.


def _stop_with_parent(stop: threading.Event) -> None:
    """Wait for standard input to end, which it does when the parent does."""
    while os.read(sys.stdin.fileno(), 2**10):
        pass
    stop.set()


def _end_with_launcher() -> None:
    """End at once if our launcher dies. It held the lock on the run's folder, so another run may now start there."""
    launcher = os.getppid()
    while launcher != 1 and os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    main()
