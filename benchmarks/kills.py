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
from nbmem.files import sha256
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.forecast import Forecast
from nbmem.forecast.trace import Tracer
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family, write_tiny
from nbmem.runs import backup
from nbmem.ui import plots
from nbmem.worker import planning
from nbmem.worker.training import train_and_report
from tests import services

LEAN = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "offload": "disk"}


def fork(recipe: nbmem.Recipe, out: Path) -> int:
    """Start or resume the run in a fork of this process, and return its id. It exits with 0 if the run finishes."""

    def train_in_place(_stdout, _stderr, _descriptors, job: str, _ranks: int) -> None:
        asked = nbmem.Recipe(**json.loads(job)["recipe"])
        status = train_and_report(asked, out, hardware.this_cpu(), False, lambda: False)
        os._exit(0 if status == "finished" else 1)

    pid = os.fork()
    if pid:
        return pid
    try:
        with mock.patch.object(client, "spawn", train_in_place), mock.patch.object(plots, "save_plots"):
            run = nbmem.start(recipe, out)  # It returns only if nothing was left to do.
        os._exit(0 if run.status == "finished" else 1)
    except Exception as error:
        print(error, file=sys.stderr)
    os._exit(1)


def finish(recipe: nbmem.Recipe, out: Path) -> tuple[list, str] | None:
    """Train the run to its end. Return its losses and the hash of its weights, or None if it failed."""
    _, exit_status = os.waitpid(fork(recipe, out), 0)
    if exit_status:
        return None
    return nbmem.Run(out).losses, sha256(out / "model/model.safetensors")


def with_own_backup(recipe: nbmem.Recipe, name: str) -> nbmem.Recipe:
    if not recipe.backup:
        return recipe
    return recipe.replace(backup=f"{recipe.backup}-{name}")


def phase_of(out: Path) -> str:
    """Return, in one word, what a killed run was doing."""
    if not (out / "events.jsonl").exists():
        return "starting"
    return nbmem.Run(out).history.phase["doing"].split()[0].lower()


def kill_and_resume(name: str, recipe: nbmem.Recipe, count: int, folder: Path) -> list:
    """Kill `count` runs of this recipe, resume each, and return a row of the table."""
    started_s = time.monotonic()
    undisturbed = finish(with_own_backup(recipe, "undisturbed"), folder / name)
    run_s = time.monotonic() - started_s
    assert undisturbed
    assert bool(nbmem.Run(folder / name).forecast.moved_bytes_per_step) == (recipe.offload == "disk")

    rng = random.Random(0)
    phases: collections.Counter[str] = collections.Counter()
    identical_count = 0
    while phases.total() < count:
        out = Path(tempfile.mkdtemp(dir=folder))
        own_recipe = with_own_backup(recipe, out.name)
        pid = fork(own_recipe, out)
        time.sleep(rng.uniform(0, run_s))
        os.kill(pid, signal.SIGKILL)
        _, exit_status = os.waitpid(pid, 0)
        if not os.WIFSIGNALED(exit_status):  # It had finished already.
            continue
        phases[phase_of(out)] += 1
        if recipe.backup and phases.total() % 2:
            shutil.rmtree(out)
        if finish(own_recipe, out) == undisturbed:
            identical_count += 1
    return [name, count, identical_count, ", ".join(f"{phase} {kills}" for phase, kills in phases.most_common())]


def main(count: int) -> bool:
    """Print the table for `count` kills in all, and return whether every run ended as if undisturbed."""
    torch.set_num_threads(1)  # A fork has no other threads.
    with tempfile.TemporaryDirectory() as name:
        recipe = write_tiny("whisper", Path(name)).replace(steps=6, save_every=1, eval_every=2, sample_share=0)
        family = load_family(recipe)
        tracer = Tracer(family, Dataset.read(recipe).preprocessed(family), hardware.this_cpu())
        lean = Forecast(recipe.replace(**LEAN), tracer, tracer.hardware).estimate
        cases = {
            "resident": recipe,
            "disk offload": lean.recipe.replace(gpu_memory=int(0.9 * lean.peak_bytes)),
            "LoRA": recipe.replace(lora=2),
            "Hub": recipe.replace(backup="hf://me/run"),
        }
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
    return all(kills == identical_count for _, kills, identical_count, _ in rows)


if __name__ == "__main__":
    kill_count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    sys.exit(0 if main(kill_count) else 1)
