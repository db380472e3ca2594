"""Follows other trainers' conventions: kohya's folders of repeats (20_dog) and of class images, and trigger words."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nbmem.data.examples import Listing
from nbmem.data.pictures import Picture

TRIGGER = "[trigger]"
PRIOR_FOLDER = re.compile(r"(reg|regulari[sz]ation)([-_ ](images|imgs?|data))?", re.IGNORECASE)
# It matches 20_dog, but not a camera's folder such as 100_FUJI.
KOHYA_FOLDER = re.compile(r"(?!\d{3}_[\dA-Z_]{4}$)(?P<repeats>[1-9]\d{0,2})_(?P<caption>.+)")
# Scripts that put no spaces between words (Thai, Lao, Myanmar, Khmer, kana, Han), and Hangul, whose particles join one.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff"
)
_SPACED_LETTER = f"[^\\W{_UNSPACED}]"


def prior_folders(files: Iterable[str]) -> list[Path]:
    """Return the files' folders whose names, such as `reg`, say that they hold DreamBooth's class images."""
    folders = {Path(file).parent for file in files}
    top = Path(os.path.commonpath(list(folders)))
    below = {top / part for folder in folders for part in (folder / "file").relative_to(top).parents}
    return sorted(folder for folder in below - {top} if PRIOR_FOLDER.fullmatch(folder.name))


def with_trigger(picture: Picture, trigger: str, *, is_legacy: bool = False) -> Picture:
    """Return the picture with the trigger in place of `[trigger]`, or before each caption that lacks it."""

    def filled(caption: str) -> str:
        if TRIGGER in caption:
            return caption.replace(TRIGGER, trigger)
        has_trigger = trigger in caption if is_legacy else _has_word(caption, trigger)
        return caption if has_trigger else f"{trigger} {caption}"

    return replace(picture, text=filled(picture.text), captions=tuple(map(filled, picture.captions)))


def _has_word(text: str, word: str) -> bool:
    """Return whether `word` stands in `text` as a word: "sks" is not in "masks", but is in "一只sks狗"."""
    before = f"(?<!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, word[0]) else ""
    after = f"(?!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, word[-1]) else ""
    return re.search(before + re.escape(word) + after, text) is not None


def apply_repeats(listing: Listing) -> None:
    """Set the examples' repeats from folders such as 20_dog. Only proportions count, as `steps` sets the length."""
    folders = dict.fromkeys(Path(example.file).parent for example in listing.examples)
    counts = {}
    for folder in folders:
        named = KOHYA_FOLDER.fullmatch(folder.name)
        if named:
            counts[folder] = int(named["repeats"])
    if not counts:
        return
    is_numbering = len(counts) > 2 and sorted(counts.values()) == list(range(1, len(counts) + 1))
    if is_numbering or len(counts) < len(folders):
        why = "they only count the folders" if is_numbering else "some folders have none"
        listing.notices.append(f"The folders' numbers are not taken as repeats: {why}.")
        return
    unit = math.gcd(*counts.values())
    listing.examples = [replace(one, repeats=counts[Path(one.file).parent] // unit) for one in listing.examples]
    shares = ", ".join(f"{folder.name} {count // unit}x" for folder, count in list(counts.items())[:10])
    listing.notices.append(
        f"An epoch repeats the folders in proportion to their numbers: {shares}. `steps` sets the run's length."
    )
