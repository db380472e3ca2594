"""Every technique on every family."""

import pytest
import torch

from nbmem import hardware
from nbmem.forecast.trace import Tracer
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.weights import build_empty
from nbmem.worker.doctor import plain_plan

pytestmark = pytest.mark.parametrize("family", catalog.families())


@pytest.mark.parametrize(
    "changes",
    [
        {"checkpointing": "blocks"},
        {"checkpointing": 0.01},
        {"step_in_backward": True},
        {"offload": "cpu"},
        {"offload": "disk", "checkpointing": "blocks", "step_in_backward": True},
    ],
    ids=str,
)
def test_exact_techniques_give_the_same_bits_in_fewer_bytes(two_steps, family, changes):
    plain, lean = two_steps(family), two_steps(family, **changes)
    assert lean.losses == plain.losses
    torch.testing.assert_close(lean.weights, plain.weights, rtol=0, atol=0)
    assert any(not torch.equal(plain.weights[name], plain.start[name]) for name in plain.trained)
    assert (lean.disk_bytes > 0) == (changes.get("offload") == "disk")
    assert lean.peak_bytes <= plain.peak_bytes  # A tiny model's peak may lie outside its blocks.
    assert lean.held_bytes < plain.held_bytes or changes == {"step_in_backward": True}


@pytest.mark.parametrize("changes", [{}, {"precision": "fp16-true", "frozen_precision": "nf4"}], ids=str)
def test_adapters_train_alone_and_alike_under_the_exact_techniques(two_steps, family, changes):
    plain = two_steps(family, lora=2, **changes)
    lean = two_steps(family, lora=2, offload="disk", checkpointing="blocks", step_in_backward=True, **changes)
    assert lean.losses == plain.losses and all("lora_" in name for name in plain.trained)
    torch.testing.assert_close(
        *({name: one.weights[name] for name in plain.trained} for one in (lean, plain)), rtol=0, atol=0
    )
    assert plain.peak["optimizer"] < two_steps(family).peak["optimizer"]


def test_12_bit_weights_follow_fp32_and_train_alike_under_the_exact_techniques(two_steps, family):
    packed = two_steps(family, precision="int12")
    lean = two_steps(family, precision="int12", offload="disk", checkpointing="blocks", step_in_backward=True)
    assert lean.losses == packed.losses == pytest.approx(two_steps(family).losses, rel=0.02)
    torch.testing.assert_close(lean.weights, packed.weights, rtol=0, atol=0)


def test_deep_checkpointing_differs_only_in_the_order_of_sums(two_steps, family):
    plain, deep = two_steps(family), two_steps(family, checkpointing="deep", step_in_backward=True)
    assert deep.losses == pytest.approx(plain.losses, rel=1e-4)
    # AdamW makes a full step even of a gradient that is rounding noise, so a few weights may differ.
    differences = torch.cat([(deep.weights[name] - plain.weights[name]).abs().flatten() for name in plain.trained])
    assert (differences < 1e-5).float().mean() > 0.97
    assert deep.peak_bytes <= plain.peak_bytes and deep.held_bytes < plain.held_bytes


def test_16_bit_weights_follow_fp32_and_frozen_ones_stay(two_steps, family):
    plain, lean = two_steps(family), two_steps(family, precision="fp16-true", train="last:1", optimizer="adafactor")
    assert lean.losses[0] == pytest.approx(plain.losses[0], rel=0.02)
    changed = {name for name in plain.trained if not torch.equal(lean.weights[name], lean.start[name])}
    assert changed and changed <= lean.trained < plain.trained
    assert lean.peak["weights"] < plain.peak["weights"]


@pytest.mark.parametrize(
    ("card", "changes"),
    [
        ("t4", {"precision": "fp32", "micro_batch_size": 1, "offload": "cpu"}),
        ("t4", {"precision": "fp16-mixed", "checkpointing": 0.5, "train": "last:1", "frozen_precision": "nf4"}),
        ("t4", {"precision": "fp16-true", "checkpointing": "deep", "optimizer": "adafactor", "offload": "disk"}),
        ("t4", {"precision": "fp16-mixed", "checkpointing": "deep", "lora": 2, "frozen_precision": "nf4"}),
        ("a100", {"precision": "bf16-mixed", "optimizer": "adamw-8bit", "step_in_backward": True}),
        ("a100", {"precision": "bf16-true", "train": "last:1", "frozen_precision": "int8"}),
    ],
    ids=str,
)
def test_the_strict_dry_run_passes_without_quadratic_attention(tiny, family, card, changes):
    plan = plain_plan(tiny(family), **changes)
    loaded = load_family(plan.recipe)
    trace = Tracer(loaded, Dataset.read(plan.recipe).preprocessed(loaded), hardware.find(card)).whole(plan)
    assert not trace.quadratic_attention
    assert min(trace.peaks["training"][category] for category in ("weights", "activations")) > 0


def test_the_catalog_knows_every_name_that_a_pattern_could_match(tiny, family):
    loaded = load_family(tiny(family))
    if not loaded.entry.parameter_names:
        pytest.skip("its patterns are checked once the model is built")
    names = {name for name, _ in build_empty(loaded.network()).named_parameters(remove_duplicate=False)}
    assert names <= set(loaded.entry.parameter_names(loaded.source))
