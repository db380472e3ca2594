"""DPO of SmolLM2-135M beside TRL's DPOTrainer on the same batches, and with nbmem's defaults.

python -m benchmarks.preferences [beside-trl|defaults] [STEPS]

`beside-trl` needs `pip install trl`. The pairs are made of E2E's descriptions of restaurants: the chosen answer
describes the restaurant in the prompt, and the rejected one another of the same name.
"""

import csv
import json
import random
import sys
import tempfile
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.language import PLAIN
from nbmem.units import format_bytes


def write_pairs(file: Path, split: str, count: int) -> Path:
    with harness.shared(f"data/text/e2e/{split}.csv").open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    rng = random.Random(0)
    pairs = []
    for row in rng.sample(rows, len(rows)):
        name = row["mr"].partition("]")[0]
        namesakes = [other for other in rows if other["mr"].startswith(name) and other["mr"] != row["mr"]]
        if namesakes:
            pairs.append({"prompt": row["mr"], "chosen": row["ref"], "rejected": rng.choice(namesakes)["ref"]})
    file.write_text(json.dumps(pairs[:count]))
    return file


def beside_trl(folder: Path, steps: int = 8) -> None:
    """Take the same steps in fp32 with AdamW, at nbmem's default learning rate for DPO."""
    data = write_pairs(folder / "train.json", "train", 4 * steps)
    held = write_pairs(folder / "held.json", "test", 2)
    settings = {"batch_size": 4, "steps": steps, "warmup_steps": 1, "lr": 1e-5, "sample_share": 0}
    recipe = nbmem.Recipe("smollm2-135m", data=data, validation_data=held, **settings | PLAIN)
    ours = harness.train(recipe)
    theirs = harness.train_with_peer("stock_dpo", recipe, folder, folder / "trl")
    rows = [
        [step, f"{their:.6f}", f"{our:.6f}", f"{our / their - 1:+.3%}"]
        for step, (their, our) in enumerate(zip(theirs["losses"], ours["losses"], strict=True), 1)
    ]
    harness.print_table(["step", "TRL", "nbmem", "off by"], rows)
    their_size, our_size = (format_bytes(result["host_peak_bytes"]) for result in (theirs, ours))
    print(f"\nThe whole process took {their_size} in TRL, and {our_size} in nbmem.")


def defaults(folder: Path, steps: int | str = "auto") -> None:
    """Train with every other setting at its default, and score held-out pairs."""
    data = write_pairs(folder / "train.json", "train", 200)
    held = write_pairs(folder / "held.json", "test", 50)
    run = nbmem.train(nbmem.Recipe("smollm2-135m", data=data, validation_data=held, steps=steps), folder / "run")
    print(f"\n{run.steps} steps. {run.verdict}\nBefore: {run.before}\nAfter: {run.after}")


if __name__ == "__main__":
    benchmarks = {"beside-trl": beside_trl, "defaults": defaults}
    for name in sys.argv[1:2] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder), *map(int, sys.argv[2:]))
