"""Settles what the columns of a table of texts mean, before its rows are read.

`layouts.match_layout` goes by names. This file adds what only text needs: the options that name the prompt and the
answer, the cases in which a role follows from there being no other, and which leftover columns cannot matter. Whatever
is still open after that is a question to the user.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbmem import migrations
from nbmem.data import layouts, metadata
from nbmem.data.cells import BadRow
from nbmem.data.choices import read_choices
from nbmem.data.conversations import Turn
from nbmem.data.examples import UnusableError
from nbmem.data.layouts import IGNORE, Match, name_a_few, plain
from nbmem.data.messages import (
    CALLS_NAMES,
    KNOWN_KEYS,
    REJECTED_NAMES,
    TOOLS_NAMES,
    as_dialogue,
    as_flag,
    as_messages,
    names,
    read_turns,
)
from nbmem.data.preferences import chosen_turns
from nbmem.data.source import Reading
from nbmem.data.tables import SAMPLED_VALUES, Column, Record, Table, is_empty, read_table
from nbmem.data.text_layouts import ANSWERS, DOCUMENTS, LABELS, LAYOUTS, MESSAGES, PLAIN_TEXT, PROMPTS, RowReader
from nbmem.errors import InputError

SAMPLED_ROWS = 200
SHORTEST_COPY = 12  # A shorter text may stand in another by chance.

_KNOWN_NAMES = {name for layout in LAYOUTS for known in layout.names.values() for name in known}
_MAIN_NAMES = set(names(f"{PROMPTS} {ANSWERS} {LABELS} {DOCUMENTS}")) - {"context", "label"}
# Such a column only categorises the rows, as long as its values are tags and not sentences.
_DESCRIPTIVE_NAMES = names(
    "source sources origin dataset data_source corpus category categories subcategory subject topic domain tags task "
    "task_type task_name type kind language lang locale model model_name generator author annotator difficulty level "
    "year time file file_name file_path path mask turn num_turns round tokens num_tokens n_tokens token_count "
    "word_count length reasoning thinking"
)
_TAGS_THAT_MAY_INSTRUCT = names("task task_type task_name type kind language lang locale level difficulty")

SampledRow = tuple[Mapping[str, Any], list[Turn]]  # A row's cells by their column, and the turns that it would give.


class NamedColumns(NamedTuple):
    """The options `prompt_column` and `answer_column`."""

    prompt: str | None = None
    answer: str | None = None


class TextTable(NamedTuple):
    """A table, the role of each of its columns, and what makes turns of its rows."""

    table: Table
    match: Match
    rows: RowReader


def open_text_table(
    file: Path, reading: Reading, named: NamedColumns, rewrite: Callable[[Table], Table] | None = None
) -> TextTable:
    """Read a table's columns and settle their roles, or raise the question that would.

    `rewrite` may give another table in its place, such as one whose pictures have become marks in its texts.
    """
    asked = [*reading.columns, *filter(None, named)]
    expand = None if reading.is_legacy else functools.cache(functools.partial(_is_wrapper, asked))
    table = read_table(file, reading, layouts.clues_for(LAYOUTS, asked), expand)
    if expand and _wraps_messages(table):
        asked.append("input.messages")
        table = read_table(file, reading, layouts.clues_for(LAYOUTS, asked), functools.partial(_is_wrapper, asked))
    if not table.columns:
        raise UnusableError(file, "has no rows that can be read")
    if rewrite:
        table = rewrite(table)
    sample = [record for record in itertools.islice(table.records(), SAMPLED_ROWS) if not record.problem]

    stated = layouts.stated_roles(table, LAYOUTS, reading)
    given = _numbers_of_named_classes(table) | _roles_from_options(table, named)
    if reading.is_legacy:
        given = _released_roles(table, given) or given
    likely = layouts.find_layout(table, LAYOUTS, given | stated, _spell)
    if likely is None or likely.layout is PLAIN_TEXT:
        given |= _roles_by_elimination(table, given | stated)
        likely = layouts.find_layout(table, LAYOUTS, given | stated, _spell)
    conversations = _sample_conversations(likely, sample)
    if likely is not None and likely.column("prompt"):
        given = _texts_to_work_on(table, likely, conversations) | given

    def is_harmless(column: Column) -> bool:
        if all(named):  # The user has chosen among the unknown columns already.
            return True
        if _is_descriptive(column):
            return not _decides_answers(column, conversations)
        return _is_copy(column, conversations)

    def is_telling(column: Column) -> bool:
        return not all(named) and _is_telling_metadata(column, table, conversations)

    try:
        match = layouts.match_layout(
            table, LAYOUTS, reading, given=given, spell=_spell, is_harmless=is_harmless, is_telling=is_telling
        )
    except InputError as question:
        if likely is not None and likely.layout is PLAIN_TEXT and question.choices:
            raise _offering_pairs(question, table, likely, reading) from None
        raise
    _check_label(table, match, stated, reading)
    key_roles = _roles_of_message_keys(table, match, reading)
    is_from_arrow = file.suffix.lower() == ".parquet" and _mentions_functions(table, match)
    return TextTable(table, match, RowReader(_first_choice_label(match, sample), key_roles, is_from_arrow))


def _mentions_functions(table: Table, match: Match) -> bool:
    """Return whether a Parquet file may hold tools or calls. Every message of it has all keys, so one row tells."""
    if match.column("tools") or match.column("calls"):
        return True
    first_cells = [table.columns[name].values[0] for name in match.roles if table.columns[name].values]
    keys = {key for cell in first_cells if isinstance(cell, list) and isinstance(cell[0], dict) for key in cell[0]}
    return any(plain(key) in names(f"{TOOLS_NAMES} {CALLS_NAMES}") for key in keys)


# Names.


def _is_wrapper(asked: Sequence[str], name: str) -> bool:
    """Return whether the keys of a column's objects are columns of their own. An answer that is an object is not."""
    if any(plain(other) == plain(name) for other in asked):
        return False
    leaf = plain(name.rpartition(".")[2])
    if leaf not in _KNOWN_NAMES or leaf == "translation":  # That holds every language, and names no direction.
        return True
    return leaf not in names(MESSAGES) and any(other.startswith(f"{name}.") for other in asked)


