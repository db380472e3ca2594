import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import ipywidgets
import pytest

import nbmem
from nbmem import cli
from nbmem.api import client, launch
from nbmem.api.run import workers
from nbmem.data.kinds import Kind
from nbmem.models import catalog
from nbmem.models.reading import read_data
from nbmem.recipe import SETTINGS, Recipe, settings_with
from nbmem.settings import Trait
from nbmem.units import format_bytes
from nbmem.widgets import data_view
from nbmem.widgets.forecast_view import ForecastView
from nbmem.widgets.recipe_view import as_command, as_python
from tests.ui.screen import Screen, text_of, walk

pytest_plugins = ["tests.services"]
AWKWARD = Recipe(
    "hunyuandit-v1.2",
    data="my pictures/it's $HOME",
    train="blocks.1*,blocks.2*",
    checkpointing=0.25,
    step_in_backward=False,
    random_weights=True,
    lr=3e-6,
    gpu_memory="6GiB",
    options={"prompt": "-- <b>一只猫</b> $x$", "sample_prompts": ("a cat; ls", "007"), "t5": False},
)


def test_the_panel_and_the_live_view_load_neither_torch_nor_pyplot():
    check = "import sys, nbmem; nbmem.panel(); print({'torch', 'matplotlib.pyplot', 'nbmem.ui.live'} & {*sys.modules})"
    answer = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True)
    assert answer.stdout.strip() == "{'nbmem.ui.live'}"


@pytest.mark.usefixtures("before_any_answer")
def test_each_model_shows_its_licence_its_options_and_a_figure_at_once(open_panel):
    panel, screen = open_panel()
    screen.unfold()
    models = screen.part("set-model").children[1]
    for name, (family, entry) in catalog.models().items():
        screen.part("subject").value = family.learns_from
        assert family.purpose and family.purpose in {value: label for label, value in models.options}[name]
        screen.set("model", name)
        assert panel.recipe == Recipe(name)
        assert entry.licence in screen.text("about")
        assert family.data_help in screen.text("data")
        assert f"The weights alone, in 16 bits {format_bytes(2 * entry.parameters)}" in screen.text("verdict")
        kinds = {kind for widget in walk(screen.root) for kind in widget._dom_classes if kind.startswith("nbmem-set-")}
        assert kinds == {f"nbmem-set-{setting}" for setting in (*SETTINGS, *family.options)}


@pytest.mark.usefixtures("before_any_answer")
def test_the_first_screen_asks_in_order_and_in_plain_words(open_panel, monkeypatch):
    opened, open_widget = [], ipywidgets.Widget.open
    monkeypatch.setattr(ipywidgets.Widget, "open", lambda widget: (opened.append(widget), open_widget(widget)))
    panel, screen = open_panel()
    shown = screen.text()
    order = [
        "What do you want to train?",
        "Your data",
        "The model",
        "LoRA",
        "What trains",
        "Precision",
        "Gradient chec",
    ]
    assert sorted(order, key=shown.index) == order and "the forecast is for a free Colab T4" in shown
    assert not any(term in shown for term in ("glob", "last:N", "fp16-true", "int12", "a share", "→", "Device"))
    assert len(opened) < 170  # Each one slows a reload of the page.
    screen.part("subject").value = Kind.TEXT
    screen.part("method").value = True
    screen.set("max_hours", "4 min")
    assert panel.recipe == Recipe("smollm2-360m", lora=16, max_hours=4 / 60)
    _, another = open_panel(panel.recipe)
    assert another.part("set-max_hours").children[2].value == "4 min" and another.part("method").value


@pytest.mark.usefixtures("before_any_answer")
def test_another_model_of_the_same_family_keeps_the_options(open_panel, tiny):
    panel, screen = open_panel(recipe := Recipe("smollm2-135m", train="mlp", options={"max_tokens": 256}))
    screen.part("set-model").children[1].value = "other…"
    assert panel.recipe == recipe
    screen.set("model", tiny("language").model)
    assert panel.recipe == recipe.replace(model=tiny("language").model)


@pytest.mark.usefixtures("before_any_answer")
def test_a_recipe_survives_the_widgets_and_a_file(open_panel):
    panel, screen = open_panel(AWKWARD)
    assert panel.recipe == AWKWARD
    assert "<b>" not in screen.part("code").value
    screen.press("Save")
    screen.set("model", "whisper-base")
    assert (panel.recipe.options, panel.recipe.train) == ({}, "all")
    screen.press("Load")
    assert panel.recipe == AWKWARD == Recipe.load("recipe.yaml")


