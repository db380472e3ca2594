"""A run outlasts its machine in a private repository, here of a stand-in for the Hub."""

import json
import shutil
import socket
import threading

import pytest

import nbmem
from nbmem import InputError, places
from nbmem.runs import backup, checkpoints, hub_backup
from nbmem.runs.folder import RunFolder
from nbmem.ui.terminal import run_text
from tests.runs.conftest import wait_until
from tests.services import FULL_QUOTA, TOKEN, Repository, is_large, sha256

pytest_plugins = ["tests.services"]
ADDRESS = "hf://me/run"


@pytest.fixture
def recipe(small, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(tmp_path)
    return small.replace(backup=ADDRESS, save_every=2, eval_every=1)


def checkpoint_bytes(run):
    return sum(file.stat().st_size for file in checkpoints.kept(run.folder / "saves")[-1].glob("*.safetensors"))


def problems(run):
    events = [json.loads(line) for line in (run.folder / "events.jsonl").read_text().splitlines()]
    return [event["problem"] for event in events if event["kind"] == "backup" and event["problem"]]


def move_to_another_machine(run, monkeypatch):
    shutil.rmtree(run.folder)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")


def test_it_resumes_exactly_on_another_machine_and_leaves_no_history(
    recipe, hub, start, in_this_process, tmp_path, monkeypatch
):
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
    recipe = recipe.replace(lora=1)
    run = start(recipe, tmp_path / "first", stop_after=2)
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

    run = start(recipe, tmp_path / "run", meanwhile=meanwhile, backup_keeps_up=True)
    assert (run.status, run.backup["confirmed_step"]) == ("finished", 2)
    assert {"outage": "status 400", "taken": "has taken"}[mishap] in run.backup["problem"]
    hub.refusal = None
    assert (
        start(None, run.folder).backup["model"]
        and "saves/step-000004/save.json" in hub.repositories["me/run"].history[-1]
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


def test_thirty_checkpoints_with_room_for_three_end_with_the_result_uploaded(
    recipe, hub, start, in_this_process, tmp_path
):
    hub.quota_bytes = 3 * checkpoint_bytes(start(recipe.replace(backup=None), tmp_path / "plain", stop_after=1))
    confirmed_steps = set()
    run = start(
        recipe.replace(steps=30, save_every=1, eval_every=10),
        tmp_path / "run",
        meanwhile=lambda run: confirmed_steps.add(run.backup["confirmed_step"]),
        backup_keeps_up=True,
    )
    assert confirmed_steps == set(range(31))
    assert run.backup["model"] and not problems(run)
    repository = hub.repositories["me/run"]
    files = repository.history[-1]
    assert files["model/model.safetensors"] == (run.model / "model.safetensors").read_bytes()
    assert repository.large_files.keys() == {sha256(content) for name, content in files.items() if is_large(name)}
    assert repository.squashed_bytes == 0


def test_only_its_own_superseded_files_are_deleted_from_the_hub(recipe, hub, start, in_this_process, tmp_path):
    recipe = recipe.replace(save_every=1, eval_every=4)
    run = start(recipe, tmp_path / "run", stop_after=1)
    repository = hub.repositories["me/run"]
    renamed = repository.history[-1]["saves/step-000001/weights.safetensors"]
    superseded = repository.history[-1]["saves/step-000001/optimizer.safetensors"]
    mine = {"liked.safetensors": renamed, "model/mine.safetensors": b"mine", "saves/step-000001/notes.txt": b"notes"}
    repository.put(mine | {"saves/old.safetensors": b"only in the history"})
    repository.put({"saves/old.safetensors": None})
    start(recipe, run.folder, stop_after=2)
    tagged = dict(repository.history[-1])
    repository.tags["step-2"] = dict(tagged)

    assert start(recipe, run.folder, backup_keeps_up=True).backup["model"]
    assert mine.items() <= repository.history[-1].items() and repository.tags["step-2"] == tagged
    assert any("saves/old.safetensors" in files for files in repository.history)
    assert sha256(superseded) not in repository.large_files
    assert not any("step-000003" in name for name, _ in repository.large_files.values())


@pytest.mark.parametrize("status", [403, 400])
def test_a_full_quota_is_quoted_and_not_tried_again_before_the_next_checkpoint(
    recipe, hub, start, in_this_process, tmp_path, status
):
    hub.repositories["me/other"] = Repository(private=True)
    hub.repositories["me/other"].put({"model.safetensors": bytes(10**6)})
    hub.quota_bytes = 10**6 + 100
    hub.quota_status = status
    uploads = []
    hub.before_upload = lambda: uploads.append("asked")

    def meanwhile(run):
        if run.steps == 3:
            count = len(uploads)
            threading.Event().wait(0.1)  # The copier looks ten times.
            assert len(uploads) == count > 0

    run = start(recipe.replace(eval_every=4), tmp_path / "run", meanwhile=meanwhile, backup_keeps_up=True)
    assert (run.status, run.backup["step"]) == ("finished", 0)
    assert "There is no room" in run.backup["problem"] and FULL_QUOTA in run_text(run)
    assert hub.repositories["me/other"].used_bytes == 10**6


def test_the_best_checkpoint_and_leftovers_give_way_to_a_new_checkpoint(recipe, hub, start, in_this_process, tmp_path):
    run = start(recipe, tmp_path / "run", stop_after=2)
    repository = hub.repositories["me/run"]
    repository.put({"saves/step-000001/weights.safetensors": bytes(10**5)})  # As a killed process may leave one.
    repository.put({"saves/step-000001/weights.safetensors": None})
    hub.quota_bytes = int(2.05 * checkpoint_bytes(run))
    run = start(recipe.replace(steps=6), run.folder, backup_keeps_up=True)
    assert (run.backup["confirmed_step"], run.backup["model"], problems(run)) == (6, True, [])


def test_training_may_prune_the_checkpoint_that_is_being_uploaded(recipe, hub, start, tmp_path):
    """This one uses the real process for transfers."""
    out = tmp_path / "run"
    is_held = threading.Event()

    def hold_until_pruned():
        if not is_held.is_set():
            is_held.set()
            wait_until(lambda: not (out / "saves/step-000001").exists())

    def meanwhile(run):
        if run.steps == 1:
            wait_until(is_held.is_set)

    hub.before_upload = hold_until_pruned
    run = start(recipe.replace(save_every=1, eval_every=4), out, stop_after=3, meanwhile=meanwhile)
    assert not problems(run) and run.backup["confirmed_step"] == 3
    assert '"step": 1, "confirmed_step": 1' in (out / "events.jsonl").read_text()


def test_a_best_checkpoint_that_is_half_replaced_is_no_problem_of_the_backup(recipe, hub, start, tmp_path, monkeypatch):
    """Training replaces the manifest and then the weights. Here the copy is staged between the two."""
    run = RunFolder(start(recipe.replace(backup=None), stop_after=2, out=tmp_path / "run").folder)
    weights = run.saves / "best/weights.safetensors"
    new_weights = weights.rename(tmp_path / "new")
    weights.write_bytes(b"the weights before")
    stage = hub_backup._stage

    def stage_while_replacing(files, staged):
        try:
            stage(files, staged)
        finally:
            new_weights.replace(weights)

    monkeypatch.setattr(hub_backup, "_stage", stage_while_replacing)
    backup.Copier(run, backup.remote_at(recipe.backup))._send_best(is_last=False)
    assert not new_weights.exists()
