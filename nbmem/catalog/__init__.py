"""The known families and models. Each family has a module here that defines `ENTRY`. Nothing here imports torch."""

import functools
import importlib
import pkgutil
import re
from pathlib import Path

from nbmem.catalog.entries import FamilyEntry, ModelEntry
from nbmem.catalog.source import Source
from nbmem.errors import InputError, suggest
from nbmem.settings import Setting


@functools.cache
def families() -> dict[str, FamilyEntry]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {module.ENTRY.name: module.ENTRY for module in modules if hasattr(module, "ENTRY")}


def models() -> dict[str, tuple[FamilyEntry, ModelEntry]]:
    return {model.name: (family, model) for family in families().values() for model in family.models}


def all_options() -> dict[str, Setting]:
    return {name: option for family in families().values() for name, option in family.options.items()}


def look_up(model: str) -> tuple[FamilyEntry, ModelEntry] | None:
    """By its name here or on the hub."""
    return next(
        (pair for pair in models().values() if model.lower() in (pair[1].name, str(pair[1].hub_id).lower())), None
    )


def find(model: str, random_weights: bool = False) -> tuple[FamilyEntry, Source]:
    """The family of a catalog name, a folder or a hub id, and where its files are. Only a hub id uses the network."""
    if listed := look_up(model):
        family, entry = listed
        return family, Source(entry.name, entry.hub_id, entry=entry, random_weights=random_weights)
    if (folder := Path(model).expanduser()).is_dir():
        source = Source(model, folder=folder.absolute(), random_weights=random_weights)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        source = Source(model, model, random_weights=random_weights)
    else:
        raise InputError(f"The model {model} is no catalog name, folder or hub id. {suggest(model, models())}")
    for family in families().values():
        if family.recognises(source):
            return family, source
    titles = ", ".join(family.title for family in families().values())
    raise InputError(
        f"{model} holds no model of a family that nbmem knows ({titles}). "
        "For any other model, use nbmem.prepare with a loop of your own."
    )
