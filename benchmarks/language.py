"""Language models: SmolLM2 beside TRL, and Qwen3-4B at full size.

python -m benchmarks.language [quality|full-size]

`quality` needs `pip install trl`.
"""

import csv
import sys
import tempfile
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.whisper_large import LEANEST
from nbmem.models import catalog

RATES = 1e-4, 3e-4, 1e-3
PLAIN = {"precision": "fp32", "optimizer": "adamw", "step_in_backward": False, "checkpointing": "off"}


def restaurants(**settings) -> nbmem.Recipe:
    """Return a short run of SmolLM2 on E2E's descriptions of restaurants, without replay, as a peer would train."""
    defaults = {"data": harness.shared("data/text/e2e/train.csv"), "batch_size": 4, "steps": 20, "warmup_steps": 2}
    return nbmem.Recipe("smollm2-135m", **defaults | {"lr": RATES[0], "sample_share": 0, "replay": 0} | settings)


def trl(recipe: nbmem.Recipe, folder: Path) -> dict:
    return harness.train_with_peer("stock_sft", recipe, folder, folder / "trl")


def held_out_loss(model_folder: Path | str) -> float:
    """Return transformers' own loss, in fp32, on the answers of test.csv. It judges both sides."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    total = 0.0
    count = 0
    with harness.shared("data/text/e2e/test.csv").open(encoding="utf-8") as file, torch.no_grad():
        for row in csv.DictReader(file):
            asked = [{"role": "user", "content": row["mr"]}]
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
            answer = tokenizer(row["ref"] + tokenizer.eos_token).input_ids
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
            count += len(answer)
    return total / count


def quality(folder: Path) -> None:
    """Compare the held-out loss of nbmem's leanest settings with TRL's plain ones, at three learning rates."""
    before = held_out_loss(catalog.models()["smollm2-135m"][1].hub_id)
    losses = {}

    def row(lr: float) -> list[str]:
        trl(restaurants(lr=lr), folder)
        run = nbmem.train(restaurants(lr=lr, checkpointing="deep", **LEANEST), folder / str(lr))
        losses[lr] = held_out_loss(folder / "trl"), held_out_loss(run.model)
        return [f"{lr:g}", *(f"{loss:.4f}" for loss in losses[lr])]

    harness.print_table(["lr", "TRL, fp32 with AdamW", "nbmem, leanest"], map(row, RATES))
    theirs, ours = (before - min(side) for side in zip(*losses.values(), strict=True))
    print(f"\nFrom {before:.4f}, nbmem's best has {ours / theirs:.1%} of the gain of TRL's best.")


def full_size(folder: Path) -> None:
    """Step Qwen3-4B with random weights. Those come with no tokenizer, so each byte is a token."""
    answers = harness.shared("data/text/gsm8k/train.jsonl").read_text(encoding="utf-8")
    (folder / "train.txt").write_text(answers[:1500], encoding="utf-8")
    (folder / "held.txt").write_text(answers[-60:], encoding="utf-8")
    settings = {"data": folder / "train.txt", "validation_data": folder / "held.txt", "batch_size": 1, "steps": 2}
    settings |= {"checkpointing": "blocks", "offload": "off", "options": {"max_tokens": 512, "sample_tokens": 2}}
    result = harness.train(nbmem.Recipe("qwen3-4b", random_weights=True, **settings | LEANEST))
    harness.print_table(harness.FORECAST_COLUMNS, [harness.against_forecast("qwen3-4b", result)])
    weights_bytes = 2 * catalog.models()["qwen3-4b"][1].parameters
    print(f"\nThe process took {result['host_peak_bytes'] / weights_bytes:.3f} of the weights. {result['losses']}")


if __name__ == "__main__":
    benchmarks = {"quality": quality, "full-size": full_size}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder))
