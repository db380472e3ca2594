"""Reads the cells of a text table: a text, a true-or-false flag, or a list of messages.

Names are compared as `layouts.plain` gives them, so `reasoning_content` and `reasoningContent` are the same.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbmem.data import tool_calls
from nbmem.data.cells import BadRow, clean, unpacked
from nbmem.data.conversations import ASSISTANT, SYSTEM, TOOL, USER, ToolCall, Turn, has_reasoning
from nbmem.data.layouts import plain
from nbmem.data.sheets import SPREADSHEET_ERROR
from nbmem.data.tables import is_empty

Message = dict[str, Any]  # By the plain name of each known key, and by the written name of any other.


def names(written: str) -> tuple[str, ...]:
    """Return names that are written with spaces between them, in the form in which they are compared."""
    return tuple(plain(name) for name in written.split())


# What both a column and a message's key may be called.
REASONING_NAMES = (
    "reasoning_content reasoning thinking think thought thoughts chain_of_thought cot complex_cot rationale analysis "
    "reasoning_trace thinking_content scratchpad"
)
CONTEXT_NAMES = "context contexts passage passages paragraph documents docs evidence background support"
LOSS_FLAG_NAMES = (
    "weight loss loss_mask loss_weight loss_scale step_loss_mask compute_loss train training trainable train_on "
    "train_on_turn should_train learn"
)
MEDIA_NAMES = (
    "image images image_url image_urls image_path image_paths image_file img picture pictures photo "
    "video videos video_path audio audios audio_path"
)
REJECTED_NAMES = (
    "rejected rejected_response rejected_answer rejected_output rejected_completion rejected_messages reject "
    "response_rejected answer_rejected non_preferred_output dispreferred dispreferred_response bad_response "
    "bad_answer negative_response losing_response response_k"
)
TOOLS_NAMES = "tools functions available_tools tool_schemas"
CALLS_NAMES = "tool_calls tool_call function_calls function_call"

ROLES = {
    **dict.fromkeys(names("system developer"), SYSTEM),
    **dict.fromkeys(names("user human prompter"), USER),
    **dict.fromkeys(names("assistant gpt chatgpt model bot chatbot ai"), ASSISTANT),
}
_CALL_ROLES = names(CALLS_NAMES)  # Such a message is the assistant's, and its content is the calls.
_RESULT_ROLES = names("tool tools function function_response observation tool_response tool_result ipython")
_ROLE_KEYS = names("role from speaker sender author")
_CONTENT_KEYS = names("content value text message parts utterance")
_TOOLS_KEYS = names(TOOLS_NAMES)
_CALLS_KEYS = names(CALLS_NAMES)
_CALL_ID_KEY = plain("tool_call_id")
_MEDIA_KEYS = frozenset(names(MEDIA_NAMES))
_REJECTED_KEYS = frozenset(names(REJECTED_NAMES))
_REASONING_KEYS = frozenset(names(REASONING_NAMES))
_CONTEXT_KEYS = frozenset(names(CONTEXT_NAMES))
_TRAINS_KEYS = frozenset(names(f"{LOSS_FLAG_NAMES} label"))
_DOES_NOT_TRAIN_KEYS = frozenset(names("masked ignore ignore_loss skip skip_loss no_loss no_train"))
_MASK_KEY = "mask"  # Libraries use it in both senses.
KNOWN_KEYS = frozenset({*_ROLE_KEYS, *_CONTENT_KEYS, *_TOOLS_KEYS, *_CALLS_KEYS, _CALL_ID_KEY, _MASK_KEY}).union(
    _MEDIA_KEYS, _REJECTED_KEYS, _REASONING_KEYS, _CONTEXT_KEYS, _TRAINS_KEYS, _DOES_NOT_TRAIN_KEYS
)
# The keys of an object that holds a whole exchange, such as {"human": ..., "assistant": ...}.
_EXCHANGE_KEYS = {
    SYSTEM: names("system"),
    USER: names("user human prompt instruction question query input"),
    ASSISTANT: names("assistant gpt bot response answer output completion"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_OTHER_PARTS = re.compile(r"(input_)?(image|audio|video|file)(_url)?")
_FLAGS = {
    **dict.fromkeys(["true", "yes", "y", "1", "1.0", "good", "correct", "desirable", "chosen", "accepted"], True),
    **dict.fromkeys(["false", "no", "n", "0", "0.0", "bad", "incorrect", "wrong", "undesirable", "rejected"], False),
}
_ONLY_TEXT = "and this model reads text alone"


# Single values.


def as_text(value: Any) -> str:
    """Return a cell as the model is to see it. A list or an object becomes JSON, and so do true and false."""
    if isinstance(value, str):
        if len(value) < 20 and SPREADSHEET_ERROR.fullmatch(value.strip()):
            raise BadRow("has a cell that a spreadsheet turned into a date or an error: format it as text")
        return clean(value).replace("\r\n", "\n")
    if isinstance(value, bytes):
        raise BadRow(f"has binary data where a text belongs, {_ONLY_TEXT}")
    if _is_list_of_parts(value):
        return _text_of_parts(value)
    if isinstance(value, list | dict | bool):
        return clean(json.dumps(value, ensure_ascii=False, default=str))
    return "" if is_empty(value) else str(value)


def as_flag(value: Any) -> bool | None:
    """Return whether a value says yes or no, or None if it says neither."""
    return _FLAGS.get(str(value).strip().lower())


def is_switch(value: Any) -> bool:
    """Return whether a value under a name such as `thinking` is a setting of the model, and not its reasoning."""
    return str(value).strip().lower() in ("true", "false", "on", "off", "none", "low", "medium", "high")


def with_reasoning(answer: str, reasoning: str) -> str:
    """Return an answer that begins with its reasoning in <think> tags, unless it has some already."""
    reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
    if not reasoning or has_reasoning(answer):
        return answer
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def context_text(value: Any) -> str:
    """Return a context as text. A list of passages is set out with blank lines between them."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(as_text(item) for item in value)
    return "" if is_empty(value) else as_text(value)


