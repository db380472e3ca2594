"""What each rank of the `on_ranks` fixture runs: one training loop after another, so that torch is imported once."""

import hashlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from nbmem import Recipe, hardware
from nbmem.memory.budget import Budget
from nbmem.memory.process_group import ALONE
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.runs.folder import RunFolder
from nbmem.training.loop import Loop
from nbmem.training.trainer import Trainer
from nbmem.worker.doctor import plain_plan
from nbmem.worker.rendezvous import Rendezvous


def train(recipe, changes, out, ranks=ALONE):
    """Train with dropout off.

    Each rank leaves a hash of the weights as it sees them after the last step, and for each step the mask that dropout
    would have drawn next.
    """
    plan = plain_plan(recipe.replace(gpus=ranks.count), **{"steps": 2, "save_every": 1, "eval_every": 99} | changes)
    family = load_family(plan.recipe)
    train_step = Trainer.train_step
    masks = []

    def step_and_hash(trainer, *arguments, **options):
        loss = train_step(trainer, *arguments, **options)
        digest = hashlib.sha256()
        for tensor in trainer.engine.tensors.values():
            digest.update(trainer.engine.get(tensor).flatten().view(torch.uint8).numpy())
        (out / f"rank-{ranks.index}.sha256").write_text(digest.hexdigest())
        masks.append(str(torch.nn.functional.dropout(torch.ones(64)).bool().tolist()))
        (out / f"rank-{ranks.index}.masks").write_text(json.dumps(masks))
        return loss

    out.mkdir(exist_ok=True)
    if ranks.is_main:
        RunFolder(out).plan.write_text("{}")  # The loop adds to it.
    with (
        mock.patch.object(Trainer, "train_step", step_and_hash),
        mock.patch.object(torch.nn.Dropout, "forward", lambda _, values: values),
    ):
        data, budget = Dataset.read(plan.recipe).preprocessed(family), Budget.of(plan.recipe, hardware.this_cpu())
        Loop(family, data, plan, budget, RunFolder(out), lambda: False, ranks).run()


if __name__ == "__main__":
    rendezvous = Rendezvous(print)
    rendezvous.join(on_gpu=False)
    for recipe, changes, out in json.loads(sys.argv[1]):
        train(Recipe(**recipe), changes, Path(out), rendezvous.ranks)
    rendezvous.leave()
    # As the worker ends. If Python shuts down while a thread of gloo's waits for the GIL, the process aborts.
    os._exit(0)
