"""Messages as the panel says them: with its labels and buttons in place of names from code and of commands."""

import functools
import re

from nbmem.models import catalog
from nbmem.recipe import SETTINGS

_COMMANDS = {
    r"\buse force\b": "tick “Ignore the forecast”",
    r"`nbmem sample`": "“Try the model”",
    r"`nbmem resume [^`]*`": "“Resume”",
    r"`nbmem export --save best`": "“Export” with “the best checkpoint”",
    r"`nbmem export --format delta`": "“Export” with “a delta”",
    r"`nbmem export[^`]*`": "“Export”",
    r" \(--no-t5\)": "",
}
_VERBS = "Set|set|Lower|lower|Raise|raise|Remove|remove|Leave|leave|Change|change|With"


@functools.cache
def _labels() -> dict[str, str]:
    return {name: setting.labelled(name) for name, setting in (catalog.all_options() | SETTINGS).items()}


def in_panel_words(message: object) -> str:
    """A name that is also a plain word, such as steps, counts only where it must be a setting. Paths stay as typed."""
    text, labels = str(message), _labels()
    for command, button in _COMMANDS.items():
        text = re.sub(command, button, text)
    names, coined = "|".join(labels), "|".join(name for name in labels if "_" in name or name == "lr")
    ends = r"(?=[,.:;]?(?:\s|$))"
    for pattern in (
        rf"(?<!\S)({names})(=)(?=\S)",
        rf"`({names})`()",
        rf"(?<!\S)({coined})(){ends}",
        rf"^({names})()(?= cannot be| has no effect)",
        *(rf"(?<=\b{verb} )({names})(){ends}" for verb in _VERBS.split("|")),
    ):
        text = re.sub(pattern, lambda found: f"“{labels[found[1]]}”" + " at " * bool(found[2]), text)
    return text
