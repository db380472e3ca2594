"""Tool calls through the released templates: what trains, what is refused, and how answers are read and scored."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from nbmem import InputError
from nbmem.call_scores import right_arguments, right_calls, right_functions
from nbmem.data.conversations import Conversation, ToolCall, Turn
from nbmem.models.language.answer_reading import AnswerReader
from tests.models.test_language_tokens import REFUSES_SYSTEM, TRIMS, chat, make_tokenizer, shown, tokenize

PROPERTIES = {"city": "string", "zip": "string", "days": "integer", "wet": "boolean", "tags": "array", "at": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in PROPERTIES.items()}}
TOOLS = [{"type": "function", "function": {"name": "get-weather", "description": "Tells it.", "parameters": SCHEMA}}]
ARGUMENTS = {"city": 'Köln, "a(b)": c=d', "zip": "50667", "days": 3, "wet": True, "tags": ["x", 1.5], "at": {"h": None}}
CALL = ToolCall("get-weather", json.dumps(ARGUMENTS, ensure_ascii=False), "call00001")
OTHER_CALL = ToolCall("get-weather", '{"city": "Bonn"}', "call00002")
MARKERS = re.compile(r"</?tool_(?:call|response)>|<\|\w+>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{4,}\]")
# Ministral 3's template writes calls as Mistral Medium 3.5's does.
RELEASED = ["qwen3", "qwen3_5_nothink", "qwen3_5_think", "gemma4_v5", "lfm2_2_5_v4", "mistral_medium_3_5"]
ONE_CALL_AND_NO_TEXT = ["llama3_2", "mistral_7b_v0_3"]


def tokenizer_with(name):
    trl = importlib.util.find_spec("trl")
    if trl is None:
        pytest.skip("needs trl, whose package holds the released templates")
    source = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    tokenizer = make_tokenizer(source)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in sorted(set(MARKERS.findall(source)))])
    return tokenizer


def conversation(*calls, text="", result="18 degrees", reply="It is mild."):
    results = [Turn("tool", result, call_id=call.id) for call in calls]
    turns = [Turn("tools", json.dumps(TOOLS)), Turn("system", "Be brief."), Turn("user", "Rain?")]
    turns += [Turn("assistant", text, True, calls), *results, Turn("assistant", reply, True)]
    return Conversation.of([*turns, Turn("user", "And?"), Turn("assistant", "", True, calls[:1])], "rows", 1)


def as_openai(turn):
    message = {"role": turn.role, "content": turn.text}
    if turn.calls:
        message["tool_calls"] = [{"id": one.id, "type": "function", "function": one.to_dict()} for one in turn.calls]
    if turn.role == "tool":
        message["tool_call_id"] = turn.call_id
    return message


def check_conversation(tokenizer, example, **traits):
    """Each answer follows transformers' own prompt, is what the template writes, and is read back as it was given."""
    template, listing = tokenize(tokenizer, example, max_tokens=20_000, **traits)
    assert not listing.skipped
    turns = example.turns
    spans = [(sequence, span) for sequence in listing.examples for span in sequence.spans]
    answers = [at for at, turn in enumerate(turns) if turn.is_trained]
    for at, (sequence, (start, end)) in zip(answers, spans, strict=True):
        messages = [as_openai(turn) for turn in turns[1 : at + 1]]
        settings = {"tools": TOOLS, "chat_template": template.source, "tokenize": False}
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **settings)
        assert sequence.ids[:start].tolist() == tokenizer(prompt, add_special_tokens=False).input_ids
        trained = tokenizer.decode(sequence.ids[start:end].tolist())
        assert trained in tokenizer.apply_chat_template(messages, **settings) and "18 degrees" not in trained
        stop = template.calls.end_of_calls if turns[at].calls else template.end_of_turn
        assert tokenizer.convert_ids_to_tokens(int(sequence.ids[end - 1])) == stop
        read_back = AnswerReader(template).shown(trained.removesuffix(stop), turns[:at])
        assert right_calls(turns[at].shown, read_back) == (1, 1) and turns[at].text in read_back
    return template


