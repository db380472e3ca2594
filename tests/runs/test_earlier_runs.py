"""A run is a valid `model`: the next run starts from its result, and remembers where that came from."""

import json

import pytest

from nbmem import InputError, Recipe
from nbmem.api.model_card import model_card
from nbmem.models.family import load_family
from nbmem.runs.base_pin import BasePin
from nbmem.runs.folder import Export


def test_a_run_starts_from_the_result_of_another_and_keeps_the_lineage(small, start, tmp_path):
    recipe = small.replace(validation_data=small.data)
    first = start(recipe, tmp_path / "first")
    second = start(recipe.replace(model=first), tmp_path / "second")
    third = start(recipe.replace(model=tmp_path / "second"), tmp_path / "third")
    assert second.before["loss"] == pytest.approx(first.after["loss"]) != first.before["loss"]
    assert third.before["loss"] == pytest.approx(second.after["loss"])

    original = BasePin.of_export(first.model).title
    pin = BasePin.of_export(third.model)
    assert (pin.title, pin.ancestors) == ("second", ["first", original])
    card = model_card(third, "me/third")
    assert f"trained from `first`, and that from `{original}`" in card and str(tmp_path) not in card
    assert start(recipe.replace(model=first), tmp_path / "second").status == "finished"


def test_a_run_without_its_latest_result_is_refused_with_the_way_to_get_one(small, start, tmp_path):
    start(small, tmp_path / "first")
    stopped = start(small.replace(steps=8), tmp_path / "first", stop_after=6)
    with pytest.raises(InputError, match=r"nbmem export .*first"):
        start(small.replace(model=stopped), tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_a_recipe_finds_the_run_beside_it_and_never_takes_one_for_a_catalog_name(small, start, tmp_path):
    start(small, tmp_path / "runs/first")
    start(small, tmp_path / "whisper-tiny")
    for written, meant in [("runs/first", str(tmp_path / "runs/first")), ("whisper-tiny", "whisper-tiny")]:
        (tmp_path / "recipe.yaml").write_text(f"model: {written}")
        assert Recipe.load(tmp_path / "recipe.yaml").model == meant


def test_a_run_keeps_its_weights_and_its_catalog_models_learning_rate(small, start, tmp_path):
    first = start(small, tmp_path / "first")
    with pytest.raises(InputError, match="would drop all"):
        start(small.replace(model=first, random_weights=True), tmp_path / "second")
    record = first.model / Export.NAME
    values = json.loads(record.read_text())
    record.write_text(json.dumps(values | {"base": values["base"] | {"root": "openai/whisper-tiny"}}))
    recipes = small, small.replace(model=first), Recipe("whisper-tiny")
    own, inherited, listed = (load_family(recipe).default_lr(recipe) for recipe in recipes)
    assert own != inherited == listed
