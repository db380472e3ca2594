"""Conversations, prompts with answers and plain text, in the forms that people have them."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from nbmem.data import decoding
from nbmem.data.chats import read_chats
from nbmem.data.conversations import Passage
from nbmem.data.source import DataSource
from nbmem.errors import InputError
from nbmem.settings import as_mapping

PAIRS = [("Name a colour, please.", 'Red; or "blue", maybe.'), ("What is 3 + 4?", "007"), ("Two\nlines", "Café\n\nNA")]
THOUGHT = "<think>\n9 + 9\n</think>\n\nNine."


def said(listing):
    return [tuple(turn.text for turn in example.turns) for example in listing.examples]


def trained(listing):
    return [turn.text for example in listing.examples for turn in example.turns if turn.is_trained]


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def table(header, rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([*header, *rows])
    return text.getvalue()


def chat(*texts):
    return [{"role": "assistant" if at % 2 else "user", "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def read(tmp_path):
    """Write a file and read it. A list of rows is written as JSON Lines."""

    def write_and_read(content, name="rows.jsonl", columns=None, is_legacy=False, **options):
        text = content if isinstance(content, str) else lines(content)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        source = DataSource(str(tmp_path / name), columns=as_mapping(columns), is_legacy=is_legacy)
        return read_chats(source, **options)

    return write_and_read


def question_about(read, *arguments, **options):
    with pytest.raises(InputError) as raised:
        read(*arguments, **options)
    assert raised.value.setting == "columns"
    return raised.value


FORMS = {
    "messages.jsonl": lines({"messages": chat(*pair), "id": 1} for pair in PAIRS),
    "bare-lists.jsonl": lines(chat(*pair) for pair in PAIRS),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]} for q, a in PAIRS], indent=2
    ),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
    "alpaca-with-its-template.jsonl": lines(
        {"instruction": q, "input": "", "output": a, "text": f"### Task\n{q}\n### Reply\n{a}"} for q, a in PAIRS
    ),
    "wrapped.json": json.dumps({"version": 1, "data": [{"question": q, "answer": a} for q, a in PAIRS]}),
    "completion.jsonl": "\n" + lines({"prompt": q, "completion": a} for q, a in PAIRS) + "\n\n",
    "lists.jsonl": lines({"prompt": chat(q), "completion": chat(q, a)[1:]} for q, a in PAIRS),
    "answer-apart.jsonl": lines({"messages": chat(q), "response": a} for q, a in PAIRS),
    "ultrachat.jsonl": lines({"prompt": q, "prompt_id": f"p{len(q)}", "messages": chat(q, a)} for q, a in PAIRS),
    "parts.jsonl": lines({"messages": chat(*([{"type": "text", "text": one}] for one in pair))} for pair in PAIRS),
    "gemini.jsonl": lines(
        {"contents": [{"role": "user", "parts": [{"text": q}]}, {"role": "model", "parts": [{"text": a}]}]}
        for q, a in PAIRS
    ),
    "exchanges.jsonl": lines({"conversation": [{"human": q, "assistant": a}]} for q, a in PAIRS),
    "lists-by-key.jsonl": lines({"conversations": {"from": ["human", "gpt"], "value": pair}} for pair in PAIRS),
    "unnamed-messages.jsonl": lines({"gespräch": chat(*pair)} for pair in PAIRS),
    "nested.jsonl": lines({"data": {"row": {"prompt": q, "response": a}}, "meta": {"by": q[:3]}} for q, a in PAIRS),
    "tagged.jsonl": lines(
        {"question": q, "answer": a, "category": q[:4], "created_at": f"2024-01-0{len(a) % 9}"} for q, a in PAIRS
    ),
    "decomposed.jsonl": lines({"prompt": q, "answer": a.replace("é", "e\u0301")} for q, a in PAIRS),
    "e2e.csv": table([("mr", "ref")]),
    "one-name-known.csv": table([("sql", "question")], [pair[::-1] for pair in PAIRS]),
    "no-header.csv": table([]),
    "reversed.CSV": table([(" ANSWER", "Prompt ")], [pair[::-1] for pair in PAIRS]),
    "semicolons.csv": "\ufeff" + table([("question", "answer")], delimiter=";"),
    "titled.tsv": table([("My questions",), (), ("question", "answer"), ("", "")], delimiter="\t"),
    "pandas.csv": table([("", "mr", "ref")], [(at, *pair) for at, pair in enumerate(PAIRS)]),
    "printed.csv": table([("messages",)], [(str(chat(*pair)),) for pair in PAIRS]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_conversations(read, name):
    listing = read(FORMS[name], name)
    assert (said(listing), listing.skipped) == (PAIRS, [])
    assert trained(listing) == [answer for _, answer in PAIRS]


ANIMALS = "Which purrs?\n\nA. stone\nB. cat"
MEANINGS = {
    "input and system": (
        {"system": "Be brief.", "instruction": "Translate.", "input": "Haus", "output": "House"},
        ("Be brief.", "Translate.\n\nHaus", "House"),
    ),
    "input and context": (
        {"instruction": "Who?", "context": "Ann ran.", "input": "Be short.", "response": "Ann"},
        ("Who?\n\nBe short.\n\nAnn ran.", "Ann"),
    ),
    "instruction and question": (
        {"instruction": "Answer in French.", "question": "Two?", "answer": "Deux"},
        ("Answer in French.\n\nTwo?", "Deux"),
    ),
    "SQuAD": (
        {"title": "Ann", "context": "Ann ran.", "question": "Who?", "answers": {"text": ["Ann"], "answer_start": [0]}},
        ("Who?\n\nAnn ran.", "Ann"),
    ),
    "BoolQ": ({"question": "Ran?", "passage": "Ann ran.", "answer": True}, ("Ran?\n\nAnn ran.", "true")),
    "context beside messages": (
        {"messages": chat("Who?", "Ann"), "context": ["Ann ran.", "Bo sat."]},
        ("Who?\n\nAnn ran.\n\nBo sat.", "Ann"),
    ),
    "context in a message": (
        {"messages": [{"role": "user", "content": "Who?", "context": "Ann ran."}, chat("", "Ann")[1]]},
        ("Who?\n\nAnn ran.", "Ann"),
    ),
    "a nested system prompt": ({"prompt": "Hi", "answer": "Ho", "meta": {"system": "Rhyme."}}, ("Rhyme.", "Hi", "Ho")),
    "two system prompts": (
        {"system": "Rhyme.", "messages": [{"role": "system", "content": "Shout."}, *chat("Hi", "HO")]},
        ("Rhyme.\n\nShout.", "Hi", "HO"),
    ),
    "history": (
        {"instruction": "Colour?", "output": "Yellow.", "history": [["A fruit?", "Lemon."]], "system": "Be brief."},
        ("Be brief.", "A fruit?", "Lemon.", "Colour?", "Yellow."),
    ),
    "choices": ({"question": "Which purrs?", "choices": ["stone", "cat"], "answer": "B"}, (ANIMALS, "B")),
    "labelled choices": (
        {"question": "Which purrs?", "options": ["A. stone", "B. cat"], "answer": "B"},
        (ANIMALS, "B"),
    ),
    "choices by label": (
        {"question": "Which purrs?", "options": {"A": "stone", "B": "cat"}, "answer": "B"},
        (ANIMALS, "B"),
    ),
    "ARC": (
        {"question": "Which purrs?", "choices": {"text": ["stone", "cat"], "label": ["A", "B"]}, "answerKey": "B"},
        (ANIMALS, "B"),
    ),
    "a column for each choice": ({"question": "Which purrs?", "B": "cat", "A": "stone", "answer": "B"}, (ANIMALS, "B")),
    "MMLU": (
        {"question": "Which purrs?", "subject": "pets", "choices": ["stone", "cat"], "answer": 1},
        ("Which purrs?\n\n0. stone\n1. cat", "1"),
    ),
    "choices counted from 1": (
        {"sentence": "_ purrs.", "option1": "stone", "option2": "cat", "answer": "2"},
        ("_ purrs.\n\n1. stone\n2. cat", "2"),
    ),
    "a reasoning column": ({"question": "Half?", "reasoning": "9 + 9", "answer": "Nine."}, ("Half?", THOUGHT)),
    "reasoning in a message": (
        {"messages": [*chat("Half?"), {"role": "assistant", "content": "Nine.", "reasoning_content": "9 + 9"}]},
        ("Half?", THOUGHT),
    ),
    "reasoning as a part": (
        {"messages": chat("Half?", [{"type": "thinking", "thinking": "9 + 9"}, {"type": "text", "text": "Nine."}])},
        ("Half?", THOUGHT),
    ),
    "a class": ({"label": "glad", "text": "What a day!"}, ("What a day!", "glad")),
    "a class with its name": ({"text": "What a day!", "label": 1, "label_text": "glad"}, ("What a day!", "glad")),
    "a text to work on": (
        {"instruction": "Shorten.", "text": "Ann ran.", "output": "Ran"},
        ("Shorten.\n\nAnn ran.", "Ran"),
    ),
    "a switch that is no reasoning": ({"input": "Half?", "reasoning": "off", "output": "Nine."}, ("Half?", "Nine.")),
    "a class that is true or false": ({"text": "Buy now!", "label": False}, ("Buy now!", "false")),
    "a pair of sentences": ({"hypothesis": "It is wet.", "premise": "Rain.", "label": 0}, ("Rain.\n\nIt is wet.", "0")),
    "an object": ({"prompt": "Order", "output": {"ware": "Käse", "n": None}}, ("Order", '{"ware": "Käse", "n": null}')),
    "objects with a type or a role": (
        {"prompt": "Ann", "output": [{"type": "name", "role": "boss", "text": "Ann"}]},
        ("Ann", '[{"type": "name", "role": "boss", "text": "Ann"}]'),
    ),
    "indentation": ({"prompt": "def one():", "completion": "    return 1\n"}, ("def one():", "    return 1\n")),
}


@pytest.mark.parametrize("name", MEANINGS)
def test_whatever_changes_the_meaning_is_used(read, name):
    row, texts = MEANINGS[name]
    listing = read([row, row])
    assert said(listing) == [texts, texts] and trained(listing) == [texts[-1], texts[-1]]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"loss": False},
        {"loss_mask": 0},
        {"lossMask": "0"},
        {"train": False},
        {"mask": 0},
        {"mask": True},
        {"masked": True},
        {"metadata": {"weight": 0.0}},
    ],
    ids=str,
)
def test_an_answer_that_is_marked_not_to_train_stays_as_context(read, flag):
    messages = chat("a", "b", "c", "d", "e")
    messages[1] |= flag
    listing = read([{"messages": messages}])
    assert said(listing) == [("a", "b", "c", "d")] and trained(listing) == ["d"]


@pytest.mark.parametrize("mask", [[0, 0, 0, 1], [False, True]])
def test_a_row_may_flag_each_message_or_each_answer(read, mask):
    assert trained(read([{"messages": chat("a", "b", "c", "d"), "loss_mask": mask}])) == ["d"]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", True, False), ("label", "good", "bad"), ("weight", 1, 0), ("kto_tag", 1, 0)]
)
def test_rows_that_are_marked_as_bad_are_left_out_and_are_no_fault(read, name, good, bad):
    rows = [{"prompt": "Half of 18?", "completion": "Nine.", name: good}, {"prompt": "Of 8?", "completion": "7"}]
    rows[1][name] = bad
    listing = read(rows)
    assert trained(listing) == ["Nine."] and not listing.skipped
    assert any("1 of the rows are marked as bad" in notice for notice in listing.notices)


def test_a_label_of_one_or_zero_is_a_question(read):
    """It marks the good answers in some sets, and the harmful ones in others."""
    rows = [{"prompt": "a", "response": "b", "label": 1}, {"prompt": "c", "response": "d", "label": 0}]
    assert "label=good" in question_about(read, rows).choices
    assert trained(read(rows, columns="label=good")) == ["b"]


def test_named_columns_are_never_taken_by_their_order(read):
    text = table([("antwort", "frage")], [("Paris.", "Wo steht der Eiffelturm?"), ("Rom.", "Wo steht das Kolosseum?")])
    assert "frage=prompt,antwort=answer" in question_about(read, text, "quiz.csv").choices
    assert trained(read(text, "quiz.csv", columns="frage=prompt,antwort=answer")) == ["Paris.", "Rom."]


@pytest.mark.parametrize(
    ("rows", "choice", "first"),
    [
        (
            [{"question": "Who?", "hint": f"Not {name}.", "answer": "Ann"} for name in ("Bo", "Cy")],
            "hint=context",
            ("Who?\n\nNot Bo.", "Ann"),
        ),
        (
            [{"text": text, "stars": stars} for text, stars in (("Fine.", 4), ("Poor.", 2))],
            "text=prompt,stars=answer",
            ("Fine.", "4"),
        ),
        (
            [{"translation": {"de": de, "en": en}} for de, en in (("Haus", "house"), ("Baum", "tree"))],
            "translation.en=prompt,translation.de=answer",
            ("house", "Haus"),
        ),
        (
            [{"messages": [*chat("Half?"), {"role": "assistant", "content": "9", "plan": "Let me add it up twice."}]}],
            "messages.plan=reasoning",
            ("Half?", "<think>\nLet me add it up twice.\n</think>\n\n9"),
        ),
        (
            [{"input": "house", "language": code, "output": word} for code, word in (("de", "Haus"), ("fr", "maison"))],
            "language=context",
            ("house\n\nde", "Haus"),
        ),
    ],
    ids=["a column", "beside a text", "a direction", "a message's key", "a tag that decides the answer"],
)
def test_what_is_unknown_and_varies_is_a_question_whose_choices_work(read, rows, choice, first):
    choices = question_about(read, rows).choices
    assert choice in choices and said(read(rows, columns=choice))[0] == first
    assert all(read(rows, columns=other).examples for other in choices)


def test_a_messages_key_that_first_appears_late_is_a_question_too(read):
    rows = [{"messages": chat(f"{number}?", "Yes.")} for number in range(1500)]
    rows[-1]["messages"][-1]["plan"] = "Let me add it up twice."
    assert "messages.plan=reasoning" in question_about(read, rows).choices


def two_rows(first, second):
    return [{"prompt": "Who?", "answer": "Ann"} | first, {"prompt": "When?", "answer": "Now"} | second]


TELLING_METADATA = {
    "retrieved": ("It was Ann who ran home.", "The bus is leaving just now."),
    "input": ("Haus", "Baum"),
    "hits": ([{"text": "It was Ann who ran home."}], [{"text": "The bus is leaving just now."}]),
    "screenshot": ("a.png", "b.png"),
    "use_for_training": (True, False),
    "isBad": (0, 1),
    "review": ("fine", "rejected"),
    "reward": (0.9, -0.4),
}


@pytest.mark.parametrize("key", TELLING_METADATA)
@pytest.mark.parametrize("place", ["a row", "a JSON cell", "a message"])
def test_metadata_that_may_change_the_meaning_is_a_question(read, key, place):
    first, second = ({key: value} for value in TELLING_METADATA[key])
    if place == "a row":
        rows = two_rows({"metadata": first}, {"metadata": second})
    elif place == "a JSON cell":
        rows = two_rows({"metadata": json.dumps(first)}, {"metadata": json.dumps(second)})
    else:
        rows = [{"messages": chat("Who?", "Ann")}, {"messages": chat("When?", "Now")}]
        rows[0]["messages"][1]["metadata"] = first
        rows[1]["messages"][1]["metadata"] = second
    ignoring = next(iter(question_about(read, rows).choices))
    assert "metadata" in ignoring
    assert said(read(rows, columns=ignoring)) == [("Who?", "Ann"), ("When?", "Now")]


def test_a_key_in_metadata_can_be_given_a_role(read):
    rows = two_rows({"meta": {"verified": True, "input": "Haus"}}, {"meta": {"verified": False, "input": "Baum"}})
    assert said(read(rows, columns="meta.verified=good,meta.input=context")) == [("Who?\n\nHaus", "Ann")]
    messages = chat("a", "b", "c", "d")
    messages[1]["meta"] = {"is_correct": False}
    assert trained(read([{"messages": messages}], columns="messages.meta.is_correct=good")) == ["d"]


def test_provenance_in_metadata_is_no_question(read):
    def provenance(at):
        return {
            "id": f"q{at}",
            "source": f"The big book of questions, part {at}",
            "page_title": f"What we know about the number {at}",
            "source_file": f"scan{at}.png",
            "url": f"https://example.org/{at}.png",
            "created_at": f"2024-01-0{at + 1}",
            "is_synthetic": bool(at),
            "tokens": 40 + at,
            "shard": "ab"[at],
        }

    assert trained(read(two_rows({"metadata": provenance(0)}, {"metadata": provenance(1)}))) == ["Ann", "Now"]
    messages = [message | {"metadata": provenance(at)} for at, message in enumerate(chat("Who?", "Ann"))]
    assert trained(read([{"messages": messages}])) == ["Ann"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("corrected_version", ["He goes.", "We go."]), ("yes_no", ["yes", "no"]), ("label_id", [3, 1]), ("a=b", "xy")],
)
def test_content_is_a_question_whatever_its_name_looks_like(read, name, values):
    rows = [{"text": text, name: value} for text, value in zip(["He go.", "We goes."], values, strict=True)]
    as_pairs = list(question_about(read, rows).choices)[-1]
    assert trained(read(rows, columns=as_pairs)) == [str(value) for value in values]


def test_the_number_of_an_answer_beside_that_answer_is_no_question(read):
    assert trained(read(two_rows({"answer_index": 3}, {"answer_index": 1}))) == ["Ann", "Now"]


def test_an_option_and_columns_cannot_give_one_role_to_two_columns(read):
    rows = [{"en": "house", "de": "Haus", "fr": "maison"}]
    question = question_about(read, rows, columns="de=answer", prompt_column="en", answer_column="fr")
    assert "the role answer: fr and de" in str(question)


def test_reasoning_is_kept_beside_an_answer_that_mentions_its_tag(read):
    rows = [{"question": "How?", "reasoning": "Easy.", "answer": "With `</think>`."}]
    assert trained(read(rows)) == ["<think>\nEasy.\n</think>\n\nWith `</think>`."]


def test_the_two_options_choose_among_columns(read):
    text = table([("English", "German", "French")], [("house", "Haus", "maison"), ("tree", "Baum", "arbre")])
    assert "English, German, French" in str(question_about(read, text, "a.csv"))
    assert said(read(text, "a.csv", prompt_column="french", answer_column="English"))[0] == ("maison", "house")
    with pytest.raises(InputError, match="no column Dutch for `answer_column`"):
        read(text, "a.csv", prompt_column="French", answer_column="Dutch")


@pytest.mark.parametrize(
    ("row", "form"),
    [
        ({"prompt": "Hi", "chosen": "Ho", "rejected": "No", "images": ["cat.png"]}, "pictures"),
        ({"messages": chat("What is this?", "A cat."), "images": ["cat.png"]}, "pictures"),
        ({"messages": chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "A cat.")}, "a picture"),
        ({"role": "user", "content": "Hi"}, "one message in each row"),
    ],
)
def test_a_form_that_cannot_train_is_refused_by_name(read, row, form):
    with pytest.raises(InputError, match=form):
        read([row, row])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (json.dumps({"messages": chat("a", " ")}), "empty answer"),
        (json.dumps({"messages": chat("a")}), "no answer"),
        (json.dumps({"messages": [*chat("a"), {"role": "narrator", "content": "b"}]}), "a message from 'narrator'"),
        (json.dumps({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0.5}]}), "weight is 0.5"),
        (json.dumps({"messages": chat([{"type": "image_url"}], "b")}), "'image_url'"),
        ('{"messages": [', "JSON"),
    ],
)
def test_a_bad_row_is_named_and_the_others_stay(read, row, reason):
    listing = read(FORMS["messages.jsonl"] + row)
    (skipped,) = listing.skipped
    assert said(listing) == PAIRS and reason in skipped.reason and "row 4" in skipped.file


def test_rows_that_belong_together_share_a_group(read):
    rows = [
        {"conversation_id": "x", "prompt": "Hi", "response": "Hello"},
        {"conversation_id": "x", "prompt": "Late?", "response": "No"},
        {"conversation_id": "y", "prompt": "Hi", "response": "Hey"},
        {"conversation_id": "z", "prompt": "Bye", "response": "Bye"},
    ]
    first, continued, same_prompt, other = (example.group for example in read(rows).examples)
    assert first == continued == same_prompt != other
    short, long = read([{"messages": chat("a", "b")}, {"messages": chat("a", "b", "c", "d")}]).examples
    assert list(long.contained_identities()) == [short.identity]


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        ([{"b": "Paris.", "z": "Where?"}, {"b": "Rome.", "z": "And?"}], ("Paris.", "Where?")),
        ([{"question": "Which?", "choices": [str(n), "x"], "answer": "A"} for n in range(2)], ("Which?", "A")),
    ],
)
def test_a_run_of_the_first_release_keeps_the_columns_that_it_had(read, rows, first):
    assert said(read(rows, is_legacy=True))[0] == first


def test_a_folder_of_parquet_keeps_its_test_split_and_its_readme_out(tmp_path):
    (tmp_path / "data").mkdir()
    for split, pairs in (("train", PAIRS), ("test", [("held", "out")])):
        rows = pyarrow.Table.from_pylist([{"messages": chat(*pair)} for pair in pairs])
        pyarrow.parquet.write_table(rows, tmp_path / f"data/{split}-00000-of-00001.parquet")
    (tmp_path / "README.md").write_text("About the data.")
    listing = read_chats(str(tmp_path))
    assert said(listing) == PAIRS and not listing.skipped
    assert all(any(name in notice for notice in listing.notices) for name in ("README.md", "test-00000"))


@pytest.mark.slow
def test_a_saved_dataset(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list([{"messages": chat(*pair)} for pair in PAIRS])
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "saved")
    assert said(read_chats(str(tmp_path / "saved"))) == PAIRS


def test_plain_text_keeps_every_character_wherever_its_blocks_end(tmp_path, monkeypatch):
    book = "".join(f"Line {number} of the book.\n" for number in range(2000)).strip()
    (tmp_path / "book.txt").write_text(book)
    (tmp_path / "notes.MD").write_text("# Notes")
    passages = read_chats(str(tmp_path)).examples
    assert len(passages) > 20 and all(isinstance(passage, Passage) for passage in passages)
    assert "".join(passage.text for passage in passages) == book + "# Notes"
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1001)
    assert read_chats(str(tmp_path)).examples == passages


def test_a_corpus_with_its_sources_is_plain_text(read):
    rows = [{"text": f"Page {n}.", "source": f"site{n}", "meta": {"category": f"c{n}"}} for n in range(3)]
    listing = read([*rows, {"text": ""}])
    assert [passage.text for passage in listing.examples] == ["Page 0.", "Page 1.", "Page 2."] and not listing.skipped


@pytest.mark.parametrize(
    ("name", "prompt", "answer"), [("e2e/train.csv", "mr", "ref"), ("gsm8k/train.jsonl", "question", "answer")]
)
def test_real_data_is_read_whole(shared, name, prompt, answer):
    file = shared / "data/text" / name
    with file.open(encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream) if file.suffix == ".csv" else map(json.loads, stream))
    assert rows and said(read_chats(str(file))) == [(row[prompt], row[answer]) for row in rows]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Ticket #,What the tenant said to us,Trade", "{id},Tap {id} keeps dripping.,Trade {id}"),
        ("Timestamp,What the tenant said to us,Trade", "1/{day}/2024 9:30:00 AM,Tap {id} keeps dripping.,Trade {id}"),
        ("What the tenant said to us,Trade", "Tap {id} keeps dripping.,{trade}"),
    ],
)
def test_a_header_of_long_names_is_told_by_the_cells_under_it(read, header, row):
    rows = [row.format(id=1001 + at, day=1 + at, trade=("Pipes", "Wires")[at % 2]) for at in range(8)]
    with pytest.raises(InputError, match=r"it has .*What the tenant said to us, Trade"):
        read("\n".join([header, *rows]), "a.csv")
    last = header.count(",") + 1
    without_header = read("\n".join(rows), "b.csv", f"column {last - 1}=prompt,column {last}=answer,*=ignore")
    assert len(without_header.examples) == 8


@pytest.mark.parametrize(
    ("answers", "meant"),
    [
        (6 * ["Heating"] + ["heating", "Heating ", "Pipes"], 8 * ["Heating"] + ["Pipes"]),
        (6 * ["US", "us"], 6 * ["US", "us"]),
        ([*"aaabcdef", "A"], [*"aaabcdef", "A"]),
    ],
)
def test_a_slip_in_the_spelling_of_a_class_is_that_class(read, answers, meant):
    listing = read([{"prompt": f"Case {at}", "answer": answer} for at, answer in enumerate(answers)])
    assert [example.turns[-1].text for example in listing.examples] == meant
    assert ("'heating' as 'Heating'" in str(listing.notices)) == (answers != meant)


def test_a_column_of_sentences_is_offered_first_as_the_prompt(read):
    rows = [f"ann{at}@example.org,The tap {at} drips,Trade{at % 2}" for at in range(6)]
    with pytest.raises(InputError) as raised:
        read("\n".join(["Sender,Trouble,Trade", *rows]), "a.csv")
    assert list(raised.value.choices)[:2] == ["Trouble=prompt,Sender=answer", "Trouble=prompt,Trade=answer"]
