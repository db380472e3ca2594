"""The examples of picture and video models."""

from dataclasses import dataclass
from typing import Any, ClassVar

from nbmem.data.examples import Example


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture(Example):
    """An image file, with its caption as `text`."""

    kind: ClassVar[str] = "picture"

    height: int = 0
    width: int = 0
    captions: tuple[str, ...] = ()  # Where there are several to choose from. `text` is the first.
    is_recoloured: bool = False  # Whether it is converted to sRGB as it loads: by its colour profile, or from HDR.

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def texts(self) -> tuple[str, ...]:
        return self.captions or (self.text,)

    @property
    def encoder_key(self) -> tuple[Any, ...]:
        window = (*self.span_s, *self.size, self.variant)
        if self.is_recoloured:  # So that an output cached for the unconverted colours is not reused.
            return window, "sRGB"
        return (window,)


@dataclass(frozen=True, slots=True, kw_only=True)
class Video(Picture):
    """A stretch of a video file, or of a folder of frames."""

    kind: ClassVar[str] = "video"

    start_s: float = 0.0
    duration_s: float = 0.0
    fps: float = 0.0  # Of the file, before any stride. A folder of frames has none, and its times count frames.
    frames: int = 0  # How many frames it trains on.
    stride: int = 1  # How far apart those are in the file.

    @property
    def span_s(self) -> tuple[float, float]:
        return self.start_s, self.duration_s
