"""The optimizers against their references, rounding, clipping and overflow."""

import copy
import math

import pytest
import torch
from torch import nn
from transformers.optimization import Adafactor

import nbmem
from nbmem import hardware
from nbmem.memory import patches
from nbmem.memory.device import Device
from nbmem.standalone.gradient_guard import UsedUpGradient
from nbmem.techniques.rounding import Rounder

OPTIMIZERS = ["adamw", "adamw-8bit", "adafactor"]


def network(width=96):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))


def loss_of(model, step=0):
    rows = torch.randn(8, model[0].in_features, generator=torch.Generator().manual_seed(step))
    return model(rows).float().sub(1).square().mean()


def reference(name, model):
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == 1], "weight_decay": 0.0},
        {"params": [weight for weight in model.parameters() if weight.ndim == 2], "weight_decay": 0.1},
    ]
    if name == "adafactor":
        return Adafactor(groups, lr=1e-3, scale_parameter=False, relative_step=False)
    if name == "adamw":
        return torch.optim.AdamW(groups, lr=1e-3)
    patches.bitsandbytes()
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(groups, lr=1e-3)


@pytest.mark.parametrize("width", [96, 1100], ids=["whole", "in slices"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_rule_stepping_in_backward_equals_its_reference(name, width):
    ours, theirs = network(width), network(width)
    settings = {"step_in_backward": True, "clipping": "off", "lr": 1e-3, "weight_decay": 0.1}
    optimizer, other = nbmem.prepare(ours, optimizer=name, **settings), reference(name, theirs)
    for step in range(3):
        optimizer.backward(loss_of(ours, step))
        assert all(isinstance(weight.grad, UsedUpGradient) for weight in ours.parameters())
        optimizer.step()
        assert all(weight.grad is None for weight in ours.parameters())
        loss_of(theirs, step).backward()
        other.step()
        other.zero_grad()
    torch.testing.assert_close(ours.cpu().state_dict(), theirs.state_dict(), rtol=0, atol=1e-4)  # A tenth of one step.


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_update_of_16_bit_weights_needs_no_copy_of_a_whole_tensor(name):
    with nbmem.dry_run("t4") as memory:
        model = nn.Linear(2**14, 2**14, bias=False, dtype=torch.float16)
        optimizer = nbmem.prepare(model, precision="fp16-true", optimizer=name, step_in_backward=True)
        weights_bytes = model.weight.nbytes
        optimizer.backward(model(torch.ones(1, 2**14)).sum())
    assert memory.breakdown["gradients"] == weights_bytes
    assert memory.breakdown["activations"] < weights_bytes / 4


@pytest.mark.parametrize("clipping", ["per-tensor", "previous"])
def test_one_pass_clipping_is_as_documented(clipping):
    ours, theirs, previous_norm = network(), network(), 0.0
    optimizer = nbmem.prepare(ours, step_in_backward=True, clipping=clipping, max_grad_norm=0.05, lr=1e-3)
    other = torch.optim.AdamW(theirs.parameters(), lr=1e-3, weight_decay=0)
    for step, size in enumerate([1, 0.2, 9]):
        optimizer.backward(size * loss_of(ours, step))
        optimizer.step()
        (size * loss_of(theirs, step)).backward()
        norms = [weight.grad.norm().item() for weight in theirs.parameters()]
        for weight, norm in zip(theirs.parameters(), norms, strict=True):
            weight.grad *= min(1, 0.05 / max(norm, previous_norm))
        previous_norm = torch.tensor(norms).norm().item() if clipping == "previous" else 0.0
        other.step()
        other.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 13), (torch.bfloat16, 16)])
def test_rounding_gives_a_neighbour_and_is_unbiased(dtype, bits):
    rounder = Rounder(dtype, 2**bits, Device(hardware.this_cpu()))
    for value in (0.3001, -1.00007, 1.0):
        rounded = torch.empty(2**bits, dtype=dtype)
        rounder.round_into(rounded, torch.full((2**bits,), value), seed=12345)
        assert rounded.double().mean() == pytest.approx(torch.tensor(value).item(), abs=1e-12)
        assert (rounded.float() - value).abs().max() <= torch.finfo(dtype).eps * abs(value)


@pytest.mark.parametrize("precision", ["fp16-true", "bf16-true"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates_too_small_for_16_bits_still_add_up(name, precision):
    model = nn.Linear(128, 128, bias=False)
    nn.init.constant_(model.weight, 0.75)
    optimizer = nbmem.prepare(model, precision=precision, optimizer=name, lr=2e-5, clipping="off")
    for _ in range(10):
        optimizer.backward(model(torch.full((1, 128), 0.01)).float().sum())
        optimizer.step()
    assert torch.tensor(0.75 - 2e-5).to(model.weight.dtype) == 0.75
    assert 0.75 - model.weight.double().mean().item() == pytest.approx(2e-4, rel=0.15)


@pytest.mark.parametrize("step_in_backward", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_overflowed_gradient_reaches_neither_weight_nor_state(name, step_in_backward):
    model = network()
    optimizer = nbmem.prepare(model, precision="fp16-true", optimizer=name, step_in_backward=step_in_backward, lr=1e-2)
    before = copy.deepcopy(model.state_dict())
    with model[0].weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([3]), torch.inf)):
        optimizer.backward(loss_of(model))
        optimizer.step()
    state = optimizer.state_dict()
    assert torch.equal(model[0].weight, before["0.weight"])
    assert torch.equal(model[2].weight, before["2.weight"]) != step_in_backward
    assert all(tensor.isfinite().all() for tensor in [*state["state"].values(), *model.parameters()])
    assert state["numbers"]["loss_scale"] == 2**9
    assert optimizer.skipped_steps == 1
    optimizer.backward(loss_of(model))
    optimizer.step()
    assert not torch.equal(model[0].weight, before["0.weight"]) and model[0].weight.isfinite().all()


def test_lasting_overflow_names_the_first_layer_and_its_cure_works():
    def train(**settings):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        model[0].bias.data.fill_(100.0)
        model[1].weight.data.uniform_(0, 1000)
        optimizer = nbmem.prepare(model, precision="fp16-true", step_in_backward=True, **settings)
        for _ in range(6):
            loss = loss_of(model)
            optimizer.backward(loss)
            optimizer.step()
        return loss

    with pytest.raises(nbmem.RunError, match=r"first in the layer 1\. .*fp32_layers=1"):
        train()
    assert train(fp32_layers="1").isfinite()


def test_gradients_that_were_dropped_count_towards_no_norm_and_skip_no_step():
    model = network()
    optimizer = nbmem.prepare(model, precision="fp32")
    optimizer.backward(loss_of(model) * torch.inf)
    assert not math.isfinite(optimizer.grad_norm)
    optimizer.zero_grad()
    assert optimizer.grad_norm == 0

    before = model[2].bias.detach().clone()
    optimizer.backward(model[2].bias.sum())  # It reaches fewer weights, as under LayerDrop. Four gradients are 1.
    assert optimizer.grad_norm == 2
    optimizer.step()
    assert optimizer.skipped_steps == 0
    assert not torch.equal(model[2].bias, before)
