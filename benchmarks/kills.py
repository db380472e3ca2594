"""Kills runs at random moments, resumes each, and compares its weights with an undisturbed run's.

python -m benchmarks.kills [COUNT]

Each run is a fork of this process, which has made the imports and the dry runs, so that the kills land in the run.
A run that is backed up to a stand-in for the Hub also loses its folder with every other kill.
"""

import collections
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import nbmem
from benchmarks import harness
from nbmem import hardware
from nbmem.api import client
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family, write_tiny
from nbmem.runs import backup, checkpoints
from nbmem.ui import plots
from nbmem.worker import planning
from nbmem.worker.training import train_and_report
from tests import services

LEAN = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "offload": "disk"}


def fork(recipe: nbmem.Recipe, out: Path) -> int:
    def train_in_place(_, __, ___, job: str, ranks: int) -> None:
        asked = nbmem.Recipe(**json.loads(job)["recipe"])
        os._exit(train_and_report(asked, out, hardware.this_cpu(), False, lambda: False) != "finished")

    if not (pid := os.fork()):
        try:
            with mock.patch.object(client, "spawn", train_in_place), mock.patch.object(plots, "save_plots"):
                os._exit(nbmem.start(recipe, out).status != "finished")
        except Exception as error:
            print(error, file=sys.stderr)
        os._exit(1)
    return pid


def finish(recipe: nbmem.Recipe, out: Path) -> tuple | None:
    if os.waitpid(fork(recipe, out), 0)[1]:
        return None
    return nbmem.Run(out).losses, checkpoints.sha256(out / "model/model.safetensors")


def with_own_backup(recipe: nbmem.Recipe, name: str) -> nbmem.Recipe:
    return recipe.replace(backup=recipe.backup and f"{recipe.backup}-{name}")


def kill_and_resume(name: str, recipe: nbmem.Recipe, count: int, folder: Path) -> list:
    started_s = time.monotonic()
    undisturbed = finish(with_own_backup(recipe, "undisturbed"), folder / name)
    run_s, rng, alike, moments = time.monotonic() - started_s, random.Random(0), 0, collections.Counter()
    assert undisturbed and bool(nbmem.Run(folder / name).forecast.moved_bytes_per_step) == (recipe.offload == "disk")
    while moments.total() < count:
        out = Path(tempfile.mkdtemp(dir=folder))
        pid = fork(own := with_own_backup(recipe, out.name), out)
        time.sleep(rng.uniform(0, run_s))
        os.kill(pid, signal.SIGKILL)
        if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):  # Or it had finished.
            moments[nbmem.Run(out).history.phase["doing"] if (out / "events.jsonl").exists() else "Starting"] += 1
            if own.backup and moments.total() % 2:
                shutil.rmtree(out)
            alike += finish(own, out) == undisturbed
    return [name, count, alike, ", ".join(f"{doing.split()[0].lower()} {n}" for doing, n in moments.most_common())]


def main(count: int) -> bool:
    torch.set_num_threads(1)  # A fork has no other threads.
    with tempfile.TemporaryDirectory() as name:
        recipe = write_tiny("whisper", Path(name)).replace(steps=6, save_every=1, eval_every=2, sample_share=0)
        family = load_family(recipe)
        tracer = Tracer(family, Dataset.read(recipe).preprocessed(family), hardware.this_cpu())
        lean = Forecast(recipe.replace(**LEAN), tracer, tracer.hardware).estimate
        cases = {"resident": recipe, "disk offload": lean.recipe.replace(gpu_memory=int(0.9 * lean.peak_bytes))}
        cases |= {"LoRA": recipe.replace(lora=2), "Hub": recipe.replace(backup="hf://me/run")}
        # A tiny model would fit in any host RAM, so the planner is told that there is none.
        with (
            mock.patch.object(CostModel, "host_room_bytes", lambda *_: 0),
            mock.patch.object(planning, "Tracer", lambda *_: tracer),
            mock.patch.object(backup, "POLL_EVERY_S", 0.05),
            pytest.MonkeyPatch.context() as patch,
            services.serving_hub(Path(name, "hub"), patch),
        ):
            patch.setenv("HF_TOKEN", services.TOKEN)
            patch.setenv("NBMEM_CACHE", f"{name}/cache")
            assert all(Forecast(one, tracer, tracer.hardware).estimate.fits for one in cases.values())
            rows = [kill_and_resume(title, one, count // len(cases), Path(name)) for title, one in cases.items()]
    harness.print_table(["run", "kills", "ended with the same losses and weights", "killed while"], rows)
    return all(row[1] == row[2] for row in rows)


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 300))
