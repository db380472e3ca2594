"""Reads the data that a recipe names, with the reader of its model's family."""

from nbmem import places, settings
from nbmem.data.examples import Listing
from nbmem.data.source import DataSource
from nbmem.data.text import ENCODING
from nbmem.models import catalog
from nbmem.recipe import Recipe


def read_data(recipe: Recipe) -> tuple[Listing, Listing | None]:
    """What `data` holds, and `validation_data` if there is any."""
    places.mount_for(recipe.data, recipe.validation_data)
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    options = family.read_options(recipe.options)

    def read(path: str) -> Listing:
        listing = family.read_data(DataSource(path, recipe.encoding, settings.as_mapping(recipe.columns)), options)  # type: ignore[arg-type]
        if "language" not in options and any(one.language or one.task for one in listing.examples):
            listing.notices.append(
                f"{family.title} is told no language or task, so that column only keeps clips apart."
            )
        return listing

    token = ENCODING.set(recipe.encoding or "cp1252")
    try:
        listing = read(recipe.data) if recipe.data else Listing()
        return listing, read(recipe.validation_data) if recipe.validation_data else None
    finally:
        ENCODING.reset(token)