def _is_list_of_parts(value: Any) -> bool:
    """Return whether a value is a content in parts, as OpenAI writes it, and not data that has a key `type`."""
    if not isinstance(value, list) or not value or not all(isinstance(part, dict) for part in value):
        return False
    kinds = [str(part.get("type")) for part in value]
    return all(kind in _TEXT_PARTS or kind in _REASONING_PARTS or _OTHER_PARTS.fullmatch(kind) for kind in kinds)


def _text_of_parts(parts: list[dict[str, Any]]) -> str:
    said = ""
    reasoning = ""
    for part in parts:
        kind = part["type"]
        if not _trains(_plain_keys(part)):
            raise BadRow("has a message of which only a part is to train: make that part a message of its own")
        if kind in _TEXT_PARTS:
            said += as_text(part.get("text", part.get("value", part.get("content"))))
        elif kind in _REASONING_PARTS:
            reasoning += as_text(part.get(kind) or part.get("text"))
        else:
            raise BadRow(f"has a picture, a recording or a file (content of the type {kind!r}), {_ONLY_TEXT}")
    return with_reasoning(said, reasoning)


# Messages.


def as_messages(value: Any) -> list[Message]:
    """Return the messages that a cell holds, each of which names its role. Return [] if it holds anything else."""
    value = unpacked(value)
    if isinstance(value, dict):
        value = _list_in_object(value)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return []
    messages = [_plain_keys(tool_calls.as_message(item)) for item in value]
    roles = [_role_name(message) for message in messages]
    has_content = any(key in message for message in messages for key in (*_CONTENT_KEYS, *_CALLS_KEYS))
    are_messages = all(roles) and has_content and any(role in ROLES or role in _CALL_ROLES for role in roles)
    return messages if are_messages else []


def as_dialogue(value: Any) -> list[Message]:
    """Return the messages of a cell that is known to hold a dialogue, in which roles may go without saying.

    Beside messages, it may hold pairs of a prompt and an answer, objects with both, or texts that take turns.
    """
    value = unpacked(value)
    messages = as_messages(value)
    if messages or not isinstance(value, list):
        return messages
    if all(isinstance(item, list | tuple) and len(item) == 2 for item in value):
        value = [text for pair in value for text in pair]
    if all(isinstance(item, str) for item in value):
        return [{"role": ASSISTANT if at % 2 else USER, "content": text} for at, text in enumerate(value)]
    if all(isinstance(item, dict) for item in value):
        return [message for item in value for message in _messages_of_exchange(_plain_keys(item))]
    return []


