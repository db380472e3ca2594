"""A backup stays with its run when that moves, and is never taken over by a copy."""

import shutil
import socket

import pytest

from nbmem import InputError
from nbmem.runs import checkpoints
from tests.services import TOKEN

pytest_plugins = ["tests.services"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(params=["folder", "hub"])
def recipe(request, small, hub, in_this_process, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return small.replace(backup="hf://me/run" if request.param == "hub" else tmp_path / "backup")


def test_a_copy_is_refused_the_backup_and_a_moved_run_keeps_it(recipe, hub, start, tmp_path):
    def backed_up():
        return contents(tmp_path / "backup"), [dict(one.history[-1]) for one in hub.repositories.values()]

    original = start(recipe, tmp_path / "original", stop_after=1)
    copy = shutil.copytree(original.folder, tmp_path / "copy")
    before = backed_up()
    for force in (False, True):
        with pytest.raises(InputError, match=f"is a copy of the run in {original.folder}") as refusal:
            start(None, copy, force=force)
    assert (refusal.value.setting, list(refusal.value.choices)) == ("backup", ["off"])
    assert start(recipe.replace(backup="off"), copy, stop_after=2).steps == 2
    assert backed_up() == before

    (tmp_path / "link").symlink_to(original.folder)
    assert start(None, tmp_path / "link", stop_after=2).backup["confirmed_step"] == 2
    moved = original.folder.rename(tmp_path / "moved")
    run = start(None, moved)
    assert (run.folder, run.backup["confirmed_step"], run.backup["model"]) == (moved, 4, True)


def test_a_copy_that_went_its_own_way_on_another_machine_is_refused_the_backup(recipe, start, tmp_path, monkeypatch):
    original = start(recipe, tmp_path / "original", stop_after=1)
    copy = shutil.copytree(original.folder, tmp_path / "copy")
    start(None, original.folder, stop_after=2)
    start(recipe.replace(backup="off"), copy, stop_after=3)
    shutil.rmtree(original.folder)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    with pytest.raises(InputError, match="went on separately"):
        start(recipe, copy)


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_project_takes_its_backup_along(small, start, tmp_path, relocate):
    old = tmp_path / "old"
    new = tmp_path / "elsewhere/new"
    start(small.replace(backup=old / "backups/clips"), old / "runs/clips", stop_after=2)
    new.parent.mkdir()
    relocate(old, new)
    before = contents(old)
    run = start(None, new / "runs/clips")
    assert (run.status, run.backup["folder"]) == ("finished", str(new / "backups/clips"))
    assert [folder.name for folder in checkpoints.kept(new / "backups/clips/saves")] == ["step-000002", "step-000004"]
    assert contents(old) == before


def test_a_copy_of_a_backup_goes_on_apart_from_the_original_run(small, start, tmp_path):
    start(small.replace(backup=tmp_path / "first/backup"), tmp_path / "first/run", stop_after=2)
    before = contents(tmp_path / "first")
    second = shutil.copytree(tmp_path / "first/backup", tmp_path / "second")
    assert start(None, second).backup["model"]
    assert contents(tmp_path / "first") == before


def test_the_users_files_in_a_run_and_its_backup_are_neither_sent_nor_pruned(small, start, tmp_path):
    recipe = small.replace(backup=tmp_path / "backup", save_every=1)
    run = start(recipe, tmp_path / "run", stop_after=1)
    names = ["run/saves/step-000001/notes.txt", "run/samples/step-by-step.txt", "backup/saves/step-000001/own.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert start(recipe, run.folder, backup_keeps_up=True).backup["model"]
    found = [file for file, content in contents(tmp_path).items() if content == b"mine"]
    assert sorted(found) == sorted(tmp_path / name for name in names)
    for saves in (tmp_path / "run/saves", tmp_path / "backup/saves"):
        assert [folder.name for folder in checkpoints.kept(saves)] == ["step-000003", "step-000004"]


def test_the_users_own_adapter_in_the_backup_folder_is_not_replaced(small, start, tmp_path):
    mine = tmp_path / "backup/lora/adapter_config.json"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    run = start(small.replace(lora=1, backup=tmp_path / "backup"), tmp_path / "run")
    assert mine.read_text() == "mine"
    assert run.backup["confirmed_step"] == 4 and "was not written by nbmem" in run.backup["problem"]
