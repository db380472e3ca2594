"""A simulated T4 inside a CPU build of torch: real `cuda:0` tensors, with real values, whose memory is the host's.

    python -m tests.simulated_gpu COMMAND...     # Such as `nbmem doctor`, or `pytest -m gpu`.

The command and its Python children find the GPU, and an `nvidia-smi` that lists it. It fails if they left `faults`.
With SIMULATED_GPU=hollow nothing is computed. A run here proves a code path, never a size or a time.

There is no tensor subclass and no mode. device.cpp registers a device guard, an allocator, generators and kernels
under torch's own CUDA dispatch key. So these are torch's, and not imitations: CUDA's autocast lists, the autograd
thread of the device, `.numpy()`, `.data =`, `.grad`, checkpoint's RNG replay, and the padding of masks.

Written here, after torch's CUDA sources: which operations take host tensors; generators' devices; one dtype in
products and norms; sm_75's choice of attention kernel; and streams. A non-blocking copy to pinned memory holds 0xFF
until its stream is synchronized, and fresh memory holds 0xFF, which is NaN. Products and convolutions fail as cuBLAS
and cuDNN do when tensors fill the whole GPU. An operation that torch would compile at run time is a fault.

Not simulated: cuDNN's and cuBLAS's own workspaces, kernels' scratch memory and rounding, the caching allocator, time,
NCCL and FSDP. bitsandbytes' operations run its CPU kernels, and Triton's run in its interpreter.
"""

import contextlib
import ctypes
import hashlib
import importlib.metadata
import itertools
import logging
import math
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

from filelock import FileLock

from tests.simulated_gpu import compiled_at_run_time

TORCH = "2.13"  # device.cpp implements interfaces that torch changes between releases.
TOTAL_BYTES = 14912 * 2**20  # As start/nvidia-smi says.
CONTEXT_BYTES = 100 * 2**20  # Made up.
HERE = Path(__file__).resolve().parent
BUILDS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nbmem-simulated-gpu")

_LAYOUT_ONLY = """as_strided view _reshape_alias unfold view_as_real view_as_complex resize_ is_set_to
    set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"""
_ALSO_KERNELS = """convolution convolution_backward _scaled_dot_product_efficient_attention
    _scaled_dot_product_efficient_attention_backward _fused_rms_norm"""
_BITSANDBYTES = "optimizer_update_8bit_blockwise quantize_4bit dequantize_4bit int8_vectorwise_quant"
_library = None
_kept = []


def _ask(question, a=0, b=0, c=0):
    """Put one of the questions of `sim_ask` in device.cpp, and return the number that answers it."""
    return _library.sim_ask(question.encode(), *map(ctypes.c_int64, (a, b, c)))


def counts():
    """Return the launches by operation since the last call, and the waits of the host under "sync:"."""
    lines = _library.sim_counts().decode().splitlines()
    return {name: int(number) for name, number in (line.split("\t") for line in lines)}


def faults(file=None):
    """Return the faults of every process since the last call.

    They are races between streams, quadratic attention, bf16 products, and kernels that are compiled at run time.
    """
    file = Path(file or os.environ["SIMULATED_GPU_FAULTS"])
    found = sorted(set(file.read_text().splitlines()))
    file.write_text("")
    return found


def allocations():
    """Return the allocations since the last call, as (serial, bytes). The bytes are negative for a freed block."""
    flat = (ctypes.c_int64 * _ask("trace length")).from_address(_ask("trace"))[:]
    _ask("clear trace")
    return list(zip(flat[::2], flat[1::2], strict=True))


def pinned_bytes():
    return _ask("pinned")


def registered_buffers():
    """Return how many host buffers are pinned in place, and have not been given back."""
    return _ask("registered")


def set_capacity(total_bytes=TOTAL_BYTES):
    """Give the GPU this much memory, and lift any cap from its allocator."""
    _ask("set capacity", total_bytes - CONTEXT_BYTES)
    _ask("limit", total_bytes)


