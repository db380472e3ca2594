"""Qwen3.5, Gemma 4, LFM2 and Ministral 3 against transformers' own classes."""

import functools
import random

import pytest
import torch

from nbmem import Recipe, hardware
from nbmem.memory.device import Device
from nbmem.models import catalog
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import delta_rule
from nbmem.models.language.tiny_types import tiny_model, write_tiny_model
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan
from tests.techniques.gradients import gradient_error

TYPES = "qwen3_5", "gemma4", "lfm2", "mistral3"


@pytest.fixture(scope="module")
def recipe_of(tiny, tmp_path_factory):
    @functools.cache
    def recipe(model_type):
        return tiny("language").replace(model=write_tiny_model(tmp_path_factory.mktemp(model_type), model_type))

    return recipe


def first_step(recipe, **changes):
    plan = plain_plan(recipe, **{"clipping": "off", "max_grad_norm": "auto"} | changes)
    family = load_family(plan.recipe)
    examples = Dataset.read(plan.recipe).preprocessed(family).training[:6]
    (rows,) = family.task.batches(examples, len(examples), random.Random(0))
    with open_trainer(family, plan, Device(hardware.find("here")), rows, lambda *_: None) as trainer:
        loss = trainer.train_step(1, trainer.collator.for_training(rows, seed=0), 0.0).item()
        engine = trainer.engine
        return examples, loss, {name: 10 * engine.get(state["mean"]) for name, state in engine.optimizer_state.items()}


def plain_step(model, examples):
    count = sum(one.trained_tokens for one in examples)
    total = 0.0
    for one in examples:
        ids = torch.tensor([one.ids.tolist()])
        labels = ids.where(torch.from_numpy(one.is_trained), -100)
        loss = model(ids, labels=labels, use_cache=False).loss * one.trained_tokens / count
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad.flatten() for name, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("model_type", TYPES)
def test_loss_and_gradients(recipe_of, monkeypatch, model_type):
    monkeypatch.setattr(delta_rule, "CHUNK_TOKENS", 8)
    examples, loss, gradients = first_step(
        recipe_of(model_type), step_in_backward=True, checkpointing="deep", offload="cpu"
    )
    plain_loss, plain_gradients = plain_step(tiny_model(model_type), examples)
    assert loss == pytest.approx(plain_loss, rel=1e-5) and gradients.keys() == plain_gradients.keys()
    assert gradient_error(gradients, plain_gradients) < 1e-4


@pytest.mark.parametrize(
    "name", ["qwen3.5-0.8b", "qwen3.5-2b", "qwen3.5-4b", "qwen3.5-9b", "gemma-4-e2b", "gemma-4-e4b", "lfm2.5-1.2b"]
)
def test_counts(name):
    assert (
        load_family(Recipe(name)).model.architecture.skeleton.num_parameters() == catalog.models()[name][1].parameters
    )
