"""What the worker says when the GPU runs out of memory where it cannot plan again."""

from typing import Any

from nbmem import failures
from nbmem.errors import RunError
from nbmem.memory.out_of_memory import is_out_of_memory


def describe_failure(error: BaseException) -> dict[str, Any]:
    """Return the error that ended a run, as JSON for its last event."""
    if is_out_of_memory(error):  # As with several ranks, which cannot plan again while they wait on each other.
        error = RunError(f"{gist(error)}. Resume with a lower `gpu_memory`, for a leaner plan.")
    return failures.describe(error)


def gist(out_of_memory: BaseException) -> str:
    """Return the first two sentences of an out-of-memory error. CUDA's message goes on for a paragraph."""
    first_line = str(out_of_memory).partition("\n")[0]
    return ". ".join(first_line.split(". ")[:2]).rstrip(".")
