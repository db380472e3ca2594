"""Turns as the messages that transformers' chat templates take."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from nbmem.data.conversations import ASSISTANT, TOOL, TOOLS, ToolCall, Turn, has_reasoning
from nbmem.seeds import seed_for

THINK, END_THINK = "<think>", "</think>"
SHORT_ID_LENGTH = 9  # Mistral's older templates take no other.
# Where a template takes an answer's reasoning: in its text, under the key `reasoning_content`, or as a part of it.
ReasoningPlace = Literal["text", "key", "part"]


def offered_tools(turns: Sequence[Turn]) -> list[dict[str, Any]] | None:
    """Return the `tools` argument of `apply_chat_template` for a conversation."""
    if turns and turns[0].role == TOOLS:
        return json.loads(turns[0].text)
    return None


def template_messages(
    turns: Sequence[Turn],
    content: Callable[[Turn], Any],
    *,
    short_ids: bool = False,
    reasoning: ReasoningPlace = "text",
) -> list[dict[str, Any]]:
    """Return a message for each turn but the tools on offer.

    `content` makes a message's content of its turn. `short_ids` replaces the ids of calls.
    """
    messages = []
    awaited: list[tuple[ToolCall, str]] = []  # The latest calls that have no result yet, each with its id.
    for turn in turns:
        if turn.role == TOOLS:
            continue
        message: dict[str, Any] = {"role": turn.role, "content": content(turn)}
        if reasoning != "text" and turn.role == ASSISTANT and has_reasoning(turn.text):
            thought, said = split_reasoning(turn.text)
            if reasoning == "key":
                message |= {"reasoning_content": thought, "content": content(turn._replace(text=said))}
            else:
                message["content"] = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": said}]
        if turn.calls:
            awaited = [(call, _id_of(call, index, short_ids)) for index, call in enumerate(turn.calls)]
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": call.to_dict()} for call, call_id in awaited
            ]
        if turn.role == TOOL and awaited:
            # A result without an id answers the first call that is still open, or else the last one again.
            index = next((index for index, (call, _) in enumerate(awaited) if call.id == turn.call_id), 0)
            call, call_id = awaited.pop(index) if len(awaited) > 1 else awaited[0]
            message |= {"name": call.name, "tool_call_id": call_id}
        messages.append(message)
    return messages


def split_reasoning(answer: str) -> tuple[str, str]:
    """Return the reasoning of an answer that has some, without its tags, and what follows it."""
    reasoning, _, said = answer.partition(END_THINK)
    return reasoning.strip().removeprefix(THINK).strip(), said.lstrip("\n")


def _id_of(call: ToolCall, index: int, short_ids: bool) -> str:
    """Return a call's own id, or one made for it. Templates match results with their calls by these."""
    if call.id and (not short_ids or len(call.id) == SHORT_ID_LENGTH):
        return call.id
    return f"{seed_for(*call, index):0{SHORT_ID_LENGTH}x}"[-SHORT_ID_LENGTH:]