@pytest.mark.parametrize("name", RELEASED + ONE_CALL_AND_NO_TEXT)
def test_calls_train_as_the_released_templates_write_them(name):
    tokenizer = tokenizer_with(name)
    template = check_conversation(tokenizer, conversation(CALL))
    assert template.calls.end_of_calls == ("<|tool_response>" if "gemma" in name else template.end_of_turn)
    if name in RELEASED:
        check_conversation(tokenizer, conversation(CALL, OTHER_CALL, text="I will look."))


@pytest.mark.parametrize("own", ["smollm2", REFUSES_SYSTEM, None])
def test_a_model_without_a_format_can_be_taught_one(own):
    tokenizer = tokenizer_with(own) if own == "smollm2" else make_tokenizer(own)
    template = check_conversation(tokenizer, conversation(CALL, OTHER_CALL, text="I will look."), tool_format="hermes")
    tokenizer.chat_template = template.source  # As its export has it.
    assert check_conversation(tokenizer, conversation(CALL)).source == template.source


@pytest.mark.parametrize("name", ["smollm2", "lfm2", "gemma3"])
def test_a_template_that_drops_calls_is_refused(name):
    with pytest.raises(InputError, match="does not write tool calls") as raised:
        tokenize(tokenizer_with(name), conversation(CALL))
    assert (raised.value.setting, list(raised.value.choices)) == ("tool_format", ["hermes"])


@pytest.mark.parametrize(
    ("name", "ending"), [("glm4moe", "</tool_call><|observation|>"), ("olmo3_instruct", "</function_calls><|im_end|>")]
)
def test_calls_in_an_unknown_syntax_train_and_are_right_if_they_are_the_labels(name, ending):
    example = conversation(CALL)
    template, _ = tokenize(tokenizer_with(name), example, max_tokens=20_000)
    written = template.calls.write("", (CALL,))
    assert written.endswith(ending)
    answer = written.removesuffix(template.calls.end_of_calls)
    read = [AnswerReader(template).shown(one, (), example.turns[3]) for one in (answer, answer.replace("3", "4"))]
    assert [right_calls(example.turns[3].shown, one) for one in read] == [(1, 1), (0, 1)]


def test_a_tokenizer_may_have_a_template_of_its_own_for_tools():
    tokenizer = tokenizer_with("qwen3")
    tokenizer.chat_template = {"default": tokenizer_with("smollm2").chat_template, "tool_use": tokenizer.chat_template}
    check_conversation(tokenizer, conversation(CALL))


@pytest.mark.parametrize(
    ("example", "reason"),
    [(conversation(CALL, OTHER_CALL), "single tool-calls"), (conversation(CALL, text="Well."), "text beside a tool")],
)
def test_a_row_that_the_template_would_change_is_named(example, reason):
    _, listing = tokenize(tokenizer_with("llama3_2"), example, conversation(CALL), max_tokens=20_000)
    assert listing.examples and reason in listing.skipped[0].reason


def test_ids_are_made_for_a_template_that_wants_its_own_kind():
    example = conversation(CALL._replace(id="call_with_a_long_id"))
    assert not tokenize(tokenizer_with("mistral_7b_v0_3"), example, max_tokens=20_000)[1].skipped


@pytest.mark.parametrize("name", ["qwen3", "gemma4_v5", "lfm2_2_5", "mistral_medium_3_5"])
def test_control_tokens_in_a_result_or_an_argument_stay_text(name):
    tokenizer = tokenizer_with(name)

    def control_ids(typed):
        call = CALL._replace(arguments=json.dumps({"city": typed, "tags": [typed]}))
        template, listing = tokenize(tokenizer, conversation(call, result=typed), max_tokens=20_000)
        controls = tokenizer.convert_tokens_to_ids(sorted(template.control_tokens))
        assert "ufdd0" not in listing.examples[-1].decoded()
        return template, [token for token in listing.examples[-1].ids.tolist() if token in controls]

    template, structure = control_ids("plain")
    assert control_ids(" ".join(template.control_tokens))[1] == structure


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3_5_nothink", "Why?\n</think>\n\n<tool_call>"),
        ("gemma4_v5", "<|channel>thought\nWhy?\n<channel|><|tool_call>"),
    ],
)
def test_reasoning_trains_in_the_templates_own_marks(name, expected):
    thought = "<think>\nWhy?\n</think>\n\n"
    example = conversation(CALL, text=thought, reply=f"{thought}It is mild.")
    template, listing = tokenize(tokenizer_with(name), example, max_tokens=20_000)
    preview = listing.examples[0].preview()
    call, reply = [text for text, is_trained in preview.pieces() if is_trained]
    assert call.startswith(expected) and reply.startswith("Why?\n") and preview.text.count("Why?") == 2
    read_back = AnswerReader(template).shown(call.removesuffix(template.calls.end_of_calls), example.turns[:3])
    assert right_calls(example.turns[3].shown, read_back) == (1, 1) and "Why?\n</think>" in read_back