def _wraps_messages(table: Table) -> bool:
    """Return whether `input` holds messages with more beside them, such as tools, as in OpenAI's preference files."""
    inputs = table.columns["input"].values if "input" in table.columns else []
    return any(isinstance(value, dict) and "messages" in value and len(value) > 1 for value in inputs)


def _spell(name: str) -> str:
    """Return the last part of a nested column's name. What stands in a row's metadata is no prompt or answer."""
    leaf = plain(name.rpartition(".")[2])
    return "metadata" if metadata.is_inside(name) and leaf in _MAIN_NAMES else leaf


# Roles that do not go by a known name.


def _roles_from_options(table: Table, named: NamedColumns) -> dict[str, str]:
    """Return the roles that the two options give. The columns that they were chosen over are ignored."""
    roles: dict[str, str] = {}
    for role, name in named._asdict().items():
        if not name:
            continue
        column = layouts.find_column(table, name)
        if column is None:
            reason = f"has no column {name} for `{role}_column`: it has {name_a_few(list(table.columns))}"
            raise UnusableError(table.file, reason, setting=f"{role}_column")
        if column in roles:
            reason = "cannot have one column as both `prompt_column` and `answer_column`: name two"
            raise UnusableError(table.file, reason, setting="answer_column")
        roles[column] = role
    rivals: set[str] = set()
    if named.prompt:
        rivals |= set(names(PROMPTS)) - {"input", "context"}
    if named.answer:
        rivals |= set(names(f"{ANSWERS} {REJECTED_NAMES}"))
    if named.prompt and named.answer:
        rivals |= set(names(DOCUMENTS))
    return {name: IGNORE for name in table.columns if plain(name) in rivals} | roles


def _numbers_of_named_classes(table: Table) -> dict[str, str]:
    """Return the role ignore for a `label` that has the class's name beside it."""
    number = layouts.find_column(table, "label")
    has_names = layouts.find_column(table, "label_text") or layouts.find_column(table, "label_name")
    return {number: IGNORE} if number and has_names else {}


