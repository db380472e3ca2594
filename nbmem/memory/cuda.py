"""Every call into torch.cuda: opening the GPU, its allocator's counters, pinned memory, and copies on side streams."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.tracker import Meter
from nbmem.units import MIB, Breakdown

STAGING_BYTES = 32 * MIB  # The size of each of `Staging`'s two pinned buffers. torch rounds those to a power of two.
# What torch's allocator must leave free. The driver loads each kernel at its first use, cuBLAS and cuDNN make their
# handles, and NCCL connects its channels, all in memory of their own. Both figures are allowances, not measurements.
LIBRARY_HEADROOM_BYTES = 128 * MIB
NCCL_HEADROOM_BYTES = 128 * MIB
ALLOCATOR_GRANULARITY_BYTES = 512

# Fills or empties a buffer on the host. It is given the buffer, and the offset of the buffer's bytes in the tensor.
Exchange = Callable[[np.ndarray, int], None]


def is_available() -> bool:
    return torch.cuda.is_available()


def open_gpu() -> torch.device:
    """Return this process's GPU. Raise if this build of torch cannot compute on it."""
    if not is_available():
        raise InputError(
            f"This machine has a GPU that torch {torch.__version__} cannot use. Install a CUDA build of torch, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    gpu = torch.device("cuda", torch.cuda.current_device())
    major, minor = torch.cuda.get_device_capability(gpu)
    if 10 * major + minor < _oldest_architecture():
        raise InputError(
            f"torch {torch.__version__} has no kernels for this {torch.cuda.get_device_name(gpu)}. "
            "Choose a T4 or a newer GPU, or install an older torch."
        )
    return gpu


def _oldest_architecture() -> int:
    """Return the lowest compute capability that torch has kernels for, such as 75 for `sm_75`."""
    names = [name for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
    return min((int(name.removeprefix("sm_").rstrip("af")) for name in names), default=0)


def choose_gpu(index: int) -> None:
    torch.cuda.set_device(index)


def cap(gpu: torch.device, limit_bytes: int | None, *, has_peers: bool = False) -> None:
    """Make torch's allocator stop at `limit_bytes`, and in any case before the GPU is full.

    Without a cap, its cache grows until the GPU is full, and a library that then needs memory fails. At a cap, the
    allocator first frees its cache, and then raises an `OutOfMemoryError` from which a run can plan again.
    """
    cap_bytes = free_or_cached_bytes() - LIBRARY_HEADROOM_BYTES
    if has_peers:
        cap_bytes -= NCCL_HEADROOM_BYTES
    if limit_bytes is not None:
        cap_bytes = min(cap_bytes, limit_bytes)
    total_bytes = torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, max(1, cap_bytes) / total_bytes), gpu)


def lift_cap(gpu: torch.device) -> None:
    torch.cuda.set_per_process_memory_fraction(1.0, gpu)


def release_cache() -> None:
    torch.cuda.empty_cache()


def synchronize() -> None:
    torch.cuda.synchronize()


def allocated_bytes() -> int:
    return torch.cuda.memory_allocated()


def free_or_cached_bytes() -> int:
    """Return the GPU's memory, less that of other processes and of this one's context."""
    free_bytes, _ = torch.cuda.mem_get_info()
    return free_bytes + torch.cuda.memory_reserved()


def versions() -> dict[str, str]:
    return {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}


def pinned(tensor: Tensor, gpu: torch.device) -> Tensor:
    """Return a copy of a host tensor in pinned memory."""
    with torch.cuda.device(gpu):  # A new thread begins on the first GPU, and would open a context there.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)


def pin_in_place(tensor: Tensor) -> bool:
    """Pin a host tensor where it lies, and return whether the driver agreed. The caller must `unpin` it.

    This takes exactly the tensor's bytes, where torch's own pinned memory would round them up to a power of two.
    """
    error_code = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
    if error_code == 0:
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the refusal once more, at the next launch.
        torch.ones(1, device="cuda")
    return False


