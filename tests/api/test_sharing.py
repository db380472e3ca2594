"""What leaves the run's folder when asked: the model for the hub, trained tensors, and the trackers' logs."""

import json

import pytest
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

import nbmem
from nbmem import InputError, cli
from nbmem.api.upload import model_card
from nbmem.runs import checkpoints
from nbmem.worker import jobs
from tests.services import TOKEN

pytest_plugins = ["tests.services"]


def test_the_model_goes_to_the_hub_with_its_card_only_when_asked(tiny, train_here, hub, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    run = train_here(tiny("whisper"))
    assert not hub.requests
    assert cli.main(["upload", str(run.folder), "--to", "me/tuned"]) == 0
    assert capsys.readouterr().out.strip().endswith("/me/tuned")
    assert hub.repositories["me/tuned"].private
    card = (files := hub.repositories["me/tuned"].history[-1]).pop("README.md").decode()
    assert files == {".gitattributes": b""} | {file.name: file.read_bytes() for file in run.model.iterdir()}
    assert yaml.safe_load(card.partition("## Recipe")[2])["lr"] == run.recipe.lr and "| wer |" in card
    assert str(run.folder.parent) not in card and TOKEN not in card

    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert cli.main(["upload", str(run.folder), "--to", "me/tuned"]) == 2
    assert "does not let your token write" in (errors := capsys.readouterr().err) and "hf_wrong" not in errors

    plan = json.loads((run.folder / "plan.json").read_text())
    plan["estimate"]["recipe"]["model"] = "flux.1-dev"
    (run.folder / "plan.json").write_text(json.dumps(plan))
    card = model_card(run, "me/tuned")
    assert "base_model: black-forest-labs/FLUX.1-dev" in card and "non-commercial" in card.lower()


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