def _texts_to_work_on(table: Table, match: Match, conversations: Sequence[SampledRow]) -> dict[str, str]:
    """Return the role context for a `text` beside an instruction, unless it may be the whole row in some template."""
    roles = {}
    for name in table.columns:
        if name in match.roles or _spell(name) not in names(DOCUMENTS) or not table.columns[name].values:
            continue
        if not any(turns[-1].text.strip() in str(cells.get(name)) for cells, turns in conversations):
            roles[name] = "context"
    return roles


def _roles_by_elimination(table: Table, known: Mapping[str, str]) -> dict[str, str]:
    """Return the roles that follow from there being no other column. Only a table without names goes by order."""
    free = [column for column in table.columns.values() if column.name not in known and column.values]
    free = [column for column in free if not layouts.holds_bookkeeping(column, table)]
    if "text" in known.values():
        return {}
    chats = [column.name for column in free if as_messages(column.values[0])]
    if len(chats) == 1 and set(known.values()) <= {IGNORE}:
        return {chats[0]: "messages"}

    found = _prompt_and_answer(free, known)
    missing = [role for role in ("prompt", "answer") if role not in found.values()]
    others = _possible_texts(table, [column for column in free if column.name not in found])
    if len(missing) == len(others) == 2 and not table.has_header:
        return dict(zip(others, missing, strict=True))
    if len(missing) == len(others) == 1 and _spell(others[0]) not in _KNOWN_NAMES - set(names(DOCUMENTS)):
        return found | {others[0]: missing[0]}
    candidates = [*found, *others]
    # A `category` may only describe a text, but beside a lone one it may as well be what the model is to answer.
    has_classes = any(_spell(column.name) in names(LABELS) and column.varies for column in free)
    if len(candidates) == 1 and candidates[0] not in known and not has_classes:
        holds_texts = not any(isinstance(value, list | dict) for value in table.columns[candidates[0]].values)
        return {candidates[0]: "text"} if holds_texts else {}
    return {}


def _prompt_and_answer(free: Sequence[Column], known: Mapping[str, str]) -> dict[str, str]:
    """Return the columns that are the prompt or the answer, because the user or their names say so."""
    found = {name: role for name, role in known.items() if role in ("prompt", "answer")}
    for role, role_names in (("prompt", names(PROMPTS)), ("answer", names(ANSWERS))):
        named = [column.name for name in role_names for column in free if _spell(column.name) == name]
        if named and role not in found.values():
            found[named[0]] = role
    return found


def _possible_texts(table: Table, columns: Sequence[Column]) -> list[str]:
    """Return the names of the columns that are no metadata. Constants count only where nothing varies."""
    ignored = names(PLAIN_TEXT.metadata)
    texts = [column for column in columns if not _is_descriptive(column) and plain(column.name) not in ignored]
    varying = [column for column in texts if layouts.is_content(column, table)]
    return [column.name for column in varying or texts]


def _released_roles(table: Table, given: Mapping[str, str]) -> dict[str, str]:
    """Return the roles that nbmem 0.1 gave the columns, for a run that it began."""
    chats = [name for name, column in table.columns.items() if any(map(as_messages, column.values[:100]))]
    chosen = {role: name for name, role in given.items() if role != IGNORE}
    roles = migrations.released_text_columns(list(table.columns), chats, chosen)
    return dict.fromkeys(table.columns, IGNORE) | roles if roles else {}


def _offering_pairs(question: InputError, table: Table, match: Match, reading: Reading) -> InputError:
    """Add to the question about a plain text's other columns that the two may be a prompt and its answer."""
    text = match.column("text")
    others = [name for name, column in table.columns.items() if name != text and layouts.is_content(column, table)]
    others = [name for name in others if not _is_descriptive(table.columns[name])]
    if text is None or not others:
        return question
    pair = layouts.with_roles(reading, {text: "prompt", others[0]: "answer"})
    choices = question.choices | {pair: f"{text} is the prompt and {others[0]} is the answer"}
    message = f"{question} To train on prompts and answers, set for instance `columns={pair}`."
    return InputError(message, setting="columns", choices=choices)


