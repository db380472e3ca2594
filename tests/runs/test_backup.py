"""A run outlasts its machine: on a Drive that lags and fails, and through Kaggle's read-only inputs."""

import dataclasses
import errno
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import nbmem
from nbmem import InputError, hardware, places
from nbmem.api import launch
from nbmem.runs import backup, checkpoints, folder_backup
from nbmem.runs.folder import RunFolder
from nbmem.ui.terminal import run_text
from nbmem.widgets import run_folders
from nbmem.worker import jobs
from tests.runs.conftest import wait_until


class Drive:
    """A mount whose writes fail now and then, and reach the cloud only when told to. Deleted files fill its bin."""

    def __init__(self, folder, monkeypatch):
        self.mount = folder / "drive"
        self.cloud = folder / "cloud"
        self.run = self.mount / "MyDrive/nbmem/run"
        self.quota_bytes = 10**12
        self.bin_bytes = 0
        self.most_bytes = 0  # The most that it has ever held.
        self.failure_rate = 0.0
        self.failures = 0
        self._monkeypatch = monkeypatch
        (self.mount / "MyDrive").mkdir(parents=True)
        write, free_bytes, unlink = folder_backup._write, places.free_bytes, Path.unlink
        rng = random.Random(0)

        def write_unreliably(source, target):
            write(source, target)
            self.most_bytes = max(self.most_bytes, self.used_bytes())
            if self.failures < 3 and rng.random() < self.failure_rate:
                self.failures += 1
                raise OSError(errno.EIO, "Input/output error")

        def move_to_the_bin(file, **options):
            if file.is_relative_to(self.run / "saves") and file.exists():
                self.bin_bytes += file.stat().st_size
            unlink(file, **options)

        def room(path):
            return self.quota_bytes - self.used_bytes() if places.is_on_drive(path) else free_bytes(path)

        table = folder / "mounts"
        table.write_text(f"drive {self.mount} fuse.drive rw 0 0\n")
        colab = SimpleNamespace(drive=SimpleNamespace(flush_and_unmount=self.upload))
        monkeypatch.setitem(sys.modules, "google.colab", colab)
        monkeypatch.setattr(places, "MOUNT_TABLE", table)
        monkeypatch.setattr(places, "DRIVE", self.mount)
        monkeypatch.setattr(places, "free_bytes", room)
        monkeypatch.setattr(folder_backup, "_write", write_unreliably)
        monkeypatch.setattr(Path, "unlink", move_to_the_bin)

    def used_bytes(self):
        return self.bin_bytes + sum(map(places.held_bytes, [*self.run.glob("saves"), *self.run.glob("*model*")]))

    def upload(self, but=()):
        shutil.rmtree(self.cloud, ignore_errors=True)
        shutil.copytree(self.mount, self.cloud)
        for name in but:
            (self.cloud / self.run.relative_to(self.mount) / name).unlink()

    def next_day(self, *local_folders):
        """A new machine, with only what reached the cloud."""
        for folder in (self.mount, *local_folders):
            shutil.rmtree(folder)
        shutil.copytree(self.cloud, self.mount)
        name = f"{socket.gethostname()}-again"
        self._monkeypatch.setattr(socket, "gethostname", lambda: name)


@pytest.fixture
def drive(tmp_path, monkeypatch):
    return Drive(tmp_path, monkeypatch)


@pytest.fixture
def recipe(tiny):
    return tiny("whisper").replace(steps=6, save_every=1, sample_share=0)


def copied_steps(folder):
    return [checkpoints.step_of(save) for save in checkpoints.kept(folder / "saves") if checkpoints.verified(save)]


def test_a_run_resumes_from_a_half_uploaded_copy_alone(recipe, drive, start, train_here, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_backup, "SLOW_UPLOAD_BYTES_PER_S", 1e12)
    drive.failure_rate = 0.15
    data = shutil.copytree(recipe.data, drive.mount / "MyDrive/clips")
    run = start(recipe.replace(backup=drive.run, data=data), tmp_path / "local", stop_after=3, backup_keeps_up=True)
    assert drive.failures and "Input/output error" in (run.folder / "events.jsonl").read_text()
    assert copied_steps(drive.run) == [2, 3] and drive.bin_bytes == 0
    assert "step 3 is in" in run_text(run) and "not confirmed" in run_text(run)
    assert "Copying 20 files from Google Drive" in str(run.history.notices)

    drive.upload(but=["saves/step-000003/weights.safetensors", "events.jsonl", "plan.json"])
    drive.next_day(run.folder)
    run = start(None, drive.run, backup_keeps_up=True)
    assert (run.status, run.losses) == ("finished", train_here(recipe).losses)
    assert not places.is_on_drive(run.folder) and (run.backup["step"], run.backup["confirmed_step"]) == (6, 2)
    assert copied_steps(drive.run) == [2, 6]  # The one that is known to have arrived is never pruned.
    assert checkpoints.sha256(drive.run / "model/model.safetensors") == checkpoints.sha256(
        run.model / "model.safetensors"
    )

    assert "confirmed." in run_text(run.confirm_backup()) and "not confirmed" not in run_text(run)
    drive.next_day(run.folder)
    assert start(None, drive.run).model == drive.run / "model"


