"""Whether training less of a model is ever planned to be slower: python -m benchmarks.less_work [NAME ...]

Each catalog model is forecast for a free Colab in full, and then with each change, at the same batch size. A cell has
the forecast time of a step and, in brackets, the processor seconds that the forecast took.
"""

import gc
import sys
import time
from typing import Any

from benchmarks import harness
from benchmarks.catalog import SAME_AS_A_SIBLING
from nbmem import Recipe, hardware
from nbmem.errors import InputError
from nbmem.memory.patches import without_hub_kernels
from nbmem.models import catalog
from nbmem.runs.estimate import Estimate
from nbmem.worker.jobs import forecast

CHANGES: tuple[dict[str, Any], ...] = {"train": "last:12"}, {"train": "last:4"}, {"lora": 16}


def timed_estimate(recipe: Recipe) -> tuple[Estimate, str]:
    started_s = time.process_time()
    estimate = forecast(recipe, hardware.find("t4")).estimate
    return estimate, f"{estimate.seconds_per_step:.2f} ({time.process_time() - started_s:.1f})"


def row(name: str) -> list[str]:
    _, entry = catalog.models()[name]
    recipe = Recipe(name, random_weights=not entry.hub_id)
    full, full_cell = timed_estimate(recipe)
    cells, slower = [], []
    for change in CHANGES:
        try:
            less, cell = timed_estimate(recipe.replace(batch_size=full.recipe.batch_size, **change))
        except InputError:
            cells.append("refused")
            continue
        cells.append(cell)
        if less.seconds_per_step > full.seconds_per_step:
            slower.append(label(change))
    return [f"`{name}`", full_cell, *cells, ", ".join(slower)]


def label(change: dict[str, Any]) -> str:
    return " ".join(f"`{name}={value}`" for name, value in change.items())


if __name__ == "__main__":
    gc.set_threshold(200_000)  # As in nbmem's worker.
    names = sys.argv[1:] or [name for name in catalog.models() if not SAME_AS_A_SIBLING.match(name)]
    with without_hub_kernels():
        harness.print_table(["Model", "In full", *map(label, CHANGES), "Slower than in full"], map(row, names))