def read_turns(messages: Sequence[Message], key_roles: Mapping[str, str] | None = None) -> list[Turn]:
    """Return messages as turns. `key_roles` says which further keys hold a context, reasoning or a flag."""
    untrained_mask = _mask_of_untrained(messages)
    turns: list[Turn] = []
    for message in messages:
        role = _checked_role(message)
        text, calls, results = _read_content(message)
        turns += results
        if results and not text.strip():
            continue
        if calls and role != ASSISTANT:
            raise BadRow(f"has a tool call in a message from the {role}, and only the assistant makes calls")
        is_masked = _MASK_KEY in message and as_flag(message[_MASK_KEY]) is untrained_mask
        for key, value in message.items():
            key_role = key_roles.get(plain(key)) if key_roles else None
            if role == ASSISTANT and (key in _REASONING_KEYS or key_role == "reasoning") and not is_switch(value):
                text = with_reasoning(text, context_text(value))
            elif role != ASSISTANT and (key in _CONTEXT_KEYS or key_role == "context") and not is_empty(value):
                text = f"{text}\n\n{context_text(value)}"
            elif key_role == "good" and as_flag(value) is False:
                is_masked = True
        is_trained = role == ASSISTANT and _trains(message) and not is_masked
        call_id = tool_calls.clean_id(message.get(_CALL_ID_KEY)) if role == TOOL else ""
        if calls and not text.strip() and turns and turns[-1].role == ASSISTANT:
            turns[-1] = _with_more_calls(turns[-1], calls, is_trained)
        elif role != SYSTEM or text.strip():
            turns.append(Turn(role, text, is_trained, calls, call_id))
    return turns


def is_answered(role: str) -> bool:
    """Return whether a message of this role is one that the assistant answers: the user's, or a tool's result."""
    return ROLES.get(plain(role)) == USER or plain(role) in _RESULT_ROLES


