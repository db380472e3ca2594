"""Finds the pairs of an edit among a folder's pictures: the control picture, from before it, and the result.

A pair shares its stem. Its two sides stand in two folders (control/cat.png and images/cat.png), or differ by an ending
(cat_before.png and cat_after.png).

A control picture changes what the caption means: "make it blue" describes neither side. So a model that cannot edit
refuses a folder that has them.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from nbmem.data.conventions import KOHYA_FOLDER, PRIOR_FOLDER
from nbmem.data.files import visible
from nbmem.data.layouts import IGNORE, is_ignored, with_roles
from nbmem.data.masks import OVERLAY
from nbmem.data.media_layouts import CANNOT_EDIT
from nbmem.data.rows import Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.data.suffixes import IMAGES
from nbmem.errors import InputError

_CONTROL = "control|controlnet|ctrl|cond|condition|conditioning|canny|hint"
# These may be plain subjects or stages of work too, so they need a second sign to be taken for one side of a pair.
_SOURCE = "source|src|input|original|reference|ref|start|guide|depth|pose|train_a"
_INPUT = f"{_CONTROL}|before|{_SOURCE}"
_RESULT = "target|tgt|output|edit|edited|result|after|end|gt|train_b"
_FOLDER_ENDING = r"s?(?:[-_ ]?(?:images?|imgs?|videos?|maps?|directory|dir|folder|data|path|\d+))*"
_RESULT_ENDINGS = {"before": "after", "start": "end", "input": "output|target", "source": "target", "src": "tgt|dst"}


class Side(NamedTuple):
    """The input side of some pairs: the control pictures, or the pictures before an edit."""

    name: str  # Their folder's, or the ending of their stems.
    results: dict[Path, list[Path]]  # For each of them, the pictures that were made from it.
    is_named: bool = True  # Whether that name says what they are. If not, only their missing captions suggest it.

    @property
    def first_pair(self) -> str:
        """Return a pair as a message shows it."""
        control, (result, *_) = next(iter(self.results.items()))
        return f"{Path(control.parent.name, control.name)} goes with {Path(result.parent.name, result.name)}"


def find_sides(rows: list[Row], reading: Reading, needs_captions: bool) -> list[Side]:
    """Return the sets of control pictures among a folder's rows."""
    sidecars = Sidecars(reading)
    paths = list(dict.fromkeys(Path(row.file) for row in rows if not row.controls))
    captioned = {Path(row.file) for row in rows if sidecars.has_caption(row)}
    return [*_sides_by_folder(paths, captioned, needs_captions), *_sides_by_ending(paths, captioned)]


def find_sides_near_list(rows: list[Row], file: Path, reading: Reading, needs_captions: bool) -> list[Side]:
    """Return the control pictures that the list in `file` does not name, if most of its pictures have one."""
    listed = {Path(row.file) for row in rows if not row.problem}
    others = [Row(str(path)) for path in _unlisted_near(rows, file.parent, reading)]
    sides = []
    for side in find_sides(rows + others, reading, needs_captions):
        pairs = {one: found for one, found in side.results.items() if one not in listed and listed.intersection(found)}
        edited = listed.intersection(itertools.chain(*pairs.values()))
        if side.is_named and len(edited) > len(listed) / 2:
            sides.append(side._replace(results=pairs))
    return sides


def _unlisted_near(rows: list[Row], root: Path, reading: Reading) -> list[Path]:
    """Return the pictures below `root` that no row names, and that may be control pictures.

    They are those in the rows' own folders, and the rows' namesakes in a nearby folder such as before/ or control/.
    """
    listed = {Path(row.file) for row in rows}
    stems = {path.stem for path in listed}
    homes = {path.parent for path in listed if path.is_relative_to(root)}
    parents = homes | {home.parent for home in homes if home != root}
    folders = {folder for parent in parents for folder in parent.glob("*/") if _is_named(folder, _INPUT)}
    reading.folders.update(map(str, parents | folders))
    # A column that `columns` has set aside must not come back as a folder.
    set_aside = {PureWindowsPath(name).parts[-2:] for row in rows for name in row.other_files}
    candidates = []
    for folder in sorted(homes | folders):
        for name in visible(one.name for one in folder.glob("*")):
            path = folder / name
            is_set_aside = path.parts[-2:] in set_aside or (name,) in set_aside
            if path in listed or is_set_aside or not name.lower().endswith(IMAGES):
                continue
            is_namesake = path.stem in stems or unnumbered(path.stem) in stems
            if folder in homes or is_namesake:
                candidates.append(path)
    return candidates


def without_sides(rows: list[Row], sides: list[Side]) -> list[Row]:
    """Return the rows without those of the control pictures."""
    controls = {control for side in sides for control in side.results}
    return [row for row in rows if Path(row.file) not in controls]


