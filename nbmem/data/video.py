"""Reads videos as windows of frames, which cover each video from its first frame to its last and overlap by about half.

Video models take all that they need of the data from this module, including the decoder.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbmem.data import media_layouts
from nbmem.data.caption_lines import AUTO
from nbmem.data.discovery import Wanted
from nbmem.data.examples import Listing, Skipped, UnusableError, usable
from nbmem.data.frames import inspect, is_still, load_frames, stills_in, write_video
from nbmem.data.images import find_picture_rows, list_captioned
from nbmem.data.kinds import Kind
from nbmem.data.listings import list_media
from nbmem.data.masks import masked
from nbmem.data.pictures import Picture, Video
from nbmem.data.pixels import image_example
from nbmem.data.rows import Row
from nbmem.data.source import DataSource, Reading
from nbmem.data.suffixes import IMAGES, VIDEOS

__all__ = ["load_frames", "read_clips_and_pictures", "read_videos", "write_video"]

UNEVEN = 2.5  # How many times longer or shorter than the median a frame may last. One dropped frame is within that.
CUT_SLACK_S = 0.2  # How far a file that was cut at two times may be from lasting their difference.
FRAME_GROUP = 4  # A shortened window has 1 + 4n frames, as a video VAE such as Wan's needs.
_SUFFIXES = (*VIDEOS, ".gif", *IMAGES)

Times = list[tuple[float, float]]  # When each frame starts and ends, in seconds.


def read_videos(source: DataSource | str, *, frames: int, stride: int) -> Listing:
    """Return the windows of a source's videos, with no captions. A folder of pictures is one video's frames."""
    listing = list_media(_list_videos, source, frames, stride, needs=Kind.VIDEOS, suffixes=_SUFFIXES)
    return usable(listing, source, "videos (such as MP4, MOV or WebM) or folders of frames")


def _list_videos(found: Path, reading: Reading, frames: int, stride: int) -> Listing:
    rows = find_picture_rows(found, reading, Wanted(_SUFFIXES, media_layouts.VIDEOS))
    listing = Listing()
    frame_folders = set()
    for row in rows:
        folder = str(Path(row.file).parent)
        try:
            if row.problem:
                raise UnusableError(row.file, row.problem)
            if not is_still(row.file):
                video, times_s = _listed_stretch(row, reading)
                video = replace(video, frames=frames, stride=stride, mask=masked(video, row.mask).mask)
                listing.examples += _windows(video, times_s, reading)
                continue
            if row.mask:
                reading.forget(row.mask)
                reading.note(row.mask, "left out, as the mask of a single frame. A folder of frames trains whole.")
            if folder not in frame_folders:
                frame_folders.add(folder)
                listing.examples += _folder_windows(Video(folder, frames=frames, stride=stride), listing.skipped)
        except UnusableError as error:
            listing.skipped.append(error.skipped)
    return listing


def read_clips_and_pictures(
    source: DataSource | str,
    *,
    captions: bool,
    frames: int,
    stride: int | None,
    target_fps: float = 16,
    caption_lines: str = AUTO,
) -> Listing:
    """Return the windows of a source's videos, each with its video's caption, and its still pictures as they are.

    With no `stride`, each video has the one that brings its rate nearest to `target_fps`.
    """
    if stride is None and DataSource.of(source).is_legacy:
        stride = 1
    settings = captions, caption_lines, frames, stride, target_fps
    listing = list_media(_list_clips_and_pictures, source, *settings, needs=Kind.VIDEOS, suffixes=_SUFFIXES)
    return usable(listing, source, "videos or pictures (such as MP4, WebM, JPEG or PNG)")


def _list_clips_and_pictures(
    found: Path,
    reading: Reading,
    captions: bool,
    caption_lines: str,
    frames: int,
    stride: int | None,
    target_fps: float,
) -> Listing:
    def examples_in(row: Row) -> list[Picture]:
        if is_still(row.file):
            return [image_example(row.file)]
        video, times_s = _listed_stretch(row, reading)
        if stride is None:
            video = _paced(video, times_s, frames, target_fps)
        else:
            video = replace(video, frames=frames, stride=stride)
        return list(_windows(video, times_s, reading))

    wanted = Wanted(_SUFFIXES, media_layouts.CAPTIONED_VIDEOS if captions else media_layouts.VIDEOS)
    return list_captioned(find_picture_rows(found, reading, wanted), reading, captions, caption_lines, examples_in)


def _listed_stretch(row: Row, reading: Reading) -> tuple[Video, Times]:
    """Return a row's video, and the times of those frames that the row asks for."""
    video, times_s = inspect(row.file)
    if video.is_recoloured:
        reading.note(row.file, "HDR, and converted to ordinary colours.")
    if row.span_s:
        first_s, last_s = row.span_s
        file_s = times_s[-1][1] if times_s else 0.0
        # A list may keep the times of the longer video from which the file was cut.
        was_cut_already = first_s > CUT_SLACK_S and abs(last_s - first_s - file_s) < CUT_SLACK_S
        if reading.is_legacy or not was_cut_already:
            times_s = [(start_s, end_s) for start_s, end_s in times_s if first_s <= start_s < last_s]
    return video, times_s


