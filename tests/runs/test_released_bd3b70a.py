"""What commit bd3b70a stored opens, resumes and merges. released/write_bd3b70a.py tells how the files came about."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nbmem
from nbmem.api import launch
from nbmem.runs.base_pin import BasePin
from nbmem.worker import jobs
from tests.services import TOKEN, Repository

pytest_plugins = ["tests.services"]
RELEASED = Path(__file__).parent / "released/bd3b70a"
LOSSES = json.loads((RELEASED / "expected.json").read_text())
MODEL = "example/llama"


@pytest.fixture
def home(hub, tmp_path, monkeypatch):
    """The stored files on another machine, which has yet to download their base."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    hub.models[MODEL] = tmp_path / "base"
    monkeypatch.chdir(tmp_path)
    return tmp_path


def close_to(losses):
    return pytest.approx(losses, rel=1e-5)  # Another CPU adds up in another order.


def assert_merges_as_it_did(model, name):
    merged = load_file(Path(model, "model.safetensors"))
    torch.testing.assert_close(merged, load_file(RELEASED / f"merged/{name}.safetensors"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("stored", ["delta.safetensors", "adapter"])
def test_a_delta_and_an_adapter_merge(home, stored):
    merged = jobs.merge(nbmem.Recipe(MODEL), str(home / stored), str(home / "model"), "model")
    assert_merges_as_it_did(merged, Path(stored).stem)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_stopped_language_run_ends_as_it_would_have(home, start, name):
    folder = home / "runs" / name
    assert (nbmem.Run(folder).status, nbmem.Run(folder).losses) == ("stopped", LOSSES[name][:2])
    run = start(launch.asked_of(folder).replace(data=home / "data"), folder)
    assert (run.status, run.losses) == ("finished", close_to(LOSSES[name]))
    assert BasePin.of_export(run.model).hub_id == MODEL
    if name == "lora":
        assert_merges_as_it_did(run.model, "adapter")


def test_a_backup_on_the_hub_goes_on(home, hub, start, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    files = [file for file in (home / "hub-backup").rglob("*") if file.is_file()]
    repository = hub.repositories["example/run"] = Repository(private=True)
    repository.history[-1] |= {file.relative_to(home / "hub-backup").as_posix(): file.read_bytes() for file in files}

    run = start(launch.asked_of("hf://example/run").replace(data=home / "data"), "hf://example/run")
    assert (run.status, run.losses) == ("finished", close_to(LOSSES["full"]))
    assert repository.history[-1]["model/model.safetensors"] == (run.model / "model.safetensors").read_bytes()
    assert not [name for name in repository.history[-1] if "step-000002" in name]