def without_controls(rows: list[Row], reading: Reading, needs_captions: bool) -> list[Row]:
    """Raise if a folder's rows have control pictures. If `columns` ignores those, return the rows without them."""
    if reading.is_legacy:
        return rows
    sides = find_sides(rows, reading, needs_captions)
    for side in sides:
        if not is_ignored(side.name, reading):
            ignoring = with_roles(reading, {side.name: IGNORE})
            raise InputError(
                f"The data holds control pictures, or pictures before and after an edit: {side.first_pair}. "
                f"{CANNOT_EDIT} To train on the results alone, with captions that describe them, set "
                f"`columns={ignoring}`.",
                setting="columns",
                choices={ignoring: f"train without the pictures named {side.name}"},
            )
    return without_sides(rows, sides)


def unnumbered(stem: str) -> str:
    """Return a stem without the number by which musubi-tuner tells several references apart: cat_0, cat_1."""
    return re.sub(r"_\d+$", "", stem)


def _sides_by_folder(paths: list[Path], captioned: set[Path], needs_captions: bool) -> Iterator[Side]:
    """Yield each folder that may hold control pictures, if most of its pictures have namesakes in another."""
    by_folder = defaultdict(list)
    results_by_stem = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
        if not _is_named(path.parent, f"{_CONTROL}|before|{OVERLAY}"):
            results_by_stem[path.stem].append(path)

    def results_of(path: Path) -> list[Path]:
        results = []
        for other in results_by_stem.get(path.stem, []) + results_by_stem.get(unnumbered(path.stem), []):
            has_second_sign = _is_named(other.parent, _RESULT) or (other in captioned and path not in captioned)
            if other.parent != path.parent and (has_second_sign or _is_named(path.parent, f"{_CONTROL}|before")):
                results.append(other)
        return _nearest(list(dict.fromkeys(results)), path)

    for folder, own in by_folder.items():
        # ai-toolkit lets the folder have any name. It then shows by having no captions where the model needs them.
        # In a small folder, captions may just have been forgotten.
        has_no_captions = len(own) > max(1, len(paths) / 5) and captioned.isdisjoint(own)
        lacks_captions = needs_captions and has_no_captions and not _explains_no_captions(folder)
        is_named = _is_named(folder, _INPUT)
        if not lacks_captions and not is_named:
            continue
        pairs = {path: results for path in own if (results := results_of(path))}
        if len(pairs) > len(own) / 2:
            yield Side(folder.name, pairs, is_named)


def _nearest(results: list[Path], control: Path) -> list[Path]:
    """Return those results that share most folders with a control picture. Each set may number its pairs from 1."""
    shared = {result: len(set(result.parents) & set(control.parents)) for result in results}
    nearest = [result for result in results if shared[result] == max(shared.values())]
    return [result for result in nearest if result.stem == control.stem] or nearest


def _explains_no_captions(folder: Path) -> bool:
    """Return whether a folder's name explains why its pictures have no captions."""
    is_prior = any(PRIOR_FOLDER.fullmatch(name) for name in folder.parts[-2:])
    return is_prior or _is_named(folder, OVERLAY) or bool(KOHYA_FOLDER.fullmatch(folder.name))


def _is_named(folder: Path, names: str) -> bool:
    return bool(re.fullmatch(f"(?:train[-_])?(?:{names}){_FOLDER_ENDING}", folder.name, re.IGNORECASE))


def _sides_by_ending(paths: list[Path], captioned: set[Path]) -> Iterator[Side]:
    """Yield the pictures such as cat_before.png beside cat_after.png, or cat_control.png beside cat.png."""
    by_stem = {(path.parent, path.stem.lower()): path for path in paths}
    sides: dict[str, Side] = {}
    for path in paths:
        parts = re.fullmatch(r"(.+[-_. ])?([a-z]+|0)", path.stem.lower())
        if not parts:
            continue
        beginning = parts[1] or ""
        ending = parts[2]
        if ending in _RESULT_ENDINGS:
            other_stems = [beginning + result for result in _RESULT_ENDINGS[ending].split("|")]
        elif re.fullmatch(f"(?:{_CONTROL})(?:label)?", ending) and path not in captioned:
            other_stems = [beginning[:-1]]
        elif ending == "0" and path.with_name("prompt.json").is_file():  # As InstructPix2Pix's own data has them.
            other_stems = [f"{beginning}1"]
        else:
            continue
        others = [by_stem[path.parent, stem] for stem in other_stems if (path.parent, stem) in by_stem]
        if others:
            sides.setdefault(ending, Side(ending, {})).results[path] = others[:1]
    # Among many pictures, one race_start.png and one race_end.png are just two pictures of a race.
    yield from (side for side in sides.values() if len(side.results) > len(paths) / 10)
