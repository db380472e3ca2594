"""What the catalog states about a family and about a model, with neither torch nor a download."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nbmem.errors import InputError, suggest
from nbmem.settings import Setting

if TYPE_CHECKING:
    from nbmem.catalog.source import Source
    from nbmem.data.examples import Listing


@dataclass(frozen=True)
class ModelEntry:
    name: str
    hub_id: str | None  # None where no weights were released on the hub.
    parameters: int
    download_bytes: int
    licence: str
    configs: Mapping[str, Any]  # The config files that building it needs, parsed, by their path in the repository.
    lr: float | None = None  # Where the family's default does not suit this size.


@dataclass(frozen=True)
class FamilyEntry:
    """`nbmem.models.<name>` holds the rest: `family.py` with its `FAMILY`, and `twin.py` with its `write_twin`."""

    name: str
    title: str
    data_help: str  # One sentence on what the data folder holds.
    read_data: Callable[[str, Mapping[str, Any]], "Listing"]  # From a path and the options.
    recognises: Callable[["Source"], bool]  # Whether a folder or hub repository holds such a model.
    models: tuple[ModelEntry, ...]
    batch_size: int
    lr: float
    epochs: float  # The default length of a run, before it is held between `min_steps` and `max_steps`.
    min_steps: int = 50
    max_steps: int = 5000
    max_grad_norm: float = 1.0
    options: Mapping[str, Setting] = field(default_factory=dict)
    splits: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Glob patterns over parameter names.
    # Every name that a parameter of such a model may have. With it, a mistyped pattern is refused without torch.
    parameter_names: Callable[["Source"], list[str]] | None = None
    spared_download_bytes: Callable[[Mapping[str, Any]], int] = lambda _: 0  # By these options.

    def read_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every option of the family, checked, with defaults for those not given."""
        for name in given.keys() - self.options.keys():
            raise InputError(f"{self.title} has no option called {name}. {suggest(name, self.options)}")
        return {name: option.read(name, given.get(name)) for name, option in self.options.items()}
