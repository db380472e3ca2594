"""The Hugging Face Hub's transfers, each in a process of its own, and what to say when it refuses a write."""

import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from nbmem import places
from nbmem.errors import InputError, RunError
from nbmem.files import disk_problem

T = TypeVar("T")
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def call_in_subprocess(what: str, function: Callable[..., T], *arguments: Any) -> T:
    """Xet's buffers reach gigabytes, and would count as the run's peak of host RAM. Arguments travel as JSON."""
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    command = [sys.executable, "-Pc", f"from {__name__} import _serve; _serve()", call]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"HF_TOKEN": token} if (token := places.secret_token()) else {}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout
        lines = child.stdout.readlines()
    if child.returncode:
        raise RunError(f"The {what} was killed, perhaps for want of RAM. HF_HUB_DISABLE_XET=1 needs less.")
    reply = json.loads(lines[-1])
    if "error" in reply:
        raise (InputError if reply["is_input_error"] else RunError)(reply["error"])
    return reply["answer"]


def _serve() -> None:
    """The other end of `call_in_subprocess`. Its input ends when the parent does, and so it never outlives that."""

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    module, name, arguments = json.loads(sys.argv[1])
    try:
        reply = {"answer": getattr(importlib.import_module(module), name)(*arguments)}
    except (InputError, RunError) as error:
        reply = {"error": str(error), "is_input_error": isinstance(error, InputError)}
    print(json.dumps(reply), flush=True)
    os._exit(0)


@contextlib.contextmanager
def writing_to_hub(repository: str, doing: str) -> Iterator[Any]:
    """Gives an `HfApi` with the user's token. `doing` is the subject of a sentence."""
    from huggingface_hub import HfApi, errors

    if not (token := places.hub_token()):
        raise InputError(
            f"{doing} needs a token with write access, from https://huggingface.co/settings/tokens: "
            f"{places.HOW_TO_LOG_IN}."
        )
    try:
        yield HfApi(token=token)
    except (InputError, RunError):
        raise
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            raise InputError(
                f"The hub does not let your token write to {repository}. Check the owner, the token and your storage."
            ) from None
        raise RunError(f"The hub answered with status {status}. Try again later.") from None
    except Exception as error:  # Whatever its HTTP library raises, which has changed between its releases.
        cure = disk_problem(error) or "Check the connection, and try again."
        raise RunError(f"{doing} failed ({type(error).__name__}). {cure}") from None
