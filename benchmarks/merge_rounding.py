"""How much of a short LoRA run's gain is left once its adapter is merged into a bf16 base.

python -m benchmarks.merge_rounding

Every loss is transformers' own, computed in fp32, on the same held-out answers.
"""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nbmem
from benchmarks import harness

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS, HELD_OUT_ROWS = 40, 16
SETTINGS = {"lora": 8, "steps": 10, "batch_size": 2, "warmup_steps": 0, "eval_every": 10, "sample_share": 0}
RATES = 2e-5, 2e-4


def read_rows(name: str, count: int) -> list[list[str]]:
    """Return pairs of a prompt and an answer, spread evenly over one of E2E's files."""
    with harness.shared(f"data/text/e2e/{name}").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return [row[:2] for row in rows[:: len(rows) // count][:count]]


@torch.no_grad()
def held_out_loss(model: torch.nn.Module) -> float:
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    total, count = 0.0, 0
    for prompt, answer in read_rows("test.csv", HELD_OUT_ROWS):
        messages = [{"role": "user", "content": prompt}]
        opening = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        opening_ids, answer_ids = tokenizer([opening, answer + tokenizer.eos_token]).input_ids
        logits = model(torch.tensor([opening_ids + answer_ids]), logits_to_keep=len(answer_ids) + 1).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer_ids), reduction="sum").item()
        count += len(answer_ids)
    return total / count


def load(name: str | Path) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def rows(folder: Path) -> Iterator[list[str]]:
    with (folder / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "answer"], *read_rows("train.csv", TRAINING_ROWS)])
    base_loss = held_out_loss(load(BASE))
    for lr in RATES:
        run = nbmem.train(nbmem.Recipe(BASE, data=folder / "data.csv", lr=lr, **SETTINGS), folder / str(lr))
        exact = peft.PeftModel.from_pretrained(load(BASE), run.folder / "lora").merge_and_unload()
        exact_loss = held_out_loss(exact)
        for weight in exact.parameters():
            weight.data = weight.data.bfloat16().float()
        rounded_losses = held_out_loss(exact), held_out_loss(load(run.model))
        shares = [f"{(base_loss - loss) / (base_loss - exact_loss):.1%}" for loss in rounded_losses]
        yield [f"{lr:g}", f"{base_loss:.4f}", f"{exact_loss:.4f}", *shares]


if __name__ == "__main__":
    columns = "lr", "base's loss", "adapter's loss", "gain kept, rounded to nearest", "gain kept, nbmem's export"
    with tempfile.TemporaryDirectory() as scratch:
        harness.print_table(columns, rows(Path(scratch)))
