"""The planner finds a plan for any budget, gives up as little as it can, and its advice holds."""

import dataclasses
import random

import pytest

from nbmem import InputError, Recipe, hardware, places
from nbmem.forecast import cost_model
from nbmem.forecast.trace import Tracer
from nbmem.forecast.training_defaults import with_training_defaults
from nbmem.memory.budget import Budget
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.recipe import MEMORY_SETTINGS
from nbmem.run_plan import Plan
from nbmem.units import GIB, MIB, format_bytes, total_bytes
from nbmem.worker.jobs import forecast

pytest_plugins = ["tests.services"]
FAMILIES = list(catalog.families())


def budgets(family, count):
    """Return random budgets, each as a share of the way from the leanest plan's peak to the roomiest's."""
    rng = random.Random(family)
    return [(family, round(rng.uniform(0, 1.1), 2)) for _ in range(count)]


@pytest.mark.parametrize(
    ("family", "share"),
    [
        *budgets("whisper", 3),
        *(pytest.param(*case, marks=pytest.mark.slow) for one in FAMILIES for case in budgets(one, 2)),
    ],
)
def test_any_budget_above_the_leanest_gets_a_plan_that_trains_under_it(tiny, forecast_here, train_here, family, share):
    roomy = forecast_here(tiny(family)).estimate
    leanest = forecast_here(tiny(family).replace(gpu_memory=1024)).estimate
    assert not leanest.fits and leanest.peak_bytes < roomy.peak_bytes
    budget_bytes = int(1.05 * leanest.peak_bytes + share * (roomy.peak_bytes - leanest.peak_bytes))
    recipe = tiny(family).replace(gpu_memory=budget_bytes, steps=2)
    assert forecast_here(recipe, "here").estimate.fits
    run = train_here(recipe)
    assert run.status == "finished" and run.peak_bytes <= budget_bytes
    assert not any("memory" in notice for notice in run.history.notices)


def test_a_run_that_cannot_fit_is_refused(tiny, train_here):
    with pytest.raises(InputError, match="does not fit"):
        train_here(tiny("whisper").replace(gpu_memory=1024))


def test_less_room_gives_up_speed_before_it_changes_the_numbers(tiny, forecast_here):
    roomy = forecast_here(tiny("whisper")).estimate
    tight, least = (
        forecast_here(tiny("whisper").replace(gpu_memory=int(share * roomy.peak_bytes))).estimate
        for share in (0.7, 0.2)
    )
    assert (roomy.recipe.checkpointing, roomy.recipe.micro_batch_size) == ("off", 4)
    assert (tight.recipe.precision, tight.recipe.optimizer, tight.recipe.offload) == ("fp32", "adamw", "off")
    assert tight.fits and tight.peak_bytes < roomy.peak_bytes
    assert least.recipe.precision == "bf16-true"
    assert any(line.startswith("`precision=bf16-true`") and "changes the numbers" in line for line in least.reasons)
    assert all(
        any(line.startswith(f"`{name}=") for line in tight.reasons) for name in MEMORY_SETTINGS if name != "engine"
    )


def test_only_as_many_blocks_are_checkpointed_as_must_be(tiny, forecast_here):
    recipe = tiny("whisper").replace(micro_batch_size=4, step_in_backward=False)
    for share in ("off", 0.25):
        needed_bytes = forecast_here(recipe.replace(checkpointing=share)).estimate.peak_bytes
        assert forecast_here(recipe.replace(gpu_memory=int(needed_bytes / 0.96))).plan.recipe.checkpointing == share


def test_a_users_settings_stay_and_the_advice_that_would_change_them_fits(tiny, forecast_here):
    plain = forecast_here(tiny("whisper")).estimate
    recipe = plain.recipe.replace(gpu_memory=int(0.88 * plain.peak_bytes))
    estimate = forecast_here(recipe).advised()
    assert estimate.recipe == recipe and not estimate.fits
    assert "more than" in estimate.advice[0] and "`checkpointing=blocks`" in estimate.advice[1]
    assert forecast_here(recipe.replace(checkpointing="blocks")).estimate.fits


