"""The fused kernels: in Triton's interpreter against the plain update, and compiled for a T4."""

import dataclasses
import functools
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
from nbmem.techniques.fused_check import WeightKind
from nbmem.techniques.trained import UpdateSettings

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
    """Return what a function prints. Triton reads its switch only once, when it is imported."""
    root = Path(__file__).parents[2]
    paths = os.pathsep.join(filter(None, [str(root), TRITON]))
    module = function.__module__.rpartition(".")[2]
    command = [sys.executable, "-c", f"from tests.techniques.{module} import {function.__name__} as run; run()"]
    output = subprocess.run(
        command, env=os.environ | environment | {"PYTHONPATH": paths}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(output.stdout.splitlines()[-1])


def interpret():
    """Print what the check finds in each case, and with each of some kernels made to do nothing."""
    device = Device(hardware.this_cpu())
    problems = {str(case): fused_check.fused_problem(Recipe(**case).decided(), device) for case in CASES}
    launch = fused.launch

    def launch_all_but(left_out, name, grid, **arguments):
        if name != left_out:
            launch(name, grid, **arguments)

    for kernel in ("adafactor", "moments", "small", "unpack"):
        fused.launch = functools.partial(launch_all_but, kernel)
        problems[f"without {kernel}"] = fused_check.fused_problem(Recipe(**CASES[-1]).decided(), device)
    fused.launch = functools.partial(launch_all_but, "adamw_8bit")
    in_8_bits = Recipe(optimizer="adamw-8bit").decided()
    problems["without adamw_8bit"] = fused_check.fused_problem(in_8_bits, device)
    print(json.dumps(problems))


@pytest.mark.slow
@needs_triton
def test_each_kernel_gives_the_plain_update_and_the_check_would_tell_if_not():
    for case, problem in in_own_process(interpret, TRITON_INTERPRET="1").items():
        if case.startswith("without"):
            assert problem == "they gave other weights than the plain update", case
        else:
            assert problem is None, case


def train_fused(case, kinds):
    recipe = Recipe(**case).decided()
    fused_check.train_stand_ins(kinds, UpdateSettings.of(recipe), Device(hardware.this_cpu()), is_fused=True)


def typical_stand_ins(case):
    return fused_check.stand_ins(fused_check.typical_weights(case["precision"]), case["optimizer"])


# The arguments that kernels.py tells Triton not to specialize on, by their place.
UNSPECIALIZED = {"norm_and_factor": {0, 3, 6}, "adamw": {10}, "adamw_8bit": {14}, "moments": {9, 10}, "adafactor": {14}}


def variant_of(name, read, edited=(), filled=(), floats=(), integers=(), **_):
    """Return all that Triton compiles a launch by: dtypes, which values divide by 16, which are 1, and constants."""
    facts = []
    for place, value in enumerate([*read, *edited, *filled, *floats, *integers]):
        is_specialized = place not in UNSPECIALIZED.get(name, ())
        if isinstance(value, torch.Tensor):
            facts.append((value.dtype, is_specialized and value.data_ptr() % 16 == 0))
        elif isinstance(value, int) and is_specialized:
            facts.append(value if value < 4 else ("divides by 16", value % 16 == 0))
    return name, *facts


@pytest.mark.parametrize("optimizer", fused.OPTIMIZERS)
@pytest.mark.parametrize("how", [{"step_in_backward": True}, {"clipping": "global"}], ids=str)
def test_the_check_launches_every_compiled_variant_that_the_weights_will(monkeypatch, optimizer, how):
    def variants(kinds):
        seen = set()
        monkeypatch.setattr(fused, "launch", lambda name, grid, **arguments: seen.add(variant_of(name, **arguments)))
        train_fused({"precision": "int12", "optimizer": optimizer} | how, kinds)
        return seen

    shapes = (384, 384), (1001, 96), (96, 8, 3, 3), (260, 270), (263, 271), (1, 70000), (5, 7), (384,), (70001,)
    weights = [WeightKind(shape, torch.float16) for shape in shapes]
    weights += [WeightKind((64, 1024), torch.float16, is_packed=True), WeightKind((384, 256), torch.float32)]
    weights += [WeightKind((8, 64), torch.float16, is_packed=True)]
    needed = variants(weights)
    assert variants(fused_check.stand_ins(weights, optimizer)) == needed
    assert variants([WeightKind((260, 270), torch.float16)]) < needed


def compile_launch(sizes, architecture, name, read, edited=(), filled=(), floats=(), integers=(), **_):
    """Compile a kernel with the very arguments of a launch, and note the size of the binary."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    from nbmem.techniques import kernels, layer_kernels

    kernel = getattr(kernels, name, None) or getattr(layer_kernels, name)
    if hasattr(kernels, name):
        assert {one.num for one in kernel.params if one.do_not_specialize} == UNSPECIALIZED.get(name, set())
    values = [*read, *edited, *filled, *map(float, floats), *map(int, integers)]
    types, constants, aligned = {}, {}, {}
    for parameter, value in zip(kernel.params, values, strict=True):
        if parameter.is_constexpr:
            types[parameter.name] = "constexpr"
            constants[parameter.name] = value
            continue
        types[parameter.name] = mangle_type(value)
        divides_by_16 = isinstance(value, torch.Tensor) or (isinstance(value, int) and value % 16 == 0)
        if divides_by_16 and not parameter.do_not_specialize:
            aligned[(parameter.num,)] = [["tt.divisibility", 16]]
    key = f"{name} {architecture} {list(types.values())} {constants} {list(aligned)}"
    if key not in sizes:
        target = GPUTarget("cuda", architecture, 32)
        compiled = triton.compile(ASTSource(kernel, types, constants, aligned), target, {"num_warps": 8})
        sizes[key] = len(compiled.asm["cubin"])


def compile_all():
    """Compile each kernel as the updates launch it, and print the sizes of the binaries."""
    sizes = {}
    for case in CASES:
        architecture = 80 if case["precision"] == "bf16-true" else 75
        fused.launch = lambda name, grid, built_for=architecture, **given: compile_launch(
            sizes, built_for, name, **given
        )
        train_fused(case, typical_stand_ins(case))
    print(json.dumps(sizes))


@pytest.mark.slow
@needs_triton
def test_every_kernel_compiles_for_a_t4(tmp_path):
    sizes = in_own_process(compile_all, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    kernels = {"norm_and_factor", "adamw", "squares", "moments", "direction_squares", "adafactor", "small", "unpack"}
    kernels |= {"adamw_8bit"}
    assert {key.split()[0] for key in sizes if key.split()[1] == "75"} == kernels and min(sizes.values()) > 0


def test_where_the_kernels_fail_the_plain_update_takes_over_with_a_notice(tiny, train_here, monkeypatch):
    launch = fused.launch

    def fail_unless_dry(name, grid, *, read, **arguments):
        if not read[0].is_meta:
            raise RuntimeError("no C compiler")
        launch(name, grid, read=read, **arguments)

    recipe = tiny("whisper").replace(steps=2, sample_share=0)
    plain = train_here(recipe)
    machine = dataclasses.replace(hardware.this_cpu(), has_triton=True)
    monkeypatch.setattr(hardware, "find", lambda *_: machine)
    monkeypatch.setattr(fused, "launch", fail_unless_dry)
    run = train_here(recipe)
    assert run.losses == plain.losses
    assert "do not work here (RuntimeError: no C compiler)" in str(run.history.notices)
