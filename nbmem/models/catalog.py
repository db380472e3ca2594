"""The known families and models. Nothing here imports torch.

A family is a folder of `nbmem.models` whose `spec.py` defines `SPEC`.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nbmem.models
from nbmem.data.examples import Listing
from nbmem.data.kinds import Kind
from nbmem.data.source import DataSource
from nbmem.errors import InputError, suggest
from nbmem.hub import REPOSITORY
from nbmem.models import downloads, earlier_runs
from nbmem.models.source import ModelSpec, Source, Usage
from nbmem.runs.base_pin import BasePin
from nbmem.settings import Setting

_MARKS_OF_A_MODEL = ("config.json", "model_index.json", "train.yaml", "config.yaml")


@dataclass(frozen=True)
class FamilySpec:
    """What is known of a family without torch.

    Its folder holds the rest: `family.py` with its `build_family`, and `tiny.py` with its `write_tiny`.
    """

    name: str
    title: str
    # One sentence on what the data folder holds.
    data_help: str
    # Lists the examples at a path, given the family's options.
    read_data: Callable[[DataSource, Mapping[str, Any]], Listing]
    # Tells whether a folder or a Hub repository holds such a model.
    recognises: Callable[[Source], bool]
    models: tuple[ModelSpec, ...]

    # The defaults of a run. Its length is `epochs`, held between `min_steps` and `max_steps`.
    batch_size: int
    lr: float
    epochs: float
    min_steps: int = 50
    max_steps: int = 5000
    max_grad_norm: float = 1.0

    options: Mapping[str, Setting] = field(default_factory=dict)
    # Refuses options that do not go together.
    check_options: Callable[[Mapping[str, Any]], None] = lambda _: None
    # The words that `train` takes, such as `decoder`, each with glob patterns over parameter names.
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Lists every name that a parameter of such a model may have, so that a mistyped pattern is refused without torch.
    parameter_names: Callable[[Source], list[str]] | None = None
    # Turns a source that has only its `file` into one that the family can load, if the file holds such a model.
    open_file: Callable[[Source], Source | None] | None = None
    # Returns how many bytes of a model's `download_bytes` are not needed under the given options.
    spared_download_bytes: Callable[[Mapping[str, Any]], int] = lambda _: 0
    # Python that loads an exported model without nbmem, with FOLDER in place of its path. The panel shows it.
    loading_code: str = ""
    # What `sample` takes, as the label of the box in which the model is tried.
    tried_on: str = "A prompt"
    # The endings of the files that `sample` takes in place of a prompt. The panel then offers to pick one.
    tried_on_files: tuple[str, ...] = ()
    # The kind of data that the panel lists its models under, and what they do, as in "writes down speech".
    learns_from: Kind = Kind.TEXT
    purpose: str = ""
    # Whether previews of its data show the tokenized text. That needs the tokenizer, and so the worker process.
    has_tokens: bool = False
    # Lists the general inputs in `replay_data`. A family without it has no replay.
    read_replay_data: Callable[[DataSource], Listing] | None = None
    # Whether the base can write its own general inputs, so that replay needs no `replay_data`.
    writes_replay_data: bool = False
    # The same family with further options or another reader, for the models whose config.json `takes_variant` accepts.
    variant: "FamilySpec | None" = None
    takes_variant: Callable[[Mapping[str, Any]], bool] = lambda _: False

    def for_entry(self, entry: ModelSpec) -> "FamilySpec":
        """Return this family as it is for one of its catalog models."""
        return self.variant if self.variant and self.takes_variant(entry.configs["config.json"]) else self

    def read_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every option of the family, checked, with its default where it is not given."""
        unknown = sorted(given.keys() - self.options.keys())
        if unknown:
            raise InputError(f"{self.title} has no option called {unknown[0]}. {suggest(unknown[0], self.options)}")
        return {name: option.read(name, given.get(name)) for name, option in self.options.items()}


@functools.cache
def families() -> dict[str, FamilySpec]:
    """Return every family, by its name."""
    files = sorted(file for home in nbmem.models.__path__ for file in Path(home).glob("*/spec.py"))
    modules = (importlib.import_module(f"nbmem.models.{file.parent.name}.spec") for file in files)
    return {module.SPEC.name: module.SPEC for module in modules if hasattr(module, "SPEC")}


def models() -> dict[str, tuple[FamilySpec, ModelSpec]]:
    """Return every model of the catalog with its family, by the model's name."""
    return {one.name: (family.for_entry(one), one) for family in families().values() for one in family.models}


def all_options() -> dict[str, Setting]:
    """Return the options of all families, by their names."""
    variants = [family.variant for family in families().values() if family.variant]
    return {name: option for family in [*variants, *families().values()] for name, option in family.options.items()}


