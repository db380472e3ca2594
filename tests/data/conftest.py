import subprocess

import imageio_ffmpeg
import numpy as np
import pytest
import soundfile


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def write_tone(tmp_path):
    """Writes 440 Hz at half of full scale."""

    def write(name, seconds=0.5, rate=8000, channels=1, **options):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate)
        soundfile.write(file, np.tile(tone[:, None], channels), rate, **options)
        return file

    return write


@pytest.fixture
def ffmpeg():
    def run(*arguments):
        subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", *map(str, arguments)], check=True)

    return run
