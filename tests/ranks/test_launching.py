"""Ranks as a user starts them, and what is refused beforehand."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import nbmem
from nbmem import InputError, Recipe
from nbmem.deepspeed_config import deepspeed_extras, with_deepspeed_config
from nbmem.ui.controls import Still
from nbmem.ui.live import LiveView
from nbmem.worker.rendezvous import BEAT_S, SILENCE_S


def wait_for_checkpoint(run):
    while not run.history.saved_step:
        assert run.status == "running", run.error
        time.sleep(0.05)


@pytest.mark.slow
def test_a_dead_rank_ends_the_run_which_resumes_on_fewer(tiny, train_here, tmp_path):
    recipe = tiny("whisper").replace(steps=40, save_every=2, gpus=2, engine="fsdp")
    run = nbmem.start(recipe, tmp_path)
    wait_for_checkpoint(run)
    ranks = psutil.Process(run.history.pid).parent().children()
    os.kill(next(rank.pid for rank in ranks if rank.pid != run.history.pid), signal.SIGKILL)
    with pytest.raises(nbmem.RunError, match=r"Rank 1 ended without a word.*resuming goes on"):
        run.watch()
    assert len(ranks) >= 2 and not any(rank.is_running() for rank in ranks)
    view = LiveView(run, run._sample, run._chat, Still())
    view.refresh()
    assert "rank 1" in view.widget.children[0].value

    resumed = nbmem.train(recipe.replace(gpus=1, engine="auto"), tmp_path)
    assert resumed.losses == pytest.approx(train_here(recipe.replace(gpus=1, engine="auto")).losses, rel=1e-3)


@pytest.mark.slow
def test_ranks_that_were_paused_together_go_on(tiny, tmp_path):
    recipe = tiny("whisper").replace(steps=10_000, save_every=2, gpus=2, sample_share=0)
    run = nbmem.start(recipe, tmp_path)
    wait_for_checkpoint(run)
    leader = psutil.Process(run.history.pid)
    others = [rank for rank in leader.parent().children() if rank != leader]
    for rank in [*others, leader]:  # The leader is the last to pause and the first to wake, and so hears no new beat.
        rank.suspend()
        time.sleep(3 * BEAT_S)
    time.sleep(SILENCE_S)
    steps_before = run.steps
    for rank in [leader, *others]:
        rank.resume()
        time.sleep(3 * BEAT_S)
    while run.steps == steps_before and run.status == "running":
        time.sleep(0.05)
    assert run.stop().status == "stopped", run.error
    assert run.history.saved_step > steps_before


@pytest.mark.slow
def test_ranks_stop_with_a_checkpoint_and_the_result_can_be_sampled(tiny, tmp_path):
    recipe = tiny("whisper").replace(steps=10_000, save_every=2, gpus=2, train="decoder", engine="fsdp")
    run = nbmem.start(recipe, tmp_path)
    wait_for_checkpoint(run)
    assert run.stop().status == "stopped" and run.history.saved_step == run.steps
    assert run.recipe.encoders == "cache" and run.peak_bytes == pytest.approx(run.forecast_bytes, rel=0.05)
    assert run.sample(f"{recipe.data}/press-001.wav")


def two_machines(flags_of_each, folder):
    """torchrun stands for one machine and accelerate for the other, each with a cache of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launchers = [
        f"torch.distributed.run --nnodes 2 --node-rank 0 --master-addr 127.0.0.1 --master-port {port}",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 2 --machine_rank 1 "
        f"--main_process_ip 127.0.0.1 --main_process_port {port} --same_network",
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *launcher.split(), "-m", "nbmem", "train", *map(str, flags), "--json"],
            stdout=subprocess.PIPE,
            env=os.environ | {"NBMEM_CACHE": str(folder / f"cache-{index}")},
        )
        for index, (launcher, flags) in enumerate(zip(launchers, flags_of_each, strict=True))
    ]
    return [(process.communicate(timeout=600)[0], process.returncode) for process in processes]


