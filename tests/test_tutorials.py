"""What the demo and the tutorials write, among the user's own files."""

import json
import shutil
from pathlib import Path

import pytest

from nbmem import InputError, Recipe, public_data, tutorials
from nbmem.api import client
from nbmem.demo import demo_recipe
from nbmem.models.reading import read_data
from nbmem.tutorials.packing import write_self_contained


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_demo_leaves_a_folder_of_the_users_alone(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/metadata.csv").write_text("mine")
    theirs, recipe = contents(tmp_path), demo_recipe(tmp_path)
    assert (recipe.data, recipe.validation_data) == (str(tmp_path / "train-2"), str(tmp_path / "test"))
    assert contents(tmp_path / "train") == theirs and demo_recipe(tmp_path) == recipe
    assert sorted(one.name for one in tmp_path.iterdir()) == ["test", "train", "train-2"]


def test_real_data_is_fetched_once_and_keeps_the_users_edits(tmp_path, mirror, monkeypatch, capsys):
    folder = Path(tutorials.real_data("digits", tmp_path))
    assert len(read_data(Recipe(data=folder))[0].examples) == 150 and "CC BY-SA" in capsys.readouterr().out
    (folder / "metadata.csv").write_text("edited")
    (folder / "mine.wav").write_text("added")
    before = contents(tmp_path)
    monkeypatch.setenv(public_data.MIRROR, (tmp_path / "gone").as_uri())
    assert tutorials.real_data("digits", tmp_path) == str(folder) and contents(tmp_path) == before


def test_data_that_cannot_be_fetched_names_its_address_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv(public_data.MIRROR, (tmp_path / "gone").as_uri())
    with pytest.raises(InputError, match=r"devset\.csv could not be fetched.*Check the connection"):
        tutorials.real_data("restaurants", tmp_path)
    assert not contents(tmp_path)


def test_a_tiny_model_takes_no_folder_of_the_users(tiny, tmp_path, monkeypatch):
    def ask(job, family, folder):
        shutil.copytree(Path(tiny(family).model).parent, folder, dirs_exist_ok=True)
        return tiny(family).replace(model=folder / "model", data=folder / "data").to_dict()

    monkeypatch.setattr(client.forecaster, "ask", ask)  # The notebooks' tests ask the real worker.
    (tmp_path / "whisper").mkdir()
    (tmp_path / "whisper/notes.txt").write_text("mine")
    theirs = contents(tmp_path)
    first, second = (tutorials.for_this_machine(Recipe("whisper-small"), tmp_path) for _ in range(2))
    assert first == second and contents(tmp_path / "whisper") == theirs
    assert Path(first.model, "config.json").exists() and first.data == str(tmp_path / "whisper-2/data")


def test_a_self_contained_notebook_overwrites_neither_a_file_nor_a_wheel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("link.ipynb").symlink_to("unplugged/mine.ipynb")
    (theirs := Path("nbmem-0.1.0-py3-none-any.whl")).write_text("mine")
    for taken in (Path("link.ipynb"), theirs):
        with pytest.raises(InputError, match="exists already"):
            write_self_contained("wenet", taken)
    exec(json.loads(write_self_contained("wenet", Path("new.ipynb")).read_bytes())["cells"][1]["source"], {})
    assert theirs.read_text() == "mine" and len(list(Path().glob("nbmem-*.whl"))) == 2