def hollow(on):
    """Switch the mode in which nothing is computed or stored, so that a model of any size steps."""
    _ask("hollow", on)


class Stream:
    """Stands in for `torch.cuda.Stream`. An event is a stream's number and the count of its launches so far."""

    _made = 0

    def __init__(self, device=None, *, number=None):
        if number is None:
            number = Stream._made = Stream._made % 31 + 1
        self.number = number

    def record_event(self):
        return self.number, _ask("issued", self.number)

    def wait_event(self, event):
        _ask("wait", self.number, *event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        _ask("synchronize", self.number)


@contextlib.contextmanager
def _on_stream(stream):
    before = _ask("set stream", stream.number)
    try:
        yield
    finally:
        _ask("set stream", before)


def why_not():
    """Return the reason why the simulated GPU cannot be built here, or None if it can."""
    version = importlib.metadata.version("torch")
    if sys.platform != "linux" or not shutil.which("g++"):
        return "the simulated GPU needs Linux and g++"
    if not version.startswith(f"{TORCH}.") or (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return f"the simulated GPU needs a CPU build of torch {TORCH}, and this is {version}"
    return None


def _torch_folder():
    return Path(importlib.metadata.distribution("torch").locate_file("torch"))


def build():
    """Compile device.cpp, once for each source and version of torch, and return the library's path."""
    source, root = HERE / "device.cpp", _torch_folder()
    digest = hashlib.sha256(source.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    BUILDS.mkdir(parents=True, exist_ok=True)
    built = BUILDS / f"{digest[:16]}.so"
    with FileLock(BUILDS / "lock"):
        if not built.exists():
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
            subprocess.run(["g++", *flags, source, "-ltorch_cpu", "-lc10", "-o", BUILDS / "partial"], check=True)
            (BUILDS / "partial").rename(built)
    return built


def _give_the_cpu_cudas_kernels(torch):
    """Write CUDA's memory-efficient attention and RMS norm in plain PyTorch, with the layouts that they give."""

    def weights(query, key, bias, dropout, causal, scale, seed):
        scores = query.float() @ key.float().mT * scale + (0 if bias is None else bias)
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed))) if dropout else 1
        return torch._safe_softmax(scores, -1), (draws >= dropout) / (1 - dropout)

    def laid_out(tensor, like):
        return tensor.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def forward(query, key, value, bias, keeps_sums, dropout=0.0, causal=False, *, scale=None):
        seed = torch.randint(2**62, ()) if dropout else torch.tensor(0)
        odds, kept = weights(query, key, bias, dropout, causal, scale or query.shape[-1] ** -0.5, seed)
        padded_queries = math.ceil(query.shape[2] / 32) * 32
        sums = torch.zeros(*query.shape[:2], padded_queries if keeps_sums else 0)
        return laid_out(odds * kept @ value.float(), query), sums, seed, seed.clone()

    def backward(grad, query, key, value, bias, out, sums, seed, offset, dropout, wanted, causal=False, *, scale=None):
        scale, grad = scale or query.shape[-1] ** -0.5, grad.float()
        odds, kept = weights(query, key, bias, dropout, causal, scale, seed)
        of_odds = grad @ value.float().mT * kept
        of_scores = odds * (of_odds - (of_odds * odds).sum(-1, keepdim=True))
        grads = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, (odds * kept).mT @ grad
        return *(laid_out(one, query) for one in grads), of_scores.to(query.dtype) if wanted[3] else None

    def packed(query, key, value, query_bounds, key_bounds, mask_type):
        """Return the three tensors by head, and the bias that keeps the sequences of a packed row apart."""
        assert mask_type == 2 and query_bounds.dtype == key_bounds.dtype == torch.int32
        assert len(query) == 1 and query.shape[2] == key.shape[2] and query.dtype == key.dtype == value.dtype
        bias = torch.full((query.shape[1], key.shape[1]), -torch.inf)
        for queries, keys in zip(
            *(itertools.pairwise(one.tolist()) for one in (query_bounds, key_bounds)), strict=True
        ):
            own = bias[slice(*queries), slice(*keys)]
            own.copy_(own.triu(own.shape[1] - own.shape[0] + 1))
        by_head = [tensor.transpose(1, 2) for tensor in (query, key, value)]
        return *by_head, bias

    def packed_forward(
        query, key, value, _, starts, key_starts, most, most_keys, dropout, mask, keeps=False, **options
    ):
        given = packed(query, key, value, starts, key_starts, mask)
        out, _, seed, offset = forward(*given, False, dropout, scale=options.get("scale"))
        sums = torch.zeros(len(starts) - 1, query.shape[2], math.ceil(most / 32) * 32 if keeps else 0)
        return out.transpose(1, 2), sums, seed, offset, most, most_keys

    def packed_backward(grad, query, key, value, _, out, starts, key_starts, *rest, scale=None):
        _, _, sums, dropout, seed, offset, mask, _ = rest
        assert sums.numel()
        given = packed(query, key, value, starts, key_starts, mask)
        grads = backward(grad.transpose(1, 2), *given, out, sums, seed, offset, dropout, [False] * 4, scale=scale)
        return *(one.transpose(1, 2) for one in grads[:3]), None

    def rms_norm_backward(grad, rows, shape, inverse_rms, weight, wanted):
        assert weight is None or weight.dtype == rows.dtype == grad.dtype
        normed = rows.float() * inverse_rms
        weighted = grad.float() * (1 if weight is None else weight)
        rows_grad = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * inverse_rms
        weight_grad = (grad * normed).reshape(-1, *shape).sum(0).to(rows.dtype) if wanted[1] else None
        return rows_grad.to(rows.dtype), weight_grad

    aten = torch.library.Library("aten", "IMPL")
    _kept.append(aten)  # Its kernels last only as long as it does.
    aten.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
    aten.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
    aten.impl("_efficient_attention_forward", packed_forward, "CPU")
    aten.impl("_efficient_attention_backward", packed_backward, "CPU")
    aten.impl("_fused_rms_norm_backward", rms_norm_backward, "CPU")
    for name in (
        "_use_cudnn_ctc_loss",
        "_use_cudnn_ctc_loss.Tensor",
        "_use_miopen_ctc_loss",
        "_use_miopen_ctc_loss.Tensor",
    ):
        aten.impl(name, lambda *_: False, "CUDA")

    def packed_shapes(_, *given, **__):  # torch's own function for this lacks an argument.
        return *map(torch.empty_like, given[:3]), None

    aten.impl("_efficient_attention_backward", packed_shapes, "Meta", allow_override=True)
    aten.impl("_ctc_loss_backward", lambda _, log_probs, *rest: log_probs.new_empty(log_probs.shape), "Meta")


