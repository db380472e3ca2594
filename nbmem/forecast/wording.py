"""Settings and their values as a forecast writes them."""

from collections.abc import Mapping
from typing import Any


def describe(settings: Mapping[str, Any]) -> str:
    """Return settings as plain text, such as "precision=fp32, step_in_backward=true"."""
    return ", ".join(f"{name}={str(value).lower()}" for name, value in settings.items())


def quote_settings(settings: Mapping[str, Any]) -> str:
    """Return settings for a message: each stands in backticks, so that the panel can show it by its label."""
    return ", ".join(f"`{describe({name: value})}`" for name, value in settings.items())
