"""Where a step runs: a GPU, the CPU standing in for one, or `meta` standing in for any hardware."""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from nbmem.hardware import Hardware
from nbmem.memory import cuda
from nbmem.memory.dry_tracker import META, DryTracker
from nbmem.memory.emulation import CudaEmulation
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.memory.torch_compat import on_host, repeating_grouped_heads
from nbmem.memory.tracker import MemoryTracker, Meter


class Device:
    """`limit_bytes` is enforced: by the allocator's cap on CUDA, and elsewhere by the memory tracker."""

    def __init__(
        self, hardware: Hardware, *, dry: bool = False, limit_bytes: int | None = None, ranks: ProcessGroup = ALONE
    ) -> None:
        self.hardware, self.dry, self.ranks = hardware, dry, ranks
        self.emulation = CudaEmulation(hardware)
        self.meter: Meter
        if dry:
            self.place, self.meter = META, DryTracker(hardware, limit_bytes)
        elif hardware.is_gpu:
            self.place = cuda.open_gpu(limit_bytes)
            self.meter = cuda.CudaMeter(self.place)
        else:
            self.place, self.meter = torch.device("cpu"), MemoryTracker(limit_bytes=limit_bytes)

    @property
    def is_cuda(self) -> bool:
        return self.place.type == "cuda"

    def counting(self) -> contextlib.AbstractContextManager:
        return self.meter if isinstance(self.meter, MemoryTracker) else contextlib.nullcontext()

    @contextlib.contextmanager
    def computing(self, in_16_bits: bool) -> Iterator[None]:
        """Inside, and inside `counting`, models compute as they would on the hardware. Stay inside for backward."""
        with contextlib.ExitStack() as stack:
            if not self.is_cuda:
                stack.enter_context(self.emulation.on(in_16_bits=in_16_bits, dry=self.dry))
            if self.hardware.is_gpu:  # Flash attention came with bf16, in Ampere.
                stack.enter_context(repeating_grouped_heads(has_flash=self.hardware.has_bf16))
            yield

    def autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        """Off for None. Its cache would hold a 16-bit copy of every weight until the forward pass ends."""
        return torch.autocast("cuda" if self.is_cuda else "cpu", dtype, dtype is not None, cache_enabled=False)

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Always a copy, on a CPU too: otherwise tests there would pass with a transfer missing."""
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.place)
        if self.dry:
            return copy
        is_pinned = self.is_cuda and not tensor.is_cuda and tensor.dtype == copy.dtype and tensor.is_pinned()
        return copy.copy_(tensor.detach(), non_blocking=is_pinned)

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host tensor that `upload` does not wait for. It must not change afterwards."""
        return cuda.pinned(tensor, self.place) if self.is_cuda else tensor

    def download(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with on_host():
            copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="meta" if self.dry else "cpu")
            return copy if self.dry else copy.copy_(tensor.detach())

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        """Do work that leaves no new tensor behind. A dry run does it once for each key."""
        if isinstance(self.meter, DryTracker):
            self.meter.repeat(key, work)
        else:
            work()

    def release(self) -> None:
        """Give back the memory of whatever was just dropped."""
        if self.is_cuda:
            cuda.release_cache()
