"""Reads pictures with their captions.

Picture models take all that they need of the data from this module, including the decoder.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from nbmem import migrations
from nbmem.data import conventions, media_layouts
from nbmem.data.caption_lines import AUTO, split_captions
from nbmem.data.discovery import Wanted, find_rows
from nbmem.data.edits import as_edit, with_controls
from nbmem.data.examples import Listing, UnusableError, usable
from nbmem.data.kinds import Kind
from nbmem.data.listings import list_media
from nbmem.data.locating import locate
from nbmem.data.masks import find_masks_beside, masked, with_masks
from nbmem.data.picture_pairs import without_controls
from nbmem.data.pictures import Picture
from nbmem.data.pixels import image_example, load_image
from nbmem.data.rows import LEFT_OUT, Row
from nbmem.data.source import DataSource, Reading
from nbmem.data.suffixes import IMAGES
from nbmem.errors import InputError

__all__ = ["image_example", "list_captioned", "load_image", "read_captioned", "read_images", "read_images_or_edits"]

_SUFFIXES = (*IMAGES, ".gif")
_WANTED = "images (such as JPEG, PNG or WebP)"


def read_images(source: DataSource | str, *, captions: bool, caption_lines: str = AUTO) -> Listing:
    """Return the pictures in a source. Without `captions`, every picture in a folder counts and no text is read."""
    listing = list_media(_list_images, source, captions, caption_lines, needs=Kind.PICTURES, suffixes=_SUFFIXES)
    return usable(listing, source, _WANTED)


def _list_images(found: Path, reading: Reading, captions: bool, caption_lines: str) -> Listing:
    wanted = Wanted(_SUFFIXES, media_layouts.CAPTIONED_PICTURES if captions else media_layouts.PICTURES)
    rows = find_picture_rows(found, reading, wanted)
    return list_captioned(rows, reading, captions, caption_lines, _pictures_in)


def read_images_or_edits(source: DataSource, *, captions: bool, caption_lines: str, control: str | None) -> Listing:
    """Return the pictures in a source, as `Edit`s where they have control pictures.

    `control` is the folder or the zip of those, or their column in a list. Without it, they are found by their names.
    """
    if source.is_legacy:
        return read_images(source, captions=captions, caption_lines=caption_lines)
    source = replace(source, may_hold_edits=True)
    folder = None
    if control and Path(control).expanduser().exists():
        folder = str(locate(DataSource(_own_control(source, control)), Kind.PICTURES))
    elif control:
        source = replace(source, columns={**source.columns, control: "control"})
    arguments = captions, caption_lines, folder, source.shares_options
    listing = list_media(_list_edits, source, *arguments, needs=Kind.PICTURES, suffixes=_SUFFIXES)
    if control and not folder and control not in listing.named_columns:
        message = f"`control` is {control}, which is neither a folder nor a column of {source}. Check the path."
        raise InputError(message, setting="control")
    return usable(listing, source, _WANTED)


def _own_control(source: DataSource, control: str) -> str:
    """Return `control` or, in a run of several sets, its namesake beside this one: val/before for val/after."""
    beside = Path(source.path).expanduser().absolute().with_name(Path(control).name)
    return str(beside) if source.shares_options and beside.is_dir() else control


def _list_edits(
    found: Path, reading: Reading, captions: bool, caption_lines: str, control: str | None, prefers_own: bool
) -> Listing:
    wanted = Wanted(_SUFFIXES, media_layouts.CAPTIONED_EDITS if captions else media_layouts.EDITS)
    rows = find_rows(found, reading, wanted)
    rows = with_controls(rows, found, Path(control) if control else None, reading, captions, prefers_own=prefers_own)
    return list_captioned(_to_train(rows, found, reading), reading, captions, caption_lines, _pictures_in)


def _pictures_in(row: Row) -> list[Picture]:
    return [as_edit(image_example(row.file), row.controls)]


def find_picture_rows(found: Path, reading: Reading, wanted: Wanted) -> list[Row]:
    """Return the rows of the pictures or videos to train on, for a model that cannot edit."""
    rows = find_rows(found, reading, wanted)
    if found.is_dir():
        rows = without_controls(rows, reading, needs_captions=wanted.uses("text"))
    return _to_train(rows, found, reading)


def _to_train(rows: list[Row], found: Path, reading: Reading) -> list[Row]:
    """Return the rows with their masks, and without what their list leaves out."""
    if found.is_dir():
        rows = with_masks(rows, reading)
    elif not reading.is_legacy:
        find_masks_beside(rows, reading)
    return [row for row in rows if row.problem != LEFT_OUT]


def list_captioned(
    rows: list[Row],
    reading: Reading,
    needs_captions: bool,
    caption_lines: str,
    examples_in: Callable[[Row], Sequence[Picture]],
) -> Listing:
    """Return the examples that `examples_in` makes of each row, with the row's captions and its mask."""
    lines_by_file = {row.file: row.lines for row in rows if any(row.lines)}
    if reading.is_legacy:
        captions_by_file = {file: migrations.first_captions(lines) for file, lines in lines_by_file.items()}
    else:
        captions_by_file = split_captions(lines_by_file, caption_lines)
    listing = Listing()
    for row in rows:
        try:
            if row.problem:
                raise UnusableError(row.file, row.problem)
            captions = _captions(row, captions_by_file, reading) if needs_captions else ("",)
            alternatives = captions if len(captions) > 1 else ()
            examples = [masked(one, row.mask) for one in examples_in(row)]
            listing.examples += [replace(one, text=captions[0], captions=alternatives) for one in examples]
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return listing


