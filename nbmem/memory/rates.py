"""The speeds that forecasts of time rest on, measured by the means that training uses."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

import torch

from nbmem.memory import cuda
from nbmem.memory.device import Device
from nbmem.memory.tiers import Tiers
from nbmem.places import cache_folder
from nbmem.units import MIB

TIMED_S = 0.5  # Long enough for a T4 to fall back to the clock that its power limit sustains.
MOVED_BYTES = 128 * MIB  # More than a processor's cache holds.


def measure_rates(device: Device) -> dict[str, float]:
    """By the names of Hardware's fields."""
    source, target = torch.ones(2, MOVED_BYTES, dtype=torch.uint8, device=device.place)
    return {
        "flops_16_per_s": _matrix_rate(device, torch.float16),
        "flops_32_per_s": _matrix_rate(device, torch.float32),
        "memory_bytes_per_s": 2 * MOVED_BYTES / _seconds(device, lambda: target.copy_(source)),
        "link_bytes_per_s": _link_rate(device),
        "disk_bytes_per_s": _disk_rate(),
    }


def _seconds(device: Device, work: Callable[[], object]) -> float:
    """Of one call. The first, which loads kernels and touches pages, is never the one that counts."""
    repeats = 1
    while True:
        started_s = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.is_cuda:
            cuda.synchronize()
        if (elapsed_s := time.perf_counter() - started_s) >= TIMED_S and repeats > 1:
            return elapsed_s / repeats
        repeats *= 2


def _matrix_rate(device: Device, dtype: torch.dtype) -> float:
    rows, width = 4096, 1024
    inputs, weight = (torch.randn(count, width, dtype=dtype, device=device.place) for count in (rows, width))
    with device.computing(dtype != torch.float32):
        return 2 * rows * width**2 / _seconds(device, lambda: torch.nn.functional.linear(inputs, weight))


def _link_rate(device: Device) -> float:
    """To host RAM and back, as an offloaded block travels."""
    storage = torch.ones(MOVED_BYTES, dtype=torch.uint8, device=device.place).untyped_storage()
    with closing(Tiers(device, host_room_bytes=MOVED_BYTES)) as tiers:
        pairs = [(storage, tiers.reserve(MOVED_BYTES, lasts=True))]

        def both_ways() -> None:
            for inward in (False, True):
                tiers.move(pairs, inward=inward).wait()

        return 2 * MOVED_BYTES / _seconds(device, both_ways)


def _disk_rate() -> float:
    """Written and read back. Whatever is offloaded to disk is too large for the page cache, so that is passed by."""
    content = bytearray(os.urandom(MIB) * (MOVED_BYTES // MIB))  # Some filesystems store no zeros.
    with tempfile.TemporaryFile(dir=cache_folder("offload")) as file:
        started_s = time.perf_counter()
        file.write(content)
        file.seek(0)
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # macOS lacks it.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.readinto(content)
        return 2 * MOVED_BYTES / (time.perf_counter() - started_s)
