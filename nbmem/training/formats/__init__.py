"""The formats of `nbmem export --format`. Each module here defines one or more, and nothing else lists them.

The panel and the command line list the formats without torch. So a module here imports torch, and whatever imports
it, only inside its functions.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.source import Source
from nbmem.recipe import Recipe
from nbmem.settings import Setting, non_negative

STRONGEST = 2.0  # Above 1 the change is exaggerated, as users do with a faint adapter.


@dataclass(frozen=True, kw_only=True)
class ExportFormat:
    """One value of `--format`, and the function that writes it."""

    name: str
    # One line on what it is, and where it loads.
    help: str
    # Called as write(path, family, weights, **options), with a `Family` and its `SavedWeights`. `path` is a free name
    # for the file, or an empty folder. It may raise `InputError`, and then nothing is left behind. It may
    # return a notice for the user.
    write: Callable[..., str | None]
    # The ending of the file that it writes. None for a folder, which also gets an nbmem.json.
    suffix: str | None = None
    # For a folder in which one file is what users load, that file's name. The user may name a file with the same ending
    # in place of a folder: `write` is then given its `file_name`, and the folder's other files go beside it.
    main_file: str | None = None
    # The names of the families that it applies to. Empty for all.
    families: tuple[str, ...] = ()
    # The options of `nbmem export` that it takes. Any other is refused.
    options: tuple[str, ...] = ()
    # Whether a run with this recipe and this base model can be written so. Lists of formats leave out the others.
    suits: Callable[[Recipe, Source], bool] = lambda recipe, source: True


def _parse_strength(value: object) -> float:
    expected = ValueError(f"a number from 0, the base, to {STRONGEST:g}, such as 0.7 for 70% of the change")
    try:
        strength = non_negative(value)
    except ValueError:
        raise expected from None
    if strength > STRONGEST:
        raise expected
    return strength


STRENGTH = Setting(
    1.0, "The base plus this share of the change, such as 0.7. By default 1, all of it.", _parse_strength
)


@functools.cache
def all_formats() -> dict[str, ExportFormat]:
    """Return every format of this package, by its name. `model` comes first."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    found = [value for module in modules for value in vars(module).values() if isinstance(value, ExportFormat)]
    return {one.name: one for one in sorted(found, key=lambda one: one.name != "model")}


def formats_of(family_name: str) -> dict[str, ExportFormat]:
    """Return the formats that apply to a family."""
    return {name: one for name, one in all_formats().items() if not one.families or family_name in one.families}


def formats_for(recipe: Recipe) -> dict[str, ExportFormat]:
    """Return the formats in which a run with this recipe can be exported."""
    try:
        spec, source = catalog.find(recipe.model, recipe.random_weights)
        return {name: one for name, one in formats_of(spec.name).items() if one.suits(recipe, source)}
    except InputError:  # The base model is missing, which exporting will report.
        return {"model": all_formats()["model"]}


def default_file_name(format_name: str, strength: float = 1.0) -> str:
    """Return the name that an export has inside a run's folder. At another strength, it is never the result's."""
    known = all_formats().get(format_name)
    suffix = known.suffix if known else None
    stem = format_name if strength == 1 else f"{format_name}-strength-{strength:g}"
    return stem + (suffix or "")
