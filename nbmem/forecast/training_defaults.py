"""The `auto`s that follow from the family and the amount of data: batch size, steps, learning rate and clipping."""

import math
import random
from collections.abc import Sequence
from typing import Any

from nbmem.data.examples import Example
from nbmem.forecast.wording import quote_settings
from nbmem.models.catalog import FamilySpec
from nbmem.models.family import Family
from nbmem.recipe import Recipe

STEPS_WITHOUT_DATA = 1000
# A small dataset takes more than the family's default number of epochs to reach its `min_steps`. Beyond this multiple
# of that number, the default learning rate is lowered, but never below the share `LEAST_LR_SHARE` of itself.
MOST_EPOCHS_AT_FULL_LR = 1.5
LEAST_LR_SHARE = 0.5


def with_training_defaults(recipe: Recipe, family: Family, examples: Sequence[Example]) -> tuple[Recipe, list[str]]:
    """Return the recipe with those settings decided, and a sentence on the reason for each but `steps`."""
    chosen: dict[str, Any] = {}
    if recipe.batch_size == "auto":
        chosen["batch_size"] = _default_batch_size(recipe, family, examples)
    if recipe.max_grad_norm == "auto" and recipe.clipping != "off":
        chosen["max_grad_norm"] = family.spec.max_grad_norm
    reasons = [f"{quote_settings(chosen)}: the default for this model."] if chosen else []
    options = family.task.decided_options(examples)
    if options:
        chosen["options"] = {**recipe.options, **options}
        reasons.append(f"{quote_settings(options)}: the default for such data.")

    overtraining = 1.0  # How many times the default number of epochs a run of the default length takes.
    if recipe.steps == "auto":
        epoch_steps = steps_per_epoch(family, examples, chosen.get("batch_size", recipe.batch_size))
        if not epoch_steps:
            steps = STEPS_WITHOUT_DATA
        elif recipe.epochs:
            steps = math.ceil(recipe.epochs * epoch_steps)
        else:
            steps = default_steps(family.spec, epoch_steps)
            overtraining = steps / epoch_steps / family.spec.epochs
        chosen |= {"steps": steps, "epochs": None}

    if recipe.lr == "auto":
        methods = ["DPO"] if family.task.reference else []
        if recipe.lora:
            methods.append("LoRA")
        decided_so_far = recipe.replace(**chosen)
        default_lr = family.default_lr(decided_so_far)
        if default_lr == family.task.highest_default_lr(decided_so_far):
            methods.append("replay" if recipe.replay_data else "packed examples")
        chosen["lr"], why = _choose_lr(default_lr, overtraining, " with ".join(methods))
        reasons.insert(0, f"`lr={chosen['lr']:g}`: {why}.")
    return recipe.replace(**chosen), reasons


def steps_per_epoch(family: Family, examples: Sequence[Example], batch_size: int) -> int:
    """Return how many steps it takes to train on every example once, or 0 if there are none."""
    if not examples:
        return 0
    return len(family.task.batches(examples, batch_size, random.Random(0)))


def default_steps(spec: FamilySpec, epoch_steps: int) -> int:
    """Return the family's default epochs in steps, held between its limits. No limit cuts the first epoch short."""
    steps = math.ceil(spec.epochs * epoch_steps)
    steps = min(max(steps, spec.min_steps), spec.max_steps)
    return max(steps, epoch_steps)


def _default_batch_size(recipe: Recipe, family: Family, examples: Sequence[Example]) -> int:
    """Return the task's default, at most the number of examples, rounded up so that every rank has an equal share."""
    batch_size = family.task.default_batch_size(examples, family.spec.batch_size)
    batch_size = min(batch_size, len(examples) or family.spec.batch_size)
    per_rank = math.ceil(batch_size / recipe.gpus)
    if recipe.micro_batch_size != "auto":
        per_rank = max(per_rank, int(recipe.micro_batch_size))
    return recipe.gpus * max(1, per_rank)


def _choose_lr(default_lr: float, overtraining: float, method: str) -> tuple[float, str]:
    """Return the learning rate and why. It is lowered if the run has many more epochs than the family's default."""
    if overtraining <= MOST_EPOCHS_AT_FULL_LR:
        return default_lr, f"the default for {method} on this model" if method else "the default for this model"
    # Adam moves a weight by about the learning rate times the square root of the steps, and this keeps that the same.
    lr = default_lr * max(LEAST_LR_SHARE, overtraining**-0.5)
    why = f"less than the default of {default_lr:g}, because so few examples are each met many times"
    return float(f"{lr:.2g}"), why
