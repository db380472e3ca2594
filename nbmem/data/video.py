"""Windows of frames from video files, from animations and from folders of frames."""

import functools
import io
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from nbmem.data import ffmpeg
from nbmem.data.columns import TIMES, Row
from nbmem.data.examples import Example, Listing, Skipped, UnusableError
from nbmem.data.files import IMAGES, VIDEOS, usable, visible
from nbmem.data.images import MOST_PIXELS, fitted, image_example, list_captioned, load_image, mark_masks, opened
from nbmem.data.pictures import Video
from nbmem.data.sources import find_rows, listed_once
from nbmem.data.text import note

UNEVEN = 2.5  # How many times longer or shorter than usual a frame may last. One dropped frame is within that.
SEEK_LEADS_S = (2.0, 20.0, math.inf)
# To linear light with HDR's reference white (203 nits) at 1, to sRGB's primaries, and then the highlights rolled off.
_HDR_TO_SDR = "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:param=0.8:desat=0,zscale=t=bt709"
_SQUARE_PIXELS = "scale=round(iw*sar):ih,setsar=1"


def read_videos(path: str, *, frames: int, stride: int) -> Listing:
    """Windows that cover each video from its first frame to its last, and overlap by about half."""
    listing = listed_once(_list_videos, path, (frames - 1) * stride + 1)
    return usable(listing, path, "videos (such as MP4, MOV or WebM) or folders of frames")


def _list_videos(found: Path, span: int) -> Listing:
    listing, rows = Listing(), find_rows(found, (*VIDEOS, ".gif", *IMAGES), ("file", *TIMES))
    folders = set()
    for row in mark_masks(rows) if found.is_dir() else rows:
        try:
            if row.problem:
                raise UnusableError(row.file, row.problem)
            if not row.file.lower().endswith(IMAGES) or _is_animation(row.file):
                listing.examples += _video_windows(row, span)
            elif (folder := Path(row.file).parent) not in folders:
                folders.add(folder)
                listing.examples += _folder_windows(str(folder), span, listing.skipped)
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return listing


def read_clips_and_pictures(path: str, *, captions: bool, frames: int, stride: int) -> Listing:
    """Each window has its video's caption. A still picture stands alone, and has no duration."""
    listing = listed_once(_list_clips_and_pictures, path, captions, (frames - 1) * stride + 1)
    return usable(listing, path, "videos or pictures (such as MP4, WebM, JPEG or PNG)")


def _list_clips_and_pictures(found: Path, captions: bool, span: int) -> Listing:
    def examples_in(row: Row) -> list[Example]:
        is_still = row.file.lower().endswith(IMAGES) and not _is_animation(row.file)
        return [image_example(row.file)] if is_still else _video_windows(row, span)

    return list_captioned(found, (*VIDEOS, ".gif", *IMAGES), ("file", *TIMES), captions, examples_in)


def write_video(file: str, frames: np.ndarray, fps: float) -> None:
    import imageio_ffmpeg

    writer = imageio_ffmpeg.write_frames(file, frames.shape[2:0:-1], fps=fps, quality=7, macro_block_size=2)
    writer.send(None)
    for frame in frames:
        writer.send(frame)
    writer.close()


