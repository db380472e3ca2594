"""Decodes the frames of video files, of animations and of folders of frames, and writes videos."""

import functools
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from nbmem.data import ffmpeg
from nbmem.data.examples import UnusableError
from nbmem.data.files import visible
from nbmem.data.masks import with_masks
from nbmem.data.pictures import Picture, Video
from nbmem.data.pixels import MOST_PIXELS, fitted, load_image, opened
from nbmem.data.rows import Row
from nbmem.data.source import Reading
from nbmem.data.suffixes import IMAGES

SEEK_LEADS_S = (2.0, 20.0, math.inf)  # How far before a window each attempt seeks, in a container without an index.
_INDEXED = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
# To linear light with HDR's reference white (203 nits) at 1, to sRGB's primaries, and then the highlights rolled off.
_HDR_TO_SDR = "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.8:desat=0,zscale=t=bt709"
_SQUARE_PIXELS = "scale=round(iw*sar):ih,setsar=1"


def write_video(file: str, frames: np.ndarray, fps: float) -> None:
    """Write frames that are uint8, frames x height x width x 3."""
    import imageio_ffmpeg

    _, height, width, _ = frames.shape
    writer = imageio_ffmpeg.write_frames(file, (width, height), fps=fps, quality=7, macro_block_size=2)
    writer.send(None)  # It is a generator, which this starts.
    for frame in frames:
        writer.send(frame)
    writer.close()


def load_frames(video: Video, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    """Return a window as uint8, frames x height x width x 3: scaled to cover that size, and cropped to the centre."""
    if Path(video.file).is_dir():
        stills = stills_in(video.file)[round(video.start_s) :: stride][:frames]
        window = np.array([load_image(Picture(still), height, width) for still in stills])
    elif video.file.lower().endswith(IMAGES):
        with opened(video.file) as image:
            later = (frame for start_s, _, frame in _animation(image) if start_s > video.start_s - 1e-6)
            chosen = itertools.islice(later, 0, frames * stride, stride)
            window = np.array([fitted(frame, height, width) for frame in chosen])
    else:
        window = _decode(video, frames, stride, height, width)
    if len(window) < frames:
        raise UnusableError(video.file, f"gave only {len(window)} of {frames} frames: it is damaged, or has changed")
    return window


def _decode(video: Video, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    steps = [f"select=not(mod(n\\,{stride}))"]
    if video.is_recoloured:
        steps.append(_HDR_TO_SDR)
    cover = f"scale={width}:{height}:force_original_aspect_ratio=increase:flags=lanczos+accurate_rnd+full_chroma_int"
    filters = ",".join([*steps, _SQUARE_PIXELS, cover, f"format=rgb24,crop={width}:{height}"])
    output = ["-map", "0:V:0", "-fps_mode", "passthrough", "-frames:v", str(frames), "-f", "rawvideo"]
    # A quarter of a frame early, so that rounding does not lose the first.
    start_s = video.start_s - 0.25 / video.fps if video.fps else 0.0
    if video.file.lower().endswith(_INDEXED):
        raw = ffmpeg.run(video.file, *output, "-vf", filters, start_s=start_s)
    else:
        # Seeking in the older containers can land past the frame. The window then lacks frames, so try further back.
        for lead_s in SEEK_LEADS_S:
            seek_s = max(0.0, start_s - lead_s)
            trim = f"trim=start={start_s - seek_s:.6f}"
            if seek_s:
                trim += f":end={start_s - seek_s + video.duration_s:.6f}"
            raw = ffmpeg.run(video.file, *output, "-vf", f"{trim},{filters}", start_s=seek_s)
            if len(raw) == frames * height * width * 3 or not seek_s:
                break
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3).copy()


def is_still(file: str) -> bool:
    """Return whether a file is one picture. WebP, PNG and AVIF may be animations, which Pillow reads and ffmpeg not."""
    if not file.lower().endswith(IMAGES):
        return False
    try:
        with opened(file) as image:
            return not (image.format in ("WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False))
    except UnusableError:
        return True


def _animation(image: Image.Image) -> Iterator[tuple[float, float, Image.Image]]:
    """Yield each frame with its start and its end, in seconds."""
    start_ms = 0
    for frame in ImageSequence.Iterator(image):
        frame.load()  # Only then is its duration known.
        end_ms = start_ms + (frame.info.get("duration") or 100)  # Browsers, too, show 0 as 100.
        yield start_ms / 1000, end_ms / 1000, frame
        start_ms = end_ms


def inspect(file: str) -> tuple[Video, list[tuple[float, float]]]:
    """Return a video or an animation with its size and colours, and when each of its frames starts and ends."""
    if file.lower().endswith(IMAGES):
        with opened(file) as image:
            times_s = [(start_s, end_s) for start_s, end_s, _ in _animation(image)]
            return Video(file, height=image.height, width=image.width), times_s
    has_unreliable_packets = file.lower().endswith((".avi", ".mpg", ".mpeg", ".wmv"))
    times_s = ffmpeg.timeline(file, "0:V:0", decode=has_unreliable_packets)
    if times_s:
        ffmpeg.check_duration(file, times_s[-1][1])
    width, height = _size(file)
    is_hdr = any(re.search("arib-std-b67|smpte2084", stream) for stream in ffmpeg.streams(file, "Video")[:1])
    return Video(file, height=height, width=width, is_recoloured=is_hdr), times_s


def _size(file: str) -> tuple[int, int]:
    """Return the width and height of a decoded frame, which ffmpeg has turned upright, as training will see it."""
    first_frame = ["-max_pixels", str(MOST_PIXELS), "-map", "0:V:0", "-frames:v", "1", "-vf", _SQUARE_PIXELS]
    picture = ffmpeg.run(file, *first_frame, "-c:v", "ppm", "-pix_fmt", "rgb24", "-f", "image2pipe")
    if not picture:
        raise UnusableError(file, "has no frame that can be decoded")
    return Image.open(io.BytesIO(picture)).size


def stills_in(folder: str) -> list[str]:
    """Return the frames of a folder in their order, without masks and animations."""
    return _stills_among(folder, frozenset(os.listdir(folder)))  # noqa: PTH208


@functools.lru_cache(maxsize=1024)  # This opens every picture, and is called for each window of the folder.
def _stills_among(folder: str, names: frozenset[str]) -> list[str]:
    rows = [Row(str(Path(folder, name))) for name in visible(names) if name.lower().endswith(IMAGES)]
    return [row.file for row in with_masks(rows, Reading()) if is_still(row.file)]
