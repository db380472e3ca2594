"""What all readers of a text table's cells share: clean text, JSON inside a cell, and the error for a bad row."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

# Halves of surrogate pairs, which no tokenizer takes, and the two noncharacters that the chat template's code uses.
_UNUSABLE_CHARACTERS = re.compile("[\0\ud800-\udfff\ufdd0\ufdd1]")


class BadRow(ValueError):
    """A row cannot be trained on. The message continues a sentence that begins with the row."""


def clean(text: str) -> str:
    """Return a text with its accents composed, as people type them, and without what cannot reach a tokenizer.

    All else stays as it is written, spaces and quotes included: the model is to learn those too.
    """
    return unicodedata.normalize("NFC", _UNUSABLE_CHARACTERS.sub("", text))


def unpacked(value: Any) -> Any:
    """Return the list or object that a CSV's cell holds as JSON or as Python prints it. Other values stay."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value
