"""transformers' Trainer on the very tensors that nbmem would train on. It prints its figures as JSON.

python -m benchmarks.stock_trainer RECIPE.yaml
"""

import contextlib
import itertools
import json
import sys
import tempfile
import time

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, WhisperForConditionalGeneration

import nbmem
from nbmem.memory.budget import peak_resident_bytes
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.loader import Collator


class Watch(TrainerCallback):
    """Counts tensors during the first steps, and times the others with nothing counting."""

    def __init__(self, counted_steps: int) -> None:
        self.counted_steps = counted_steps
        self.ends_s = []
        self.counting = contextlib.ExitStack()

    def on_train_begin(self, *_, **__) -> None:
        self.memory = self.counting.enter_context(nbmem.track())

    def on_step_end(self, _, state, *__, **___) -> None:
        if state.global_step >= self.counted_steps:
            self.counting.close()
            self.ends_s.append(time.monotonic())


def main(recipe: nbmem.Recipe) -> None:
    """Train as the recipe says, and print the time of each step and the peaks of memory."""
    family = load_family(recipe)
    examples = Dataset.read(recipe).preprocessed(family).training
    batch = Collator(family, [None]).for_training(examples, seed=0)
    rows = [
        {"input_features": one, "labels": other}
        for one, other in zip(batch["0/features"], batch["labels"], strict=True)
    ]
    if recipe.random_weights:
        model = WhisperForConditionalGeneration(family.model.config)
    else:
        model = WhisperForConditionalGeneration.from_pretrained(family.source.hub_id, dtype=torch.float32)
    model.config.use_cache = False
    model.model.encoder.embed_positions.requires_grad_(False)
    if recipe.train == "decoder":
        model.freeze_encoder()
    # AdamW's state exists only from the second step on. Adafactor has next to none.
    watch = Watch(counted_steps=1 if recipe.optimizer == "adafactor" else 2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=recipe.batch_size,
            max_steps=recipe.steps,
            learning_rate=1e-5,
            optim="adafactor" if recipe.optimizer == "adafactor" else "adamw_torch_fused",
            gradient_checkpointing=recipe.checkpointing == "blocks",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        Trainer(model, arguments, train_dataset=rows, callbacks=[watch]).train()
    steps_s = [end - start for start, end in itertools.pairwise(watch.ends_s)]
    sizes = {"peak_bytes": watch.memory.peak_bytes, "host_peak_bytes": peak_resident_bytes()}
    print(json.dumps({"steps_s": steps_s} | sizes))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]))
