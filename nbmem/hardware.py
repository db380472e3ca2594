"""The machines that a run can be forecast for: this one, and presets such as the free Colab T4."""

import dataclasses
import hashlib
import importlib.util
import json
import math
import os
import platform
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from nbmem import places
from nbmem.errors import InputError, suggest
from nbmem.files import write_text_atomically
from nbmem.units import GIB, MIB

# Before Ampere there is no flash attention, and the memory-efficient kernel is far slower than a matrix product.
# These are its rates as shares of the matrix rate. On a T4 they make 13 and 9 TFLOP/s, as docs/forecast.md derives.
FORWARD_ATTENTION_SHARE = 0.5
BACKWARD_ATTENTION_SHARE = 0.35
CPU_FLOPS_PER_CORE_S = 5e10
FAST_FLOPS_PER_S = 1e12  # Any real GPU is faster than this in fp32. A simulated one, and a notebook's CPU, are slower.


@dataclass(frozen=True)
class Hardware:
    """What one run may use. The rates are what training sustains, and only forecasts of time depend on them."""

    name: str
    title: str  # As it reads inside a sentence.
    gpu_bytes: int | None  # None where the CPU stands in for a GPU.
    host_bytes: int
    disk_bytes: int  # On the disk that holds the run.
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability.
    flops_16_per_s: float = 1.5e11  # Of a matrix product in 16 bits.
    flops_32_per_s: float = 1.5e11
    memory_bytes_per_s: float = 1.5e10
    gpus: int = 1  # On each machine.
    link_bytes_per_s: float = 1e10  # Between the GPU and pinned host RAM, as published for a T4.
    disk_bytes_per_s: float = 2e8
    machines: int = 1  # How many a run may span.
    scratch_disk_bytes: int = 0  # Of a preset whose caches lie on another disk than its runs.
    disk_id: int | None = None  # On this machine, which filesystem holds the run.
    has_triton: bool = False  # The fused update needs it. torch's CUDA builds bring it.

    # These are None until `nbmem doctor` has measured them.
    context_bytes: int | None = None  # What CUDA takes on the GPU beside tensors.
    runtime_bytes: int | None = None  # What CUDA's libraries add to the process in host RAM.
    attention_flops_per_s: float | None = None  # In 16 bits.
    attention_backward_flops_per_s: float | None = None

    @property
    def is_gpu(self) -> bool:
        return self.gpu_bytes is not None

    @property
    def has_bf16(self) -> bool:
        # torch.cuda.is_bf16_supported() counts emulation, and says yes on a T4.
        return not self.is_gpu or self.capability >= (8, 0)

    @property
    def is_fast_gpu(self) -> bool:
        """Return whether this is a GPU that is quick enough for doctor to give it work of full size."""
        return self.is_gpu and self.flops_32_per_s > FAST_FLOPS_PER_S

    def attention_rate(self, backward: bool) -> float:
        """Return the FLOP/s of fused attention in 16 bits: as measured, or else derived from the matrix rate."""
        measured = self.attention_backward_flops_per_s if backward else self.attention_flops_per_s
        if measured:
            return measured
        has_flash_attention = self.has_bf16  # Both came with Ampere, and a CPU has both.
        if has_flash_attention:
            return self.flops_16_per_s
        share = BACKWARD_ATTENTION_SHARE if backward else FORWARD_ATTENTION_SHARE
        return share * self.flops_16_per_s

    def ranks_here(self, ranks: int) -> int:
        """Return how many of a run's ranks share one machine's RAM and disk."""
        if self.is_gpu:
            return min(ranks, self.gpus)
        return math.ceil(ranks / self.machines)

    def has_room_for(self, ranks: int) -> bool:
        """Return whether there is a GPU for each rank. A CPU takes any number of processes."""
        return not self.is_gpu or ranks <= self.gpus * self.machines

    def title_for(self, ranks: int) -> str:
        """Return the words for this hardware when so many ranks use it."""
        if ranks == 1:
            return self.title
        if self.is_gpu:
            return f"{ranks} GPUs, each {self.title}"
        return f"{ranks} processes on {self.title}"


def _gib(amount: float) -> int:
    return int(amount * GIB)


def _gpu_preset(
    name: str,
    title: str,
    gpu_gib: float,
    capability: tuple[int, int],
    *,
    tflops_16: float,
    tflops_32: float,
    memory_gb_per_s: float,
    host_gib: float | None = None,
) -> Hardware:
    """Describe a Colab runtime with `host_gib` of free RAM or, without that, a lab's machines of eight such GPUs."""
    is_colab = host_gib is not None
    return Hardware(
        name,
        title,
        gpu_bytes=_gib(gpu_gib),
        host_bytes=_gib(host_gib or 30),
        disk_bytes=_gib(65 if is_colab else 200),
        capability=capability,
        flops_16_per_s=tflops_16 * 1e12,
        flops_32_per_s=tflops_32 * 1e12,
        memory_bytes_per_s=memory_gb_per_s * 1e9,
        gpus=1 if is_colab else 8,
        machines=1 if is_colab else 128,
        has_triton=True,
    )