def _adopt_kernels(torch):
    """Register a CUDA kernel for each operation that has a CPU kernel of its own.

    Structured operations find their shapes in torch, and reach the simulation in their `out` form.
    """
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for whole in torch._C._dispatch_get_all_op_names():
        space, name = whole.split("::")
        if space == "bitsandbytes" and name in _BITSANDBYTES.split():
            _library.sim_adopt(space.encode(), name.encode(), 0)
        elif space == "aten" and not has(whole, "CUDA"):
            # silu_backward is structured, but would fall to a decomposition with six temporaries.
            is_structured = has(whole, "CompositeExplicitAutogradNonFunctional") and name != "silu_backward"
            if (has(whole, "CPU") and not is_structured) or name in _ALSO_KERNELS.split():
                _library.sim_adopt(b"aten", name.encode(), name in _LAYOUT_ONLY.split())


def _list_kernels_compiled_at_run_time():
    lists = compiled_at_run_time.ALWAYS, compiled_at_run_time.FOR_COMPLEX_NUMBERS, compiled_at_run_time.FOR_COMPLEX32
    for inputs, names in enumerate(lists):  # In the order of `Inputs` in device.cpp.
        for name in names.split():
            _library.sim_compiles(name.encode(), inputs)


def _replace_torch_cuda(torch):
    """Make the functions of `torch.cuda` answer for the simulated GPU."""
    gpu = types.SimpleNamespace(
        name="Simulated T4", major=7, minor=5, total_memory=TOTAL_BYTES, multi_processor_count=40
    )
    answers = {
        **{"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": gpu.name},
        **{"get_device_capability": (7, 5), "get_device_properties": gpu, "is_bf16_supported": True},
        **{"get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]},
        **{"_exchange_device": 0, "_maybe_exchange_device": 0, "is_current_stream_capturing": False},
        **dict.fromkeys(("_lazy_init", "init", "set_device", "empty_cache")),
    }
    replacements = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()} | {
        "memory_allocated": lambda device=None: _ask("allocated"),
        "memory_reserved": lambda device=None: _ask("allocated"),
        "mem_get_info": lambda device=None: (TOTAL_BYTES - CONTEXT_BYTES - _ask("allocated"), TOTAL_BYTES),
        "max_memory_allocated": lambda device=None: _ask("peak"),
        "reset_peak_memory_stats": lambda device=None: _ask("reset peak"),
        "set_per_process_memory_fraction": lambda share, device=None: _ask("limit", int(share * TOTAL_BYTES)),
        "synchronize": lambda device=None: [_ask("synchronize", number) for number in range(32)],
        "current_stream": lambda device=None: Stream(number=_ask("stream")),
        "cudart": lambda: types.SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: _ask("register", address, size),
            cudaHostUnregister=lambda address: _ask("unregister", address),
        ),
        **{"Stream": Stream, "stream": _on_stream, "_initialized": True},
    }
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.Tensor.record_stream = lambda tensor, stream: _ask("record", tensor.untyped_storage()._cdata, stream.number)
    torch.cuda.default_generators = (torch.Generator("cuda"),)
    set_capacity()


