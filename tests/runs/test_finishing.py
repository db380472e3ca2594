"""A run ends in time, knows when more is worse, and shows where it does worst."""

import csv
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from nbmem import Recipe
from nbmem.run_plan import Plan
from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.training import evaluation, loop, pacing
from nbmem.training.loader import Schedule
from nbmem.training.trainer import Trainer
from nbmem.ui.markup import worst_table
from nbmem.ui.terminal import run_text
from nbmem.worker import jobs

HOUR_S = 3600


def weights_of(run):
    return checkpoints.sha256(run.model / "model.safetensors")


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in steps, a minute in each, and in validations."""
    clock = SimpleNamespace(now_s=0.0, step_s=60)

    def taking(seconds, method):
        def run(*args, **kwargs):
            clock.now_s += seconds()
            return method(*args, **kwargs)

        return run

    monkeypatch.setattr(Trainer, "train_step", taking(lambda: clock.step_s, Trainer.train_step))
    monkeypatch.setattr(Trainer, "validate", taking(lambda: 15, Trainer.validate))

    def from_zero(self, start_clock=loop.Loop._start_clock):  # The dry runs take steps too.
        clock.now_s, clock.started_at = 0.0, History(self.folder.events).refresh().started_at
        start_clock(self)

    monkeypatch.setattr(loop.Loop, "_start_clock", from_zero)
    for module in (loop, pacing, evaluation):
        monkeypatch.setattr(
            module, "time", SimpleNamespace(monotonic=lambda: clock.now_s, time=lambda: clock.started_at + clock.now_s)
        )
    return clock


def test_a_timed_run_fills_its_time_and_is_the_run_of_its_decided_recipe(small, start, clock, tmp_path, monkeypatch):
    recipe = small.replace(steps="auto", max_hours=1)
    run = start(recipe, tmp_path / "timed")
    assert run.status == "finished" and 0.85 * HOUR_S < clock.now_s < HOUR_S
    assert run.steps == run.recipe.steps and f"takes {run.steps} steps" in str(run.history.notices)
    plain = start(run.recipe.replace(max_hours=None), tmp_path / "plain")
    assert (run.losses, weights_of(run)) == (plain.losses, weights_of(plain))

    start(recipe, tmp_path / "resumed", stop_after=20)
    clock.step_s = 30  # A faster machine changes nothing.
    assert weights_of(start(None, tmp_path / "resumed")) == weights_of(run)
    assert start(recipe, run.folder).steps == plain.steps < start(recipe.replace(max_hours=0.2), run.folder).steps


def test_stated_steps_are_the_most(small, start, clock, tmp_path, monkeypatch):
    assert start(small.replace(steps=5, max_hours=1), tmp_path / "short").steps == 5
    run = start(recipe := small.replace(steps=500, warmup_steps=40, max_hours=0.25), tmp_path / "long")
    assert run.status == "finished" and 10 <= run.steps < 15 and clock.now_s < 0.25 * HOUR_S
    assert start(recipe, run.folder).steps < 15


@pytest.mark.parametrize("seed", range(20))
def test_the_clock_ends_a_run_in_time_however_wrong_the_forecast_and_however_the_speed_drifts(seed, monkeypatch):
    rng = random.Random(seed)
    now = SimpleNamespace(s=rng.uniform(0, 0.3) * HOUR_S)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(time=lambda: now.s))
    step_s, drift = rng.uniform(1, 30), rng.uniform(0.6, 1.6)
    recipe = Recipe(max_hours=1).decided()
    plan = Plan(recipe, seconds_per_step=step_s * rng.uniform(0.2, 5), timed=["steps", *pacing.STEP_DEPENDENT_SETTINGS])
    clock, done = pacing.Clock(plan, 0.0, []), 0
    while done < (recipe := clock.refitted(recipe, done)).steps:
        took_s = step_s * rng.uniform(0.7, 1.3) * (drift if now.s > HOUR_S / 2 else 1)
        now.s, done = now.s + took_s, done + 1
        clock.note_step(took_s)
    assert 0.8 * HOUR_S < now.s < HOUR_S


def test_the_forecast_says_how_many_epochs_fit_and_why_the_rate_is_what_it_is(tiny, forecast_here):
    recipe = tiny("whisper").replace(steps="auto", lr="auto")
    usual, timed = (forecast_here(recipe.replace(max_hours=hours)).advised() for hours in (None, 0.5))
    assert 0.85 * 1800 < timed.total_seconds < 1800
    per_pass = Schedule(
        (answer := forecast_here(recipe)).costs.family, answer.costs.data.training, answer.plan.recipe
    ).steps_per_epoch
    assert f"{timed.recipe.steps / per_pass:.3g} epochs" in str(timed.reasons) and "patience" in str(timed.advice)
    assert usual.advice == [] and 5e-6 <= usual.recipe.lr < 1e-5 and "so few examples" in str(usual.reasons)
    assert forecast_here(recipe.replace(epochs=3)).plan.recipe.lr == 1e-5
    assert "raise `max_hours`" in str(forecast_here(recipe.replace(max_hours=1e-4)).advised().advice)


@pytest.fixture
def overfitting(tiny, tmp_path):
    """It is validated on other tones under the same labels, so that learning the data soon makes it worse."""
    recipe = tiny("whisper")
    rows = list(csv.reader((data := shutil.copytree(recipe.data, tmp_path / "other")).joinpath("metadata.csv").open()))
    with (data / "metadata.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *([name, "seven zq <b>"] for name, _ in rows[1:4])])
    for clip in sorted(data.glob("*.wav"))[3:]:
        clip.unlink()
    return recipe.replace(
        validation_data=data, steps=40, eval_every=3, lr=1e-2, warmup_steps=0, schedule="constant", sample_share=0
    )


def test_patience_ends_the_run_with_its_best_checkpoint_even_across_a_stop(overfitting, start, tmp_path):
    whole = start(overfitting, tmp_path / "whole")
    losses = whole.history.validation_losses
    assert "overfitting" in run_text(whole) and "--save best" in run_text(whole)

    run = start(recipe := overfitting.replace(patience=2, backup=tmp_path / "copy"), tmp_path / "run")
    best_step = min((step for step in losses if step <= run.steps), key=losses.get)
    assert run.status == "finished" and 0 < run.model_step == best_step == run.steps - 6 < 30
    assert run.after["loss"] == losses[best_step] and "overfitting" not in run_text(run)
    assert "`patience=2` ended the run" in str(run.history.notices) and start(recipe, run.folder).steps == run.steps

    stopped = start(recipe.replace(backup=tmp_path / "second"), tmp_path / "stopped", stop_after=best_step + 3)
    assert best_step + 3 not in stopped.history.scores
    shutil.rmtree(stopped.folder)
    resumed = start(None, tmp_path / "second")
    assert (resumed.steps, weights_of(resumed)) == (run.steps, weights_of(run))
    exported = jobs.export(tmp_path / "copy", str(tmp_path / "again"), "result", "model")
    assert checkpoints.sha256(Path(exported, "model.safetensors")) == weights_of(run)


def test_a_validation_loss_that_rises_with_the_training_loss_is_not_called_overfitting(tmp_path):
    def verdict(training, validation):
        (files := RunFolder(tmp_path)).log_start(anew=True)
        for step, (trained, validated) in enumerate(zip(training, validation, strict=True)):
            files.log("score", step=step, scores={"loss": validated})
            files.log("step", step=step + 1, loss=trained)
        return History(files.events).refresh().overfitting

    assert "was 1 at step 1 and is 2 at step 3" in verdict([3, 2, 1, 1], [3, 1, 1.5, 2])
    assert not verdict([1, 2, 3, 3], [3, 1, 1.5, 2]) and not verdict([3, 2, 1, 1], [3, 1, 1.01, 1.02])


def test_error_rates_in_mid_run_are_of_as_many_examples_as_the_share_allows(tiny, start, tmp_path, monkeypatch):
    validate = Trainer.validate
    monkeypatch.setattr(Trainer, "validate", lambda *a, **k: validate(*a, **k)._replace(answering_s=1e3 * k["scored"]))
    monkeypatch.setattr(evaluation, "SHORTEST_RUN_S", 4200)
    recipe = tiny("whisper").replace(validation_data=tiny("whisper").data, steps=3, eval_every=1)
    most, little = (start(recipe.replace(sample_share=share), tmp_path / str(share)) for share in (0.75, 0.1))
    assert most.history.scored_examples == {0: 20, 1: 10, 2: 10, 3: 20} and "wer" in most.history.scores[1]
    assert little.history.scored_examples == {0: 20, 3: 20} and list(little.history.scores[1]) == ["loss"]
    assert most.losses == little.losses and most.history.validation_losses == little.history.validation_losses


def test_the_worst_clips_stand_beside_what_the_model_heard(overfitting, start, tmp_path):
    run = start(overfitting.replace(steps=2), tmp_path / "run")
    rates = [miss["value"] for miss in run.worst]
    assert len(rates) == 3 and rates == sorted(rates, reverse=True) and run.to_dict()["worst"] == run.worst
    assert (
        run.worst[0]["label"] in run_text(run)
        and "zq &lt;b&gt;" in (html := worst_table(run.worst))
        and "<audio" in html
    )


def test_a_wrong_answer_is_the_worst_example_of_a_language_model(tiny, start, tmp_path):
    rows = [{"prompt": f"Say yes {number}", "answer": "yes yes"} for number in range(12)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rows = [{"prompt": f"Say yes {number}", "answer": "yes yes"} for number in range(20, 32)]
    rows[7]["answer"] = "qzxjkw"
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data": tmp_path / "data.jsonl", "validation_data": tmp_path / "held.jsonl"}
    run = start(tiny("language").replace(**data, steps=25, lr=1e-2, sample_share=1), tmp_path / "run")
    assert [run.worst[0][key] for key in ("input", "label", "output")] == ["Say yes 27", "qzxjkw", "yes yes"]
    assert run.worst[0]["value"] > 3 * run.worst[1]["value"]


def test_a_timed_run_does_not_spend_its_time_on_the_encoders_cache(tiny, forecast_here):
    def plans(recipe):
        encoding_s = (answer := forecast_here(recipe)).costs.cache_size(answer.plan.recipe)[1]
        return [forecast_here(recipe.replace(max_hours=times * encoding_s / HOUR_S)).plan for times in (4, 1)]

    roomy, tight = plans(tiny("whisper").replace(steps="auto", train="decoder"))
    assert (roomy.recipe.encoders, tight.recipe.encoders) == ("cache", "resident")
    roomy, tight = plans(tiny("flux").replace(steps="auto", batch_size=1))
    assert (tight.recipe.encoders, tight.most_steps, roomy.most_steps) == ("cache", 2, pacing.MOST_STEPS)
