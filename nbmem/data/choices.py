"""Reads the choices of a multiple-choice question, and lists them for its prompt."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from nbmem.data.cells import unpacked
from nbmem.data.messages import as_text

_LETTER_LABEL = re.compile(r"\s*\(?([A-Za-z]) ?[.):]")  # As in "A. stone", "b) cat" or "(C) otter".


def read_choices(cells: Mapping[str, Any]) -> list[tuple[str | None, str]]:
    """Return the choices of a question, each with its own label if it has one. They are in one column, or one each."""
    if len(cells) > 1:
        return [(None, as_text(cell)) for cell in cells.values()]
    choices = unpacked(next(iter(cells.values())))
    if isinstance(choices, dict) and isinstance(choices.get("text"), list):  # {"text": [...], "label": [...]}
        labels = choices.get("label") or [None] * len(choices["text"])
        return [(label, as_text(text)) for label, text in zip(labels, choices["text"], strict=False)]
    if isinstance(choices, dict):  # {"A": ..., "B": ...}
        return [(str(label), as_text(text)) for label, text in choices.items()]
    if not isinstance(choices, list):
        return [("", as_text(choices))]
    found = []
    for choice in choices:
        if isinstance(choice, dict) and "text" in choice and choice.keys() <= {"text", "label", "key", "id"}:
            found.append((choice.get("label") or choice.get("key") or choice.get("id"), as_text(choice["text"])))
        else:
            found.append((None, as_text(choice)))
    return found


def choices_text(choices: Sequence[tuple[str | None, str]], first_label: str) -> str:
    """Return one line for each choice. Those without a label are counted from `first_label`: A, a, 0 or 1."""
    beginnings = [_LETTER_LABEL.match(text) for _, text in choices]
    letters = "".join(beginning[1].upper() for beginning in beginnings if beginning)
    are_labelled = first_label.isalpha() and letters == string.ascii_uppercase[: len(choices)]
    lines = []
    for index, (label, text) in enumerate(choices):
        if label is None and not are_labelled:
            label = _nth_label(first_label, index)
        if text.strip():
            lines.append(f"{label}. {text}" if label not in (None, "") else text)
    return "\n".join(lines)


def _nth_label(first_label: str, index: int) -> str:
    if first_label.isdecimal():
        return str(int(first_label) + index)
    letters = string.ascii_uppercase if first_label.isupper() else string.ascii_lowercase
    return letters[index] if index < len(letters) else str(index + 1)
