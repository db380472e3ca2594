"""Reads `replay_data`, and refuses replay for a model that cannot use it. Nothing here imports torch."""

import random
from pathlib import Path

from nbmem import places
from nbmem.data.examples import Listing
from nbmem.data.source import DataSource
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.recipe import Recipe
from nbmem.units import counted

MOST_EXAMPLES = 4096  # More than any run replays. The rest would only take memory.


def check_replay(recipe: Recipe, spec: FamilySpec) -> None:
    """Raise if the recipe asks for replay that its model cannot do."""
    if not recipe.replay_data and recipe.replay in ("auto", 0):
        return
    setting = "replay_data" if recipe.replay_data else "replay"
    if spec.read_replay_data is None:
        raise InputError(
            f"{spec.title} has no replay, which is for language models and Whisper. Remove `{setting}`.",
            setting=setting,
        )
    if recipe.random_weights:
        raise InputError(
            f"Replay keeps what the base model knows, and with `random_weights` it knows nothing. Remove `{setting}`.",
            setting=setting,
        )
    if not recipe.replay_data and not spec.writes_replay_data:
        raise InputError(
            f"{spec.title} cannot make its own general inputs. Set `replay_data` to ordinary speech, which needs no "
            "transcripts, or remove `replay`.",
            setting="replay_data",
        )


def read_general(recipe: Recipe) -> Listing:
    """Return the examples in `replay_data`, shuffled so that any first few stand for them all."""
    if not recipe.replay_data:
        return Listing()
    spec, _ = catalog.find(recipe.model, recipe.random_weights)
    check_replay(recipe, spec)
    assert spec.read_replay_data
    places.mount_for(recipe.replay_data)
    try:
        listing = spec.read_replay_data(DataSource(recipe.replay_data, recipe.encoding))
    except InputError as error:
        if error.setting == "encoding":
            raise
        # `columns` describes `data`, so the reader's advice to set it would mislead.
        hint = " For `replay_data`, rename the columns instead." if error.setting == "columns" else ""
        raise InputError(f"`replay_data` cannot be used. {error}{hint}", setting="replay_data") from None

    with_pictures = next((example for example in listing.examples if len(example.files) > 1), None)
    if with_pictures:
        raise InputError(
            f"Replay is on text alone, and `replay_data` has pictures, as in {with_pictures.place}. Give text there, "
            "or mix these rows into `data`.",
            setting="replay_data",
        )

    notices = []
    if listing.skipped:
        first = listing.skipped[0]
        count = counted(len(listing.skipped), "example")
        notices.append(f"`replay_data` has {count} that cannot be used. {Path(first.file).name} {first.reason}.")
    count_kept = min(len(listing.examples), MOST_EXAMPLES)
    return Listing(random.Random(0).sample(listing.examples, count_kept), notices=notices)
