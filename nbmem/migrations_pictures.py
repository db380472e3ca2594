"""Reads what earlier releases stored for picture and video models."""

from collections.abc import Mapping
from typing import Any


def diffusion_from_data(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the `from_data` of a picture or video run with the choices that its release made without recording."""
    unrecorded = {
        "shrinks_buckets": False,  # Small pictures were enlarged to `resolution`.
        "reads_whole_file": False,  # A single file's header, and the encoders beside a transformer, were ignored.
        "caption_tokens": None,  # Captions were cut to the option's value, or to the model's default.
        "follows_frame_rate": False,  # Wan took every frame unless `frame_stride` was set.
    }
    return unrecorded | dict(stored)
