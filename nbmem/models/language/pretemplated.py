"""Prompts that the data holds already written in the model's chat template."""

import re
from collections.abc import Sequence

_THINK_TAGS_AT_END = r"(?:</?think>\s*)*\Z"


class PretemplatedPrompts:
    """Recognises a prompt that the data holds already written in the template, which must not be wrapped again.

    Such a prompt both begins and ends as the template's do. One that only mentions a control token does neither.
    """

    def __init__(self, openings: Sequence[str], ending: str, bos: str, end_of_turn: str) -> None:
        """`openings` are what the template writes before a message, and `ending` what follows the last one."""
        self._bos = bos
        self._has_bos = bool(bos) and openings[0].startswith(bos)
        # Only the first line, because a default system prompt or a date may follow.
        first_lines = (opening.removeprefix(bos).strip().partition("\n")[0] for opening in openings)
        self._openings = tuple(line for line in (*first_lines, bos) if line)
        self._ending = ending.lstrip()
        markers = re.sub(_THINK_TAGS_AT_END, "", self._ending)
        self._answer_header = markers.removeprefix(end_of_turn).lstrip()
        pattern = r"\s*".join(re.escape(word) for word in self._answer_header.split())
        if markers.startswith(end_of_turn):  # Some data cuts its rows before the assistant's header.
            pattern = rf"{re.escape(end_of_turn)}\s*(?:{pattern})?"
        self._ending_pattern = re.compile(rf"{pattern}\s*{_THINK_TAGS_AT_END}") if pattern else None

    def normalised(self, text: str) -> str | None:
        """Return the prompt with one BOS and the template's exact ending, or None if it is not in the template."""
        if not self._ending_pattern or not text.lstrip().startswith(self._openings):
            return None
        ending = self._ending_pattern.search(text)
        if not ending:
            return None
        prompt = text[: ending.start()] + self._ending
        if not self._has_bos:
            return prompt
        while prompt.lstrip().startswith(self._bos):
            prompt = prompt.lstrip().removeprefix(self._bos)
        return self._bos + prompt

    def without_answer_header(self, answer: str) -> str:
        """Return an answer without the assistant's header at its start, if that header contains a newline.

        A header on one line, such as `[/INST]` or `Assistant:`, may as well be how the answer itself begins.
        """
        if "\n" in self._answer_header:
            return answer.removeprefix(self._answer_header)
        return answer