def install():
    """Give this process the GPU, before any backward pass. start/sitecustomize.py calls this once torch is in."""
    global _library
    import torch

    # Before it can see a GPU, and look for its CUDA library. On some CPUs its import asks the Hub for a kernel.
    logging.getLogger("bitsandbytes.backends.cpu.ops").disabled = True
    was_hidden = "kernels" in sys.modules
    sys.modules["kernels"] = None
    import bitsandbytes  # noqa: F401

    if not was_hidden:
        del sys.modules["kernels"]
    _library = ctypes.CDLL(str(build()))
    _library.sim_ask.restype, _library.sim_counts.restype = ctypes.c_int64, ctypes.c_char_p
    _library.sim_install(os.fsencode(os.environ["SIMULATED_GPU_FAULTS"]))
    _give_the_cpu_cudas_kernels(torch)
    _adopt_kernels(torch)
    _list_kernels_compiled_at_run_time()
    _replace_torch_cuda(torch)
    # nbmem defines this operation later. It must not be imported here, for it may be the one that is importing torch.
    _library.sim_adopt(b"nbmem", b"launch", 0)
    hollow(os.environ.get("SIMULATED_GPU") == "hollow")


def is_installed():
    return _library is not None


def environment(scratch):
    """Return the environment in which a process and its children find the GPU. `scratch` is an empty folder."""
    build()
    (scratch / "faults").touch()
    paths = [str(HERE / "start"), str(HERE.parents[1]), os.environ.get("PYTHONPATH")]
    return dict(os.environ) | {
        "PATH": os.pathsep.join([str(HERE / "start"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "CUDA_VISIBLE_DEVICES": "0",
        "TRITON_INTERPRET": "1",
        "USE_HUB_KERNELS": "0",  # transformers would fetch CUDA binaries.
        "SIMULATED_GPU_FAULTS": str(scratch / "faults"),
        "NBMEM_CACHE": str(scratch / "cache"),  # What doctor measures here must reach no real forecast.
    }
