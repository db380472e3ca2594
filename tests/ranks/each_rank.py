"""What each rank of the `on_ranks` fixture runs: one training loop after another, so that torch is imported once."""

import hashlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from nbmem import Recipe, hardware
from nbmem.memory.budget import Budget
from nbmem.memory.ranks import ALONE
from nbmem.models.family import load_family
from nbmem.runs.folder import RunFolder
from nbmem.training.data import Data
from nbmem.training.loop import Loop
from nbmem.training.workbench import Workbench
from nbmem.worker.examining import plain_plan
from nbmem.worker.team import Team


def train(recipe, changes, out, ranks=ALONE):
    """With dropout off. Each rank leaves a hash of the weights as it sees them after the last step."""
    plan = plain_plan(recipe.replace(gpus=ranks.count), **{"steps": 2, "save_every": 1, "eval_every": 99} | changes)
    family, train_step = load_family(plan.recipe), Workbench.train_step

    def step_and_hash(bench, *arguments, **options):
        loss, digest = train_step(bench, *arguments, **options), hashlib.sha256()
        for tensor in bench.engine.tensors.values():
            digest.update(bench.engine.get(tensor).flatten().view(torch.uint8).numpy())
        (out / f"rank-{ranks.index}.sha256").write_text(digest.hexdigest())
        return loss

    out.mkdir(exist_ok=True)
    with (
        mock.patch.object(Workbench, "train_step", step_and_hash),
        mock.patch.object(torch.nn.Dropout, "forward", lambda _, values: values),
    ):
        data, budget = Data.read(plan.recipe).screened(family), Budget.of(plan.recipe, hardware.this_cpu())
        Loop(family, data, plan, budget, RunFolder(out), lambda: False, ranks).run()


if __name__ == "__main__":
    team = Team(print)
    team.join(on_gpu=False)
    for recipe, changes, out in json.loads(sys.argv[1]):
        train(Recipe(**recipe), changes, Path(out), team.ranks)
    team.leave()
