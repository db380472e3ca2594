"""Sizes, counts, times and metrics, written as people read them."""

from nbmem.metrics import metric_named

KIB = 2**10
MIB = 2**20
GIB = 2**30
HOUR_S = 3600

# What the tensors in GPU memory are for.
CATEGORIES = ("weights", "gradients", "optimizer", "activations")
# Bytes by category.
Breakdown = dict[str, int]


def total_bytes(breakdown: Breakdown) -> int:
    """Return the bytes of all categories together."""
    return sum(breakdown.values())


def format_bytes(size_bytes: float) -> str:
    """Write a size in the unit that suits it: 1.25 GiB, 300 MiB, 2.5 MiB, 12 KiB."""
    if abs(size_bytes) >= GIB:
        return f"{size_bytes / GIB:.2f} GiB"
    if abs(size_bytes) >= 10 * MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    if abs(size_bytes) >= MIB:
        return f"{size_bytes / MIB:.1f} MiB"
    return f"{size_bytes / KIB:.0f} KiB"


def format_count(count: int) -> str:
    """Write a number of parameters: 8.19 B, 134.5 M, 6,000."""
    if count >= 1e9:
        return f"{count / 1e9:.2f} B"
    if count >= 1e6:
        return f"{count / 1e6:.1f} M"
    return f"{count:,}"


def format_seconds(seconds: float) -> str:
    """Write a time in the unit that suits it: 2.5 h, 12 min, 45 s, 0.3 s."""
    if seconds >= 1.5 * HOUR_S:
        return f"{seconds / HOUR_S:.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.0f} min"
    if seconds >= 10:
        return f"{seconds:.0f} s"
    if seconds >= 0.1:
        return f"{seconds:.1f} s"
    return f"{seconds:.2f} s"


def format_score(name: str, value: float | None) -> str:
    """Write a metric: a share as a percentage, and any other as a number. None stands for NaN or infinity."""
    return metric_named(name).format(value)


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, whose plural ends in s: 1 file, 1,200 files."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
