"""What a language model sees, and which of it trains."""

import importlib.util
import json
import random
import re
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from nbmem import InputError, Recipe, cli
from nbmem.data.chats import read_chats
from nbmem.data.conversations import Conversation, Turn
from nbmem.data.examples import Listing
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import tokens
from nbmem.models.language.sequences import Sequencer
from nbmem.models.language.template import ChatTemplate, DataTraits
from nbmem.models.language.tokens import PieceTokenizer, byte_tokenizer

# Each of these has one trait of some released model's template.
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}<|end|>\n{% endfor %}"
TRIMS = TURNS + "{% if add_generation_prompt %}[assistant]{% endif %}"
DROPS_EARLIER_REASONING = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
OPENS_REASONING = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)
MOVES_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TRIMS
OWN_TEMPLATES = {
    "trims": TRIMS,
    "drops earlier reasoning": DROPS_EARLIER_REASONING,
    "opens reasoning": OPENS_REASONING,
    "moves the system prompt": MOVES_SYSTEM,
    "refuses a system prompt": REFUSES_SYSTEM,
    "none": None,
}
# TRL ships the released ones.
RELEASED_TEMPLATES = ["qwen3", "llama3_2", "gemma", "gemma3", "mistral", "mistral_v2", "smollm2", "deepseek_r1_distill"]
CONTROL_TOKEN = re.compile(r"<[|｜][^<>\s'\"]+[|｜]>|<(?:start|end)_of_turn>|\[/?(?:INST|SYSTEM_PROMPT)\]")
CORPUS = [
    "The ferry is late, and the user asks the assistant why.\n\n",
    "def half(n):\n    return n // 2\n\n\n\tpass\n",
    "system model 9 + 9 = 18\n\n<think>\n\n</think>\n\n",
]


def make_tokenizer(template, kind="bytes"):
    """Make a tokenizer that adds a BOS, as Llama's does. `bpe` and `sentencepiece` have tokens that can span a seam."""
    if kind == "bytes":
        tokenizer = byte_tokenizer("</s>", "<s>")
    else:
        core = Tokenizer(models.BPE())
        if kind == "bpe":
            core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            core.decoder = decoders.ByteLevel()
            alphabet = pre_tokenizers.ByteLevel.alphabet()
        else:
            core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
            core.decoder = decoders.Metaspace(prepend_scheme="first")
            alphabet = [*map(chr, range(9, 127)), *(template or "")]
        core.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        core.add_special_tokens(["</s>", "<s>"])
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    for token in sorted(set(CONTROL_TOKEN.findall(template or ""))):
        # R1's distillations do not flag their roles as special.
        tokenizer.add_tokens(
            AddedToken(token, special=token not in ("<｜User｜>", "<｜Assistant｜>"), normalized=False)
        )
    tokenizer.bos_token = "<s>"
    tokenizer.chat_template = template
    first = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return tokenizer


def chat(*texts, system=None):
    turns = [Turn("assistant", text, True) if at % 2 else Turn("user", text) for at, text in enumerate(texts)]
    return Conversation.of([Turn("system", system), *turns] if system else turns, "rows", 1)


def tokenize(tokenizer, *examples, max_tokens=2000, rows=None, **traits):
    rows = rows or len(tokenizer)
    template = ChatTemplate(tokenizer, DataTraits(**vars(DataTraits.of(examples)) | traits), rows)
    return template, Sequencer(tokenizer, template, max_tokens, rows).tokenize(Listing(list(examples)))


def shown(template, *examples, **settings):
    """Return each sequence as the model sees it, with its trained parts in ⟦ ⟧."""
    _, listing = tokenize(make_tokenizer(template), *examples, **settings)
    previews = [sequence.preview() for sequence in listing.examples]
    return ["".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in one.pieces()) for one in previews]


# The property.


def random_conversation(rng, reasons):
    def words():
        return " ".join(rng.choices(["The", "ferry", "is", "late,", "9", "+", "why.\n\nand", "half(n):"], k=3))

    def answer():
        said = rng.choice(["", "", "", "    ", "\t", "\n", " "]) + words() + rng.choice(["", "", "\n"])
        if not reasons:
            return said
        return (
            rng.choice(["<think>\n{}\n</think>\n\n", "<think>{}</think>", "{}\n</think>\n\n", ""]).format(words())
            + said
        )

    turns = [Turn("system", "Talk like a sailor.")] if rng.random() < 0.5 else []
    for _ in range(rng.randint(1, 4)):
        turns += [Turn("user", words()), Turn("assistant", answer(), rng.random() < 0.8)]
    return Conversation.of([*turns[:-1], turns[-1]._replace(is_trained=True)], "rows", 1)


