"""What a language model sees, and which of it trains. Each template has a trap of some released model's."""

import json

import pytest
from tokenizers import processors

from nbmem import Recipe, cli
from nbmem.data.chats import conversation, read_chats
from nbmem.data.examples import Example, Listing
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language.tokens import Tokens, byte_tokenizer, observe

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|end|>\n{% endfor %}"
ASKS = "{% if add_generation_prompt %}[assistant]{% endif %}"
THINKS = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and loop.last and '<think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def chat(*texts):
    return conversation([(("user", "assistant")[at % 2], text, at % 2 == 1) for at, text in enumerate(texts)], "a", 1)


def screen(template, *examples, max_tokens=200, **observed):
    """The tokenizer adds a BOS, as Llama's does."""
    tokenizer = byte_tokenizer("</s>", "<|end|>", "<s>")
    tokenizer.bos_token, tokenizer.chat_template = "<s>", template
    first = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    tokens = Tokens(tokenizer, max_tokens, observe(examples) | observed)
    return tokens, tokens.preprocess(Listing(list(examples)))


def seen_and_trained(tokens, example):
    return tuple(tokens.tokenizer.decode(ids.tolist()) for ids in (example.ids, example.ids[example.is_trained]))


@pytest.mark.parametrize(
    ("template", "texts", "seen", "trained"),
    [
        ("{{ bos_token }}" + TURNS, ["a", " b "], "<s>[user]a<|end|>\n[assistant]b<|end|>\n", "b<|end|>"),
        (TURNS, ["b", "b", "c", "d"], None, "b<|end|>d<|end|>"),
        (TURNS, ["a", "b<|end|>"], "[user]a<|end|>\n[assistant]b<|end|>\n", "b<|end|>"),
        (TURNS, ["[user]a<|end|>\n[assistant]", "b"], "[user]a<|end|>\n[assistant]b<|end|>", "b<|end|>"),
        (THINKS, ["a", "b"], "[user]a<|end|>[assistant]<think></think>b<|end|>", "b<|end|>"),
        (THINKS, ["a", "<think>x</think>b", "c", "<think>y</think>d"], None, "b<|end|><think>y</think>d<|end|>"),
        (None, ["a", "b"], "<s>### User:\na\n\n### Assistant:\nb</s>\n\n", "b</s>"),
    ],
    ids=["one BOS", "two answers", "ended", "templated", "no reasoning", "reasoning", "no template"],
)
def test_the_answers_and_their_end_of_turn_train(template, texts, seen, trained):
    tokens, listing = screen(template and template + ASKS * (template != THINKS), chat(*texts))
    (example,) = listing.examples
    assert seen_and_trained(tokens, example) == (seen or example.text, trained)
    assert "".join(example.text[start:stop] for start, stop in example.trained) == trained
    if len(texts) == 2:  # A sample's prompt is what stood before the answer in training.
        asked = tokens.prompt_ids(Example("", turns=example.turns[:1]))
        assert asked == example.ids[: example.is_trained.argmax()].tolist()


def test_reasoning_that_the_template_drops_is_counted():
    _, listing = screen(THINKS, chat("a", "<think>x</think>b", "c", "<think>y</think>d"))
    assert listing.notices == ["The chat template leaves out the reasoning of 1 of the answers."]


def test_todays_date_is_that_of_the_runs_first_day():
    _, listing = screen("{{ strftime_now('%d %b %Y') }}" + TURNS + ASKS, chat("a", "b"), date="2020-02-03")
    assert listing.examples[0].text.startswith("03 Feb 2020")


def test_an_answer_is_whole_or_its_loss_is_named():
    tokens, listing = screen(TURNS + ASKS, chat("a", "b" * 30), chat("a", "b", "c", "d" * 30), max_tokens=40)
    (kept,) = listing.examples
    assert seen_and_trained(tokens, kept) == ("[user]a<|end|>\n[assistant]b<|end|>", "b<|end|>")
    assert [one.reason for one in listing.skipped] == [
        "has 51 tokens to the end of its answer: raise max_tokens=40",
        "loses the last 1 of its 2 answers, past max_tokens=40",
    ]


def test_a_conversation_that_the_template_refuses_is_named():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS + ASKS
    _, listing = screen(strict, conversation([("system", "s", False), *chat("a", "b").turns]), chat("a", "b"))
    assert len(listing.examples) == 1 and "No system role" in listing.skipped[0].reason


def test_each_token_of_a_long_text_trains_once(tmp_path):
    (tmp_path / "book.txt").write_text(book := " ".join(map(str, range(2000))))
    tokens, listing = screen(TURNS, *read_chats(str(tmp_path)).examples, max_tokens=64)
    assert "".join(seen_and_trained(tokens, one)[1] for one in listing.examples) == book + "</s>"
    assert max(one.tokens for one in listing.examples) == 64
    assert all(one.ids.tolist().count(tokens.tokenizer.bos_token_id) == 1 for one in listing.examples)


def test_the_released_template_is_applied_once(shared):
    recipe = Recipe("smollm2-135m", data=shared / "data/text/e2e/test.csv")
    family = load_family(recipe)
    examples, tokenizer = Dataset.read(recipe).preprocessed(family).training, family.tokens.tokenizer
    for one in examples:
        messages = [{"role": role, "content": text} for role, text, _ in one.turns]
        assert one.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
        assert seen_and_trained(family.tokens, one)[1] == messages[-1]["content"] + "<|im_end|>"
    assert len(examples) > 50


def test_the_data_command_shows_what_trains_and_what_is_cut(tiny, tmp_path, capsys):
    rows = [{"prompt": "Hi", "answer": "Ho"}, {"prompt": "More", "answer": "o" * 99}]
    (file := tmp_path / "chats.json").write_text(json.dumps(rows))
    assert cli.main(["data", "--model", tiny("language").model, "--data", str(file), "--max-tokens", "64"]) == 0
    shown = capsys.readouterr().out
    assert "<|user|>Hi<|end|>" in shown and "<|assistant|>⟦Ho<|end|>⟧" in shown
    assert "row 2" in shown and "108 tokens to the end of its answer" in shown
