"""Speech with its transcripts."""

import json
from dataclasses import replace

import numpy as np

from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.files import locate, usable
from nbmem.errors import InputError


def read_audio(path: str, *, min_s: float, max_s: float) -> Listing:
    found, listing = locate(path), Listing()
    lists = [found / "metadata.csv", found / "data.list"] if found.is_dir() else [found]
    for table in [file for file in lists if file.exists()][:1]:
        for line in table.read_text(encoding="utf-8").splitlines():
            if line.startswith("{"):
                name, text = json.loads(line)["wav"], json.loads(line)["txt"]
            else:
                cells = line.split("|") if "|" in line else line.split(",", 1)
                name, text = cells[0], cells[-1]
            if name in ("file_name", "audio_file"):
                continue
            file = table.parent / (name if "." in name else f"wavs/{name}.wav")
            example = replace(audio_example(str(file)), text=text)
            if min_s <= example.duration_s <= max_s:
                listing.examples.append(example)
            else:
                listing.skipped.append(Skipped(str(file), f"is not between {min_s:g} and {max_s:g} s long"))
    return usable(listing, path)


def audio_example(file: str) -> Example:
    import soundfile

    found = str(locate(file))
    try:
        return Example(found, duration_s=soundfile.info(found).duration)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{file} cannot be read as audio.") from error


def load_audio(example: Example, sample_rate: int) -> np.ndarray:
    import soundfile
    import soxr

    with soundfile.SoundFile(example.file) as sound:
        sound.seek(round(example.start_s * sound.samplerate))
        samples = sound.read(round(example.duration_s * sound.samplerate) or -1, "float32", always_2d=True)
        return soxr.resample(samples.mean(axis=1), sound.samplerate, sample_rate)
