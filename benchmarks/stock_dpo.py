"""TRL's DPOTrainer, in fp32 with AdamW, on the batches that nbmem would train on. It prints its figures as JSON.

python -m benchmarks.stock_dpo RECIPE.yaml OUT

TRL gets the pairs as conversations, and makes the tokens itself. It computes the reference beforehand, which is its
leanest way, and holds no second model.
"""

import json
import sys

import torch
from datasets import Dataset as Rows
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import nbmem
from benchmarks import trl_runs
from nbmem.models.family import load_family


def main(recipe: nbmem.Recipe, out: str) -> None:
    family = load_family(recipe)
    schedule = trl_runs.schedule_of(recipe, family)
    rows = []
    for step in range(1, recipe.steps + 1):
        for pair in schedule.examples(step):
            *prompt, chosen = [{"role": turn.role, "content": turn.text} for turn in pair.source.turns]
            rejected = {"role": "assistant", "content": pair.source.rejected.turns[-1].text}
            rows.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    arguments = DPOConfig(out, precompute_ref_log_probs=True, **trl_runs.settings_like(recipe))
    model = AutoModelForCausalLM.from_pretrained(family.source.hub_id, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    # transformers' warm-up begins at 0 and nbmem's one step later, so TRL is given nbmem's learning rates.
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: schedule.lr(min(done + 1, recipe.steps)) / recipe.lr
    )
    trainer = DPOTrainer(
        model,
        args=arguments,
        train_dataset=Rows.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(family.source.hub_id),
        optimizers=(optimizer, rates),
    )
    print(json.dumps(trl_runs.train(trainer)))


if __name__ == "__main__":
    main(nbmem.Recipe.load(sys.argv[1]), sys.argv[2])
