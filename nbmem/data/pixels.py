"""Decodes image files, upright and in 8-bit sRGB however they were saved."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from nbmem.data.examples import Example, UnusableError
from nbmem.data.pictures import Picture

MOST_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")  # For EPS, Pillow runs Ghostscript.
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that exchange height and width.


def image_example(file: str) -> Picture:
    """Return the picture for a file, with no caption.

    It reads the file to its end, as cheaply as the format allows, so that a damaged one cannot stop a run.
    """
    file = str(Path(file).expanduser().absolute())
    with opened(file) as image:
        if image.format in ("JPEG", "MPO", "PNG"):
            width, height = image.size
            # PNG's own `getexif` would decode the picture.
            if Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _SIDEWAYS:
                width, height = height, width
            if image.format == "PNG":
                image.verify()
            else:
                image.draft(None, (1, 1))  # JPEG can be decoded at an eighth of its size.
                image.load()
        else:
            width, height = ImageOps.exif_transpose(image).size
    return Picture(file, height=height, width=width, is_recoloured=bool(image.info.get("icc_profile")))


def load_image(picture: Example, height: int, width: int) -> np.ndarray:
    """Return a picture as uint8, height x width x 3: scaled to cover that size, and cropped about the centre."""
    with opened(picture.file) as image:
        side = 2 * max(height, width)
        image.draft(None, (side, side))
        return fitted(image, height, width)


def fitted(image: Image.Image, height: int, width: int) -> np.ndarray:
    """Return an open image as `load_image` does."""
    upright = _as_srgb(ImageOps.exif_transpose(image))
    return np.array(ImageOps.fit(upright, (width, height), Image.Resampling.LANCZOS))


def _as_srgb(image: Image.Image) -> Image.Image:
    """Return the image in 8-bit sRGB, with what is transparent on white."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _as_8_bits(image)
    colours = _by_profile(image, profile) if profile else None
    if colours is None:
        colours = image.convert("RGB")
    if not image.has_transparency_data:
        return colours
    alpha = image.convert("RGBA").getchannel("A")
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grey image of 16 or 32 bits, which Pillow would clip to white."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode.startswith("I;16") or values.max() > 255:
        white = 65535
    elif values.max() > 1:
        white = 255
    else:
        white = 1
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _by_profile(image: Image.Image, profile: bytes) -> Image.Image | None:
    """Return the image converted by its colour profile, or None if that is broken, which viewers pass over too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
        if mode == "CMYK" and image.mode != "CMYK":  # A converted file often keeps the printer's profile.
            return None
        return ImageCms.profileToProfile(image.convert(mode), source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (ImageCms.PyCMSError, OSError):
        return None


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
    """Open an image file. Any fault in it, even one that only shows while it is used, becomes an UnusableError."""
    if file.lower().endswith((".heic", ".heif")):
        try:
            import pillow_heif
        except ImportError as error:
            raise UnusableError(file, "is a HEIC photo, which needs: `pip install pillow-heif`") from error
        pillow_heif.register_heif_opener()
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnusableError(file, f"has more than the limit of {MOST_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        cause = getattr(error, "strerror", None)
        reason = f"cannot be opened ({cause})" if cause else "is damaged, truncated or not an image"
        raise UnusableError(file, reason) from error
