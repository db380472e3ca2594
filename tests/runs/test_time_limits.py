"""A run ends within `max_hours`, and pauses within `session_hours`."""

import random
from types import SimpleNamespace

import pytest

from nbmem import InputError, Recipe
from nbmem.run_plan import Plan
from nbmem.runs import checkpoints
from nbmem.runs.history import History
from nbmem.training import evaluation, loop, pacing
from nbmem.training.loader import Schedule
from nbmem.training.trainer import Trainer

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


@pytest.mark.parametrize(
    ("written", "hours"), [(3, 3), ("0.5", 0.5), ("4 min", 4 / 60), ("90s", 0.025), ("1h 30m", 1.5), ("2 Hours", 2)]
)
def test_a_time_is_read_with_its_unit(written, hours):
    assert Recipe(max_hours=written).max_hours == Recipe(session_hours=written).session_hours == pytest.approx(hours)


@pytest.mark.parametrize("written", ["4 days", "0 min", "min", "1:30", "-5 min", "1h 30"])
def test_a_time_that_could_be_misread_is_refused(written):
    with pytest.raises(InputError, match="such as 45 min"):
        Recipe(max_hours=written)


def test_a_generous_limit_changes_nothing(small, start, clock, tmp_path):
    plain = start(small.replace(steps="auto"), tmp_path / "plain")
    limited = start(small.replace(steps="auto", max_hours=10), tmp_path / "limited")
    assert (limited.losses, weights_of(limited)) == (plain.losses, weights_of(plain))
    assert "shortened" not in str(limited.history.notices)


def test_a_shortened_run_ends_in_time_and_is_the_run_of_its_decided_recipe(small, start, clock, tmp_path):
    recipe = small.replace(steps="auto", max_hours=0.6)
    run = start(recipe, tmp_path / "timed")
    assert run.status == "finished" and 0.85 * 0.6 * HOUR_S < clock.now_s < 0.6 * HOUR_S
    assert run.steps == run.recipe.steps and f"from 50 steps to {run.steps}" in str(run.history.notices)
    plain = start(run.recipe.replace(max_hours=None), tmp_path / "plain")
    assert (run.losses, weights_of(run)) == (plain.losses, weights_of(plain))

    start(recipe, tmp_path / "resumed", stop_after=20)
    clock.step_s = 30  # A faster machine changes nothing.
    assert weights_of(start(None, tmp_path / "resumed")) == weights_of(run)
    assert start(recipe, run.folder).steps == plain.steps
    assert start(recipe.replace(max_hours=5), run.folder).steps == 50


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
    timed = ["steps", *pacing.STEP_DEPENDENT_SETTINGS]
    plan = Plan(recipe, seconds_per_step=step_s * rng.uniform(0.2, 5), timed=timed, most_steps=10**5)
    clock, done = pacing.Clock(plan, 0.0, []), 0
    while done < (recipe := clock.refitted(recipe, done)).steps:
        took_s = step_s * rng.uniform(0.7, 1.3) * (drift if now.s > HOUR_S / 2 else 1)
        now.s, done = now.s + took_s, done + 1
        clock.note_step(took_s)
    assert 0.8 * HOUR_S < now.s < HOUR_S


def test_the_forecast_says_how_many_epochs_fit_and_why_the_rate_is_what_it_is(tiny, forecast_here):
    recipe = tiny("whisper").replace(steps="auto", lr="auto")
    usual, generous = (forecast_here(recipe.replace(max_hours=hours)).advised() for hours in (None, 0.5))
    assert generous.recipe.replace(max_hours=None) == usual.recipe
    limit_s = usual.total_seconds - 25 * usual.seconds_per_step
    timed = forecast_here(recipe.replace(max_hours=limit_s / pacing.AIM / HOUR_S)).advised()
    assert 20 <= timed.recipe.steps < 30 and timed.total_seconds < limit_s * 1.001
    per_pass = Schedule(
        (answer := forecast_here(recipe)).costs.family, answer.costs.data.training, answer.plan.recipe
    ).steps_per_epoch
    assert f"{timed.recipe.steps / per_pass:.3g} epochs" in str(timed.reasons)
    assert usual.advice == [] and 5e-6 <= usual.recipe.lr < 1e-5 and "so few examples" in str(usual.reasons)
    assert forecast_here(recipe.replace(epochs=3)).plan.recipe.lr == 1e-5
    assert "raise `max_hours`" in str(forecast_here(recipe.replace(max_hours=1e-4)).advised().advice)


def test_a_timed_run_does_not_spend_its_time_on_the_encoders_cache(tiny, forecast_here):
    def plans(recipe):
        encoding_s = (answer := forecast_here(recipe)).costs.cache_size(answer.plan.recipe)[1]
        return [forecast_here(recipe.replace(max_hours=times * encoding_s / HOUR_S)).plan for times in (4, 1)]

    roomy, tight = plans(tiny("whisper").replace(steps="auto", train="decoder"))
    assert (roomy.recipe.encoders, tight.recipe.encoders) == ("cache", "resident")
    recipe = tiny("flux").replace(steps="auto", batch_size=1)
    roomy, tight = plans(recipe)
    roomy_default = forecast_here(recipe).plan.recipe.steps
    assert (tight.recipe.encoders, tight.most_steps, roomy.most_steps) == ("cache", 2, roomy_default)


def test_a_run_that_pauses_for_each_session_is_the_run_that_never_paused(small, start, clock, tmp_path):
    recipe = small.replace(steps=20, eval_every=4)
    whole = start(recipe, tmp_path / "whole")
    paused_at = []
    run = start(recipe.replace(session_hours="9 min", backup=tmp_path / "copy"), tmp_path / "run")
    while run.status == "stopped":
        assert 6 * 60 < clock.now_s < 9 * 60
        assert run.history.saved_step == run.backup["step"] == run.steps
        assert f"paused the run after step {run.steps} of 20" in str(run.history.notices)
        paused_at.append(run.steps)
        run = start(None, run.folder)
    assert run.status == "finished" and len(paused_at) == 2
    assert (run.losses, run.history.scores, weights_of(run)) == (whole.losses, whole.history.scores, weights_of(whole))


def test_even_a_session_that_is_too_short_takes_a_step(small, start, clock, tmp_path):
    recipe = small.replace(steps=2, session_hours="10 s")
    runs = [(run.status, run.steps) for run in (start(recipe, tmp_path / "run") for _ in range(3))]
    assert runs == [("stopped", 1), ("stopped", 2), ("finished", 2)]


def test_the_forecast_counts_sessions_and_keeps_the_length(tiny, forecast_here):
    recipe = tiny("whisper").replace(steps=10**6)
    whole = forecast_here(recipe).estimate
    cut = forecast_here(recipe.replace(session_hours=whole.total_seconds / 2.5 / HOUR_S)).advised()
    assert (whole.sessions, cut.sessions) == (1, 3) and cut.recipe.replace(session_hours=None) == whole.recipe
    assert "over 3 sessions" in repr(cut) and "about 3 sessions" in str(cut.advice)
    assert "Raise `session_hours`" in str(forecast_here(recipe.replace(session_hours="1 s")).advised().advice)
    with pytest.raises(InputError, match="before `session_hours` would pause it"):
        recipe.replace(max_hours=1, session_hours=2)
