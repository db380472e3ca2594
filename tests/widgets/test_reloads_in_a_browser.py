"""Runs outlive the page, and uploads may be large: in a real JupyterLab, for each version of ipywidgets."""

import filecmp
import random
import re
import shutil
import time
import zipfile
from pathlib import Path

import pytest

import nbmem

lab = pytest.importorskip("tests.ui.lab", reason="needs playwright")
expect = lab.expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not lab.CHROMIUM, reason="needs Chromium")]

ENDLESS = 1_000_000
CELLS = {
    "panel": "import nbmem\npanel = nbmem.panel(nbmem.Recipe.load('given.yaml'))",
    "train": "import nbmem\nrun = nbmem.train(nbmem.Recipe.load('given.yaml'), 'runs/by-the-cell')",
}


@pytest.fixture(params=lab.KERNELS)
def notebook(request, tmp_path):
    with lab.open_notebook(lab.write_notebook(tmp_path / "panel.ipynb", CELLS), request.param) as opened:
        yield opened


def see_it_train(notebook, name):
    progress = notebook.part("progress")
    expect(progress).to_contain_text(re.compile(rf"{name}: .*step \d.* left"))
    expect(progress).not_to_have_text(progress.inner_text())


def test_a_run_is_shown_after_a_reload_a_reopening_a_restart_and_in_a_new_panel(notebook, tiny, tmp_path):
    recipe = tiny("whisper").replace(steps=ENDLESS, warmup_steps=0, sample_share=0)
    recipe.save(tmp_path / "given.yaml")
    notebook.run_cell("panel")
    notebook.press("Start")
    see_it_train(notebook, "runs/model")
    notebook.reload()
    see_it_train(notebook, "runs/model")
    notebook.reopen()
    see_it_train(notebook, "runs/model")

    notebook.type("lr", 0.002)  # The form is now another run's.
    notebook.press("Stop")
    expect(notebook.shown("summary")).to_contain_text("press “Resume this run”")
    expect(notebook.part("intent")).to_contain_text("A new run, which is kept in runs/model-2")
    notebook.press("Resume this run")
    see_it_train(notebook, "runs/model")

    notebook.restart_kernel()
    expect(notebook.part("orphaned")).to_be_visible()
    expect(notebook.button("Stop")).to_have_count(0)
    run = nbmem.Run(tmp_path / "runs/model")
    while run.status == "running":
        time.sleep(0.2)
    assert (run.status, run.history.saved_step) == ("stopped", run.steps)

    recipe.replace(steps=run.steps + 2).save(tmp_path / "given.yaml")
    notebook.run_cell("panel")
    expect(notebook.shown("summary")).to_contain_text(f"Stopped after step {run.steps:,}")
    notebook.press("Resume")
    notebook.reload()
    for come_back in (lambda: None, notebook.reload, notebook.reopen, lambda: notebook.run_cell("panel")):
        come_back()
        expect(notebook.shown("summary")).to_contain_text(re.compile("runs/model.*Finished after"))
        expect(notebook.shown("summary")).to_contain_text(run.verdict.split("`")[0])
        expect(notebook.button("Export as model")).to_be_visible()

    notebook.part("trial").locator("input").fill("no-such.wav")
    notebook.page.keyboard.press("Enter")
    expect(notebook.part("answer")).to_contain_text("There is no file called no-such.wav")


def test_the_cell_that_trains_shows_its_result_after_a_reload(notebook, tiny, tmp_path):
    tiny("whisper").replace(steps=ENDLESS, warmup_steps=0, sample_share=0).save(tmp_path / "given.yaml")
    notebook.run_cell("train", wait=False)
    see_it_train(notebook, "runs/by-the-cell")
    notebook.reload()
    run = nbmem.Run(tmp_path / "runs/by-the-cell").stop()
    expect(notebook.shown("summary")).to_contain_text(f"Stopped after step {run.steps:,}")


def test_50_mb_are_uploaded_and_a_file_is_replaced_under_its_name(notebook, tiny, tmp_path):
    tiny("whisper").replace(data=None).save(tmp_path / "given.yaml")
    clips = shutil.copytree(tiny("whisper").data, tmp_path / "mine/clips")
    large = Path(shutil.make_archive(tmp_path / "mine/large", "zip", clips))
    with zipfile.ZipFile(large, "a") as archive:
        archive.writestr(".padding", random.Random(0).randbytes(50 * 2**20))
    notebook.run_cell("panel")
    notebook.upload(large)
    expect(notebook.part("receipt")).to_contain_text(re.compile(r"Uploading.* of 5\d MiB"))
    expect(notebook.part("uploads")).to_contain_text("1 file uploaded")
    expect(notebook.part("data")).to_contain_text("20 examples")
    assert filecmp.cmp(tmp_path / "uploads/1/large.zip", large, shallow=False)

    notebook.reload()
    notebook.press("Remove all")
    expect(notebook.part("uploads")).to_be_hidden()
    table = clips / "metadata.csv"
    right = table.read_text()
    table.write_text(right.replace(".wav", ".wave"))
    notebook.upload(clips, label="Upload a folder")
    expect(notebook.part("uploads")).to_contain_text("21 files uploaded")
    expect(notebook.part("data").locator(".nbmem-bad")).to_be_visible()
    expect(notebook.part("verdict")).to_contain_text("cannot be used yet")
    for rows in (12, 20):
        table.write_text("".join(right.splitlines(True)[: rows + 1]))
        notebook.upload(table)
        expect(notebook.part("data")).to_contain_text(f"{rows} examples")
    expect(notebook.part("picked")).to_contain_text("Replaced clips/metadata.csv")
    expect(notebook.part("verdict")).to_contain_text("It fits")
