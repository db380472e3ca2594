"""The known families and models. Each folder here whose `spec.py` defines `SPEC` is one. Nothing here imports torch."""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbmem.models
from nbmem.data.examples import Listing
from nbmem.errors import InputError, suggest
from nbmem.hub import REPOSITORY
from nbmem.models.source import ModelSpec, Source
from nbmem.settings import Setting


@dataclass(frozen=True)
class FamilySpec:
    """`nbmem.models.<name>` holds the rest: `family.py` with its `FAMILY`, and `tiny.py` with its `write_tiny`."""

    name: str
    title: str
    data_help: str  # One sentence on what the data folder holds.
    read_data: Callable[[str, Mapping[str, Any]], Listing]  # From a path and the options.
    recognises: Callable[[Source], bool]  # Whether a folder or hub repository holds such a model.
    models: tuple[ModelSpec, ...]
    batch_size: int
    lr: float
    epochs: float  # The default length of a run, before it is held between `min_steps` and `max_steps`.
    min_steps: int = 50
    max_steps: int = 5000
    max_grad_norm: float = 1.0
    options: Mapping[str, Setting] = field(default_factory=dict)
    check_options: Callable[[Mapping[str, Any]], None] = lambda _: None  # Refuses those that do not go together.
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Glob patterns over parameter names.
    # Every name that a parameter of such a model may have. With it, a mistyped pattern is refused without torch.
    parameter_names: Callable[[Source], list[str]] | None = None
    # From a source that has only its `file` to one that the family can load, if the file holds such a model.
    open_file: Callable[[Source], Source | None] | None = None
    spared_download_bytes: Callable[[Mapping[str, Any]], int] = lambda _: 0  # By these options.
    tried_on: str = "A prompt"  # What `sample` takes, for the box in which the model is tried.
    has_tokens: bool = False  # Whether its data is shown as the tokenizer leaves it, which only the worker can do.

    def read_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option of the family, checked, with defaults for those not given."""
        for name in given.keys() - self.options.keys():
            raise InputError(f"{self.title} has no option called {name}. {suggest(name, self.options)}")
        return {name: option.read(name, given.get(name)) for name, option in self.options.items()}


@functools.cache
def families() -> dict[str, FamilySpec]:
    files = sorted(file for home in nbmem.models.__path__ for file in Path(home).glob("*/spec.py"))
    modules = (importlib.import_module(f"nbmem.models.{file.parent.name}.spec") for file in files)
    return {module.SPEC.name: module.SPEC for module in modules if hasattr(module, "SPEC")}


def models() -> dict[str, tuple[FamilySpec, ModelSpec]]:
    return {model.name: (family, model) for family in families().values() for model in family.models}


def all_options() -> dict[str, Setting]:
    return {name: option for family in families().values() for name, option in family.options.items()}


def look_up(model: str) -> tuple[FamilySpec, ModelSpec] | None:
    """By its name here or on the hub."""
    return next(
        (pair for pair in models().values() if model.lower() in (pair[1].name, str(pair[1].hub_id).lower())), None
    )


def find(model: str, random_weights: bool = False) -> tuple[FamilySpec, Source]:
    """The family of a catalog name, a folder or a hub id, and where its files are. Only a hub id uses the network."""
    if listed := look_up(model):
        family, entry = listed
        return family, Source(entry.name, entry.hub_id, entry=entry, random_weights=random_weights)
    if (file := Path(model).expanduser()).is_file():
        return _find_by_file(Source(model, file=file.absolute(), random_weights=random_weights))
    if (folder := Path(model).expanduser()).is_dir():
        source = Source(model, folder=folder.absolute(), random_weights=random_weights)
    elif REPOSITORY.fullmatch(model):
        source = Source(model, model, random_weights=random_weights)
    else:
        raise InputError(f"The model {model} is no catalog name, folder or hub id. {suggest(model, models())}")
    for family in families().values():
        if family.recognises(source):
            return family, source
    titles = ", ".join(family.title for family in families().values())
    named = "".join(f"{name} and " for name in (source.config("config.json").get("architectures") or [])[:1])
    raise InputError(
        f"{model} holds {named}no model of a family that nbmem knows ({titles}). "
        "For any other model, use nbmem.prepare with a loop of your own."
    )


def _find_by_file(source: Source) -> tuple[FamilySpec, Source]:
    readers = [(family, family.open_file) for family in families().values() if family.open_file]
    for family, open_file in readers:
        if opened := open_file(source):
            return family, opened
    titles = " or ".join(family.title for family, _ in readers)
    raise InputError(f"{source.name} holds no weights of {titles}. For any other family, name the model's folder.")
