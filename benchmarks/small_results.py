"""A full fine-tune of a released model beside its delta, its extracted adapter and LoRA, on the same data.

python -m benchmarks.small_results [smollm2|whisper]
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.language import restaurants
from benchmarks.quality import spoken_digits
from nbmem.places import held_bytes
from nbmem.units import format_bytes, format_score

LENGTH = {"steps": 200, "batch_size": 1, "eval_every": 200, "sample_share": 0, "lr": "auto", "warmup_steps": 20}
RECIPES = {
    "smollm2": lambda: restaurants(**LENGTH),
    "whisper": lambda: spoken_digits(**LENGTH).replace(validation_data=None),
}
RANK = 16
COLUMNS = "result", "validation loss", "of full's gain", "WER", "size, and for each parameter", "tensors", "s a step"


def scores_once_merged(recipe: nbmem.Recipe, trained: Path) -> dict[str, float]:
    """Merge a delta or an adapter, and score it by starting a run from it, which validates before its first step."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--model={recipe.model}", f"--trained={trained}", f"--to={folder}/merged"
        subprocess.run([sys.executable, "-m", "nbmem", "merge", *flags], check=True, stdout=subprocess.DEVNULL)
        return nbmem.train(recipe.replace(model=f"{folder}/merged", steps=1, warmup_steps=0), f"{folder}/run").before


def row(
    full: nbmem.Run, title: str, scores: dict[str, float], result: Path | None = None, run: nbmem.Run | None = None
) -> list[str]:
    """Return a row that compares a result with the full fine-tune. `run` is given where it was trained on its own."""
    gain = (full.before["loss"] - scores["loss"]) / (full.before["loss"] - full.after["loss"])
    wer = format_score("wer", scores["wer"]) if "wer" in scores else ""
    size = ""
    if result:
        size_bytes = held_bytes(result) if result.is_dir() else result.stat().st_size
        size = f"{format_bytes(size_bytes)}, {8 * size_bytes / full.forecast.parameters:.2f} bits"
    costs = ["", ""]
    if run:
        title += f", lr {run.recipe.lr:g}"
        costs = [format_bytes(run.peak_bytes), f"{run.seconds_per_step:.2f}"]
    return [f"{full.recipe.model}: {title}", f"{scores['loss']:.4f}", f"{gain:.1%}", wer, size, *costs]


def rows(name: str) -> Iterator[list[str]]:
    recipe = RECIPES[name]()
    with tempfile.TemporaryDirectory() as folder:
        full = nbmem.train(recipe, f"{folder}/full")
        yield row(full, "the base model", full.before)
        yield row(full, "full", full.after, full.model, full)
        delta = full.export(format="delta")
        yield row(full, "its delta", scores_once_merged(recipe, delta), delta)
        adapter = full.export(format="lora", rank=RANK)
        yield row(full, "its nearest adapter", scores_once_merged(recipe, adapter), adapter)
        lora = nbmem.train(recipe.replace(lora=RANK), f"{folder}/lora")
        yield row(full, "LoRA", lora.after, lora.result, lora)


if __name__ == "__main__":
    names = sys.argv[1:] or RECIPES
    harness.print_table(COLUMNS, (one for name in names for one in rows(name)))