def _check_label(table: Table, match: Match, stated: Mapping[str, str], reading: Reading) -> None:
    """Raise if rows are flagged by a label of 1 or 0. That marks good answers in some sets, and harm in others."""
    for name, role in match.roles.items():
        is_numeric = not any(str(value).strip().isalpha() for value in table.columns[name].values)
        if role != "good" or name in stated or _spell(name) != "label" or not is_numeric:
            continue
        good = layouts.with_roles(reading, {name: "good"})
        ignored = layouts.with_roles(reading, {name: IGNORE})
        raise InputError(
            f"{table.file} gives its answers a {name} of 1 or 0, and does not say what that means. To train on the "
            f"rows with 1 alone, set `columns={good}`. To train on all, set `columns={ignored}`.",
            setting="columns",
            choices={good: "train only on the rows with 1", ignored: "train on every row"},
        )


# Leftover columns.


def _sample_conversations(match: Match | None, sample: Sequence[Record]) -> list[SampledRow]:
    """Return the first rows as the likely layout would read them, to compare their other columns with."""
    if match is None or match.layout.refusal or match.layout is PLAIN_TEXT:
        return []
    conversations: list[SampledRow] = []
    for record in sample:
        with suppress(BadRow):
            cells = match.cells(record)
            turns = chosen_turns(RowReader(), cells) if "rejected" in cells else RowReader().turns(cells)
            if turns:
                conversations.append((record.cells, turns))
    return conversations


def _is_descriptive(column: Column) -> bool:
    """Return whether a column only says where a row is from, or what it is about."""
    if metadata.is_inside(column.name):
        return True
    tags = (tag for value in column.values for tag in (value if isinstance(value, list) else [value]))
    is_named_so = _spell(column.name) in _DESCRIPTIVE_NAMES
    return is_named_so and all(len(str(tag).split()) <= metadata.MOST_WORDS_IN_A_TAG for tag in tags)


def _is_telling_metadata(column: Column, table: Table, conversations: Sequence[SampledRow]) -> bool:
    """Return whether a row's metadata may mark it as bad, or hold what its answer depends on."""
    if metadata.is_inside(column.name):
        keys = [column]
    elif _spell(column.name) in metadata.OBJECT_NAMES:
        keys = metadata.packed_keys(column)
    else:
        return False
    for key in keys:
        if not layouts.is_content(key, table) and not _holds_mixed_flags(key):
            continue
        if metadata.may_be_verdict(key.name, key.values):
            return True
        if not conversations:  # Plain text has no answer that could depend on anything.
            continue
        if _holds_mixed_flags(key) and _spell(key.name) == "label":
            return True
        if metadata.may_be_input(key.name, key.values) and not _is_copy(key, conversations):
            return True
    return False


def _holds_mixed_flags(column: Column) -> bool:
    return {as_flag(value) for value in column.values} == {True, False}


def _decides_answers(column: Column, conversations: Sequence[SampledRow]) -> bool:
    """Return whether only this column tells apart the answers to equal prompts, as a target language does."""
    answers_by_prompt: dict[tuple[Turn, ...], list[tuple[str, str]]] = {}
    for cells, turns in conversations:
        answers_by_prompt.setdefault(tuple(turns[:-1]), []).append((str(cells.get(column.name)), turns[-1].text))
    repeated = [answers for answers in answers_by_prompt.values() if len(answers) > 1]
    if not repeated or _spell(column.name) not in _TAGS_THAT_MAY_INSTRUCT:
        return False
    return all(len(dict(answers)) == len({text for _, text in answers}) == len(answers) for answers in repeated)


def _is_copy(column: Column, conversations: Sequence[SampledRow]) -> bool:
    """Return whether a column only repeats the others: a part of the conversation, or the whole in some template."""
    filled = [(cells[column.name], turns) for cells, turns in conversations if not is_empty(cells.get(column.name))]
    return bool(filled) and all(_repeats(text, turns) for value, turns in filled for text in _texts_in(value))


def _texts_in(value: Any) -> list[str]:
    """Return the text of each message that a cell holds, or else the cell as one text."""
    with suppress(BadRow):
        texts = [turn.text.strip() for turn in read_turns(as_messages(value))]
        if texts:
            return texts
    return [str(value).strip()]


def _repeats(text: str, turns: Sequence[Turn]) -> bool:
    said = [turn.text.strip() for turn in turns]
    is_part = text in said or (len(text) >= SHORTEST_COPY and any(text in turn for turn in said))
    paragraphs = [paragraph.strip() for turn in said for paragraph in turn.split("\n\n")]
    return is_part or all(paragraph in text for paragraph in paragraphs)


