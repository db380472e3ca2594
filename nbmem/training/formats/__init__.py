"""The formats of `nbmem export --format`. Each module here defines one, as `FORMAT`, and nothing else lists them.

The panel and the command line list the formats without torch. So a module here imports torch, and whatever imports
it, only inside its functions.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ExportFormat:
    """One value of `--format`, and the function that writes it."""

    name: str
    # One line on what it is, and where it loads.
    help: str
    # Called as write(path, family, weights, **options), with a `Family` and its `SavedWeights`. `path` is a free name
    # for the file, or an empty folder. It may raise `InputError`, and then nothing is left behind.
    write: Callable[..., None]
    # The ending of the file that it writes. None for a folder, which also gets an nbmem.json.
    suffix: str | None = None
    # The names of the families that it applies to. Empty for all.
    families: tuple[str, ...] = ()
    # The options of `nbmem export` that it takes. Any other is refused.
    options: tuple[str, ...] = ()


@functools.cache
def all_formats() -> dict[str, ExportFormat]:
    """Return every format of this package, by its name."""
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return {module.FORMAT.name: module.FORMAT for module in modules}


def formats_of(family_name: str) -> dict[str, ExportFormat]:
    """Return the formats that apply to a family. Its exporter may have further ones, in `Exporter.formats`."""
    return {name: one for name, one in all_formats().items() if not one.families or family_name in one.families}


def default_file_name(format_name: str) -> str:
    """Return the name that an export in this format has inside a run's folder."""
    known = all_formats().get(format_name)
    suffix = known.suffix if known else ".safetensors"  # Each of an exporter's own formats is one such file.
    return format_name + (suffix or "")
