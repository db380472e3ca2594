"""A run keeps to the base that it began from: on the Hub, in a folder, and on another machine."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbmem
from nbmem import InputError, Recipe, hardware, places
from nbmem.models import catalog, file_digests
from nbmem.models.family import load_family
from nbmem.models.source import Source, Usage
from nbmem.runs.base_pin import BasePin
from nbmem.worker import jobs

pytest_plugins = ["tests.models.moving_hub"]
HUB_ID = "owner/llama"
WEIGHTS = "model.safetensors"
FP32, FP16 = "unet/model.safetensors", "unet/model.fp16.safetensors"
NEEDS_THE_BASE = [{"lora": 2}, {"train": "last:1"}]


@pytest.fixture
def recipe(tiny, tmp_path):
    """The tiny language model, in a folder that the test may change."""
    base = shutil.copytree(tiny("language").model, tmp_path / "base")
    return tiny("language").replace(model=str(base), sample_share=0)


def change_one_weight(folder):
    file = Path(folder, WEIGHTS)
    weights = load_file(file)
    weights["model.layers.0.mlp.up_proj.weight"][3, 3] += 1
    save_file(weights, file, {"format": "pt"})


def assert_same_weights(first, second):
    torch.testing.assert_close(load_file(Path(first, WEIGHTS)), load_file(Path(second, WEIGHTS)), rtol=0, atol=0)


def at_step_2(out):
    return lambda: nbmem.Run(out).steps == 2


def folder_of(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return home


# On the Hub.


@pytest.mark.parametrize("settings", NEEDS_THE_BASE, ids=str)
def test_a_main_that_moves_changes_no_resume_export_or_merge(recipe, moving_hub, train_here, tmp_path, settings):
    commit = moving_hub.push(HUB_ID, recipe.model)
    asked = recipe.replace(model=HUB_ID, **settings)
    undisturbed = train_here(asked)
    assert train_here(asked, tmp_path / "run", should_stop=at_step_2(tmp_path / "run")).steps == 2
    change_one_weight(recipe.model)
    moving_hub.push(HUB_ID, recipe.model)

    moving_hub.move_to_another_machine()
    moving_hub.requests.clear()
    run = train_here(asked, tmp_path / "run")
    assert run.losses == undisturbed.losses
    assert_same_weights(run.model, undisturbed.model)
    assert BasePin.of_export(run.model).commit == commit

    moving_hub.move_to_another_machine()
    small = jobs.export(run.folder, str(tmp_path / "small"), "last", "lora" if "lora" in settings else "trained")
    moving_hub.move_to_another_machine()
    assert_same_weights(jobs.merge(Recipe(HUB_ID), small, str(tmp_path / "merged"), "model"), undisturbed.model)
    assert {revision for _, revision, name in moving_hub.requests if name == WEIGHTS} == {commit}

    for other in (f"{HUB_ID}@main", recipe.model):
        with pytest.raises(InputError, match=f"not the base that small was trained from, which was {HUB_ID}@{commit}"):
            jobs.merge(Recipe(other), small, str(tmp_path / "wrong"), "model")


def test_a_delta_finds_its_commit_and_a_new_run_the_newest(recipe, moving_hub, train_here, tmp_path):
    moving_hub.push(HUB_ID, recipe.model)
    asked = recipe.replace(model=HUB_ID, steps=1)
    first = train_here(asked)
    delta = jobs.export(first.folder, str(tmp_path / "delta"), "last", "delta")
    before = jobs.merge(asked, delta, str(tmp_path / "before"), "model")
    change_one_weight(recipe.model)
    newest = moving_hub.push(HUB_ID, recipe.model)

    assert BasePin.of_export(train_here(asked).model).commit == newest
    moving_hub.move_to_another_machine()
    assert_same_weights(jobs.merge(asked, delta, str(tmp_path / "after"), "model"), before)


def test_a_lookup_after_a_new_commit_hides_nothing(moving_hub, tmp_path):
    moving_hub.push(HUB_ID, folder_of(tmp_path / "first", {"tokenizer.json": "first", "late.json": "first"}))
    Source(HUB_ID, HUB_ID).fetch("tokenizer.json")
    moving_hub.push(HUB_ID, folder_of(tmp_path / "second", {"tokenizer.json": "second", "late.json": "second"}))
    assert Source(HUB_ID, HUB_ID).fetch("tokenizer.model") is None
    source = Source(HUB_ID, HUB_ID)
    assert source.local("tokenizer.json").read_text() == source.fetch("late.json").read_text() == "first"


@pytest.mark.parametrize(("cached_then", "cached_now", "used"), [(FP32, FP16, FP32), (None, FP32, FP16)])
def test_the_variant_is_the_runs_and_not_the_caches(moving_hub, tmp_path, cached_then, cached_now, used):
    moving_hub.push(HUB_ID, folder_of(tmp_path / "sd", {"config.json": "{}", FP32: FP32, FP16: FP16}))
    source = Source(HUB_ID, HUB_ID)
    source.fetch(cached_then or "config.json")
    stored = json.dumps(source.pin().to_dict())
    assert source.weight_files(FP16, FP32)[0].read_text() == used

    moving_hub.move_to_another_machine()
    Source(HUB_ID, HUB_ID).fetch(cached_now)
    later = Source(HUB_ID, HUB_ID, usage=Usage(BasePin.from_dict(json.loads(stored))))
    assert later.weight_files(FP16, FP32)[0].read_text() == used


def test_a_second_repository_is_pinned_too(moving_hub, tmp_path):
    moving_hub.push("owner/vocoder", folder_of(tmp_path / "first", {"config.yaml": "a: 1", "weights.bin": "first"}))
    source = Source("mine", folder=tmp_path)
    source.secondary("owner/vocoder").fetch("config.yaml")
    pin = source.pin()
    moving_hub.push("owner/vocoder", folder_of(tmp_path / "second", {"weights.bin": "second"}))
    moving_hub.move_to_another_machine()
    later = Source("mine", folder=tmp_path, usage=Usage(pin))
    assert later.secondary("owner/vocoder").fetch("weights.bin").read_text() == "first"


def test_a_revision_names_a_commit_or_a_tag(recipe, moving_hub):
    first = moving_hub.push(HUB_ID, recipe.model, tag="v1")
    second = moving_hub.push(HUB_ID, recipe.model)
    for suffix, commit in (("@v1", first), (f"@{first}", first), ("@main", second), ("", second)):
        assert load_family(Recipe(HUB_ID + suffix)).pin().commit == commit
    with pytest.raises(InputError, match=f"{HUB_ID} has no revision v2"):
        catalog.find(f"{HUB_ID}@v2")
    with pytest.raises(InputError, match="only a model on the Hub has revisions"):
        catalog.find(f"{recipe.model}@v1")

    pin = load_family(Recipe(HUB_ID)).pin()
    assert catalog.find(f"{HUB_ID}@{second}", pin=pin)[1].commit == second
    for other in (f"{HUB_ID}@v1", f"{HUB_ID}@{first}", "smollm2-135m"):
        with pytest.raises(InputError, match=f"is not the base that this run began from, which was {HUB_ID}@{second}"):
            catalog.find(other, pin=pin)


def test_a_catalog_name_needs_no_network_with_a_revision_or_without(moving_hub):
    for name in ("whisper-tiny", "whisper-tiny@v1", "openai/whisper-tiny@" + "a" * 40):
        family = load_family(Recipe(name))
        assert family.source.name == "whisper-tiny" and family.model.network().build()
    assert family.source.commit == "a" * 40 and not moving_hub.requests


def test_an_export_names_the_published_model_that_it_descends_from(recipe, moving_hub, train_here):
    _, entry = catalog.look_up("smollm2-135m")
    moving_hub.push(entry.hub_id, recipe.model)
    load_family(Recipe(entry.name)).source.fetch("config.json")  # The tiny one, in place of the catalog's.
    first = train_here(recipe.replace(model=entry.name, steps=1))
    second = train_here(recipe.replace(model=str(first.model), steps=1))
    moving_hub.push("me/tuned", second.model)
    for pin in (BasePin.of_export(second.model), load_family(Recipe("me/tuned")).pin()):
        assert (pin.root, pin.licence) == (entry.hub_id, entry.licence)
    assert str(first.folder) not in (second.model / "nbmem.json").read_text()


# In a folder.


@pytest.mark.parametrize("settings", NEEDS_THE_BASE, ids=str)
def test_a_changed_folder_is_refused_and_a_moved_one_is_not(recipe, train_here, tmp_path, settings):
    run = train_here(recipe.replace(**settings), tmp_path / "run")
    moved = shutil.copytree(recipe.model, tmp_path / "moved")
    change_one_weight(recipe.model)
    refusal = f"is not the base that this run began from, which was base: .*{WEIGHTS} has other content"
    with pytest.raises(InputError, match=refusal):
        jobs.export(run.folder, None, "result", "model")
    with pytest.raises(InputError, match=refusal):
        jobs.sample(run.folder, ["Hi"], hardware.this_cpu())
    with pytest.raises(InputError, match=refusal):
        train_here(recipe.replace(**settings, steps=6), run.folder)
    assert train_here(recipe.replace(**settings, steps=6, model=str(moved)), run.folder).steps == 6


def test_a_folder_that_changes_during_the_run_is_not_exported(recipe, train_here):
    def change_the_base():
        if nbmem.Run(out).steps == 2:
            change_one_weight(recipe.model)
        return False

    out = Path(recipe.model).with_name("run")
    with pytest.raises(InputError, match="has other content"):
        train_here(recipe.replace(train="last:1"), out, should_stop=change_the_base)
    assert not (out / "model").exists()


def test_a_full_fine_tune_needs_no_weights_of_its_base(recipe, train_here, tmp_path):
    run = train_here(recipe)
    Path(recipe.model, WEIGHTS).unlink()
    assert train_here(recipe.replace(steps=6), run.folder).steps == 6
    assert_same_weights(jobs.export(run.folder, str(tmp_path / "again"), "result", "model"), run.model)
    with pytest.raises(InputError, match=f"{WEIGHTS} is missing"):
        jobs.export(run.folder, None, "result", "delta")


def test_only_the_files_that_the_model_uses_count(recipe):
    family = load_family(recipe)
    family.task.setup([])
    pin = family.pin()
    Path(recipe.model, "notes.txt").write_text("mine")
    load_family(recipe.replace(lora=2), pin=pin).task.setup([])
    Path(recipe.model, "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(InputError, match=r"chat_template\.jinja has other content"):
        load_family(recipe, pin=pin).task.setup([])


def test_a_single_file_may_be_renamed_but_not_changed(tmp_path):
    source = Source("a", file=folder_of(tmp_path, {"a": "weights", "b": "weights", "c": "Weights"}) / "a")
    source.pin()
    dataclasses.replace(source, file=tmp_path / "b").check_files()
    with pytest.raises(InputError, match="c has other content"):
        dataclasses.replace(source, file=tmp_path / "c").check_files()


def test_a_large_file_is_read_for_its_digest_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr(file_digests, "REMEMBERED_FROM_BYTES", 1)
    file = folder_of(tmp_path, {"weights": "first"}) / "weights"
    first = file_digests.digest_of(file)
    file_digests._digest.cache_clear()  # As in a new process.
    with monkeypatch.context() as patch:
        patch.setattr(file_digests, "sha256", None)
        assert file_digests.digest_of(file) == first
    file.write_text("another")
    assert file_digests.digest_of(file) != first


# Links.


def test_writing_to_an_export_leaves_the_checkpoint_and_the_merged_file(recipe, train_here, tmp_path):
    run = train_here(recipe.replace(steps=1))
    merged = jobs.merge(recipe, str(run.model / WEIGHTS), str(tmp_path / "merged"), "model")
    assert [Path(folder, WEIGHTS).stat().st_nlink for folder in (run.model, merged)] == [1, 1]


def test_a_full_disk_gets_a_read_only_link_to_the_checkpoint(recipe, train_here, tmp_path, monkeypatch):
    run = train_here(recipe.replace(steps=1))
    monkeypatch.setattr(places, "free_bytes", lambda _: 0)
    exported = Path(jobs.export(run.folder, str(tmp_path / "linked"), "last", "model"), WEIGHTS)
    assert exported.samefile(run.folder / "saves/step-000001/weights.safetensors")
    assert exported.stat().st_mode & 0o222 == 0
