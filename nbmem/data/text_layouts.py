"""The known layouts of a table of texts, and how a row of each becomes a conversation.

To read a new layout, add a row to `LAYOUTS`. The roles that a column may have are:

    messages   a whole conversation            prompt     what the user says, or the messages so far
    answer     what the model is to say        text       a plain text, all of which is trained
    system     the system prompt               history    earlier turns, which are not trained
    context    joined to the prompt            choices    listed under the prompt
    reasoning  put before the answer           good       true or false: whether the row is to train
    tools      the functions on offer          calls      those that the answer calls
    chosen     the better of two answers       rejected   the worse of them
    thread     an id that the rows of one conversation share
"""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbmem.data import tool_calls
from nbmem.data.cells import BadRow, unpacked
from nbmem.data.choices import choices_text, read_choices
from nbmem.data.conversations import ASSISTANT, SYSTEM, TOOL, TOOLS, USER, Turn
from nbmem.data.layouts import Layout, plain
from nbmem.data.messages import (
    CALLS_NAMES,
    CONTEXT_NAMES,
    LOSS_FLAG_NAMES,
    MEDIA_NAMES,
    REASONING_NAMES,
    REJECTED_NAMES,
    ROLES,
    TOOLS_NAMES,
    as_dialogue,
    as_flag,
    as_messages,
    as_text,
    context_text,
    is_answered,
    is_switch,
    names,
    read_turns,
    tools_of,
    with_reasoning,
)
from nbmem.data.tables import Column, is_empty

CHECKED_VALUES = 100  # How many of a column's values are parsed to tell what it holds.
SHORTEST_REPEATED_CONTEXT = 20  # A shorter context may stand in its prompt by chance.

MESSAGES = "messages conversations conversation chat chats dialog dialogue turns contents"
PROMPTS = (
    "instruction instructions prompt question question_stem query problem user user_message user_input user_prompt "
    "human input inputs input_text source_text src context ctx goal"
)
ANSWERS = (
    "output outputs response completion answer answers answer_key correct_answer solution assistant "
    "assistant_response reply bot gpt chosen target targets target_text output_text tgt translation summary ideal"
)
LABELS = "label_text label_name label labels class intent sentiment emotion category"
TEXTS = "text content document body"
DOCUMENTS = f"{TEXTS} article sentence review dialogue tweet utterance"
CHOSEN = (
    "chosen chosen_response chosen_answer chosen_output chosen_completion chosen_messages response_chosen "
    "answer_chosen preferred_output preferred preferred_response accepted accept good_response good_answer "
    "positive_response winning_response response_j"
)
_CHOICE_COLUMNS = " ".join(
    f"{stem}{mark}"
    for stem in ("", "option_", "choice_", "answer_", "op", "ending", "sol")
    for mark in (*string.ascii_lowercase[:10], *(string.digits if stem else ""))
)
_BESIDE_A_PROMPT = {
    "system": "system system_prompt system_message system_instruction sys_prompt",
    "history": "history chat_history conversation_history dialog_history dialogue_history previous_turns",
    "context": f"input {CONTEXT_NAMES} document article schema question query",
    "choices": f"choices options candidates answer_choices endings {_CHOICE_COLUMNS}",
    "reasoning": REASONING_NAMES,
    "good": f"label kto_tag good is_good correct is_correct desirable accepted thumbs_up mask {LOSS_FLAG_NAMES}",
    "thread": "conversation_id conv_id dialogue_id dialog_id thread_id session_id chat_id",
    "tools": TOOLS_NAMES,
}
_METADATA = "title meta metadata remark remarks parallel_tool_calls"
# A pair says by itself which answer is better, so it needs no scores.
_PAIR_METADATA = " ".join(
    f"{side}_{fact} {fact}_{side}"
    for side in ("chosen", "rejected")
    for fact in ("score", "rating", "avg_rating", "reward", "rank", "model", "length")
)


# What a column holds.


def _holds_dialogues(column: Column) -> bool:
    """Return whether a column holds conversations. One called `dialogue` may as well be a text to summarise."""
    return any(as_dialogue(value) for value in column.values[:CHECKED_VALUES])


def _awaits_answers(column: Column) -> bool:
    """Return whether a column holds conversations that all end with the user's turn, or with a tool's result."""
    conversations = [as_messages(value) for value in column.values[:CHECKED_VALUES]]
    last_roles = [message.get("role", message.get("from")) for *_, message in filter(None, conversations)]
    return bool(last_roles) and all(is_answered(str(role)) for role in last_roles)