def test_only_what_exceeds_the_budget_is_offloaded(tiny, forecast_here):
    plain = forecast_here(tiny("whisper")).estimate
    slightly, much = (
        forecast_here(plain.recipe.replace(offload="auto", gpu_memory=int(share * plain.peak_bytes)))
        for share in (0.95, 0.7)
    )
    assert slightly.estimate.fits and much.estimate.fits
    assert 0 < slightly.estimate.moved_bytes_per_step < much.estimate.moved_bytes_per_step
    assert slightly.plan.recipe.offload == "cpu"


def test_a_run_that_could_not_be_saved_does_not_fit(tiny):
    cramped = dataclasses.replace(hardware.find("t4"), disk_bytes=2**20)
    estimate = forecast(tiny("whisper"), cramped).estimate
    assert not estimate.fits and "two checkpoints" in estimate.verdict


def test_steps_and_warm_up_grow_with_the_data(tiny, forecast_here):
    recipe = tiny("whisper").replace(steps="auto", epochs=20)
    small, large = (forecast_here(recipe.replace(batch_size=size)).plan.recipe for size in (4, 2))
    assert (small.steps, small.warmup_steps, large.steps, large.warmup_steps) == (100, 10, 180, 18)


@pytest.mark.parametrize(
    ("examples", "steps"),
    [(8, 50), (800, 300), (20_000, 5000), (40_000, 5000), (40_001, 5001), (400_000, 50_000)],
    ids=["the least steps", "3 epochs", "the most steps", "one epoch just fits", "just over", "far over"],
)
def test_the_default_length_meets_every_example_at_least_once(tiny, examples, steps):
    recipe = tiny("whisper").replace(steps="auto", batch_size=8)
    clip = Dataset.read(recipe).training[0]
    decided, _ = with_training_defaults(recipe, load_family(recipe), [clip] * examples)
    assert decided.steps == steps


def test_whisper_large_fits_a_t4_in_little_more_than_its_weights_with_no_network(forecast_here, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    lean = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "deep"}
    estimate = forecast_here(Recipe("whisper-large-v3", batch_size=8, offload="off", **lean), "t4").estimate
    assert estimate.parameters == catalog.models()["whisper-large-v3"][1].parameters
    assert estimate.fits and estimate.recipe.micro_batch_size == 8
    assert 2 * estimate.parameters < estimate.peak_bytes == sum(estimate.breakdown.values()) < 5.5 * GIB
    assert set(estimate.phases) == {"loading", "training", "validation", "sampling"}


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_the_bytes_that_techniques_state_are_those_that_the_dry_run_holds(tiny, forecast_here, kind):
    answer = forecast_here(tiny("whisper").replace(train="last:1", frozen_precision=kind))
    footprint, loaded = answer.costs.footprint(answer.plan.recipe), answer.tracer.step(answer.plan).timeline[0]
    assert footprint.weight_bytes == pytest.approx(loaded["weights"], abs=16)  # A NaN stands in for absent weights.
    assert footprint.resting_bytes == pytest.approx(loaded["weights"] + loaded["optimizer"], abs=16)


def test_8_percent_of_a_gpu_stay_free_until_it_has_been_measured(tiny):
    t4 = hardware.find("t4")
    roomy = forecast(tiny("whisper"), t4)
    needed_bytes = roomy.estimate.peak_bytes + roomy.estimate.overhead_bytes
    unmeasured = dataclasses.replace(t4, gpu_bytes=int(needed_bytes / 0.925))
    measured = dataclasses.replace(unmeasured, context_bytes=roomy.costs.budget.context_bytes)
    assert forecast(tiny("whisper"), measured).plan.recipe == roomy.plan.recipe
    leaner = forecast(tiny("whisper"), unmeasured).estimate
    assert (
        leaner.recipe != roomy.estimate.recipe
        and leaner.peak_bytes + leaner.overhead_bytes <= 0.92 * leaner.limit_bytes
    )


