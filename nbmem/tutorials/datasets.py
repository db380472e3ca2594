"""Small, real and openly licensed data for the tutorials, fetched from the repositories that publish it."""

import csv
import itertools
import os
import urllib.request
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import tenacity

from nbmem.demo import write_once
from nbmem.errors import InputError
from nbmem.files import atomic_write
from nbmem.places import cache_folder

HOME, MIRROR = "https://raw.githubusercontent.com", "NBMEM_DATA_MIRROR"  # The variable names another such address.
_DIGITS = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_SPOKEN = {
    f"{digit}_{speaker}_{take}.wav": word
    for (digit, word), speaker, take in itertools.product(
        enumerate(_DIGITS), ("george", "jackson", "theo"), range(5, 10)
    )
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
    credit: str
    place: str  # OWNER/REPOSITORY/COMMIT/FOLDER. The commit keeps the files as they were.
    files: Sequence[str]
    texts: Mapping[str, str] = field(default_factory=dict)  # For a metadata.csv, where the source has none.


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


def real_data(name: str, folder: str = "data") -> str:
    """Fetches one of `DATASETS` once, prints its credit, and returns its folder. Edits there stay."""
    published = DATASETS[name]
    with ThreadPoolExecutor(8) as pool:
        fetched = list(pool.map(_fetch, (f"{published.place}/{file}" for file in published.files)))

    def write(new: Path) -> None:
        for file, kept in zip(published.files, fetched, strict=True):
            (new / file).parent.mkdir(exist_ok=True)
            (new / file).write_bytes(kept.read_bytes())
        if published.texts:
            with (new / "metadata.csv").open("w", newline="", encoding="utf-8") as listing:
                csv.writer(listing).writerows([("file_name", "text"), *published.texts.items()])

    print(published.credit)
    return str(write_once(Path(folder, name), write))


def _fetch(path: str) -> Path:
    if not (kept := cache_folder("tutorials") / path).exists():
        address = f"{os.environ.get(MIRROR, HOME)}/{path}"
        try:
            content = _download(address)
        except OSError as error:
            raise InputError(
                f"{address} could not be fetched ({error}). Check the connection (on Kaggle: Settings > Internet), "
                "or name data of your own."
            ) from None
        kept.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(kept, shared=True) as partial:
            partial.write_bytes(content)
    return kept


@tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential(0.5), reraise=True)
def _download(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=30) as answer:
        return answer.read()