def _holds_prompts(column: Column) -> bool:
    """Return whether a column may be the prompts of pairs. Beside pairs, `messages` may repeat the chosen one."""
    return plain(column.name.rpartition(".")[2]) not in names(MESSAGES) or _awaits_answers(column)


def _holds_whole_dialogues(column: Column) -> bool:
    return _holds_dialogues(column) and not _awaits_answers(column)


def _holds_objects(column: Column) -> bool:
    """Return whether a column holds JSON objects, as tools and calls are. `tools` may as well list a recipe's pans."""
    filled = [value for value in column.values[:CHECKED_VALUES] if not is_empty(unpacked(value))]
    return not filled or any("{" in str(value) for value in filled)


def _holds_flags(column: Column) -> bool:
    """Return whether a column says which rows, or which messages of each, are to train."""
    flags = [flag for value in column.values for flag in _as_list(unpacked(value))]
    return bool(flags) and all(as_flag(flag) is not None for flag in flags)


def _holds_one_answer(column: Column) -> bool:
    """Return whether a column is plainly the answer. A list under `answers` may be one answer, or several."""
    if plain(column.name) != "answers":
        return True
    items = [item for value in column.values if isinstance(value, list) for item in value]
    return all(isinstance(item, dict) and "arguments" in item for item in items)  # Calls are made together.


def _holds_anything(column: Column) -> bool:
    """Return whether a column holds more than empty lists, and more than true or false."""
    filled = (value for value in column.values if not is_empty(unpacked(value)))
    return any(str(value).lower() not in ("true", "false") for value in filled)


def _holds_reasoning(column: Column) -> bool:
    return not column.values or not all(is_switch(value) for value in column.values)


def _holds_roles(column: Column) -> bool:
    return any(plain(str(value)) in ROLES for value in column.values)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


# The layouts. The first that fits a table is its layout.


_SEVERAL = ("context", "choices", "good")
_CHECKS = {
    "good": _holds_flags,
    "reasoning": _holds_reasoning,
    "answer": _holds_one_answer,
    "tools": _holds_objects,
    "calls": _holds_objects,
}


def _pairs(title: str, prompts: str, answers: str, *, contexts: str = "", **checks: Any) -> Layout:
    """Make a layout with a prompt and an answer in each row. `contexts` are further names for that role."""
    optional = _BESIDE_A_PROMPT | {"context": f"{contexts} {_BESIDE_A_PROMPT['context']}"}
    optional["calls"] = CALLS_NAMES
    required = {"prompt": prompts, "answer": answers}
    return Layout(title, required, optional, _SEVERAL, _METADATA, checks=_CHECKS | checks)


def _preferences(title: str, required: Mapping[str, str], optional: Mapping[str, str]) -> Layout:
    """Make a layout with a rejected answer. A flag or a reasoning could be about either answer, so it has no role."""
    beside = {role: known for role, known in _BESIDE_A_PROMPT.items() if role not in ("good", "reasoning")}
    checks = _CHECKS | {"rejected": _holds_anything, "prompt": _holds_prompts, "messages": _holds_whole_dialogues}
    metadata = f"{_METADATA} {_PAIR_METADATA}"
    required = {**required, "rejected": REJECTED_NAMES}
    return Layout(title, required, {**optional, **beside}, _SEVERAL, metadata, is_rare=True, checks=checks)


