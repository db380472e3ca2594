"""Tool calls and preference pairs, in the forms that people have them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from nbmem.data.chats import read_chats
from nbmem.data.conversations import Preference, TextPreference
from nbmem.data.messages import read_prompt
from nbmem.data.source import DataSource
from nbmem.errors import InputError
from nbmem.settings import as_mapping
from tests.data.test_chats import chat, lines, table

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
ARGUMENTS = {"city": "Köln"}
CALL = {"name": "weather", "arguments": ARGUMENTS}
ASK, REPLY = chat("Rain?", "No.")
ROUND_TRIP = [
    ("tools", json.dumps([TOOL]), False),
    ("user", "Rain?", False),
    ("assistant", '{"name": "weather", "arguments": {"city": "Köln"}}', True),
    ("tool", '{"rain": 0}', False),
    ("assistant", "No.", True),
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(rows, name="rows.jsonl", columns=None):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name)
        else:
            (tmp_path / name).write_text(rows if isinstance(rows, str) else lines(rows), encoding="utf-8", newline="")
        return read_chats(DataSource(str(tmp_path / name), columns=as_mapping(columns)))

    return write_and_read


def shown(conversation):
    return [(turn.role, turn.shown, turn.is_trained) for turn in conversation.turns]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def calling(*calls):
    tool_calls = [{"id": f"c{at}", "type": "function", "function": call} for at, call in enumerate(calls)]
    return {"role": "assistant", "content": None, "tool_calls": tool_calls}


RESULT = {"role": "tool", "tool_call_id": "c0", "content": '{"rain": 0}'}
AS_TEXT = CALL | {"arguments": json.dumps(ARGUMENTS)}
TOOL_FORMS = {
    "OpenAI": {"messages": [ASK, calling(AS_TEXT), RESULT, REPLY], "tools": [TOOL], "parallel_tool_calls": False},
    "transformers": {"messages": [ASK, calling(CALL), RESULT | {"content": {"rain": 0}}, REPLY], "tools": [TOOL]},
    "OpenAI's functions": {
        "messages": [
            ASK,
            {"role": "assistant", "function_call": AS_TEXT},
            {"role": "function", "name": "weather", "content": '{"rain": 0}'},
            REPLY,
        ],
        "functions": [FUNCTION],
    },
    "OpenAI's Responses": {
        "messages": [
            ASK,
            {"type": "function_call", "call_id": "c0"} | AS_TEXT,
            {"type": "function_call_output", "call_id": "c0", "output": '{"rain": 0}'},
            REPLY,
        ],
        "tools": [{"type": "function"} | FUNCTION],
    },
    "ShareGPT": {
        "conversations": sharegpt(
            ("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", '{"rain": 0}'), ("gpt", "No.")
        ),
        "tools": json.dumps([FUNCTION]),
    },
    "Hermes": {
        "conversations": sharegpt(
            ("human", "Rain?"),
            ("gpt", f"<tool_call>\n{CALL}\n</tool_call>\n"),
            ("tool", '<tool_response>\n{"rain": 0}\n</tool_response>'),
            ("gpt", "No."),
        ),
        "tools": json.dumps([TOOL]),
    },
    "Anthropic": {
        "messages": chat(
            "Rain?",
            [{"type": "tool_use", "id": "c0", "name": "weather", "input": ARGUMENTS}],
            [{"type": "tool_result", "tool_use_id": "c0", "content": '{"rain": 0}'}],
            "No.",
        ),
        "tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
    },
    "Gemini": {
        "contents": [
            {"role": "user", "parts": [{"text": "Rain?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "weather", "args": ARGUMENTS}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"rain": 0}}}]},
            {"role": "model", "parts": [{"text": "No."}]},
        ],
        "tools": [{"functionDeclarations": [FUNCTION]}],
    },
    "tools in a message": {"messages": [{"role": "system", "tools": [TOOL]}, ASK, calling(CALL), RESULT, REPLY]},
}
LONE_CALLS = {
    "xLAM": {
        "query": "Rain?",
        "tools": json.dumps([FUNCTION | {"parameters": SCHEMA["properties"]}]),
        "answers": json.dumps([CALL]),
    },
    "a list of answers": {"query": "Rain?", "tools": [TOOL], "answers": [CALL]},
    "a column of calls": {"prompt": "Rain?", "tools": [TOOL], "tool_calls": [CALL]},
    "a completion": {"prompt": [ASK], "completion": [calling(CALL)], "tools": [TOOL]},
    "a result at the end": {"messages": [ASK, calling(CALL), RESULT], "tools": [TOOL]},
}


@pytest.mark.parametrize("name", [*TOOL_FORMS, *LONE_CALLS])
def test_every_form_of_tool_calls_gives_the_same_conversation(read, name):
    row = (TOOL_FORMS | LONE_CALLS)[name]
    listing = read([row, row])
    assert not listing.skipped and listing.examples[0].turns[2].calls
    assert shown(listing.examples[0]) == (ROUND_TRIP if name in TOOL_FORMS else ROUND_TRIP[:3])


def test_a_spreadsheet_may_hold_the_messages_and_the_tools(read):
    row = TOOL_FORMS["OpenAI"]
    text = table([("messages", "tools")], [(json.dumps(row["messages"]), str(row["tools"]))])
    assert shown(read(text, "rows.csv").examples[0]) == ROUND_TRIP


def test_the_keys_of_other_rows_do_not_train_as_nulls(read):
    other = {"name": "time", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
    messages = [ASK, calling({"name": "time", "arguments": {"zone": "UTC"}})]
    rows = [{"messages": [ASK, calling(CALL), RESULT, REPLY], "tools": [TOOL]}]
    rows.append({"messages": messages, "tools": [{"type": "function", "function": other}]})
    padded = pyarrow.Table.from_pylist(rows).to_pylist()
    assert padded[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["zone"] is None
    for listing in (read(rows, "rows.parquet"), read(padded)):
        assert shown(listing.examples[0])[1:] == ROUND_TRIP[1:]
        assert json.loads(listing.examples[0].tools) == [TOOL]


def test_a_null_that_a_function_takes_is_kept(read):
    rows = [{"messages": [ASK, calling(CALL | {"arguments": {"city": None}})], "tools": [TOOL]}]
    assert read(rows).examples[0].turns[-1].calls[0].arguments == '{"city": null}'


def test_calls_in_messages_of_their_own_are_one_answer(read):
    said = [("human", "Rain?"), ("gpt", "I will look."), *[("function_call", json.dumps(CALL))] * 2]
    answer = read([{"conversations": sharegpt(*said)}]).examples[0].turns[-1]
    assert (answer.text, len(answer.calls)) == ("I will look.", 2)


def test_without_tools_an_answer_that_looks_like_a_call_stays_text(read):
    rows = [{"prompt": "Rain?", "answer": text} for text in (json.dumps(CALL), f"<tool_call>{CALL}</tool_call>")]
    assert not any(example.has_tools for example in read(rows).examples)


def test_a_prompt_to_try_may_offer_tools():
    turns = read_prompt(json.dumps({"messages": [ASK, calling(CALL), RESULT], "tools": [TOOL]}))
    assert [(turn.role, turn.shown) for turn in turns] == [turn[:2] for turn in ROUND_TRIP[:4]]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([ASK, calling({"name": "weather", "arguments": '{"city": '})], "arguments that are no JSON object"),
        ([ASK, calling({"arguments": {}})], "without a name"),
        ([ASK, calling({"name": "weather", "city": "Köln"})], "with city beside its name"),
        ([ASK, RESULT, REPLY], "follows no call"),
        ([ASK | {"tool_calls": [CALL]}, REPLY], "only the assistant makes calls"),
    ],
)
def test_a_broken_call_is_named_and_the_other_rows_stay(read, messages, reason):
    listing = read([TOOL_FORMS["OpenAI"], {"messages": messages, "tools": [TOOL]}])
    (skipped,) = listing.skipped
    assert len(listing.examples) == 1 and reason in skipped.reason and "row 2" in skipped.file


# Preference pairs.

EARLIER = chat("Hi", "Hello", "Two\nlines?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("Yes.", "No."))
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Two\nlines?\n\nAssistant:"
PAIR_FORMS = {
    "TRL": {"prompt": EARLIER, "chosen": [GOOD], "rejected": [BAD]},
    "TRL without a prompt": {"chosen": [*EARLIER, GOOD], "rejected": [*EARLIER, BAD]},
    "UltraFeedback": {
        "prompt": "Hi",
        "chosen": [*EARLIER, GOOD],
        "rejected": [*EARLIER, BAD],
        "messages": [*EARLIER, GOOD],
        "score_chosen": 8.5,
    },
    "HH": {"chosen": f"{TRANSCRIPT} Yes.", "rejected": f"{TRANSCRIPT} No."},
    "HH with a prompt": {"prompt": TRANSCRIPT, "chosen": " Yes.", "rejected": " No."},
    "texts": {"question": "Two\nlines?", "history": [["Hi", "Hello"]], "chosen": "Yes.", "rejected": "No."},
    "LLaMA-Factory": {
        "conversations": sharegpt(("human", "Hi"), ("gpt", "Hello"), ("human", "Two\nlines?")),
        "chosen": {"from": "gpt", "value": "Yes."},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "OpenAI": {
        "input": {"messages": EARLIER, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ms-swift": {"messages": [*EARLIER, GOOD], "rejected_response": "No."},
    "a response": {"prompt": EARLIER, "response": "Yes.", "rejected_response": "No."},
}


@pytest.mark.parametrize("name", PAIR_FORMS)
def test_every_form_of_pairs_gives_the_same_pair(read, name):
    row = PAIR_FORMS[name]
    varied = json.loads(json.dumps(row).replace("Hi", "Hey").replace("Yes", "Sure").replace("8.5", "7"))
    listing = read([row, varied])
    pair = listing.examples[0]
    prompt = [(message["role"], message["content"], False) for message in EARLIER]
    assert isinstance(pair, Preference) and len(listing.examples) == 2
    assert shown(pair) == [*prompt, ("assistant", "Yes.", True)]
    assert shown(pair.rejected) == [*prompt, ("assistant", "No.", True)]


def test_a_call_may_be_preferred_to_a_guess(read):
    row = {"input": {"messages": [ASK], "tools": [TOOL]}, "preferred_output": [calling(CALL)]}
    (pair,) = read([row | {"non_preferred_output": [REPLY]}]).examples
    assert shown(pair) == ROUND_TRIP[:3] and shown(pair.rejected) == [*ROUND_TRIP[:2], ROUND_TRIP[4]]


def test_plain_texts_without_a_prompt_stay_plain_texts(read):
    (pair,) = read([{"chosen": "The sky is blue.", "rejected": "The sky is brown."}]).examples
    assert isinstance(pair, TextPreference) and pair.shared_start == "The sky is"


def test_columns_of_other_names_can_be_named_and_are_never_guessed(read):
    rows = [{"prompt": f"{n}?", "response_a": f"a{n}", "response_b": f"b{n}"} for n in range(2)]
    with pytest.raises(InputError, match="which answers are the better ones"):
        read(rows)
    pair = read(rows, columns="response_b=chosen,response_a=rejected").examples[0]
    assert (pair.turns[-1].text, pair.rejected.turns[-1].text) == ("b0", "a0")


def test_a_label_beside_pairs_is_a_question(read):
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c", "label": flag} for flag in (True, False)]
    with pytest.raises(InputError, match="may change what a row means: label"):
        read(rows)


def test_without_its_rejected_column_a_pair_is_a_conversation(read):
    (example,) = read([{"prompt": "a", "chosen": "b", "rejected": "c"}], columns="rejected=ignore").examples
    assert not isinstance(example, Preference) and example.turns[-1].text == "b"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"chosen": chat("a", "b"), "rejected": chat("a", "b")}, "the same answer"),
        ({"chosen": chat("a", "b"), "rejected": chat("z", "c")}, "to different prompts"),
        ({"chosen": chat("a", "b"), "rejected": []}, "no rejected answer"),
        ({"chosen": chat("a", " "), "rejected": chat("a", "c")}, "empty answer"),
        ({"chosen": "Yes.", "rejected": "No."}, "has no prompt"),
    ],
)
def test_a_row_that_is_no_pair_is_named_and_the_others_stay(read, row, reason):
    listing = read([PAIR_FORMS["TRL without a prompt"], row])
    (skipped,) = listing.skipped
    assert len(listing.examples) == 1 and reason in skipped.reason


@pytest.mark.skipif(not hasattr(pyarrow, "json_"), reason="this pyarrow has no type for JSON")
def test_messages_that_parquet_holds_as_json_are_read_as_messages(read, tmp_path):
    row = {"messages": [ASK, calling(CALL), RESULT, REPLY]}
    texts = pyarrow.array([json.dumps(message) for message in row["messages"]], pyarrow.json_())
    messages = pyarrow.ListArray.from_arrays([0, len(texts)], texts)
    pyarrow.parquet.write_table(pyarrow.table({"messages": messages}), tmp_path / "calls.parquet")
    (example,) = read_chats(str(tmp_path / "calls.parquet")).examples
    assert example.turns == read([row]).examples[0].turns and example.has_tools
