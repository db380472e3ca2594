"""`nbmem doctor --models`: which models it takes, what it reports of each, and that it frees only what is its own."""

import getpass
import json
import platform
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download

import nbmem
from nbmem import InputError
from nbmem.api import doctor as doctor_module
from nbmem.api import model_checks, model_trial
from nbmem.api.doctor_report import anonymous
from nbmem.models import catalog
from nbmem.models.dataset import Dataset

pytest_plugins = ["tests.services"]


@pytest.fixture(autouse=True)
def without_the_checks_of_techniques(tmp_path, monkeypatch):
    """test_doctor.py has those. The cache is this test's own, so that the rate reaches no other test's forecast."""
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(doctor_module, "_run_checks", lambda _, __, found: found.measured.update(flops_32_per_s=5e10))


def scratch_folders(tmp_path):
    return [path for path in (tmp_path / "cache/doctor").iterdir() if path.is_dir()]


def test_the_defaults_are_the_smallest_of_each_family_that_is_released_and_not_gated():
    assert set(model_checks.default_models()) == {
        *("ddpm-cifar10", "whisper-tiny", "smollm2-135m", "e2tts-base", "sd-1.5", "sdxl", "svd-xt"),
        *("hunyuandit-v1.2", "flux.2-klein-4b", "z-image", "wan2.1-1.3b"),
    }
    assert model_checks.DATASET_OF_FAMILY.keys() == catalog.families().keys()


@pytest.mark.parametrize("family", catalog.families())
def test_every_family_reads_its_data_and_has_some_to_validate_on(mirror, tmp_path, family):
    data = model_trial.write_data(model_checks.DATASET_OF_FAMILY[family], tmp_path)
    read = Dataset.read(model_trial.trial_recipe(catalog.families()[family].models[0].name, data, is_fast=True))
    assert read.training and read.validation and len(read.training) < 150


def test_a_mistyped_name_is_refused_before_any_check(monkeypatch):
    monkeypatch.setattr(doctor_module, "_run_checks", None)
    with pytest.raises(InputError, match="Did you mean whisper-tiny"):
        nbmem.doctor(models=["smollm2-135m", "whisper-tinny"])


@pytest.mark.slow
def test_one_failure_does_not_end_the_rest_and_the_users_cache_stays_as_it_was(mirror, hub, tiny, tmp_path):
    source = Path(tiny("whisper").model)
    without_weights = tmp_path / "my secret model"
    without_weights.mkdir()
    for file in source.iterdir():
        if file.is_file() and file.suffix != ".safetensors":
            (without_weights / file.name).write_bytes(file.read_bytes())
    hub.models["ann/tiny"] = source
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("ann/tiny", name)

    def users_cache():
        """Looking a name up leaves only empty notes of the files that the model lacks."""
        return {file: file.read_bytes() for file in hub.cache.rglob("*") if file.is_file() and file.stat().st_size}

    cached_before = users_cache()
    hub.requests.clear()

    report = nbmem.doctor(tmp_path / "doctor.json", models=[without_weights, "ann/tiny"])

    failed, passed = report.models
    assert not report.ok and not failed["ok"] and "Failed while training" in failed["note"]
    assert passed["ok"] and passed["loss_is_finite"] and passed["loss_falls"], report
    assert 0 < passed["stopped_at_step"] < passed["steps"]
    assert passed["peak_bytes"] == pytest.approx(passed["forecast_bytes"], rel=0.05)
    assert passed["seconds_per_step"] > 0 and passed["forecast_seconds_per_step"] > 0
    assert json.loads((tmp_path / "doctor.json").read_text()) == report.to_dict()
    published = repr(report) + json.dumps(report.to_dict())
    assert [word for word in ("secret", "ann/", str(tmp_path)) if word in published] == []

    assert "tokenizer" in str(hub.requests) and "model.safetensors" not in str(hub.requests)
    assert users_cache() == cached_before
    assert scratch_folders(tmp_path) == []