def test_a_slow_upload_is_not_pruned_and_the_quota_is_kept(recipe, drive, start, forecast_here, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_backup, "SLOW_UPLOAD_BYTES_PER_S", 1)
    recipe = recipe.replace(optimizer="adamw", steps=3)
    drive.quota_bytes = int(2.5 * forecast_here(recipe).estimate.save_bytes)
    run = start(recipe, drive.run, backup_keeps_up=True)  # Named as the run's own folder, it is still only the copy.
    assert run.status == "finished" and not places.is_on_drive(run.folder)
    assert copied_steps(drive.run) == [1, 2] and drive.most_bytes <= drive.quota_bytes
    assert "step 3 is only on this machine" in run_text(run) and "There is no room" in run_text(run)

    run.confirm_backup()
    assert start(None, drive.run).backup["model"] is True
    assert copied_steps(drive.run)[-1] == 3 and drive.most_bytes <= drive.quota_bytes


def test_the_plan_counts_the_room_in_the_copy(recipe, drive, forecast_here):
    roomy = forecast_here(recipe.replace(backup=drive.run)).estimate
    drive.quota_bytes = int(1.9 * roomy.save_bytes)
    tight = forecast_here(recipe.replace(backup=drive.run)).estimate
    assert (roomy.recipe.optimizer, tight.recipe.optimizer, tight.fits) == ("adamw", "adamw-8bit", True)
    assert forecast_here(recipe.replace(backup=drive.run, optimizer="adamw")).plan.storage.backs_up_deltas
    drive.quota_bytes = roomy.save_bytes
    assert str(drive.run) in forecast_here(recipe.replace(backup=drive.run, optimizer="adamw")).estimate.verdict


def test_a_copy_is_one_runs_and_one_machines(recipe, drive, start, tmp_path):
    run = start(recipe.replace(backup=drive.run), tmp_path / "local", stop_after=1)
    other = start(recipe, tmp_path / "other", stop_after=1)
    with pytest.raises(InputError, match="hold different runs"):
        start(recipe.replace(backup=drive.run), other.folder)
    with pytest.raises(InputError, match="the run itself is there"):
        start(recipe.replace(backup=other.folder / "copy"), other.folder)
    assert [state.began_at for _, state in run_folders.all_runs()].count(run.history.began_at) == 1

    note = json.loads((drive.run / "backup.json").read_text())
    (drive.run / "backup.json").write_text(json.dumps(note | {"claimed_until": time.time() + 100}))
    drive.upload()
    drive.next_day(run.folder)
    with pytest.raises(InputError, match="Another machine is training"):
        start(None, drive.run)
    (drive.run / "backup.json").write_text(json.dumps(note | {"claimed_until": time.time() - 1}))
    assert start(None, drive.run, stop_after=2).steps == 2


