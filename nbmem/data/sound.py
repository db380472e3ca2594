"""Decodes sound files. libsndfile reads those that it knows, and ffmpeg the rest."""

import io
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import soundfile
import soxr

from nbmem.data import ffmpeg
from nbmem.data.archives import unpacked
from nbmem.data.clips import Clip
from nbmem.data.examples import Example, UnusableError
from nbmem.errors import InputError

SILENCE = 1e-4  # The amplitude of three steps of 16-bit sound, which dither alone can reach.
CANCELLED = 0.1  # A mix with less than this share of its loudest channel's energy has lost the speech.
NEAR_START_S = 60.0  # Decoding this far into a file is quick, even without an index.
DECODER_LEAD_S = 0.5  # A lossy decoder needs what came just before a cut.
_UNINDEXED = (".mp3", ".aac")  # To find a time in these, a decoder goes through all that comes before it.


def audio_example(file: str) -> Clip:
    """Return the clip for a whole file, with no text."""
    file = str(Path(file).expanduser().absolute())
    return Clip(file, duration_s=measure_duration_s(file))


def load_audio(clip: Example, sample_rate: int) -> np.ndarray:
    """Return a clip's samples as float32: its own channel, or all mixed. A duration of 0 stands for all the rest."""
    file = clip.file
    start_s, duration_s = clip.span_s
    channel = clip.channel if isinstance(clip, Clip) else None
    if start_s > NEAR_START_S and file.lower().endswith(_UNINDEXED):
        with suppress(InputError, OSError):  # Without room for the copy, the original is only slower.
            file = _indexed_copy(file)
    sound = _open(file)
    if sound is not None:
        with sound, suppress(soundfile.LibsndfileError):  # ffmpeg reads past damage that stops libsndfile.
            sound.seek(round(start_s * sound.samplerate))
            channels = sound.read(round(duration_s * sound.samplerate) or -1, "float32", always_2d=True)
            return soxr.resample(_mono(channels, channel), sound.samplerate, sample_rate)
    return _mono(_decode_with_ffmpeg(file, start_s, duration_s, sample_rate), channel)


def _decode_with_ffmpeg(file: str, start_s: float, duration_s: float, sample_rate: int) -> np.ndarray:
    lead_s = min(start_s, DECODER_LEAD_S)
    length = ["-t", f"{lead_s + duration_s:.6f}"] if duration_s else []
    filters = f"aresample={sample_rate}:first_pts=0:rematrix_maxval=1,aformat=channel_layouts=mono|stereo"
    # The format is AU, because its header need not state the length, which is unknown while it goes into a pipe.
    output = ["-map", "0:a:0", *length, "-af", filters, "-c:a", "pcm_f32be", "-f", "au"]
    raw = ffmpeg.run(file, *output, start_s=start_s - lead_s)
    channels, _ = soundfile.read(io.BytesIO(raw), dtype="float32", always_2d=True)
    from_start = channels[round(lead_s * sample_rate) :]
    return from_start[: round(duration_s * sample_rate) or None]


def count_channels(file: str) -> int:
    """Return how many channels `load_audio` can choose from. ffmpeg gives two at most."""
    sound = _open(file)
    if sound is None:
        return int(_decode_with_ffmpeg(file, start_s=0, duration_s=0.1, sample_rate=8000).shape[1])
    with sound:
        return int(sound.channels)


def _mono(channels: np.ndarray, chosen: int | None) -> np.ndarray:
    """Return the chosen channel, or else their mean. Where they cancel, as if wired in reverse, return the loudest."""
    channels = np.nan_to_num(channels, posinf=1, neginf=-1)
    if chosen is not None:
        return channels[:, chosen].copy()
    mean = channels.mean(axis=1)
    energies = np.square(channels).sum(axis=0)
    if np.square(mean).sum() < CANCELLED * energies.max():
        return channels[:, energies.argmax()].copy()
    return mean


def _indexed_copy(file: str) -> str:
    """Return a copy of the same packets in a container that has an index. It is made once, in the cache."""

    def copy(folder: Path) -> None:
        ffmpeg.run(file, "-map", "0:a:0", "-c", "copy", to=f"file:{folder / 'indexed.mov'}")

    stat = Path(file).stat()
    return str(unpacked((file, stat.st_size, stat.st_mtime_ns), copy) / "indexed.mov")


def _open(file: str) -> soundfile.SoundFile | None:
    """Open a file with libsndfile, or return None if it is one for ffmpeg."""
    try:
        if not Path(file).stat().st_size:
            raise UnusableError(file, "is empty")
        if _is_mp3_without_length(file):  # libsndfile would guess its length.
            return None
        return soundfile.SoundFile(os.fsencode(file))
    except OSError as error:
        raise UnusableError(file, f"cannot be opened ({error.strerror})") from error
    except soundfile.LibsndfileError:
        return None


def _is_mp3_without_length(file: str) -> bool:
    """Return whether it is an MP3 whose first frame is no Xing or Info header, which would state its length."""
    with Path(file).open("rb") as stream:
        start = stream.read(10)
        if start.startswith(b"ID3"):  # A tag comes first. Its last four bytes give its size, in seven bits each.
            tag_bytes = sum(byte << 7 * place for place, byte in enumerate(reversed(start[6:])))
            stream.seek(10 + tag_bytes)
        return start.startswith((b"ID3", b"\xff")) and not re.search(b"Xing|Info", stream.read(64))


def measure_duration_s(file: str) -> float:
    """Return how long a file lasts. Raise if it is empty, cut off or over the limit."""
    sound = _open(file)
    if sound is None:
        duration_s = max((end_s for _, end_s in ffmpeg.timeline(file, "0:a:0")), default=0.0)
    else:
        with sound:
            duration_s = sound.frames / sound.samplerate
            if sound.frames and _is_cut_off(sound):
                raise UnusableError(file, "ends earlier than its header says: copy it again")
    if duration_s <= 0:
        raise UnusableError(file, "is empty")
    ffmpeg.check_duration(file, duration_s)
    return duration_s


def _is_cut_off(sound: soundfile.SoundFile) -> bool:
    if sound.format in ("WAV", "WAVEX"):
        sizes = re.search(r"data : (?P<stated>\d+) \(should be (?P<found>\d+)\)", sound.extra_info)
        # Programs that stream a WAV state the largest size that there is.
        return sizes is not None and int(sizes["found"]) + 1024 < int(sizes["stated"]) < 2**31 - 2**16
    try:
        sound.seek(max(0, sound.frames - 2048))
        return not len(sound.read(1))
    except soundfile.LibsndfileError:
        return True


def is_silent(file: str) -> bool:
    """Return whether a file holds no sound. Reading stops at the first sample above `SILENCE`."""
    sound = _open(file)
    if sound is not None:
        with sound, suppress(soundfile.LibsndfileError):
            return not any((np.abs(block) > SILENCE).any() for block in sound.blocks(8192, dtype="float32"))
    trim = f"silenceremove=start_periods=1:start_threshold={SILENCE}:detection=peak"
    return not ffmpeg.run(file, "-map", "0:a:0", "-af", trim, "-frames:a", "1", "-f", "u8")
