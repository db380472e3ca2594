"""The command line and the child process, as a user runs them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import nbmem
from nbmem import cli
from nbmem.api import client


def command(*arguments):
    def heed_interrupts():  # A shell's background job ignores them, and so would its children.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    words = [sys.executable, "-m", "nbmem", *map(str, arguments)]
    return subprocess.Popen(words, stdout=subprocess.PIPE, preexec_fn=heed_interrupts)


@contextlib.contextmanager
def paused(run):
    """So that the run cannot finish before a slow machine has done something to it."""
    os.kill(run.history.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(run.history.pid, signal.SIGCONT)


def answer(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_step(folder, step):
    wait_until(lambda: (folder / "events.jsonl").exists() and nbmem.Run(folder).steps >= step)
    return nbmem.Run(folder)


def test_a_run_survives_an_interrupt_its_parents_death_and_a_kill(tiny, train_here, tmp_path):
    recipe, out = tiny("whisper").replace(steps=60, save_every=3), tmp_path / "run"
    recipe.save(tmp_path / "recipe.yaml")
    parent = command("train", tmp_path / "recipe.yaml", "--out", out, "--json")
    run = wait_for_step(out, 1)
    with paused(run):
        assert nbmem.start(recipe, out).status == "running"  # It attaches.
        parent.send_signal(signal.SIGINT)
        wait_until((out / ".stop").exists)
    assert answer(parent)["status"] == "stopped" and run.history.saved_step == run.steps

    parent = command("resume", out)
    wait_for_step(out, run.steps + 1)
    with paused(run):
        parent.kill()
        parent.communicate()
    wait_until(lambda: run.status != "running")
    assert run.status == "stopped" and run.history.saved_step == run.steps

    parent = command("resume", out, "--json")
    wait_for_step(out, run.steps + 4)
    os.kill(run.history.pid, signal.SIGKILL)
    failure = json.loads(parent.communicate()[0])
    assert (parent.returncode, failure["status"]) == (1, "failed") and "host RAM" in failure["error"]

    result = answer(command("train", out / "recipe.yaml", "--out", out, "--json"))
    assert (result["status"], result["steps"], result["model"]) == ("finished", 60, str(out / "model"))
    assert result["losses"] == train_here(recipe).losses
    assert result["peak_bytes"] == pytest.approx(result["forecast_bytes"], rel=0.01)
    assert result["after"]["loss"] < result["before"]["loss"] and "wer" in result["after"]
    assert (out / "memory.png").stat().st_size and (out / "loss.png").stat().st_size
    assert not psutil.pid_exists(run.history.pid)

    clip = f"{recipe.data}/press-001.wav"
    assert [sample.input for sample in run.sample(clip)] == [clip]


def test_estimate_and_plan_print_what_the_contract_says(tiny, capsys, tmp_path):
    flags = ["--model", tiny("whisper").model, "--batch-size", "2", "--no-step-in-backward", "--language", "Swahili"]
    assert cli.main(["estimate", *flags, "--hardware", "t4", "--gpu-memory", "1MiB", "--json"]) == 0
    estimate = json.loads(capsys.readouterr().out)
    assert not estimate["fits"] and estimate["advice"] and estimate["reasons"]
    assert sum(estimate["breakdown"].values()) == estimate["peak_bytes"] > 0
    assert min(estimate[key] for key in ("trainable_parameters", "overhead_bytes", "host_bytes", "disk_bytes")) > 0

    assert cli.main(["plan", *flags, "--hardware", "t4"]) == 0
    (tmp_path / "planned.yaml").write_text(capsys.readouterr().out)
    planned = nbmem.Recipe.load(tmp_path / "planned.yaml")
    assert (planned.precision, planned.step_in_backward, planned.batch_size) == ("fp16-mixed", False, 2)
    assert [name for name, value in planned.to_dict().items() if value == "auto"] == ["objective"]
    assert cli.main(["plan", *flags, "--gpu-memory", "10KiB"]) == 2
    client.forecaster.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data /no/such/folder", "/no/such/folder"),
        ("train --data EMPTY", "EMPTY"),
        ("train", "no data to train on"),
        ("train --data DATA --model wisper-tiny", "Did you mean whisper-tiny?"),
        ("train --data DATA --batchsize 4", "Did you mean --batch-size?"),
        ("train --data DATA --language klingon", "`language` cannot be 'klingon'"),
        ("train --data DATA --resolution 64", "no option called resolution"),
        ("train --data DATA --train *.nothing", "matches no parameter"),
        ("train --data DATA --lr 3e4", "Did you mean 3e-4?"),
        ("estimate --hardware t4 --precision bf16-mixed", "Use `precision=fp16-mixed`"),
        ("estimate --hardware t5", "no hardware called t5"),
        ("resume EMPTY", "holds no run"),
    ],
)
def test_bad_input_gets_one_message_before_any_worker_starts(tiny, tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr(client, "spawn", None)
    monkeypatch.setattr(client.Worker, "ask", None)
    (empty := tmp_path / "empty").mkdir()
    words = [{"EMPTY": str(empty), "DATA": tiny("whisper").data}.get(word, word) for word in arguments.split()]
    capsys.readouterr()  # Writing the tiny model imports libraries that print.
    if words[0] == "train":
        words += ["--out", str(tmp_path / "run")]
    assert cli.main(words) == 2
    output, errors = capsys.readouterr()
    assert not output and errors.count("\n") == 1 and message.replace("EMPTY", str(empty)) in errors
    assert not (tmp_path / "run").exists()


def test_data_lists_what_was_read(tiny, capsys):
    assert cli.main(["data", "--data", tiny("whisper").data, "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert (len(listing["examples"]), listing["examples"][1]["text"], listing["skipped"]) == (20, "two", [])


def test_the_package_and_its_command_line_load_no_torch():
    code = "import sys, nbmem.cli; nbmem.models.catalog.all_options(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
