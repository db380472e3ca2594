"""The known layouts of a table of texts, and how a row of each becomes a conversation.

To read a new layout, add a row to `LAYOUTS`. The roles that a column may have are:

    messages   a whole conversation            prompt     what the user says, or the messages so far
    answer     what the model is to say        text       a plain text, all of which is trained
    system     the system prompt               history    earlier turns, which are not trained
    context    joined to the prompt            choices    listed under the prompt
    reasoning  put before the answer           good       true or false: whether the row is to train
    thread     an id that the rows of one conversation share
"""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbmem.data.conversations import ASSISTANT, SYSTEM, USER, Turn
from nbmem.data.layouts import Layout, plain
from nbmem.data.messages import (
    CONTEXT_NAMES,
    LOSS_FLAG_NAMES,
    MEDIA_NAMES,
    REASONING_NAMES,
    REJECTED_NAMES,
    ROLES,
    BadRow,
    as_dialogue,
    as_flag,
    as_messages,
    as_text,
    choices_text,
    context_text,
    is_switch,
    read_choices,
    read_turns,
    unpacked,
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
TOOLS = "tools functions tool_calls function_call"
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
}
_METADATA = "title meta metadata remark remarks"


# What a column holds.


def _holds_dialogues(column: Column) -> bool:
    """Return whether a column holds conversations. One called `dialogue` may as well be a text to summarise."""
    return any(as_dialogue(value) for value in column.values[:CHECKED_VALUES])


def _awaits_answers(column: Column) -> bool:
    """Return whether a column holds conversations that all end with the user's turn."""
    conversations = [as_messages(value) for value in column.values[:CHECKED_VALUES]]
    last_roles = [message.get("role", message.get("from")) for *_, message in filter(None, conversations)]
    return bool(last_roles) and all(ROLES.get(plain(str(role))) == USER for role in last_roles)


def _holds_flags(column: Column) -> bool:
    """Return whether a column says which rows, or which messages of each, are to train."""
    flags = [flag for value in column.values for flag in _as_list(unpacked(value))]
    return bool(flags) and all(as_flag(flag) is not None for flag in flags)


def _holds_one_answer(column: Column) -> bool:
    """Return whether a column is plainly the answer. A list under `answers` may be one answer, or several."""
    return plain(column.name) != "answers" or not any(isinstance(value, list) for value in column.values)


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


def _pairs(title: str, prompts: str, answers: str, *, contexts: str = "", **checks: Any) -> Layout:
    """Make a layout with a prompt and an answer in each row. `contexts` are further names for that role."""
    optional = _BESIDE_A_PROMPT | {"context": f"{contexts} {_BESIDE_A_PROMPT['context']}"}
    checks = {"good": _holds_flags, "reasoning": _holds_reasoning, "answer": _holds_one_answer} | checks
    several = ("context", "choices", "good")
    return Layout(title, {"prompt": prompts, "answer": answers}, optional, several, _METADATA, checks=checks)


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
        "preference pairs",
        {"rejected": REJECTED_NAMES},
        refusal="nbmem cannot train on those. To train on the better answers alone, give that column the role ignore "
        "in `columns`.",
        checks={"rejected": _holds_anything},
    ),
    Layout(
        "conversations about pictures, recordings or videos",
        {"media": MEDIA_NAMES, "answer": f"{MESSAGES} {ANSWERS} texts"},
        refusal="A language model reads text alone, so it would learn to answer without them.",
        checks={"media": _holds_anything},
    ),
    Layout(
        "tool calls",
        {"tools": TOOLS},
        refusal="nbmem cannot train on those. Give it conversations that need no tools.",
        checks={"tools": _holds_anything},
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
        several=("context", "choices", "good"),
        metadata=_METADATA,
        checks={"messages": _holds_dialogues, "good": _holds_flags, "reasoning": _holds_reasoning},
    ),
    _pairs("prompts and answers", PROMPTS, f"{ANSWERS} {LABELS}"),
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

    def turns(self, cells: Mapping[str, Any]) -> list[Turn]:
        """Return a row's turns up to its last trained answer, or [] if it is marked as not to train."""
        if not is_good(cells):
            return []
        if "messages" in cells:
            turns = read_turns(as_dialogue(cells["messages"]), self.key_roles)
            if not turns:
                raise BadRow("has no list of messages, each with a role and a content")
        else:
            turns = self._exchange(cells["prompt"], cells["answer"])
        if not any(turn.role == ASSISTANT for turn in turns):
            raise BadRow("has no answer")
        turns = _with_flags(turns, cells)
        self._extend_prompt(turns, cells)
        while turns and not turns[-1].is_trained:
            turns.pop()
        if not turns:
            return []
        if "reasoning" in cells and turns[-1].text.strip():
            turns[-1] = turns[-1]._replace(text=with_reasoning(turns[-1].text, context_text(cells["reasoning"])))
        return _checked(self._with_earlier_turns(turns, cells))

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
        turns[at] = Turn(USER, "\n\n".join(text for text in (prompt, *new) if text.strip()))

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
    return [Turn(turn.role, turn.text) for turn in turns]


def _checked(turns: list[Turn]) -> list[Turn]:
    """Return the turns, or raise if one is empty. An assistant's opening greeting has no prompt, so does not train."""
    for turn in turns:
        if not turn.text.strip():
            raise BadRow("has an empty prompt" if turn.role == USER else "has an empty answer")
    if not any(turn.role == USER for turn in turns):
        raise BadRow("has no prompt")
    return [turns[0]._replace(is_trained=False), *turns[1:]] if turns[0].is_trained else turns