PLAIN_TEXT = Layout(
    "plain texts",
    {"text": TEXTS},
    {"good": LOSS_FLAG_NAMES},
    several=("good",),
    metadata=f"{_METADATA} score int_score language_score dump",
    checks={"good": _holds_flags},
)
LAYOUTS = (
    Layout(
        "conversations about pictures, recordings or videos",
        {"media": MEDIA_NAMES, "answer": f"{MESSAGES} {ANSWERS} {CHOSEN} texts"},
        refusal="This model reads text alone, so it would learn to answer without them. For pictures, choose "
        "`model=smolvlm-256m` or `model=qwen3-vl-2b`.",
        checks={"media": _holds_anything},
    ),
    _preferences("preference pairs", {"chosen": CHOSEN}, {"prompt": f"{PROMPTS} {MESSAGES}"}),
    _preferences("answers and rejected ones", {"prompt": f"{PROMPTS} {MESSAGES}", "answer": ANSWERS}, {}),
    _preferences("conversations and rejected last answers", {"messages": MESSAGES}, {}),
    Layout(
        "preference pairs",
        {"rejected": f"{REJECTED_NAMES} response_b"},
        refusal="It does not say which answers are the better ones. Name them and the worse ones, as in "
        "`columns=NAME=chosen,NAME=rejected`.",
        checks={"rejected": _holds_anything},
    ),
    Layout(
        "one message in each row",
        {"role": "role from", "content": "content value text message"},
        refusal="Put each conversation's messages in a list called messages.",
        checks={"role": _holds_roles},
    ),
    _pairs("conversations with their last answers apart", MESSAGES, f"{ANSWERS} {LABELS}", prompt=_awaits_answers),
    Layout(
        "conversations",
        {"messages": MESSAGES},
        _BESIDE_A_PROMPT | {"context": CONTEXT_NAMES},
        several=_SEVERAL,
        metadata=_METADATA,
        checks=_CHECKS | {"messages": _holds_dialogues},
    ),
    _pairs("prompts and answers", PROMPTS, f"{ANSWERS} {LABELS}"),
    Layout(
        "prompts and tool calls",
        {"prompt": f"{PROMPTS} {MESSAGES}", "calls": CALLS_NAMES},
        _BESIDE_A_PROMPT,
        _SEVERAL,
        _METADATA,
        is_rare=True,
        checks=_CHECKS | {"prompt": _holds_prompts},
    ),
    _pairs("texts and what is made of them", DOCUMENTS, f"{ANSWERS} highlights abstract"),
    _pairs("texts and their classes", DOCUMENTS, LABELS, contexts="title"),
    _pairs("pairs of sentences", "premise sentence1 question1", LABELS, contexts="hypothesis sentence2 question2"),
    _pairs("sources and targets", "source", "target targets reference translation"),
    _pairs("meanings and sentences, as in E2E", "mr meaning_representation", "ref human_reference target"),
    _pairs("questions and answers", "q", "a"),
    PLAIN_TEXT,
)


# From a row to a conversation.


@dataclass(frozen=True)
class RowReader:
    """Makes the turns of a table's rows, from their cells by role."""

    first_choice_label: str = "A"  # Choices are labelled as the table's answers refer to them.
    key_roles: Mapping[str, str] = field(default_factory=dict)  # For keys of messages, as `columns` gives them.
    is_from_arrow: bool = False  # Whether a null in an object may only stand for a key of other rows.

    def turns(self, cells: Mapping[str, Any]) -> list[Turn]:
        """Return a row's turns up to its last trained answer, or [] if it is marked as not to train."""
        if not is_good(cells):
            return []
        if self.is_from_arrow:
            cells = {role: tool_calls.without_arrow_nulls(cell) for role, cell in cells.items()}
        if "messages" in cells:
            messages = as_dialogue(cells["messages"])
            turns = read_turns(messages, self.key_roles)
            if not turns:
                raise BadRow("has no list of messages, each with a role and a content")
        else:
            messages = as_messages(cells["prompt"])
            turns = self._exchange(cells["prompt"], cells.get("answer"))
            turns[-1] = turns[-1]._replace(calls=turns[-1].calls + tool_calls.read_calls(cells.get("calls")))
        if not any(turn.role == ASSISTANT for turn in turns):
            raise BadRow("has no answer")
        turns = _with_flags(turns, cells)
        self._extend_prompt(turns, cells)
        while turns and not turns[-1].is_trained:
            turns.pop()
        if not turns:
            return []
        tools = tool_calls.read_tools(cells.get("tools")) or tools_of(messages)
        turns = tool_calls.with_tools(self._with_earlier_turns(turns, cells), tools)
        if "reasoning" in cells and turns[-1].shown.strip():
            turns[-1] = turns[-1]._replace(text=with_reasoning(turns[-1].text, context_text(cells["reasoning"])))
        return _checked(turns)

    def _exchange(self, prompt: Any, answer: Any) -> list[Turn]:
        """Return the turns of a prompt and its answer. Either may be a list of messages."""
        answers = read_turns(as_messages(answer), self.key_roles) or [Turn(ASSISTANT, answer_text(answer), True)]
        if answers[0].role != ASSISTANT:  # Preference data repeats the prompt in its answers.
            return answers
        # The assistant's turns in a prompt are examples for it, and not answers.
        prompts = _untrained(read_turns(as_messages(prompt), self.key_roles))
        return (prompts or [Turn(USER, context_text(prompt))]) + answers

    def _extend_prompt(self, turns: list[Turn], cells: Mapping[str, Any]) -> None:
        """Add the row's contexts and choices to the prompt of its first trained answer."""
        additions = [context_text(value) for value in cells.get("context", {}).values()]
        if any(not is_empty(value) for value in cells.get("choices", {}).values()):
            choices = read_choices(cells["choices"])
            additions.append(choices_text(choices, self.first_choice_label) if choices else "")
        if not additions:
            return
        first_answer = next((at for at, turn in enumerate(turns) if turn.is_trained), len(turns))
        prompts = [at for at, turn in enumerate(turns) if turn.role == USER]
        if not prompts:
            raise BadRow("has no prompt")
        at = max((at for at in prompts if at < first_answer), default=prompts[0])
        prompt = turns[at].text
        new = [text for text in additions if len(text) < SHORTEST_REPEATED_CONTEXT or text not in prompt]
        turns[at] = turns[at]._replace(text="\n\n".join(text for text in (prompt, *new) if text.strip()))

    def _with_earlier_turns(self, turns: list[Turn], cells: Mapping[str, Any]) -> list[Turn]:
        """Return the turns with the row's system prompt and its history before them."""
        history = unpacked(cells.get("history"))
        earlier = _untrained(read_turns(as_dialogue(history), self.key_roles))
        if not earlier and not is_empty(history):
            earlier = [Turn(USER, as_text(history))]  # A transcript in one text, which joins the prompt below.
        system_texts = [_system_text(cells.get("system"))]
        if earlier and earlier[0].role == SYSTEM:
            system_texts.append(earlier.pop(0).text)
        if turns[0].role == SYSTEM:
            system_texts.append(turns[0].text)
            turns = turns[1:]
        if earlier and earlier[-1].role == turns[0].role == USER:
            turns = [Turn(USER, f"{earlier.pop().text}\n\n{turns[0].text}"), *turns[1:]]
        system = "\n\n".join(text for text in dict.fromkeys(system_texts) if text.strip())
        return [Turn(SYSTEM, system), *earlier, *turns] if system else earlier + turns


