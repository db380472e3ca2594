"""Windows of frames from video files and frame folders."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from nbmem.data.examples import Example, Listing, Skipped
from nbmem.data.files import locate, usable, walk
from nbmem.data.images import IMAGES, image_example, load_image


def read_videos(path: str, *, frames: int, stride: int) -> Listing:
    import imageio_ffmpeg

    found, listing, span = locate(path), Listing(), (frames - 1) * stride + 1
    videos = []
    for folder in dict.fromkeys(file.parent for file in walk(found, IMAGES)):
        stills = walk(folder, IMAGES)
        videos.append((replace(image_example(str(stills[0])), file=str(folder)), len(stills)))
    for file in walk(found, (".mp4", ".mov", ".webm")):
        header = next(imageio_ffmpeg.read_frames(str(file)))
        video = Example(str(file), width=header["size"][0], height=header["size"][1], fps=header["fps"])
        videos.append((video, int(header["duration"] * header["fps"])))
    for video, count in videos:
        if count < span:
            listing.skipped.append(Skipped(video.file, f"has {count} frames, and a window needs {span}"))
        rate = video.fps or 1
        starts = range(0, count - span + 1, span)
        listing.examples += [replace(video, start_s=start / rate, duration_s=span / rate) for start in starts]
    return usable(listing, path)


def load_frames(example: Example, frames: int, stride: int, height: int, width: int) -> np.ndarray:
    import imageio_ffmpeg

    start = round(example.start_s * (example.fps or 1))
    if not example.fps:
        stills = walk(Path(example.file), IMAGES)[start::stride][:frames]
        return np.stack([load_image(Example(str(file)), height, width) for file in stills])
    reader = imageio_ffmpeg.read_frames(example.file)
    size = next(reader)["size"]
    window = islice(reader, start, start + (frames - 1) * stride + 1, stride)
    return np.stack([np.array(ImageOps.fit(Image.frombytes("RGB", size, raw), (width, height))) for raw in window])