def test_loras_cost_stands_beside_full_fine_tunings(tiny, forecast_here):
    full, lora = (forecast_here(tiny("whisper").replace(lora=rank), "t4") for rank in (None, 2))
    assert lora.estimate.result_bytes < full.estimate.result_bytes / 10
    assert (
        f"Full fine-tuning takes {format_bytes(full.estimate.peak_bytes + full.estimate.overhead_bytes)}"
        in lora.advised().advice[0]
    )
    assert next(one["saved_bytes"] for one in full.savings() if "lora" in one["change"]) > 0


@pytest.mark.slow
def test_on_a_free_colab_flux_fits_with_lora_over_nf4_and_in_full_reaches_drive_as_a_delta(forecast_here, colab):
    lora = forecast_here(Recipe("flux.1-dev", lora=16, frozen_precision="nf4"), "t4").estimate
    assert lora.fits and lora.recipe.offload == "off"
    full = forecast_here(Recipe("flux.1-dev", backup=places.DRIVE / "MyDrive/flux"), "t4")
    assert full.estimate.fits and full.plan.storage.backs_up_deltas


def test_host_ram_counts_the_tokens_of_text_that_is_not_tokenized_yet(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(cost_model, "resident_bytes", lambda: GIB)  # This process grows from test to test.
    t4 = hardware.find("t4")

    def host_bytes(words):
        (tmp_path / f"{words}.txt").write_text(
            "\n\n".join(f"Line {line} has five words." for line in range(words // 5))
        )
        recipe = tiny("language").replace(data=tmp_path / f"{words}.txt", validation_data=None)
        return forecast(recipe, t4).estimate.host_bytes

    # Every word is at least one token, of at least two bytes.
    assert host_bytes(101_000) - host_bytes(1000) > 2 * 100_000


def test_a_large_weight_is_loaded_and_checkpointed_in_slices_and_its_adamw_state_whole(monkeypatch):
    monkeypatch.setattr(cost_model, "resident_bytes", lambda: 0)
    t4 = dataclasses.replace(hardware.find("t4"), runtime_bytes=1)
    full = Recipe("qwen3-0.6b", precision="fp16-true", optimizer="adafactor").decided()
    tracer = Tracer(load_family(full), Dataset(), t4)
    cases = [
        (full, 4 * 32 * MIB),
        (full.replace(lora=8).decided(), 4 * 32 * MIB),
        (full.replace(optimizer="adamw").decided(), 4 * 151_936 * 1024),
    ]
    for recipe, expected_bytes in cases:
        costs = cost_model.CostModel(tracer, recipe, Budget.of(recipe, t4))
        assert costs._host_use_bytes(recipe, None) == expected_bytes + 1


@pytest.mark.parametrize("family", ["whisper", "language", "flux"])
def test_the_bounds_that_spare_a_dry_run_are_below_its_peak(tiny, forecast_here, family):
    answer = forecast_here(tiny(family).replace(precision="fp16-mixed", optimizer="adamw", checkpointing="off"), "t4")
    first = answer.plan.recipe.replace(step_in_backward=False, clipping="global")
    other = first.replace(optimizer="adafactor", step_in_backward=True, clipping="previous")
    traces = [answer.tracer.step(Plan(recipe.decided())) for recipe in (first, other)]
    assert traces[0].forward_bytes == traces[1].forward_bytes > 0
    for recipe, trace in zip((first, other), traces, strict=True):
        footprint, peak_bytes = answer.costs.footprint(recipe), total_bytes(trace.peak)
        assert footprint.resting_bytes + trace.forward_bytes <= peak_bytes
        assert footprint.resting_bytes < footprint.least_peak_bytes(recipe) <= peak_bytes


def test_a_forward_pass_that_was_too_large_is_not_traced_again_with_another_optimizer(tiny, forecast_here, monkeypatch):
    recipe = tiny("whisper").replace(precision="fp32", micro_batch_size=4, checkpointing="off", offload="off")
    roomy = forecast_here(recipe)
    forward_bytes = roomy.tracer.step(roomy.plan).forward_bytes
    traced = []
    step = Tracer.step
    monkeypatch.setattr(Tracer, "step", lambda self, plan: traced.append(plan.recipe.optimizer) or step(self, plan))
    assert not forecast_here(recipe.replace(gpu_memory=forward_bytes)).estimate.fits
    assert "adamw" in traced and "adamw-8bit" not in traced
