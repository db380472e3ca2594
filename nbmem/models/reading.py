"""Reads the data that a recipe names, with the reader of its model's family."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nbmem import places, settings
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind, WrongKindError
from nbmem.data.layouts import EVERY_OTHER
from nbmem.data.source import DataSource
from nbmem.data_sets import paths_of
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.recipe import Recipe

# For each kind of data, models to begin with, and what each learns from it.
SUITED_MODELS = {
    Kind.SPEECH: {"whisper-small": "to transcribe it", "f5tts-v1-base": "to speak in its voice"},
    Kind.PICTURES: {
        "sd-1.5": "to draw small pictures like them",
        "sdxl": "to draw large ones",
        "qwen3-vl-2b": "to read them",
    },
    Kind.VIDEOS: {"wan2.1-1.3b": "to make such videos from a text", "svd-xt": "to make them from a picture"},
    Kind.TEXT: {"smollm2-360m": "a small language model", "qwen3-1.7b": "a larger one"},
}
TRANSLATING_MODELS = {"whisper-small": "to translate speech into English", "whisper-large-v3": "a larger one"}
# These describe the layout of one set. Another set, and the one for validation, is read without them if it must be.
LAYOUT_OPTIONS = ("prompt", "prompt_column", "answer_column", "image_column")


def read_data(recipe: Recipe, is_legacy: bool = False) -> tuple[Listing, Listing | None]:
    """Return all that `data` holds, and what `validation_data` holds if there is any.

    `is_legacy` is for a run that nbmem 0.1 began, whose data is read by the rules of then.
    """
    listings, held = read_sets(recipe, is_legacy)
    return joined(listings), held


def joined(listings: Sequence[Listing]) -> Listing:
    """Return several sets as one. Each has read the same `prior_data`, so that is taken once."""
    if len(listings) == 1:
        return listings[0]
    return Listing(
        examples=[example for listing in listings for example in listing.examples],
        skipped=[skipped for listing in listings for skipped in listing.skipped],
        notices=list(dict.fromkeys(notice for listing in listings for notice in listing.notices)),
        prior=listings[0].prior if listings else [],
        named_columns=[name for listing in listings for name in listing.named_columns],
    )


def read_sets(recipe: Recipe, is_legacy: bool = False) -> tuple[list[Listing], Listing | None]:
    """Do as `read_data`, but keep the sets in `data` apart."""
    places.mount_for(recipe.data, recipe.validation_data)
    family, _ = catalog.find(recipe.model, recipe.random_weights)
    options = family.read_options(recipe.options)
    columns = settings.as_mapping(recipe.columns)
    paths = paths_of(recipe.data)
    refusals: dict[str, list[InputError]] = defaultdict(list)  # By option, from each set that has no use for it.

    def read(path: str, is_for_validation: bool = False) -> Listing:
        """Read one set, without each of `LAYOUT_OPTIONS` that it refuses. Raise if all of `data` refuses one."""
        shares_options = is_for_validation or len(paths) > 1
        source = DataSource(path, recipe.encoding, columns, is_legacy, is_for_validation, shares_options=shares_options)
        own_options = dict(options)
        while True:
            try:
                return _read(family, source, own_options)
            except InputError as error:
                if not (shares_options and error.setting in LAYOUT_OPTIONS and own_options.get(error.setting)):
                    raise
                own_options[error.setting] = None
                refusals[error.setting].append(error)
                if not is_for_validation and len(refusals[error.setting]) == len(paths):
                    raise refusals[error.setting][0] from None

    listings = [read(path) for path in paths]
    held = read(recipe.validation_data, is_for_validation=True) if recipe.validation_data else None
    if recipe.data:
        _check_columns_were_found(columns, joined(listings), held)
    return listings, held


def _read(family: catalog.FamilySpec, source: DataSource, options: dict[str, Any]) -> Listing:
    try:
        listing = family.read_data(source, options)
    except WrongKindError as error:
        suited = SUITED_MODELS[error.holds]
        offers = " or ".join(f"`model={name}` ({use})" for name, use in suited.items())
        message = f"{error} For such data, choose {offers}. For this model: {family.data_help}"
        raise InputError(message, setting="model", choices=suited) from error
    if "task" not in options and not source.is_legacy:
        _check_no_translations(family, listing)
    names_languages = any(isinstance(one, Clip) and (one.language or one.task) for one in listing.examples)
    if names_languages and "language" not in options:
        listing.notices.append(f"{family.title} is told no language or task, so that column only keeps clips apart.")
    return listing


def _check_no_translations(family: catalog.FamilySpec, listing: Listing) -> None:
    """Raise if some texts translate their clips, for a model that would take them for the words that are spoken."""
    translated = [one for one in listing.examples if isinstance(one, Clip) and one.is_translation]
    if not translated:
        return
    offers = " or ".join(f"`model={name}` ({use})" for name, use in TRANSLATING_MODELS.items())
    raise InputError(
        f"{family.title} needs transcripts, and the data has translations: {len(translated):,} of its "
        f"{len(listing.examples):,} clips, such as {translated[0].file}. For such data, choose {offers}. "
        "For this model, list only the clips whose text is what is spoken.",
        setting="model",
        choices=TRANSLATING_MODELS,
    )


def _check_columns_were_found(columns: dict[str, str], listing: Listing, held: Listing | None) -> None:
    """Raise if the setting `columns` names a column that no table had, since that part of it would do nothing."""
    found = {EVERY_OTHER, *listing.named_columns}
    if held:
        found.update(held.named_columns)
    missing = [name for name in columns if name not in found]
    if missing:
        read_as = [notice for notice in listing.notices if "columns used:" in notice]
        message = f"`columns` names {', '.join(missing)}, but no table of the data has such a column."
        raise InputError(" ".join([message, *read_as[:1], "Correct the name, or remove it."]), setting="columns")