@pytest.mark.usefixtures("before_any_answer")
@pytest.mark.parametrize("theirs", ["Two eggs.", "model: whisper-base  # It took a week to find this.\n"])
def test_save_overwrites_only_what_the_panel_saved_or_loaded(open_panel, theirs):
    _, screen = open_panel()
    screen.press("Save, load")
    for steps in (5, 6):
        screen.set("steps", str(steps))
        screen.press("Save")
        assert Recipe.load("recipe.yaml").steps == steps
    Path("recipe.yaml").write_text(theirs)
    screen.press("Save")
    assert "Choose another name" in screen.text("filed") and Path("recipe.yaml").read_text() == theirs
    screen.press("Load")
    screen.set("steps", "7")
    screen.press("Save")
    if theirs.startswith("model"):
        assert Recipe.load("recipe.yaml") == Recipe("whisper-base", steps=7)
        assert Path("recipe-before-1.yaml").read_text() == theirs
    else:
        assert "Choose another name" in screen.text("filed") and Path("recipe.yaml").read_text() == theirs
    screen.part("recipe-file").value = " "
    screen.press("Save")
    assert screen.text("filed") == "Type the name of a file, such as recipe.yaml."
    screen.part("recipe-file").value = "no/such/folder.yaml"
    screen.press("Save")
    assert "Nothing can be written" in screen.text("filed")


@pytest.mark.usefixtures("before_any_answer")
def test_several_data_sets_survive_the_widgets(open_panel):
    for data in (("a.csv", "b, c.csv"), {"a.csv": 3, "b.csv": 1}):
        panel, screen = open_panel(recipe := Recipe("smollm2-135m", data=data))
        assert (panel.recipe, panel.out) == (recipe, "runs/smollm2-135m") and "Working out" in screen.text("verdict")


def test_the_python_and_the_command_give_the_same_run(monkeypatch):
    calls = []
    monkeypatch.setattr(nbmem, "train", lambda recipe, out: calls.append((recipe, out)))
    exec(as_python(AWKWARD, "my runs/1"), {})
    arguments = cli._parse(shlex.split(as_command(AWKWARD, "my runs/1"))[1:])
    read_options = catalog.find(AWKWARD.model)[0].read_options
    for recipe, out in (calls[0], (cli._recipe(arguments), arguments.out)):
        assert (recipe.replace(options={}), out) == (AWKWARD.replace(options={}), "my runs/1")
        assert read_options(recipe.options) == read_options(AWKWARD.options)


@pytest.mark.usefixtures("before_any_answer")
@pytest.mark.parametrize(
    ("setting", "text", "said"),
    [
        ("batch_size", "<i>many</i>", "“Batch size” cannot be '<i>many</i>'"),
        ("model", "wisper-tiny", "Did you mean whisper-tiny?"),
        ("language", "Klingon", "“Language” cannot be"),
        ("lr", "0.5", "“Learning rate” at 0.5 would ruin the model"),
        ("precision", "bf16-mixed", "Use “Precision” at fp16-mixed"),
    ],
)
def test_a_mistake_is_named_until_it_is_put_right(open_panel, setting, text, said):
    _, screen = open_panel()
    screen.part("hardware").value = "t4"
    screen.set(setting, text)
    assert said in screen.text("verdict")
    screen.set(setting, "auto" if setting == "precision" else "")
    assert "Working out" in screen.text("verdict")


def test_on_colab_no_thread_touches_a_widget(open_panel, tiny, monkeypatch):
    recipe, threads, notify = tiny("whisper"), set(), ipywidgets.Widget.notify_change
    monkeypatch.setattr(
        ipywidgets.Widget, "notify_change", lambda *args: (threads.add(threading.current_thread()), notify(*args))
    )
    earlier = set(threading.enumerate())
    _, screen = open_panel(recipe)
    screen.set("train", "decoder")
    assert "It fits" in screen.text("verdict") and "20 examples" in screen.text("data")
    assert threads == {threading.main_thread()} and set(threading.enumerate()) <= earlier
    assert "To train, run the next cell" in screen.text()
    assert not {"Start", "Stop"} & {button.description for button in screen.buttons()}


@pytest.mark.usefixtures("before_any_answer")
def test_on_kaggle_the_panel_starts_and_offers_no_drive(kaggle):
    labels = {button.description for button in Screen(nbmem.panel()._widget).buttons()}
    assert "Start" in labels and not any("Drive" in label for label in labels)


