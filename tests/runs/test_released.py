"""What nbmem 0.1.0 stored opens, resumes and exports. released/write.py tells how these files came about."""

import dataclasses
import json
import shutil
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import WhisperForConditionalGeneration

import nbmem
from nbmem import InputError, hardware
from nbmem.api import launch
from nbmem.api.model_card import model_card
from nbmem.models.source import Source
from nbmem.run_plan import Plan
from nbmem.runs.estimate import Estimate
from nbmem.runs.folder import RunFolder
from nbmem.techniques.encoder_cache import EncoderCache
from nbmem.ui.terminal import run_text
from nbmem.worker import jobs

RELEASED = Path(__file__).parent / "released/0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def close_to(values):
    return pytest.approx(values, rel=1e-5)  # Another CPU adds up in another order.


@pytest.fixture
def home(tmp_path, monkeypatch):
    """As on the machine that wrote them, but that the folder has moved."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(Source, "fetch", lambda source, file, *_, **__: source.local(file))
    monkeypatch.setattr(socket, "gethostname", lambda: "colab")
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    return tmp_path


def asked(folder, home, **changes):
    return launch.asked_of(folder).replace(data=home / "clips", backup=None, **changes)


@pytest.mark.parametrize(
    ("name", "status", "steps"), [("stopped", "stopped", 2), ("finished", "finished", 4), ("backup", "finished", 4)]
)
def test_a_run_opens_samples_and_exports(home, name, status, steps):
    run = nbmem.Run(home / "runs" / name)
    assert (run.status, run.losses, run.recipe.lr) == (status, EXPECTED[status][:steps], 1e-3)
    assert run.to_dict()["peak_bytes"] == pytest.approx(run.forecast.peak_bytes, rel=0.05)
    assert "example/whisper" in repr(run.forecast) and "<img" in run.forecast._repr_html_() and status in run_text(run)
    if status == "finished":
        assert run.after == EXPECTED["after"] and "for 4 steps" in model_card(run, "a/b")

    assert len(jobs.sample(run.folder, [str(home / "clips/1.wav")], hardware.this_cpu())) == 1
    model = WhisperForConditionalGeneration.from_pretrained(jobs.export(run.folder, None, "last", "model"))
    trained = load_file(run.folder / f"saves/step-{steps:06d}/weights.safetensors")
    assert run.model_step == steps and all(torch.equal(model.state_dict()[key], trained[key]) for key in trained)


def test_a_stopped_run_ends_as_it_would_have(home, start):
    run = start(asked(home / "runs/stopped", home), home / "runs/stopped")
    assert (run.status, run.losses) == ("finished", close_to(EXPECTED["stopped"]))


def test_a_copy_alone_goes_on_with_the_encoder_cache_as_it_was(home, start, monkeypatch):
    monkeypatch.setattr(EncoderCache, "write", None)
    run = start(asked(home / "runs/backup", home, steps=6), home / "runs/backup")
    assert (run.error, run.steps, run.losses[:4]) == (None, 6, EXPECTED["finished"])
    assert (run.backup["confirmed_step"], nbmem.Run(home / "runs/backup").model_step) == (6, 6)


def test_a_finished_run_notices_other_data_by_its_fingerprint(home, start):
    folder = home / "runs/finished"
    recipe = asked(folder, home)
    recipe.save(folder / "recipe.yaml")
    events = (folder / "events.jsonl").read_bytes()
    assert start(recipe, folder).status == "finished" and (folder / "events.jsonl").read_bytes() == events
    for file in home.glob("clips/*.txt"):
        file.write_text("other")
    with pytest.raises(InputError, match="no longer holds the examples"):
        start(recipe, folder).watch()
    assert nbmem.Run(folder).after == EXPECTED["after"]


def test_files_that_it_skipped_stay_skipped(home, start):
    for kind in ("wav", "txt"):
        shutil.copy(home / f"clips/1.{kind}", home / f"clips/6.{kind}")
    (home / "runs/stopped/skipped.txt").write_text("/content/clips/6.wav: has a letter that the model lacks\n")
    run = start(asked(home / "runs/stopped", home), home / "runs/stopped")
    assert run.losses == close_to(EXPECTED["stopped"]) and "6.wav" in (run.folder / "skipped.txt").read_text()


def test_fields_that_are_added_or_removed_later_leave_a_plan_readable():
    added = [("size_bytes", int), ("lines", list[str]), ("note", str | None), ("share", float, 0.5)]
    grown = dataclasses.make_dataclass("Grown", added, bases=(Estimate,), frozen=True, kw_only=True)
    stored = RunFolder(RELEASED / "runs/stopped").read_plan()
    read = grown.from_dict(stored["estimate"] | {"gone": 1})
    assert (read.size_bytes, read.lines, read.note, read.share, read.recipe.steps) == (0, [], None, 0.5, 4)
    assert Plan.from_dict(stored | {"gone": 1}).recipe.steps == 4


@pytest.mark.parametrize("name", EXPECTED["recipes"])
def test_a_recipe_reads_as_it_did(name):
    then = dict(EXPECTED["recipes"][name])
    options, recipe = then.pop("options"), nbmem.Recipe.load(RELEASED / "recipes" / name)
    assert {key: getattr(recipe, key) for key in then} == then
    if options:
        now = recipe.to_dict() | launch.anchored(recipe).options
        assert (now["ema"], list(now["sample_prompts"])) == (True, options["sample_prompts"])


def test_a_prepared_optimizers_state_goes_on():
    state = torch.load(RELEASED / "prepared.pt", weights_only=True)
    model, losses = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 1)), []
    model.load_state_dict(state["model"])
    optimizer = nbmem.prepare(model, optimizer="adamw-8bit")
    optimizer.load_state_dict(state["optimizer"])
    for _ in EXPECTED["prepared"]:
        loss = (model(state["inputs"]) - 1).square().mean()
        optimizer.backward(loss)
        optimizer.step()
        losses.append(loss.item())
    assert losses == pytest.approx(EXPECTED["prepared"], rel=1e-4)
