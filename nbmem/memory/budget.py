"""What one rank of a run may use: the hardware, narrowed by the recipe's `gpu_memory` and `host_memory`.

Without a GPU the CPU stands in for one. `gpu_memory` then bounds the tensors that a GPU would hold, `host_memory`
bounds the rest of the process, and both come out of the machine's RAM.
"""

import resource
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from nbmem.hardware import Hardware
from nbmem.recipe import Recipe
from nbmem.settings import size_bytes
from nbmem.units import KIB, MIB, format_bytes

# What a GPU holds beside tensors. Out-of-memory reports from Colab's T4 show a context of 0.13 GiB, and 0.26 to
# 0.55 GiB that is cached but unusable. The context is assumed only until doctor has measured it.
CONTEXT_BYTES = 150 * MIB
AMPERE_CONTEXT_BYTES = 450 * MIB  # Newer GPUs load more kernels.
WORKSPACE_BYTES = 150 * MIB  # For cuBLAS and cuDNN.
NCCL_BYTES = 300 * MIB  # An allowance for its kernels and rings.
FRAGMENTED_SHARE = 0.035  # Of the peak.

# With several ranks, accelerate's launcher is one more process that has imported torch.
CPU_LAUNCHER_BYTES = 300 * MIB
CUDA_LAUNCHER_BYTES = 600 * MIB


@dataclass(frozen=True)
class Budget:
    """The memory of one rank. The ranks on a machine have equal parts of its RAM."""

    hardware: Hardware  # Its `host_bytes` are this rank's part.
    gpu_memory_bytes: int | None = None
    host_memory_bytes: int | None = None
    ranks: int = 1

    @classmethod
    def of(cls, recipe: Recipe, hardware: Hardware) -> "Budget":
        """Return the budget of each of this recipe's ranks on this machine."""
        shared_bytes = hardware.host_bytes - _launcher_bytes(hardware, recipe.gpus)
        return cls(
            replace(hardware, host_bytes=shared_bytes // hardware.ranks_here(recipe.gpus)),
            gpu_memory_bytes=size_bytes(recipe.gpu_memory) if recipe.gpu_memory else None,
            host_memory_bytes=size_bytes(recipe.host_memory) if recipe.host_memory else None,
            ranks=recipe.gpus,
        )

    # GPU memory.

    def device_bytes(self, host_use_bytes: int) -> int:
        """Return the room for tensors and overhead. Without a GPU it is the RAM that `host_use_bytes` leaves."""
        free_bytes = self.hardware.gpu_bytes or max(0, self.hardware.host_bytes - host_use_bytes)
        return min(free_bytes, self.gpu_memory_bytes or free_bytes)

    @property
    def context_bytes(self) -> int:
        """Return the size of CUDA's context: as measured, or else as assumed."""
        assumed_bytes = AMPERE_CONTEXT_BYTES if self.hardware.has_bf16 else CONTEXT_BYTES
        return self.hardware.context_bytes or assumed_bytes

    def overhead_bytes(self, peak_bytes: int) -> int:
        """Return what a GPU holds beside tensors of this peak."""
        if not self.hardware.is_gpu:
            return 0
        overhead_bytes = self.context_bytes + WORKSPACE_BYTES + int(FRAGMENTED_SHARE * peak_bytes)
        if self.ranks > 1:
            overhead_bytes += NCCL_BYTES
        return overhead_bytes

    @property
    def enforced_bytes(self) -> int | None:
        """Return the cap that `gpu_memory` puts on the allocator. CUDA's context lies outside the allocator."""
        if self.gpu_memory_bytes is None or not self.hardware.is_gpu:
            return self.gpu_memory_bytes
        return max(1, self.gpu_memory_bytes - self.context_bytes)

    # Host RAM.

    @property
    def host_bytes(self) -> int:
        """Return the RAM for all but the GPU's tensors."""
        return min(self.hardware.host_bytes, self.host_memory_bytes or self.hardware.host_bytes)

    @property
    def process_bytes(self) -> int:
        """Return the RAM for the whole process, which without a GPU also holds the tensors."""
        if self.hardware.is_gpu:
            return self.host_bytes
        return min(self.hardware.host_bytes, self.host_bytes + self.device_bytes(0))

    def on_machine(self, rank_bytes: int) -> int:
        """Return the RAM of all the run's processes on one machine, when each rank takes this much."""
        return self.hardware.ranks_here(self.ranks) * rank_bytes + _launcher_bytes(self.hardware, self.ranks)

    def check_host(self, process_peak_bytes: int, device_peak_bytes: int) -> None:
        """Raise MemoryError if the process has gone over `host_memory`."""
        host_peak_bytes = process_peak_bytes
        if not self.hardware.is_gpu:  # The tensors have a budget of their own.
            host_peak_bytes -= self.gpu_memory_bytes or device_peak_bytes
        if self.host_memory_bytes and host_peak_bytes > self.host_memory_bytes:
            raise MemoryError(
                f"Out of host RAM: the run took {format_bytes(host_peak_bytes)}, "
                f"and `host_memory` allows {format_bytes(self.host_memory_bytes)}."
            )


def _launcher_bytes(hardware: Hardware, ranks: int) -> int:
    if ranks == 1:
        return 0
    return CUDA_LAUNCHER_BYTES if hardware.is_gpu else CPU_LAUNCHER_BYTES


def resident_bytes() -> int:
    """Return the RAM that this process holds."""
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    """Return the most RAM that this process has held."""
    status = Path("/proc/self/status")
    if status.exists():
        # On Linux ru_maxrss starts from the parent's size, and VmHWM does not.
        for line in status.read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * KIB
    unit_bytes = 1 if sys.platform == "darwin" else KIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
