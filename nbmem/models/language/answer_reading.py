"""Turns what a model has written into the form that the data has, so that the two can be compared."""

from collections.abc import Sequence

from nbmem.call_scores import calls_in
from nbmem.data.conversations import ASSISTANT, Turn, has_reasoning
from nbmem.models.language.call_reading import find_syntax, schemas_of
from nbmem.models.language.call_writing import PROBE_CALL
from nbmem.models.language.chat_messages import END_THINK, THINK, offered_tools
from nbmem.models.language.template import ChatTemplate

NOT_A_CALL = "\n(This is not how the model's template writes a call.)"


class AnswerReader:
    """Reads the reasoning and the tool calls in the answers of a model with this template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._marks = template.reasoning_marks
        self._writer = template.calls
        self._syntax = (
            find_syntax(self._written(Turn(ASSISTANT, "", calls=(PROBE_CALL,))), PROBE_CALL) if self._writer else None
        )

    def shown(self, answer: str, turns: Sequence[Turn], label: Turn | None = None) -> str:
        """Return the answer to these turns as `Turn.shown` would write it. One without calls stays as it is.

        Calls that cannot be parsed are still recognised if they are letter for letter the `label`'s. The syntax may be
        unknown, or the template may leave a quote in a string unescaped.
        """
        answer = self._with_think_tags(answer)
        if not self._writer:
            return answer
        reasoning, said = "", answer
        if has_reasoning(answer):
            before, tag, said = answer.partition(END_THINK)
            reasoning = f"{before}{tag}\n\n"
        if self._syntax:
            try:
                text, calls = self._syntax(said.strip(), schemas_of(offered_tools(turns)))
            except (ValueError, RecursionError):
                text, calls = said, []
            if calls:
                return reasoning + Turn(ASSISTANT, _unless_it_looks_like_calls(text), calls=tuple(calls)).shown
        if label and label.calls and said.strip() == self._written(label._replace(text="")):
            return reasoning + Turn(ASSISTANT, "", calls=label.calls).shown
        return _unless_it_looks_like_calls(answer)

    def _written(self, turn: Turn) -> str:
        assert self._writer
        return self._writer.write(turn.text, turn.calls).removesuffix(self._writer.end_of_calls).strip()

    def _with_think_tags(self, answer: str) -> str:
        if not self._marks:
            return answer
        opening, closing = (mark.strip() for mark in self._marks)
        reasoning, found, said = answer.partition(closing)
        if not found:
            return answer
        return f"{THINK}\n{reasoning.strip().removeprefix(opening).strip()}\n{END_THINK}\n\n{said}"


def _unless_it_looks_like_calls(text: str) -> str:
    """Mark bare JSON that would pass for a call, although no server would take it for one."""
    return text + NOT_A_CALL if calls_in(text) else text
