"""Makes a preference pair of a row that has a chosen and a rejected answer.

Each side is read as a conversation of its own, so whatever a row may have beside its prompt applies to both. Where the
row has no prompt, each side holds it: as messages, as a transcript of "Human:" and "Assistant:", or as the start of a
plain text. Plain texts do not say where their prompt ends, so they stay plain text, and get no chat template.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from nbmem.data.cells import BadRow, unpacked
from nbmem.data.conversations import ASSISTANT, Preference, TextPreference, Turn
from nbmem.data.messages import as_dialogue, as_messages, as_text
from nbmem.data.tables import is_empty
from nbmem.data.text_layouts import RowReader

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(System|Human|User|Assistant): ?")
_SAME_ANSWER = "has the same answer as chosen and as rejected"


def read_pair(rows: RowReader, cells: Mapping[str, Any], file: str, row: int) -> Preference | TextPreference:
    """Return the pair in a row's cells, which are given by their roles."""
    if is_empty(unpacked(cells["rejected"])):
        raise BadRow("has no rejected answer")
    if _are_plain_texts(cells):
        return _text_pair(cells, file, row)
    chosen = chosen_turns(rows, cells)
    rejected = _rejected_turns(rows, cells)
    if not chosen or not rejected:
        raise BadRow("has a chosen or a rejected answer that is marked as not to train")
    shared = _shared_turn_count(chosen, rejected)
    if shared in (len(chosen), len(rejected)):
        raise BadRow(_SAME_ANSWER)
    if chosen[shared].role != ASSISTANT or rejected[shared].role != ASSISTANT:
        raise BadRow("has a chosen and a rejected answer to different prompts")
    prompt = [turn._replace(is_trained=False) for turn in chosen[:shared]]
    return Preference.between(prompt + chosen[shared:], prompt + rejected[shared:], file, row)


def chosen_turns(rows: RowReader, cells: Mapping[str, Any]) -> list[Turn]:
    """Return the conversation that ends in a row's chosen answer."""
    if "chosen" not in cells:
        return rows.turns(cells)
    return _ending_in(cells["chosen"], rows, cells)


def _rejected_turns(rows: RowReader, cells: Mapping[str, Any]) -> list[Turn]:
    if "messages" not in cells:
        return _ending_in(cells["rejected"], rows, cells)
    # The messages end in the chosen answer, and the rejected one takes its place.
    others = {role: cell for role, cell in cells.items() if role != "messages"}
    return _ending_in(cells["rejected"], rows, others | {"prompt": as_dialogue(cells["messages"])[:-1]})


def _ending_in(answer: Any, rows: RowReader, cells: Mapping[str, Any]) -> list[Turn]:
    prompt = cells.get("prompt")
    transcript = _transcript(f"{prompt or ''}{answer}") if isinstance(answer, str) and _is_text(prompt) else []
    if transcript and (is_empty(prompt) or str(prompt).rstrip().endswith("Assistant:")):
        prompt, answer = None, transcript
    return rows.turns({**cells, "prompt": prompt, "answer": answer})


def _is_text(prompt: Any) -> bool:
    return prompt is None or isinstance(prompt, str)


def _transcript(text: str) -> list[dict[str, str]]:
    """Return the messages of a text such as "Human: Hi", a blank line, "Assistant: Hello". Any other gives []."""
    before, *said = _SPEAKER.split(text)
    speakers, texts = said[::2], said[1::2]
    if before or len(speakers) < 2 or speakers[-1] != "Assistant":
        return []
    messages: list[dict[str, str]] = []
    for speaker, content in zip(speakers, texts, strict=True):
        if messages and messages[-1]["role"] == speaker:  # Templates want the speakers to take turns.
            messages[-1]["content"] += f"\n\n{content}"
        else:
            messages.append({"role": speaker, "content": content})
    return messages


def _shared_turn_count(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> int:
    """Return how many turns the two begin with alike. The ids of calls are arbitrary, so they do not count."""
    count = 0
    for first, second in zip(chosen, rejected, strict=False):
        if (first.role, first.shown) != (second.role, second.shown):
            break
        count += 1
    return count


def _are_plain_texts(cells: Mapping[str, Any]) -> bool:
    """Return whether a row has two texts, and nothing that could be their prompt."""
    others = [cell for role, cell in cells.items() if role not in ("chosen", "rejected", "thread")]
    others = [one for cell in others for one in (cell.values() if isinstance(cell, dict) else [cell])]
    if "chosen" not in cells or not all(map(is_empty, others)):
        return False
    sides = cells["chosen"], cells["rejected"]
    return all(isinstance(side, str) and not as_messages(side) and not _transcript(side) for side in sides)


def _text_pair(cells: Mapping[str, Any], file: str, row: int) -> TextPreference:
    chosen, rejected = (as_text(cells[role]).lstrip("\n").rstrip() for role in ("chosen", "rejected"))
    if chosen == rejected:
        raise BadRow(_SAME_ANSWER)
    pair = TextPreference(file, chosen, row=row, rejected_text=rejected)
    if not pair.shared_start:
        raise BadRow("has no prompt, and its chosen and rejected texts do not begin with one that they share")
    return pair
