"""What the scripts that run TRL beside nbmem share: the same batches, the same settings and the same figures."""

import itertools
import time
from typing import Any

from transformers import Trainer, TrainerCallback

import nbmem
from nbmem.memory.budget import peak_resident_bytes
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.training.loader import Schedule

# fp32 without gradient checkpointing, which is TRL's fastest on a CPU, and nothing saved or drawn.
ON_THE_CPU = {
    "gradient_checkpointing": False,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": True,
}


def schedule_of(recipe: nbmem.Recipe, family: Family) -> Schedule:
    """Return the examples and the learning rate that nbmem has at each step."""
    return Schedule(family, Dataset.read(recipe).preprocessed(family).training, recipe)


def settings_like(recipe: nbmem.Recipe) -> dict[str, Any]:
    """Return the arguments with which TRL takes the recipe's steps on its rows in order, and logs each loss."""
    return ON_THE_CPU | {
        "per_device_train_batch_size": recipe.batch_size,
        "train_sampling_strategy": "sequential",
        "max_steps": recipe.steps,
        "learning_rate": recipe.lr,
        "warmup_steps": recipe.warmup_steps,
        "logging_steps": 1,
    }


class _Clock(TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends_s: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends_s.append(time.monotonic())


def train(trainer: Trainer) -> dict[str, Any]:
    """Train, and return each step's loss, the time of each but the first, and the process's peak memory."""
    clock = _Clock()
    trainer.add_callback(clock)
    trainer.train()
    return {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "steps_s": [end - start for start, end in itertools.pairwise(clock.ends_s)],
        "host_peak_bytes": peak_resident_bytes(),
    }