def load_frames(example: Example, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    """Uint8, frames x height x width x 3: scaled to cover that size, and cropped about the centre."""
    if Path(example.file).is_dir():
        stills = _stills(example.file)[round(example.start_s) :: stride][:frames]
        window = np.array([load_image(Example(still), height, width) for still in stills])
    elif example.file.lower().endswith(IMAGES):
        with opened(example.file) as image:
            later = (frame for start_s, _, frame in _animation(image) if start_s > example.start_s - 1e-6)
            window = np.array(
                [fitted(one, height, width) for one in itertools.islice(later, 0, frames * stride, stride)]
            )
    else:
        window = _decode(example, frames, stride, height, width)
    if len(window) < frames:
        raise UnusableError(example.file, f"gave only {len(window)} of {frames} frames: it is damaged, or has changed")
    return window


def _decode(example: Example, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    cover = f"scale={width}:{height}:force_original_aspect_ratio=increase:flags=lanczos+accurate_rnd+full_chroma_int"
    start_s = example.start_s - 0.25 / example.fps if example.fps else 0.0  # Rounding must not lose a frame.
    steps = [f"select=not(mod(n\\,{stride}))", *[_HDR_TO_SDR] * example.is_recoloured, _SQUARE_PIXELS, cover]
    filters = ",".join([*steps, f"format=rgb24,crop={width}:{height}"])
    output = ["-map", "0:V:0", "-fps_mode", "passthrough", "-frames:v", str(frames), "-f", "rawvideo"]
    if example.file.lower().endswith((".mp4", ".m4v", ".mov", ".mkv", ".webm")):
        raw = ffmpeg.run(example.file, *output, "-vf", filters, start_s=start_s)
    else:
        # Seeking in the older containers can land past the frame. The window then lacks frames, so try further back.
        for lead_s in SEEK_LEADS_S:
            seek_s = max(0.0, start_s - lead_s)
            trim = f"trim=start={start_s - seek_s:.6f}"
            trim += f":end={start_s - seek_s + example.duration_s:.6f}" if seek_s else ""
            raw = ffmpeg.run(example.file, *output, "-vf", f"{trim},{filters}", start_s=seek_s)
            if len(raw) == frames * height * width * 3 or not seek_s:
                break
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3).copy()


def _is_animation(file: str) -> bool:
    """WebP, PNG and AVIF may each be one. Pillow reads them all, and ffmpeg does not."""
    try:
        with opened(file) as image:
            return image.format in ("WEBP", "PNG", "AVIF") and getattr(image, "is_animated", False)
    except UnusableError:
        return False


def _animation(image: Image.Image) -> Iterator[tuple[float, float, Image.Image]]:
    end_ms = 0
    for frame in ImageSequence.Iterator(image):
        frame.load()  # Only then is its duration known.
        start_ms, end_ms = end_ms, end_ms + (frame.info.get("duration") or 100)  # Browsers, too, show 0 as 100.
        yield start_ms / 1000, end_ms / 1000, frame


def _starts(file: str, count: int, span: int) -> list[int]:
    if count < span:
        raise UnusableError(file, f"has too few frames: {count}, where a window spans {span} (lower frames or stride)")
    steps = math.ceil((count - span) / math.ceil(span / 2))
    return [step * (count - span) // max(steps, 1) for step in range(steps + 1)]


def _video_windows(row: Row, span: int) -> list[Example]:
    is_hdr = False
    if row.file.lower().endswith(IMAGES):
        with opened(row.file) as image:
            times, (width, height) = [(start_s, end_s) for start_s, end_s, _ in _animation(image)], image.size
    else:
        times = ffmpeg.timeline(row.file, "0:V:0", decode=row.file.lower().endswith((".avi", ".mpg", ".mpeg", ".wmv")))
        ffmpeg.check_duration(row.file, times[-1][1] if times else 0)
        width, height = _size(row.file)
        if is_hdr := bool(re.search("arib-std-b67|smpte2084", "".join(ffmpeg.streams(row.file, "Video")[:1]))):
            note(row.file, "HDR, and converted to ordinary colours.")
    if row.span_s:
        times = [(start_s, end_s) for start_s, end_s in times if row.span_s[0] <= start_s < row.span_s[1]]
    shown_s, fps = np.array([start_s for start_s, _ in times]), _rate(times)
    windows: dict[bool, list[Example]] = {True: [], False: []}
    for start in _starts(row.file, len(times), span):
        own = times[start : start + span]
        gaps_s = np.diff(shown_s[start : start + span]) if span > 1 else np.ones(1)
        is_even = bool(gaps_s.max() / UNEVEN <= np.median(gaps_s) <= gaps_s.min() * UNEVEN)
        # A phone slows down in dim light, and a screen recording when nothing moves.
        is_variable = span > 1 and not math.isclose(_rate(own), fps, rel_tol=0.1)
        if is_variable or not is_even:
            note(
                row.file,
                "the frame rate varies. Each window has its own, and those that jump are left out if others remain.",
            )
        start_s, own_fps = max(own[0][0], 0.0), _rate(own) if is_variable else fps
        window = Video(
            row.file,
            start_s=start_s,
            duration_s=own[-1][1] - start_s,
            height=height,
            width=width,
            fps=own_fps,
            is_recoloured=is_hdr,
        )
        windows[is_even].append(window)
    return windows[True] or windows[False]


def _rate(times: list[tuple[float, float]]) -> float:
    return (len(times) - 1) / (times[-1][0] - times[0][0]) if times and times[-1][0] > times[0][0] else 1.0


def _size(file: str) -> tuple[int, int]:
    """ffmpeg turns a phone's video upright as it decodes, so a decoded frame has the size that training will see."""
    first = ["-max_pixels", str(MOST_PIXELS), "-map", "0:V:0", "-frames:v", "1", "-vf", _SQUARE_PIXELS]
    picture = ffmpeg.run(file, *first, "-c:v", "ppm", "-pix_fmt", "rgb24", "-f", "image2pipe")
    if not picture:
        raise UnusableError(file, "has no frame that can be decoded")
    return Image.open(io.BytesIO(picture)).size


def _stills(folder: str) -> list[str]:
    return _stills_among(folder, frozenset(os.listdir(folder)))  # noqa: PTH208


@functools.lru_cache(maxsize=1024)
def _stills_among(folder: str, names: frozenset[str]) -> list[str]:
    """Kept, because it opens each of them, and every window asks."""
    rows = [Row(str(Path(folder, name))) for name in visible(names) if name.lower().endswith(IMAGES)]
    return [row.file for row in mark_masks(rows) if not row.problem and not _is_animation(row.file)]


def _folder_windows(folder: str, span: int, skipped: list[Skipped]) -> list[Example]:
    """Only unbroken runs of frames count: closing the gap of a bad frame would make the motion jump."""
    stills, sizes, is_recoloured = _stills(folder), {}, False
    _starts(folder, len(stills), span)
    for index, still in enumerate(stills):
        try:
            frame = image_example(still)
            sizes[index] = frame.height, frame.width
            is_recoloured |= frame.is_recoloured
        except UnusableError as error:
            skipped.append(error.skipped)
    usual = max(counts := Counter(sizes.values()), key=counts.__getitem__, default=(0, 0))
    skipped += [
        Skipped(stills[index], "differs in size from the other frames") for index in sizes if sizes[index] != usual
    ]
    breaks = [-1, *(index for index in range(len(stills)) if sizes.get(index) != usual), len(stills)]
    runs = [range(before + 1, after) for before, after in itertools.pairwise(breaks)]
    runs = [run for run in runs if len(run) >= span] or [max(runs, key=len)]
    starts = [run[start] for run in runs for start in _starts(folder, len(run), span)]
    return [
        Video(folder, start_s=start, duration_s=span, height=usual[0], width=usual[1], is_recoloured=is_recoloured)
        for start in starts
    ]
