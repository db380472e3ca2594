"""Runs the tests marked `gpu` on the simulated GPU, all in one process, and checks that it can find a fault."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests import simulated_gpu
from tests.simulated_gpu import compiled_at_run_time

only_simulated = pytest.mark.skipif(not simulated_gpu.is_installed(), reason="is about the simulated GPU")


@pytest.mark.parametrize("marks", ["gpu and not slow", pytest.param("gpu and slow", marks=pytest.mark.slow)])
def test_the_gpu_tests_pass_on_the_simulated_gpu(marks, tmp_path):
    reason = simulated_gpu.why_not()
    if reason and os.environ.get("NBMEM_REQUIRE_GPU_TESTS"):
        pytest.fail(reason)
    if reason:
        pytest.skip(reason)
    tests = simulated_gpu.HERE.parent
    files = [file for file in sorted(tests.rglob("test_*.py")) if "mark.gpu" in file.read_text(encoding="utf-8")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *files]
    assert subprocess.run(command, env=simulated_gpu.environment(tmp_path), cwd=tests.parent).returncode == 0


@pytest.mark.slow
def test_whole_runs_take_the_fused_update_on_the_simulated_gpu(tmp_path):
    if simulated_gpu.why_not():
        pytest.skip(simulated_gpu.why_not())
    if "NBMEM_TRITON" not in os.environ:
        pytest.skip("needs Triton in NBMEM_TRITON")
    environment = simulated_gpu.environment(tmp_path)
    environment["PYTHONPATH"] += os.pathsep + os.environ["NBMEM_TRITON"]
    chosen = "whisper-leanest or whisper-int12 or (follows_its_forecast and whisper) or (handful and language)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
        "-k",
        chosen,
        "tests/test_gpu.py",
    ]
    assert subprocess.run(command, env=environment, cwd=simulated_gpu.HERE.parents[1]).returncode == 0


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


def read_on_another_stream_without_waiting():
    tensor, stream = ones(4), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor.sum()
    stream.synchronize()


@pytest.mark.gpu
@only_simulated
@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (read_on_another_stream_without_waiting, "races with another stream"),
        (lambda: ones(2, 2, dtype=torch.bfloat16) @ ones(2, 2, dtype=torch.bfloat16), "mm in bf16"),
        (lambda: F.scaled_dot_product_attention(ones(1, 4, 8, 8), *ones(2, 1, 2, 8, 8), enable_gqa=True), "quadratic"),
        (lambda: ones(4).exp2_(), "exp2 of Float is compiled at run time"),
        (lambda: ones(4).prod(), "prod of Float is compiled at run time"),
        (lambda: ones(4, dtype=torch.complex64).abs(), "abs of ComplexFloat is compiled at run time"),
    ],
)
def test_it_finds_what_a_gpu_would_let_pass_in_silence(mistake, fault):
    mistake()
    assert any(fault in found for found in simulated_gpu.faults())


def test_every_function_that_torchs_header_compiles_at_run_time_is_listed():
    header = Path(torch.__file__).parent / "include/ATen/native/cuda/Math.cuh"
    compiled = set(re.findall(r"^const auto (\w+)_string = ", header.read_text(), re.MULTILINE))
    listed = {name.removeprefix("special_") for name in compiled_at_run_time.ALWAYS.split()}
    assert "exp2" in compiled
    assert compiled - listed == {"trigamma"}  # It is reached through polygamma.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: F.layer_norm(ones(2, 4, dtype=torch.half), (4,), ones(4), ones(4)), "expected scalar type"),
        (lambda: F.embedding(torch.tensor([1]), ones(4, 4)), "same device"),
        (lambda: torch.randn(4, device="cuda", generator=torch.Generator()), "device type for generator"),
    ],
)
def test_it_refuses_what_a_gpu_refuses_and_a_cpu_does_not(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        mistake()
