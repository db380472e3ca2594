"""Full fine-tuning beside LoRA: what each is, and what each would cost for the form's model and data."""

from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.ui.elements import explanation, plain, quiet, table
from nbmem.units import format_bytes, format_seconds
from nbmem.widgets.form import DEFAULT_RANK

_HELP = "Full fine-tuning changes the model itself, and can learn the most. LoRA trains a small add-on beside it."


def other_method(recipe: Recipe) -> Recipe:
    """Return the recipe as it would be after a click on the other method's button."""
    if not recipe.lora:
        return recipe.replace(lora=DEFAULT_RANK)
    frozen_precision = "auto" if recipe.train == "all" else recipe.frozen_precision
    return recipe.replace(lora=None, lora_alpha=None, frozen_precision=frozen_precision)


def costs_html(full: Estimate | str, lora: Estimate | str) -> str:
    """Return both costs as a table. A text stands for a forecast that is not there, and says why."""
    rows = [["", quiet("GPU memory"), quiet("Time"), quiet("Result")]]
    for name, estimate in (("Full", full), ("LoRA", lora)):
        rows.append([name, *_cells(estimate)])
    return explanation(_HELP) + table(rows)


def _cells(estimate: Estimate | str) -> list[str]:
    if isinstance(estimate, str):
        return [quiet(estimate), "", ""]
    memory = format_bytes(estimate.peak_bytes + estimate.overhead_bytes)
    if estimate.offloaded_bytes:
        memory += f", and {format_bytes(estimate.offloaded_bytes)} offloaded"
    time = format_seconds(estimate.total_seconds) if estimate.fits else "does not fit"
    return [plain(memory), time, format_bytes(estimate.result_bytes)]
