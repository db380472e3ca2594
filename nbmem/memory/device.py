"""Where a step runs: a GPU, the CPU standing in for one, or `meta` tensors standing in for any hardware."""

import contextlib
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from nbmem.hardware import Hardware
from nbmem.memory import cuda
from nbmem.memory.dry_tracker import META, DryTracker
from nbmem.memory.emulation import CudaEmulation
from nbmem.memory.process_group import ALONE, ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.memory.tracker import MemoryTracker, Meter


class Device:
    """The place of a step's tensors, the meter that counts them, and the way to and from the host.

    A `dry` device holds no data, and forecasts what `hardware` would do. `limit_bytes` is enforced: on CUDA by a cap
    on the allocator, and elsewhere by the memory tracker. Without a limit, CUDA's allocator is still capped a little
    below the GPU's memory. That cap holds for the whole process, so code in a user's process passes `caps=False`.
    """

    def __init__(
        self,
        hardware: Hardware,
        *,
        dry: bool = False,
        limit_bytes: int | None = None,
        ranks: ProcessGroup = ALONE,
        caps: bool = True,
    ) -> None:
        self.hardware = hardware
        self.dry = dry
        self.ranks = ranks
        self.emulation = CudaEmulation(hardware)
        self._early_uploads: cuda.EarlyUploads | None = None
        self.meter: Meter
        if dry:
            self.place = META
            self.meter = DryTracker(hardware, limit_bytes)
        elif hardware.is_gpu:
            self.place = cuda.open_gpu()
            if caps:
                cuda.cap(self.place, limit_bytes, has_peers=ranks.count > 1)
            self.meter = cuda.CudaMeter(self.place)
        else:
            self.place = torch.device("cpu")
            self.meter = MemoryTracker(limit_bytes=limit_bytes)

    @property
    def is_cuda(self) -> bool:
        return self.place.type == "cuda"

    @property
    def autocast_type(self) -> str:
        """The device type whose autocast switch applies here. A dry run follows the CPU's."""
        return "cuda" if self.is_cuda else "cpu"

    def counting(self) -> contextlib.AbstractContextManager:
        """Count every tensor that is made inside. On CUDA the allocator does that anyway."""
        if isinstance(self.meter, MemoryTracker):
            return self.meter
        return contextlib.nullcontext()

    def computing(self, in_16_bits: bool) -> contextlib.AbstractContextManager:
        """Make models compute as they would on the hardware. Enter it inside `counting`, and stay for backward."""
        if self.is_cuda:
            return contextlib.nullcontext()
        return self.emulation.on(in_16_bits=in_16_bits, dry=self.dry)

    def autocast(self, dtype: torch.dtype | None) -> torch.autocast:
        """Turn autocast on with this dtype, or off for None."""
        # Its cache would hold a 16-bit copy of every weight until the forward pass ends.
        return torch.autocast(self.autocast_type, dtype, enabled=dtype is not None, cache_enabled=False)

    def upload(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy on the device. A CPU copies too, or its tests would pass with a transfer missing."""
        early = self._early_uploads.take(tensor) if self._early_uploads and dtype is None else None
        if early is not None:
            return early
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.place)
        if self.dry:
            return copy
        is_pinned = self.is_cuda and not tensor.is_cuda and tensor.dtype == copy.dtype and tensor.is_pinned()
        return copy.copy_(tensor.detach(), non_blocking=is_pinned)

    def upload_early(self, tensors: Iterable[Tensor]) -> None:
        """On a GPU, start copying these `pinned` tensors now, so that `upload` later finds them there."""
        if self.is_cuda:
            self._early_uploads = self._early_uploads or cuda.EarlyUploads(self.place)
            self._early_uploads.start(tensors)

    def pinned(self, tensor: Tensor) -> Tensor:
        """Return a host tensor in a form that `upload` does not wait for. It must not change afterwards."""
        if self.is_cuda:
            return cuda.pinned(tensor, self.place)
        return tensor

    def download(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy on the host, which the meter does not count."""
        dtype = dtype or tensor.dtype
        with on_host():
            if self.dry:
                return torch.empty(tensor.shape, dtype=dtype, device="meta")
            return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach())

    def repeat(self, key: Hashable, work: Callable[[], None]) -> None:
        """Call `work`, which must leave no new tensor alive. A dry run traces it once for each key, to save time."""
        if isinstance(self.meter, DryTracker):
            self.meter.repeat(key, work)
        else:
            work()

    def release(self) -> None:
        """Give back to the driver the memory of whatever was just dropped."""
        if self.is_cuda:
            cuda.release_cache()
