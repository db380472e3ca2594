"""Makes prompts of a table's rows, exactly as training would have made them, whether or not the rows have answers.

A model answers well only to the prompt that it learned. So where the table has the columns of the one that was trained
on, they keep their roles, and contexts, choices and system prompts are put together by the same code. Any other table
is matched with the known layouts, less their answers. Further columns are never a question here: they are only copied.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from nbmem.data import layouts, media_layouts
from nbmem.data.cells import BadRow
from nbmem.data.conversations import ASSISTANT, Turn
from nbmem.data.layouts import IGNORE, MOST_CHOICES, Layout, Match, name_a_few, plain
from nbmem.data.messages import as_dialogue, names, read_turns
from nbmem.data.source import Reading
from nbmem.data.tables import Record, Table
from nbmem.data.text_layouts import ANSWERS, DOCUMENTS, LABELS, LAYOUTS, RowReader
from nbmem.data.text_tables import TextTable
from nbmem.errors import InputError

_MAIN_ROLES = ("prompt", "messages", "chosen", "text")  # A row's prompt is in the first of these that it has.
_FURTHER_ROLES = ("system", "history", "context", "choices", "tools")
_SEVERAL = ("context", "choices")
_STAND_IN_ANSWER = "?"


def _without_answer(layout: Layout) -> Layout:
    def asking(roles: Mapping[str, str]) -> dict[str, str]:
        return {role: known for role, known in roles.items() if role in (*_MAIN_ROLES, *_FURTHER_ROLES)}

    return replace(layout, required=asking(layout.required), optional=asking(layout.optional))


_LAYOUTS = (
    *(_without_answer(one) for one in LAYOUTS if not one.refusal and one.required.keys() & {"prompt", "messages"}),
    Layout("captions", {"prompt": media_layouts.TEXT}),
)


@dataclass(frozen=True)
class PromptReader:
    """Makes the turns that the model is to answer in each row of one table."""

    match: Match
    rows: RowReader

    @classmethod
    def of(
        cls,
        table: Table,
        reading: Reading,
        trained_on: TextTable | None,
        usual_roles: Mapping[str, str],
        beside: Collection[str],
    ) -> Self | None:
        """Find the columns' roles, and note them. With columns of pictures `beside` them, a table needs no prompts."""
        stated = layouts.stated_roles(table, LAYOUTS, reading) | dict.fromkeys(beside, IGNORE)
        for name, role in usual_roles.items():
            own_name = layouts.find_column(table, name)
            if own_name and (role in (IGNORE, *_SEVERAL) or role not in stated.values()):
                stated.setdefault(own_name, role)
        stated = {name: role if role in (*_MAIN_ROLES, *_FURTHER_ROLES) else IGNORE for name, role in stated.items()}
        roles = _as_in_training(table, trained_on, stated, reading) if trained_on else {}
        roles = roles or _by_name(table, stated)
        if not roles and beside:
            return None
        roles = roles or _by_elimination(table, stated, reading)
        used = ", ".join(f"{name} as {role}" for name, role in roles.items())
        reading.note(table.file, f"columns used: {used}.")
        rows = trained_on.rows if trained_on else RowReader()
        return cls(Match(Layout("prompts", {}, several=_SEVERAL), roles), rows)

    def turns(self, record: Record) -> tuple[Turn, ...]:
        """Return a row's turns, up to its last prompt. Raise `BadRow` if it has none."""
        cells = self.match.cells(record)
        role = next(role for role in _MAIN_ROLES if role in cells)
        prompt = _without_last_answer(cells[role]) if role in ("messages", "chosen") else cells[role]
        further = {name: cell for name, cell in cells.items() if name in _FURTHER_ROLES}
        return tuple(self.rows.turns(further | {"prompt": prompt, "answer": _STAND_IN_ANSWER})[:-1])


def _without_last_answer(conversation: Any) -> list[Any]:
    messages = list(as_dialogue(conversation))
    while messages and [turn.role for turn in read_turns(messages[-1:])] == [ASSISTANT]:
        messages.pop()
    if not messages:
        raise BadRow("has no list of messages with a prompt among them")
    return messages


def _as_in_training(table: Table, trained_on: TextTable, stated: Mapping[str, str], reading: Reading) -> dict[str, str]:
    """Return the roles of the columns that the training data had too, or {} if its prompt is not among them."""
    used = {name: role for name, role in trained_on.match.roles.items() if role in (*_MAIN_ROLES, *_FURTHER_ROLES)}
    roles = {name: role for name, role in stated.items() if role != IGNORE}
    missing = []
    for name, role in used.items():
        own_name = layouts.find_column(table, name)
        is_taken = role not in _SEVERAL and role in roles.values()
        if own_name and own_name not in stated and not is_taken:
            roles[own_name] = role
        is_lacking = not own_name and role in _FURTHER_ROLES and role not in stated.values()
        if is_lacking and trained_on.table.columns[name].values:
            missing.append(name)
    if missing:
        reading.note(table.file, f"it lacks {name_a_few(missing)}, which training put into each prompt.")
    return roles if set(roles.values()) & set(_MAIN_ROLES) else {}


def _by_name(table: Table, stated: Mapping[str, str]) -> dict[str, str]:
    match = layouts.find_layout(table, _LAYOUTS, stated)
    if match is None:
        return {}
    has_answers = any(plain(name) in names(f"{ANSWERS} {LABELS}") for name in table.columns)
    if has_answers or not match.column("prompt"):  # A `text` may then be the whole row, with its answer.
        return match.roles
    documents = [name for name in table.columns if plain(name) in names(DOCUMENTS) and name not in stated]
    return dict.fromkeys(documents, "context") | match.roles


def _by_elimination(table: Table, stated: Mapping[str, str], reading: Reading) -> dict[str, str]:
    """Return the only column that can be the prompt, or else raise the question which is."""
    free = [name for name in table.columns if name not in stated and plain(name) not in names(f"{ANSWERS} {LABELS}")]
    candidates = [name for name in free if layouts.is_content(table.columns[name], table)] or free
    if len(candidates) == 1:
        return {name: role for name, role in stated.items() if role != IGNORE} | {candidates[0]: "prompt"}
    choices = {layouts.with_roles(reading, {name: "prompt"}): f"{name} is the prompt" for name in candidates}
    raise InputError(
        f"nbmem cannot tell which column of {table.file} holds the prompts: it has {name_a_few(list(table.columns))}. "
        f"Say which, as in `columns={next(iter(choices), 'NAME=prompt')}`.",
        setting="columns",
        choices=dict(list(choices.items())[:MOST_CHOICES]),
    )
