"""Pictures, sounds and videos, embedded in the page: on Colab a path to a local file does not load."""

import base64
import io
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from nbmem.data.audio import audio_example, load_audio
from nbmem.data.examples import Example
from nbmem.data.images import image_example, load_image
from nbmem.data.video import load_frames
from nbmem.errors import InputError
from nbmem.ui.elements import quiet
from nbmem.units import MIB

LARGEST_BYTES = 20 * MIB
THUMBNAIL_PIXELS = 96
PREVIEW_RATE, LONGEST_PREVIEW_S = 16_000, 30
_TYPES = {
    **{f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp")},
    **{f".{kind}": f"audio/{kind}" for kind in ("wav", "flac", "ogg")},
    **{".jpg": "image/jpeg", ".mp3": "audio/mpeg", ".m4a": "audio/mp4", ".mp4": "video/mp4"},
}
_TAGS = {
    "image": '<img alt="" src="{}">',
    "audio": '<audio controls src="{}"></audio>',
    "video": '<video controls autoplay loop muted playsinline src="{}"></video>',
}


def file_html(file: Path) -> str:
    """The file as it is, or its path where a page cannot show it."""
    media_type = _TYPES.get(file.suffix.lower())
    if media_type and file.is_file() and file.stat().st_size <= LARGEST_BYTES:
        return _embedded(file.read_bytes(), media_type)
    return quiet(file)


def input_html(asked: str) -> str:
    """A preview of what a model was given, or nothing if that was no picture or short sound."""
    kind = _TYPES.get(Path(asked).suffix.lower(), "").partition("/")[0]
    read = {"audio": audio_example, "image": image_example}.get(kind)
    try:
        return example_html(read(asked)) if read else ""
    except (InputError, OSError):
        return ""


def example_html(example: Example) -> str:
    """A small preview, decoded as training decodes it."""
    file = io.BytesIO()
    try:
        if example.height:
            Image.fromarray(_thumbnail(example)).save(file, "JPEG", quality=85)
            return _embedded(file.getvalue(), "image/jpeg")
        if example.duration_s > LONGEST_PREVIEW_S:
            return ""
        soundfile.write(file, load_audio(example, PREVIEW_RATE), PREVIEW_RATE, format="MP3")
        return _embedded(file.getvalue(), "audio/mpeg")
    except InputError as error:
        return quiet(error)


def _thumbnail(example: Example) -> np.ndarray:
    scale = THUMBNAIL_PIXELS / max(example.height, example.width)
    size = [max(2, round(scale * side)) for side in (example.height, example.width)]
    return load_frames(example, 1, 1, *size)[0] if example.duration_s else load_image(example, *size)


def _embedded(content: bytes, media_type: str) -> str:
    return _TAGS[media_type.partition("/")[0]].format(f"data:{media_type};base64,{base64.b64encode(content).decode()}")
