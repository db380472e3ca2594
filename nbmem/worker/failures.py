"""An exception as the parent is told of it."""

from typing import Any

from nbmem.errors import Diverged, InputError, RunError
from nbmem.files import disk_problem


def describe_failure(error: BaseException) -> dict[str, Any]:
    message = explanation(error) or f"{type(error).__name__}: {error}"
    failure = {"error": message, "is_input_error": isinstance(error, InputError)}
    if isinstance(error, InputError):
        failure |= error.question()
    return failure | ({"has_diverged": True} if isinstance(error, Diverged) else {})


def explanation(error: BaseException) -> str | None:
    """None for what may be a bug, and so needs its traceback."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if isinstance(error, PermissionError):
        return f"There is no permission to use {error.filename}. Grant it, or choose another folder."
    if type(error).__name__ == "OutOfMemoryError":  # Of ranks, which cannot plan again while they wait on each other.
        return f"{gist(error)}. Resume with a lower gpu_memory, to plan leaner."
    return disk_problem(error)


def gist(out_of_memory: BaseException) -> str:
    """CUDA's message goes on for a paragraph."""
    return ". ".join(str(out_of_memory).split(". ")[:2]).rstrip(".")
