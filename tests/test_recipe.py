import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmem import InputError, Recipe
from nbmem.settings import as_mapping


def test_yaml_words_are_read_by_field(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("checkpointing: off\nlr: 1e-5\nstep_in_backward: no\ndata: 007\noptions:\n  language: no\n")
    recipe = Recipe.load(path)
    assert (recipe.checkpointing, recipe.lr, recipe.step_in_backward) == ("off", 1e-5, False)
    assert (recipe.data, recipe.options) == ("007", {"language": "no"})


@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(
    data=st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1) | st.sampled_from(["null", "~", "off"]),
    lr=st.floats(1e-9, 1),
    checkpointing=st.sampled_from(["auto", "off", "deep", 0.25]),
    step_in_backward=st.sampled_from(["auto", True, False]),
)
def test_a_saved_recipe_loads_equal(tmp_path_factory, **values):
    path = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    Recipe(**values).save(path)
    assert Recipe.load(path) == Recipe(**values)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"batchsize": 4}, "Did you mean batch_size"),
        ({"language": "sw"}, "options="),
        ({"precision": "fp16"}, "Did you mean fp16-"),
        ({"batch_size": 0}, "a whole number from 1 up"),
        ({"lr": "nan"}, "a number above 0"),
        ({"gpu_memory": 6}, "6GiB"),
        ({"steps": 5, "epochs": 1}, "Keep one"),
        ({"step_in_backward": True, "clipping": "global"}, "`clipping=previous`"),
        ({"batch_size": 2, "micro_batch_size": 4}, "Lower `micro_batch_size`"),
        ({"learning_rate": 1e-4}, "Did you mean lr"),
        ({"columns": "frage"}, "pairs such as"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(values, message):
    with pytest.raises(InputError, match=message):
        Recipe(**values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: " + "[" * 5000 + "]" * 5000, "nested more deeply"),
        ("self: 1", "no setting called self"),
        ("null: 1", "not the name"),
        ("options: {~: 1}", "not the name"),
        ("? [a]\n: 1", "not valid YAML"),
        ("options:\n a: &a [x, x]\n b: [*a, *a]", "an alias"),
        ("options: &a {b: *a}", "an alias"),
        ("encoding: base64", "text encoding"),
        ("lr: 1\nlr: 2", "set twice"),
        ("- a", "should hold lines"),
        ("a: [", "not valid YAML"),
        ("version: 3", "newer"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.load(tmp_path / "recipe.yaml")


def test_an_alias_of_a_plain_value_and_an_options_list_are_read(tmp_path):
    (tmp_path / "recipe.yaml").write_text("data: &d clips\nvalidation_data: *d\noptions:\n  sample_prompts: [a, b]\n")
    recipe = Recipe.load(tmp_path / "recipe.yaml")
    assert (recipe.validation_data, recipe.options) == ("clips", {"sample_prompts": ["a", "b"]})


def test_columns_are_read_from_text_a_list_or_a_mapping():
    forms = "Frage, kurz = prompt, antwort=answer", ["Frage, kurz=prompt", "antwort=answer"]
    for form in (*forms, {"Frage, kurz": "prompt", "antwort": "answer"}):
        assert as_mapping(Recipe(columns=form).columns) == {"Frage, kurz": "prompt", "antwort": "answer"}


def test_a_decided_recipe_has_exact_values_and_keeps_what_was_asked():
    decided = Recipe(step_in_backward=True, batch_size=5, gpus=2).decided()
    assert [name for name, value in decided.to_dict().items() if value == "auto"] == ["objective"]
    assert (decided.step_in_backward, decided.clipping, decided.micro_batch_size) == (True, "previous", 3)
    assert Recipe(clipping="off").decided().max_grad_norm == "auto"
