"""Every call into torch.cuda."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.tracker import Meter
from nbmem.units import MIB, Breakdown

STAGING_BYTES = 32 * MIB  # Pinned memory rounds up to a power of two, so two small buffers carry everything.


def is_available() -> bool:
    return torch.cuda.is_available()


def open_gpu(limit_bytes: int | None) -> torch.device:
    if not is_available():
        raise InputError(
            f"This machine has a GPU that torch {torch.__version__} cannot use. Install a CUDA build of torch, "
            'or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
        )
    gpu = torch.device("cuda", torch.cuda.current_device())
    oldest = min((int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name[:3] == "sm_"), default=0)
    major, minor = torch.cuda.get_device_capability(gpu)
    if 10 * major + minor < oldest:
        raise InputError(
            f"torch {torch.__version__} has no kernels for this {torch.cuda.get_device_name(gpu)}. "
            "Choose a T4 or a newer GPU, or install an older torch."
        )
    if limit_bytes is not None:
        cap(gpu, limit_bytes)
    return gpu


def choose_gpu(index: int) -> None:
    torch.cuda.set_device(index)


def cap(gpu: torch.device, limit_bytes: int | None) -> None:
    total_bytes = torch.cuda.get_device_properties(gpu).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (limit_bytes or total_bytes) / total_bytes), gpu)


def release_cache() -> None:
    torch.cuda.empty_cache()


def synchronize() -> None:
    torch.cuda.synchronize()


def allocated_bytes() -> int:
    return torch.cuda.memory_allocated()


def free_or_cached_bytes() -> int:
    """All of the GPU but other processes' memory and this one's context."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


def versions() -> dict[str, str]:
    return {"CUDA": str(torch.version.cuda), "cuDNN": str(torch.backends.cudnn.version())}


def pinned(tensor: Tensor, gpu: torch.device) -> Tensor:
    """A new thread begins on the first GPU, and would open a context there."""
    with torch.cuda.device(gpu):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)


def pin_in_place(tensor: Tensor) -> bool:
    """torch's own pinned memory rounds up to a power of two. False if the driver refuses."""
    if not int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the refusal once more, at the next launch.
        torch.ones(1, device="cuda")
    return False


def unpin(tensor: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


class CudaMeter(Meter):
    """Reads the allocator's counters, which cost nothing per operation. Whatever has no tag is an activation."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._read_at_s = 0.0
        super().__init__(granularity_bytes=512)
        self.take_peak()

    def tag(self, tensor: Tensor, category: str) -> None:
        if tensor.is_cuda:
            super().tag(tensor, category)
        if time.monotonic() - self._read_at_s > 0.005:  # Reading at every gradient would slow the step.
            self._read()

    def peak(self) -> Breakdown:
        self._read()
        return super().peak()

    def take_peak(self) -> Breakdown:
        peak = super().take_peak()
        torch.cuda.reset_peak_memory_stats(self._gpu)
        return peak

    def _adopt(self, storage: torch.UntypedStorage) -> Any:
        return self._add(storage)

    def _read(self) -> None:
        self._read_at_s = time.monotonic()
        peak_bytes = torch.cuda.max_memory_allocated(self._gpu)
        if peak_bytes > self._peak_bytes:
            self._mark_peak()
            self._peak["activations"] += peak_bytes - self._peak_bytes
            self._peak_bytes = peak_bytes


class Staging:
    """Copies between the GPU and the host on side streams, while the main stream computes."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        self._stream, self._direct = torch.cuda.Stream(gpu), torch.cuda.Stream(gpu)
        self._buffers = [torch.empty(STAGING_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2)]

    def mark(self) -> Any:
        """The point in the main stream's work that a copy asked for now must wait for."""
        return torch.cuda.current_stream(self._gpu).record_event()

    def start_copies(self, pairs: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        """Targets and sources, of which one is pinned. The result makes the main stream wait, and never the host."""
        self._direct.wait_event(self.mark())
        with torch.cuda.stream(self._direct):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        done = self._direct.record_event()
        return lambda: torch.cuda.current_stream(self._gpu).wait_event(done)

    def finish_copies(self) -> None:
        self._direct.synchronize()

    def copy(self, flat: Tensor, inward: bool, exchange: Callable[[Any, int], None], mark: Any) -> None:
        """`exchange(buffer, offset)` fills or empties one pinned buffer while the other is in transit."""
        self._stream.wait_event(mark)
        arrived: tuple[Any, int] | None = None
        with torch.cuda.stream(self._stream):
            for index, offset in enumerate(range(0, len(flat), STAGING_BYTES)):
                part = flat[offset : offset + STAGING_BYTES]
                buffer = self._buffers[index % 2][: len(part)]
                if inward:
                    exchange(buffer.numpy(), offset)
                    self._stream.synchronize()
                    part.copy_(buffer, non_blocking=True)
                else:
                    self._stream.synchronize()
                    buffer.copy_(part, non_blocking=True)
                    if arrived:
                        exchange(*arrived)
                    arrived = buffer.numpy(), offset
        self._stream.synchronize()
        if arrived:
            exchange(*arrived)
