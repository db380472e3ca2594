"""Weights packed to 12 bits."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import nbmem
from nbmem import InputError, Recipe, hardware
from nbmem.memory.device import Device
from nbmem.techniques import int12
from nbmem.techniques.rounding import Rounder


def through_12_bits(values, noise=0.5):
    packed = torch.empty(int12.packed_bytes(len(values)), dtype=torch.uint8)
    whole = slice(0, len(values))
    int12.pack(packed, whole, values.clone(), noise)
    return int12.unpack(packed, whole)


@pytest.mark.parametrize("size", [0.0, 1e-9, 1e-5, 0.02, 1.0, 2047.4, 1e5])
def test_fp16_holds_each_packed_value_and_packing_it_again_loses_nothing(size):
    generator = torch.Generator().manual_seed(0)
    values = (size * (2 * torch.rand(2**12, generator=generator) - 1)).index_fill_(0, torch.tensor([0, 99]), size)
    noise = torch.rand(2**12, generator=generator)
    rounded = through_12_bits(values, noise)
    assert (rounded - values.clamp(-65504, 65504)).abs().max() <= max(size / 1023, 2**-24)
    assert torch.equal(rounded.half().float(), rounded)
    assert torch.equal(through_12_bits(rounded), rounded) and torch.equal(through_12_bits(rounded, noise), rounded)


def test_rounding_is_unbiased():
    noise = Rounder(torch.float16, 2**13, Device(hardware.this_cpu())).uniform_noise(2**13, seed=12345)
    for value in (0.3001, -1.00007):
        assert through_12_bits(torch.full((2**13,), value), noise).double().mean() == pytest.approx(value, abs=2e-7)


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(3)))


def test_the_loss_and_gradients_are_those_of_the_same_weights_in_fp16():
    def one_pass(model, precision):
        optimizer = nbmem.prepare(model, precision=precision)
        loss = model(torch.linspace(-1, 1, 512).view(4, 128)).float().square().mean()
        optimizer.backward(loss)
        gradients = {name: one.grad.clone() for name, one in model.named_parameters() if one.requires_grad}
        optimizer.undo()
        return loss, gradients

    model = network()
    packed = one_pass(model, "int12")
    assert torch.equal(model[0][0].weight.flatten(), through_12_bits(network()[0][0].weight.data.flatten()))
    torch.testing.assert_close(packed, one_pass(model, "fp16-true"), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-8bit", "adafactor"])
def test_updates_too_small_for_12_bits_still_add_up(optimizer):
    model = network()
    for weight in model.parameters():
        nn.init.constant_(weight, 0.75)
    prepared = nbmem.prepare(model, precision="int12", optimizer=optimizer, lr=2e-5, clipping="off")
    for _ in range(10):
        prepared.backward(model[0][0](torch.full((1, 128), 0.01, dtype=torch.half)).float().sum())
        prepared.step()
    prepared.undo()
    assert 0.75 - model[0][0].weight.double().mean().item() == pytest.approx(2e-4, rel=0.15)


def test_a_run_takes_fewer_bytes_as_forecast_resumes_exactly_and_exports_fp16(tiny, train_here, tmp_path):
    recipe = tiny("whisper").replace(precision="int12", optimizer="adafactor", checkpointing="blocks", sample_share=0)
    run, wide = train_here(recipe), train_here(recipe.replace(precision="fp16-true"))
    assert run.losses == pytest.approx(wide.losses, rel=2e-3)
    assert run.forecast.breakdown["weights"] < 0.85 * wide.forecast.breakdown["weights"]
    assert run.peak_bytes == pytest.approx(run.forecast_bytes, rel=0.03)
    train_here(recipe, tmp_path, should_stop=lambda: b'"step": 2' in (tmp_path / "events.jsonl").read_bytes())
    weights = [load_file(one.model / "model.safetensors") for one in (run, train_here(recipe, tmp_path))]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert {one.dtype for one in weights[0].values()} <= {torch.float16, torch.float32}
    assert weights[0]["model.encoder.layers.0.fc1.weight"].dtype == torch.float16


def test_it_is_refused_where_it_would_do_nothing(tiny, forecast_here):
    with pytest.raises(InputError, match="packed layers cannot be cut"):
        Recipe(precision="int12", engine="fsdp")
    with pytest.raises(InputError, match="nothing to pack"):
        forecast_here(tiny("whisper").replace(precision="int12", lora=2)).estimate  # noqa: B018
