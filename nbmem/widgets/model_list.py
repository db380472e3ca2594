"""The catalog as the panel offers it: by the kind of data, and each model with what it does."""

from nbmem.data.kinds import Kind
from nbmem.models import catalog
from nbmem.models.catalog import FamilySpec
from nbmem.models.reading import SUITED_MODELS
from nbmem.models.source import ModelSpec, Source
from nbmem.ui.elements import plain, quiet
from nbmem.units import format_bytes, format_count


def starter(kind: Kind) -> str:
    """Return the model to begin with for this kind of data."""
    return next(iter(SUITED_MODELS[kind]))


def models_for(kind: Kind) -> dict[str, str]:
    """Return the names and labels of the models for this kind of data. The starter's family comes first."""
    first, _ = catalog.models()[starter(kind)]
    suited = [(family, model) for family, model in catalog.models().values() if family.learns_from is kind]
    suited.sort(key=lambda one: one[0].name != first.name)
    return {model.name: _label(family, model) for family, model in suited}


def _label(family: FamilySpec, model: ModelSpec) -> str:
    size = f"{format_bytes(model.download_bytes)} to download" if model.hub_id else "has no trained weights"
    facts = [model.name, family.purpose, size]
    if model.name == starter(family.learns_from):
        facts.append("a good first choice")
    return " · ".join(filter(None, facts))


def about_html(family: FamilySpec, source: Source) -> str:
    """Return a line on the model, so that its size and its licence are in view before anything is downloaded."""
    entry = source.entry
    facts = [family.title]
    licence = "as its publisher states"
    if entry:
        licence = plain(entry.licence)
        facts.append(f"{format_count(entry.parameters)} parameters, the numbers that training changes")
        if source.random_weights:
            facts.append("random weights")
        elif not entry.hub_id:
            facts.append("no weights on the Hub: set “Random weights”")
    if source.hub_id:
        link = f'href="https://huggingface.co/{plain(source.hub_id)}" target="_blank" rel="noopener"'
        licence += f" (<a {link}>model card</a>)"
    return f"{quiet(' · '.join([*facts, 'Licence:']))} {licence}"
