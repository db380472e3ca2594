"""Small, real and openly licensed datasets for the tutorials and for `nbmem doctor`, and how to download them."""

import csv
import os
import shutil
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import tenacity

from nbmem.errors import InputError
from nbmem.files import atomic_write

HOME = "https://raw.githubusercontent.com"
MIRROR = "NBMEM_DATA_MIRROR"  # This environment variable may name another address that has the same files.

_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPOKEN = {
    f"{digit}_{speaker}_{take}.wav": word
    for digit, word in enumerate(_DIGITS)
    for speaker in ("george", "jackson", "theo")
    for take in range(5, 10)
}
_PHOTOS = {
    "chelsea.png": "A tabby cat with green eyes, close up.",
    "coffee.png": "An espresso in a red cup, on a wooden table.",
    "rocket.jpg": "A rocket on its launch pad at dusk.",
    "hubble_deep_field.jpg": "Hundreds of distant galaxies on black.",
    "brick.png": "A brick pavement, in black and white.",
    "gravel.png": "Gravel from above, in black and white.",
    "clock_motion.png": "A blurred wall clock, in black and white.",
    "text.png": "Formulas written by hand, in black and white.",
}


@dataclass(frozen=True)
class Published:
    """Some files of a repository on GitHub."""

    credit: str
    place: str  # OWNER/REPOSITORY/COMMIT/FOLDER. The commit keeps the files as they were.
    files: Sequence[str]
    texts: Mapping[str, str] = field(default_factory=dict)  # Each file's text, where the source has no metadata.csv.


DATASETS = {
    "digits": Published(
        "The Free Spoken Digit Dataset, by Zohar Jackson and contributors, under CC BY-SA 4.0.",
        "Jakobovski/free-spoken-digit-dataset/26eb9aaf76e81b692f806f9140c2d2777410d7a1/recordings",
        list(_SPOKEN),
        _SPOKEN,
    ),
    "voice": Published(
        "Eight clips of the LJ Speech Dataset, by Keith Ito and Linda Johnson, in the public domain.",
        "coqui-ai/TTS/dbf1a08a0d4e47fdad6172e433eeb34bc6b13b4e/tests/data/ljspeech",
        ["metadata.csv", *(f"wavs/LJ001-{number:04}.wav" for number in range(1, 9))],
    ),
    "photos": Published(
        "scikit-image's sample photos, under CC0 or in the public domain: by Stefan van der Walt, Rachel Michetti, "
        "CC0Textures, SpaceX, NASA and Wikipedia. The captions are model-labelled.",
        "scikit-image/scikit-image/cd0a3d22b9f359f05618d75d5c7a29b91b4951ca/src/_skimage2/data",
        list(_PHOTOS),
        _PHOTOS,
    ),
    "video": Published(
        "A film of the James Webb Space Telescope, by NASA, in the public domain. The caption is model-labelled.",
        "pytorch/torchcodec/c66da14b7ba4a22f42a6d8f690c4edb3441db65f/test/resources",
        ["nasa_13013.mp4"],
        {"nasa_13013.mp4": "A space telescope with golden mirrors, in a clean room."},
    ),
    "restaurants": Published(
        "The development set of the E2E Challenge, by Novikova, Dušek and Rieser, under CC BY-SA 4.0.",
        "tuetschek/e2e-dataset/ab0d967dd5729ce455ef14ba9ffafc456a335264",
        ["devset.csv"],
    ),
}


def write_dataset(published: Published, folder: Path, downloads: Path) -> None:
    """Put a dataset's files into `folder`. Each is downloaded to `downloads` first, unless it is there already."""
    with ThreadPoolExecutor(8) as pool:
        fetched = list(pool.map(lambda file: _fetch(f"{published.place}/{file}", downloads), published.files))
    for file, download in zip(published.files, fetched, strict=True):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(download, folder / file)
    if published.texts:
        with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as listing:
            writer = csv.writer(listing)
            writer.writerow(["file_name", "text"])
            writer.writerows([file, published.texts[file]] for file in published.files)


def _fetch(path: str, downloads: Path) -> Path:
    """Return the local copy of one published file, and download it if there is none."""
    download = downloads / path
    if download.exists():
        return download
    address = f"{os.environ.get(MIRROR, HOME)}/{path}"
    try:
        content = _read_address(address)
    except OSError as error:
        raise InputError(
            f"{address} could not be fetched ({error}). Check the connection (on Kaggle: Settings > Internet), "
            "or name data of your own."
        ) from None
    download.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(download, shared=True) as partial:
        partial.write_bytes(content)
    return download


@tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential(0.5), reraise=True)
def _read_address(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=30) as answer:
        return answer.read()
