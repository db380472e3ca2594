"""A run ends with a verdict, and `evaluate` scores the base and the result on any data."""

import json
import shutil
from pathlib import Path

import pytest
import sacrebleu
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nbmem
from nbmem import cli, hardware
from nbmem.api import client
from nbmem.api.model_card import model_card
from nbmem.errors import InputError
from nbmem.files import sha256
from nbmem.questions import Asker
from nbmem.runs.folder import RunFolder
from nbmem.training import evaluation
from nbmem.ui.terminal import run_text
from nbmem.worker import jobs
from tests.runs.conftest import RELEASED


def write_rows(file, numbers, answer=lambda number: "yes"):
    file.write_text("\n".join(json.dumps({"prompt": f"Say <b>{one}", "answer": answer(one)}) for one in numbers))
    return file


def contents(folder):
    return {file: sha256(file) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def worker_in_this_process(monkeypatch):
    def ask_once(job, on_progress=None, **arguments):
        return json.loads(json.dumps(jobs.run(job, arguments | {"hardware": hardware.this_cpu()}, Asker())))

    monkeypatch.setattr(client, "ask_once", ask_once)


@pytest.fixture
def labels(tiny, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", range(60))
    return tiny("language").replace(data=data, steps=20, eval_every=20, lr=1e-2, replay=0, sample_share=0)


def test_a_verdict_leads_every_summary_and_evaluate_agrees_with_it(labels, start, tmp_path, capsys):
    run = start(labels, tmp_path / "run")
    assert run.verdict.startswith("The result is better than the base model: exact answers went from 0.0% to ")
    assert run.judgement.examples == len(run.answers) == 12 and run.answers[0]["after"] == run.answers[0]["label"]
    assert 0 < sum(step["seconds"] for step in run.history.steps) < run.history.elapsed_s
    assert run_text(run).startswith(run.verdict) and run.to_dict()["verdict"] == run.verdict
    assert model_card(run, "name").partition("# name\n\n")[2].startswith(run.verdict)
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    compared = repr(nbmem.compare(run, copy))
    assert compared.startswith(f"run: {run.verdict}") and "cannot tell the run copy from the run run" in compared

    recorded = contents(run.folder)
    assert cli.main(["evaluate", str(run.folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["verdict"], found["examples"]) == (run.verdict, 12)
    for side in ("before", "after"):
        assert found[side] == pytest.approx({name: getattr(run, side)[name] for name in ("exact", "loss")})

    def length_error(label, output):
        return abs(len(label) - len(output))

    length_error.higher_is_better = False
    test = write_rows(
        tmp_path / "test.jsonl", [*range(2, 10), *range(100, 104)], lambda one: "yes sir" if one % 2 else "yes"
    )
    scored = run.evaluate(test, [length_error, "chrf", lambda label, output: output in label])
    assert list(scored.after) == ["length_error", "chrf", "custom", "loss"] and scored.judgement.outcome == "better"
    assert (scored.after["length_error"], scored.after["custom"]) == (2, 1)
    assert "The run trained on" in repr(scored) and "Say &lt;b&gt;" in scored._repr_html_()
    assert contents(run.folder) == recorded

    # The same, by plain transformers on the export.
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run.model), AutoTokenizer.from_pretrained(run.model)
    rows = [json.loads(line) for line in test.read_text().splitlines()]
    outputs = []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            written = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        outputs.append(tokenizer.decode(written, skip_special_tokens=True))
    assert [answer["after"] for answer in scored.answers] == outputs
    assert scored.after["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, [[r["answer"] for r in rows]]).score)

    for metrics, message in [("exakt", "Did you mean exact"), ("preferred", "Choose from: exact"), (len, "two")]:
        with pytest.raises(InputError, match=message):
            run.evaluate(metrics=metrics)
    write_rows(tmp_path / "data.jsonl", range(80))
    with pytest.raises(InputError, match="may have been trained on"):
        run.evaluate()


def test_a_run_is_evaluated_after_its_replay_data_is_gone(labels, start, tmp_path):
    general = write_rows(tmp_path / "general.jsonl", range(100, 108))
    run = start(labels.replace(steps=1, replay="auto", replay_data=general), tmp_path / "run")
    general.unlink()
    assert run.evaluate(metrics="loss").after["loss"] == pytest.approx(run.after["loss"])


def test_a_loss_that_falls_with_no_answer_right_is_no_gain(labels, start, tmp_path):
    data = write_rows(tmp_path / "json.jsonl", range(40), lambda one: json.dumps({"id": one * 7919}))
    run = start(labels.replace(data=data, steps=3), tmp_path / "run")
    assert run.after["loss"] < run.before["loss"] and run.after["json"] == 0
    assert run.judgement.outcome == "cannot tell" and "the same on every one" in run.verdict


@pytest.mark.parametrize(("fewest", "metric", "count"), [(4, "exact", 4), (8, "loss", 12)])
def test_a_slow_model_answers_only_as_many_as_time_allows(labels, start, tmp_path, monkeypatch, fewest, metric, count):
    monkeypatch.setattr(evaluation, "FEWEST_SCORED", fewest)
    monkeypatch.setattr(evaluation.Evaluator, "_answering_limit_s", 0)
    run = start(labels.replace(steps=1), tmp_path / "run")
    assert (run.judgement.metric, run.judgement.examples) == (metric, count) and list(run.before) == list(run.after)
    assert "Writing answers is slow" in str(run.history.notices)


@pytest.mark.slow
def test_drift_is_measured_again_also_for_a_run_that_recorded_no_general_text(labels, start, tmp_path):
    run = start(labels.replace(steps=3), tmp_path / "run")
    assert "nats a token" in run_text(run) and "nats a token" in model_card(run, "name")
    found = run.evaluate(metrics="drift")
    assert found.before["drift"] == 0 < run.after["drift"] == pytest.approx(found.after["drift"], rel=1e-3)
    assert found.verdict == run.verdict
    RunFolder(run.folder).general.unlink()
    assert run.evaluate(metrics=["loss", "drift"]).after["drift"] == pytest.approx(run.after["drift"], rel=1e-3)


@pytest.mark.slow
def test_a_model_without_one_right_output_gets_its_loss_and_samples(tiny, start, tmp_path):
    run = start(tiny("ddpm").replace(steps=2, sample_share=0), tmp_path / "run")
    recorded = contents(run.folder)
    found = run.evaluate()
    assert found.after == pytest.approx(run.after) and found.examples == run.judgement.examples
    base, result = (found.samples[side][0].file for side in ("before", "after"))
    assert sha256(Path(base)) != sha256(Path(result)) and contents(run.folder) == recorded
    with pytest.raises(InputError, match="Choose from: loss"):
        run.evaluate(metrics="wer")


def test_a_run_of_an_earlier_release_claims_nothing_that_it_cannot_show():
    run = nbmem.Run(RELEASED / "runs/finished")
    assert run.judgement.outcome == "cannot tell" and "`nbmem evaluate`" in run.verdict
    assert run_text(run).startswith(run.verdict) and run.answers == []
