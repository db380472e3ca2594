"""A run outlasts its machine in a private repository, here of a stand-in for the Hub."""

import json
import shutil
import socket

import pytest

import nbmem
from nbmem import InputError, places
from nbmem.runs import hub_backup
from nbmem.ui.terminal import run_text
from tests.services import TOKEN, Repository

pytest_plugins = ["tests.services"]
ADDRESS = "hf://me/run"


@pytest.fixture
def recipe(small, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)
    return small.replace(backup=ADDRESS, save_every=2, eval_every=1)


@pytest.fixture
def in_this_process(monkeypatch):
    """Each transfer's own process takes a second to start."""
    monkeypatch.setattr(
        hub_backup, "call_in_subprocess", lambda _, function, *arguments: function(*map(str, arguments))
    )


def move_to_another_machine(run, monkeypatch):
    shutil.rmtree(run.folder)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")


def test_it_resumes_exactly_on_another_machine_and_leaves_no_history(recipe, hub, start, tmp_path, monkeypatch):
    undisturbed = start(recipe.replace(backup=None), tmp_path / "plain")
    run = start(recipe, tmp_path / "first", stop_after=3)
    assert f"step 3 is in {ADDRESS}, confirmed" in run_text(run)
    move_to_another_machine(run, monkeypatch)

    run = start(None, ADDRESS)
    assert (run.folder, run.status, run.losses) == (tmp_path / "runs/run", "finished", undisturbed.losses)
    repository = hub.repositories["me/run"]
    (files,) = repository.history
    assert repository.private and {name.split("/")[1] for name in files if "saves/" in name} <= {"step-000004", "best"}
    assert files["model/model.safetensors"] == (undisturbed.model / "model.safetensors").read_bytes()
    assert run.backup["model"] and not any((places.cache_home() / "hub").iterdir())
    written = [*files.values(), *(file.read_bytes() for file in run.folder.rglob("*") if file.is_file())]
    assert not any(TOKEN.encode() in content for content in written)

    commits = repository.commits
    assert start(recipe, run.folder).status == "finished" and repository.commits == commits
    with pytest.raises(InputError, match=f"nbmem resume {ADDRESS}"):
        nbmem.Run(ADDRESS)


def test_a_lora_run_sends_its_adapter_and_the_best_checkpoint(
    recipe, hub, start, in_this_process, tmp_path, monkeypatch
):
    run = start(recipe := recipe.replace(lora=1), tmp_path / "first", stop_after=2)
    best = (run.folder / "saves/best/weights.safetensors").read_bytes()
    move_to_another_machine(run, monkeypatch)
    assert (
        start(recipe, tmp_path / "any", stop_after=2).folder / "saves/best/weights.safetensors"
    ).read_bytes() == best
    start(recipe, tmp_path / "any")
    files = hub.repositories["me/run"].history[-1]
    assert "lora/adapter_model.safetensors" in files and not any(name.startswith("model/") for name in files)


@pytest.mark.parametrize("mishap", ["outage", "taken"])
def test_a_failed_upload_fails_no_run(recipe, hub, start, in_this_process, tmp_path, mishap):
    def meanwhile(run):
        if run.steps == 3 and mishap == "outage":
            hub.refusal = 400, {}
        elif run.steps == 3:
            files = hub.repositories["me/run"].history[-1]
            files["backup.json"] = json.dumps(json.loads(files["backup.json"]) | {"machine": "another"}).encode()

    run = start(recipe, tmp_path / "run", meanwhile=meanwhile)
    assert (run.status, run.backup["confirmed_step"]) == ("finished", 2)
    assert {"outage": "status 400", "taken": "has taken"}[mishap] in run.backup["problem"]
    hub.refusal = None
    assert (
        start(None, run.folder).backup["model"]
        and "saves/step-000004/save.json" in hub.repositories["me/run"].history[0]
    )


def test_what_is_not_for_a_backup_is_refused_before_anything_is_written(
    recipe, hub, start, in_this_process, tmp_path, monkeypatch
):
    def refused(message, address=ADDRESS):
        with pytest.raises(InputError, match=message):
            start(recipe.replace(backup=address), tmp_path / "run")

    refused("names no repository", "hf://run")
    hub.repositories["me/run"] = Repository(private=False)
    refused("is public")
    hub.repositories["me/run"] = Repository(private=True)
    hub.repositories["me/run"].history[0]["model.safetensors"] = b"mine"
    refused("holds other files")
    with pytest.raises(InputError, match="holds no checkpoint"):
        start(None, "hf://me/nothing")
    monkeypatch.delenv("HF_TOKEN")
    refused("needs a token with write access")
    assert not (tmp_path / "run").exists() and not [one for one in hub.requests if one[0] == "POST"]
    monkeypatch.setenv("HF_TOKEN", "hf_only_for_reading")
    refused("does not let your token write to me/new", "hf://me/new")
    assert not (tmp_path / "run").exists()


def test_another_runs_copy_is_not_overwritten(recipe, start, in_this_process, tmp_path):
    start(recipe, tmp_path / "one", stop_after=1)
    start(recipe.replace(backup=None), tmp_path / "other", stop_after=1)
    with pytest.raises(InputError, match="hold different runs"):
        start(recipe, tmp_path / "other")