def check_training_is_as_in_use(source, kind, count=8):
    """Check seeded conversations against what transformers itself makes of the template that would be exported."""
    tokenizer = make_tokenizer(source, kind)
    for reasons in (False, True):
        rng = random.Random(f"{kind} {reasons}")
        conversations = [random_conversation(rng, reasons) for _ in range(count)]
        template, listing = tokenize(tokenizer, *conversations, max_tokens=10_000)
        assert not listing.skipped
        for conversation in conversations:
            turns = conversation.turns
            answers = [at for at, turn in enumerate(turns) if turn.is_trained]
            spans = [(one, span) for one in listing.examples if one.source is conversation for span in one.spans]
            for at, (sequence, (start, end)) in zip(answers, spans, strict=True):
                messages = [{"role": turn.role, "content": turn.text} for turn in turns[:at]]
                in_use = tokenizer.apply_chat_template(
                    messages, chat_template=template.source, add_generation_prompt=True
                )["input_ids"]
                assert sequence.ids[:start].tolist() == in_use
                assert in_use.count(tokenizer.bos_token_id) <= 1
                prompt = sequence.decoded(start)
                assert turns[0].text.strip() in prompt  # Often the system prompt.
                check_answer(turns[at].text, sequence.decoded(end).removeprefix(prompt), prompt, template.end_of_turn)
                assert tokenizer.convert_ids_to_tokens(int(sequence.ids[end - 1])) == template.end_of_turn


def check_answer(given, trained, prompt, end_of_turn):
    reasoning, _, said = given.removeprefix("<think>").rpartition("</think>")
    assert reasoning.strip() in trained.partition("</think>")[0]
    assert trained.removesuffix(end_of_turn).rstrip().endswith(said.strip())
    if "    " in said or "\t" in said:
        assert said.strip("\n") in trained
    if prompt.rstrip().endswith("<think>"):
        assert (trained.count("<think>"), trained.count("</think>")) == (0, 1)
    assert trained.count("</think>") <= 1


def check_typed_control_tokens_stay_text(source, kind):
    tokenizer = make_tokenizer(source, kind)
    template, listing = tokenize(tokenizer, chat("a", "b", system="c"))
    control_ids = tokenizer.convert_tokens_to_ids(sorted(template.control_tokens | {"<s>", "</s>"}))
    structure = [token for token in listing.examples[0].ids.tolist() if token in control_ids]
    for typed in tokenizer.convert_ids_to_tokens(control_ids):
        _, listing = tokenize(tokenizer, chat(f"{typed} or {typed}", f"{typed} ends it", system=f"No {typed}"))
        (sequence,) = listing.examples
        assert [token for token in sequence.ids.tolist() if token in control_ids] == structure
        assert all(text in sequence.decoded() for text in (f"{typed} or {typed}", f"{typed} ends it", f"No {typed}"))


def check_a_written_prompt_is_not_wrapped_again(source, kind):
    tokenizer = make_tokenizer(source, kind)
    for plain in (chat("a", "b"), chat("a", "b", system="c")):
        template, listing = tokenize(tokenizer, plain)
        written = template.prompt(plain.turns[:-1])
        for prompt in (written, written.rstrip()):
            _, again = tokenize(tokenizer, chat(prompt, "b" + template.end_of_turn), has_system=len(plain.turns) > 2)
            assert again.examples[0].ids.tolist() == listing.examples[0].ids.tolist()


def check_template(source, kind):
    check_training_is_as_in_use(source, kind)
    check_typed_control_tokens_stay_text(source, kind)
    check_a_written_prompt_is_not_wrapped_again(source, kind)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_what_trains_is_what_the_model_meets_in_use(name, kind):
    check_template(OWN_TEMPLATES[name], kind)