def _captions(row: Row, captions_by_file: dict[str, list[str]], reading: Reading) -> tuple[str, ...]:
    """Return a row's captions: from the file beside it, from its list, or from the name of its folder."""
    if row.alternatives and reading.is_legacy:
        raise UnusableError(row.file, "has several texts: give one in each row")
    if row.text:
        captions = tuple(captions_by_file[row.file]) if row.lines else row.alternatives or (row.text,)
        if len(captions) > 1:
            reading.note(row.file, "has several captions, on lines of their own or in a list. Each step draws one.")
        return captions
    named = conventions.KOHYA_FOLDER.fullmatch(Path(row.file).parent.name)
    if not named:
        raise UnusableError(row.file, "has no caption, in a metadata.csv or in a .txt beside it")
    reading.note(row.file, "no caption, so the folder's name is used.", named["caption"])
    return (named["caption"],)


def read_captioned(
    source: DataSource | str,
    *,
    prompt: str | None = None,
    trigger: str | None = None,
    prior_data: str | None = None,
    prior_prompt: str | None = None,
    caption_lines: str = AUTO,
    read: Callable[..., Listing] = read_images,
    read_prior: Callable[..., Listing] | None = None,
) -> Listing:
    """Return the examples of a text-to-image or text-to-video model, whose options these are.

    `read` is called as `read_images` is, for the data. So is `read_prior`, by default the same, for `prior_data`,
    DreamBooth's class images.
    """
    source = DataSource.of(source)
    listing = read(source, captions=not prompt, caption_lines=caption_lines)
    own_prior_folders = _take_out_prior(listing, needs_captions=not prior_prompt)
    if own_prior_folders:
        use = "not used, as `prior_data` is given" if prior_data else "used as `prior_data`, the pictures of the class"
        listing.notices.append(f"{own_prior_folders[0].name}: {use}.")
    for folder in [prior_data] if prior_data else own_prior_folders:
        prior_source = replace(source, path=str(folder))
        prior = (read_prior or read)(prior_source, captions=not prior_prompt, caption_lines=caption_lines)
        listing.prior += [replace(one, text=prior_prompt or one.text, is_prior=True) for one in prior.examples]
        listing.skipped = list(dict.fromkeys(listing.skipped + prior.skipped))
        listing.notices = list(dict.fromkeys(listing.notices + prior.notices))
        listing.named_columns += prior.named_columns
    if prior_prompt and not listing.prior:
        message = "`prior_prompt` has no effect without `prior_data`. Name a folder of pictures, or remove it."
        raise InputError(message, setting="prior_data")
    pictures = [replace(one, text=prompt or one.text) for one in cast(list[Picture], listing.examples)]
    if trigger:
        pictures = [conventions.with_trigger(one, trigger, is_legacy=source.is_legacy) for one in pictures]
    elif not source.is_legacy:
        _check_no_placeholder(pictures)
    listing.examples = list(pictures)
    conventions.apply_repeats(listing)
    return listing


def _take_out_prior(listing: Listing, needs_captions: bool) -> list[Path]:
    """Remove from a listing what lies in a folder such as `reg`, if anything else remains. Return those folders."""
    files = [example.file for example in listing.examples]
    if not needs_captions:  # Pictures that were skipped for having no caption will do.
        files += [skipped.file for skipped in listing.skipped if skipped.reason.startswith("has no caption")]
    folders = conventions.prior_folders(files)

    def is_own(file: str) -> bool:
        return not any(Path(file).is_relative_to(folder) for folder in folders)

    own = [example for example in listing.examples if is_own(example.file)]
    if not own:
        return []
    listing.examples = own
    listing.skipped = [skipped for skipped in listing.skipped if is_own(skipped.file)]
    return folders


def _check_no_placeholder(pictures: list[Picture]) -> None:
    """Raise if a caption holds the placeholder for a trigger word, which nobody means to train as it is."""
    for picture in pictures:
        if any(conventions.TRIGGER in caption for caption in picture.texts):
            raise InputError(
                f"The caption of {picture.file} holds {conventions.TRIGGER}. Set `trigger` to its word.",
                setting="trigger",
            )
