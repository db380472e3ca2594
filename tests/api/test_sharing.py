"""What leaves the run's folder when asked: the model for the hub, trained tensors, and the trackers' logs."""

import dataclasses
import json
import shutil
from importlib.metadata import version

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import nbmem
from nbmem import InputError, RunError, cli
from nbmem.api.model_card import _without_paths, model_card
from nbmem.runs import checkpoints
from nbmem.runs.base_pin import BasePin
from nbmem.runs.folder import Export
from nbmem.worker import jobs
from tests.services import FULL_QUOTA, TOKEN, Repository

pytest_plugins = ["tests.services"]


@pytest.fixture(scope="module")
def finished_runs():
    """Holds one finished run for all the tests of uploads."""
    return []


@pytest.fixture
def run(finished_runs, tiny, train_here, hub, tmp_path, monkeypatch):
    """A finished run of the test's own, and a token that may write to the Hub."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    if not finished_runs:
        finished_runs.append(train_here(tiny("whisper")))
    return nbmem.Run(shutil.copytree(finished_runs[0].folder, tmp_path / "run"))


def front_matter(card):
    return yaml.safe_load(card.split("---")[1])


def test_the_model_goes_to_the_hub_with_its_card_only_when_asked(run, hub, capsys, monkeypatch):
    assert not hub.requests
    exported = {file.name: file.read_bytes() for file in run.model.iterdir()}
    (run.model / ".git").mkdir()
    for name in (".env", "notes.txt", "README.md", ".git/config"):
        (run.model / name).write_text("mine")
    assert cli.main(["upload", str(run.folder), "--to", "me/tuned"]) == 0
    assert capsys.readouterr().out.strip().endswith("/me/tuned")
    assert hub.repositories["me/tuned"].private
    files = hub.repositories["me/tuned"].history[-1]
    card = files.pop("README.md").decode()
    assert files == {".gitattributes": b""} | exported
    assert f"lr: {run.recipe.lr}" in card and "| wer |" in card and f"- torch {version('torch')}" in card
    assert front_matter(card)["library_name"] == "transformers"
    assert str(run.folder.parent.parent) not in card and TOKEN not in card

    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert cli.main(["upload", str(run.folder), "--to", "me/tuned"]) == 2
    errors = capsys.readouterr().err
    assert "does not let your token write" in errors and "hf_wrong" not in errors


def test_a_public_repository_needs_public_and_a_private_one_stays_private(run, hub):
    public = hub.repositories["me/public"] = Repository(private=False)
    with pytest.raises(InputError, match="is public"):
        run.upload("me/public")
    assert public.commits == 0
    run.upload("me/public", public=True)
    assert "model.safetensors" in public.history[-1]

    private = hub.repositories["me/private"] = Repository(private=True)
    run.upload("me/private", public=True)
    assert private.private and "model.safetensors" in private.history[-1]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "adapter_config.json"])
def test_another_model_in_the_repository_is_replaced_only_with_force(run, hub, name):
    repository = hub.repositories["me/own"] = Repository(private=True)
    repository.put({name: b"mine", "README.md": b"my card", "notes.txt": b"my notes"})
    with pytest.raises(InputError, match=f"would replace them: {name}"):
        run.upload("me/own")
    assert repository.commits == 1
    run.upload("me/own", force=True)
    files = repository.history[-1]
    assert files.get(name) != b"mine"
    assert (files["README.md"], files["notes.txt"]) == (b"my card", b"my notes")
    assert b"## Recipe" in files["README.nbmem.md"]


def test_an_edited_card_beside_the_readme_is_replaced_only_with_force(run, hub):
    repository = hub.repositories["me/own"] = Repository(private=True)
    repository.put({"README.md": b"my card"})
    run.upload("me/own")
    run.upload("me/own")
    repository.put({"README.nbmem.md": b"My remark. " + repository.history[-1]["README.nbmem.md"]})
    with pytest.raises(InputError, match=r"would replace them: README\.nbmem\.md"):
        run.upload("me/own")
    run.upload("me/own", force=True)
    assert repository.history[-1]["README.nbmem.md"].startswith(b"---")


def test_an_uploaded_adapter_does_not_say_where_its_base_lies(run, hub):
    config = json.dumps({"base_model_name_or_path": "/home/ann/models/mine", "r": 4})
    (run.model / "adapter_config.json").write_text(config)
    export = Export.read(run.model)
    dataclasses.replace(export, files=[*export.files, "adapter_config.json"]).write(run.model)
    run.upload("me/adapter")
    sent = hub.repositories["me/adapter"].history[-1]["adapter_config.json"]
    assert json.loads(sent) == {"base_model_name_or_path": "mine", "r": 4}
    assert (run.model / "adapter_config.json").read_text() == config


def test_a_second_upload_replaces_the_first_and_keeps_the_users_edits(run, hub):
    export = Export.read(run.model)
    manifest = (run.model / Export.NAME).read_bytes()
    stale_names = ["model.safetensors.index.json", "old.txt"]
    for name in stale_names:
        (run.model / name).write_text("stale")
    dataclasses.replace(export, files=export.files + stale_names).write(run.model)
    run.upload("me/tuned")
    repository = hub.repositories["me/tuned"]
    (run.model / Export.NAME).write_bytes(manifest)
    (run.model / "model.safetensors").write_bytes(b"trained further")
    run.upload("me/tuned")
    assert repository.history[-1].keys() == {".gitattributes", "README.md", Export.NAME, *export.files}
    assert repository.history[-1]["model.safetensors"] == b"trained further"

    edited_card = repository.history[-1]["README.md"] + b"\nMy remarks."
    repository.put({"README.md": edited_card})
    (run.model / "model.safetensors").write_bytes(b"and further")
    run.upload("me/tuned")
    run.upload("me/tuned")
    assert repository.history[-1]["README.md"] == edited_card
    repository.put({"generation_config.json": b"{}"})
    with pytest.raises(InputError, match=r"would replace them: generation_config\.json\."):
        run.upload("me/tuned")


def test_an_upload_to_a_full_account_quotes_the_hub(run, hub):
    hub.quota_bytes = 100
    with pytest.raises(RunError, match=f"no room in me/tuned.*{FULL_QUOTA}"):
        run.upload("me/tuned")


def test_the_card_names_the_published_base_even_through_another_runs_export(run, train_here, tiny):
    manifest = json.loads((run.model / Export.NAME).read_text())
    hub_id = "black-forest-labs/FLUX.1-dev"
    pin = BasePin(name=hub_id, hub_id=hub_id, commits={hub_id: "a" * 40}, root=hub_id, licence="Non-Commercial")
    (run.model / Export.NAME).write_text(json.dumps(manifest | {"base": pin.to_dict()}))
    card = model_card(run, "me/first")
    assert front_matter(card)["base_model_revision"] == "a" * 40 and f"{hub_id}@{'a' * 40}" in card

    second = train_here(tiny("whisper").replace(model=run.model, steps=1, sample_share=0))
    card = model_card(second, "me/second")
    assert (front_matter(card)["base_model"], front_matter(card)["license"]) == (hub_id, "other")
    assert "Non-Commercial" in card and str(run.folder) not in card


def test_trained_tensors_merge_later_into_the_same_model(tiny, train_here, tmp_path):
    recipe = tiny("whisper").replace(train="last:1")
    run = train_here(recipe)
    trained = jobs.export(run.folder, None, "last", "trained")
    merged = jobs.merge(nbmem.Recipe(recipe.model), trained, str(tmp_path / "merged"), "model")
    assert_close(load_file(f"{merged}/model.safetensors"), load_file(run.model / "model.safetensors"), rtol=0, atol=0)
    with pytest.raises(InputError, match="has no tensor called"):
        jobs.merge(
            recipe,
            str(checkpoints.kept(run.folder / "saves")[-1] / checkpoints.OPTIMIZER),
            str(tmp_path / "x"),
            "model",
        )


def test_tensorboard_gets_every_step_across_a_resume(tiny, train_here, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    recipe = tiny("whisper").replace(tracker="tensorboard", sample_share=0)
    train_here(recipe, tmp_path, lambda: nbmem.Run(tmp_path).steps >= 2)
    run = train_here(recipe, tmp_path)
    logged = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in logged.Scalars("loss")] == pytest.approx(run.losses)
    assert [point.step for point in logged.Scalars("validation/wer")] == [0, 4]


@pytest.mark.slow
def test_wandb_gets_the_run(tiny, train_here, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    run = train_here(tiny("whisper").replace(tracker="wandb"), tmp_path)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert str(run.losses[-1]).encode() in record.read_bytes() and "failed" not in str(run.history.notices)


def test_a_card_names_no_picture_that_samples_were_made_from():
    recipe = nbmem.Recipe("smolvlm-256m", options={"sample_prompts": "/scans/a.png", "image_size": 512})
    assert _without_paths(recipe).options == {"image_size": 512}
