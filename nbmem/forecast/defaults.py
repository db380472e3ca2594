"""The `auto` settings that follow from the family and the amount of data, and not from memory."""

import math
import random
from typing import Any

from nbmem.models.family import Family
from nbmem.recipe import Recipe
from nbmem.training.data import Data

STEPS_WITHOUT_DATA, LONGEST_WARMUP = 1000, 500
SAVE_EVERY_S = 10 * 60


def decide_length(recipe: Recipe, family: Family, data: Data) -> tuple[Recipe, list[str]]:
    entry, count = family.entry, len(data.training)
    chosen: dict[str, Any] = {}
    batch_size = recipe.batch_size
    if batch_size == "auto":
        least = 1 if recipe.micro_batch_size == "auto" else int(recipe.micro_batch_size)
        usual_size = min(entry.batch_size, count or entry.batch_size)
        batch_size = chosen["batch_size"] = recipe.gpus * max(least, -(-usual_size // recipe.gpus))
    steps, reasons = recipe.steps, []
    if steps == "auto":
        per_epoch = len(family.batches(data.training, int(batch_size), random.Random(0))) if count else 0
        if not count:
            steps, why = STEPS_WITHOUT_DATA, "a guess, for there is no data to go by"
        else:
            steps = math.ceil((recipe.epochs or entry.epochs) * per_epoch)
            steps = steps if recipe.epochs else min(max(steps, entry.min_steps), entry.max_steps)
            why = f"{steps / per_epoch:.3g} passes over {count:,} examples"
        chosen |= {"steps": steps, "epochs": None}
        reasons.append(f"steps={steps}: {why}.")
    defaults = {
        "lr": (family.source.entry and family.source.entry.lr) or entry.lr,
        "warmup_steps": min(LONGEST_WARMUP, int(steps) // 10),
        "max_grad_norm": "auto" if recipe.clipping == "off" else entry.max_grad_norm,
    }
    chosen |= {name: value for name, value in defaults.items() if getattr(recipe, name) == "auto" != value}
    if usual := [f"{name}={chosen[name]}" for name in ("batch_size", *defaults) if name in chosen]:
        reasons.append(f"{', '.join(usual)}: usual for this model and this length of run.")
    return recipe.replace(**chosen), reasons


def decide_pauses(recipe: Recipe, data: Data, step_s: float, save_s: float) -> tuple[Recipe, list[str]]:
    """Neither saving nor scoring should take more than a tenth of the time."""
    steps = int(recipe.steps)
    scoring_steps = len(data.validation) / int(recipe.batch_size) / 3
    defaults = {
        "save_every": min(steps, math.ceil(max(SAVE_EVERY_S, 10 * save_s) / step_s)),
        "eval_every": min(steps, math.ceil(max(steps / 5, 10 * scoring_steps, 10))),
    }
    chosen = {name: value for name, value in defaults.items() if getattr(recipe, name) == "auto"}
    named = ", ".join(f"{name}={value}" for name, value in chosen.items())
    return recipe.replace(**chosen), [f"{named}: often, but for a tenth of the time at most."] if chosen else []
