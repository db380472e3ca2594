"""Starting the worker, and asking it questions. It ends when its standard input closes, so it never outlives us."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbmem.errors import RunError, error_from
from nbmem.hardware import Hardware
from nbmem.places import secret_token
from nbmem.recipe import Recipe
from nbmem.runs.launcher import launcher_arguments


def worker_environment() -> dict[str, str]:
    defaults = {
        "MALLOC_MMAP_THRESHOLD_": "65536",  # Or glibc keeps freed tensors, and the process grows by half.
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages win back the time that costs.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # Far less fragmentation.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    environment = defaults | dict(os.environ) | {"MPLBACKEND": "agg", "PYTHONSAFEPATH": "1"}
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):  # A checkout, perhaps known to this process alone.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    return environment | ({"HF_TOKEN": token} if (token := secret_token()) else {})  # Only the kernel can ask Colab.


def spawn(
    stdout: Any,
    stderr: Any,
    pass_fds: tuple[int, ...] = (),
    job: str = "",
    ranks: int = 1,
    environment: dict[str, str] | None = None,
) -> subprocess.Popen:
    """In a session of its own, so that an interrupt reaches only us, and we decide what it means.

    Ranks share the launcher's standard input, so a first `job` travels in the environment.
    """
    return subprocess.Popen(
        [sys.executable, *(launcher_arguments(ranks) if ranks > 1 else ()), "-m", "nbmem.worker"],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env=(environment or worker_environment()) | {"NBMEM_JOB": job, "NBMEM_OWN_LAUNCHER": "1" * (ranks > 1)},
        pass_fds=pass_fds,
        start_new_session=True,
    )


def describe_job(name: str, **arguments: Any) -> str:
    return json.dumps({"job": name, "directory": str(Path.cwd())} | arguments, default=_plain)


def _plain(value: Any) -> Any:
    return dataclasses.asdict(value) if isinstance(value, Recipe | Hardware) else str(value)


def cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "The worker was killed, most likely for want of host RAM. Close other programs, or set host_memory."
    return f"The worker ended without a word{f' (exit status {exit_code})' if exit_code else ''}."


class Closed(RunError):
    """A question ended because its worker was closed, and may be asked again."""


class Worker:
    """A worker that answers one question at a time, and starts again if it was closed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._closed: subprocess.Popen | None = None
        self._turn = threading.Lock()

    def ask(self, job: str, on_progress: Callable[[str], None] = lambda _: None, **arguments: Any) -> Any:
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._errors = tempfile.TemporaryFile()  # noqa: SIM115
                self._environment = worker_environment()
                self._process = spawn(subprocess.PIPE, self._errors, environment=self._environment)
            process = self._process
            assert process.stdin and process.stdout
            try:
                process.stdin.write(describe_job(job, **arguments).encode() + b"\n")
                process.stdin.flush()
                while (line := process.stdout.readline()).startswith(b'{"doing":'):
                    on_progress(json.loads(line)["doing"])
            except BrokenPipeError:
                line = b""
            except BaseException:
                self.close()  # Its late answer would be taken for the next question's.
                raise
            if not line and process is self._closed:
                raise Closed("The worker was closed, to leave its memory to a run. Ask again.")
            if not line:
                self._errors.seek(0)
                last_words = self._errors.read()[-2000:].decode(errors="replace")
                raise RunError(f"{cause_of_death(process.wait())} {last_words}".strip())
        reply = json.loads(line)
        if "error" not in reply:
            return reply["answer"]
        if worker_environment().get("HF_TOKEN") != self._environment.get("HF_TOKEN"):  # Added since it started.
            self.close()
            return self.ask(job, on_progress, **arguments)
        raise error_from(reply)

    def withdraw(self) -> None:
        """A forecast in progress on another thread ends soon, in a RunError. What it has worked out is kept."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), b'{"job": "withdraw"}\n')

    def close(self) -> None:
        """Gives its RAM back at once. A question in progress on another thread ends in `Closed`."""
        if process := self._process:
            self._closed = process
            process.kill()
            process.wait()


forecaster = Worker()  # Kept between questions, because importing torch takes longer than most answers.
chatter = Worker()  # Holds the model that a chat is with.


def free_memory() -> None:
    """Before a run or a sample, which need the RAM and the device for themselves."""
    forecaster.close()
    chatter.close()


def ask_once(job: str, **arguments: Any) -> Any:
    worker = Worker()
    try:
        return worker.ask(job, **arguments)
    finally:
        worker.close()
