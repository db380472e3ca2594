"""SmolLM2-135M at nbmem's defaults but `replay=0`, beside TRL's SFTTrainer, in examples a second.

python -m benchmarks.shared_starts [e2e] [system] [--steps 6] [--ways 4]

`e2e` is E2E as it is, for which the model's template writes its own short system prompt. `system` gives every row one
of 200 tokens. TRL runs in fp32 without gradient checkpointing, in each of the ways in `WAYS`. In each row of the table
the two sides take turns at the machine, with the same allocator. The first steps are not timed.
"""

import argparse
import csv
import json
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

from transformers import AutoTokenizer

import nbmem
from benchmarks import harness
from benchmarks.turns import in_turns
from nbmem.models import catalog

MODEL = "smollm2-135m"
SYSTEM_TOKENS = 200
UNTIMED_STEPS = 2
# nbmem's worker gives freed tensors back to the system at once. Keeping them takes more RAM, and is faster.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
# Each way's arguments for stock_sft.py, and its environment. nbmem's batches are sorted by length.
WAYS = {
    "nbmem's batches": ([], {}),
    "nbmem's batches, freed memory kept": ([], KEEP_FREED_MEMORY),
    "nbmem's batches, padding-free": (["padding-free"], {}),
    "its own shuffled batches": (["shuffled"], {}),
}
INSTRUCTIONS = (
    "You write short descriptions of restaurants for a city guide. Each request lists facts about one place, as names "
    "with values in square brackets. Mention every fact once, and add none of your own. Write one or two plain "
    "sentences, in British English, and begin with the name of the place if that reads well. "
)


def with_system_prompt(folder: Path) -> Path:
    """Write E2E as conversations that all begin with one system prompt, and return the file."""
    tokenizer = AutoTokenizer.from_pretrained(catalog.models()[MODEL][1].hub_id)
    system = tokenizer.decode(tokenizer(4 * INSTRUCTIONS).input_ids[:SYSTEM_TOKENS]).strip()
    with harness.shared("data/text/e2e/train.csv").open(encoding="utf-8") as file:
        said = [{"system": system, "user": row["mr"], "assistant": row["ref"]} for row in csv.DictReader(file)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns.items()]} for turns in said]
    path = folder / "system.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return path


def examples_per_s(result: dict, recipe: nbmem.Recipe) -> float:
    steps_s = result["steps_s"][UNTIMED_STEPS - recipe.steps :]
    return recipe.batch_size * len(steps_s) / (sum(steps_s) / 2)  # Each side had the machine for half of that time.


def rows(name: str, steps: int, ways: int, folder: Path) -> Iterator[list[str]]:
    data = with_system_prompt(folder) if name == "system" else harness.shared("data/text/e2e/train.csv")
    held_out = folder / "held.csv"  # Validation is not timed, so it is kept short.
    held_out.write_text("mr,ref\nname[Aromi],Aromi is a restaurant.\n")
    asked = nbmem.Recipe(MODEL, data=data, validation_data=held_out, replay=0, steps=steps, sample_share=0)
    decided = nbmem.estimate(asked, hardware="here").recipe
    for way, (arguments, environment) in list(WAYS.items())[:ways]:
        trl = partial(harness.train_with_peer, "stock_sft", decided, folder, folder / "trl", *arguments)
        with mock.patch.dict(os.environ, environment):
            theirs, ours = in_turns(trl, partial(harness.train, asked))
        their_rate, our_rate = (examples_per_s(side, decided) for side in (theirs, ours))
        loss_error = max(abs(our / their - 1) for our, their in zip(ours["losses"], theirs["losses"], strict=True))
        losses = "other batches" if "shuffled" in arguments else f"{loss_error:.2%}"
        yield [name, way, f"{their_rate:.2f}", f"{our_rate:.2f}", f"{our_rate / their_rate:.2f}", losses]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["e2e", "system"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--ways", type=int, default=len(WAYS), help="How many of the ways to run, from the first.")
    given = parser.parse_args()
    columns = "data", "TRL with", "TRL", "nbmem", "times as fast", "losses differ by at most"
    with tempfile.TemporaryDirectory() as name:
        harness.print_table(
            columns, (row for one in given.names for row in rows(one, given.steps, given.ways, Path(name)))
        )
