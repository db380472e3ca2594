"""An exception in a child process, described for its parent. `errors.error_from` turns that into an exception again."""

from typing import Any

from nbmem.errors import Diverged, InputError, RunError
from nbmem.files import disk_problem
from nbmem.libraries import newer_than_tested


def describe(error: BaseException) -> dict[str, Any]:
    """Return an error as JSON: its message as `error`, `is_input_error`, and whatever else its kind carries."""
    message = explanation(error) or f"{type(error).__name__}: {error}"
    if isinstance(error, InputError):
        return {"error": message, "is_input_error": True} | error.question()
    failure = {"error": f"{message} {newer_than_tested()}".strip(), "is_input_error": False}
    if isinstance(error, Diverged):
        failure["has_diverged"] = True
    return failure


def explanation(error: BaseException) -> str | None:
    """Return an error's cause and fix for the user. None means that it may be a bug, and so needs its traceback."""
    if isinstance(error, InputError | RunError):
        return str(error)
    if isinstance(error, PermissionError):
        return f"There is no permission to use {error.filename}. Grant it, or choose another folder."
    return disk_problem(error)
