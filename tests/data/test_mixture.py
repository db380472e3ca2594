"""Several data sets: as a recipe states them, as they are split, and as training meets them."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from nbmem import InputError, Recipe, cli, data_sets
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.loader import Schedule


def write_sets(folder, **sizes):
    """Write a train.jsonl of so many rows into a folder of each name, and return the files."""
    files = []
    for name, size in sizes.items():
        (folder / name).mkdir(parents=True)
        rows = [json.dumps({"prompt": f"{name} {number}", "answer": name}) for number in range(size)]
        files.append(folder / name / "train.jsonl")
        files[-1].write_text("\n".join(rows))
    return files


def set_of(example):
    return Path(example.file).parent.name


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ([Path("a.csv"), "b"], ("a.csv", "b")),
        ({Path("a.csv"): 3, "b": "0.5"}, {"a.csv": 3.0, "b": 0.5}),
        (["year=2023", "year=2024"], ("year=2023", "year=2024")),
        ("{a.csv: 3, owner/b: 1}", {"a.csv": 3.0, "owner/b": 1.0}),
        ("[a.csv, 2024]", ("a.csv", "2024")),
        (["year=2024"], "year=2024"),
        ({"a.csv": 2}, "a.csv"),
        ("[old] a, b.csv", "[old] a, b.csv"),
    ],
)
def test_every_form_is_read_and_written_again(given, read, tmp_path):
    recipe = Recipe(data=given)
    assert recipe.data == read
    recipe.save(tmp_path / "recipe.yaml")
    assert Recipe.load(tmp_path / "recipe.yaml") == recipe == Recipe(data=data_sets.as_text(read))
    assert hash(Recipe(**json.loads(json.dumps(recipe.to_dict())))) == hash(recipe)


@pytest.mark.parametrize("given", [[], ["a", "a"], {"a": 1, "b": 0}, {"a": 1, "b": "much"}, ["a", 3], 7])
def test_a_wrong_value_is_refused(given):
    with pytest.raises(InputError, match="`data` cannot be"):
        Recipe(data=given)


def test_the_paths_follow_a_recipe_file_and_the_flag_repeats(tmp_path, capsys):
    write_sets(tmp_path / "project", a=3, b=4)
    (tmp_path / "project/recipe.yaml").write_text("data:\n  a/train.jsonl: 2\n  b/train.jsonl: 1\n")
    shutil.move(tmp_path / "project", tmp_path / "moved")
    data = Recipe.load(tmp_path / "moved/recipe.yaml").data
    assert data == {str(tmp_path / f"moved/{name}/train.jsonl"): weight for name, weight in (("a", 2), ("b", 1))}
    flags = [word for path, weight in data.items() for word in ("--data", f"{path}={weight}")]
    assert cli._recipe(cli._parse(["data", *flags])).data == data
    assert data_sets.without_folders(data) == {"train.jsonl (1)": 2, "train.jsonl (2)": 1}


@pytest.mark.parametrize("flags", [["a=2", "b"], ["a=2", "a=1"], ["a=2", "b=0"]])
def test_wrong_weights_in_flags_are_refused(flags):
    with pytest.raises(InputError, match="weight"):
        cli._recipe(cli._parse(["data", *(f"--data={one}" for one in flags)]))


def test_a_list_joins_its_sets_and_holds_out_some_of_each(tmp_path):
    files = write_sets(tmp_path, a=100, b=20)
    with files[1].open("a") as file:  # It also repeats all of the first.
        file.write("\n" + files[0].read_text())
    data = Dataset.read(Recipe("smollm2-135m", data=files))
    assert set(map(set_of, data.validation)) == set(map(set_of, data.training)) == {"a", "b"}
    assert not {one.text for one in data.training} & {one.text for one in data.validation}
    assert len({one.text for one in data.training + data.validation}) == 120


def test_weights_are_shares_and_a_large_set_is_met_in_turns(tiny, tmp_path):
    mine, large, small = write_sets(tmp_path, mine=60, large=200, small=3)
    recipe = tiny("language").replace(data={mine: 4, large: 1, small: 1}, batch_size=4).decided()
    family = load_family(recipe)
    data = Dataset.read(recipe).preprocessed(family)
    schedule = Schedule(family, data.training, recipe, data.mixture)
    sizes = Counter(map(set_of, data.training))
    assert schedule.steps_per_epoch == pytest.approx(sizes["mine"] * 6 / 4 / 4, abs=1)

    met = [example for step in range(1, 20 * schedule.steps_per_epoch + 1) for example in schedule.examples(step)]
    shares = {name: count / len(met) for name, count in Counter(map(set_of, met)).items()}
    assert shares == pytest.approx({"mine": 4 / 6, "large": 1 / 6, "small": 1 / 6}, abs=0.01)
    assert {one.text for one in met} == {one.text for one in data.training}
    other_weights = Dataset.read(recipe.replace(data={mine: 4, large: 2, small: 1})).preprocessed(family)
    assert other_weights.fingerprint() != data.fingerprint()
