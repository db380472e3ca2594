"""A run knows when more is worse, and shows where it does worst."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from nbmem.runs import checkpoints
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.training import evaluation
from nbmem.training.trainer import Trainer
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