def _roles_of_message_keys(table: Table, match: Match, reading: Reading) -> dict[str, str]:
    """Return the roles that `columns` gives to keys of messages, as in `messages.note=ignore`.

    Raise if a key that has none may be a context, reasoning, a picture or a verdict under a name of its own.
    """
    if reading.is_legacy:
        return {}
    roles: dict[str, str] = {}
    for role in ("messages", "chosen", "rejected"):
        column = match.column(role)
        if column:
            roles |= _roles_of_keys_in(column, table, reading, roles)
    return roles


def _roles_of_keys_in(column: str, table: Table, reading: Reading, known: Mapping[str, str]) -> dict[str, str]:
    roles = dict(known)
    for name, role in reading.columns.items():
        key = _key_within(column, name)
        if key:
            roles[plain(key)] = role.lower()
            reading.named_columns.add(name)
    if layouts.EVERY_OTHER in reading.columns:
        return roles
    unknown: dict[str, list[Any]] = {}
    for record in table.records():  # All of them, because a key may first appear anywhere.
        for message in as_dialogue(record.cells.get(column)):
            for key, said in message.items():
                if key not in KNOWN_KEYS and plain(key) not in roles and not is_empty(said):
                    values = unknown.setdefault(key, [])
                    if len(values) < SAMPLED_VALUES or values[-1] == values[0] != said:  # Note if it ever varies.
                        values.append(said)
    for key, values in unknown.items():
        if _message_key_may_matter(key, values):
            raise _unknown_key_error(table, f"{column}.{key}", values, reading)
    return roles


def _key_within(column: str, name: str) -> str:
    """Return the key that a name such as `messages.metadata.note` gives within a column, or "" if it gives none."""
    parts = name.split(".")
    depth = column.count(".") + 1
    if plain(".".join(parts[:depth])) != plain(column):
        return ""
    return ".".join(parts[depth:])


def _message_key_may_matter(key: str, values: Sequence[Any]) -> bool:
    """Return whether an unknown key of messages may hold a context, reasoning, a picture or a verdict."""
    if "." not in key and any(map(metadata.is_sentence, values)):  # Only in metadata can its name excuse it.
        return True
    if metadata.may_be_input(key, values):
        return True
    are_all_equal = all(value == values[0] for value in values)
    may_single_out = not are_all_equal or as_flag(values[0]) is not None
    return may_single_out and metadata.may_be_verdict(key, values)


def _unknown_key_error(table: Table, name: str, values: Sequence[Any], reading: Reading) -> InputError:
    meanings = {IGNORE: f"train without {name}"}
    if all(as_flag(value) is not None for value in values):
        meanings["good"] = f"{name} marks the answers to train on"
    else:
        meanings["context"] = f"{name} joins the prompt"
        meanings["reasoning"] = f"{name} is the answer's reasoning"
    choices = {layouts.with_roles(reading, {name: role}): meaning for role, meaning in meanings.items()}
    return InputError(
        f"The messages in {table.file} have a key that nbmem does not know, and that may change what they mean: {name} "
        f"holds {str(values[-1])[:60]!r}. To train without it, set `columns={next(iter(choices))}`. In place of "
        f"ignore, its role may be {' or '.join(list(meanings)[1:])}.",
        setting="columns",
        choices=choices,
    )


# Choices.


def _first_choice_label(match: Match, sample: Sequence[Record]) -> str:
    """Return the label of a question's first choice, so that the labels are what the answers refer to."""
    if not match.column("choices") or not match.column("answer"):
        return "A"
    questions = []
    for record in sample:
        cells = match.cells(record)
        with suppress(BadRow):
            if not is_empty(cells["answer"]):
                questions.append((str(cells["answer"]).strip(), [text for _, text in read_choices(cells["choices"])]))
    if all(answer in choices for answer, choices in questions):  # Each answer is its choice's own text.
        return "A"
    if all(len(answer) == 1 and answer.islower() for answer, _ in questions):
        return "a"
    if not all(answer.isdecimal() and int(answer) <= len(choices) for answer, choices in questions):
        return "A"
    # Indices count from 0, as in Hugging Face's sets, unless one of them is too high for that.
    return "1" if any(int(answer) == len(choices) for answer, choices in questions) else "0"
