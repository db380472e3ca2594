"""Gemma 4's per-layer table, which stays on the host. test_language_types.py holds its gradient against PyTorch's."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbmem import InputError, Recipe
from nbmem.forecast.footprint import Footprint
from nbmem.memory import tensor_files, weight_files
from nbmem.models.family import load_family
from nbmem.training.build import build_frozen_as_asked
from nbmem.training.delta import Base
from nbmem.units import GIB
from nbmem.worker.doctor import plain_plan
from tests import simulated_gpu
from tests.models.language_types import TABLE, first_step, lifelike_model, plain_step, save
from tests.techniques.gradients import joint_norm
from tests.test_gpu import run_loop

LR = 1e-3


@pytest.fixture(scope="module")
def recipe(tiny, tmp_path_factory):
    folder = save(lifelike_model("gemma4"), tmp_path_factory.mktemp("gemma4"))
    return tiny("language").replace(model=folder, replay=0)


def test_used_rows_step_against_their_clipped_gradient_and_no_other_row_moves(recipe):
    step = first_step(recipe, LR, clipping="global", max_grad_norm=0.01, weight_decay=0.1)
    _, plain = plain_step(lifelike_model("gemma4"), step.examples)
    assert step.norm == pytest.approx(joint_norm(plain), rel=1e-5)
    torch.testing.assert_close(step.gradients[TABLE], plain[TABLE] * 0.01 / step.norm, rtol=1e-3, atol=1e-9)

    gradient = plain[TABLE].view(step.start[TABLE].shape)
    is_used = gradient.any(1)
    assert 10 < is_used.sum() < 50 and torch.equal(step.end[TABLE][~is_used], step.start[TABLE][~is_used])
    change = (step.end[TABLE] - step.start[TABLE] * (1 - LR * 0.1))[is_used]
    assert (change * gradient[is_used] <= 1e-10).all()
    row_steps = change.square().mean(1).sqrt()
    assert row_steps.min() > 0.3 * LR and row_steps.max() < 1.001 * LR


@pytest.mark.slow
def test_the_table_can_train_alone_in_16_bits_and_keeps_steps_that_nearest_rounding_would_lose(recipe):
    step = first_step(recipe, 1e-6, train="*.embed_tokens_per_layer", precision="fp16-mixed")
    assert step.start.keys() == {TABLE} and step.start[TABLE].dtype == torch.float16
    gradient = step.gradients[TABLE]
    is_coarse = (step.start[TABLE].abs().flatten() > 2**-6) & (gradient != 0)  # There fp16's gap is over 1e-5.
    descent = (step.start[TABLE].float() - step.end[TABLE].float()).flatten() * gradient.sign()
    assert 0.5e-6 < descent[is_coarse].mean() < 1.1e-6


@pytest.mark.slow
@pytest.mark.parametrize("step_in_backward", [False, True])
def test_an_overflow_changes_no_row(recipe, step_in_backward):
    def overflow(trainer):
        trainer.engine.updater.scale.value = 2.0**30

    step = first_step(recipe, LR, overflow, precision="fp16-true", step_in_backward=step_in_backward)
    assert step.skipped and torch.equal(step.end[TABLE], step.start[TABLE])


@pytest.mark.slow
@pytest.mark.gpu
def test_the_table_never_comes_to_the_gpu(recipe):
    devices = {}
    first_step(
        recipe, before=lambda trainer: devices.update({k: v.device.type for k, v in trainer.engine.tensors.items()})
    )
    assert devices.pop(TABLE) == "cpu" and set(devices.values()) == {"cuda"}


@pytest.mark.slow
@pytest.mark.gpu
def test_a_resumed_run_ends_as_an_undisturbed_one_with_its_checkpoints_in_slices(recipe, tmp_path, monkeypatch):
    for module in (tensor_files, weight_files):
        monkeypatch.setattr(module, "SLICE_BYTES", 64)
    settings = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True}
    plan = plain_plan(recipe.replace(options={"sample_tokens": 2}), steps=2, sample_share=0, **settings)
    run_loop(plan, tmp_path / "undisturbed")
    run_loop(plan, tmp_path / "resumed", stop_at=1)
    run_loop(plan, tmp_path / "resumed")
    ends = [load_file(tmp_path / name / "model/model.safetensors")[TABLE] for name in ("resumed", "undisturbed")]
    assert not torch.equal(ends[0], lifelike_model("gemma4").state_dict()[TABLE].half())
    torch.testing.assert_close(*ends, rtol=0, atol=0 if simulated_gpu.is_installed() else 1e-3)


def test_a_delta_gives_a_table_in_slices_as_it_does_whole(tmp_path, monkeypatch):
    before = torch.randn(200, 3)
    after = before + 0.01 * torch.randn(200, 3)
    save_file({"table": before}, tmp_path / "base.safetensors")
    base = Base("base", ["table"], weight_files.open_weights(tmp_path / "base.safetensors").__getitem__)
    base.write_delta(tmp_path / "delta", {"table": (torch.float32, after.shape)}, lambda _: after, metadata={})
    merged = base.merged(tensor_files.TensorFile(tmp_path / "delta"))["table"]
    whole = merged[1]()
    monkeypatch.setattr(tensor_files, "SLICE_BYTES", 64)
    slices = list(weight_files.slices_of(merged))
    assert len(slices) == 4 and torch.equal(torch.cat(slices), whole)
    assert (whole - after).norm() < 0.15 * (before - after).norm()


@pytest.mark.slow
def test_the_forecast_puts_the_table_in_host_ram_and_deepspeed_is_refused():
    recipe = Recipe("gemma-4-e4b", precision="fp16-mixed", optimizer="adamw")
    family = load_family(recipe)
    footprint = Footprint.of(family, build_frozen_as_asked(family, recipe), recipe.decided())
    language_parameters = 7_941_100_832 - 2_818_572_288 - 478_087_424  # Less the table and the towers.
    assert footprint.weight_bytes == pytest.approx(4 * language_parameters, rel=1e-3)
    assert 5.25 * GIB < footprint.table_bytes < 7 * GIB
    with pytest.raises(InputError, match="ddp or fsdp"):
        build_frozen_as_asked(family, Recipe("gemma-4-e4b", engine="zero2", gpus=2))