# Host RAM and disk are what an idle runtime leaves free. The sustained rates are taken as 40% of the data sheet's
# 16-bit rate, 60% of its fp32 rate and 70% of its bandwidth.
_T4 = _gpu_preset(
    "t4", "a free Colab T4", 14.563, (7, 5), tflops_16=26, tflops_32=4.9, memory_gb_per_s=220, host_gib=11.4
)
_ALL_PRESETS = (
    _T4,
    _gpu_preset("l4", "a Colab L4", 22.161, (8, 9), tflops_16=48, tflops_32=18, memory_gb_per_s=210, host_gib=51),
    _gpu_preset(
        "a100", "a Colab A100 (40 GB)", 39.494, (8, 0), tflops_16=125, tflops_32=12, memory_gb_per_s=1100, host_gib=81
    ),
    # Kaggle keeps /kaggle/working, which is small. The caches are on a larger disk, which it does not keep.
    replace(
        _T4,
        name="kaggle",
        title="a Kaggle T4",
        host_bytes=_gib(27),
        disk_bytes=_gib(19),
        scratch_disk_bytes=_gib(60),
        gpus=2,
    ),
    _gpu_preset("v100", "a V100 (16 GB)", 15.77, (7, 0), tflops_16=50, tflops_32=9.4, memory_gb_per_s=630),
    _gpu_preset("2080ti", "an RTX 2080 Ti", 10.57, (7, 5), tflops_16=22, tflops_32=8.1, memory_gb_per_s=430),
    _gpu_preset("3090", "an RTX 3090", 23.56, (8, 6), tflops_16=28, tflops_32=21, memory_gb_per_s=660),
    Hardware("cpu", "a CPU with Colab's RAM", gpu_bytes=None, host_bytes=_gib(11.4), disk_bytes=_gib(65)),
)
PRESETS = {preset.name: preset for preset in _ALL_PRESETS}
NAMES = ("here", *PRESETS)


def find(name: str, out: str | os.PathLike = ".") -> Hardware:
    """Return a preset or, for `here`, what is free at this moment on this machine and on the disk that holds `out`."""
    name = str(name).lower()
    if name == "here":
        cpu = this_cpu(out)
        return _as_measured(_this_gpu(cpu) or cpu)
    if name not in PRESETS:
        raise InputError(f"There is no hardware called {name}. {suggest(name, NAMES)}")
    return PRESETS[name]


def remember(hardware: Hardware, measured: dict[str, float]) -> None:
    """Store what doctor measured, by the names of Hardware's fields, for later forecasts of `here`."""
    write_text_atomically(_measured_file(hardware), json.dumps(measured))


def _as_measured(hardware: Hardware) -> Hardware:
    """Return the hardware with the stored measurements in place of its assumed figures.

    Another release may have stored fewer fields or more. Those that are missing stay assumed.
    """
    try:
        stored = dict(json.loads(_measured_file(hardware).read_text()))
    except (OSError, ValueError, TypeError):
        return hardware
    known = {field.name for field in dataclasses.fields(Hardware)}
    return replace(hardware, **{name: value for name, value in stored.items() if name in known})


def _measured_file(hardware: Hardware) -> Path:
    """Return the file of measurements for this machine and GPU. A cluster's machines share one home folder."""
    key = hashlib.sha256(f"{platform.node()} {hardware.title}".encode()).hexdigest()[:16]
    return places.cache_folder("doctor") / f"{key}.json"


def this_cpu(out: str | os.PathLike = ".") -> Hardware:
    """Describe this machine without its GPU, with the disk that holds `out`."""
    flops_per_s = CPU_FLOPS_PER_CORE_S * (psutil.cpu_count(logical=False) or 1)
    return Hardware(
        "here",
        "this machine's CPU",
        gpu_bytes=None,
        host_bytes=_free_host_bytes(),
        disk_bytes=places.free_bytes(out),
        flops_16_per_s=flops_per_s,
        flops_32_per_s=flops_per_s,
        disk_id=places.disk_id(out),
    )


def _free_host_bytes() -> int:
    """Return the free RAM. A container sees the whole machine's, but is killed at its own limit, so that counts too."""
    free_bytes = psutil.virtual_memory().available
    cgroup = Path("/sys/fs/cgroup")
    try:
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        limit_bytes = int((cgroup / "memory.max").read_text())
        return min(free_bytes, limit_bytes - int(usage["anon"]))
    except (OSError, ValueError, KeyError):  # There is no container, or its limit is "max".
        return free_bytes


def _this_gpu(cpu: Hardware) -> Hardware | None:
    """Describe this machine's first visible GPU, or return None if it has none.

    It asks nvidia-smi, which costs neither torch's import nor a CUDA context.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.free,compute_cap", "--format=csv,noheader,nounits"]
    if visible:
        query.append(f"--id={visible}")
    try:
        gpus = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
        title, free_mib, capability = gpus[0].split(", ")
        major, minor = map(int, capability.split("."))
        free_bytes = int(free_mib) * MIB
    except (OSError, ValueError, IndexError):
        return None
    return replace(
        _preset_like(title),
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


def _preset_like(gpu_title: str) -> Hardware:
    """Return the preset whose rates a GPU is assumed to have: the one named in its title, or else the T4."""
    squeezed_title = gpu_title.lower().replace(" ", "")
    for name, preset in PRESETS.items():
        if name in squeezed_title:
            return preset
    return _T4
