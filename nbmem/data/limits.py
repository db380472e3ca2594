"""Bounds far above real use, so that a wrong folder or a hostile file is refused at once."""

from nbmem.units import GIB, MIB

FILES = 2_000_000  # In a folder or a zip, and rows in a list.
LIST_BYTES = 512 * MIB
CAPTION_BYTES = MIB
PIXELS = 150_000_000
RECORDING_S = 24 * 3600
ZIP_RATIO = 100  # How many times its own size a zip may unpack to, once that passes ZIP_GRACE_BYTES.
ZIP_GRACE_BYTES = GIB
