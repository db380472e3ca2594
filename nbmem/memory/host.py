"""This process's use of host RAM."""

import resource
import sys
from pathlib import Path

import psutil

from nbmem.units import KIB


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    if (status := Path("/proc/self/status")).exists():
        # Linux's ru_maxrss starts from the parent's size, and this does not.
        for line in status.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)