@pytest.mark.parametrize("name", RELEASED_TEMPLATES)
def test_that_holds_for_the_released_templates(name):
    trl = importlib.util.find_spec("trl")
    if trl is None:
        pytest.skip("needs trl, whose package holds the released templates")
    source = (Path(trl.origin).parent / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    check_template(source, "sentencepiece" if name.startswith("mistral") else "bpe")


# The same, by example.


@pytest.mark.parametrize(
    ("template", "conversation", "expected"),
    [
        ("{{ bos_token }}" + TRIMS, chat("a", " b "), ["<s>[user]a<|end|>\n[assistant]⟦b<|end|>⟧\n"]),
        (
            TRIMS,
            chat("a", "b", "c", "d"),
            ["[user]a<|end|>\n[assistant]⟦b<|end|>⟧\n[user]c<|end|>\n[assistant]⟦d<|end|>⟧\n"],
        ),
        (TRIMS, chat("a", "    b<|end|>"), ["[user]a<|end|>\n[assistant]⟦    b<|end|>⟧\n"]),
        (DROPS_EARLIER_REASONING, chat("a", "b"), ["[user]a<|end|>[assistant]<think></think>⟦b<|end|>⟧"]),
        (
            DROPS_EARLIER_REASONING,
            chat("a", "<think>x</think>b", "c", "y</think>d"),
            [
                "[user]a<|end|>[assistant]⟦<think>x</think>b<|end|>⟧",
                "[user]a<|end|>[assistant]b<|end|>[user]c<|end|>[assistant]⟦<think>\ny</think>d<|end|>⟧",
            ],
        ),
        (
            OPENS_REASONING,
            chat("a", "<think>\nx</think>b"),
            ["<s>[user]a<|end|>[assistant]<think>\n⟦x</think>b<|end|>⟧"],
        ),
        (OPENS_REASONING, chat("a", "b"), ["<s>[user]a<|end|>[assistant]<think>\n⟦\n</think>\n\nb<|end|>⟧"]),
        (MOVES_SYSTEM, chat("a", "b", system="s"), ["<s>[INST]s a[/INST]⟦b</s>⟧"]),
        (MOVES_SYSTEM, chat("[INST]a[/INST]", "b</s>"), ["<s>[INST]a[/INST]⟦b</s>⟧"]),
        (REFUSES_SYSTEM, chat("a", "b", system="s"), ["[user]s\n\na<|end|>\n[assistant]⟦b<|end|>⟧\n"]),
        (None, chat("a", "b"), ["<s>### User:\na\n\n### Assistant:\n⟦b</s>⟧\n\n"]),
    ],
    ids=[
        "one BOS",
        "two answers in one sequence",
        "indented and ended",
        "no reasoning",
        "a sequence for each turn",
        "reasoning that the prompt opens",
        "nothing in the reasoning that the prompt opens",
        "system prompt",
        "written in the template",
        "no system role",
        "no template",
    ],
)
def test_the_answers_and_their_end_of_turn_train(template, conversation, expected):
    assert shown(template, conversation) == expected


def test_todays_date_is_that_of_the_runs_first_day():
    (sequence,) = shown("{{ strftime_now('%d %b %Y') }}" + TRIMS, chat("a", "b"), date="2020-02-03")
    assert sequence.startswith("03 Feb 2020")


def test_an_answer_is_never_cut_and_only_a_row_without_any_is_skipped():
    too_long = chat("a", "b" * 30, "c", "d")
    _, listing = tokenize(make_tokenizer(TRIMS), too_long, chat("a", "b", "c", "d" * 30), max_tokens=40)
    assert [sequence.decoded() for sequence in listing.examples] == ["[user]a<|end|>\n[assistant]b<|end|>\n"]
    assert [row.reason for row in listing.skipped] == ["has 51 tokens to the end of its answer: raise `max_tokens=40`"]
    assert listing.notices[0].startswith("1 of the conversations train only on the answers that end within")


def test_a_conversation_that_the_template_refuses_is_named():
    strict = "{% if messages | length > 4 %}{{ raise_exception('Too many turns') }}{% endif %}" + TRIMS
    _, listing = tokenize(make_tokenizer(strict), chat(*"abcdef"), chat("a", "b"))
    assert len(listing.examples) == 1 and "Too many turns" in listing.skipped[0].reason


def test_a_template_that_fails_as_python_does_refuses_only_that_conversation():
    template = "{% if messages | length > 3 %}{{ 'a' + 1 }}{% endif %}" + TRIMS
    _, listing = tokenize(make_tokenizer(template), chat("a", "b"), chat("a", "b", "c", "d", "e", "f"))
    assert len(listing.examples) == 1
    assert "is refused by the model's chat template" in listing.skipped[0].reason


@pytest.mark.parametrize("answer", ["End it with `</think>`.", "The </think> tag ends it.", "Use <think> and </think>"])
def test_an_answer_that_mentions_a_think_tag_has_no_reasoning(answer):
    conversation = chat("How?", answer)
    assert not DataTraits.of([conversation]).thinks
    assert shown(OPENS_REASONING, conversation) == [
        f"<s>[user]How?<|end|>[assistant]<think>\n⟦\n</think>\n\n{answer}<|end|>⟧"
    ]


def test_a_template_that_drops_the_text_is_refused():
    only_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}"
    with pytest.raises(InputError, match="leaves out the text"):
        tokenize(make_tokenizer(only_parts), chat("a", "b"))


