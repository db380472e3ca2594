"""nbmem overwrites only what it made, and no status lies."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from safetensors import safe_open

import nbmem
from nbmem import InputError, RunError, failures, files, places
from nbmem.api.model_card import model_card
from nbmem.forecast.forecast import Forecast
from nbmem.runs import checkpoints, history
from nbmem.runs.folder import RunFolder
from nbmem.training import export
from nbmem.training.trainer import Trainer
from nbmem.ui.terminal import run_text
from nbmem.worker import jobs

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
NAMES = ["recipe.yaml", "plan.json", "events.jsonl", "saves/a", "samples/a", "model/a", "memory.png", "loss.png"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"kind": "mine"}\n')
    return {folder / name: (folder / name).read_bytes() for name in names}


def raise_full(*_):
    raise FULL


@pytest.fixture
def own_data(small, tmp_path):
    return small.replace(data=shutil.copytree(small.data, tmp_path / "data"))


# The user's files.


@pytest.mark.parametrize(
    ("place", "name"),
    [("out", name) for name in (*NAMES, "skipped.txt", "worker.log")]
    + [("backup", one) for one in (*NAMES, "backup.json")],
)
def test_a_folder_where_a_name_is_taken_is_refused(small, start, tmp_path, place, name):
    mine = put(tmp_path / place, name)
    with pytest.raises(InputError, match=f"would overwrite its {Path(name).parts[0]}"):
        start(small.replace(backup=tmp_path / "backup"), tmp_path / "out")
    assert contents(tmp_path) == mine


def test_other_files_outlast_starts_checkpoints_and_exports(small, start, tmp_path):
    out, copy = tmp_path / "out", tmp_path / "copy"
    recipe = small.replace(data=shutil.copytree(small.data, out / "downloads/clips"), backup=copy, save_every=2)
    mine = contents(out) | put(out, "downloads/thesis.docx", "backup.json", "trained.safetensors")
    mine |= put(copy, "notes.txt")
    assert start(recipe, out, stop_after=0).status == "stopped"
    mine |= put(out, "samples/reference.wav", "saves/notes.partial", "saves/step-2-liked/weights.safetensors")
    assert start(recipe, out).backup["model"]
    mine |= put(out, "model/README.md", "model/gguf/model.gguf") | put(copy, "model/README.md", "saves/notes.partial")
    run = start(recipe.replace(steps=6), out)
    assert (run.model_step, nbmem.Run(copy).model_step) == (6, 6)

    with pytest.raises(InputError, match="not written by nbmem"):
        jobs.export(out, None, "last", "trained")
    assert mine.items() <= contents(tmp_path).items()
    (out / "trained.safetensors").unlink()
    assert jobs.export(out, None, "4", "trained") == jobs.export(out, None, "last", "trained")


def test_a_model_folder_that_the_user_made_meanwhile_is_not_overwritten(small, start, tmp_path):
    run = start(small, tmp_path, meanwhile=lambda _: put(tmp_path, "model/config.json"))
    assert "not written by nbmem" in run.error and "mine" in (tmp_path / "model/config.json").read_text()
    (tmp_path / "model").rename(tmp_path / "mine")
    assert start(small, tmp_path).status == "finished"


def test_what_is_written_aside_appears_whole_or_not_at_all(tmp_path):
    before = put(tmp_path, "folder/kept", "folder/deep/replaced", ".folder.partial/left-by-a-kill")
    with pytest.raises(OSError), files.atomic_write(tmp_path / "folder") as partial:
        put(partial, "half")
        raise FULL
    assert list(contents(tmp_path).keys() ^ before.keys()) == [tmp_path / ".folder.partial/left-by-a-kill"]
    with files.atomic_write(tmp_path / "folder") as partial:
        (partial / "deep").mkdir(parents=True)
        (partial / "deep/replaced").write_text("new")
    assert {file.name: text[:3] for file, text in contents(tmp_path).items()} == {"kept": b'{"k', "replaced": b"new"}

    cached = tmp_path / "cached"
    with files.atomic_write(cached, shared=True) as slow, files.atomic_write(cached, shared=True) as quick:
        put(slow, "slow")
        put(quick, "quick")
    assert [file.name for file in tmp_path.glob("*cached*/*")] == ["quick"]


# Divergence.


@pytest.mark.parametrize(("lr", "steps", "most_steps"), [(1e4, 50, 6), (1e4, 1, 1), (1e30, 2, 2), (1e30, 50, 5)])
def test_an_absurd_rate_is_questioned_and_if_forced_fails(small, start, tmp_path, lr, steps, most_steps):
    recipe = small.replace(lr=lr, steps=steps, warmup_steps=0, save_every=steps, eval_every=steps)
    with pytest.raises(InputError, match="use `force`"):
        start(recipe, tmp_path)
    run = start(recipe, tmp_path, force=True)
    assert (run.status, run.model, run.history.saved_step) == ("failed", None, 0) and run.steps <= most_steps
    assert "`lr" in run.error


def test_divergence_midway_keeps_the_last_good_checkpoint(small, start, tmp_path, monkeypatch):
    step = Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda self, at, batch, lr, **_: step(self, at, batch, 1e4 if at == 3 else lr)
    )
    run = start(small.replace(save_every=1), tmp_path)
    assert run.losses[-1] < 10  # The harm was not to be seen in any step's loss.
    assert [checkpoints.step_of(one) for one in checkpoints.kept(tmp_path / "saves")] == [1, 2]
    with pytest.raises(RunError, match=r"diverged: by step 3 .* of step 2, is kept for `nbmem export`\."):
        run.watch()


def test_wild_batches_are_no_divergence(small, start, tmp_path, monkeypatch):
    step, rng = Trainer.train_step, random.Random(0)
    monkeypatch.setattr(
        Trainer, "train_step", lambda *args, **_: np.float64(step(*args).item() * 10 ** rng.uniform(1.5, 4))
    )
    run = start(small.replace(steps=6), tmp_path)
    assert (run.error, run.steps) == (None, 6) and min(run.losses) > 10 * run.before["loss"]


def test_a_noisy_diffusion_loss_at_a_high_rate_is_no_divergence(tiny, start, tmp_path):
    run = start(tiny("ddpm").replace(batch_size=1, steps=20, lr=1e-2, sample_share=0), tmp_path)
    assert run.status == "finished" and max(run.losses) > 3 * min(run.losses)


def test_a_worse_loss_on_a_few_clips_is_shown_and_no_claim_is_made_from_it(small, own_data, start, tmp_path):
    for file in Path(own_data.data).glob("*.txt"):
        file.write_text("XYZXYZXYZXYZ")
    run = start(small.replace(lr=0.5, validation_data=own_data.data), tmp_path / "high", force=True)
    assert run.status == "finished" and run.after["loss"] > run.before["loss"]
    assert run.judgement.outcome == "cannot tell" and "too few" in run_text(run)


# Status.


def test_changed_data_is_named_and_the_run_stays_finished(small, own_data, start, tmp_path):
    run, data = start(own_data, tmp_path / "run"), Path(own_data.data)
    before = contents(run.folder)
    changes = {
        r"1 file added \(6.wav\)": lambda: [
            shutil.copy(data / f"1.{kind}", data / f"6.{kind}") for kind in ("wav", "txt")
        ],
        r"1 file gone .*\(2.wav\)": (data / "2.wav").unlink,
        r"other text or times \(3.wav\)": lambda: (data / "3.txt").write_text("tree"),
        r"other content \(4.wav\)": lambda: soundfile.write(data / "4.wav", 0.3 * np.sin(np.arange(1600)), 8000),
    }
    for message, change in changes.items():
        change()
        for steps in (4, 6):
            with pytest.raises(InputError, match=f"{message}.*model={run.model}"):
                start(own_data.replace(steps=steps), run.folder)
    shutil.rmtree(data)
    assert start(own_data, run.folder).status == "finished"  # A trained model needs no data.
    shutil.copytree(small.data, data)
    assert start(own_data, run.folder).status == "finished" and contents(run.folder) == before


def test_a_resume_that_the_worker_refuses_leaves_the_run_and_its_copy_finished(small, start, tmp_path, monkeypatch):
    monkeypatch.setattr(Forecast, "advised", lambda forecast: forecast.estimate)  # Its search is slow.
    recipe = small.replace(backup=tmp_path / "copy")
    run = start(recipe, tmp_path / "run")
    before = run.to_dict()
    with pytest.raises(InputError, match="use `force`"):
        start(recipe.replace(steps=6, host_memory="2KiB"), run.folder).watch()
    assert run.to_dict() == before and "stays as it finished" in run.history.notices[-1]
    assert nbmem.Run(tmp_path / "copy").status == start(recipe, run.folder).watch().status == "finished"


def test_the_export_and_its_card_state_their_step(small, start, tmp_path):
    after = start(small, tmp_path).after
    run = start(small.replace(steps=50), tmp_path, stop_after=6)
    card = model_card(run, "a/b")
    assert "for 4 steps" in card and f"{after['loss']:.4g} |" in card and run.to_dict()["model_step"] == 4
    assert yaml.safe_load(card.partition("## Recipe")[2])["steps"] == 4
    jobs.export(tmp_path, None, "last", "model")
    assert "for 6 steps" in model_card(run, "a/b") and json.loads((run.model / "nbmem.json").read_text())["step"] == 6
    for file in (run.model / "model.safetensors", jobs.export(tmp_path, None, "last", "trained")):
        assert safe_open(file, "pt").metadata()["step"] == "6"


def test_a_name_that_is_not_utf8_ends_no_run(own_data, start, tmp_path):
    data = Path(own_data.data)
    (data / os.fsdecode(b"caf\xe9.wav")).touch()
    for kind in ("wav", "txt"):
        shutil.copy(data / f"1.{kind}", data / os.fsdecode(b"th\xe9." + kind.encode()))
    run = start(own_data, tmp_path / "run")
    assert run.status == "finished" and "caf" in (run.folder / "skipped.txt").read_text()
    assert b"caf" in " ".join(run.history.notices).encode()


def test_a_long_run_opens_without_parsing_its_steps(small, start, tmp_path, monkeypatch):
    start(small, tmp_path)
    lines = (tmp_path / "events.jsonl").read_text().splitlines(keepends=True)
    at = next(at for at, line in enumerate(lines) if json.loads(line)["kind"] == "step")
    (tmp_path / "events.jsonl").write_text("".join(lines[:at] + [lines[at]] * 5000 + lines[at:]))
    parsed = []
    parse = history._parse

    def parse_and_note(line):
        parsed.append(line)
        return parse(line)

    monkeypatch.setattr(history, "_parse", parse_and_note)
    run = nbmem.Run(tmp_path)
    assert run.recipe.steps == 4 and not parsed
    assert (run.status, run.history.saved_step) == ("finished", 4) and len(parsed) < len(lines)
    assert run.steps == 5004


# Disks.


def test_a_disk_that_is_full_at_the_start_gets_a_message_and_no_folder(small, start, tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "write_bytes", raise_full)
    with pytest.raises(InputError, match="The disk is full"):
        start(small, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_midway_leaves_room_to_say_so(small, start, tmp_path, monkeypatch, capsys):
    log = RunFolder.log

    def log_until_full(folder, kind, **fields):
        is_full = checkpoints.kept(folder.saves) and folder.reserve.exists() and kind != "save"
        if is_full:
            raise FULL
        log(folder, kind, **fields)

    monkeypatch.setattr(RunFolder, "log", log_until_full)
    run = start(small.replace(save_every=2), tmp_path)
    assert run.error.startswith("The disk is full") and "step 2 is kept" in run.error
    assert "Traceback" not in capsys.readouterr().err


def test_a_full_or_read_only_disk_leaves_no_part_of_an_export(small, start, tmp_path, monkeypatch):
    run = start(small, tmp_path / "run")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(export.SavedWeights, "write", lambda *_: Path("/dev/full").write_text("weights"))
        for to in (None, str(tmp_path / "elsewhere")):
            with pytest.raises(OSError) as caught:
                jobs.export(run.folder, to, "last", "model")
            assert "The disk is full" in failures.explanation(caught.value)
    assert "is full" in failures.explanation(Exception("No space left on device (os error 28)"))  # As Rust says it.

    run.folder.chmod(0o555)
    with pytest.raises(InputError, match="is read-only"):
        jobs.export(run.folder, None, "last", "model")
    assert jobs.sample(run.folder, [], nbmem.hardware.this_cpu()) and not (run.folder / "samples").exists()
    assert contents(tmp_path) == before and not list(tmp_path.rglob("*.partial")) and places.is_read_only(run.folder)
