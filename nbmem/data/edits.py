"""Gives each result of an edit its control pictures: the one from before the edit, and any further references.

They come from a list's columns, from the folder in the option `control`, or from the names in the data's own folder.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from natsort import natsorted

from nbmem.data.conventions import prior_folders
from nbmem.data.examples import UnusableError
from nbmem.data.files import fold, walk
from nbmem.data.layouts import is_ignored
from nbmem.data.picture_pairs import Side, find_sides, find_sides_near_list, unnumbered, without_sides
from nbmem.data.pictures import Edit, Picture
from nbmem.data.pixels import image_example
from nbmem.data.rows import Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.data.suffixes import IMAGES
from nbmem.errors import InputError

Controls = dict[Path, list[Path]]  # For each result, the pictures that it was made from.


def with_controls(
    rows: list[Row], data: Path, control: Path | None, reading: Reading, needs_captions: bool, *, prefers_own: bool
) -> list[Row]:
    """Return the rows of the results, each with its control pictures.

    `control` is the folder that the user named. With `prefers_own`, it serves only data that has no such pictures.
    """
    if control and not data.is_relative_to(control):
        rows = [row for row in rows if not Path(row.file).is_relative_to(control)]
    if data.is_dir():
        sides = find_sides(rows, reading, needs_captions)
    elif control or data.name.lower().endswith(IMAGES) or any(row.controls for row in rows):
        sides = []
    else:
        sides = find_sides_near_list(rows, data, reading, needs_captions)
    rows = without_sides(rows, sides)
    controls = _controls_in_sides([side for side in sides if not is_ignored(side.name, reading)], control)
    has_own = bool(controls) or any(row.controls for row in rows)
    if control and not (has_own and prefers_own):
        for result, files in _controls_in_folder(control, rows, data, reading).items():
            controls[result] = files + controls.get(result, [])
        prior = prior_folders(row.file for row in rows)
        edited_folders = {Path(row.file).parent for row in rows if not any(map(Path(row.file).is_relative_to, prior))}
    else:
        edited_folders = {result.parent for result in controls}

    sidecars = Sidecars(reading)
    for row in rows:
        result = Path(row.file)
        row.controls = tuple(dict.fromkeys([*row.controls, *map(str, controls.get(result, []))]))
        if row.controls and needs_captions and not (row.text or row.problem):
            _take_instruction(row, sidecars)
        elif not row.controls and result.parent in edited_folders:
            # Its caption is an instruction, and would train as if it described the picture.
            row.problem = row.problem or "has no picture before the edit, under the same name"
    return rows


def _controls_in_sides(sides: list[Side], control: Path | None) -> Controls:
    controls = defaultdict(list)
    for side in natsorted(sides, key=lambda side: side.name):
        if not side.is_named and not control:
            folder = next(iter(side.results)).parent
            raise InputError(
                f"The data seems to hold pairs: {side.first_pair}. If the pictures in {side.name} are those before an "
                f"edit, set `control={folder}`. To train without them, set `columns={side.name}=ignore`.",
                setting="control",
                choices={str(folder): f"learn to edit the pictures in {side.name}"},
            )
        for file in natsorted(side.results):
            for result in side.results[file]:
                controls[result].append(file)
    return dict(controls)


def _controls_in_folder(control: Path, rows: list[Row], data: Path, reading: Reading) -> Controls:
    """Match the pictures in and below `control` to the rows by their stems. Raise if none matches."""
    results = {Path(row.file) for row in rows}
    result_stems = {fold(result.stem) for result in results}
    by_stem = defaultdict(list)
    for folder, names in walk(control, reading).items():
        for file in (folder / name for name in names if name.lower().endswith(IMAGES)):
            stem = fold(file.stem)
            if file not in results:
                by_stem[stem if stem in result_stems else unnumbered(stem)].append(file)

    subfolders = {result.parent.name for result in results} | {data.name}
    controls = {}
    for result in results:
        # A folder for each reference adds to the others. One that is named as a folder of results is for those alone.
        files = [
            file
            for file in by_stem.get(fold(result.stem), [])
            if file.parent == control or file.parent.name == result.parent.name or file.parent.name not in subfolders
        ]
        if files:
            controls[result] = natsorted(files)
    if rows and not controls:
        raise InputError(
            f"No picture in {control} has the name of one in {data}, such as {Path(rows[0].file).name}. Give each "
            "picture before an edit the name of the one after it, or correct `control`.",
            setting="control",
        )
    return controls


def _take_instruction(row: Row, sidecars: Sidecars) -> None:
    """Take the caption that is named after the first control picture, or after both: cat.txt for cat_after.png."""
    result = Path(row.file)
    pair = result.with_stem(re.sub(r"(?<=.)[-_. ][A-Za-z]+$", "", result.stem))
    for file in (row.controls[0], str(pair)):
        if sidecars.has_text(file):
            (read,) = sidecars.read(replace(row, file=file))
            row.text, row.lines, row.problem = read.text, read.lines, read.problem
            return


def as_edit(picture: Picture, control_files: tuple[str, ...]) -> Picture:
    """Return a picture as the result of an edit, if it has control pictures. Raise if one of those is unusable."""
    if not control_files:
        return picture
    try:
        return Edit.of(picture, [image_example(file) for file in control_files])
    except UnusableError as error:
        raise UnusableError(picture.file, f"goes with {error.skipped.file}, which {error.skipped.reason}") from error
