"""A run knows when more is worse, and shows where it does worst."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.training import evaluation, result
from nbmem.training.validation import validate
from nbmem.ui.markup import worst_table
from nbmem.ui.terminal import run_text
from nbmem.worker import jobs


def weights_of(run):
    return checkpoints.sha256(run.model / "model.safetensors")


@pytest.fixture
def overfitting(tiny, tmp_path):
    """It is validated on other tones under the same labels, so that learning the data soon makes it worse."""
    recipe = tiny("whisper")
    rows = list(csv.reader((data := shutil.copytree(recipe.data, tmp_path / "other")).joinpath("metadata.csv").open()))
    with (data / "metadata.csv").open("w") as file:
        csv.writer(file).writerows([rows[0], *([name, "seven zq <b>"] for name, _ in rows[1:11])])
    for name, _ in rows[11:]:
        (data / name).unlink()
    return recipe.replace(
        validation_data=data, steps=40, eval_every=3, lr=1e-2, warmup_steps=0, schedule="constant", sample_share=0
    )


def test_the_best_checkpoint_is_the_result_and_patience_ends_the_run_with_its_best_checkpoint_even_across_a_stop(
    overfitting, start, tmp_path
):
    whole = start(overfitting, tmp_path / "whole")
    losses = whole.history.validation_losses
    assert whole.steps == 40 > whole.model_step == min(losses, key=losses.get)
    assert whole.after["loss"] == losses[whole.model_step] and "`nbmem export --save last`" in run_text(whole)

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


def test_a_finished_run_that_is_made_longer_and_worse_keeps_its_earlier_result(overfitting, start, tmp_path):
    first = start(overfitting.replace(steps=3), tmp_path / "run")
    weights = weights_of(first)
    longer = start(overfitting.replace(eval_every=37), tmp_path / "run")
    assert longer.steps == 40 and (longer.model_step, weights_of(longer)) == (3, weights)


def test_the_last_weights_stay_where_their_loss_rose_and_their_outputs_got_better(
    overfitting, start, tmp_path, monkeypatch
):
    monkeypatch.setattr(result, "_outcome", lambda *_: "better")
    final_losses = []
    monkeypatch.setattr(
        evaluation.Evaluator, "find_worst", lambda self, *_: final_losses.append(self.validate(scored=False).scores)
    )
    run = start(overfitting.replace(steps=30), tmp_path / "run")
    assert run.history.has_passed_its_best and run.model_step == 30 and final_losses == [{"loss": run.after["loss"]}]
    assert "overfitting" in run_text(run) and "--save best" in run_text(run)


def test_only_a_clear_rise_beside_a_falling_training_loss_is_called_overfitting(tmp_path):
    def warning(training, validation, examples=12, last_noise=0.0):
        (files := RunFolder(tmp_path)).log_start(anew=True)
        for step, (trained, validated) in enumerate(zip(training, validation, strict=True)):
            noise = last_noise if step == 3 else 0
            tallies = [(validated + noise * (-1) ** index, 1) for index in range(examples)]
            files.log("score", step=step, scores={"loss": validated}, tallies={"loss": tallies})
            files.log("step", step=step + 1, loss=trained)
        return History(files.events).refresh().overfitting

    falling, rising = [3, 2, 1, 1], [3, 1, 1.5, 2]
    assert "was 1 at step 1 and is 2 at step 3" in warning(falling, rising)
    assert not warning([1, 2, 3, 3], rising) and not warning(falling, [3, 1, 1.01, 1.02])
    assert not warning(falling, [3, 0.0004, 0.0005, 0.0008])
    assert not warning(falling, rising, examples=3) and not warning(falling, rising, last_noise=1.9)


def test_error_rates_in_mid_run_are_of_as_many_examples_as_the_share_allows(tiny, start, tmp_path, monkeypatch):
    def slowly(*arguments, **settings):
        found = validate(*arguments, **settings)
        return found._replace(answering_s=50 * len(found.answers))

    monkeypatch.setattr(evaluation, "validate", slowly)
    monkeypatch.setattr(evaluation, "SHORTEST_RUN_S", 4200)
    recipe = tiny("whisper").replace(validation_data=tiny("whisper").data, steps=3, eval_every=1)
    most, little = (start(recipe.replace(sample_share=share), tmp_path / str(share)) for share in (0.75, 0.1))
    assert most.history.scored_examples == {0: 20, 1: 10, 2: 10, 3: 20} and "wer" in most.history.scores[1]
    assert little.history.scored_examples == {0: 20, 3: 20} and list(little.history.scores[1]) == ["loss"]
    assert most.losses == little.losses and most.history.validation_losses == little.history.validation_losses


def test_the_worst_clips_stand_beside_what_the_model_heard(overfitting, start, tmp_path):
    run = start(overfitting.replace(steps=2), tmp_path / "run")
    rates = [miss["value"] for miss in run.worst]
    assert len(rates) == 5 and rates == sorted(rates, reverse=True) and run.to_dict()["worst"] == run.worst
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
    run = start(tiny("language").replace(**data, steps=25, lr=1e-2, replay=0, sample_share=1), tmp_path / "run")
    assert [run.worst[0][key] for key in ("input", "label", "output")] == ["Say yes 27", "qzxjkw", "yes yes"]
    assert run.worst[0]["value"] > 3 * run.worst[1]["value"]
