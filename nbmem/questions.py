"""Asking a child process a question: the one way in which nbmem calls a function outside the user's own process.

The notebook must not import torch or keep a download's buffers, so such work runs in a child. A question is one line of
JSON on the child's standard input. The child writes any number of `{"doing": ...}` lines to its standard output, and
then one line with the `answer` or an `error`. It ends when its standard input closes, so it never outlives its parent.
"""

import contextlib
import dataclasses
import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from nbmem import failures
from nbmem.errors import RunError, error_from
from nbmem.places import secret_token

T = TypeVar("T")

STDERR_TAIL_BYTES = 2000  # How much of a dead child's standard error goes into the message.
_WITHDRAW = "withdraw"


def child_environment() -> dict[str, str]:
    """Return the environment variables of a child. The user's own values win over nbmem's defaults."""
    defaults = {
        "MALLOC_MMAP_THRESHOLD_": "65536",  # Or glibc keeps freed tensors, and the process grows by half.
        "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages win back the time that the setting above costs.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # Far less fragmentation.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    environment = defaults | dict(os.environ) | {"MPLBACKEND": "agg", "PYTHONSAFEPATH": "1"}
    home = Path(__file__).parents[1]
    if home.name not in ("site-packages", "dist-packages"):  # A checkout, which perhaps only this process knows of.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
    token = secret_token()  # Only the kernel can ask Colab for it.
    if token:
        environment["HF_TOKEN"] = token
    return environment


def describe_job(name: str, **arguments: Any) -> str:
    """Return a job as one line of JSON. Dataclasses become mappings, and paths become strings."""
    return json.dumps({"job": name, "directory": str(Path.cwd())} | arguments, default=_as_json)


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return str(value)


def cause_of_death(exit_code: int | None) -> str:
    """Return the likely reason why a child ended without a reply."""
    if exit_code == -signal.SIGKILL:
        return "The worker was killed, most likely for want of host RAM. Close other programs, or set `host_memory`."
    if exit_code:
        return f"The worker ended without a word (exit status {exit_code})."
    return "The worker ended without a word."


# The parent's side.


class Closed(RunError):
    """A question ended because its worker was closed. It may be asked again."""


class Died(RunError):
    """A worker ended by itself before it had answered."""


class Worker:
    """A child that runs `python -m MODULE` and answers one question at a time. It starts when it is first asked."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen | None = None
        self._killed_process: subprocess.Popen | None = None
        self._one_at_a_time = threading.Lock()
        self._token: str | None = None
        self._stderr: IO[bytes]

    def ask(self, job: str, on_progress: Callable[[str], None] = lambda _: None, **arguments: Any) -> Any:
        """Return the answer to a question, or raise the error that the worker met."""
        with self._one_at_a_time:
            reply = self._exchange(describe_job(job, **arguments), on_progress)
        if "error" not in reply:
            return reply["answer"]
        if child_environment().get("HF_TOKEN") != self._token:  # The user has added one since the worker started.
            self.close()
            return self.ask(job, on_progress, **arguments)
        raise error_from(reply)

    def withdraw(self) -> None:
        """Ask the worker to give up the question that another thread waits for. It keeps its cached dry runs."""
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), json.dumps({"job": _WITHDRAW}).encode() + b"\n")

    def close(self) -> None:
        """End the worker, which frees its memory at once. A question that another thread waits for raises `Closed`."""
        process = self._process
        if process:
            self._killed_process = process
            process.kill()
            process.wait()

    def _running_process(self) -> subprocess.Popen:
        if self._process is None or self._process.poll() is not None:
            environment = child_environment()
            self._token = environment.get("HF_TOKEN")
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
            # In a session of its own, an interrupt reaches only us, and we decide what it means.
            self._process = subprocess.Popen(
                [sys.executable, "-m", self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env=environment,
                start_new_session=True,
            )
        return self._process

    def _exchange(self, question: str, on_progress: Callable[[str], None]) -> dict[str, Any]:
        process = self._running_process()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(question.encode() + b"\n")
            process.stdin.flush()
            for line in process.stdout:
                reply = json.loads(line)
                if "doing" not in reply:
                    return reply
                on_progress(reply["doing"])
        except (BrokenPipeError, json.JSONDecodeError):  # It ended before it had read or written the whole line.
            pass
        except BaseException:
            self.close()  # Its late answer would be taken for the next question's.
            raise
        if process is self._killed_process:
            raise Closed("The worker was closed, to leave its memory to a run. Ask again.")
        process.stdin.close()
        exit_code = process.wait()
        self._stderr.seek(0)
        stderr_tail = self._stderr.read()[-STDERR_TAIL_BYTES:].decode(errors="replace")
        raise Died(f"{cause_of_death(exit_code)} {stderr_tail}".strip())


def call_once(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in a new child, which then ends. Arguments and result travel as JSON."""
    with contextlib.closing(Worker(__name__)) as worker:
        return worker.ask(function.__name__, module=function.__module__, arguments=arguments)


# The child's side.


@dataclasses.dataclass(frozen=True)
class Asker:
    """A job's link to the parent: it reports progress there, and learns whether the answer is still wanted."""

    tell: Callable[[str], None] = lambda doing: None  # Says what the job is doing now.
    has_withdrawn: Callable[[], bool] = lambda: False


def serve(answer: Callable[[str, dict[str, Any], Asker], Any]) -> NoReturn:
    """Reply to each question with `answer(job, arguments, asker)`, until the parent is gone."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What libraries print must not be taken for a reply.
    waiting: queue.Queue[dict[str, Any]] = queue.Queue()
    withdrawn = threading.Event()
    threading.Thread(target=_listen, args=(waiting, withdrawn), daemon=True).start()

    def send(reply: dict[str, Any]) -> None:
        print(json.dumps(reply), file=replies, flush=True)

    asker = Asker(tell=lambda doing: send({"doing": doing}), has_withdrawn=withdrawn.is_set)
    while True:
        arguments = waiting.get()
        os.chdir(arguments.pop("directory"))
        job = arguments.pop("job")
        try:
            reply = {"answer": answer(job, arguments, asker)}
        except Exception as error:
            reply = failures.describe(error)
            if not failures.explanation(error):
                reply["error"] += f"\n{traceback.format_exc()}"
        send(reply)


def _listen(waiting: queue.Queue, withdrawn: threading.Event) -> None:
    """Read questions on a thread of their own, so that a withdrawal and the parent's end are noticed in mid-job."""
    for line in os.fdopen(os.dup(sys.stdin.fileno())):
        question = json.loads(line)
        if question["job"] == _WITHDRAW:
            withdrawn.set()
        else:
            withdrawn.clear()
            waiting.put(question)
    os._exit(0)


def _call_by_name(name: str, question: dict[str, Any], _: Asker) -> Any:
    function = getattr(importlib.import_module(question["module"]), name)
    return function(*question["arguments"])


if __name__ == "__main__":
    serve(_call_by_name)
