"""A run is never lost."""

import errno
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import nbmem
from nbmem import InputError, hardware
from nbmem.api.checks import check_can_go_on, check_resumable
from nbmem.models import catalog
from nbmem.runs.folder import RunFolder
from nbmem.training import checkpoint, loop
from nbmem.training.trainer import Trainer
from nbmem.ui.terminal import run_text
from nbmem.worker.failures import describe_failure
from nbmem.worker.jobs import export


@pytest.fixture(autouse=True)
def without_samples(monkeypatch):
    monkeypatch.setattr(loop.Evaluator, "sample", lambda *_, **__: None)


def after_step(step, folder):
    return lambda: nbmem.Run(folder).steps >= step


def last_weights(run):
    return load_file(max(run.folder.glob("saves/step-*")) / "weights.safetensors")


def assert_same(run, other):
    assert run.losses == other.losses and run.after == other.after
    torch.testing.assert_close(last_weights(run), last_weights(other), rtol=0, atol=0)


LEAN = {"precision": "fp16-true", "optimizer": "adamw-8bit", "step_in_backward": True, "offload": "disk"}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("whisper", {}),
        ("whisper", LEAN),
        *(pytest.param(one, {}, marks=pytest.mark.slow) for one in catalog.families() if one != "whisper"),
    ],
)
def test_stopping_twice_changes_nothing(tiny, train_here, forecast_here, tmp_path, family, changes):
    recipe = tiny(family).replace(steps=6, **changes)
    if changes:
        resident = forecast_here(recipe).estimate
        recipe = resident.recipe.replace(gpu_memory=int(0.9 * resident.peak_bytes))
    for step in (2, 3):
        stopped = train_here(recipe, tmp_path, after_step(step, tmp_path))
        assert (stopped.status, stopped.steps, stopped.after) == ("stopped", step, None)
    assert_same(train_here(recipe, tmp_path), train_here(recipe))
    assert len(list(tmp_path.glob("saves/step-*"))) == 2


def test_a_damaged_checkpoint_is_passed_over(tiny, train_here, tmp_path):
    recipe = tiny("whisper").replace(save_every=1)
    train_here(recipe, tmp_path, after_step(3, tmp_path))
    damaged = tmp_path / "saves/step-000003/optimizer.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    with (tmp_path / "events.jsonl").open("a") as events:
        events.write('{"kind": "st')
    run = train_here(recipe, tmp_path)
    assert any("step-000003 is damaged" in notice for notice in run.history.notices)
    assert_same(run, train_here(recipe))


