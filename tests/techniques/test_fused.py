"""The fused kernels: in Triton's interpreter against the plain update, and compiled for a T4."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from nbmem import Recipe, hardware
from nbmem.memory.device import Device
from nbmem.techniques import fused, fused_check

# Triton is 640 MB, so .ci/full puts it into a folder of its own.
TRITON = os.environ.get("NBMEM_TRITON", "")
needs_triton = pytest.mark.skipif(not (TRITON or importlib.util.find_spec("triton")), reason="needs Triton")
CASES = [
    {"precision": precision, "optimizer": optimizer, "weight_decay": 0.1} | how
    for optimizer in fused.OPTIMIZERS
    for precision, how in [
        ("fp32", {"clipping": "global"}),
        ("fp16-true", {"step_in_backward": True, "clipping": "previous"}),
        ("bf16-true", {"clipping": "per-tensor"}),
        ("int12", {"step_in_backward": True, "clipping": "off"}),
    ]
]


def in_own_process(function, **environment):
    """Triton reads its switch when it is imported."""
    root = Path(__file__).parents[2]
    paths = os.pathsep.join(filter(None, [str(root), TRITON]))
    command = [sys.executable, "-c", f"from tests.techniques.test_fused import {function} as run; run()"]
    output = subprocess.run(
        command, env=os.environ | environment | {"PYTHONPATH": paths}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(output.stdout.splitlines()[-1])


def interpret():
    device, problems = Device(hardware.this_cpu()), {}
    for case in CASES:
        problems[str(case)] = fused_check.fused_problem(Recipe(**case).decided(), device)
    run = fused.launch
    for kernel in ("adafactor", "moments", "small", "unpack"):  # The check can fail: each kernel in turn does nothing.
        fused.launch = lambda name, *args, kernel=kernel, **more: name == kernel or run(name, *args, **more)
        problems[f"without {kernel}"] = fused_check.fused_problem(Recipe(**CASES[-1]).decided(), device)
    print(json.dumps(problems))


@pytest.mark.slow
@needs_triton
def test_each_kernel_gives_the_plain_update_and_the_check_would_tell_if_not():
    for case, problem in in_own_process("interpret", TRITON_INTERPRET="1").items():
        assert problem == ("they gave other weights than the plain update" if case.startswith("without") else None), (
            case
        )


def compile_all():
    """With the very arguments that the updates give them."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from nbmem.techniques import kernels

    sizes = {}

    def compile_one(name, grid, read, edited=(), filled=(), floats=(), integers=(), by_address=None):
        kernel, values = getattr(kernels, name), [*read, *edited, *filled, *map(float, floats), *map(int, integers)]
        pairs = list(zip(kernel.params, values, strict=True))
        constants = {one.name: value for one, value in pairs if one.is_constexpr}
        types = {one.name: "constexpr" if one.is_constexpr else mangle_type(value) for one, value in pairs}
        aligned = {
            (at,): [["tt.divisibility", 16]] for at, value in enumerate(values) if isinstance(value, torch.Tensor)
        }
        target = GPUTarget("cuda", 80 if case["precision"] == "bf16-true" else 75, 32)
        if (key := f"{name} {target.arch} {list(types.values())} {constants}") not in sizes:
            sizes[key] = len(
                triton.compile(ASTSource(kernel, types, constants, aligned), target, {"num_warps": 8}).asm["cubin"]
            )

    fused.launch = compile_one
    for case in CASES:
        fused_check._three_steps(Recipe(**case).decided(), Device(hardware.this_cpu()), is_fused=True)
    print(json.dumps(sizes))


@pytest.mark.slow
@needs_triton
def test_every_kernel_compiles_for_a_t4(tmp_path):
    sizes = in_own_process("compile_all", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    kernels = {"begin", "adamw", "squares", "moments", "step_size", "adafactor", "small", "unpack"}
    assert {key.split()[0] for key in sizes if key.split()[1] == "75"} == kernels and min(sizes.values()) > 0


def test_where_the_kernels_fail_the_plain_update_takes_over_with_a_notice(tiny, train_here, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no C compiler")

    plain = train_here(recipe := tiny("whisper").replace(steps=2, sample_share=0))
    machine = dataclasses.replace(hardware.this_cpu(), has_triton=True)
    monkeypatch.setattr(hardware, "find", lambda *_: machine)
    launch = fused.launch
    monkeypatch.setattr(
        fused, "launch", lambda *a, **k: (launch if [*a[2:3], k.get("read")][0][0].is_meta else fail)(*a, **k)
    )
    run = train_here(recipe)
    assert run.losses == plain.losses and "do not work here (RuntimeError: no C compiler)" in str(run.history.notices)
