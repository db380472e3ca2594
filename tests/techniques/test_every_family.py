"""Every technique on every family. test_deliberate_faults.py shows that these checks can fail.

Clipping is the default: `global`, or `previous` with step in backward. So a run with step in backward is held against
another such run, and step in backward itself against an ordinary step that clips by `previous`.
"""

import pytest
import torch

from nbmem import hardware
from nbmem.forecast.trace import Tracer
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.weights import build_empty
from nbmem.worker.doctor import plain_plan
from tests.techniques.gradients import MAX_GRAD_NORM, gradient_error, joint_norm

pytestmark = pytest.mark.parametrize("family", catalog.families())


ALL_EXACT = {"offload": "disk", "checkpointing": "blocks", "step_in_backward": True}


def assert_same_bits(lean, plain):
    assert lean.losses == plain.losses
    for name in plain.trained:
        assert torch.equal(lean.weights[name], plain.weights[name]), name
    torch.testing.assert_close(lean.state, plain.state, rtol=0, atol=0)


def changed(run):
    return {name for name in run.trained if not torch.equal(run.weights[name], run.start[name])}


def with_gradient(run):
    return {name for name, gradient in run.clipped.items() if gradient.abs().max() > 1e-9}


def test_by_default_all_gradients_are_clipped_together_and_each_moves_its_weight(two_steps, family):
    plain = two_steps(family)
    assert plain.first_norm > 2 * MAX_GRAD_NORM
    assert joint_norm(plain.clipped) == pytest.approx(MAX_GRAD_NORM, rel=1e-3)
    assert with_gradient(plain) <= changed(plain)
    assert len(with_gradient(plain)) > 0.9 * len(plain.trained)


def test_with_step_in_backward_the_first_step_clips_each_gradient_alone(two_steps, family):
    gradients = two_steps(family).gradients
    expected = {name: one / max(1, one.norm() / MAX_GRAD_NORM) for name, one in gradients.items()}
    assert gradient_error(two_steps(family, step_in_backward=True).clipped, expected) < 1e-3


def test_step_in_backward_gives_an_ordinary_steps_weights_and_leaves_no_gradient(two_steps, family):
    lean = two_steps(family, step_in_backward=True)
    plain = two_steps(family, clipping="previous")
    assert lean.losses == plain.losses
    torch.testing.assert_close(lean.clipped, plain.clipped, rtol=0, atol=0)
    # The second step clips by the first one's joint norm, whose squares are added up in another order.
    torch.testing.assert_close(lean.weights, plain.weights, rtol=1e-6, atol=1e-8)
    assert lean.gradient_bytes == 0
    assert plain.gradient_bytes >= sum(plain.weights[name].nbytes for name in with_gradient(plain))
    assert lean.peak_bytes <= plain.peak_bytes


# The settings, and the largest share of a plain run's activations that may still be held when backward begins.
EXACT_TECHNIQUES = {
    "blocks": ({"checkpointing": "blocks"}, 0.3),
    "one block": ({"checkpointing": 0.01}, 0.85),
    "offload": ({"offload": "cpu"}, 0.2),
    "all": (ALL_EXACT, 0.1),
}
# Tiny models that hold more of their bytes out of a technique's reach. Each is a little above what was measured.
LARGER_SHARES = {
    ("f5", "blocks"): 0.45,
    ("hunyuandit", "blocks"): 0.62,
    ("wenet", "blocks"): 0.8,
    ("sdxl", "offload"): 0.32,
    ("wan", "offload"): 0.68,
    ("wan", "16 bits"): 0.7,
    ("wenet", "16 bits"): 0.97,
}


@pytest.mark.parametrize("technique", EXACT_TECHNIQUES)
def test_exact_techniques_give_the_same_bits_in_fewer_bytes(two_steps, family, technique):
    changes, share = EXACT_TECHNIQUES[technique]
    lean = two_steps(family, **changes)
    plain = two_steps(family, step_in_backward=True) if "step_in_backward" in changes else two_steps(family)
    assert_same_bits(lean, plain)
    torch.testing.assert_close(lean.weights, plain.weights, rtol=0, atol=0)  # Frozen weights and buffers too.
    assert lean.peak_bytes <= plain.peak_bytes  # A tiny model's peak may lie outside its blocks.
    assert lean.saved_bytes < LARGER_SHARES.get((family, technique), share) * plain.saved_bytes
    assert (lean.disk_bytes > 0) == (changes.get("offload") == "disk")


@pytest.mark.parametrize("changes", [{}, {"precision": "fp16-true", "frozen_precision": "nf4"}], ids=str)
def test_adapters_train_alone_and_alike_under_the_exact_techniques(two_steps, family, changes):
    plain = two_steps(family, lora=2, step_in_backward=True, **changes)
    assert_same_bits(two_steps(family, lora=2, **ALL_EXACT, **changes), plain)
    assert all("lora_" in name for name in plain.trained)
    assert with_gradient(plain) and with_gradient(plain) <= changed(plain)
    adapter_size = sum(plain.weights[name].numel() for name in plain.trained)
    assert sum(one.numel() for one in plain.state.values()) == 2 * adapter_size + len(plain.trained)


def test_12_bit_weights_follow_fp32_and_train_alike_under_the_exact_techniques(two_steps, family):
    packed = two_steps(family, precision="int12", step_in_backward=True)
    plain = two_steps(family, step_in_backward=True)
    assert_same_bits(two_steps(family, precision="int12", **ALL_EXACT), packed)
    assert gradient_error(packed.clipped, plain.clipped) < 0.04
    assert packed.first_norm == pytest.approx(plain.first_norm, rel=2e-3)


def test_deep_checkpointing_differs_only_in_the_order_of_sums(two_steps, family):
    plain = two_steps(family, step_in_backward=True)
    deep = two_steps(family, checkpointing="deep", step_in_backward=True)
    assert deep.losses == pytest.approx(plain.losses, rel=1e-4)
    assert gradient_error(deep.clipped, plain.clipped) < 1e-4
    assert deep.first_norm == pytest.approx(plain.first_norm, rel=1e-5)
    assert deep.saved_bytes <= two_steps(family, checkpointing="blocks").saved_bytes


def test_16_bit_weights_follow_fp32_and_frozen_ones_stay(two_steps, family):
    plain = two_steps(family)
    lean = two_steps(family, precision="fp16-true", train="last:1")
    assert gradient_error(lean.gradients, plain.gradients) < 0.01
    assert set() < lean.trained < plain.trained
    assert with_gradient(lean) & with_gradient(plain) <= changed(lean)
    for name in plain.trained - lean.trained:
        assert torch.equal(lean.weights[name], lean.start[name]), name
    assert lean.peak["weights"] < LARGER_SHARES.get((family, "16 bits"), 0.56) * plain.peak["weights"]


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
    if not loaded.spec.parameter_names:
        pytest.skip("its patterns are checked once the model is built")
    names = {name for name, _ in build_empty(loaded.model.network()).named_parameters(remove_duplicate=False)}
    assert names <= set(loaded.spec.parameter_names(loaded.source))
