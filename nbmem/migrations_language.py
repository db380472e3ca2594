"""Lets the language runs that nbmem 0.1 began go on as they began."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

# For each role, the first of these names that a table had won.
_RELEASED_TEXT_COLUMNS = {
    "messages": "messages conversations conversation chat dialog dialogue",
    "system": "system systemprompt systemmessage",
    "prompt": "instruction prompt question query problem user human input inputtext sourcetext src context",
    "context": "input context",
    "answer": "output response completion answer solution assistant reply chosen target targettext outputtext tgt "
    "translation summary label",
    "text": "text content document body",
}
_RELEASED_BOOKKEEPING = re.compile("(.*id|idx|index|no|key|unnamed0|url|title|date|timestamp|meta|metadata|split)?")


def released_text_columns(names: Sequence[str], chats: Collection[str], asked: Mapping[str, str]) -> dict[str, str]:
    """Return the role that nbmem 0.1 gave each column of a text table that it used, or {} if it refused the table.

    `chats` are the columns that hold messages, and `asked` has the column that an option names for a role.
    """
    plain = {name: re.sub(r"[\W_]", "", name.casefold()) for name in names}
    chosen = dict(asked)
    for role, known in _RELEASED_TEXT_COLUMNS.items():
        free = [name for one in known.split() for name in names if plain[name] == one and name not in chosen.values()]
        if role == "messages":
            free = [name for name in free if name in chats]
        if free and role not in chosen and not (asked and role in ("messages", "context")):
            chosen[role] = free[0]
    system = {chosen.pop("system"): "system"} if "system" in chosen else {}
    if "messages" in chosen:
        return system | {chosen["messages"]: "messages"}

    useful = [name for name in names if name not in system and not _RELEASED_BOOKKEEPING.fullmatch(plain[name])]
    text = chosen.pop("text", None)
    rest = [name for name in useful if name not in chosen.values()]
    missing = [role for role in ("prompt", "answer") if role not in chosen]
    if text and len(missing) < 2 and len(rest) > 1:
        rest = [text]
    if len(missing) == len(rest):  # It took the remaining columns by their order.
        chosen.update(zip(missing, rest, strict=True))
    if "prompt" in chosen and "answer" in chosen:
        return system | {name: role for role, name in chosen.items()}
    if not asked and (text or len(useful) == 1):
        return {text or useful[0]: "text"}
    return {}


def language_from_data(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a language run stored of its data, with the choices that nbmem 0.1 made without recording them."""
    return {"task": "supervised", "has_system": False, "head": "as configured", "lora_rows": [], **stored}
