"""Images with their captions, upright and in 8-bit sRGB however they were saved."""

import io
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from nbmem.data.columns import Row
from nbmem.data.examples import Example, Listing, UnusableError
from nbmem.data.files import IMAGES, usable
from nbmem.data.pictures import Picture
from nbmem.data.sources import Beside, find_rows, listed_once
from nbmem.data.text import note
from nbmem.errors import InputError

MOST_PIXELS = 150_000_000
TRIGGER = "[trigger]"
_MASK = r"(?:mask|depth|canny|control|cond|conditioning|seg|segmentation|matte)(?:s|label|[-_]images?|[-_]maps?)?"
_PRIOR_FOLDER = re.compile(r"(reg|regulari[sz]ation)([-_ ](images|imgs?|data))?", re.IGNORECASE)
_KOHYA_FOLDER = re.compile(r"(?!\d{3}_[\dA-Z_]{4}$)([1-9]\d{0,2})_(.+)")  # A camera's, such as 100_FUJI, is none.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "HEIF")  # Pillow hands some others to programs.


def read_images(path: str, *, captions: bool) -> Listing:
    """Without `captions`, every image in a folder counts and no text is read."""
    return usable(listed_once(_list_images, path, captions), path, "images (such as JPEG, PNG or WebP)")


def read_captioned(
    path: str,
    *,
    prompt: str | None = None,
    trigger: str | None = None,
    prior_data: str | None = None,
    prior_prompt: str | None = None,
    read: Callable[..., Listing] = read_images,
) -> Listing:
    """For a text-to-image model, with the conventions of other trainers: repeats, a reg folder and [trigger]."""
    listing = read(path, captions=not prompt)
    top = Path(os.path.commonpath([Path(one.file).parent for one in listing.examples]))
    below = {folder for one in listing.examples for folder in Path(one.file).relative_to(top).parents}
    regs = sorted(top / folder for folder in below if _PRIOR_FOLDER.fullmatch(folder.name))
    own = [one for one in listing.examples if not any(map(Path(one.file).is_relative_to, regs))]
    if regs and own:
        use = "not used, as prior_data is given" if prior_data else "used as prior_data, the pictures of the class"
        listing.notices.append(f"{regs[0].name}: {use}.")
        listing.examples = own
    for folder in [prior_data] if prior_data else map(str, regs if own else []):
        prior = read(folder, captions=not prior_prompt)
        listing.prior += [replace(one, text=prior_prompt or one.text, is_prior=True) for one in prior.examples]
        listing.skipped = list(dict.fromkeys(listing.skipped + prior.skipped))
        listing.notices = list(dict.fromkeys(listing.notices + prior.notices))
    if prior_prompt and not listing.prior:
        raise InputError("prior_prompt has no effect without prior_data. Name a folder of pictures, or remove it.")
    listing.examples = [_triggered(replace(one, text=prompt or one.text), trigger) for one in listing.examples]
    if unfilled := sum(TRIGGER in " ".join((one.text, *one.captions)) for one in listing.examples):
        listing.notices.append(
            f"{TRIGGER} is trained as written in {unfilled:,} of the captions. Set trigger to its word."
        )
    return _with_repeats(listing)


def _triggered(example: Example, trigger: str | None) -> Example:
    def filled(text: str) -> str:
        text = text.replace(TRIGGER, str(trigger))
        return text if str(trigger) in text else f"{trigger} {text}"

    return (
        replace(example, text=filled(example.text), captions=tuple(map(filled, example.captions)))
        if trigger
        else example
    )


