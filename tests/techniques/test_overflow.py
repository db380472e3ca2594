"""Steps that are skipped for overflow are counted, and too many fail the run."""

import math
from contextlib import ExitStack

import pytest
import torch
from torch import nn

import nbmem
from nbmem import RunError
from nbmem.techniques.overflow import OverflowWatch


def prepared(precision="fp16-mixed"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].weight.data.fill_(2.0)
    return model, nbmem.prepare(model, precision=precision)


def step(model, optimizer, size=0.01):
    optimizer.backward(model(torch.full((2, 4), size)).float().mean())
    optimizer.step()


def test_a_batch_that_keeps_coming_back_fails_the_run_and_names_its_layer():
    model, optimizer = prepared()
    with pytest.raises(RunError, match=r"11 of the last 33 steps overflowed .* layer 0\. .*`fp32_layers=0`"):
        for _ in range(11):
            step(model, optimizer)
            step(model, optimizer)
            step(model, optimizer, size=3e4)  # fp16 holds the input, and not the first layer's output.
    assert optimizer.skipped_steps == 11
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_a_rare_overflow_is_counted_and_tolerated_and_the_count_is_restored():
    model, optimizer = prepared("fp32")
    for index in range(130):
        step(model, optimizer, size=math.nan if index % 11 == 0 else 0.01)
    assert optimizer.skipped_steps == 12
    assert not any(module._forward_hooks for module in model.modules())

    _, resumed = prepared("fp32")
    state = optimizer.state_dict()
    resumed.load_state_dict(state)
    assert resumed.state_dict()["numbers"] == state["numbers"]


def test_a_state_without_counts_loads():
    model, optimizer = prepared()
    step(model, optimizer)
    state = optimizer.state_dict()
    state["numbers"] = {key: state["numbers"][key] for key in ("steps", "previous_norm", "loss_scale", "calm_steps")}
    optimizer.load_state_dict(state)
    assert optimizer.skipped_steps == 0


def watch_after(outcomes):
    """Return a watch that has seen these steps: `.` applied, `c` skipped and curable, `x` skipped and incurable."""
    watch = OverflowWatch(nn.Linear(1, 1), "fp16-true", ExitStack())
    for outcome in outcomes:
        if outcome == ".":
            watch.count_applied_step()
        else:
            watch.count_skipped_step("blocks.3.weight", is_curable=outcome == "c")
    return watch


@pytest.mark.parametrize("outcomes", ["....", "cccccccc..", "c.c.x.", "cc....x....x....x...."])
def test_the_search_for_a_loss_scale_and_a_few_skips_are_no_fault(outcomes):
    watch_after(outcomes).check_finished_run()


@pytest.mark.parametrize("outcomes", [".x.x.x..", "c.c.c.c.", "xxx."])
def test_a_short_run_that_skipped_a_large_share_fails_at_its_end(outcomes):
    watch = watch_after(outcomes)
    with pytest.raises(RunError, match=rf"of {len(outcomes)} steps overflowed .*`fp32_layers=blocks\.3`"):
        watch.check_finished_run()


def test_the_summary_tells_the_search_apart():
    assert watch_after("...").summary() is None
    assert watch_after(".c.").summary() == "In 1 of 3 steps, updates were skipped for overflow."
    assert "3 of 6 steps, updates were skipped for overflow: 2 of them at the start" in watch_after("cc..x.").summary()
