"""The examples of picture and video models."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from nbmem.data.examples import Example

SHAPE_TOLERANCE = 0.02  # By how much rounding the sides of a scaled picture may change its aspect ratio.


@dataclass(frozen=True, slots=True, kw_only=True)
class Picture(Example):
    """An image file, with its caption as `text`."""

    kind: ClassVar[str] = "picture"

    height: int = 0
    width: int = 0
    captions: tuple[str, ...] = ()  # Where there are several to choose from. `text` is the first.
    is_recoloured: bool = False  # Whether it is converted to sRGB as it loads: by its colour profile, or from HDR.
    mask: str = ""  # A picture that says how much each part of this one counts in the loss. Black does not.

    @property
    def files(self) -> tuple[str, ...]:
        if self.mask:
            return *self.encoded_files, self.mask
        return self.encoded_files

    def moved(self, new_path: Callable[[str], str]) -> Self:
        return replace(self, file=new_path(self.file), mask=self.mask and new_path(self.mask))

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    def has_shape_of(self, other: "Picture") -> bool:
        """Return whether the two are the same but for their scale, so that one lies over the other."""
        return math.isclose(self.height * other.width, other.height * self.width, rel_tol=SHAPE_TOLERANCE)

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
class Edit(Picture):
    """A picture after an edit, with the instruction as `text`, and the pictures that it was made from."""

    kind: ClassVar[str] = "edit"

    controls: tuple[str, ...] = ()  # The files of the picture before the edit, and of any further references.
    control_sizes: tuple[tuple[int, int], ...] = ()  # The height and the width of each.

    @property
    def control_pictures(self) -> list[Picture]:
        sizes = zip(self.controls, self.control_sizes, strict=True)
        return [Picture(file, height=height, width=width) for file, (height, width) in sizes]

    @property
    def group(self) -> str:
        """Return the name of the picture before the edit, so that none is seen both in training and in validation."""
        return Path(self.controls[0]).name

    @property
    def encoded_files(self) -> tuple[str, ...]:
        return self.file, *self.controls

    def moved(self, new_path: Callable[[str], str]) -> Self:
        return replace(Picture.moved(self, new_path), controls=tuple(map(new_path, self.controls)))

    @classmethod
    def of(cls, after: Picture, controls: list[Picture]) -> "Edit":
        """Return the edit that makes `after` from these pictures."""
        fields = {name: value for name, value in after.to_dict().items() if name != "kind"}
        fields["controls"] = tuple(control.file for control in controls)
        fields["control_sizes"] = tuple(control.size for control in controls)
        return cls(**fields)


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
