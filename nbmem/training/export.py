"""From a checkpoint, a delta or an adapter to the files that other libraries load. `formats/` has each format."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nbmem.errors import InputError, suggest
from nbmem.files import atomic_write, free_name, writing_to
from nbmem.memory.tensor_files import TensorFile
from nbmem.models import catalog
from nbmem.models.family import Family, load_family
from nbmem.recipe import Recipe
from nbmem.runs.base_pin import BasePin
from nbmem.runs.folder import Export
from nbmem.training.adapter_files import weights_file_of
from nbmem.training.formats import ExportFormat, formats_of
from nbmem.training.saved_weights import FROM_DATA_KEY, SavedWeights


def export(
    family: Family,
    recipe: Recipe,
    saved: Sequence[Path],
    to: Path,
    format: str = "model",
    step: int | None = None,
    rank: int | None = None,
    strength: float = 1.0,
    notify: Callable[[str], None] = lambda _: None,
) -> Path:
    """Write what was trained to `to`, which appears whole or not at all. Return the file or the folder to load.

    Where two of the `saved` files hold a tensor, the later one counts. `strength` is the share of the change from the
    base that is kept.
    """
    chosen = _find_format(family, format)
    options = {"rank": rank} if rank else {}
    for name in options:
        if name not in chosen.options:
            raise InputError(f"`{name}` has no effect with `format={format}`. Remove it.", setting=name)
    weights = SavedWeights(family, recipe, saved, step, strength)
    with writing_to(to):
        to.parent.mkdir(parents=True, exist_ok=True)
    names_main_file = chosen.main_file and to.suffix.lower() == Path(chosen.main_file).suffix
    if names_main_file:
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".nbmem-") as scratch:
            notice = chosen.write(Path(scratch), family, weights, file_name=to.name, **options)
            _move_beside(to, Path(scratch), notify)
    else:
        with atomic_write(to) as partial:
            is_folder = chosen.suffix is None
            if is_folder:
                partial.mkdir()
            notice = chosen.write(partial, family, weights, **options)
            weights.replace_links()
            if is_folder:
                _write_record(partial, weights, recipe, family.pin())
    if notice:
        notify(notice)
    return to / chosen.main_file if chosen.main_file and not names_main_file else to


def _move_beside(main_file: Path, scratch: Path, notify: Callable[[str], None]) -> None:
    """Move an export's files into a folder of the user's. One whose name is taken there gets another."""
    (scratch / main_file.name).replace(main_file)
    for file in scratch.iterdir():
        target = main_file.with_name(file.name)
        if os.path.lexists(target):
            target = free_name(main_file.with_name(f"{main_file.stem}.{file.name}"))
            notify(f"There is a {file.name} in {target.parent} already, so this export's is {target.name}.")
        file.replace(target)


def family_to_merge(recipe: Recipe, trained: Path) -> Family:
    """Build the family for `nbmem merge`, as it was in the run that exported `trained`, a file or an adapter's folder.

    On the Hub that means the same commit and the same weight files, unless the recipe names a revision of its own.
    """
    metadata = TensorFile(weights_file_of(trained)).metadata
    family = load_family(recipe, pin=_pin_to_merge_on(recipe.model, BasePin.from_header(metadata)))
    family.task.from_data = json.loads(metadata.get(FROM_DATA_KEY, "null"))
    return family


def _pin_to_merge_on(model: str, trained_on: BasePin) -> BasePin:
    """Return a pin that steers the downloads, and refuses nothing: `SavedWeights` compares the weights themselves."""
    name, revision = catalog.split_revision(model)
    listed = catalog.look_up(name)
    hub_id = listed[1].hub_id if listed else name
    commits = catalog.newest_pin(model).commits if revision else trained_on.commits
    if not hub_id or hub_id.lower() != (trained_on.hub_id or "").lower():
        return BasePin(commits=commits)  # A single file still has its text encoders from the Hub.
    variants = dict.fromkeys(trained_on.hub_files, "")  # The same files, with no digests to check.
    return replace(trained_on, revision=revision, commits=commits, hub_files=variants, local_files={})


def _find_format(family: Family, name: str) -> ExportFormat:
    formats = formats_of(family.spec.name)
    if name not in formats:
        raise InputError(
            f"{family.spec.title} cannot be exported as {name}. {suggest(name, formats)}", setting="format"
        )
    return formats[name]


def _write_record(folder: Path, weights: SavedWeights, recipe: Recipe, base: BasePin) -> None:
    """Write nbmem.json, which lists the export's files and names its base."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    # A pipeline has a folder for each network, so the weights in any but the trained one's are frozen.
    trained_folders = {folder, *(file.parent for file in weights.written)}
    frozen = [file for file in files if file.suffix == ".safetensors" and file.parent not in trained_folders]
    Export(
        step=weights.step,
        steps=recipe.steps if isinstance(recipe.steps, int) else None,
        files=[file.relative_to(folder).as_posix() for file in files],
        frozen=[file.relative_to(folder).as_posix() for file in frozen],
        base=base.to_dict(),
    ).write(folder)
