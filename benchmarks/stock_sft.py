"""TRL's SFTTrainer, in fp32 with AdamW, on the batches that nbmem would train on. It prints its figures as JSON.

python -m benchmarks.stock_sft RECIPE.yaml OUT [padding-free] [shuffled]

TRL makes the tokens and their mask itself. It gets the prompt already templated, because from a conversation it would
also train the newline that follows the end of the turn.
"""

import itertools
import json
import sys

import torch
from datasets import Dataset as Rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import nbmem
from benchmarks import trl_runs
from nbmem.models.family import load_family


def main(recipe: nbmem.Recipe, out: str, how: list[str]) -> None:
    family = load_family(recipe)
    schedule = trl_runs.schedule_of(recipe, family)
    steps = [schedule.examples(step) for step in range(1, recipe.steps + 1)]
    tokenizer = AutoTokenizer.from_pretrained(family.source.hub_id)
    rows = []
    for example in itertools.chain.from_iterable(steps):
        *before, answer = example.source.turns
        asked = [{"role": turn.role, "content": turn.text} for turn in before]
        prompt = tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True)
        rows.append({"prompt": prompt, "completion": answer.text})
    order = {"train_sampling_strategy": "random"} if "shuffled" in how else {}
    settings = trl_runs.settings_like(recipe) | order
    arguments = SFTConfig(out, padding_free="padding-free" in how, max_length=None, **settings)
    model = AutoModelForCausalLM.from_pretrained(family.source.hub_id, dtype=torch.float32)
    trainer = SFTTrainer(model, arguments, None, Rows.from_list(rows), processing_class=tokenizer)
    figures = trl_runs.train(trainer)
    trainer.save_model()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]), sys.argv[2], sys.argv[3:])
