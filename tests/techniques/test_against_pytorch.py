"""The step on the tiny Whisper, against a loop that uses nothing of nbmem."""

import collections

import pytest
import torch
from transformers import WhisperForConditionalGeneration, get_scheduler

from nbmem import InputError, hardware
from nbmem.memory.patches import bitsandbytes
from nbmem.worker.doctor import plain_plan, take_steps
from tests.techniques.gradients import MAX_GRAD_NORM, gradient_error

# A tenth of one step. Adam divides by the gradient, so where that is nearly zero the order of a CPU's sums shows.
WEIGHT_TOLERANCE = 1e-4


def plain_loop(folder, batches, trains=lambda name: "encoder.embed_positions" not in name):
    model = WhisperForConditionalGeneration.from_pretrained(folder).train()
    for name, weight in model.named_parameters():
        weight.requires_grad_(trains(name))
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0), []
    for batch in batches:
        loss = model(input_features=batch["0/features"], labels=batch["labels"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("micro_batch_size", [4, 3, 1])
def test_fp32_steps_equal_a_plain_loop(tiny, two_steps, micro_batch_size):
    ours = two_steps("whisper", micro_batch_size=micro_batch_size)
    losses, weights = plain_loop(tiny("whisper").model, ours.batches)
    assert ours.losses == pytest.approx(losses, rel=1e-6)
    torch.testing.assert_close(ours.weights, weights, rtol=0, atol=WEIGHT_TOLERANCE)


def test_checkpointing_reaches_behind_a_frozen_first_layer(tiny, two_steps):
    settings = {"train": "*.layers.*"}
    ours = two_steps("whisper", checkpointing="blocks", **settings)
    _, weights = plain_loop(tiny("whisper").model, ours.batches, trains=lambda name: ".layers." in name)
    torch.testing.assert_close(ours.weights, weights, rtol=0, atol=WEIGHT_TOLERANCE)
    assert ours.peak_bytes < two_steps("whisper", **settings).peak_bytes


def test_each_share_of_checkpointing_saves_more(two_steps):
    held = [two_steps("whisper", checkpointing=share).held_bytes for share in ("off", 0.25, 0.5)]
    assert held[0] > held[1] > held[2]


@pytest.mark.parametrize("family", ["whisper", "ddpm"])
@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
def test_blocks_beyond_the_share_recompute_their_quick_layers(two_steps, monkeypatch, family, precision):
    selective = two_steps(family, checkpointing=0.01, precision=precision)
    monkeypatch.setattr("nbmem.techniques.checkpointing.checkpoint_selectively", lambda *_: None)
    whole = two_steps.__wrapped__(family, checkpointing=0.01, precision=precision)
    torch.testing.assert_close(selective.weights, whole.weights, rtol=0, atol=0)
    assert selective.losses == whole.losses and selective.held_bytes < 0.98 * whole.held_bytes


def test_each_technique_lowers_the_peak(two_steps):
    blocks = {"checkpointing": "blocks"}
    ladder = [{}, blocks, {"checkpointing": "deep"}, {"checkpointing": "deep", "step_in_backward": True}]
    peaks = [two_steps("whisper", **changes).peak_bytes for changes in ladder]
    assert peaks == sorted(set(peaks), reverse=True)


def test_micro_batches_work_with_step_in_backward(two_steps):
    ours = two_steps("whisper", step_in_backward=True, micro_batch_size=3)
    plain = two_steps("whisper", clipping="previous")
    torch.testing.assert_close(ours.weights, plain.weights, rtol=0, atol=WEIGHT_TOLERANCE)


@pytest.mark.parametrize("precision", ["fp16-mixed", "bf16-mixed"])
def test_mixed_precision_holds_frozen_weights_in_16_bits_and_never_rounds_trained_ones(two_steps, precision):
    plain, mixed = two_steps("whisper", train="decoder"), two_steps("whisper", train="decoder", precision=precision)
    for name, weight in mixed.start.items():
        if name in mixed.trained:
            assert torch.equal(weight, plain.start[name])
        else:
            assert weight.itemsize == 2
    assert gradient_error(mixed.gradients, plain.gradients) < {"fp16-mixed": 0.01, "bf16-mixed": 0.05}[precision]


def through_bitsandbytes(weight, kind):
    library = bitsandbytes()
    if kind == "nf4":
        return library.dequantize_4bit(*library.quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    codes, scales, _ = library.int8_vectorwise_quant(weight.half())
    return library.int8_vectorwise_dequant(codes, scales)


@pytest.mark.parametrize(("kind", "largest_share"), [("int8", 0.55), ("nf4", 0.45)])
def test_quantized_layers_give_the_gradients_of_their_dequantized_weights(tiny, two_steps, kind, largest_share):
    lean = two_steps("whisper", train="*.conv1", frozen_precision=kind)
    model = WhisperForConditionalGeneration.from_pretrained(tiny("whisper").model).train()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layers." in name:
            layer.weight.data = through_bitsandbytes(layer.weight.data, kind)
    loss = model(input_features=lean.batches[0]["0/features"], labels=lean.batches[0]["labels"]).loss
    loss.backward()
    expected = {name: weight.grad.flatten() for name, weight in model.named_parameters() if ".conv1." in name}
    assert lean.losses[0] == pytest.approx(loss.item(), rel=1e-6)
    assert gradient_error(lean.gradients, expected) < 1e-4

    plain = two_steps("whisper", train="*.conv1")
    assert gradient_error(plain.gradients, expected) > 1e-3  # So the check above can tell the two apart.
    assert lean.peak["weights"] < largest_share * plain.peak["weights"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": "*.nothing"}, "matches no parameter"),
        ({"train": "decoder,decodr"}, "decodr` matches no parameter"),
        ({"train": "last:5"}, "last:1 to last:4"),
        ({"frozen_precision": "nf4"}, "nothing to quantize"),
        ({"encoders": "cache"}, "nothing to cache"),
        ({"precision": "fp16-true", "fp32_layers": "nowhere"}, "matches no layer"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tiny, forecast_here, changes, message):
    with pytest.raises(InputError, match=message):
        forecast_here(tiny("whisper").replace(**changes)).advised()


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_after_the_warm_up_the_rate_is_that_of_transformers_schedule(tiny, train_here, schedule):
    run = train_here(tiny("language").replace(schedule=schedule, steps=7, warmup_steps=2, lr=1e-3, sample_share=0))
    theirs = get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)]), num_warmup_steps=2, num_training_steps=7)
    expected = [0.5, 1, *map(theirs.lr_lambdas[0], range(2, 7))]
    assert [step["lr"] / 1e-3 for step in run.history.steps] == pytest.approx(expected)


@pytest.mark.parametrize("family", ["whisper", "language"])
@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
def test_recomputing_a_block_stops_before_its_last_linear_layer(tiny, family, precision):
    def watch(trainer):
        for name, layer in trainer.model.named_modules():
            layer.register_forward_hook(lambda *_, name=name: finished.update([name.rpartition(".")[2]]))

    finished = collections.Counter()
    take_steps(plain_plan(tiny(family), checkpointing="blocks", precision=precision), hardware.this_cpu(), watch)
    first, last = ("fc1", "fc2") if family == "whisper" else ("up_proj", "down_proj")
    assert finished[first] == 2 * finished[last] > 0