def test_a_model_that_takes_too_long_is_given_up_with_all_its_processes(mirror, tiny, tmp_path, monkeypatch):
    model = tiny("whisper").model
    monkeypatch.setattr(model_checks, "MOST_TRIAL_S", 2)
    (entry,) = nbmem.doctor(models=model).models
    assert not entry["ok"] and "given up after 2.0 s" in entry["note"]
    working_in = [process.info["cwd"] or "" for process in psutil.process_iter(["cwd"])]
    assert [folder for folder in working_in if folder.startswith(str(tmp_path))] == []
    assert scratch_folders(tmp_path) == []


def test_models_for_which_the_session_has_no_time_are_reported_as_not_tried(monkeypatch):
    monkeypatch.setattr(doctor_module, "SESSION_S", 0)
    report = nbmem.doctor(models=True)
    assert not report.ok and len(report.models) == 11
    assert all("No time was left" in model["note"] for model in report.models)


def test_an_interrupt_leaves_the_models_so_far_in_the_report(tmp_path, monkeypatch):
    def check(chosen, *_):
        if chosen.label == "sdxl":
            raise KeyboardInterrupt
        return {"name": chosen.label, "ok": True, "note": ""}

    monkeypatch.setattr(model_checks, "check", check)
    with pytest.raises(KeyboardInterrupt):
        nbmem.doctor(tmp_path / "doctor.json", models=["sd-1.5", "sdxl"])
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert not report["ok"] and [model["ok"] for model in report["models"]] == [True, False]
    assert scratch_folders(tmp_path) == []


def test_what_a_killed_doctor_left_is_freed_but_not_a_running_ones_or_the_users(tmp_path):
    home = tmp_path / "cache/doctor"
    with doctor_module._scratch_folder() as running:
        for file in (f"killed/{doctor_module.SCRATCH_LOCK}", "killed/hub/weights", "mine/notes.txt"):
            (home / file).parent.mkdir(parents=True, exist_ok=True)
            (home / file).touch()
        nbmem.doctor()
        assert set(scratch_folders(tmp_path)) == {running, home / "mine"}


def test_freeing_a_trials_cache_leaves_the_files_that_it_borrowed(hub, tiny, tmp_path):
    hub.models["ann/tiny"] = Path(tiny("whisper").model)
    users_file = Path(hf_hub_download("ann/tiny", "model.safetensors"))
    with doctor_module._scratch_folder() as scratch:
        model_checks._link_cached_files("ann/tiny", scratch)
        borrowed = hf_hub_download("ann/tiny", "model.safetensors", cache_dir=scratch, local_files_only=True)
        assert Path(borrowed).is_relative_to(scratch) and Path(borrowed).samefile(users_file)
    assert users_file.read_bytes() == (hub.models["ann/tiny"] / "model.safetensors").read_bytes()


GOOD = {"loss_is_finite": True, "loss_falls": True, "loss_before": 2.0, "loss_after": 1.0, "was_planned_again": False}
GOOD |= {"peak_bytes": 1050, "forecast_bytes": 1000, "overhead_bytes": 100}


@pytest.mark.parametrize(
    ("changes", "fault", "remark"),
    [
        ({}, None, None),
        ({"loss_is_finite": False}, "not finite", None),
        ({"loss_falls": False, "loss_after": 2.0}, "nothing trained", None),
        ({"loss_falls": False, "loss_after": 2.2}, "rose", None),
        ({"loss_falls": False, "loss_after": 2.01}, None, "did not fall"),
        ({"was_planned_again": True}, "ran out of GPU memory", None),
        ({"peak_bytes": 1200}, "more GPU memory than was forecast", None),
    ],
)
def test_what_fails_a_model(changes, fault, remark):
    for sentences, expected in zip(model_trial.judge(GOOD | changes), (fault, remark), strict=True):
        assert (expected in sentences[0]) if expected else sentences == []


def test_a_message_loses_its_user_host_and_folders(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(platform, "node", lambda: "lab-7")
    message = "ann@lab-7 cannot read /data/ann's work/m/config.json or /mnt/x/y.bin, see https://a.b/c.\nA traceback"
    assert (
        anonymous(message, ["/data/ann's work/m"])
        == "...@... cannot read .../config.json or .../y.bin, see https://a.b/c."
    )
