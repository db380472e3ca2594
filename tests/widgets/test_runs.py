"""The panel's list of runs, and the run on screen."""

import contextlib
import html
import json
import re
import shutil
import threading
from pathlib import Path

import pytest

import nbmem
from nbmem import places
from nbmem.api import client, launch
from nbmem.api.run import Run
from nbmem.models.reading import read_data
from nbmem.questions import describe_job
from nbmem.runs.folder import RunFolder
from nbmem.runs.history import History
from nbmem.runs.restoring import default_place
from nbmem.widgets import run_folders
from nbmem.worker import jobs
from nbmem.worker.__main__ import _answer as answer
from tests.ui.screen import Screen

pytest_plugins = ["tests.services"]
pytestmark = pytest.mark.usefixtures("without_forecasts")


@pytest.fixture
def answers_here(monkeypatch):
    """Each question's own process would take seconds to import torch."""

    def ask_once(job, on_progress=None, **arguments):
        described = json.loads(describe_job(job, **arguments))
        del described["job"], described["directory"]
        return json.loads(json.dumps(answer(job, described, jobs.NOBODY)))

    monkeypatch.setattr(client, "ask_once", ask_once)


def stop_after_a_step(folder):
    return lambda: '"kind": "step"' in Path(folder, "events.jsonl").read_text()


def test_a_new_panel_opens_compares_and_uses_finished_runs(open_panel, tiny, train_here, answers_here):
    recipe = tiny("whisper").replace(sample_share=0)
    adapted = train_here(recipe.replace(lora=2), "runs/<adapted>")
    full = train_here(recipe, "elsewhere/deep/full")
    panel, screen = open_panel()
    assert screen.text("result").startswith("elsewhere/deep/full Finished after 4 steps, in ")
    assert "Export as delta" in screen.labels() and not any("comfyui" in label for label in screen.labels())

    screen.open_run("runs/<adapted>")
    result = screen.text("result")
    order = ["runs/<adapted> Finished", adapted.verdict[:30], "Word error rate", "Expected", "Loss", "Host RAM"]
    assert sorted(order, key=result.index) == order and "deep/full" not in screen.text("on-screen")
    assert "<adapted>" not in screen.part("result").value and "Export as delta" not in screen.labels()

    screen.press("Use its settings")
    assert (panel.recipe, Path(panel.out).absolute()) == (recipe.replace(lora=2), adapted.folder)
    screen.part("method").value = False  # The form now says another run. The one on screen is still the one to act on.
    screen.part("strength").value = 0.5
    screen.press("Export as model")
    assert screen.text("exported").startswith("runs/<adapted> is exported to runs/<adapted>/model-strength-0.5.")
    loaded = {}
    exec(html.unescape(re.search("<pre>(.*)print", screen.part("exported").value, re.DOTALL)[1]), loaded)
    assert loaded["transcribe"].model.name_or_path == "runs/<adapted>/model-strength-0.5"
    assert (adapted.folder / "model-strength-0.5/model.safetensors").exists()
    screen.press("Evaluate")
    assert screen.text("applied").startswith("runs/<adapted> on the examples") and "Word error" in screen.text(
        "applied"
    )
    screen.press("Predict")
    assert "nothing to predict" in screen.text("applied")
    screen.part("other-data").value = str(Path(recipe.data, "press-000.wav"))
    screen.press("Predict")
    assert len(list(adapted.folder.glob("predictions*"))) == 1 and "press-000.wav" in screen.text("applied")

    screen.part("trial").value = "no-such.wav"
    screen.press("Try the model")
    assert screen.text("answer").startswith("There is no file called no-such.wav")

    screen.part("compared").value = full.folder
    assert "lora 2 -" in screen.text("comparison") and not screen.text("on-screen")
    shutil.rmtree(adapted.folder)
    panel._follow_files()
    assert len(screen.part("runs").options) == 1 and not screen.text("on-screen") and not screen.text("comparison")


