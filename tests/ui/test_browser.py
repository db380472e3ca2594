"""The quickstart in a real browser."""

import re
import time

import nbformat
import pytest

import nbmem
from nbmem.ui.elements import COLOURS

lab = pytest.importorskip("tests.ui.lab", reason="needs playwright")
expect = lab.expect
pytestmark = pytest.mark.skipif(not lab.CHROMIUM, reason="needs Chromium")

ENDLESS = 1_000_000


@pytest.fixture
def quickstart(tmp_path, tiny):
    """Without its saved outputs, and on data of the user's own."""

    def write(then=""):
        notebook = nbformat.read(lab.REPOSITORY / "notebooks/01_quickstart.ipynb", as_version=4)
        for cell in (cell for cell in notebook.cells if "outputs" in cell):
            cell.outputs, cell.execution_count = [], None
            if 'MY_DATA = ""' in cell.source:
                cell.source = cell.source.replace('MY_DATA = ""', f"MY_DATA = {tiny('whisper').data!r}") + f"\n{then}"
        nbformat.write(notebook, path := tmp_path / "quickstart.ipynb")
        return path

    return write


def set_up_the_tiny_model(notebook, recipe):
    for tag in ("setup", "data", "panel"):
        notebook.run_cell(tag)
    expect(notebook.part("about")).to_contain_text("Licence: Apache-2.0")
    expect(notebook.code()).to_contain_text("model='whisper-tiny'")  # Own data changes no other setting.
    expect(notebook.code()).not_to_contain_text("language")
    notebook.choose("model", "other…")
    notebook.type("model", recipe.model)
    notebook.type("max_hours", "")
    notebook.type("backup", "off")
    notebook.type("steps", ENDLESS)
    notebook.type("warmup_steps", 0)
    notebook.choose("checkpointing", "on")
    expect(notebook.part("data")).to_contain_text("20 examples")
    expect(notebook.code()).to_contain_text("checkpointing='blocks'")


def see_the_plot_change(notebook):
    expect(notebook.part("progress")).to_contain_text("left")
    expect(notebook.part("plots")).to_contain_text(re.compile(r"weights \d"))
    loss_line = notebook.part("plots").locator("svg").first.locator(f"path[style*='stroke: {COLOURS['weights']}']")
    expect(loss_line).not_to_have_attribute("d", loss_line.get_attribute("d"))
    expect(notebook.part("progress")).to_contain_text("left")


def see_it_stopped(notebook, folder):
    expect(notebook.shown("summary")).to_contain_text("is saved")
    run = nbmem.Run(folder)
    assert (run.status, run.history.saved_step, run.recipe.steps) == ("stopped", run.steps, ENDLESS)
    return run


@pytest.mark.parametrize("kernel", lab.KERNELS)
def test_change_start_watch_stop_resume_and_reopen(quickstart, tiny, tmp_path, kernel):
    with lab.open_notebook(path := quickstart(), kernel) as notebook:
        set_up_the_tiny_model(notebook, tiny("whisper"))
        expect(notebook.part("verdict")).to_contain_text("It fits")
        notebook.press("Start")
        see_the_plot_change(notebook)
        notebook.press("Stop")
        run = see_it_stopped(notebook, tmp_path / "runs/model")
        losses = run.losses

        notebook.type("steps", len(losses) + 3)
        notebook.press("Resume")
        expect(notebook.shown("summary")).to_contain_text("The trained model is in")
        assert (run.status, run.steps, run.losses[:-3]) == ("finished", len(losses) + 3, losses)
        assert run.recipe.checkpointing == "blocks"
        notebook.menu("File", "docmanager:save")
        while "The trained model is in" not in path.read_text():
            time.sleep(0.2)

    (tomorrow := tmp_path / "tomorrow").mkdir()
    with lab.open_notebook(path.rename(tomorrow / path.name), kernel) as notebook:
        reopened = notebook.cell("panel")
        expect(notebook.shown("summary")).to_contain_text("Word error rate")
        expect(reopened.locator("img.nbmem-plot")).to_have_count(3)
        expect(reopened.locator("audio").first).to_be_visible()
        in_the_widgets_place = reopened.locator(".jp-OutputArea-output").first
        expect(in_the_widgets_place).to_have_css("font-size", "0px")  # JupyterLab's error, which a hint replaces.


@pytest.mark.slow
@pytest.mark.parametrize("kernel", lab.KERNELS)
def test_after_run_all_stop_stays_stopped_and_the_forecast_comes(quickstart, tiny, tmp_path, kernel):
    endless = (
        f"recipe = recipe.replace(model={tiny('whisper').model!r}, steps={ENDLESS}, warmup_steps=0, max_hours=None)"
    )
    with lab.open_notebook(quickstart(endless), kernel) as notebook:
        notebook.menu("Run", "runmenu:run-all")
        see_the_plot_change(notebook)
        notebook.interrupt()
        expect(notebook.cell("train")).to_contain_text("You pressed stop")
        expect(notebook.cell("keep").locator(".jp-InputPrompt")).not_to_contain_text("*")
        expect(notebook.part("verdict")).to_contain_text("It fits")
        expect(notebook.cell("use").locator(".jp-OutputArea-output")).to_have_count(0)
        see_it_stopped(notebook, tmp_path / "runs/model")


@pytest.mark.slow
@lab.NEEDS_COLAB_KERNEL
def test_as_on_colab_the_cell_trains_and_an_interrupt_saves(quickstart, tiny, tmp_path):
    with lab.open_notebook(quickstart(), lab.COLAB_KERNEL, {"COLAB_RELEASE_TAG": "test"}) as notebook:
        set_up_the_tiny_model(notebook, tiny("whisper"))
        expect(notebook.part("verdict")).to_contain_text("It fits")
        expect(notebook.button("Start")).to_have_count(0)
        notebook.run_cell("train", wait=False)
        see_the_plot_change(notebook)
        notebook.interrupt()
        run = see_it_stopped(notebook, tmp_path / "runs/model")

        notebook.press("Try the model")
        expect(notebook.part("answer").locator("audio").first).to_be_visible()
        listed = re.compile(rf"a\scheckpoint\sof\sstep\s{run.steps:,}")
        expect(notebook.part("runs")).to_contain_text(listed)  # With no thread, the panel looks after each cell.