def split_revision(model: str) -> tuple[str, str | None]:
    """Split NAME@REVISION into its two parts. A path that exists, and a name without an @, have no revision."""
    name, _, revision = model.partition("@")
    if not name or not revision or Path(model).expanduser().exists():
        return model, None
    return name, revision


def look_up(model: str) -> tuple[FamilySpec, ModelSpec] | None:
    """Find a model of the catalog by its name here or on the Hub, with or without a revision."""
    name = split_revision(model)[0].lower()
    for family, entry in models().values():
        if name == entry.name or (entry.hub_id and name == entry.hub_id.lower()):
            return family, entry
    return None


def find(model: str, random_weights: bool = False, pin: BasePin | None = None) -> tuple[FamilySpec, Source]:
    """Return the family and the files of a catalog name, a file, a folder, a run or a Hub id.

    Only a Hub id uses the network. With a `pin`, the source uses that base model's files and refuses others.
    """
    name, revision = split_revision(model)
    source = Source(name, random_weights=random_weights, revision=revision, usage=Usage(pin))
    path = Path(name).expanduser().absolute()
    listed = look_up(model)
    if revision and not (listed[1].hub_id if listed else REPOSITORY.fullmatch(name) and not path.exists()):
        raise InputError(
            f"{model} is no file or folder, and only a model on the Hub has revisions. Check `model`, or remove "
            f"@{revision} from it.",
            setting="model",
        )

    if listed:
        family, entry = listed
        source = replace(source, name=entry.name, hub_id=entry.hub_id, entry=entry)
    elif path.is_file():
        family, source = _open_file(replace(source, file=path))
    elif path.is_dir():
        folder = earlier_runs.result_of(name, path) if earlier_runs.is_run(path) else path
        source = replace(source, folder=folder)
        family = _recognise(source)
    elif REPOSITORY.fullmatch(name):
        source = replace(source, hub_id=name)
        family = _recognise(source)
    else:
        raise InputError(
            f"The model {model} is no catalog name, folder or Hub id. {suggest(model, models())}", setting="model"
        )
    source.check_identity()
    return family, source


def require_one_meaning(model: str) -> None:
    """Raise if a name is both in the catalog and a model's folder in the working directory."""
    listed = look_up(model)
    if not listed or "/" in model or not any(Path(model, name).is_file() for name in _MARKS_OF_A_MODEL):
        return
    choices = {f"./{model}": "the model in that folder"}
    if listed[1].hub_id:
        choices[listed[1].hub_id] = "the released model"
    raise InputError(
        f"{model} is both a model of the catalog and a folder here that holds a model. "
        f"Set `model` to {' or '.join(choices)}, or rename the folder.",
        setting="model",
        choices=choices,
    )


def newest_pin(model: str) -> BasePin:
    """Return a pin with the model's newest commit on the Hub, so that a new run does not start from a stale cache.

    The pin is empty for a local model, for one that is not cached, and where the Hub cannot be reached.
    A catalog model without a revision stays at its cached commit, so that its forecast needs no network.
    """
    name, revision = split_revision(model)
    listed = look_up(model)
    hub_id = listed[1].hub_id if listed else name
    if not hub_id or not REPOSITORY.fullmatch(hub_id) or (listed and not revision):
        return BasePin()
    branch = revision or downloads.DEFAULT_BRANCH
    if not downloads.cached_commit(hub_id, branch):  # Then the first download finds the newest by itself.
        return BasePin()
    commit = downloads.current_commit(hub_id, branch)
    return BasePin(commits={hub_id: commit}) if commit else BasePin()


def _recognise(source: Source) -> FamilySpec:
    """Return the family of the model in a folder or a repository."""
    for family in families().values():
        if family.recognises(source):
            return family.variant if family.variant and family.takes_variant(source.config("config.json")) else family
    titles = ", ".join(family.title for family in families().values())
    found = f"no model of a family that nbmem knows ({titles})"
    architectures = source.config("config.json").get("architectures")
    if architectures:
        found = f"{architectures[0]} and {found}"
    raise InputError(
        f"{source.name} holds {found}. For any other model, use nbmem.prepare with a loop of your own.", setting="model"
    )


def _open_file(source: Source) -> tuple[FamilySpec, Source]:
    """Return the family of a model that is one weight file, and the source as that family completes it."""
    titles = []
    for family in families().values():
        if family.open_file:
            opened = family.open_file(source)
            if opened:
                return family, opened
            titles.append(family.title)
    raise InputError(
        f"{source.name} holds no weights of {' or '.join(titles)}. For any other family, name the model's folder.",
        setting="model",
    )
