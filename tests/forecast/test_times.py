"""The forecast of time: each rule by its own arithmetic, and the whole against times published for a T4."""

import dataclasses
import json

import pytest
import torch
import torch.nn.functional as F

from benchmarks import step_times
from nbmem import hardware
from nbmem.forecast.trace import Tracer
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training import pacing

T4 = hardware.find("t4")
# With memory as good as free, a time is all arithmetic.
FREE_MEMORY = dataclasses.replace(T4, memory_bytes_per_s=1e30)
HEADS, TOKENS = 8, 4096
FORWARD_FLOPS = 4 * HEADS * TOKENS**2 * 64


def attention_seconds(machine, width=64, dtype=torch.float16, **options):
    """Return the forecast times of attention's forward pass and of its backward pass."""
    device = Device(machine, dry=True)
    inputs = [torch.empty(1, HEADS, TOKENS, width, dtype=dtype, device="meta", requires_grad=True) for _ in "qkv"]
    with device.counting(), device.computing(in_16_bits=True):
        output = F.scaled_dot_product_attention(*inputs, **options)
        forward_s = device.meter.seconds
        output.backward(torch.empty_like(output))
    return forward_s, device.meter.seconds - forward_s


def roughly(*seconds):
    """Allow for the launches of a few small operations around the kernel."""
    return pytest.approx(seconds, rel=0.02)


def test_on_a_t4_attention_runs_at_13_tflops_forward_and_9_backward():
    assert attention_seconds(FREE_MEMORY) == roughly(FORWARD_FLOPS / 13e12, 2.5 * FORWARD_FLOPS / 9.1e12)


def test_causal_attention_counts_half_and_a_mask_saves_nothing():
    forward_s, backward_s = attention_seconds(FREE_MEMORY)
    assert attention_seconds(FREE_MEMORY, is_causal=True) == roughly(forward_s / 2, backward_s / 2)
    mask = torch.empty(TOKENS, TOKENS, dtype=torch.bool, device="meta")
    assert attention_seconds(FREE_MEMORY, attn_mask=mask) == roughly(forward_s, backward_s)


def test_a_narrow_head_costs_a_whole_tile():
    assert attention_seconds(FREE_MEMORY, width=40) == roughly(*attention_seconds(FREE_MEMORY, width=64))


def test_attention_in_fp32_is_as_much_slower_as_a_matrix_product():
    slowed = [seconds * 26 / 4.9 for seconds in attention_seconds(FREE_MEMORY)]
    assert attention_seconds(FREE_MEMORY, dtype=torch.float32) == roughly(*slowed)


def test_measured_attention_rates_replace_the_assumed_ones():
    measured = dataclasses.replace(FREE_MEMORY, attention_flops_per_s=2e12, attention_backward_flops_per_s=1e12)
    assert attention_seconds(measured) == roughly(FORWARD_FLOPS / 2e12, 2.5 * FORWARD_FLOPS / 1e12)


def test_a_product_takes_the_time_of_its_arithmetic_and_of_its_bytes():
    device = Device(T4, dry=True)
    matrix = torch.empty(2048, 2048, dtype=torch.float16, device="meta")
    with device.counting():
        torch.mm(matrix, matrix)
    assert device.meter.seconds == pytest.approx(2 * 2048**3 / 26e12 + 3 * matrix.nbytes / 220e9)


@pytest.fixture(scope="module")
def published(shared):
    return json.loads((shared / "measurements/t4-times.json").read_text())


def test_the_assumed_rates_agree_with_the_published_ones(published):
    (copies,) = published["bandwidth"]
    assert copies["host_to_device_gb_per_s"] <= T4.link_bytes_per_s / 1e9 <= copies["device_to_host_gb_per_s"]
    assert 0.9 <= T4.memory_bytes_per_s / 1e9 / copies["device_to_device_gb_per_s"] <= 1
    ceiling = 65e12 * max(published["attention"][0]["compute_throughput_percent"]) / 100
    assert T4.attention_rate(backward=True) < T4.attention_rate(backward=False) < ceiling


# docs/forecast.md gives the causes. By a row's model and micro-batch.
BEYOND_20_PERCENT = {("Qwen/Qwen3-4B-Base", 1): 0.22, ("stable-diffusion-v1-5", 32): -0.21}


@pytest.mark.parametrize("task", ["inference", pytest.param("language", marks=pytest.mark.slow)])
def test_firm_published_times_are_forecast_within_20_percent_or_as_documented(published, task):
    rows = [row for row in published["rows"] if row["task"] == task and row["grade"] in ("exact", "close")]
    assert len(rows) >= 2
    for row in rows:
        error = step_times.forecast_seconds(row) / row["seconds_per_step"] - 1
        documented = BEYOND_20_PERCENT.get((row["model"], row["micro_batch"]))
        assert abs(error) <= 0.2 or error == pytest.approx(documented, abs=0.03), (row["model"], row["micro_batch"])


def test_the_all_reduce_of_offloaded_blocks_is_waited_for_and_any_other_is_hidden(tiny, forecast_here):
    forecast = forecast_here(tiny("whisper").replace(gpus=2, engine="ddp"), "kaggle")
    footprint = forecast.costs.footprint(forecast.plan.recipe)
    sending_s = footprint.gradient_bytes / T4.link_bytes_per_s  # Each of two ranks sends half of them, twice.

    def seconds_beyond_computing(offloaded_bytes):
        trace = dataclasses.replace(forecast.tracer.step(forecast.plan), offloaded_bytes=offloaded_bytes)
        return forecast.costs.step_s(forecast.plan, trace) - trace.compute_s

    assert seconds_beyond_computing(0) == pytest.approx(0.1 * sending_s)
    assert seconds_beyond_computing(footprint.resting_bytes) == pytest.approx(sending_s)


def test_gradient_accumulation_repeats_the_passes_and_not_the_update(tiny):
    recipe = tiny("whisper").replace(micro_batch_size=1, precision="fp16-mixed")
    tracer = Tracer(load_family(recipe), Dataset.read(recipe), T4)

    def seconds(optimizer, batch_size):
        return tracer.step(Plan(recipe.replace(optimizer=optimizer, batch_size=batch_size).decided())).compute_s

    # The two updates differ in cost, and by the same amount however many micro-batches come before them.
    difference_s = seconds("adafactor", 2) - seconds("adamw", 2)
    assert abs(difference_s) > 0.01 * seconds("adamw", 2)
    assert seconds("adafactor", 16) - seconds("adamw", 16) == pytest.approx(difference_s, rel=0.05)
    assert 6 < seconds("adamw", 16) / seconds("adamw", 2) < 8


def test_the_answers_for_the_verdict_are_in_the_time_up_to_their_limit(tiny, forecast_here, tmp_path, monkeypatch):
    def plan_for(answer, **settings):
        rows = [json.dumps({"prompt": f"Say {number}", "answer": answer}) for number in range(60)]
        (tmp_path / "rows.jsonl").write_text("\n".join(rows))
        return forecast_here(tiny("language").replace(data=tmp_path / "rows.jsonl", **settings), "t4").plan

    short, long = plan_for("yes"), plan_for(20 * "yes ")
    assert 0 < short.answering_s < long.answering_s < long.base_answering_s
    monkeypatch.setattr(pacing, "answering_limit_s", lambda *_: long.base_answering_s / 2)
    limited = plan_for(20 * "yes ")
    assert (limited.base_answering_s, limited.answering_s) == roughly(long.base_answering_s / 2, long.answering_s / 2)
