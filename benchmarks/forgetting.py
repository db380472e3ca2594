"""What SmolLM2-135M forgets, with replay and without, beside TRL's full fine-tune and its LoRA.

python -m benchmarks.forgetting [label] [json] [time] [--seeds 0 1 2] [--sides default replay=0 trl trl-lora]

Plain transformers judges every side. The TRL sides need `pip install trl peft`.
"""

import argparse
import json
import os
import resource
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import nbmem
from benchmarks import harness, trl_runs
from benchmarks.forgetting_data import QUESTIONS, Row, is_right, json_rows, label_rows
from nbmem.models.dataset import Dataset
from nbmem.runs.folder import RunFolder
from nbmem.training.general_set import GeneralSet

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIDES = "default", "replay=0", "trl", "trl-lora"
TASKS = {"label": label_rows, "json": json_rows}
TRAINING_ROWS, VALIDATION_ROWS, TEST_ROWS = 160, 2, 100
ANSWER_TOKENS = 28
TIMED_STEPS = 300
LORA_RANK, LORA_LR = 16, 2e-4


def cpu_s() -> float:
    """Return the processor time of this process and of those that it has waited for. Other load changes it little."""
    usages = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def recipe_for(rows: Sequence[Row], folder: Path, **settings: Any) -> nbmem.Recipe:
    """Return the default recipe for these rows, but with no samples and hardly any validation: a judge comes later."""
    lines = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in rows]
    data, held_out = folder / "train.jsonl", folder / "validation.jsonl"
    data.write_text("\n".join(lines[VALIDATION_ROWS:]))
    held_out.write_text("\n".join(lines[:VALIDATION_ROWS]))
    return nbmem.Recipe(BASE, data=data, validation_data=held_out, sample_share=0, **settings)


def answer(model: Any, prompts: Sequence[str], most_tokens: int = ANSWER_TOKENS) -> list[str]:
    """Return the model's greedy answers."""
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.eval().generate(**inputs, max_new_tokens=most_tokens, do_sample=False)
    return tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def task_score(model: Any, rows: Sequence[Row]) -> float:
    """Return the share of the labels, or of the JSON's fields, that the model gets right."""

    def share_right(output: str, label: str) -> float:
        if not label.startswith("{"):
            return output.strip() == label
        fields = json.loads(label)
        try:
            given = dict(json.loads(output))
        except (ValueError, TypeError):
            return 0.0
        return sum(given.get(name) == value for name, value in fields.items()) / len(fields)

    prompts, labels = zip(*rows, strict=True)
    outputs = answer(model, prompts, max(map(len, labels)) // 2 + 4)
    return sum(map(share_right, outputs, labels)) / len(rows)


def known(model: Any) -> set[str]:
    """Return the general questions that the model answers rightly."""
    answers = zip(QUESTIONS, answer(model, list(QUESTIONS)), strict=True)
    return {question for question, said in answers if is_right(question, said)}


def seen_in_replay(run: nbmem.Run) -> set[str]:
    """Return the general questions that the base happened to write itself."""
    general = GeneralSet.read(RunFolder(run.folder), Dataset())
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    written = "\n".join(tokenizer.decode(row["ids"]) for row, _ in general.replayed).lower()
    return {question for question in QUESTIONS if question.lower().rstrip("?.") in written}


def train_with_trl(recipe: nbmem.Recipe, folder: Path, *, lora: bool) -> Any:
    """Return the model that `SFTTrainer` makes of the same training rows, with nbmem's length, batch and schedule."""
    from datasets import Dataset as Rows
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    planned = nbmem.plan(recipe.replace(replay=0))
    turns = [[{"role": turn.role, "content": turn.text} for turn in one.turns] for one in Dataset.read(recipe).training]
    arguments = SFTConfig(
        str(folder),
        per_device_train_batch_size=planned.batch_size,
        max_steps=planned.steps,
        learning_rate=LORA_LR if lora else planned.lr,
        warmup_steps=planned.warmup_steps,
        seed=recipe.seed,
        logging_strategy="no",
        **trl_runs.ON_THE_CPU,
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32),
        arguments,
        train_dataset=Rows.from_list([{"prompt": [asked], "completion": [said]} for asked, said in turns]),
        peft_config=LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear") if lora else None,
    )
    trainer.train()
    return trainer.model.merge_and_unload() if lora else trainer.model


def language(task: str, folder: Path, seeds: Sequence[int], sides: Sequence[str]) -> None:
    """Score each side on the task, and on the general questions as a share of the base's score."""
    rows = TASKS[task](TEST_ROWS + VALIDATION_ROWS + TRAINING_ROWS, 0)
    known_by_base = known(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32))

    def table_row(side: str, seed: int) -> list[Any]:
        recipe = recipe_for(rows[TEST_ROWS:], folder, seed=seed, replay="auto" if side == "default" else 0)
        asked, drift = set(QUESTIONS), ""
        with tempfile.TemporaryDirectory(dir=folder) as out:
            if side.startswith("trl"):
                model = train_with_trl(recipe, Path(out), lora=side == "trl-lora")
            else:
                run = nbmem.train(recipe, out)
                model = AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.float32)
                asked -= seen_in_replay(run)
                drift = f"{run.forgetting['drift']:.3f}"
            right, of_base = len(known(model) & asked), len(known_by_base & asked)
            score = f"{task_score(model, rows[:TEST_ROWS]):.1%}"
        return [side, seed, score, f"{right} of {len(asked)}", f"{right / of_base:.0%} of {of_base}", drift]

    columns = f"{task} task", "seed", "task score", "questions right", "kept of the base's", "drift"
    harness.print_table(columns, (table_row(side, seed) for seed in seeds for side in sides))


def added_time(folder: Path) -> None:
    """Time whole runs on the label task, whose short rows make replay cost the most, each with an empty cache."""
    rows = label_rows(VALIDATION_ROWS + TRAINING_ROWS, 0)
    seconds = {}
    for replay in (0, "auto"):
        os.environ["NBMEM_CACHE"] = str(folder / f"cache-{replay}")
        started_s = cpu_s()
        harness.train(recipe_for(rows, folder, steps=TIMED_STEPS, replay=replay))
        seconds[replay] = cpu_s() - started_s
    row = [f"{seconds[0]:.0f}", f"{seconds['auto']:.0f}", f"{seconds['auto'] / seconds[0] - 1:+.0%}"]
    harness.print_table([f"CPU-seconds of {TIMED_STEPS} steps, replay=0", "default", "added"], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    asked = parser.parse_args()
    parts: dict[str, Callable[[Path], None]] = {
        "label": lambda folder: language("label", folder, asked.seeds, asked.sides),
        "json": lambda folder: language("json", folder, asked.seeds, asked.sides),
        "time": added_time,
    }
    for name in asked.parts or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