def test_a_stopped_run_keeps_its_folder_and_is_found_on_drive(
    open_panel, colab, tiny, train_here, tmp_path, monkeypatch
):
    recipe = tiny("whisper").replace(data=shutil.copytree(tiny("whisper").data, tmp_path / "clips"), sample_share=0)
    run = train_here(recipe, "runs/model", should_stop=stop_after_a_step("runs/model"))
    panel, screen = open_panel()
    assert "runs/model · model · stopped with a checkpoint of step 1 of 4" in screen.part("runs").value
    assert "press “Resume this run”" in screen.text("result")
    screen.press("Resume this run")
    assert (panel.recipe, Path(panel.out).absolute()) == (recipe, run.folder)
    assert screen.text("intent") == "It goes on with runs/model, from step 1."
    shutil.copytree("runs", colab.cloud / "MyDrive/nbmem")
    with contextlib.chdir(colab.cloud):  # Tomorrow's machine.
        tomorrow, its_screen = open_panel()
        assert not its_screen.part("runs").options
        its_screen.press("Look for runs on Drive")
        its_screen.part("runs").index = 0
        its_screen.press("Resume this run")
        assert (tomorrow.recipe, tomorrow.out) == (recipe, str(places.DRIVE / "MyDrive/nbmem/model"))

    screen.part("out").value = "runs/model"
    screen.set("model", "whisper-base")
    assert "runs/model holds another run, of model. Empty “Run folder”" in screen.text("intent")
    screen.part("out").value = ""
    screen.set("model", recipe.model)
    with monkeypatch.context() as patch:
        patch.delattr(History, "refresh")  # However long the run, an edit reads none of its events.
        screen.set("steps", "9")
        assert panel.out == "runs/model"
        screen.set("lr", "0.01")
        assert panel.out == "runs/model-2"


def test_changed_data_is_a_new_run_but_data_that_was_only_copied_is_not(open_panel, tiny, tmp_path):
    recipe = tiny("whisper").replace(data=shutil.copytree(tiny("whisper").data, tmp_path / "clips"))
    folder = RunFolder("runs/model")
    with launch.begin(recipe, folder, read_data(recipe)[0].examples):
        folder.log("save", step=1)
        folder.log("status", status="stopped")
    table = Path(recipe.data, "metadata.csv")
    table.write_text(table.read_text())
    recipe = recipe.replace(steps="auto")
    assert run_folders.folder_for(recipe) == Path("runs/model")
    clip = next(Path(recipe.data).glob("*.wav"))
    sound = clip.read_bytes()
    clip.write_bytes(sound[:-2] + b"\x01\x7f")  # No time of a folder or a table tells of this.
    run_folders.distrust_times()
    assert run_folders.folder_for(recipe) == Path("runs/model-2")
    clip.write_bytes(sound)
    table.write_text("".join(table.read_text().splitlines(True)[:11]))
    assert run_folders.folder_for(recipe) == Path("runs/model-2")


def test_a_run_that_began_from_another_is_found_by_that_ones_folder(open_panel, tiny, train_here):
    recipe = tiny("whisper").replace(steps=1, sample_share=0)
    second = recipe.replace(model=train_here(recipe, Path("first")).folder)
    with launch.begin(launch.anchored(second), RunFolder("runs/first")):
        assert run_folders.folder_for(second) == Path("runs/first")


def test_a_run_is_followed_to_its_end_and_a_double_click_exports_once(kaggle, tiny, train_here, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    screens, folder = [], default_place() / "model"

    def open_a_panel_and_press_stop():
        if stop_after_a_step(folder)() and not screens:
            screens.append(screen := Screen(nbmem.panel()._widget))
            assert "step 1 of 4" in screen.text("progress") and "Resume this run" not in screen.labels()
            screen.press("Stop")
        return (folder / ".stop").exists()

    run = train_here(tiny("whisper").replace(sample_share=0), folder, should_stop=open_a_panel_and_press_stop)
    (screen,) = screens
    screen.wait_for("Export", "export")
    assert (run.status, run.steps) == ("stopped", 1) and "Stopped after step 1 of 4" in screen.text("result")
    assert "Resume this run" in screen.labels() and "Stop" not in screen.labels()

    exports, may_end = [], threading.Event()
    monkeypatch.setattr(Run, "export", lambda *_, **how: (exports.append(how), may_end.wait(), run.folder)[-1])
    for label in ("Export as model", "Export as model", "Evaluate"):
        screen.press(label)
    may_end.set()
    screen.wait_for("is exported", "exported")
    assert len(exports) == 1 and "busy" in screen.text("applied")