def answer_text(value: Any) -> str:
    """Return an answer as text. SQuAD's lists of equally right spans give their first."""
    if isinstance(value, dict) and value.keys() == {"text", "answer_start"} and isinstance(value["text"], list):
        return as_text(value["text"][0]) if value["text"] else ""
    return as_text(value)


def is_good(cells: Mapping[str, Any]) -> bool:
    """Return whether no flag of a row marks it as bad. A list of flags is about its messages, and not about it."""
    for name, value in cells.get("good", {}).items():
        if is_empty(value) or isinstance(unpacked(value), list):
            continue
        flag = as_flag(value)
        if flag is None:
            raise BadRow(f"has the {name} {str(value)[:20]!r}, which is neither true nor false")
        if not flag:
            return False
    return True


def _with_flags(turns: list[Turn], cells: Mapping[str, Any]) -> list[Turn]:
    """Apply a row's lists of flags, which have one for each message or one for each answer."""
    for name, value in cells.get("good", {}).items():
        flags = unpacked(value)
        if not flags or not isinstance(flags, list):
            continue
        answers = [at for at, turn in enumerate(turns) if turn.role == ASSISTANT]
        if len(flags) not in (len(turns), len(answers)):
            raise BadRow(f"has {len(flags)} values in {name}, for {len(turns)} messages: give each message one")
        places = answers if len(flags) == len(answers) else range(len(turns))
        masked = {at for at, flag in zip(places, flags, strict=True) if not as_flag(flag)}
        turns = [turn._replace(is_trained=False) if at in masked else turn for at, turn in enumerate(turns)]
    return turns


def _system_text(value: Any) -> str:
    """Return a system prompt that is a text, or else a message as Gemini's files have it."""
    if isinstance(value, dict) and "parts" in value:
        value = value | {"role": SYSTEM}
    turns = read_turns(as_messages(value)) if isinstance(value, dict | list) else []
    return turns[0].text if turns else context_text(value)


def _untrained(turns: Sequence[Turn]) -> list[Turn]:
    return [turn._replace(is_trained=False) for turn in turns]


def _checked(turns: list[Turn]) -> list[Turn]:
    """Return the turns, or raise if one is empty. An assistant's opening greeting has no prompt, so does not train."""
    for turn in turns:
        if not turn.text.strip() and not turn.calls and turn.role != TOOL:
            raise BadRow("has an empty prompt" if turn.role == USER else "has an empty answer")
    if not any(turn.role == USER for turn in turns):
        raise BadRow("has no prompt")
    first = 1 if turns[0].role == TOOLS else 0
    turns[first] = turns[first]._replace(is_trained=False)
    return turns
