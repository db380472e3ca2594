"""The panel as a newcomer meets it, in one JupyterLab for each version of ipywidgets."""

import re
import shutil
import time
from pathlib import Path

import pytest

import nbmem
from nbmem import Recipe

lab = pytest.importorskip("tests.ui.lab", reason="needs playwright")
expect = lab.expect
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not lab.CHROMIUM, reason="needs Chromium")]

CELL = """\
import os, nbmem
os.chdir(open({where!r}).read())
panel = nbmem.panel(nbmem.Recipe.load("given.yaml"))"""
CUT_OFF = """all => all.filter(one => one.offsetParent && one.scrollWidth > one.clientWidth + 1)
    .map(one => one.textContent)"""


@pytest.fixture(scope="module", params=lab.KERNELS)
def notebook(request, tmp_path_factory):
    home = tmp_path_factory.mktemp("lab")
    path = lab.write_notebook(home / "panel.ipynb", {"panel": CELL.format(where=str(home / "where"))})
    with lab.open_notebook(path, request.param) as opened:
        opened.where = home / "where"
        yield opened


@pytest.fixture
def open_panel(notebook, tmp_path):
    def open_panel(recipe):
        notebook.where.write_text(str(tmp_path))
        recipe.save(tmp_path / "given.yaml")
        notebook.run_cell("panel")
        expect(notebook.part("about")).to_contain_text("Licence")
        return notebook

    return open_panel


def top_of(element):
    return element.bounding_box()["y"]


def test_the_first_screen_asks_little_explains_it_and_shows_the_forecast(open_panel, tiny):
    panel = open_panel(Recipe("whisper-tiny", data=tiny("whisper").data))
    expect(panel.part("verdict")).to_contain_text("It fits")
    expect(panel.part("data")).to_contain_text("20 examples, of which")
    fields = panel.page.locator(".nbmem-field:visible")
    names = fields.evaluate_all("all => all.map(one => one.className.match(/nbmem-set-(\\w+)/)[1])")
    assert names == ["data", "model", "train", "precision", "checkpointing", "max_hours"]
    expect(fields.locator(".nbmem-help:visible")).to_have_count(len(names))
    expect(panel.part("costs")).to_contain_text(re.compile(r"Full[\d.]+ .iB.*LoRA[\d.]+ .iB"))
    expect(panel.part("verdict")).to_contain_text("worst moment")
    expect(panel.part("without-script")).to_be_hidden()
    panel.field("lr")
    assert panel.page.locator(".nbmem :is(.nbmem-label, button, label)").evaluate_all(CUT_OFF) == []


def test_data_is_uploaded_as_files_and_as_a_zip_or_chosen_from_a_list(open_panel, tiny, tmp_path):
    clips = shutil.copytree(tiny("whisper").data, tmp_path / "mine/clips")
    panel = open_panel(Recipe(tiny("whisper").model))
    panel.upload(*sorted(clips.glob("*.wav"))[:12])
    expect(panel.part("data")).to_contain_text("metadata.csv")
    panel.upload(clips / "metadata.csv")
    expect(panel.part("data")).to_contain_text("12 examples")
    expect(panel.part("data")).to_contain_text("8 skipped")
    expect(panel.part("data").locator("audio").first).to_be_visible()

    panel.upload(shutil.make_archive(tmp_path / "all", "zip", clips))
    expect(panel.part("data")).to_contain_text("20 examples")
    expect(panel.code()).to_contain_text("data='uploads/1/all.zip'")

    panel.press("Choose a file or folder")
    for name in ("mine/", "clips/"):
        panel.part("folders").locator("select").select_option(label=name)
    expect(panel.part("folders")).to_contain_text("metadata.csv")
    panel.press("Use this folder")
    expect(panel.code()).to_contain_text("data='mine/clips'")


def test_a_start_that_is_refused_does_not_put_off_the_forecast(open_panel, tiny):
    panel = open_panel(tiny("whisper").replace(data="nowhere"))
    panel.press("Start")
    expect(panel.part("refusal")).to_contain_text("nowhere")
    expect(panel.part("verdict")).to_contain_text("This bar is for the model alone")


