"""An exception as the parent is told of it."""

import errno
from typing import Any

from nbmem.errors import InputError, RunError


def describe_failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, InputError | RunError):
        message = str(error)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The disk is full. Free some space."
    elif type(error).__name__ == "OutOfMemoryError":  # Of ranks, which cannot plan again while they wait on each other.
        message = f"{gist(error)}. Resume with a lower gpu_memory, to plan leaner."
    else:
        message = f"{type(error).__name__}: {error}"
    return {"error": message, "is_input_error": isinstance(error, InputError)}


def gist(out_of_memory: BaseException) -> str:
    """CUDA's message goes on for a paragraph."""
    return ". ".join(str(out_of_memory).split(". ")[:2]).rstrip(".")
