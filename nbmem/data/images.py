"""Images with their captions."""

from dataclasses import replace

import numpy as np
from PIL import Image, ImageOps

from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.files import locate, usable, walk

IMAGES = (".png", ".jpg", ".jpeg", ".webp")


def read_images(path: str, *, captions: bool) -> Listing:
    listing = Listing()
    for file in walk(locate(path), IMAGES):
        caption = file.with_suffix(".txt")
        text = caption.read_text(encoding="utf-8").strip() if caption.exists() else ""
        if captions and not text:
            listing.skipped.append(Skipped(str(file), "has no caption"))
        else:
            listing.examples.append(replace(image_example(str(file)), text=text))
    return usable(listing, path)


def image_example(file: str) -> Example:
    with Image.open(locate(file)) as image:
        width, height = ImageOps.exif_transpose(image).size
    return Example(str(locate(file)), height=height, width=width)


def load_image(example: Example, height: int, width: int) -> np.ndarray:
    with Image.open(example.file) as image:
        return np.array(ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (width, height)))
