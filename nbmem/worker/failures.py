"""An exception as the parent is told of it."""

import errno
from typing import Any

from nbmem.errors import InputError, RunError


def describe_failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, InputError | RunError):
        message = str(error)
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        message = "The disk is full. Free some space."
    else:
        message = f"{type(error).__name__}: {error}"
    return {"error": message, "is_input_error": isinstance(error, InputError)}
