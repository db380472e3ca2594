"""Makes the data of further tasks from the tutorials' public datasets, so that those need no downloads of their own.

Each function takes the public dataset's folder, and writes its own data into a new one.
"""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageFilter, ImageOps

TILE_PIXELS = 48


def write_galaxies(source: Path, folder: Path) -> None:
    """Cut the Hubble Deep Field into small tiles, and keep the brighter ones."""
    with Image.open(source / "hubble_deep_field.jpg") as sky:
        corners = itertools.product(*(range(0, side - TILE_PIXELS, TILE_PIXELS) for side in sky.size))
        tiles = [sky.crop((left, top, left + TILE_PIXELS, top + TILE_PIXELS)) for left, top in corners]
    tiles.sort(key=lambda tile: sum(tile.convert("L").tobytes()), reverse=True)
    for number, tile in enumerate(tiles[: len(tiles) // 3]):
        tile.save(folder / f"{number}.png")


def write_sketches(source: Path, folder: Path) -> None:
    """Pair each photo, in `before`, with a drawing of its edges, in `after`."""
    for side in ("before", "after"):
        (folder / side).mkdir()
    for file in [*source.glob("*.png"), *source.glob("*.jpg")]:
        with Image.open(file) as photo:
            photo.save(folder / "before" / f"{file.stem}.png")
            edges = photo.convert("L").filter(ImageFilter.GaussianBlur(1.5)).filter(ImageFilter.CONTOUR)
        ImageOps.autocontrast(edges, cutoff=2).save(folder / "after" / f"{file.stem}.png")


class Derived(NamedTuple):
    """Data that is made from one of `public_data.DATASETS`."""

    source: str
    write: Callable[[Path, Path], None]
    change: str  # What was done to the source, as its credit must say.


DERIVED = {
    "galaxies": Derived("photos", write_galaxies, "NASA's Hubble Deep Field is cut into tiles here."),
    "sketches": Derived("photos", write_sketches, "The sketches are made from them by a filter."),
}
