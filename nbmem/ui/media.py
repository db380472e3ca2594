"""Pictures, sounds and videos, embedded in the page: on Colab a path to a local file does not load."""

import base64
import contextlib
import io
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from nbmem.data.audio import audio_example, load_audio
from nbmem.data.clips import Clip
from nbmem.data.images import image_example, load_image
from nbmem.data.pictures import Picture, Video
from nbmem.data.video import load_frames
from nbmem.errors import InputError
from nbmem.ui.elements import quiet
from nbmem.units import MIB

LARGEST_BYTES = 20 * MIB  # A larger file is shown by its path.
THUMBNAIL_PIXELS = 96
PREVIEW_RATE_HZ = 16_000
LONGEST_PREVIEW_S = 30
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".wav": "audio/wav",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".mp3": "audio/mpeg",
    ".m4a": "audio/mp4",
    ".mp4": "video/mp4",
}
_TAGS = {
    "image": '<img alt="" src="{}">',
    "audio": '<audio controls src="{}"></audio>',
    "video": '<video controls autoplay loop muted playsinline src="{}"></video>',
}


def file_html(file: Path) -> str:
    """Return HTML that embeds a file, or gives its path if it is too large or of an unknown type."""
    media_type = _TYPES.get(file.suffix.lower())
    if media_type and file.is_file() and file.stat().st_size <= LARGEST_BYTES:
        return _embedded(file.read_bytes(), media_type)
    return quiet(file)


def input_html(asked: str) -> str:
    """Return a preview of what a model was given, or nothing if that was no picture or short sound."""
    media_type = _TYPES.get(Path(asked).suffix.lower(), "")
    with contextlib.suppress(InputError, OSError):  # It is gone, or was a prompt that only ends like a file's name.
        if media_type.startswith("audio"):
            return example_html(audio_example(asked))
        if media_type.startswith("image"):
            return example_html(image_example(asked))
    return ""


def example_html(example: Clip | Picture) -> str:
    """Return a small preview of an example, decoded as training decodes it."""
    file = io.BytesIO()
    try:
        if isinstance(example, Picture):
            Image.fromarray(_thumbnail(example)).save(file, "JPEG", quality=85)
            return _embedded(file.getvalue(), "image/jpeg")
        if example.duration_s > LONGEST_PREVIEW_S:
            return ""
        soundfile.write(file, load_audio(example, PREVIEW_RATE_HZ), PREVIEW_RATE_HZ, format="MP3")
        return _embedded(file.getvalue(), "audio/mpeg")
    except InputError as error:
        return quiet(error)


def _thumbnail(picture: Picture) -> np.ndarray:
    scale = THUMBNAIL_PIXELS / max(picture.height, picture.width)
    height = max(2, round(scale * picture.height))
    width = max(2, round(scale * picture.width))
    if isinstance(picture, Video):
        return load_frames(picture, 1, 1, height, width)[0]
    return load_image(picture, height, width)


def _embedded(content: bytes, media_type: str) -> str:
    kind, _, _ = media_type.partition("/")
    return _TAGS[kind].format(f"data:{media_type};base64,{base64.b64encode(content).decode()}")
