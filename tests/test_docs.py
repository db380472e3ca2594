import re
from pathlib import Path

import pytest
from safetensors.torch import load_file

import nbmem.models
from nbmem.models import catalog
from nbmem.models.family import write_tiny
from nbmem.recipe import SETTINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_every_setting_and_option_is_in_the_manual():
    assert [name for name in SETTINGS if f"`{name}`" not in (ROOT / "docs/recipes.md").read_text()] == []
    pages = "".join(page.read_text() for page in ROOT.glob("docs/models/*.md"))
    assert [name for name in catalog.all_options() if f"`{name}`" not in pages] == []


def test_the_readme_lists_every_model_but_whispers_siblings():
    listed = set(re.findall(r"\| `(\S+)` \|", PAGES[0].read_text()))
    assert {name for name in catalog.models() if not re.search(r"\.en$|large(-v2)?$", name)} == listed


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


def test_the_example_of_a_family_trains_with_every_saving_and_exports(tmp_path, monkeypatch, request, train_here):
    for text in examples_of("architecture.md"):
        file = tmp_path / re.match(r"# (\S+):", text)[1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.setattr(nbmem.models, "__path__", [*nbmem.models.__path__, str(tmp_path / "nbmem/models")])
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
