"""Messages as the panel says them: with its labels and buttons in place of the names of settings and commands.

A message marks each such name with backticks (see `nbmem.errors`). Nothing outside backticks is ever changed.
"""

import functools
import re

from nbmem.models import catalog
from nbmem.recipe import SETTINGS

# The panel's words for each command, keyed by the command's first words. The first match wins.
_BUTTONS = {
    "force": "“Start anyway”",
    "nbmem sample": "“Try the model”",
    "nbmem resume": "“Resume this run”",
    "nbmem data": "The preview",
    "nbmem evaluate": "“Evaluate”",
    "nbmem predict": "“Predict”",
    "nbmem export --save best": "“Export”, from “the best checkpoint”,",
    "nbmem export --format delta": "“Export” as “delta”",
    "nbmem export --strength": "“Strength”",
    "nbmem export": "“Export”",
}


def in_panel_words(message: object) -> str:
    """Return a message with each setting named by its label, and each command by its button."""
    return re.sub(r"`([^`]+)`", lambda marked: _in_the_panel(marked[1]) or marked[0], str(message))


def label_of(name: str) -> str | None:
    """Return the panel's label for a setting or an option, or None if there is none of that name."""
    return _labels().get(name)


def _in_the_panel(code: str) -> str | None:
    name, _, value = code.partition("=")
    label = label_of(name)
    if label:
        return f"“{label}” at {value}" if value else f"“{label}”"
    for command, button in _BUTTONS.items():
        if code == command or code.startswith(f"{command} "):
            return button
    return None


@functools.cache
def _labels() -> dict[str, str]:
    return {name: setting.labelled(name) for name, setting in (catalog.all_options() | SETTINGS).items()}
