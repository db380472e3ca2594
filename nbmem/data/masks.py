"""Finds and reads masks, which say how much each part of a picture counts in the loss: white fully, and black not.

A mask has no caption, and is named after its picture: cat-masklabel.png, cat_mask.png or masks/cat.png. Other overlays
are named alike, such as cat_depth.png. They are left out, as the caption stays true of the picture without them.
"""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nbmem.data.examples import UnusableError
from nbmem.data.layouts import is_ignored
from nbmem.data.pictures import Picture
from nbmem.data.pixels import image_example, opened
from nbmem.data.rows import Row
from nbmem.data.sidecars import Sidecars
from nbmem.data.source import Reading
from nbmem.data.suffixes import IMAGES

_ENDING = r"(?:s|label|[-_]images?|[-_]maps?)?"
_MASK = f"(?:mask|matte){_ENDING}"
OVERLAY = f"(?:mask|matte|depth|canny|control|cond|conditioning|seg|segmentation){_ENDING}"


def with_masks(rows: list[Row], reading: Reading) -> list[Row]:
    """Return a folder's rows without the overlays, and with each mask in the row of its picture."""
    sidecars = Sidecars(reading)
    rows_by_stem = defaultdict(list)
    for row in rows:
        if not _is_in_overlay_folder(Path(row.file)):
            rows_by_stem[Path(row.file).stem].append(row)
    kept = []
    for row in rows:
        path = Path(row.file)
        name, pictures = _as_overlay(path, rows_by_stem)
        if not name or not path.is_file() or sidecars.has_caption(row):
            kept.append(row)
        elif pictures and _is_used_as_mask(name, reading):
            _give_mask(pictures, path, reading)
        else:
            reading.note(path, "left out. It is a mask or a map of another picture, which trains whole.")
    return kept


def find_masks_beside(rows: list[Row], reading: Reading) -> None:
    """Give the rows of a list the masks that it does not name: beside their pictures, or in a folder of masks there."""
    homes = {Path(row.file).parent for row in rows if not row.problem}
    near = [path for home in homes | {home.parent for home in homes} for path in home.glob("*/")]
    folders = homes | {folder for folder in near if re.fullmatch(_MASK, folder.name, re.IGNORECASE)}
    reading.folders.update(map(str, folders))
    rows_by_stem = defaultdict(list)
    for row in rows:
        rows_by_stem[Path(row.file).stem].append(row)
    listed = {Path(file) for row in rows for file in (row.file, row.mask)}
    for path in sorted({path for folder in folders for path in folder.iterdir()} - listed):
        name, pictures = _as_overlay(path, rows_by_stem)
        if pictures and path.name.lower().endswith(IMAGES) and _is_used_as_mask(name, reading):
            _give_mask(pictures, path, reading)


def _as_overlay(path: Path, rows_by_stem: dict[str, list[Row]]) -> tuple[str, list[Row]]:
    """Return what kind of overlay a file is named as, or "" if none, and the rows of the picture that it is for."""
    suffixed = re.fullmatch(f"(.+)[-_.]({OVERLAY})", path.stem, re.IGNORECASE)
    namesakes = rows_by_stem.get(suffixed[1] if suffixed else path.stem, [])
    if _is_in_overlay_folder(path) and namesakes:
        # Several sets may each have a folder of masks, and number their pictures alike.
        in_same_set = [row for row in namesakes if Path(row.file).is_relative_to(path.parent.parent)]
        return path.parent.name, in_same_set or namesakes
    beside = [row for row in namesakes if Path(row.file).parent == path.parent]
    # OneTrainer's names, such as cat-masklabel.png, need no other picture to be told.
    if suffixed and (beside or path.stem.endswith("label")):
        return suffixed[2], beside
    return "", []


def _is_in_overlay_folder(path: Path) -> bool:
    return bool(re.fullmatch(OVERLAY, path.parent.name, re.IGNORECASE))


def _is_used_as_mask(name: str, reading: Reading) -> bool:
    if reading.is_legacy or not re.fullmatch(_MASK, name, re.IGNORECASE):
        return False
    return not (is_ignored(name, reading) or is_ignored("mask", reading))


def _give_mask(rows: list[Row], mask: Path, reading: Reading) -> None:
    reading.note(mask, "used as a mask. What is black in it does not count in the loss.")
    has_rivals = len({Path(row.file).parent for row in rows}) > 1
    for row in rows:
        if has_rivals:
            row.problem = f"has a namesake in another folder, and {mask} may be the mask of either: rename one"
        elif row.mask not in ("", str(mask)):
            row.problem = f"has two masks, {row.mask} and {mask}: keep one"
        row.mask = str(mask)


def masked(picture: Picture, mask_file: str) -> Picture:
    """Return a picture or a video with its mask, if it has one. Raise if that mask cannot be laid over it."""
    if not mask_file:
        return picture
    cure = "mend it, or set `columns=mask=ignore`"
    if not mask_file.lower().endswith(IMAGES):
        raise UnusableError(picture.file, f"has a video for a mask, where one picture must serve all frames: {cure}")
    try:
        mask = image_example(mask_file)
        is_black = not np.asarray(_brightness(mask.file)).any()
    except UnusableError as error:
        raise UnusableError(picture.file, f"has the mask {mask_file}, which {error.skipped.reason}: {cure}") from error
    if not mask.has_shape_of(picture):
        sizes = f"{mask.height}x{mask.width} pixels, for {picture.height}x{picture.width}"
        raise UnusableError(picture.file, f"has a mask of another shape ({sizes}): {cure}")
    if is_black:
        raise UnusableError(picture.file, f"has a mask that is all black, so nothing in it would train: {cure}")
    return replace(picture, mask=mask.file)


def load_weights(mask_file: str, height: int, width: int) -> np.ndarray:
    """Return a mask at this size, cropped as `load_image` crops its picture, and scaled to a mean of 1.

    So every picture counts alike however small its subject is, and a mask of 0 and 1 does what one of 0 and 255 does.
    """
    # A box filter gives each cell the mean of its own pixels, so that none of the white leaks into the black.
    weights = np.array(ImageOps.fit(_brightness(mask_file), (width, height), Image.Resampling.BOX))
    if not weights.any():  # The crop has cut all the white away.
        return weights
    return weights / weights.mean()


def _brightness(mask_file: str) -> Image.Image:
    """Return a mask, upright, as one channel of floats. What is transparent is black, and any colour is white."""
    with opened(mask_file) as image:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return Image.fromarray(np.nan_to_num(np.asarray(upright, np.float32)).clip(0))
        channels = np.asarray(upright.convert("RGBA"), np.float32)
    brightness = channels[..., :3].max(-1)
    opacity = channels[..., 3]
    if not opacity.all() and not (brightness * opacity).any():  # It is painted in black on a transparent layer.
        return Image.fromarray(opacity.copy())
    return Image.fromarray(brightness * opacity)
