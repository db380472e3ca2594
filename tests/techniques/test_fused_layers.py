"""Fused layers: which layers are recognised, their kernels against plain PyTorch, and compiled for a T4."""

import dataclasses
import json
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.techniques import fused, fused_layers, library_layers
from nbmem.techniques.cpu_layers import CpuOps
from nbmem.techniques.fused_layers import FusedOps
from nbmem.worker.doctor import plain_plan, take_steps
from tests.techniques.test_fused import compile_launch, in_own_process, needs_triton

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 50, "pad_token_id": 0, "eos_token_id": 1}
EVERYTHING = {"rms_norm", "rotate", "gate"}
ARCHITECTURES = {
    "qwen3": ({}, EVERYTHING),
    "gemma3_text": ({}, EVERYTHING),  # Norms by 1 + weight, and GELU.
    "phi3": ({"partial_rotary_factor": 0.5}, EVERYTHING),  # One projection for gates and values.
    "cohere": ({}, {"rotate", "gate"}),  # Neighbours rotate together, and its norms subtract the mean.
    "llama": ({"hidden_act": "gelu"}, {"rms_norm", "rotate"}),  # The exact GELU has no kernel.
}


class NotingOps(CpuOps):
    """A CPU's operations, which note that they were called."""

    def __init__(self):
        self.called = set()

    def __getattribute__(self, name):
        if name in EVERYTHING:
            self.called.add(name)
        return super().__getattribute__(name)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_layer_is_routed_only_if_that_keeps_its_results_and_it_comes_off_again(kind):
    changes, expected_calls = ARCHITECTURES[kind]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | changes))
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    ids = torch.randint(50, (2, 9))

    def gradients():
        return torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))

    ops = NotingOps()
    with ExitStack() as undo:
        library_layers.route(model, ops, undo)
        routed = gradients()
    assert ops.called == expected_calls
    ops.called.clear()
    torch.testing.assert_close(routed, gradients(), rtol=1e-3, atol=1e-5)
    assert not ops.called


def use_every_kernel(ops):
    """Call each of Triton's kernels in each form that a T4 meets: whole and partial tiles, and mixed dtypes."""

    def numbers(*shape, dtype=torch.float16):
        return torch.randn(shape).to(dtype)

    for dtype in (torch.float16, torch.float32):
        for width, rotated, interleaved in [(128, 128, False), (24, 12, False), (88, 88, True)]:
            table = numbers(1, 2, rotated, dtype=dtype)
            ops.rotate(numbers(1, 2, 2, width), table, table, interleaved=interleaved)
        ops.gate(numbers(2, 520), numbers(2, 520, dtype=dtype), "gelu_tanh")
        ops.gate(*numbers(2, 96).chunk(2, -1), "silu", dtype)
        for width in (64, 67):
            ops.score_logits(numbers(2, width, dtype=dtype), torch.zeros(2, 1).long(), torch.zeros(2, 1))


def ops_with_triton(notices):
    return FusedOps(Device(dataclasses.replace(hardware.this_cpu(), has_triton=True)), notices)


def interpret():
    """Print the notices of the kernels' trials: as they are, and with each kernel's results off by 2%."""
    notices = {"": []}
    use_every_kernel(ops_with_triton(notices[""]))
    launch = fused.launch
    for wrong in KERNELS:

        def launch_wrongly(name, grid, wrong=wrong, **arguments):
            launch(name, grid, **arguments)
            if name == wrong:
                (arguments.get("filled") or arguments["edited"])[-1].mul_(1.02)

        fused.launch = launch_wrongly
        notices[wrong] = []
        use_every_kernel(ops_with_triton(notices[wrong]))
    print(json.dumps(notices))


KERNELS = "rotate", "gate", "gate_gradients", "score_logits", "logit_gradients"


@pytest.mark.slow
@needs_triton
def test_each_kernel_gives_the_plain_results_and_gradients_and_its_trial_would_tell_if_not():
    notices = in_own_process(interpret, TRITON_INTERPRET="1")
    assert notices.pop("") == []
    for kernel in KERNELS:
        (notice,) = notices[kernel]
        assert "it gave other numbers than the plain one" in notice


def compile_all():
    sizes = {}
    fused.launch = lambda name, grid, **arguments: compile_launch(sizes, 75, name, **arguments)
    notices = []
    use_every_kernel(ops_with_triton(notices))
    assert all("it gave other numbers" in notice for notice in notices), notices  # Nothing ran, but nothing raised.
    print(json.dumps(sizes))


@pytest.mark.slow
@needs_triton
def test_every_kernel_compiles_for_a_t4(tmp_path):
    sizes = in_own_process(compile_all, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert {key.split()[0] for key in sizes} == set(KERNELS) and min(sizes.values()) > 0


def test_a_kernel_that_fails_its_trial_is_left_out_with_one_notice(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(fused, "launch", fail)
    notices = []
    ops = ops_with_triton(notices)
    for width in (8, 16):
        gates, values = torch.randn(2, 3, width)
        assert torch.equal(ops.gate(gates, values, "silu"), torch.nn.functional.silu(gates) * values)
    assert len(notices) == 1 and "gated activation does not work here (RuntimeError: no C compiler)" in notices[0]


@pytest.mark.gpu
def test_doctor_names_the_layer_whose_kernel_is_wrong(monkeypatch):
    device = Device(hardware.find("here"))
    assert fused_layers.typical_problems(device) == []
    monkeypatch.setattr("nbmem.techniques.fused_ops.with_heads", lambda tensor, _: tensor.flip(1))
    if not device.hardware.has_bf16:  # Flash attention repeats no heads.
        (problem,) = fused_layers.typical_problems(device)
        assert "fused attention does not work" in problem


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16-mixed", pytest.param("fp16-true", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family", ["language", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zimage", "wan", "flux", "klein"))]
)
def test_a_fused_step_has_the_plain_loss_and_gradients(tiny, family, precision, monkeypatch):
    plan = plain_plan(tiny(family), precision=precision, checkpointing=0.5, steps=1)

    def first_step():
        found = {}

        def note(trainer):
            engine = trainer.engine
            found["notices"] = engine.notices
            # After one step, AdamW's mean is a tenth of the gradient.
            means = [engine.get(tensor) for name, tensor in engine.state()[0].items() if name.endswith("/mean")]
            found["gradient"] = torch.cat(means)

        losses, _ = take_steps(plan, hardware.find("here"), note)
        return losses[0], found["gradient"], found["notices"]

    tried = []
    trial = fused_layers._problem_in_trial
    monkeypatch.setattr(fused_layers, "_problem_in_trial", lambda *given: tried.append(1) or trial(*given))
    loss, gradient, notices = first_step()
    monkeypatch.setattr("nbmem.techniques.apply.fuse_layers", lambda *_: None)
    plain_loss, plain_gradient, _ = first_step()
    assert tried and not notices
    assert loss == pytest.approx(plain_loss, rel=1e-3)
    assert (gradient - plain_gradient).norm() < 0.01 * plain_gradient.norm()
