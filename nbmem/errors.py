"""The ways in which nbmem fails.

A message names a setting in backticks, alone or with its value: `lr`, `precision=fp32`. Each view then shows that name
in its own way, such as the panel by the label of its box.
"""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class InputError(ValueError):
    """The input or the settings are wrong, or cannot fit. The message names the cause and the fix.

    Where one setting or option settles it, `setting` is its name. Where the input is ambiguous, `choices` holds the
    values that would settle it, each with what it means, and the panel offers them as buttons.
    """

    def __init__(self, message: str, *, setting: str | None = None, choices: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.setting = setting
        self.choices = dict(choices or {})

    def question(self) -> dict[str, Any]:
        """Return `setting` and `choices` as JSON, for another process or for `--json`. Empty without a setting."""
        if not self.setting:
            return {}
        return {"setting": self.setting, "choices": self.choices}

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would bury the message."""
        choices = [f"  {self.setting}={value!r}  {meaning}" for value, meaning in self.choices.items()]
        return _printable([str(self), *choices])


class RunError(RuntimeError):
    """A run started and then failed."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would bury the message."""
        return _printable([str(self)])


class Diverged(RunError):
    """The loss grew out of all bounds. Resuming would only repeat that."""


def error_from(failure: Mapping[str, Any]) -> InputError | RunError:
    """Rebuild an error that another process described as JSON: `error`, `is_input_error` and its `question`."""
    if failure.get("is_input_error"):
        return InputError(failure["error"], setting=failure.get("setting"), choices=failure.get("choices"))
    return RunError(failure["error"])


def suggest(word: str, known: Iterable[str], synonyms: Mapping[str, str] | None = None) -> str:
    """Return a sentence that offers the known word nearest to a mistyped one, or else lists them all."""
    if synonyms and word in synonyms:
        return f"Did you mean {synonyms[word]}?"
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(known)}."


def _printable(lines: list[str]) -> list[str]:
    # A message may hold a file's name that is not UTF-8, which the notebook could not send.
    return [line.encode(errors="backslashreplace").decode() for line in lines]
