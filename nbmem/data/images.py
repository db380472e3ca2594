"""Images with their captions, upright and in 8-bit RGB however they were saved."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from nbmem.data import limits
from nbmem.data.examples import Example, Listing, UnusableError
from nbmem.data.files import IMAGES, usable
from nbmem.data.sources import find_rows

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")  # Pillow hands some others to programs.


def read_images(path: str, *, captions: bool) -> Listing:
    """Without `captions`, every image in a folder counts and no text is read."""
    listing = Listing()
    for row in find_rows(path, (*IMAGES, ".gif"), needs_text=captions):
        try:
            if row.problem or (captions and not row.text):
                raise UnusableError(row.file, row.problem or "has no caption, in a list or in a .txt beside it")
            listing.examples.append(replace(image_example(row.file), text=row.text if captions else ""))
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return usable(listing, path, "images (such as JPEG, PNG or WebP)")


def image_example(file: str) -> Example:
    """Reads the file to its end, as cheaply as its format allows, so that a damaged one cannot stop a run."""
    file = str(Path(file).expanduser().absolute())
    with _opened(file) as image:
        if image.format in ("JPEG", "MPO", "PNG"):
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)  # PNG's own decodes.
            width, height = image.size[::-1] if turned else image.size
            image.draft(None, (1, 1))
            image.verify() if image.format == "PNG" else image.load()
        else:
            width, height = ImageOps.exif_transpose(image).size
    return Example(file, height=height, width=width)


def load_image(example: Example, height: int, width: int) -> np.ndarray:
    """Uint8, height x width x 3: scaled to cover that size, and cropped about the centre."""
    with _opened(example.file) as image:
        image.draft(None, (2 * max(height, width),) * 2)
        upright = _rgb(ImageOps.exif_transpose(image))
        return np.array(ImageOps.fit(upright, (width, height), Image.Resampling.LANCZOS))


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(file: str) -> Iterator[Image.Image]:
    if file.lower().endswith((".heic", ".heif")):
        try:
            import pillow_heif
        except ImportError as error:
            raise UnusableError(file, "is a HEIC photo, which needs: pip install pillow-heif") from error
        pillow_heif.register_heif_opener()
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
            if image.width * image.height > limits.PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnusableError(file, f"has more than the limit of {limits.PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        cause = getattr(error, "strerror", None)
        raise UnusableError(
            file, f"cannot be opened ({cause})" if cause else "is damaged, truncated or not an image"
        ) from error