def _paced(video: Video, times_s: Times, frames: int, target_fps: float) -> Video:
    """Return the video with the stride nearest to `target_fps`, and fewer `frames` if that stride leaves too few."""
    # The rate is rounded first, so that 24 and 23.976 frames a second get the same stride.
    stride = max(1, round(round(_rate(times_s)) / target_fps))
    if len(times_s) < frames:
        return replace(video, frames=frames, stride=1)  # It is too short at any stride, and is skipped as that.
    fitting = (len(times_s) - 1) // stride // FRAME_GROUP * FRAME_GROUP + 1
    return replace(video, frames=min(frames, fitting), stride=stride)


def _span(video: Video) -> int:
    """Return how many of the file's frames one window reaches over."""
    return (video.frames - 1) * video.stride + 1


def _window_starts(video: Video, count: int) -> list[int]:
    """Return the first frame of each window in `count` frames, evenly spread and at most half a window apart."""
    span = _span(video)
    if count < span:
        reason = f"has too few frames: {count}, where a window spans {span} (lower `frames` or `frame_stride`)"
        raise UnusableError(video.file, reason)
    gaps = math.ceil((count - span) / math.ceil(span / 2))
    return [index * (count - span) // max(gaps, 1) for index in range(gaps + 1)]


def _windows(video: Video, times_s: Times, reading: Reading) -> list[Video]:
    """Return a video's windows. One in which the motion jumps is left out, unless the video has no other."""
    fps = _rate(times_s)
    even = []
    jumping = []
    for first in _window_starts(video, len(times_s)):
        own_s = times_s[first : first + _span(video)]
        is_even = _is_even(own_s)
        # A phone slows down in dim light, and a screen recording when nothing moves.
        has_own_rate = len(own_s) > 1 and not math.isclose(_rate(own_s), fps, rel_tol=0.1)
        if has_own_rate or not is_even:
            text = "the frame rate varies. Each window has its own, and those that jump are left out if others remain."
            reading.note(video.file, text)
        start_s = max(own_s[0][0], 0.0)
        own_fps = _rate(own_s) if has_own_rate else fps
        window = replace(video, start_s=start_s, duration_s=own_s[-1][1] - start_s, fps=own_fps)
        if is_even:
            even.append(window)
        else:
            jumping.append(window)
    return even or jumping


def _is_even(times_s: Times) -> bool:
    if len(times_s) < 2:
        return True
    gaps_s = np.diff([start_s for start_s, _ in times_s])
    return bool(gaps_s.max() / UNEVEN <= np.median(gaps_s) <= gaps_s.min() * UNEVEN)


def _rate(times_s: Times) -> float:
    """Return the mean number of frames a second."""
    if not times_s or times_s[-1][0] <= times_s[0][0]:
        return 1.0
    return (len(times_s) - 1) / (times_s[-1][0] - times_s[0][0])


def _folder_windows(video: Video, skipped: list[Skipped]) -> list[Video]:
    """Return the windows of a folder of frames, and add its bad frames to `skipped`.

    Only unbroken runs of frames count, because closing the gap of a bad frame would make the motion jump.
    """
    stills = stills_in(video.file)
    _window_starts(video, len(stills))  # It raises if there are too few, before any is opened.
    pictures = {}
    for index, still in enumerate(stills):
        try:
            pictures[index] = image_example(still)
        except UnusableError as error:
            skipped.append(error.skipped)
    sizes = Counter(picture.size for picture in pictures.values())
    height, width = sizes.most_common(1)[0][0] if sizes else (0, 0)
    good = {index for index, picture in pictures.items() if picture.size == (height, width)}
    skipped += [
        Skipped(stills[index], "differs in size from the other frames") for index in pictures if index not in good
    ]
    bad = [index for index in range(len(stills)) if index not in good]
    runs = [range(before + 1, after) for before, after in itertools.pairwise([-1, *bad, len(stills)])]
    # If no run is long enough, the longest is tried, so that the message has its length.
    runs = [run for run in runs if len(run) >= _span(video)] or [max(runs, key=len)]
    is_recoloured = any(picture.is_recoloured for picture in pictures.values())
    window = replace(video, duration_s=_span(video), height=height, width=width, is_recoloured=is_recoloured)
    return [replace(window, start_s=run[first]) for run in runs for first in _window_starts(video, len(run))]
