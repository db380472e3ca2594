"""Measures the rates that forecasts of time rest on, by the same means that training uses."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import closing

import torch
import torch.nn.functional as F

from nbmem.hardware import FAST_FLOPS_PER_S
from nbmem.memory import cuda
from nbmem.memory.device import Device
from nbmem.memory.kernel_times import HEAD_TILE, attention_flops
from nbmem.memory.tiers import Tiers
from nbmem.places import cache_folder
from nbmem.units import MIB

TIMED_S = 0.5  # Long enough for a T4 to fall back to the clock that its power limit sustains.
MOVED_BYTES = 128 * MIB  # More than a processor's cache holds.


def measure_rates(device: Device) -> dict[str, float]:
    """Return the measured rates, by the names of Hardware's fields."""
    memory_rate = _memory_rate(device)
    fp32_rate = _matrix_rate(device, torch.float32, memory_rate)
    forward_rate, backward_rate = _attention_rates(device, memory_rate, is_fast=fp32_rate > FAST_FLOPS_PER_S)
    return {
        "flops_16_per_s": _matrix_rate(device, torch.float16, memory_rate),
        "flops_32_per_s": fp32_rate,
        "attention_flops_per_s": forward_rate,
        "attention_backward_flops_per_s": backward_rate,
        "memory_bytes_per_s": memory_rate,
        "link_bytes_per_s": _link_rate(device),
        "disk_bytes_per_s": _disk_rate(),
    }


def _seconds(device: Device, work: Callable[[], object]) -> float:
    """Return the time of one call of `work`. The first call never counts: it loads kernels and touches pages."""
    repeats = 1
    while True:
        started_s = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.is_cuda:
            cuda.synchronize()
        elapsed_s = time.perf_counter() - started_s
        if elapsed_s >= TIMED_S and repeats > 1:
            return elapsed_s / repeats
        repeats *= 2


def _arithmetic_rate(flops: int, seconds: float, moving_s: float) -> float:
    """Return the FLOP/s of a kernel's arithmetic alone, because a forecast adds the time to move its bytes.

    At most half of the time is put down to moving, in case a cache has served most of the bytes.
    """
    return flops / max(seconds - moving_s, seconds / 2)


def _memory_rate(device: Device) -> float:
    """Return the bytes a second that a copy on the device reads and writes."""
    source, target = torch.ones(2, MOVED_BYTES, dtype=torch.uint8, device=device.place)
    return 2 * MOVED_BYTES / _seconds(device, lambda: target.copy_(source))


def _matrix_rate(device: Device, dtype: torch.dtype, memory_rate: float) -> float:
    """Return the FLOP/s of a linear layer of a common size."""
    rows, width = 4096, 1024
    inputs = torch.randn(rows, width, dtype=dtype, device=device.place)
    weight = torch.randn(width, width, dtype=dtype, device=device.place)
    with device.computing(dtype != torch.float32):
        seconds = _seconds(device, lambda: F.linear(inputs, weight))
    moving_s = (2 * inputs.nbytes + weight.nbytes) / memory_rate
    return _arithmetic_rate(2 * rows * width**2, seconds, moving_s)


def _attention_rates(device: Device, memory_rate: float, is_fast: bool) -> tuple[float, float]:
    """Return the FLOP/s of attention's forward pass and of its backward pass, in fp16 with no mask."""
    # A GPU runs the heads side by side, and needs many to be kept busy. A CPU would take minutes over so many.
    heads, tokens = (128, 2048) if is_fast else (2, 512)
    shape = torch.Size([1, heads, tokens, HEAD_TILE])
    inputs = [torch.randn(shape, dtype=torch.float16, device=device.place, requires_grad=True) for _ in "qkv"]
    query, key, value = inputs
    with device.computing(in_16_bits=True):
        forward_s = _seconds(device, lambda: F.scaled_dot_product_attention(query, key, value))
        output = F.scaled_dot_product_attention(query, key, value)
        gradient = torch.randn_like(output)
        backward_s = _seconds(device, lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True))
    # Forward moves the queries, keys, values and output. Backward moves those and their gradients.
    moving_s = 4 * output.nbytes / memory_rate
    return (
        _arithmetic_rate(attention_flops(shape, tokens, backward=False), forward_s, moving_s),
        _arithmetic_rate(attention_flops(shape, tokens, backward=True), backward_s, 2 * moving_s),
    )


def _link_rate(device: Device) -> float:
    """Return the bytes a second to host RAM and back, as an offloaded block travels."""
    storage = torch.ones(MOVED_BYTES, dtype=torch.uint8, device=device.place).untyped_storage()
    with closing(Tiers(device, host_room_bytes=MOVED_BYTES)) as tiers:
        pairs = [(storage, tiers.reserve(MOVED_BYTES, lasts=True))]

        def out_and_back() -> None:
            tiers.move(pairs, inward=False).wait()
            tiers.move(pairs, inward=True).wait()

        return 2 * MOVED_BYTES / _seconds(device, out_and_back)


def _disk_rate() -> float:
    """Return the bytes a second at which a file is written and read back.

    The page cache is emptied in between, because whatever is offloaded to disk is too large to stay in it.
    """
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
