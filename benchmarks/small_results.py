"""A full fine-tune of a released model beside its delta, its extracted adapters and LoRA, on the same data.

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


def scores_once_merged(recipe: nbmem.Recipe, trained: Path) -> dict[str, float]:
    """A new run from the merged model validates on the same examples before its first step."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--model={recipe.model}", f"--trained={trained}", f"--to={folder}/merged"
        subprocess.run([sys.executable, "-m", "nbmem", "merge", *flags], check=True, stdout=subprocess.DEVNULL)
        return nbmem.train(recipe.replace(model=f"{folder}/merged", steps=1, warmup_steps=0), f"{folder}/run").before


def rows(name: str) -> Iterator[list[str]]:
    def row(title: str, scores: dict[str, float], path: Path | None = None, run: nbmem.Run | None = None) -> list[str]:
        gain = (full.before["loss"] - scores["loss"]) / (full.before["loss"] - full.after["loss"])
        size_bytes = path and (held_bytes(path) if path.is_dir() else path.stat().st_size)
        return [
            f"{recipe.model}: {title}" + (f", lr {run.recipe.lr:g}" if run else ""),
            f"{scores['loss']:.4f}",
            f"{gain:.1%}",
            format_score("wer", scores["wer"]) if "wer" in scores else "",
            f"{format_bytes(size_bytes)}, {8 * size_bytes / full.forecast.parameters:.2f} bits" if size_bytes else "",
            *([format_bytes(run.peak_bytes), f"{run.seconds_per_step:.2f}"] if run else ["", ""]),
        ]

    recipe = RECIPES[name]()
    with tempfile.TemporaryDirectory() as folder:
        full = nbmem.train(recipe, f"{folder}/full")
        yield row("the base model", full.before)
        yield row("full", full.after, full.model, full)
        for title, path in (
            ("its delta", full.export(format="delta")),
            ("its nearest adapter", full.export(format="lora", rank=RANK)),
        ):
            yield row(title, scores_once_merged(recipe, path), path)
        lora = nbmem.train(recipe.replace(lora=RANK), f"{folder}/lora")
        yield row("LoRA", lora.after, lora.result, lora)


if __name__ == "__main__":
    columns = (
        "result",
        "validation loss",
        "of full's gain",
        "WER",
        "size, and for each parameter",
        "tensors",
        "s a step",
    )
    harness.print_table(columns, (row for name in sys.argv[1:] or RECIPES for row in rows(name)))