@pytest.mark.slow
def test_one_run_spans_two_launchers(tiny, train_here, tmp_path):
    recipe = tiny("whisper").replace(train="decoder")
    recipe.save(tmp_path / "recipe.yaml")
    flags = [[tmp_path / "recipe.yaml", "--out", tmp_path / name] for name in ("run", "elsewhere")]
    (output, status), follower = two_machines(flags, tmp_path)
    result = json.loads(output)
    assert (status, follower, result["status"], result["recipe"]["gpus"]) == (0, (b"", 0), "finished", 2)
    assert result["losses"] == pytest.approx(train_here(recipe).losses, rel=1e-4)
    assert not (tmp_path / "elsewhere").exists()

    (output, status), (_, other_status) = two_machines([[*one, "--steps", 6] for one in flags], tmp_path)
    assert status and other_status and "Rank 1: This machine lacks the" in json.loads(output)["error"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": "fsdp", "offload": "cpu"}, "`engine=fsdp` cannot do `offload=cpu`"),
        ({"engine": "fsdp", "optimizer": "adamw-8bit"}, "`engine=fsdp` cannot do `optimizer=adamw-8bit`"),
        ({"engine": "zero2", "step_in_backward": True}, "`engine=zero2` cannot do `step_in_backward=true`"),
        ({"engine": "ddp", "deepspeed_config": "mine.json"}, "`deepspeed_config` has no effect"),
        ({"gpus": 4, "batch_size": 2}, "total over all ranks"),
        ({"gpus": 2, "batch_size": 4, "micro_batch_size": 3}, "a rank's share"),
    ],
)
def test_what_an_engine_cannot_do_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        Recipe(**settings)


def test_a_deepspeed_config_decides_autos_and_may_not_contradict(tmp_path):
    def applied(changes=None, **settings):
        (tmp_path / "zero.json").write_text(json.dumps(config | (changes or {})))
        return with_deepspeed_config(Recipe(deepspeed_config=tmp_path / "zero.json", gpus=2, **settings))

    config = {"zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"}, "steps_per_print": 9}
    config |= {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4, "gradient_clipping": 5}
    config |= {"fp16": {"enabled": False, "loss_scale": 0}, "train_batch_size": "auto"}
    recipe = applied()
    assert (recipe.engine, recipe.batch_size, recipe.micro_batch_size, recipe.max_grad_norm) == ("zero3", 8, 1, 5)
    assert deepspeed_extras(recipe) == {"zero_optimization": {"stage": 3}, "steps_per_print": 9}
    for key, changes, settings in [
        ("zero_optimization.stage", {}, {"engine": "zero1"}),
        ("gradient_clipping", {}, {"max_grad_norm": 1}),
        ("gradient_accumulation_steps", {}, {"batch_size": 4}),
        ("fp16.enabled", {}, {"precision": "fp16-mixed"}),
        ("scheduler.type", {"scheduler": {"type": "WarmupLR"}}, {}),
        ("optimizer.type", {"optimizer": {"type": "Lamb"}}, {}),
    ]:
        with pytest.raises(InputError, match=f"sets {key} to"):
            applied(changes, **settings)


def test_auto_shards_only_when_the_whole_model_does_not_fit(tiny, forecast_here, monkeypatch):
    # Each rank is taken to be as large as this process, which grows with the tests that it has run.
    monkeypatch.setattr("nbmem.forecast.cost_model.resident_bytes", lambda: 400 * 2**20)
    recipe = tiny("whisper").replace(gpus=4, checkpointing="deep", step_in_backward=False)
    whole = forecast_here(recipe, "2080ti").estimate
    alone = forecast_here(recipe.replace(gpus=1), "2080ti").estimate
    assert whole.recipe.engine == "ddp" and whole.host_bytes > 3.9 * alone.host_bytes
    on_cpu = forecast_here(recipe).estimate
    tight = forecast_here(recipe.replace(gpu_memory=on_cpu.peak_bytes)).estimate
    assert (tight.recipe.engine, tight.recipe.optimizer, tight.fits) == ("fsdp", "adamw", True)
    assert "formula" in forecast_here(recipe.replace(engine="zero3"), "2080ti").estimate.reasons[0]
    assert not forecast_here(recipe, "kaggle").estimate.fits
