"""Which changes to a recipe would make it fit, or save memory. Each is found by forecasting the changed recipe."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbmem.errors import InputError
from nbmem.recipe import MEMORY_SETTINGS, Recipe
from nbmem.runs.estimate import Estimate
from nbmem.units import format_bytes

# Forecasts a recipe, with the advice `always`, `if-unfit` or `never`.
Forecaster = Callable[[Recipe, str], Estimate]
# Of all that could be offloaded, the share that is proposed. The rest is room for the blocks that are on their way.
OFFLOADED_SHARE = 0.75


class Saving(NamedTuple):
    """One technique, the recipe that uses it, and what that takes off the forecast."""

    label: str
    recipe: Recipe
    saved_bytes: int


def changes_to_fit(recipe: Recipe, forecast: Forecaster) -> dict[str, Any]:
    """Return the fewest changes to the user's memory settings with which the run fits.

    It plans with all of them at auto, and then puts back, one at a time, each of the user's choices that can stay.
    """
    chosen = {name: getattr(recipe, name) for name in MEMORY_SETTINGS if getattr(recipe, name) != "auto"}
    freed = recipe.replace(**dict.fromkeys(chosen, "auto"))
    fastest = forecast(freed, "if-unfit")
    if not fastest.fits:
        raise InputError(" ".join(["Even with the memory settings at auto, no plan fits.", *fastest.advice[1:]]))
    best = fastest
    for name, value in chosen.items():
        with_choice = freed.replace(**{name: value})
        attempt = best if getattr(best.recipe, name) == value else forecast(with_choice, "never")
        # Nearly anything fits with enough of it on disk, but no choice is worth keeping at that price.
        if attempt.fits and attempt.moved_bytes_per_step <= fastest.moved_bytes_per_step:
            freed = with_choice
            best = attempt
    return {name: getattr(best.recipe, name) for name, value in chosen.items() if getattr(best.recipe, name) != value}


def savings(
    recipe: Recipe, present: Estimate, techniques: Sequence[Mapping[str, Any]], forecast: Forecaster
) -> Iterator[Saving]:
    """Yield what each technique saves, by a forecast of the very recipe that would use it.

    The other memory settings are held where they are, or the planner would spend the freed memory on speed.
    """
    held = {name: getattr(present.recipe, name) for name in (*MEMORY_SETTINGS, "options")}
    for technique in techniques:
        change = dict(technique["change"])
        label = technique["label"]
        offloads = "offload" in change
        if technique["saved_bytes"] <= 0 or (offloads and present.offloaded_bytes):
            continue
        if offloads:  # Only what exceeds a budget is offloaded, so this needs one.
            budget_bytes = _gpu_bytes(present) - OFFLOADED_SHARE * technique["saved_bytes"]
            change["gpu_memory"] = format_bytes(budget_bytes).replace(" ", "")
            label += f" and `gpu_memory={change['gpu_memory']}`"
        try:
            changed = recipe.replace(**held | change)
            estimate = forecast(changed, "never")
        except InputError:  # It does not go with another setting.
            continue
        saved_bytes = _gpu_bytes(present) - _gpu_bytes(estimate)
        if not offloads:  # Where the GPU is full, a saving shows as less to offload.
            saved_bytes += present.offloaded_bytes - estimate.offloaded_bytes
        if saved_bytes > 0 and (estimate.fits or not present.fits):
            yield Saving(label, changed, saved_bytes)


def _gpu_bytes(estimate: Estimate) -> int:
    return estimate.peak_bytes + estimate.overhead_bytes