def test_a_forecast_fades_is_replaced_and_is_remembered(open_panel, tiny, monkeypatch):
    _, screen = open_panel(tiny("whisper"))
    assert re.search(r"Full [\d.]+ .iB .* LoRA [\d.]+ .iB", screen.text("costs"))
    first, shown = screen.text("verdict"), []
    assert "now adamw" in screen.text("set-optimizer")
    screen.part("verdict").observe(lambda _: shown.append(screen.text("verdict")), "value")
    screen.set("optimizer", "adafactor")
    assert "before this change" in shown[0] and "It fits" not in shown[0]
    assert "It fits" in shown[-1] and shown[-1] != first
    monkeypatch.delattr(launch, "ask_forecaster")
    screen.set("optimizer", "auto")
    assert screen.text("verdict") == first


def test_the_data_is_listed_again_only_when_that_could_change_it(open_panel, tiny, tmp_path, monkeypatch):
    recipe, readings, read_sides = tiny("whisper"), [], data_view.read_sides
    monkeypatch.setattr(data_view, "read_sides", lambda recipe: readings.append(recipe) or read_sides(recipe))
    folder = shutil.copytree(recipe.data, tmp_path / "clips")
    _, screen = open_panel(recipe.replace(data=folder, steps="auto"))
    screen.set("lr", "0.002")
    assert len(readings) == 1 and "over 18 examples" in screen.text("details")
    (folder / "metadata.csv").write_text("".join((folder / "metadata.csv").read_text().splitlines(True)[:11]))
    screen.set("lr", "0.003")
    assert len(readings) == 2 and "10 examples" in screen.text("data") and "over 18" not in screen.text("details")
    monkeypatch.setattr(ForecastView, "_work", lambda *_: None)
    screen.set("model", "whisper-base")
    assert len(readings) == 2
    screen.set("encoding", "gbk")
    assert len(readings) == 3


def test_make_it_fit_changes_only_what_it_must(open_panel, tiny):
    recipe = tiny("whisper").replace(batch_size=16, micro_batch_size=16, checkpointing="off", optimizer="adafactor")
    recipe = recipe.replace(precision="fp32", offload="off")
    tight = recipe.replace(gpu_memory=int(0.7 * nbmem.estimate(recipe).peak_bytes))
    panel, screen = open_panel(tight)
    screen.part("hardware").value = "here"
    assert "does not fit" in screen.text("verdict")
    screen.press("Make it fit")
    assert "It fits" in screen.text("verdict")
    changed = [name for name in SETTINGS if getattr(panel.recipe, name) != getattr(tight, name)]
    assert changed in (["micro_batch_size"], ["checkpointing"])
    assert f"Changed “{SETTINGS[changed[0]].labelled(changed[0])}”" in screen.text("fit")


def test_each_saving_is_what_the_bar_then_shows(open_panel, tiny):
    panel, screen = open_panel(tiny("whisper"))
    screen.part("hardware").value = "cpu"
    before = nbmem.estimate(panel.recipe, "cpu")
    screen.press("What would save memory?")
    offers = {text_of(one.children[0].value): one.children[1] for one in screen.part("savings").children}
    assert any("adafactor" in text for text in offers)
    (promise,) = (text for text in offers if "Offload" in text)
    offers[promise].click()
    after = nbmem.estimate(panel.recipe, "cpu")
    saved_bytes = before.peak_bytes + before.overhead_bytes - after.peak_bytes - after.overhead_bytes
    assert saved_bytes > 0 and promise.endswith(format_bytes(saved_bytes))
    assert "Offloaded to" in screen.text("verdict") and format_bytes(after.offloaded_bytes) in screen.text("verdict")


def test_a_batch_larger_than_the_data_is_named_without_a_forecast(open_panel, tiny, monkeypatch):
    monkeypatch.delattr(launch, "ask_forecaster")
    _, screen = open_panel(tiny("whisper").replace(batch_size=100_000))
    assert screen.text("verdict").startswith("“Batch size” at 100000 is more than the 20 examples")


