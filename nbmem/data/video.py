"""Windows of frames from video files and from folders of frames."""

import io
import itertools
import math
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from nbmem.data import ffmpeg, limits
from nbmem.data.columns import Row
from nbmem.data.examples import Example, Listing, Skipped, UnusableError
from nbmem.data.files import IMAGES, VIDEOS, usable, visible
from nbmem.data.images import image_example, load_image
from nbmem.data.sources import find_rows

_SQUARE_PIXELS = "scale=round(iw*sar):ih,setsar=1"


def read_videos(path: str, *, frames: int, stride: int) -> Listing:
    """Windows that cover each video from its first frame to its last, and overlap by about half."""
    listing, span = Listing(), (frames - 1) * stride + 1
    rows = find_rows(path, (*VIDEOS, ".gif", *IMAGES), needs_text=False)
    folders = set()
    for row in rows:
        try:
            if row.problem:
                raise UnusableError(row.file, row.problem)
            if not row.file.lower().endswith(IMAGES):
                listing.examples += _video_windows(row, span)
            elif (folder := Path(row.file).parent) not in folders:
                folders.add(folder)
                listing.examples += _folder_windows(str(folder), span, listing.skipped)
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return usable(listing, path, "videos (such as MP4, MOV or WebM) or folders of frames")


def load_frames(example: Example, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    """Uint8, frames x height x width x 3: scaled to cover that size, and cropped about the centre."""
    if Path(example.file).is_dir():
        stills = _stills(example.file)[round(example.start_s) :: stride][:frames]
        window = np.array([load_image(Example(still), height, width) for still in stills])
    else:
        cover = (
            f"scale={width}:{height}:force_original_aspect_ratio=increase:flags=lanczos+accurate_rnd+full_chroma_int"
        )
        start_s = example.start_s - 0.25 / example.fps if example.fps else 0.0  # Rounding must not lose a frame.
        filters = f"select=not(mod(n\\,{stride})),{_SQUARE_PIXELS},{cover},format=rgb24,crop={width}:{height}"
        output = ["-map", "0:V:0", "-fps_mode", "passthrough", "-frames:v", str(frames), "-f", "rawvideo"]
        if example.file.lower().endswith((".mp4", ".m4v", ".mov", ".mkv", ".webm")):
            raw = ffmpeg.run(example.file, *output, "-vf", filters, start_s=start_s)
        else:  # Seeking in the older containers can land past the frame.
            raw = ffmpeg.run(example.file, *output, "-vf", f"select=gte(t\\,{start_s:.6f}),{filters}")
        window = np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3).copy()
    if len(window) < frames:
        raise UnusableError(example.file, f"gave only {len(window)} of {frames} frames: it is damaged, or has changed")
    return window


def _starts(file: str, count: int, span: int) -> list[int]:
    if count < span:
        raise UnusableError(file, f"has too few frames: {count}, where a window spans {span} (lower frames or stride)")
    steps = math.ceil((count - span) / math.ceil(span / 2))
    return [step * (count - span) // max(steps, 1) for step in range(steps + 1)]


def _video_windows(row: Row, span: int) -> list[Example]:
    times = ffmpeg.timeline(row.file, "0:V:0", decode=row.file.lower().endswith((".avi", ".mpg", ".mpeg", ".wmv")))
    ffmpeg.check_duration(row.file, times[-1][1] if times else 0)
    if row.span_s:
        times = [(start_s, end_s) for start_s, end_s in times if row.span_s[0] <= start_s < row.span_s[1]]
    starts = _starts(row.file, len(times), span)
    fps = (len(times) - 1) / (times[-1][0] - times[0][0]) if times[-1][0] > times[0][0] else 1.0
    # ffmpeg turns a phone's video upright as it decodes, so a decoded frame has the size that training will see.
    first = ["-max_pixels", str(limits.PIXELS), "-map", "0:V:0", "-frames:v", "1", "-vf", _SQUARE_PIXELS]
    picture = ffmpeg.run(row.file, *first, "-c:v", "ppm", "-pix_fmt", "rgb24", "-f", "image2pipe")
    if not picture:
        raise UnusableError(row.file, "has no frame that can be decoded")
    width, height = Image.open(io.BytesIO(picture)).size
    spans = [(max(times[start][0], 0.0), times[start + span - 1][1]) for start in starts]
    return [Example(row.file, "", start_s, end_s - start_s, height, width, fps=fps) for start_s, end_s in spans]


def _stills(folder: str) -> list[str]:
    names = visible(file.name for file in Path(folder).iterdir())
    return [str(Path(folder, name)) for name in names if name.lower().endswith(IMAGES)]


def _folder_windows(folder: str, span: int, skipped: list[Skipped]) -> list[Example]:
    """Only unbroken runs of frames count: closing the gap of a bad frame would make the motion jump."""
    stills, sizes = _stills(folder), {}
    _starts(folder, len(stills), span)
    for index, still in enumerate(stills):
        try:
            frame = image_example(still)
            sizes[index] = frame.height, frame.width
        except UnusableError as error:
            skipped.append(error.skipped)
    usual = max(counts := Counter(sizes.values()), key=counts.__getitem__, default=(0, 0))
    skipped += [
        Skipped(stills[index], "differs in size from the other frames") for index in sizes if sizes[index] != usual
    ]
    breaks = [-1, *(index for index in range(len(stills)) if sizes.get(index) != usual), len(stills)]
    runs = [range(before + 1, after) for before, after in itertools.pairwise(breaks)]
    runs = [run for run in runs if len(run) >= span] or [max(runs, key=len)]
    return [Example(folder, "", run[start], span, *usual) for run in runs for start in _starts(folder, len(run), span)]