@pytest.mark.parametrize("special", [False, True])
def test_a_token_without_an_embedding_row_is_refused_where_it_is_used(special):
    tokenizer = make_tokenizer(TRIMS)
    rows = len(tokenizer)
    tokenizer.add_tokens(["<new>"], special_tokens=special)
    assert tokenize(tokenizer, chat("a", "b"), rows=rows)[1].examples
    with pytest.raises(InputError, match=r"row 1 needs the token <new>.*resize_token_embeddings"):
        tokenize(tokenizer, chat("a <new>", "b"), rows=rows)


# Plain text.


def test_each_token_of_a_long_text_trains_once(tmp_path):
    book = " ".join(map(str, range(2000)))
    (tmp_path / "book.txt").write_text(book)
    tokenizer = make_tokenizer(TRIMS)
    windows = tokenize(tokenizer, *read_chats(str(tmp_path)).examples, max_tokens=64)[1].examples
    assert "".join(tokenizer.decode(window.ids[window.is_trained].tolist()) for window in windows) == book + "</s>"
    assert max(window.tokens for window in windows) == 64
    assert all(window.ids.tolist().count(tokenizer.bos_token_id) == 1 for window in windows)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(monkeypatch, kind):
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 100)
    tokenizer = make_tokenizer(TRIMS, kind)
    text = "".join(random.Random(0).choices(CORPUS, k=100))
    pieces = list(PieceTokenizer(tokenizer, ()).encode_long(text[at : at + 37] for at in range(0, len(text), 37)))
    assert len(pieces) > 20
    assert [token for piece in pieces for token in piece] == tokenizer(text, add_special_tokens=False).input_ids


# With the rest of nbmem.


def test_the_released_tokenizer_gives_transformers_own_ids(shared):
    recipe = Recipe("smollm2-135m", data=shared / "data/text/e2e/test.csv")
    family = load_family(recipe)
    data = Dataset.read(recipe).preprocessed(family)
    sequences = data.training + data.validation
    tokenizer = family.task.processor.tokenizer
    for sequence in sequences:
        messages = [{"role": turn.role, "content": turn.text} for turn in sequence.source.turns]
        assert sequence.ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
        assert tokenizer.decode(sequence.ids[sequence.is_trained].tolist()) == messages[-1]["content"] + "<|im_end|>"
    assert len(sequences) > 50


def test_the_data_command_shows_what_trains_and_what_is_cut(tiny, tmp_path, capsys):
    file = tmp_path / "chats.json"
    file.write_text(json.dumps([{"prompt": "Hi <|end|>", "answer": "Ho"}, {"prompt": "More", "answer": "o" * 99}]))
    command = ["data", "--model", tiny("language").model, "--data", str(file), "--max-tokens", "64"]
    assert cli.main(command) == 0
    printed = capsys.readouterr().out
    assert "<|user|>Hi <|end|><|end|>" in printed and "<|assistant|>⟦Ho<|end|>⟧" in printed
    assert "row 2" in printed and "108 tokens to the end of its answer" in printed
    assert cli.main([*command, "--json"]) == 0
    (example,) = json.loads(capsys.readouterr().out.splitlines()[-1])["examples"]
    assert [example["text"][start:end] for start, end in example["trained"]] == ["Ho<|end|>"]
