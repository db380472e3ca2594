"""A recipe works beside its data, and a run goes on, wherever the project is put."""

import shutil
from pathlib import Path

import pytest

import nbmem
from nbmem import InputError, Recipe, recipe_file
from nbmem.api import launch
from nbmem.models import catalog
from nbmem.recipe import settings_with
from nbmem.runs.folder import RunFolder
from nbmem.runs.stored_plan import asked_recipe
from nbmem.settings import Trait
from nbmem.worker import jobs


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with data in it. The working directory is another."""
    for folder in ("project/clips", "elsewhere"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    return tmp_path / "project"


@pytest.mark.parametrize("data", ["clips", "./clips/", "."])
def test_a_relative_path_is_beside_the_recipe(project, data):
    (project / "recipe.yaml").write_text(f"data: {data}\noptions:\n  prior_data: clips\n  language: clips\n")
    recipe = Recipe.load(project / "recipe.yaml")
    assert recipe.data == str(project / data)
    assert recipe.options == {"prior_data": str(project / "clips"), "language": "clips"}


def test_a_path_that_is_only_in_the_working_directory_is_found_and_one_in_both_is_a_question(project):
    Path("own").mkdir()
    (project / "recipe.yaml").write_text("data: own")
    assert Recipe.load(project / "recipe.yaml").data == "own"
    (project / "own").mkdir()
    with pytest.raises(InputError, match="could be") as asked:
        Recipe.load(project / "recipe.yaml")
    assert list(asked.value.choices) == [str(project / "own"), str(Path("own").absolute())]


def test_a_recipe_that_is_saved_into_another_folder_keeps_its_meaning(project):
    Path("clips").mkdir()
    Recipe(data="clips").save(project / "recipe.yaml")
    assert Recipe.load(project / "recipe.yaml") == Recipe(data="clips")


def test_a_runs_folder_that_is_called_after_its_model_is_not_the_model(project):
    (project / "sdxl").mkdir()
    Recipe("sdxl").save(project / "sdxl/recipe.yaml")
    (project / "recipe.yaml").write_text("model: sdxl")
    assert Recipe.load(project / "recipe.yaml").model == "sdxl"


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_absolute_paths_follow_a_project_that_is_moved_or_copied(project, move):
    (project / "runs/a").mkdir(parents=True)
    Recipe(data=project / "clips", validation_data="/nowhere").save(project / "runs/a/recipe.yaml")
    there = Path(move(project, project.with_name("theirs")))
    assert Recipe.load(there / "runs/a/recipe.yaml") == Recipe(data=there / "clips", validation_data="/nowhere")


def test_a_backup_that_does_not_exist_yet_is_not_taken_for_a_folder_beside_the_recipe(project):
    (project / "recipe.yaml").write_text("data: /gone/clips\nbackup: /unmounted/clips")
    recipe = Recipe.load(project / "recipe.yaml")
    assert (recipe.data, recipe.backup) == (str(project / "clips"), "/unmounted/clips")


def test_a_base_that_is_gone_is_not_taken_for_the_runs_own_export(project):
    run = project / "second"
    (run / "model").mkdir(parents=True)
    (run / "events.jsonl").touch()
    Recipe(project / "first/model").save(run / "recipe.yaml")
    shutil.copytree(run, project / "copy")
    assert Recipe.load(project / "copy/recipe.yaml").model == str(project / "first/model")


def test_every_option_that_names_a_path_follows_the_project():
    assert set(recipe_file.PATH_OPTIONS) == set(settings_with(Trait.PATH, catalog.all_options()))


def test_a_run_goes_on_and_exports_after_its_project_has_moved(tiny, train_here, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(Path(tiny("language").model).parent, old)
    recipe = tiny("language").replace(model=old / "model", data=old / "data", train="last:1")
    undisturbed = train_here(recipe)
    train_here(recipe, old / "runs/a", should_stop=lambda: nbmem.Run(old / "runs/a").steps == 2)
    old.rename(new)

    assert Path(jobs.export(new / "runs/a", str(tmp_path / "early"), "last", "model"), "config.json").exists()
    asked = launch.asked_of(new / "runs/a")
    assert (asked.model, asked.data) == (str(new / "model"), str(new / "data"))
    run = nbmem.resume(new / "runs/a")
    assert run.status == "finished" and run.losses == pytest.approx(undisturbed.losses, rel=1e-5)


def test_a_run_whose_recipe_does_not_say_where_it_was_saved_finds_its_moved_data(project):
    (project / "runs/a").mkdir(parents=True)
    run = RunFolder(project / "runs/a")
    run.recipe.write_text(f"version: 1\ndata: /gone/project/clips\nvalidation_data: {project.parent}/clips\n")
    recipe = asked_recipe(run, run)
    assert (recipe.data, recipe.validation_data) == (str(project / "clips"), f"{project.parent}/clips")


def test_a_models_folder_with_a_catalog_name_is_a_question(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = shutil.copytree(tiny("whisper").model, tmp_path / "whisper-small")
    with pytest.raises(InputError) as raised:
        nbmem.start(tiny("whisper").replace(model="whisper-small"), "run")
    assert [catalog.find(choice)[1].folder for choice in raised.value.choices] == [mine, None]
