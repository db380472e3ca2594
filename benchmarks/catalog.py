"""Each catalog model on a free Colab, with nothing but its name: python -m benchmarks.catalog [NAME ...]

All of it is forecast. The last column is how the result reaches a free Drive.
"""

import sys

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.models import catalog
from nbmem.places import FREE_DRIVE_BYTES
from nbmem.units import format_bytes, format_seconds
from nbmem.worker.jobs import forecast


def row(name: str, **settings) -> list[str]:
    answer = forecast(
        Recipe(name, random_weights=not catalog.models()[name][1].hub_id, **settings), hardware.find("t4")
    )
    estimate, recipe = answer.estimate, answer.plan.recipe
    assert estimate.fits, estimate.verdict
    kept = "the adapter" if recipe.lora else "the model"
    if estimate.result_bytes > FREE_DRIVE_BYTES:
        delta_bytes = answer.costs.footprint(recipe).delta_bytes
        assert "--format delta" in str(answer.disk.on_keeping(answer.plan)) and delta_bytes < FREE_DRIVE_BYTES
        kept = f"a delta of {format_bytes(delta_bytes)}"
    return [
        " ".join([f"`{name}`", *(f"`{key}={value}`" for key, value in settings.items())]),
        ", ".join([recipe.precision, recipe.optimizer, *[f"offload={recipe.offload}"] * (recipe.offload != "off")]),
        format_bytes(estimate.peak_bytes + estimate.overhead_bytes),
        format_bytes(estimate.host_bytes),
        f"{format_seconds(estimate.seconds_per_step)} for {recipe.batch_size}",
        format_bytes(estimate.result_bytes),
        kept,
    ]


if __name__ == "__main__":
    names = sys.argv[1:] or catalog.models()
    cases = [(name, {}) for name in names] + [("flux.1-dev", {"lora": 16, "frozen_precision": "nf4"})] * (
        "flux.1-dev" in names
    )
    columns = "model", "plan", "the T4", "host RAM", "a step", "result", "to a free Drive"
    harness.print_table(columns, (row(name, **settings) for name, settings in cases))
