"""TRL's SFTTrainer, in fp32 with AdamW, on the batches that nbmem would train on. It prints its figures as JSON.

python -m benchmarks.stock_sft RECIPE.yaml OUT [padding-free] [shuffled]

TRL makes the tokens and their mask itself. It gets the prompt already templated, because from a conversation it would
also train the newline that follows the end of the turn.
"""

import itertools
import json
import sys
import time

import torch
from datasets import Dataset as Rows
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import nbmem
from nbmem.memory.budget import peak_resident_bytes
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.loader import Schedule


class Clock(TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.ends_s: list[float] = []

    def on_step_end(self, *_, **__) -> None:
        self.ends_s.append(time.monotonic())


def main(recipe: nbmem.Recipe, out: str, how: list[str]) -> None:
    family = load_family(recipe)
    schedule = Schedule(family, Dataset.read(recipe).preprocessed(family).training, recipe)
    steps = [schedule.examples(step) for step in range(1, recipe.steps + 1)]
    tokenizer = AutoTokenizer.from_pretrained(family.source.hub_id)
    rows = []
    for example in itertools.chain.from_iterable(steps):
        *before, answer = example.source.turns
        asked = [{"role": turn.role, "content": turn.text} for turn in before]
        prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        rows.append({"prompt": prompt, "completion": answer.text})
    arguments = SFTConfig(
        out,
        per_device_train_batch_size=recipe.batch_size,
        train_sampling_strategy="random" if "shuffled" in how else "sequential",
        max_steps=recipe.steps,
        learning_rate=recipe.lr,
        warmup_steps=recipe.warmup_steps,
        gradient_checkpointing=False,
        padding_free="padding-free" in how,
        max_length=None,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = AutoModelForCausalLM.from_pretrained(family.source.hub_id, dtype=torch.float32)
    clock = Clock()
    trainer = SFTTrainer(model, arguments, None, Rows.from_list(rows), processing_class=tokenizer, callbacks=[clock])
    trainer.train()
    trainer.save_model()
    figures = {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "steps_s": [end - start for start, end in itertools.pairwise(clock.ends_s)],
        "answer_tokens": [sum(example.trained_tokens for example in step) for step in steps],
        "host_peak_bytes": peak_resident_bytes(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]), sys.argv[2], sys.argv[3:])