def unpin(tensor: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class CudaMeter(Meter):
    """Measures with the allocator's counters, which cost nothing per operation. What has no tag is an activation."""

    READ_EVERY_S = 0.005  # Reading the counters at every gradient would slow the step.

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._read_at_s = 0.0
        super().__init__(ALLOCATOR_GRANULARITY_BYTES)
        self.take_peak()

    def tag(self, tensor: Tensor, category: str) -> None:
        if tensor.is_cuda:
            super().tag(tensor, category)
        if time.monotonic() - self._read_at_s > self.READ_EVERY_S:
            self._read_counters()

    def peak(self) -> Breakdown:
        self._read_counters()
        return super().peak()

    def take_peak(self) -> Breakdown:
        peak = super().take_peak()
        torch.cuda.reset_peak_memory_stats(self._gpu)
        return peak

    def _adopt(self, storage: torch.UntypedStorage) -> Any:
        """Count a storage from now on. The allocator's peak has it already, so the peak needs no correction."""
        return self._add(storage)

    def _read_counters(self) -> None:
        """If the allocator saw a new peak, explain it by what is tagged now, and call the rest activations."""
        self._read_at_s = time.monotonic()
        peak_bytes = torch.cuda.max_memory_allocated(self._gpu)
        if peak_bytes > self._peak_bytes:
            self._mark_peak()
            self._peak["activations"] += peak_bytes - self._peak_bytes
            self._peak_bytes = peak_bytes


class EarlyUploads:
    """Copies pinned tensors to the GPU before they are needed, on a side stream, while the main stream computes."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._stream = torch.cuda.Stream(gpu)
        self._arrived: Any = None
        # Each copy by its source's place. The source is kept too, so that no other tensor can take that place.
        self._copies: dict[tuple, tuple[Tensor, Tensor]] = {}

    def start(self, tensors: Iterable[Tensor]) -> None:
        """Start copying these, in place of any that were never taken."""
        self._copies.clear()
        # Memory that is allocated on the side stream is not in use by the main one, so the copies need not wait.
        with torch.cuda.stream(self._stream):
            for tensor in tensors:
                if tensor.numel() and tensor.is_pinned():
                    self._copies[_place_of(tensor)] = tensor, tensor.to(self._gpu, non_blocking=True)
        self._arrived = self._stream.record_event()

    def take(self, tensor: Tensor) -> Tensor | None:
        """Return the copy of this host tensor, if one was started. The main stream waits until it has arrived."""
        _, copy = self._copies.pop(_place_of(tensor), (None, None))
        if copy is not None:
            main = torch.cuda.current_stream(self._gpu)
            main.wait_event(self._arrived)
            copy.record_stream(main)
        return copy


def _place_of(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Staging:
    """Copies between the GPU and the host on side streams, while the main stream computes.

    Pinned host memory is copied directly, on one stream. Other host memory and files pass through two pinned buffers,
    on another stream: one buffer is filled or emptied while the other is in transit.
    """

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._staged_stream = torch.cuda.Stream(gpu)
        self._direct_stream = torch.cuda.Stream(gpu)
        self._buffers = [torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]

    def mark(self) -> Any:
        """Return an event for all that the main stream has been asked to do. A copy asked for now must wait for it."""
        return torch.cuda.current_stream(self._gpu).record_event()

    def start_copies(self, pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        """Start direct copies of (target, source), and return a function that makes the main stream wait for them."""
        self._direct_stream.wait_event(self.mark())
        with torch.cuda.stream(self._direct_stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        done = self._direct_stream.record_event()
        return lambda: torch.cuda.current_stream(self._gpu).wait_event(done)

    def finish_copies(self) -> None:
        """Make the host wait for every direct copy."""
        self._direct_stream.synchronize()

    def copy_in(self, target: Tensor, fill: Exchange, mark: Any) -> None:
        """Fill a flat tensor of bytes on the GPU through the buffers, and wait until it has arrived."""
        stream = self._staged_stream
        stream.wait_event(mark)
        with torch.cuda.stream(stream):
            for offset, part, buffer in self._parts(target):
                fill(buffer.numpy(), offset)
                stream.synchronize()  # The other buffer, which is filled next, has then left.
                part.copy_(buffer, non_blocking=True)
        stream.synchronize()

    def copy_out(self, source: Tensor, empty: Exchange, mark: Any) -> None:
        """Hand a flat tensor of bytes on the GPU to `empty`, a buffer at a time."""
        stream = self._staged_stream
        stream.wait_event(mark)
        previous: tuple[np.ndarray, int] | None = None
        with torch.cuda.stream(stream):
            for offset, part, buffer in self._parts(source):
                stream.synchronize()  # The previous part has then arrived in the other buffer.
                buffer.copy_(part, non_blocking=True)
                if previous:
                    empty(*previous)
                previous = buffer.numpy(), offset
        stream.synchronize()
        if previous:
            empty(*previous)

    def _parts(self, flat: Tensor) -> list[tuple[int, Tensor, Tensor]]:
        """Cut a tensor into parts that take turns at the buffers. Return each as (offset, part, buffer)."""
        parts = []
        for index, offset in enumerate(range(0, len(flat), STAGING_BYTES)):
            part = flat[offset : offset + STAGING_BYTES]
            parts.append((offset, part, self._buffers[index % 2][: len(part)]))
        return parts
