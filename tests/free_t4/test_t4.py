""".ci/t4 against stand-ins for the `colab` and `kaggle` commands, and what it ships against the simulated GPU."""

import functools
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from tests import simulated_gpu

HERE = Path(__file__).parent
ON_BOTH = pytest.mark.parametrize("service", ["colab", "kaggle"])


@pytest.fixture(scope="module")
def script():
    """The script's globals. It packs the source only once, and does not wait between its looks at Kaggle."""
    names = runpy.run_path(str(HERE.parents[1] / ".ci/t4"))["main"].__globals__
    names.update(POLL_S=0, source_archive=functools.cache(names["source_archive"]))
    return names


@pytest.fixture
def t4(script, tmp_path, monkeypatch):
    """t4("colab", trouble="no-quota") runs the script, and returns its complaint or None. PATH has only stand-ins."""
    commands = tmp_path / "commands"
    commands.mkdir()
    for service in ("colab", "kaggle"):
        (commands / service).write_text(f'#!/bin/sh\nexec "{sys.executable}" "{HERE}/stand_in.py" {service} "$@"\n')
        (commands / service).chmod(0o755)
    monkeypatch.setenv("PATH", str(commands))
    monkeypatch.setenv("STAND_IN_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, trouble=""):
        monkeypatch.setenv("STAND_IN_TROUBLE", trouble)
        try:
            return script["main"]([*arguments, "--out", "out"])
        except SystemExit as ended:
            return ended.code
        finally:
            assert list(tmp_path.glob("runtimes/*")) == [], "A runtime was left running."

    return run


@ON_BOTH
def test_the_report_of_a_t4_comes_home(t4, service):
    assert t4(service, "whisper-tiny", "sdxl") is None
    report = json.loads(Path("out").read_text())
    assert report["machine"]["device"] == "T4"
    assert [model["name"] for model in report["models"]] == ["whisper-tiny", "sdxl"]


@ON_BOTH
@pytest.mark.parametrize(
    ("trouble", "complaint", "has_report"),
    [
        ("no-quota", "quota", False),
        ("install-fails", "No report came back", False),
        ("no-gpu", "No report came back", False),
        ("check-fails", "the defaults: A loss was not finite.", True),
        ("other-gpu", "did not run on a T4", True),
    ],
)
def test_trouble_that_the_service_does_not_report_fails_the_script(t4, service, trouble, complaint, has_report):
    assert complaint in t4(service, trouble=trouble)
    assert Path("out").exists() == has_report


@ON_BOTH
def test_what_a_session_wrote_before_it_was_cut_off_comes_home(t4, service):
    t4(service, trouble="cut-off")
    assert json.loads(Path("out").read_text())["models"]


def test_the_notebook_asks_for_a_t4_and_nothing_is_overwritten(t4):
    assert t4("notebook") is None
    written = Path("out").read_text()
    notebook = nbformat.reads(written, as_version=4)
    nbformat.validate(notebook)
    assert notebook.metadata.colab.gpuType == "T4"
    assert "exists already" in t4("colab") and Path("out").read_text() == written


def test_a_missing_command_is_named_with_its_package(t4):
    Path("commands/colab").unlink()
    assert "pip install google-colab-cli" in t4("colab")


@pytest.mark.slow
def test_released_models_go_through_doctor_from_an_installed_wheel_on_the_simulated_gpu(script, mirror, tmp_path):
    """The simulated T4 has a T4's memory and a CPU's speed, so doctor gives it batches of 2 and about 5 steps."""
    if simulated_gpu.why_not():
        pytest.skip(simulated_gpu.why_not())
    archive, installed = tmp_path / "nbmem.tar.xz", tmp_path / "site-packages"
    archive.write_bytes(script["source_archive"]())
    # pip builds a wheel from the archive and installs that, as it does on Colab.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-cache-dir", "--target", installed, archive], check=True)
    environment = simulated_gpu.environment(tmp_path)
    environment["PYTHONPATH"] = f"{installed}{os.pathsep}{environment['PYTHONPATH']}"

    def python(*arguments):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    assert python("-c", "import nbmem; print(nbmem.__file__)").stdout.startswith(str(installed))
    doctor = python("-m", "nbmem", "doctor", "--report", "doctor.json", "--models", "whisper-tiny", "smollm2-135m")
    print(doctor.stdout)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    report = json.loads((tmp_path / "doctor.json").read_text())
    assert "T4" in report["machine"]["device"] and len(report["checks"]) >= 15
    assert [model["name"] for model in report["models"]] == ["whisper-tiny", "smollm2-135m"]
    for model in report["models"]:
        assert model["plan"].startswith("fp16-mixed, adamw,")
        assert model["loss_is_finite"] and model["loss_after"] < 0.95 * model["loss_before"]
        assert 0 < model["stopped_at_step"] < model["steps"]
        # At this batch, whisper-tiny's forecast is high by the size of one gradient of its tied embedding.
        allowance_bytes = 4 * 51_865 * 384 if model["name"] == "whisper-tiny" else 0
        least_share = 0.99 if model["name"] == "whisper-tiny" else 0.93  # A batch may share more than all examples do.
        assert least_share < (model["peak_bytes"] + allowance_bytes) / model["forecast_bytes"] < 1.01
    assert simulated_gpu.faults(environment["SIMULATED_GPU_FAULTS"]) == []
    assert [path.suffix for path in (tmp_path / "cache/doctor").iterdir()] == [".json"]
