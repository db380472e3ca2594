"""The least that must change for a recipe to fit."""

from collections.abc import Callable
from typing import Any

from nbmem.errors import InputError
from nbmem.recipe import MEMORY_SETTINGS, Recipe
from nbmem.runs.estimate import Estimate


def changes_to_fit(recipe: Recipe, forecast: Callable[[Recipe, str], Estimate]) -> dict[str, Any]:
    """Plans with the memory settings at auto, then puts back each of the user's choices that can stay."""
    chosen = {name: value for name in MEMORY_SETTINGS if (value := getattr(recipe, name)) != "auto"}
    if chosen.get("clipping") in ("off", "previous", "per-tensor"):
        del chosen["clipping"]  # These cost no memory.
    free = recipe.replace(**dict.fromkeys(chosen, "auto"))
    fastest = best = forecast(free, "if-unfit")
    if not fastest.fits:
        raise InputError(" ".join(["Even with the memory settings at auto, no plan fits.", *fastest.advice[1:]]))
    for name, value in chosen.items():
        kept = free.replace(**{name: value})
        attempt = best if getattr(best.recipe, name) == value else forecast(kept, "never")
        # Nearly anything fits with enough of it on disk, but no choice is worth keeping at that price.
        if attempt.fits and attempt.moved_bytes_per_step <= fastest.moved_bytes_per_step:
            free, best = kept, attempt
    return {name: getattr(best.recipe, name) for name, value in chosen.items() if getattr(best.recipe, name) != value}