def test_a_template_may_take_reasoning_as_a_part_of_the_content():
    in_parts = (
        "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
        "<|think|>{{ m.content[0].thinking }}<|say|>{{ m.content[1].text }}{% endif %}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    assert shown(in_parts, chat("a", "<think>x</think>b", "c", "d")) == [
        "[user]a<|end|>[assistant]⟦<|think|>x<|say|>b<|end|>⟧[user]c<|end|>[assistant]⟦d<|end|>⟧"
    ]


def test_tools_that_training_never_had_are_not_dropped_from_a_prompt():
    template, _ = tokenize(make_tokenizer(TRIMS), Conversation.of([Turn("user", "a"), Turn("assistant", "b", True)]))
    with pytest.raises(ValueError, match="has tools, which the model's chat template leaves out"):
        template.prompt(conversation(CALL).turns[:3])


# Scores.

LABEL = Turn("assistant", "", calls=(ToolCall("f", '{"a": 2, "b": true}'), ToolCall("g"))).shown
F, G = '{"name": "f", "arguments": {"b": true, "a": 2.0}}', '{"name": "g", "arguments": {}}'


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (f"Let me see.<tool_call>{G}</tool_call><tool_call>{F}</tool_call>", [(1, 1), (1, 1), (2, 2)]),
        (f"<tool_call>{F.replace('true', '1')}</tool_call><tool_call>{G}</tool_call>", [(0, 1), (1, 1), (1, 2)]),
        (f"<tool_call>{F}</tool_call>", [(0, 1), (0, 1), (2, 2)]),
        (f"<tool_call>{F[:-1]}</tool_call><tool_call>{G}</tool_call>", [(0, 1), (0, 1), (0, 2)]),
        (f"{F}\n{G}", [(0, 1), (0, 1), (0, 2)]),
    ],
    ids=["any order", "a wrong argument", "a missing call", "broken JSON", "no tags"],
)
def test_calls_are_scored_by_their_names_and_arguments(output, expected):
    template, _ = tokenize(make_tokenizer(None), conversation(CALL))
    read = AnswerReader(template).shown(output, ())
    assert [score(LABEL, read) for score in (right_calls, right_functions, right_arguments)] == expected


def test_where_the_label_calls_nothing_an_answer_must_not_either():
    assert [right_calls("Hello.", output) for output in ("Hi!", G)] == [(1, 1), (0, 1)]
    assert right_functions("Hello.", G) == (0, 0)


def test_a_run_is_scored_by_its_calls_and_exports_the_format_that_it_learned(tiny, train_here, tmp_path):
    tools = [{"name": "f"}]
    rows = [{"prompt": f"{n}?", "tools": tools, "tool_calls": {"name": "f", "arguments": {"n": n}}} for n in range(8)]
    (tmp_path / "calls.json").write_text(json.dumps(rows))
    base = tmp_path / "base"
    base.mkdir()
    for file in Path(tiny("language").model).iterdir():
        (base / file.name).write_bytes(file.read_bytes().replace(b'_embeddings": 256', b'_embeddings": 512'))
    recipe = tiny("language").replace(model=base, data=tmp_path / "calls.json", steps=1, replay=0)
    with pytest.raises(InputError, match="tool_format=hermes"):
        train_here(recipe)
    run = train_here(recipe.replace(options={"tool_format": "hermes"}))
    assert {"calls", "functions", "arguments"} <= run.after.keys()
    exported = AutoTokenizer.from_pretrained(run.folder / "model")
    written = exported.apply_chat_template([as_openai(turn) for turn in conversation(CALL).turns[2:5]], tokenize=False)
    assert f'<tool_call>\n{{"name": "get-weather", "arguments": {CALL.arguments}}}\n</tool_call>' in written