def test_a_full_disk_leaves_the_last_good_checkpoint(tiny, train_here, tmp_path, monkeypatch):
    recipe, write = tiny("whisper").replace(save_every=1), checkpoint.write_tensors

    def write_until_full(path, *arguments, **options):
        if "000003" in str(path) and "optimizer" in path.name:
            path = type(path)("/dev/full")
        return write(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(checkpoint, "write_tensors", write_until_full)
        train_here(recipe, tmp_path)
    assert caught.value.errno == errno.ENOSPC and "disk is full" in describe_failure(caught.value)["error"]
    assert [save.name for save in tmp_path.glob("saves/step-*")] == ["step-000002"]
    assert_same(train_here(recipe, tmp_path), train_here(recipe))


def test_running_out_of_memory_replans_and_goes_on_from_the_last_checkpoint(tiny, train_here, monkeypatch):
    recipe, train_step, failed = tiny("whisper").replace(save_every=2, micro_batch_size=4), Trainer.train_step, []

    def fail_once(trainer, step, *arguments, **options):
        if step == 4 and not failed:
            failed.append(step)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB. And much more advice.")
        return train_step(trainer, step, *arguments, **options)

    undisturbed = train_here(recipe)
    monkeypatch.setattr(Trainer, "train_step", fail_once)
    run = train_here(recipe)
    assert "Going on from the last checkpoint" in run.history.notices[-1]
    assert run.recipe.checkpointing != undisturbed.recipe.checkpointing
    assert_same(run, undisturbed)


def test_a_forced_run_that_cannot_fit_says_what_to_change(tiny, train_here, forecast_here):
    plain = forecast_here(tiny("whisper")).estimate
    with pytest.raises(nbmem.RunError, match=r"Out of memory.*would fit with"):
        train_here(plain.recipe.replace(gpu_memory=int(0.9 * plain.peak_bytes)), force=True)


def test_the_host_budget_is_enforced(tiny, train_here):
    with pytest.raises(nbmem.RunError, match=r"Out of host RAM.*Raise `host_memory`"):
        train_here(tiny("whisper").replace(host_memory="100MiB"), force=True)


def test_what_may_change_and_what_may_not(tiny, train_here, tmp_path):
    recipe, out, cpu = tiny("whisper"), tmp_path / "run", hardware.this_cpu()
    losses = train_here(recipe, out).losses
    assert not check_resumable(recipe, RunFolder(out))
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    for change in ({"lr": 0.5}, {"optimizer": "adafactor"}, {"options": {"language": "sw"}}, {"steps": 2}):
        with pytest.raises(InputError, match=f"{next(iter(change.get('options', change)))}"):
            nbmem.start(recipe.replace(**change), out)
    assert before == {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}

    moved = shutil.copytree(recipe.data, tmp_path / "moved")
    longer = train_here(recipe.replace(steps=6, checkpointing="blocks", data=moved), out)
    assert (longer.status, longer.steps, longer.losses[:4]) == ("finished", 6, losses)
    (moved / "press-004.wav").unlink()
    with pytest.raises(InputError, match="no longer holds the examples"):
        train_here(recipe.replace(steps=8, data=moved), out)

    (out / "plan.json").write_text(json.dumps(RunFolder(out).read_plan() | {"on_gpu": True}))
    with pytest.raises(InputError, match="trained on a GPU"):
        check_can_go_on(RunFolder(out), cpu, force=False)


def test_two_trainers_cannot_share_a_folder(tmp_path):
    with RunFolder(tmp_path).claim(), pytest.raises(InputError, match="Another run"):
        RunFolder(tmp_path).claim()
    assert not RunFolder(tmp_path).is_claimed()


def test_any_kept_checkpoint_of_a_stopped_run_exports_with_frozen_weights_as_they_came(tiny, train_here, tmp_path):
    settings = {"train": "last:1", "precision": "bf16-mixed", "frozen_precision": "nf4", "save_every": 1}
    recipe, out = tiny("whisper").replace(eval_every=1, **settings), tmp_path / "run"
    assert train_here(recipe, out, after_step(3, out)).model is None
    original = load_file(f"{recipe.model}/model.safetensors")
    for name, folder in (("2", "step-000002"), ("last", "step-000003"), ("best", "best")):
        exported = load_file(f"{export(out, str(tmp_path / name), name, 'model')}/model.safetensors")
        trained = load_file(out / "saves" / folder / "weights.safetensors")
        assert all("decoder.layers.1." in key for key in trained)
        torch.testing.assert_close(exported, original | trained, rtol=0, atol=0)
    with pytest.raises(InputError, match="Choose from: 2, 3"):
        export(out, None, "1", "model")


def test_other_validation_data_is_refused_so_that_before_and_after_compare(tiny, train_here, tmp_path):
    recipe = tiny("language")
    files = [tmp_path / f"{name}.jsonl" for name in ("hard", "easy")]
    for file, answer in zip(files, ("qzx jkw", "yes"), strict=True):
        file.write_text(json.dumps({"prompt": "Is it new?", "answer": answer}))
    run = train_here(recipe.replace(validation_data=files[0]), tmp_path / "run")
    scores = run.before, run.after
    with pytest.raises(InputError, match="`validation_data` no longer holds"):
        train_here(recipe.replace(validation_data=files[1]), run.folder)
    assert (run.status, run.before, run.after) == ("finished", *scores)

    moved = files[0].rename(run.folder / "hard.jsonl")
    assert train_here(recipe.replace(validation_data=moved, steps=6), run.folder).before == scores[0]


def test_a_lone_example_trains_and_is_not_its_own_validation(tiny, train_here, tmp_path):
    (tmp_path / "one.jsonl").write_text(json.dumps({"prompt": "Hi", "answer": "Hello"}))
    recipe = tiny("language").replace(data=tmp_path / "one.jsonl", batch_size=1, eval_every=1)
    train_here(recipe, tmp_path / "run", after_step(2, tmp_path / "run"))
    run = train_here(recipe, tmp_path / "run")
    assert (run.status, run.before, run.after) == ("finished", None, None)
    assert run.losses[-1] < run.losses[0] and "No example can be held out" in str(run.history.notices)
    assert "Before" not in run_text(run) and (run.model / "model.safetensors").exists()
    with pytest.raises(InputError, match="`patience` goes by the validation loss"):
        train_here(recipe.replace(patience=2))


def test_a_run_that_would_skip_over_a_fifth_of_its_data_asks_first(tiny, train_here, tmp_path):
    rows = [{"prompt": f"Say {n}", "answer": "word " * (200 if n < 3 else 1)} for n in range(10)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = tiny("language").replace(data=tmp_path / "rows.jsonl", options={"max_tokens": 64})
    with pytest.raises(InputError, match="3 of the 10 examples cannot be used") as asked:
        train_here(recipe)
    assert (asked.value.setting, list(asked.value.choices)) == ("max_skipped", ["1"])
    assert train_here(recipe.replace(max_skipped=1)).status == "finished"