def test_a_batch_larger_than_the_data_is_named_and_can_be_corrected(open_panel, tiny):
    panel = open_panel(Recipe("whisper-tiny", data=tiny("whisper").data))
    panel.type("batch_size", 1000)
    expect(panel.part("verdict")).to_contain_text("“Batch size” at 1000 is more than the 20 examples")
    panel.press("Start")
    expect(panel.part("refusal")).to_contain_text("or use “Start anyway”")
    panel.type("batch_size", 2)
    expect(panel.part("verdict")).to_contain_text("It fits")


def test_the_runs_follow_other_programs_and_watching_trains_nothing(open_panel, tiny, tmp_path):
    panel = open_panel(Recipe(tiny("whisper").model))
    run = nbmem.start(tiny("whisper").replace(steps=10**6, warmup_steps=0), tmp_path / "runs/elsewhere")
    try:
        expect(panel.part("runs")).to_contain_text("runs/elsewhere")
        while not run.steps:
            time.sleep(0.2)
        panel.part("runs").locator("option").first.click()
        expect(panel.part("progress")).to_contain_text("left")
    finally:
        run.stop()
    expect(panel.shown("summary")).to_contain_text(f"Stopped after step {run.steps:,}")
    assert run.status == "stopped"


def test_a_finished_run_is_shown_and_exported_and_fewer_steps_get_a_new_folder(open_panel, tiny, train_here, tmp_path):
    first = train_here(tiny("whisper"), tmp_path / "runs/model")
    panel = open_panel(tiny("whisper"))
    expect(panel.shown("summary")).to_contain_text("Finished after 4 steps")
    plots = panel.shown("summary").locator(".nbmem-plot").all()
    assert len(plots) == 3 and len({round(top_of(one)) for one in plots}) == 1
    panel.button("Export as delta").dblclick()
    expect(panel.part("exported")).to_contain_text("runs/model is exported to runs/model/delta.safetensors")
    panel.type("steps", 2)
    panel.press("Start")
    expect(panel.shown("summary")).to_contain_text("Finished after 2 steps")
    panel.part("compared").locator("select").select_option(index=1)
    expect(panel.part("comparison")).to_contain_text(re.compile("model-2.*model"))
    assert (first.steps, nbmem.Run(tmp_path / "runs/model-2").steps) == (4, 2)


def test_a_short_ddpm_run_ends_with_pictures_and_sampling_says_what_it_does(open_panel, tiny):
    panel = open_panel(Recipe("ddpm-cifar10", data=tiny("ddpm").data, steps=2, batch_size=2))
    panel.press("Start")
    expect(panel.shown("summary")).to_contain_text("Finished")
    expect(panel.shown("samples").locator("img").first).to_be_visible()
    expect(panel.part("trial").locator("input")).to_have_attribute("placeholder", "Any seed, such as 7, or nothing")
    panel.press("Try the model")
    expect(panel.part("answer")).to_contain_text("Sampling")
    expect(panel.part("answer").locator("img").first).to_be_visible()


def test_save_leaves_another_recipe_alone(open_panel, tiny, tmp_path):
    (theirs := tmp_path / "recipe.yaml").write_text("model: whisper-base\n")
    panel = open_panel(tiny("whisper"))
    panel.press("Save, load or copy the recipe")
    panel.press("Save")
    expect(panel.part("filed")).to_contain_text("Choose another name")
    assert theirs.read_text() == "model: whisper-base\n"


def test_clips_without_a_list_are_told_of_it_until_it_is_there(open_panel, tiny, tmp_path):
    clips = shutil.copytree(tiny("whisper").data, tmp_path / "clips", ignore=shutil.ignore_patterns("*.csv"))
    panel = open_panel(tiny("whisper").replace(data=clips))
    expect(panel.part("data")).to_contain_text("metadata.csv")
    shutil.copy(Path(tiny("whisper").data, "metadata.csv"), clips)
    expect(panel.part("data")).to_contain_text("20 examples")


def test_another_model_does_not_inherit_nf4(open_panel):
    panel = open_panel(Recipe("flux.1-dev", train="last:4", frozen_precision="nf4"))
    expect(panel.part("hidden")).to_contain_text("nf4")
    panel.press("Speech")
    expect(panel.part("verdict")).to_contain_text("It fits")
    expect(panel.code()).not_to_contain_text("nf4")
