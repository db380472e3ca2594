"""Tiny models of the types in tiny_types.py, and one step of each: in nbmem, and in plain transformers."""

import random
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language.tiny import tiny_tokenizer
from nbmem.models.language.tiny_types import tiny_model
from nbmem.techniques.optimizers import BETAS
from nbmem.techniques.row_updates import RowUpdater
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan

TYPES = "qwen3_5", "gemma4", "lfm2", "mistral3"
TABLE = "model.language_model.embed_tokens_per_layer.weight"


@torch.no_grad()
def lifelike_model(model_type):
    """Return a tiny model in which a mistake shows: no two norms are alike, and a recurrence remembers for long."""
    model = tiny_model(model_type)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.get_decoder().state_dict().items():
        if name.endswith(("conv.weight", "conv1d.weight")):
            tensor.mul_(20)
        elif name.endswith("A_log"):
            tensor.sub_(5)
        elif tensor.ndim == 1:
            tensor.add_(0.2 * torch.randn(tensor.shape, generator=generator))
        if model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
            tensor.mul_(0.125)  # Gemma 4 does not scale its scores. At 1, a softmax would magnify every rounding.
    return model


def save(model, folder):
    tiny_tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@dataclass
class Step:
    """What one step found. Tensors are on the host, by name."""

    examples: list
    loss: float
    gradients: dict[str, Tensor]  # Flat, as the optimizer got them.
    start: dict[str, Tensor]  # The trained weights before the step.
    end: dict[str, Tensor]
    norm: float  # Of all gradients, before clipping.
    skipped: bool


def first_step(recipe, lr=0.0, before=lambda trainer: None, **changes):
    """Take one step on four examples of three lengths, with AdamW and no clipping unless `changes` say otherwise."""
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto"} | changes)
    family = load_family(plan.recipe)
    examples = Dataset.read(plan.recipe).preprocessed(family).training[:4]
    (rows,) = family.task.batches(examples, len(examples), random.Random(0))
    gradients = {}
    update_rows = RowUpdater._update_rows

    def note_and_update(updater, trained, gradient, numbers):
        dense = torch.zeros(trained.table.weight.shape).index_copy_(0, gradient.ids, gradient.values)
        gradients[trained.name] = dense.flatten()
        update_rows(updater, trained, gradient, numbers)

    with (
        open_trainer(family, plan, Device(hardware.find("here")), rows, lambda *_: None) as trainer,
        mock.patch.object(RowUpdater, "_update_rows", note_and_update),
    ):
        engine = trainer.engine
        before(trainer)
        start = {name: engine.get(weight) for name, weight in engine.trained().items()}
        loss = trainer.train_step(1, trainer.collator.for_training(rows, seed=0), lr).item()
        end = {name: engine.get(weight) for name, weight in engine.trained().items()}
        for name, state in engine.optimizer_state.items():
            if "mean" in state:
                gradients[name] = engine.get(state["mean"]) / (1 - BETAS[0])
        updater = engine.updater
        skipped = updater.overflows.skipped_steps > 0
        return Step(examples, loss, gradients, start, end, updater.clipper.previous_norm, skipped)


def plain_step(model, examples, loss_scale=1.0):
    """Return transformers' own loss and flat gradients, of one example at a time, so with no padding or packing."""
    model.zero_grad()
    count = sum(one.trained_tokens for one in examples)
    total = 0.0
    for one in examples:
        ids = torch.tensor([one.ids.tolist()])
        labels = ids.where(torch.from_numpy(one.is_trained), -100)
        loss = model(ids, labels=labels, use_cache=False).loss * one.trained_tokens / count
        (loss * loss_scale).backward()
        total += loss.item()
    weights = model.named_parameters()
    return total, {name: one.grad.float().flatten() / loss_scale for name, one in weights if one.grad is not None}