def test_on_kaggle_checkpoints_go_to_the_working_folder_and_resume_from_an_input(recipe, start, tmp_path, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    working = tmp_path / "working"
    inputs = tmp_path / "input"
    monkeypatch.setattr(places, "KAGGLE_WORKING", working)
    monkeypatch.setattr(places, "KAGGLE_INPUT", inputs)
    first = start(recipe, tmp_path / "scratch/run", stop_after=2, backup_keeps_up=True)
    assert first.backup["confirmed_step"] == 2 and copied_steps(working / "runs/run") == [1, 2]

    losses = first.losses
    shutil.rmtree(first.folder)
    inputs.mkdir()
    given = Path(shutil.move(working, inputs / "notebook"), "runs/run")
    before = {file: file.read_bytes() for file in given.rglob("*") if file.is_file()}
    given.chmod(0o555)
    assert given in dict(run_folders.all_runs())
    run = start(None, given)
    assert (run.folder, run.status, run.losses[:2]) == (working / "runs/run", "finished", losses)
    assert before == {file: file.read_bytes() for file in given.rglob("*") if file.is_file()}


def test_a_copy_is_taken_from_the_start_of_its_run(recipe, start, tmp_path):
    copy = tmp_path / "copy"
    first = RunFolder(tmp_path / "first")
    with launch.begin(recipe, first):
        backup.remote_at(str(copy)).claim(first)
        with pytest.raises(InputError, match="belongs to the run that is training"):
            start(recipe.replace(backup=copy), tmp_path / "second")
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize("mishap", ["unmounted", "unmounted from its own folder", "taken by another run"])
def test_a_copy_that_is_lost_midway_is_not_confirmed(small, start, tmp_path, mishap):
    mount = tmp_path / "mnt"
    mount.mkdir()
    copy = mount if "own folder" in mishap else mount / "copy"
    stick = tmp_path / "stick"

    def meanwhile(run):
        if run.steps == 2 and not stick.exists():
            if "unmounted" in mishap:
                mount.rename(stick)
                mount.mkdir()
            else:
                stick.mkdir()
                claim = json.loads((copy / "backup.json").read_text())
                (copy / "backup.json").write_text(json.dumps(claim | {"began_at": 1.0}))

    recipe = small.replace(steps=3, save_every=1, backup=copy)
    run = start(recipe, tmp_path / "run", meanwhile=meanwhile, backup_keeps_up=True)
    assert (run.status, run.backup["confirmed_step"], run.backup["model"]) == ("finished", 2, False)
    assert "step 3 is only on this machine" in run_text(run)
    if "unmounted" not in mishap:
        assert "has taken the folder" in run.backup["problem"] and copied_steps(copy) == [1, 2]
        return
    assert "Mount its disk" in run.backup["problem"]
    with pytest.raises(InputError, match="no longer in"):
        start(None, run.folder)
    assert not list(mount.iterdir()) and run.status == "finished"
    if copy == mount:
        assert start(None, run.folder, force=True).backup["model"] and copied_steps(copy) == [3]


def test_the_copys_checkpoint_stands_in_for_a_damaged_one(small, start, tmp_path):
    run = start(small.replace(backup=tmp_path / "copy"), tmp_path / "run")
    losses, weights = run.losses, (run.model / "model.safetensors").read_bytes()
    os.truncate(run.folder / "saves/step-000004/weights.safetensors", 100)
    assert Path(jobs.export(run.folder, None, "last", "model"), "model.safetensors").read_bytes() == weights
    run = start(small.replace(steps=6), tmp_path / "copy")
    assert (run.status, run.losses[:4], copied_steps(tmp_path / "copy")) == ("finished", losses, [4, 6])
    assert (run.folder / "events.jsonl").read_text().count('"kind": "step"') == 6  # None was taken twice.


def test_a_model_without_room_in_the_copy_fails_no_run(small, start, tmp_path, monkeypatch):
    copy, free_bytes = tmp_path / "copy", places.free_bytes
    monkeypatch.setattr(places, "free_bytes", lambda at: 0 if at == copy and copied_steps(copy) else free_bytes(at))
    run = start(small.replace(backup=copy), tmp_path / "run")
    assert (run.status, run.backup["confirmed_step"], run.backup["model"]) == ("finished", 4, False)
    assert f"nbmem export {copy}" in run_text(run) and not list(copy.glob("*model*"))
    shutil.rmtree(run.folder)
    assert Path(jobs.export(copy, str(tmp_path / "model"), "last", "model"), "model.safetensors").exists()


def test_frozen_encoders_are_not_copied_and_come_back_with_the_export(tiny, start, tmp_path):
    copy, recipe = tmp_path / "copy", tiny("flux").replace(steps=1, sample_share=0)
    run = start(recipe.replace(backup=copy), tmp_path / "run")
    assert run.backup["model"] and len(list(run.model.glob("*/*.safetensors"))) > 3
    assert [file.parent.name for file in copy.glob("model/*/*.safetensors")] == ["transformer"]
    assert nbmem.Run(copy).model is None  # It would not load.

    jobs.export(copy, None, "last", "model")
    assert places.held_bytes(nbmem.Run(copy).model) == places.held_bytes(run.model)


@pytest.mark.parametrize("moment", ["before it is opened", "while it is copied"])
def test_training_may_prune_the_checkpoint_that_the_copier_has_chosen(small, start, tmp_path, monkeypatch, moment):
    recipe = small.replace(steps=6, save_every=1, eval_every=6)
    out = tmp_path / "run"
    copy = tmp_path / "copy"
    is_held = threading.Event()

    def held_until_pruned(function):
        def held(*arguments):
            if not is_held.is_set():
                is_held.set()
                wait_until(lambda: not (out / "saves/step-000001").exists())
            return function(*arguments)

        return held

    def meanwhile(run):
        if run.steps == 1:
            wait_until(is_held.is_set)
        if run.steps == 3:
            wait_until(lambda: run.backup["step"] == 3)

    if moment == "before it is opened":
        needs_checkpoint = folder_backup.FolderRemote.needs_checkpoint
        monkeypatch.setattr(folder_backup.FolderRemote, "needs_checkpoint", held_until_pruned(needs_checkpoint))
    else:
        monkeypatch.setattr(folder_backup, "_write", held_until_pruned(folder_backup._write))
    run = start(recipe.replace(backup=copy), out, stop_after=3, meanwhile=meanwhile)

    events = [json.loads(line) for line in (out / "events.jsonl").read_text().splitlines()]
    assert {event["problem"] for event in events if event["kind"] == "backup"} == {""}
    assert run.backup["confirmed_step"] == 3
    reported_steps = {event["step"] for event in events if event["kind"] == "backup"}
    assert (1 in reported_steps) == (moment == "while it is copied")
    assert len(copied_steps(copy)) == len(checkpoints.kept(copy / "saves"))  # Each is intact.
    shutil.rmtree(out)
    assert start(None, copy).losses == start(recipe, tmp_path / "undisturbed").losses


def test_a_failure_without_a_message_is_still_reported(small, start, tmp_path, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    monkeypatch.setattr(folder_backup, "_write", time_out)
    run = start(small.replace(backup=tmp_path / "copy"), tmp_path / "run")
    assert (run.status, run.backup["step"], run.backup["problem"]) == ("finished", 0, "TimeoutError")


def test_a_long_run_on_colab_must_decide_on_a_backup(small, tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "clips")
    backup.require_backup_decision(small, run, 10 * 3600)  # Another machine keeps its disk.
    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    backup.require_backup_decision(small, run, 300)
    with pytest.raises(InputError, match="about 120 minutes") as asked:
        backup.require_backup_decision(small, run, 7200)
    assert asked.value.setting == "backup"
    assert list(asked.value.choices) == ["/content/drive/MyDrive/nbmem/clips", "off"]
    for choice in asked.value.choices:
        backup.require_backup_decision(small.replace(backup=choice), run, 7200)


def test_seeded_kills_change_nothing():
    subprocess.run([sys.executable, "-m", "benchmarks.kills", "4"], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("has_disk", [True, False])
def test_where_checkpoints_do_not_fit_the_copy_keeps_deltas_and_a_resume_says_that_it_is_close(
    recipe, drive, start, forecast_here, tmp_path, monkeypatch, has_disk
):
    monkeypatch.setattr(folder_backup, "SLOW_UPLOAD_BYTES_PER_S", 1e12)
    recipe = recipe.replace(optimizer="adafactor", ema=True, steps=4)
    exact = start(recipe, tmp_path / "exact")
    save_bytes = forecast_here(recipe).estimate.save_bytes
    drive.quota_bytes = int(0.6 * save_bytes)
    recipe = recipe.replace(backup=drive.run)
    if not has_disk:
        machine = dataclasses.replace(hardware.this_cpu(), disk_bytes=save_bytes)
        monkeypatch.setattr(hardware, "this_cpu", lambda *_: machine)
    run = start(recipe, tmp_path / "run", stop_after=2, backup_keeps_up=True)
    assert "keeps them as deltas" in str(run.history.notices) and copied_steps(drive.run) == [1, 2]
    assert checkpoints.last_good(run.folder / "saves").is_delta != has_disk
    if has_disk:  # On the same machine it is exact.
        assert start(None, run.folder, stop_after=3).losses == exact.losses[:3]
    drive.upload()
    drive.next_day(run.folder)

    run = start(None, drive.run)
    assert run.status == "finished" and "close, and not exact" in str(run.history.notices)
    assert 0 < abs(run.after["loss"] - exact.after["loss"]) < 0.02 * (exact.before["loss"] - exact.after["loss"])
    assert run.result.name == ("model" if has_disk else "delta.safetensors") and str(run.result) in run_text(run)
    assert drive.most_bytes <= drive.quota_bytes and run.backup["step"] == 4
    merged = jobs.export(drive.run, str(tmp_path / "merged"), "last", "model")
    again = start(
        recipe.replace(model=merged, backup=None, steps=1, ema=False, train="last:1"), tmp_path / "again", force=True
    )
    assert again.before["loss"] == pytest.approx(run.after["loss"], rel=2e-3)


def test_a_lora_runs_copy_has_the_adapter_and_not_the_model(small, start, tmp_path):
    recipe = small.replace(lora=1, backup=tmp_path / "copy")
    run = start(recipe, tmp_path / "run")
    assert run.backup["model"] and run.result == run.folder / "lora" and not (tmp_path / "copy/model").exists()
    assert places.held_bytes(tmp_path / "copy/lora") == places.held_bytes(run.result)
    events = (run.folder / "events.jsonl").read_bytes()
    assert (start(recipe, run.folder).folder / "events.jsonl").read_bytes() == events
    (tmp_path / "mine/lora").mkdir(parents=True)
    (tmp_path / "mine/lora/notes.txt").touch()
    with pytest.raises(InputError, match="was not written by nbmem"):
        start(recipe.replace(backup=None), tmp_path / "mine")
