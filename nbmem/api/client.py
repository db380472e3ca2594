"""The worker, as the notebook's process uses it: to answer questions, and to train."""

import contextlib
import subprocess
import sys
from typing import Any

from nbmem import questions
from nbmem.questions import Closed as Closed
from nbmem.questions import child_environment
from nbmem.runs.launcher import launcher_arguments

WORKER_MODULE = "nbmem.worker"


class Worker(questions.Worker):
    """A process that has imported torch, and answers the jobs of `nbmem.worker.jobs`."""

    def __init__(self) -> None:
        super().__init__(WORKER_MODULE)


forecaster = Worker()  # It is kept between questions, because importing torch takes longer than most answers.
chatter = Worker()  # It holds the model that the user is chatting with.


def free_memory() -> None:
    """End the two long-lived workers. A run needs their RAM and the GPU for itself."""
    forecaster.close()
    chatter.close()


def ask_once(job: str, **arguments: Any) -> Any:
    """Ask a new worker one question, and end it."""
    with contextlib.closing(Worker()) as worker:
        return worker.ask(job, **arguments)


def spawn(stdout: Any, stderr: Any, pass_fds: tuple[int, ...], job: str, ranks: int = 1) -> subprocess.Popen:
    """Start the worker that trains `job`, or with several `ranks` a launcher that starts one worker for each.

    The run saves and stops when this process ends. The job is passed in the environment, because ranks share their
    launcher's standard input.
    """
    command = [sys.executable, "-m", WORKER_MODULE]
    environment = child_environment() | {"NBMEM_JOB": job}
    if ranks > 1:
        command = [sys.executable, *launcher_arguments(ranks), "-m", WORKER_MODULE]
        environment["NBMEM_OWN_LAUNCHER"] = "1"
    # In a session of its own, an interrupt reaches only us, and we decide what it means.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=environment,
        pass_fds=pass_fds,
        start_new_session=True,
    )