def tools_of(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return the tools that messages offer under a key of their own, as a system message may."""
    offers = [message[key] for message in messages for key in _TOOLS_KEYS if key in message]
    return [tool for offer in offers for tool in tool_calls.read_tools(offer)]


def read_prompt(prompt: str) -> list[Turn]:
    """Return the conversation so far that a user's prompt holds as JSON, or [] if the prompt is plain text.

    That is a list of messages, or an object with `messages` and `tools`.
    """
    value = unpacked(prompt)
    offered = None
    if isinstance(value, dict) and value.keys() == {"messages", "tools"}:
        value, offered = value["messages"], value["tools"]
    messages = as_messages(value)
    if not messages:
        return []
    return tool_calls.with_tools(read_turns(messages), tool_calls.read_tools(offered) or tools_of(messages))


def _read_content(message: Message) -> tuple[str, tuple[ToolCall, ...], list[Turn]]:
    """Return a message's text, the calls that it makes, and the tools' results that are parts of it."""
    content = message.get("parts", next((message[key] for key in _CONTENT_KEYS if key in message), None))
    content, calls, results = tool_calls.split_parts(content)
    text = _text_of_gemini_parts(content) if "parts" in message else as_text(content)
    keyed_calls = tuple(call for key in _CALLS_KEYS for call in tool_calls.read_calls(message.get(key)))
    if _role_name(message) in _CALL_ROLES and not keyed_calls:
        text, calls = tool_calls.read_calling_text(text)
    return text, calls + keyed_calls, [Turn(TOOL, as_text(result), call_id=call_id) for call_id, result in results]


def _with_more_calls(answer: Turn, calls: tuple[ToolCall, ...], is_trained: bool) -> Turn:
    """Join calls to the answer just before them. Some data gives each call a message, and a model writes one turn."""
    if is_trained != answer.is_trained:
        raise BadRow("has an answer of which only some of the text and the tool calls are to train: flag them alike")
    return answer._replace(calls=answer.calls + calls)


def _plain_keys(item: Mapping[Any, Any]) -> Message:
    """Return an object's values by plain names, with those of objects inside it, such as its `metadata`, beside.

    An inner key that is known stands under its own name, and any other under a path such as `metadata.note`. Unknown
    names keep their spelling, because their words tell what they may hold.
    """
    message: Message = {}
    for key, value in item.items():
        name = plain(str(key))
        if isinstance(value, dict) and (name not in KNOWN_KEYS or name == "author"):
            for inner_name, inner_value in _plain_keys(value).items():
                if inner_name in KNOWN_KEYS and inner_name not in _CONTENT_KEYS:
                    message.setdefault(inner_name, inner_value)
                else:
                    message[f"{key}.{inner_name}"] = inner_value
        elif value is not None:
            is_known = name in KNOWN_KEYS or any(name in keys for keys in _EXCHANGE_KEYS.values())
            message[name if is_known else str(key)] = value
    return message


def _list_in_object(value: dict[str, Any]) -> Any:
    """Return the list of messages that an object stands for: one message, a wrapper, or a list for each key."""
    if list(value) == ["messages"]:
        return value["messages"]
    if value and all(isinstance(column, list) for column in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=False)]
    return [value]


def _messages_of_exchange(exchange: Message) -> Iterator[Message]:
    """Yield the messages of an object that holds a prompt and its answer. A mask in it is the answer's."""
    others = {key: exchange[key] for key in exchange if not any(key in keys for keys in _EXCHANGE_KEYS.values())}
    keys_by_role = {
        SYSTEM: {},
        USER: {key: value for key, value in others.items() if key != _MASK_KEY},
        ASSISTANT: others,
    }
    for role, keys in _EXCHANGE_KEYS.items():
        texts = [as_text(exchange[key]) for key in keys if not is_empty(exchange.get(key))]
        if texts:
            yield keys_by_role[role] | {"role": role, "content": "\n\n".join(texts)}


def _role_name(message: Message) -> str:
    name = next((str(message[key]) for key in _ROLE_KEYS if key in message), "")
    return plain(unicodedata.normalize("NFKC", name))  # An East Asian keyboard may type it in full-width letters.


def _checked_role(message: Message) -> str:
    """Return a message's role. Raise if it is of a form that cannot be trained."""
    name = _role_name(message)
    filled = {key for key in message if key in KNOWN_KEYS and not is_empty(message[key])}
    if filled & _MEDIA_KEYS:
        raise BadRow(f"has a picture, a recording or a video, {_ONLY_TEXT}")
    if filled & _REJECTED_KEYS:
        raise BadRow("has a rejected answer inside a message: give the row the columns chosen and rejected")
    if name in _CALL_ROLES:
        return ASSISTANT
    if name in _RESULT_ROLES:
        return TOOL
    if name not in ROLES:
        raise BadRow(f"has a message from {name[:40]!r}, who is neither the system, the user, the assistant nor a tool")
    return ROLES[name]


def _text_of_gemini_parts(parts: Any) -> str:
    """Return the text of a message whose `parts` are texts, or objects that each hold one."""
    if not isinstance(parts, list):
        return as_text(parts)
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow(f"has a part that is a picture or a file, {_ONLY_TEXT}")
    return "".join(as_text(text) for text in texts)


def _trains(message: Message) -> bool:
    """Return whether no flag of a message keeps it out of the loss."""
    for key, value in message.items():
        if key not in _TRAINS_KEYS and key not in _DOES_NOT_TRAIN_KEYS:
            continue
        flag = as_flag(value)
        if flag is None and key != "label" and not is_empty(value):  # A label may be any remark.
            raise BadRow(f"has an answer whose {key} is {str(value)[:20]}, but it can only train or not: use 1 or 0")
        if flag is False and key in _TRAINS_KEYS:
            return False
        if flag is True and key in _DOES_NOT_TRAIN_KEYS:
            return False
    return True


def _mask_of_untrained(messages: Sequence[Message]) -> bool:
    """Return the value of `mask` that keeps a message out of the loss, in this conversation.

    Prompts never train, so if they have a mask, theirs is that value. Answers train unless they are marked, so if only
    some have one and it is always true, that marks them. Otherwise it is a loss mask, where 0 does not train.
    """
    if not any(_MASK_KEY in message for message in messages):
        return False
    of_answers = []
    for message in messages:
        flag = as_flag(message.get(_MASK_KEY))
        if ROLES.get(_role_name(message)) == ASSISTANT or _role_name(message) in _CALL_ROLES:
            of_answers.append(flag)
        elif flag is not None:
            return flag
    return set(of_answers) == {True, None}
