"""The examples of picture and video models."""

from dataclasses import dataclass

from nbmem.data.examples import Example


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture(Example):
    """An image file, with its caption as `text`."""

    height: int = 0
    width: int = 0
    captions: tuple[str, ...] = ()  # Where there are several to choose from. `text` is the first.
    is_recoloured: bool = False  # Whether it is converted to sRGB as it loads: by its colour profile, or from HDR.


@dataclass(frozen=True, slots=True, kw_only=True)
class Video(Picture):
    """A stretch of a video file, or of a folder of frames."""

    start_s: float = 0.0
    duration_s: float = 0.0
    fps: float = 0.0  # Of the file, before any stride. A folder of frames has none, and its times count frames.
