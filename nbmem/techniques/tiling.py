"""How the fused kernels divide a tensor among their programs. The host (fused.py) and kernels.py both read this.

A program is one instance of a kernel. It works on `LANES` groups of 32 weights at a time, because 32 weights share an
exponent in int12. In a flat tensor those 4,096 weights are a *stretch*. In a matrix they are a *strip* of `STRIP_ROWS`
rows and `TILE_COLUMNS` columns, and a program's *tile* is several strips, one below the other.
"""

import math
from dataclasses import dataclass

from nbmem.techniques.int12 import BLOCK

LANES = 128
TILE_COLUMNS = 256
STRIP_ROWS = LANES * BLOCK // TILE_COLUMNS
FEWEST_TILE_ROWS = 64
MOST_TILES = 2048  # One program adds up the partial sums of all tiles, in one load.
CHUNK = 512  # How many of Adafactor's row or column moments one program updates.
TABLE_COLUMNS = 9  # Of the table that describes small tensors to their kernel.

FP32, FP16, BF16, INT12 = range(4)  # How a weight is stored, as the kernels are told it.


def count_stretches(size: int) -> int:
    return math.ceil(size / (LANES * BLOCK))


@dataclass(frozen=True)
class Tiles:
    """The tiles of one matrix."""

    tile_rows: int
    down: int
    across: int

    @classmethod
    def of(cls, rows: int, columns: int) -> "Tiles":
        """Return the tiling with the fewest strips in a tile that needs no more than `MOST_TILES` tiles."""
        across = math.ceil(columns / TILE_COLUMNS)
        most_down = MOST_TILES // across
        strips_in_a_tile = math.ceil(rows / (most_down * STRIP_ROWS))
        tile_rows = max(FEWEST_TILE_ROWS, strips_in_a_tile * STRIP_ROWS)
        return cls(tile_rows, math.ceil(rows / tile_rows), across)
