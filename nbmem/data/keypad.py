"""Made-up speech data: the tones of a telephone keypad, each labelled with its key."""

import csv
import random
from pathlib import Path

import numpy as np
import soundfile

SAMPLE_RATE = 16000
# Each key sounds two tones at once: its row's and its column's.
TONES_HZ = {
    "one": (697, 1209),
    "two": (697, 1336),
    "three": (697, 1477),
    "four": (770, 1209),
    "five": (770, 1336),
    "six": (770, 1477),
    "seven": (852, 1209),
    "eight": (852, 1336),
    "nine": (852, 1477),
    "zero": (941, 1336),
}


def write_keypad_clips(folder: Path, clips: int, seed: int) -> None:
    """Write an audio folder with a metadata.csv. No two presses are alike in length, loudness, delay or noise."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(seed)
    noise_rng = np.random.default_rng(seed)
    keys = list(TONES_HZ)
    rows = [("file_name", "transcription")]
    for index in range(clips):
        key = keys[index % len(keys)]
        name = f"press-{index:03d}.wav"
        sound = _press(key, rng)
        noise = noise_rng.normal(0, 0.002, len(sound))
        soundfile.write(folder / name, sound + noise, SAMPLE_RATE)
        rows.append((name, key))
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def _press(key: str, rng: random.Random) -> np.ndarray:
    """Return the sound of one key, with some silence before and after it."""
    duration_s = rng.uniform(0.8, 1.4)
    loudness = rng.uniform(0.2, 0.4)
    silence_s = rng.uniform(0.05, 0.25)
    times_s = np.arange(int(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    tone = loudness * sum(np.sin(2 * np.pi * hertz * times_s) for hertz in TONES_HZ[key])
    return np.pad(tone, int(silence_s * SAMPLE_RATE))
