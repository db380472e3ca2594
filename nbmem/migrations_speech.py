"""Brings what released runs of the speech families stored as `from_data` up to today's form.

A run goes on as it began. So where a run did not record a choice, it gets the one that its release always made.
"""

import unicodedata
from collections.abc import Container, Mapping
from typing import Any

# For each plain mark, the marks that released F5-TTS runs read as it where the vocabulary lacked them.
_F5_STAND_INS = {",": ";；、،؛", ".": "。｡।۔", "?": "؟", '"': "“”„«»「」『』《》〈〉", "'": "‘’", "-": "‐–—"}


def upgrade_whisper_choices(stored: Mapping[str, Any], language_option: str, task_option: str) -> dict[str, Any]:
    """Return a Whisper run's `from_data` with every key of today's.

    The first release recorded nothing. It took the language and the task from the options alone, or else transcribed
    English. No release listened for the language or applied SpecAugment.
    """
    language = "en" if language_option == "auto" else language_option
    task = "transcribe" if task_option == "auto" else task_option
    as_released = {
        "usual": {"language": language, "task": task},
        "per_clip": False,
        "listens": False,
        "has_listened": False,
        "spec_augment": False,
    }
    return as_released | dict(stored)


def upgrade_wenet_choices(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a WeNet run's `from_data` with every key of today's.

    Released runs added no units. They trained a symbol that the units lack as <unk>, and kept every short clip.
    """
    return {"added_units": [], "replaces_unknown": True, "skips_short_clips": False} | dict(stored)


def upgrade_f5_choices(stored: Mapping[str, Any] | list[str]) -> dict[str, Any]:
    """Return an F5-TTS run's `from_data` with every key of today's.

    Released runs stored a bare list of tokens if they trained from scratch, and otherwise nothing. They added no
    tokens, replaced the signs that the vocabulary lacks, and took the version that the weight file suggests.
    """
    if isinstance(stored, list):
        stored = {"tokens": stored}
    as_released = {"added_tokens": [], "replaces_unknown": True, "config": None, "is_version_open": False}
    return as_released | dict(stored)


def f5_token_as_released(token: str, known: Container[str]) -> str:
    """Return what a released F5-TTS run read in place of a token. An empty string means that it dropped the token.

    Letters and digits that the vocabulary lacks stay as they are, so that their clips are skipped again.
    """
    category = unicodedata.category(token[0])
    stand_ins = [plain for plain, marks in _F5_STAND_INS.items() if token in set(marks)]
    compatible = unicodedata.normalize("NFKC", token)
    if category.startswith("P"):
        compatible = compatible[0]  # An ellipsis becomes one full stop.
    for form in (token, *stand_ins, compatible):
        if form in known:
            return form
    if category == "Cf":
        return ""
    return token if category[0] in "LMN" else " "