def _with_repeats(listing: Listing) -> Listing:
    """kohya's 20_name. The length of a run is set elsewhere, so only the proportions between folders count."""
    folders = dict.fromkeys(Path(one.file).parent for one in listing.examples)
    counts = {folder: int(named[1]) for folder in folders if (named := _KOHYA_FOLDER.fullmatch(folder.name))}
    is_numbering = len(counts) > 2 and sorted(counts.values()) == list(range(1, len(counts) + 1))
    if not counts:
        return listing
    if len(counts) < len(folders) or is_numbering:
        why = "they only count the folders" if is_numbering else "some folders have none"
        return replace(listing, notices=[*listing.notices, f"The folders' numbers are not taken as repeats: {why}."])
    unit = math.gcd(*counts.values())
    shares = ", ".join(f"{folder.name} {count // unit}x" for folder, count in list(counts.items())[:10])
    notice = f"An epoch repeats the folders in proportion to their numbers: {shares}. steps sets the run's length."
    examples = [replace(one, repeats=counts[Path(one.file).parent] // unit) for one in listing.examples]
    return replace(listing, examples=examples, notices=[*listing.notices, notice])


def _list_images(found: Path, captions: bool) -> Listing:
    return list_captioned(found, (*IMAGES, ".gif"), ("file",), captions, lambda row: [image_example(row.file)])


def list_captioned(
    found: Path,
    suffixes: tuple[str, ...],
    columns: tuple[str, ...],
    captions: bool,
    examples_in: Callable[[Row], list[Example]],
) -> Listing:
    listing, rows = Listing(), find_rows(found, suffixes, (*columns, *["text"] * captions))
    for row in mark_masks(rows) if found.is_dir() else rows:
        try:
            if row.problem:
                raise UnusableError(row.file, row.problem)
            texts = _captions(row) if captions else [""]
            several = tuple(texts) if len(texts) > 1 else ()
            listing.examples += [replace(one, text=texts[0], captions=several) for one in examples_in(row)]
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return listing


def _captions(row: Row) -> list[str]:
    if not row.text:
        if not (named := _KOHYA_FOLDER.fullmatch(Path(row.file).parent.name)):
            raise UnusableError(row.file, "has no caption, in a metadata.csv or in a .txt beside it")
        note(row.file, "no caption, so the folder's name is used.", named[2])
        return [named[2]]
    captions = "\n".join(row.lines or [row.text]).replace(",\n", ", ").split("\n")  # After a comma, it goes on.
    if len(captions) > 1:
        note(row.file, "each of a caption's lines is a caption of its own, and one is drawn each time.")
    return captions


def mark_masks(rows: list[Row]) -> list[Row]:
    """A mask or a conditioning picture has no caption, and is named after another, by a suffix or its folder."""
    paths, beside = [Path(row.file) for row in rows], Beside()
    stems = {(path.parent, path.stem) for path in paths}
    in_mask_folder = [bool(re.fullmatch(_MASK, path.parent.name, re.IGNORECASE)) for path in paths]
    elsewhere = {path.stem for path, is_in in zip(paths, in_mask_folder, strict=True) if not is_in}
    for row, path, is_in in zip(rows, paths, in_mask_folder, strict=True):
        named = re.fullmatch(f"(.+)[-_.]{_MASK}", path.stem, re.IGNORECASE)
        of = named[1] if named else path.stem
        is_mask = (is_in and of in elsewhere) or (named and ((path.parent, of) in stems or path.stem.endswith("label")))
        if is_mask and not row.text and not row.problem and not beside.find(row.file):
            row.problem = "is a mask or a conditioning picture, and nbmem trains on whole pictures alone"
    return rows


def image_example(file: str) -> Picture:
    """Reads the file to its end, as cheaply as its format allows, so that a damaged one cannot stop a run."""
    file = str(Path(file).expanduser().absolute())
    with opened(file) as image:
        if image.format in ("JPEG", "MPO", "PNG"):
            turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)  # PNG's own decodes.
            width, height = image.size[::-1] if turned else image.size
            image.draft(None, (1, 1))
            image.verify() if image.format == "PNG" else image.load()
        else:
            width, height = ImageOps.exif_transpose(image).size
    return Picture(file, height=height, width=width, is_recoloured=bool(image.info.get("icc_profile")))


def load_image(example: Example, height: int, width: int) -> np.ndarray:
    """Uint8, height x width x 3: scaled to cover that size, and cropped about the centre."""
    with opened(example.file) as image:
        image.draft(None, (2 * max(height, width),) * 2)
        return fitted(image, height, width)


def fitted(image: Image.Image, height: int, width: int) -> np.ndarray:
    return np.array(ImageOps.fit(_srgb(ImageOps.exif_transpose(image)), (width, height), Image.Resampling.LANCZOS))


def _srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError, OSError):  # Viewers, too, pass over a profile that is broken.
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
            if mode != "CMYK" or image.mode == "CMYK":  # A converted file often keeps the printer's profile.
                srgb = ImageCms.createProfile("sRGB")
                colours = ImageCms.profileToProfile(image.convert(mode), source, srgb, outputMode="RGB") or colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha) if alpha else colours


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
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
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError as error:
        raise UnusableError(file, f"has more than the limit of {MOST_PIXELS:,} pixels") from error
    except Exception as error:  # Decoders raise anything from SyntaxError to struct.error.
        cause = getattr(error, "strerror", None)
        raise UnusableError(
            file, f"cannot be opened ({cause})" if cause else "is damaged, truncated or not an image"
        ) from error
