import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import nbmem.models
from nbmem import InputError, Recipe
from nbmem.data import text_layouts, text_tables
from nbmem.models import catalog
from nbmem.models.family import write_tiny
from nbmem.models.reading import read_data
from nbmem.recipe import SETTINGS
from nbmem.runs.folder import RunFolder
from nbmem.training import formats
from nbmem.worker import jobs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_every_setting_and_option_is_in_the_manual():
    assert [name for name in SETTINGS if f"`{name}`" not in (ROOT / "docs/recipes.md").read_text()] == []
    pages = "".join(page.read_text() for page in (ROOT / "docs/data.md", *ROOT.glob("docs/models/*.md")))
    assert [name for name in catalog.all_options() if f"`{name}`" not in pages] == []


def test_the_readme_has_a_row_for_each_family_and_the_benchmarks_one_for_each_model():
    named = set(re.findall(r"`([\w.-]+)`", PAGES[0].read_text()))
    assert [name for name, spec in catalog.families().items() if not named & {one.name for one in spec.models}] == []
    listed = set(re.findall(r"\| `(\S+)` \|", (ROOT / "docs/benchmarks.md").read_text()))
    siblings_of_whisper = {name for name in catalog.models() if re.search(r"\.en$|large(-v2)?$", name)}
    assert catalog.models().keys() - siblings_of_whisper - listed == set()


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_dead(page):
    def is_alive(path, anchor):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
        return (
            anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            if anchor
            else target.exists()
        )

    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not is_alive(*link)] == []


@pytest.mark.parametrize(
    ("term", "setting"), [("gradient checkpointing", "checkpointing"), ("gradient accumulation", "micro_batch_size")]
)
def test_the_usual_term_finds_the_setting(term, setting):
    lines = (ROOT / "docs/recipes.md").read_text().lower().splitlines()
    assert any(term in line and f"`{setting}`" in line for line in lines) and term in SETTINGS[setting].help.lower()


@pytest.fixture
def add_examples(tmp_path, monkeypatch):
    """Writes architecture.md's examples as the files that they name, and lets a package find those in its folder."""
    for text in examples_of("architecture.md"):
        file = tmp_path / re.match(r"# (\S+):", text)[1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def add_to(package):
        folder = tmp_path / package.__name__.replace(".", "/")
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])

    return add_to


def test_the_example_of_a_task_is_chosen_for_its_data(add_examples, tiny, train_here, tmp_path):
    (tmp_path / "labels.csv").write_text("prompt,answer\n" + "".join(f"Door {n}?,Shut\n" for n in range(8)))
    add_examples(importlib.import_module("nbmem.models.language"))
    run = train_here(tiny("language").replace(data=tmp_path / "labels.csv", sample_share=0))
    assert RunFolder(run.folder).read_plan()["from_data"]["task"] == "focal"
    assert run.after["loss"] < run.before["loss"]


def test_the_example_of_a_layout_reads_its_table(tmp_path, monkeypatch):
    (row,) = re.findall(r"```text\n(Layout.*),\n```", (ROOT / "docs/architecture.md").read_text())
    (tmp_path / "quiz.csv").write_text("lösung,frage\nParis.,Wo steht der Eiffelturm?\nRom.,Wo steht das Kolosseum?\n")
    recipe = Recipe("smollm2-135m", data=tmp_path / "quiz.csv")
    with pytest.raises(InputError, match="columns"):
        read_data(recipe)
    monkeypatch.setattr(text_tables, "LAYOUTS", (eval(row, vars(text_layouts)), *text_layouts.LAYOUTS))
    listing, _ = read_data(recipe)
    assert [turn.text for turn in listing.examples[0].turns] == ["Wo steht der Eiffelturm?", "Paris."]


def test_the_example_of_a_format_exports(add_examples, tiny, train_here, request):
    add_examples(formats)
    formats.all_formats.cache_clear()
    request.addfinalizer(formats.all_formats.cache_clear)
    run = train_here(tiny("language").replace(sample_share=0))
    exported, model = np.load(jobs.export(run.folder, None, "last", "npz")), load_file(run.model / "model.safetensors")
    assert all(np.array_equal(exported[name], tensor.numpy()) for name, tensor in model.items())


def test_the_example_of_a_family_trains_with_every_saving_and_exports(add_examples, tmp_path, request, train_here):
    add_examples(nbmem.models)
    catalog.families.cache_clear()
    request.addfinalizer(catalog.families.cache_clear)
    (tmp_path / "tiny").mkdir()
    recipe = write_tiny("autoencoder", tmp_path / "tiny")
    lean = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "blocks"}
    plain, saving = train_here(recipe), train_here(recipe.replace(ema=True, **lean))
    assert saving.after["loss"] < saving.before["loss"] and saving.peak_bytes < plain.peak_bytes
    assert load_file(plain.model / "model.safetensors").keys() == load_file(tmp_path / "tiny/model.safetensors").keys()
    assert train_here(recipe.replace(model=plain.model)).before == pytest.approx(plain.after)


@pytest.mark.slow
def test_the_examples_of_an_own_loop_run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    by_hand, with_trainer = examples_of("your-own-model.md")
    exec(by_hand, {})
    forecast, measured = capsys.readouterr().out.splitlines()
    assert "It fits a free Colab T4" in forecast and "measured" in measured
    exec(with_trainer, names := {})
    assert names["trainer"].state.global_step == 4 and names["optimizer"].grad_norm > 0
