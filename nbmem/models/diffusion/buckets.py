"""Chooses the size that each picture or clip trains at.

A batch needs one size, and cropping everything to a square loses the edges. So each example goes to the nearest of a
few shapes, its bucket, and is scaled to cover that and cropped at the centre. Enlarging a small picture would teach
the model its blur, so the same shapes also exist at smaller scales, and an example takes the largest that it fills.

No bucket has more pixels than the `resolution` option, so a forecast without data holds for all of them.
"""

import itertools
import math

from nbmem.errors import InputError
from nbmem.settings import height_and_width

Size = tuple[int, int]  # In pixels: the height, then the width.

ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)
# An enlargement of up to 5% does not show, whereas the next smaller bucket would drop a fifth of the pixels.
MOST_ZOOM = 1.05


class Buckets:
    """The sizes of one run. Every side is a multiple of `multiple`. Unless `keeps_shapes`, there is only one size."""

    def __init__(self, resolution: str, multiple: int, *, keeps_shapes: bool) -> None:
        self.size = height_and_width(resolution)
        _require_multiples(resolution, multiple)
        if keeps_shapes:
            self._scales = [shapes_of(size, multiple) for size in _smaller_and_smaller(self.size, multiple)]
        else:
            self._scales = [[self.size]]

    def keep_only_full_sizes(self) -> None:
        """Drop the smaller scales, so that small examples are enlarged."""
        del self._scales[1:]

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Values that differ between any two runs that would give one picture different sizes."""
        # Encoder caches on disk are found by these values, so their form must stay.
        if len(self._scales) == 1:
            return tuple(self._scales[0])
        return *self._scales[0], "and smaller"

    def size_for(self, height: int, width: int) -> Size:
        """Return the largest bucket of about this shape that such a picture fills, or else the smallest."""
        for shapes in self._scales:
            bucket = _nearest(shapes, height, width)
            if zoom(bucket, height, width) <= MOST_ZOOM:
                break
        return bucket

    def full_size_for(self, height: int, width: int) -> Size:
        """Return the bucket of about this shape at the full resolution, however small the picture is."""
        return _nearest(self._scales[0], height, width)


def zoom(bucket: Size, height: int, width: int) -> float:
    """Return the factor that scales a picture to cover a bucket."""
    return max(bucket[0] / height, bucket[1] / width)


def shapes_of(size: Size, multiple: int) -> list[Size]:
    """Return `size` and the common shapes, in landscape and portrait, at no more than its area."""
    cells = math.prod(size) // multiple**2
    sizes = [size]
    for ratio in ASPECT_RATIOS:
        short = min(max(1, round(math.sqrt(cells / ratio))), math.isqrt(cells))
        long = min(cells // short, round(short * ratio))
        sizes.append((short * multiple, long * multiple))
    turned = [(width, height) for height, width in sizes]
    return list(dict.fromkeys(sizes + turned))


def _nearest(sizes: list[Size], height: int, width: int) -> Size:
    """Return the size whose shape crops least from such a picture."""
    return min(sizes, key=lambda size: abs(math.log(size[0] * width / (size[1] * height))))


def _smaller_and_smaller(size: Size, multiple: int) -> list[Size]:
    """Return `size` at 1, 7/8, 3/4, 5/8, 1/2, 7/16 and so on, down to the smallest size that the network takes.

    From 1024 that gives the sizes that pictures often have: 768, 640, 512, 384 and 256.
    """
    sizes: list[Size] = []
    for halvings in itertools.count():
        for eighths in (8, 7, 6, 5):
            height, width = (max(1, side * eighths // (8 * 2**halvings * multiple)) * multiple for side in size)
            sizes.append((height, width))
        if sizes[-1] == (multiple, multiple):
            break
    return list(dict.fromkeys(sizes))


def _require_multiples(resolution: str, multiple: int) -> None:
    size = height_and_width(resolution)
    if not any(side % multiple for side in size):
        return
    height, width = (max(1, round(side / multiple)) * multiple for side in size)
    nearest = str(height) if height == width else f"{height}x{width}"
    raise InputError(
        f"`resolution` cannot be {resolution}: this model needs sides that are multiples of {multiple}. Use {nearest}.",
        setting="resolution",
    )
