"""Each catalog model on a free Colab, with nothing but its name: python -m benchmarks.catalog [NAME ...]

All of it is forecast. The last column is how the result reaches a free Drive.
"""

import re
import sys
from typing import Any

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.models import catalog
from nbmem.places import FREE_DRIVE_BYTES
from nbmem.units import format_bytes, format_seconds
from nbmem.worker.jobs import forecast

COLUMNS = "Model", "Plan", "GPU memory", "Host RAM", "A step, and its batch", "Result", "To a free Drive"
SAME_AS_A_SIBLING = re.compile(r"whisper-.*(\.en|large|large-v2)$")


def row(name: str, **settings: Any) -> list[str]:
    """Return a model's row of the table. Raise if the model does not fit a free Colab."""
    _, entry = catalog.models()[name]
    answer = forecast(Recipe(name, random_weights=not entry.hub_id, **settings), hardware.find("t4"))
    estimate, recipe = answer.estimate, answer.plan.recipe
    assert estimate.fits, estimate.verdict

    plan = f"{recipe.precision}, {recipe.optimizer}"
    if recipe.offload != "off":
        plan += f", offload={recipe.offload}"
    if recipe.lora:
        kept = "the adapter"
    elif estimate.result_bytes <= FREE_DRIVE_BYTES and answer.plan.storage.exports_model:
        kept = "the model"
    else:
        delta_bytes = answer.costs.footprint(recipe).delta_bytes
        assert delta_bytes < FREE_DRIVE_BYTES
        kept = f"a delta of {format_bytes(delta_bytes)}"
    return [
        " ".join([f"`{name}`", *(f"`{key}={value}`" for key, value in settings.items())]),
        plan,
        format_bytes(estimate.peak_bytes + estimate.overhead_bytes),
        format_bytes(estimate.host_bytes),
        f"{format_seconds(estimate.seconds_per_step)} for {recipe.batch_size}",
        format_bytes(estimate.result_bytes),
        kept,
    ]


if __name__ == "__main__":
    names = sys.argv[1:] or [name for name in catalog.models() if not SAME_AS_A_SIBLING.match(name)]
    cases: list[tuple[str, dict[str, Any]]] = [(name, {}) for name in names]
    if "flux.1-dev" in names:
        cases.append(("flux.1-dev", {"lora": 16, "frozen_precision": "nf4"}))
    harness.print_table(COLUMNS, (row(name, **settings) for name, settings in cases))
