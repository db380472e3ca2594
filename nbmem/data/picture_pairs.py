"""Finds pictures that only go with another one: the control picture of an edit, or a mask.

A pair shares its stem. Its two sides stand in two folders (control/cat.png and images/cat.png), or differ by an ending
(cat_before.png and cat_after.png).

A control picture changes what the caption means: "make it blue" describes neither side. So a folder that has them is
refused. A mask only weighs the parts of a picture, whose caption stays true of the whole. So masks are just left out.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbmem.data.conventions import KOHYA_FOLDER, PRIOR_FOLDER
from nbmem.data.layouts import EVERY_OTHER, IGNORE, plain, with_roles
from nbmem.data.rows import Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.errors import InputError

_MASK = r"(?:mask|depth|canny|control|cond|conditioning|seg|segmentation|matte)(?:s|label|[-_]images?|[-_]maps?)?"
_CONTROL = "control|controlnet|ctrl|cond|condition|conditioning|canny|hint"
# These may be plain subjects or stages of work too, so they need a second sign to be taken for one side of a pair.
_SOURCE = "source|src|input|original|reference|ref|start|guide|depth|pose|train_a"
_RESULT = "target|tgt|output|edit|edited|result|after|end|gt|train_b"
_FOLDER_ENDING = r"s?(?:[-_ ]?(?:images?|imgs?|videos?|maps?|directory|dir|folder|data|path|\d+))*"
_RESULT_ENDINGS = {"before": "after", "start": "end", "input": "output|target", "source": "target", "src": "tgt|dst"}


class _Side(NamedTuple):
    """The input side of some pairs: the control pictures, or the pictures before an edit."""

    name: str  # Their folder's, or the ending of their stems.
    paths: list[Path]
    counterpart: Path  # The other side of the first pair, to show in a message.


def without_controls(rows: list[Row], reading: Reading, needs_captions: bool) -> list[Row]:
    """Raise if a folder's rows have control pictures. If `columns` ignores those, return the rows without them."""
    if reading.is_legacy:
        return rows
    sidecars = Sidecars(reading)
    paths = list(dict.fromkeys(Path(row.file) for row in rows))
    captioned = {Path(row.file) for row in rows if _has_caption(row, sidecars)}
    left_out = set()
    for side in (*_sides_by_folder(paths, captioned, needs_captions), *_sides_by_ending(paths, captioned)):
        _check_is_ignored(side, reading)
        left_out.update(side.paths)
    return [row for row in rows if Path(row.file) not in left_out]


def _has_caption(row: Row, sidecars: Sidecars) -> bool:
    is_there = os.path.isfile(row.file)  # noqa: PTH113 (pathlib's raises on a name that is too long)
    return bool(row.text) or (is_there and sidecars.has_text(row.file))


def _check_is_ignored(side: _Side, reading: Reading) -> None:
    """Raise unless the user has set this side aside. In `columns`, it goes by its name, as a column of a list would."""
    for name, role in reading.columns.items():
        if role.lower() == IGNORE and (name == EVERY_OTHER or plain(name) == plain(side.name)):
            reading.named_columns.add(name)
            return
    ignoring = with_roles(reading, {side.name: IGNORE})
    first, second = (Path(path.parent.name, path.name) for path in (side.paths[0], side.counterpart))
    raise InputError(
        f"The data holds control pictures, or pictures before and after an edit: {first} goes with {second}. nbmem "
        "cannot train edits, or anything else that makes one picture of another. To train on the results alone, with "
        f"captions that describe them, set `columns={ignoring}`.",
        setting="columns",
        choices={ignoring: f"train without the pictures named {side.name}"},
    )


def _sides_by_folder(paths: list[Path], captioned: set[Path], needs_captions: bool) -> Iterator[_Side]:
    """Yield each folder that may hold control pictures, if most of its pictures have namesakes in another."""
    by_folder = defaultdict(list)
    results_by_stem = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
        if not _is_named(path.parent, f"{_CONTROL}|before|{_MASK}"):
            results_by_stem[path.stem].append(path)

    def counterpart(path: Path) -> Path | None:
        unnumbered = re.sub(r"_\d+$", "", path.stem)  # musubi-tuner numbers several references: cat_0, cat_1.
        for other in results_by_stem.get(path.stem, []) + results_by_stem.get(unnumbered, []):
            has_second_sign = _is_named(other.parent, _RESULT) or (other in captioned and path not in captioned)
            if other.parent != path.parent and (has_second_sign or _is_named(path.parent, f"{_CONTROL}|before")):
                return other
        return None

    for folder, own in by_folder.items():
        # ai-toolkit lets the folder have any name. It then shows by having no captions where the model needs them.
        # In a small folder, captions may just have been forgotten.
        has_no_captions = len(own) > max(1, len(paths) / 5) and captioned.isdisjoint(own)
        lacks_captions = needs_captions and has_no_captions and not _explains_no_captions(folder)
        if not lacks_captions and not _is_named(folder, f"{_CONTROL}|before|{_SOURCE}"):
            continue
        others = {path: counterpart(path) for path in own}
        pairs = {path: other for path, other in others.items() if other}
        if len(pairs) > len(own) / 2:
            yield _Side(folder.name, list(pairs), next(iter(pairs.values())))


def _explains_no_captions(folder: Path) -> bool:
    """Return whether a folder's name explains why its pictures have no captions."""
    is_prior = any(PRIOR_FOLDER.fullmatch(name) for name in folder.parts[-2:])
    return is_prior or _is_named(folder, _MASK) or bool(KOHYA_FOLDER.fullmatch(folder.name))


def _is_named(folder: Path, names: str) -> bool:
    return bool(re.fullmatch(f"(?:train[-_])?(?:{names}){_FOLDER_ENDING}", folder.name, re.IGNORECASE))


def _sides_by_ending(paths: list[Path], captioned: set[Path]) -> Iterator[_Side]:
    """Yield the pictures such as cat_before.png beside cat_after.png, or cat_control.png beside cat.png."""
    by_stem = {(path.parent, path.stem.lower()): path for path in paths}
    sides: dict[str, _Side] = {}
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
            sides.setdefault(ending, _Side(ending, [], others[0])).paths.append(path)
    # Among many pictures, one race_start.png and one race_end.png are just two pictures of a race.
    yield from (side for side in sides.values() if len(side.paths) > len(paths) / 10)


def without_masks(rows: list[Row], reading: Reading) -> list[Row]:
    """Return the rows without the masks: pictures with no caption that are named as cat_mask.png or masks/cat.png."""
    sidecars = Sidecars(reading)
    paths = [Path(row.file) for row in rows]
    stems = {(path.parent, path.stem) for path in paths}
    stems_outside_mask_folders = {path.stem for path in paths if not _is_in_mask_folder(path)}
    kept = []
    for row, path in zip(rows, paths, strict=True):
        suffixed = re.fullmatch(f"(.+)[-_.]{_MASK}", path.stem, re.IGNORECASE)
        other_stem = suffixed[1] if suffixed else path.stem
        is_namesake = _is_in_mask_folder(path) and other_stem in stems_outside_mask_folders
        # OneTrainer's names, such as cat-masklabel.png, need no other picture to be told.
        is_beside = bool(suffixed) and ((path.parent, other_stem) in stems or path.stem.endswith("label"))
        if (is_namesake or is_beside) and path.is_file() and not _has_caption(row, sidecars):
            reading.note(row.file, "left out as a mask. Training uses whole pictures.")
        else:
            kept.append(row)
    return kept


def _is_in_mask_folder(path: Path) -> bool:
    return bool(re.fullmatch(_MASK, path.parent.name, re.IGNORECASE))
