"""Aspect-ratio buckets: a few picture sizes of about one area, so that little is cropped and memory is alike."""

import math

Size = tuple[int, int]  # Height, then width.

_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 21 / 9)


def bucket_sizes(size: Size, multiple: int) -> list[Size]:
    """`size` and the usual shapes, upright and lying. None is larger in area than `size`."""
    cells = math.prod(size) // multiple**2
    sizes = [size]
    for ratio in _RATIOS:
        short = min(max(1, round(math.sqrt(cells / ratio))), math.isqrt(cells))
        long = min(cells // short, round(short * ratio))
        sizes.append((short * multiple, long * multiple))
    return list(dict.fromkeys(sizes + [(width, height) for height, width in sizes]))


def nearest(sizes: list[Size], height: int, width: int) -> Size:
    """The size whose shape crops least from such a picture."""
    return min(sizes, key=lambda size: abs(math.log(size[0] * width / (size[1] * height))))
