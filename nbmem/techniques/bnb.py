"""bitsandbytes, imported only by the runs that use it."""

import functools
import importlib
import logging
import sys
from typing import Any
from unittest import mock

from nbmem.memory.modes import on_host


@functools.cache
def functional() -> Any:
    # On some CPUs its import asks the hub for a kernel that we never call, and warns if it gets none.
    hidden = "kernels" not in sys.modules
    if hidden:
        sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        with on_host(), mock.patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
            return importlib.import_module("bitsandbytes.functional")
    finally:
        if hidden:
            del sys.modules["kernels"]
