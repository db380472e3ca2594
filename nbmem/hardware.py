"""This machine, and presets such as the free Colab T4."""

import hashlib
import importlib.util
import json
import os
import platform
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from nbmem import places
from nbmem.errors import InputError, suggest
from nbmem.files import write_text_atomically
from nbmem.units import GIB, MIB


@dataclass(frozen=True)
class Hardware:
    """What one run may use. The speeds are what training sustains, roughly; only times are made from them."""

    name: str
    title: str  # As it reads inside a sentence.
    gpu_bytes: int | None  # None where the CPU stands in for the device.
    host_bytes: int
    disk_bytes: int  # On the disk that holds the run.
    capability: tuple[int, int] = (0, 0)
    flops_16_per_s: float = 1.5e11
    flops_32_per_s: float = 1.5e11
    memory_bytes_per_s: float = 1.5e10
    gpus: int = 1  # On each machine.
    link_bytes_per_s: float = 6e9
    disk_bytes_per_s: float = 2e8
    machines: int = 1  # That a run may span.
    scratch_disk_bytes: int = 0  # Of a preset whose caches lie on another disk than its runs.
    disk_id: int | None = None  # On this machine, which filesystem holds the run.
    context_bytes: int | None = None  # What CUDA takes on the GPU beside tensors, where doctor has measured it.
    runtime_bytes: int | None = None  # What training adds to the process in RAM, likewise.
    has_triton: bool = False  # For the fused update. torch's CUDA builds bring it.

    @property
    def is_gpu(self) -> bool:
        return self.gpu_bytes is not None

    @property
    def has_bf16(self) -> bool:
        # torch.cuda.is_bf16_supported() counts emulation, and says yes on a T4.
        return not self.is_gpu or self.capability >= (8, 0)

    def ranks_here(self, ranks: int) -> int:
        """How many of a run's ranks share one machine's RAM and disk."""
        return min(ranks, self.gpus) if self.is_gpu else -(-ranks // self.machines)

    def has_room_for(self, ranks: int) -> bool:
        return not self.is_gpu or ranks <= self.gpus * self.machines

    def title_for(self, ranks: int) -> str:
        if ranks == 1:
            return self.title
        return f"{ranks} GPUs, each {self.title}" if self.is_gpu else f"{ranks} processes on {self.title}"


def _gib(amount: float) -> int:
    return int(amount * GIB)


def _lab_box(name: str, title: str, gpu_gib: float, *facts: Any) -> Hardware:
    return replace(Hardware(name, title, _gib(gpu_gib), _gib(30), _gib(200), *facts), gpus=8, machines=128)


# Host RAM and disk are what an idle runtime leaves free. Sustained speeds are taken as 40% of the data sheet's
# 16-bit rate, 60% of its fp32 rate and 70% of its bandwidth.
_T4 = Hardware("t4", "a free Colab T4", _gib(14.563), _gib(11.4), _gib(65), (7, 5), 26e12, 4.9e12, 2.2e11)
# Kaggle keeps /kaggle/working, which is small. The caches are on a larger disk, which it does not keep.
_KAGGLE = replace(_T4, host_bytes=_gib(27), disk_bytes=_gib(19), scratch_disk_bytes=_gib(60), gpus=2)
PRESETS = {
    preset.name: replace(preset, has_triton=preset.is_gpu)
    for preset in (
        _T4,
        Hardware("l4", "a Colab L4", _gib(22.161), _gib(51), _gib(65), (8, 9), 48e12, 18e12, 2.1e11),
        Hardware("a100", "a Colab A100 (40 GB)", _gib(39.494), _gib(81), _gib(65), (8, 0), 125e12, 12e12, 1.1e12),
        replace(_KAGGLE, name="kaggle", title="a Kaggle T4"),
        _lab_box("v100", "a V100 (16 GB)", 15.77, (7, 0), 50e12, 9.4e12, 6.3e11),
        _lab_box("2080ti", "an RTX 2080 Ti", 10.57, (7, 5), 22e12, 8.1e12, 4.3e11),
        _lab_box("3090", "an RTX 3090", 23.56, (8, 6), 28e12, 21e12, 6.6e11),
        Hardware("cpu", "a CPU with Colab's RAM", None, _gib(11.4), _gib(65)),
    )
}
NAMES = ("here", *PRESETS)


def find(name: str, out: str | os.PathLike = ".") -> Hardware:
    """A preset, or for `here` what is free now on this machine and on the disk that holds `out`."""
    name = str(name).lower()
    if name == "here":
        return _as_measured(_this_gpu(cpu := this_cpu(out)) or cpu)
    if name not in PRESETS:
        raise InputError(f"There is no hardware called {name}. {suggest(name, NAMES)}")
    return PRESETS[name]


def remember(hardware: Hardware, measured: dict[str, float]) -> None:
    """Keeps the fields that doctor measured, for later forecasts of `here`."""
    write_text_atomically(_measured_file(hardware), json.dumps(measured))


def _as_measured(hardware: Hardware) -> Hardware:
    try:
        return replace(hardware, **json.loads(_measured_file(hardware).read_text()))
    except (OSError, ValueError, TypeError):
        return hardware


def _measured_file(hardware: Hardware) -> Path:
    """One for each machine and GPU, because a cluster's machines share a home folder."""
    key = hashlib.sha256(f"{platform.node()} {hardware.title}".encode()).hexdigest()[:16]
    return places.cache_folder("doctor") / f"{key}.json"


def this_cpu(out: str | os.PathLike = ".") -> Hardware:
    flops_per_s = 5e10 * (psutil.cpu_count(logical=False) or 1)
    cpu = Hardware("here", "this machine's CPU", None, _free_host_bytes(), places.free_bytes(out))
    return replace(cpu, flops_16_per_s=flops_per_s, flops_32_per_s=flops_per_s, disk_id=places.disk_id(out))


def _free_host_bytes() -> int:
    """A container sees the whole machine's RAM, and is killed at its own limit."""
    free_bytes = psutil.virtual_memory().available
    try:
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        return min(free_bytes, int((group / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free_bytes


def _this_gpu(cpu: Hardware) -> Hardware | None:
    """Asks the driver, which costs neither torch's import nor a CUDA context."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.free,compute_cap", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query + ([f"--id={visible}"] if visible else []), capture_output=True, text=True)
        gpus = answer.stdout.splitlines()
        title, free_mib, capability = gpus[0].split(", ")
        major, minor = map(int, capability.split("."))
        free_bytes = int(free_mib) * MIB
    except (OSError, ValueError, IndexError):
        return None
    alike = PRESETS[next((name for name in PRESETS if name in title.lower().replace(" ", "")), "t4")]
    return replace(
        alike,
        name="here",
        title=f"this machine's {title}",
        gpu_bytes=free_bytes,
        capability=(major, minor),
        gpus=len(gpus),
        machines=1,
        host_bytes=cpu.host_bytes,
        disk_bytes=cpu.disk_bytes,
        disk_id=cpu.disk_id,
        has_triton=importlib.util.find_spec("triton") is not None,
    )
