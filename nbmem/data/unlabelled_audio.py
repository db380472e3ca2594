"""Reads speech that needs no transcripts, and cuts it into clips that a model can hear at once."""

import math
from pathlib import Path

from nbmem.data import media_layouts, sound
from nbmem.data.clips import Clip
from nbmem.data.discovery import Wanted, find_rows
from nbmem.data.examples import Listing, UnusableError, usable
from nbmem.data.files import walk
from nbmem.data.kinds import Kind
from nbmem.data.listings import list_media
from nbmem.data.source import DataSource, Reading
from nbmem.data.suffixes import AUDIO, VIDEOS

_WANTED = Wanted((*AUDIO, *VIDEOS), media_layouts.SPEECH)


def read_unlabelled_audio(source: DataSource | str, *, max_s: float) -> Listing:
    """Return all the sound in a folder, a file or a list of files. Any transcripts beside it are not read."""
    listing = list_media(_list_unlabelled, source, max_s, needs=Kind.SPEECH, suffixes=_WANTED.suffixes)
    return usable(listing, source, "audio files (such as WAV, FLAC, MP3, OGG or M4A)")


def _list_unlabelled(found: Path, reading: Reading, max_s: float) -> Listing:
    if found.is_dir():
        paths = [str(folder / name) for folder, names in walk(found, reading).items() for name in names]
        files = [path for path in paths if path.lower().endswith(_WANTED.suffixes)]
    else:
        files = list(dict.fromkeys(row.file for row in find_rows(found, reading, _WANTED)))
    listing = Listing()
    for file in files:
        try:
            duration_s = sound.measure_duration_s(file)
        except UnusableError as error:
            listing.skipped.append(error.skipped)
            continue
        count = math.ceil(duration_s / max_s)
        for index in range(count):  # Equal parts, so that none is a mere scrap.
            listing.examples.append(Clip(file, start_s=index * duration_s / count, duration_s=duration_s / count))
    return listing