def test_the_preview_names_each_skipped_file_and_keeps_text_as_text(open_panel, tiny, tmp_path):
    recipe, folder = tiny("whisper"), tmp_path / "clips"
    shutil.copytree(recipe.data, folder)
    (folder / "<i>.wav").write_text("no sound")
    rows = ["press-000.wav,<b>$x$", "press-001.wav,two", "press-002.wav,six", "<i>.wav,one", "gone.wav,two"]
    (folder / "metadata.csv").write_text("\n".join(["file_name,transcription", *rows]))
    _, screen = open_panel(recipe.replace(data=folder))
    skipped = read_data(recipe.replace(data=folder))[0].skipped
    assert {"<i>.wav", "gone.wav"} <= {Path(one.file).name for one in skipped}
    assert all(f"{Path(one.file).name} {one.reason}" in screen.text("data") for one in skipped)
    markup = screen.part("data").value
    assert "&lt;b&gt;$x$" in markup and "<i>" not in markup and "data:audio/" in markup

    screen.set("data", "nowhere")
    assert "nowhere" in screen.text("data") and "cannot be used yet" in screen.text("verdict")
    assert "GPU memory" in screen.text("verdict") and "nbmem-good" not in screen.part("verdict").value


@pytest.mark.parametrize("name", catalog.families())
def test_every_option_that_a_family_reads_its_data_by_is_declared_so(name, tiny):
    """Or the panel would keep a listing that the option has outdated."""
    family, recipe, used = catalog.families()[name], tiny(name), set()

    class Watched(dict):
        def __getitem__(self, key):
            used.add(key)
            return super().__getitem__(key)

        def get(self, key, default=None):
            return self[key] if key in self else default  # noqa: SIM401

    assert family.read_data(recipe.data, Watched(vars(recipe) | family.read_options(recipe.options))).examples
    assert used <= {*settings_with(Trait.DATA), *settings_with(Trait.DATA, family.options)}


def test_the_preview_says_which_columns_were_used(open_panel, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ForecastView, "_work", lambda *_: None)
    folder = shutil.copytree(tiny("whisper").data, tmp_path / "clips")
    (folder / "metadata.csv").write_text("file_name,transcription,<u>mood\npress-000.wav,one,glad\n")
    _, screen = open_panel(Recipe(data=folder, columns="<u>mood=ignore"))
    assert all(name in screen.text("data") for name in ("file_name", "transcription", "<u>mood"))


def test_a_question_about_the_data_is_offered_as_a_choice(open_panel, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ForecastView, "_work", lambda *_: None)
    folder = shutil.copytree(tiny("whisper").data, tmp_path / "clips")
    for clip in sorted(folder.glob("*.wav"))[:10]:
        clip.write_text("no sound")
    panel, screen = open_panel(Recipe(data=folder))
    assert "10 of the 20 examples cannot be used" in screen.text("data")
    assert "Train on the other 10" in screen.text("choices")
    screen.press("Choose")
    assert panel.recipe.max_skipped == 1
    assert "cannot be used" not in screen.text("data") and not screen.text("choices")


def test_names_that_are_not_utf8_reach_the_page_escaped_and_the_run_unchanged(open_panel, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ForecastView, "_work", lambda *_: None)
    name = os.fsdecode(b"caf\xe9")
    model, folder = shutil.copytree(tiny("whisper").model, tmp_path / name), tmp_path / f"{name}-clips"
    folder.mkdir()
    shutil.copy(Path(tiny("whisper").data, "press-000.wav"), folder / f"{name}.wav")
    (folder / f"{name}.txt").write_text("one")
    (folder / f"{name}-mute.wav").write_text("no sound")
    panel, screen = open_panel(recipe := Recipe(model, data=folder))
    assert (panel.recipe, panel.out) == (recipe, f"runs/{name}")
    assert "1 skipped" in screen.text("data") and "data:audio/" in screen.part("data").value
    for widget in walk(screen.root):
        json.dumps(widget.get_state(), ensure_ascii=False).encode()  # Raises for what no page could be sent.


def test_nothing_is_forecast_while_a_run_trains(open_panel, tiny, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        monkeypatch.setitem(workers, Path("elsewhere"), worker)
        _, screen = open_panel(tiny("whisper"))
        assert "put off" in screen.text("verdict")
    screen.press("Check again")
    assert "It fits" in screen.text("verdict")


def test_a_withdrawn_forecast_ends_unanswered_and_the_next_is_answered(tiny):
    with ThreadPoolExecutor() as pool:
        obsolete = pool.submit(nbmem.estimate, Recipe("whisper-large-v3"), hardware="t4")
        while not wait([obsolete], timeout=0.1).done:
            client.forecaster.withdraw()
    assert "withdrawn" in str(obsolete.exception()) and nbmem.estimate(tiny("whisper")).fits
