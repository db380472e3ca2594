"""Conversations about pictures, in the layouts that users have."""

import base64
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from nbmem.data.chats import read_chats
from nbmem.data.examples import Example
from nbmem.data.picture_chats import PictureOptions, read_picture_chats
from nbmem.data.picture_tables import DEFAULT_QUESTION
from nbmem.data.split import hold_out
from nbmem.errors import InputError

COLOURS = "red", "green", "blue"
QUESTION = "Which colour?"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/images").mkdir(parents=True)
    for colour in COLOURS:
        Image.new("RGB", (12, 8), colour).save(tmp_path / f"data/images/{colour}.png")
    return tmp_path / "data"


def read(path, **options):
    return read_picture_chats(str(path), PictureOptions(**options))


def said(listing):
    """Return each conversation's turns, with the colour of each picture in place of its file."""

    def colour(file):
        return COLOURS[max(range(3), key=Image.open(file).getpixel((0, 0)).__getitem__)]

    return [[(turn.text, *map(colour, turn.pictures)) for turn in one.turns] for one in listing.examples]


def write_rows(folder, rows, name="train.jsonl"):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / name)
    else:
        (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / name


def chat(asked, answer):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def text(said):
    return {"type": "text", "text": said}


def data_uri(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


# Each makes a row from a picture's name, its bytes and its answer.
LAYOUTS = {
    "metadata.jsonl": lambda name, _, answer: {"file_name": name, "question": QUESTION, "answer": answer},
    "trl.jsonl": lambda name, _, answer: {
        "images": [name],
        "messages": chat([{"type": "image"}, text(QUESTION)], [text(answer)]),
    },
    "trl-completion.jsonl": lambda name, _, answer: {
        "image": name,
        "prompt": chat(QUESTION, "")[:1],
        "completion": chat("", answer)[1:],
    },
    "trl.parquet": lambda _, content, answer: {
        "images": [{"bytes": content, "path": None}],
        "messages": chat([{"type": "image", "text": None}, text(QUESTION)], [text(answer)]),
    },
    "hub.parquet": lambda _, content, answer: {
        "image": {"bytes": content, "path": "gone.png"},
        "file_name": "gone.png",
        "question": QUESTION,
        "answer": answer,
    },
    "cauldron.parquet": lambda _, content, answer: {
        "images": [{"bytes": content, "path": None}],
        "texts": [{"user": QUESTION, "assistant": answer, "source": "colours"}],
    },
    "llama-factory.json": lambda name, _, answer: {"messages": chat(f"<image>{QUESTION}", answer), "images": [name]},
    "llava.json": lambda name, _, answer: {
        "id": name,
        "image": name.removeprefix("images/"),
        "conversations": [{"from": "human", "value": f"<image>\n{QUESTION}"}, {"from": "gpt", "value": answer}],
    },
    "unsloth.jsonl": lambda name, _, answer: {
        "messages": chat([{"type": "image", "image": name}, text(QUESTION)], [text(answer)])
    },
    "openai.jsonl": lambda _, content, answer: {
        "messages": chat([{"type": "image_url", "image_url": {"url": data_uri(content)}}, text(QUESTION)], answer)
    },
    "ollama.jsonl": lambda _, content, answer: {
        "messages": [
            {"role": "user", "content": QUESTION, "images": [base64.b64encode(content).decode()]},
            {"role": "assistant", "content": answer},
        ]
    },
    "windows.jsonl": lambda name, _, answer: {
        "Foto": "C:\\Users\\me\\" + name.replace("/", "\\").upper(),
        "instruction": QUESTION,
        "output": answer,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_conversations(folder, layout):
    names = [f"images/{colour}.png" for colour in COLOURS]
    rows = [LAYOUTS[layout](name, (folder / name).read_bytes(), one) for name, one in zip(names, COLOURS, strict=True)]
    write_rows(folder, rows, layout)
    listing = read(folder)
    assert listing.skipped == []
    assert said(listing) == [[(f"<image>{QUESTION}", colour), (colour,)] for colour in COLOURS]
    assert listing.examples[0].sizes == ((8, 12),)
    assert Example.from_dict(json.loads(json.dumps(listing.examples[0].to_dict()))) == listing.examples[0]


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("metadata.csv", "file_name,text\nimages/red.png,a\nimages/blue.png,b\n"),
        ("metadata.csv", "\ufeffFile Name;Caption\r\nred.png;a\r\nblue.png;b\r\n"),
        ("label.txt", "images/red.png\ta\nimages/blue.png\tb\n"),
    ],
)
def test_a_table_without_questions_is_asked_the_prompt(folder, name, table):
    (folder / name).write_text(table)
    assert said(read(folder, prompt="Read.")) == [[("<image>Read.", "red"), ("a",)], [("<image>Read.", "blue"), ("b",)]]
    listing = read(folder)
    assert listing.examples[0].turns[0].text == f"<image>{DEFAULT_QUESTION}"
    assert any("Set `prompt`" in notice for notice in listing.notices)


def test_a_saved_dataset_gives_its_pictures(folder, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = {"images": [[str(folder / f"images/{one}.png")] for one in COLOURS], "answer": COLOURS}
    dataset = datasets.Dataset.from_dict(rows).cast_column("images", datasets.List(datasets.Image()))
    dataset.save_to_disk(tmp_path / "saved")
    assert said(read(tmp_path / "saved", prompt="?")) == [[("<image>?", one), (one,)] for one in COLOURS]


def test_an_object_beside_a_picture_is_its_answer_in_json(folder):
    write_rows(folder, [{"image": f"images/{one}.png", "fields": {"type": "image", "name": one}} for one in COLOURS])
    assert said(read(folder))[0][1] == ('{"type": "image", "name": "red"}',)


def test_a_text_beside_each_picture_keeps_its_lines(folder):
    (folder / "images/red.txt").write_bytes(b"first line\r\n  second <image>\r\n")
    (folder / "images/blue.json").write_text('{"a": 1}')
    listing = read(folder, prompt="Read.")
    assert said(listing) == [
        [("<image>Read.", "blue"), ('{"a": 1}',)],
        [("<image>Read.", "red"), ("first line\n  second <image>",)],
    ]
    assert [one.file for one in listing.skipped] == [str(folder / "images/green.png")]


def test_rows_have_any_number_of_pictures_each_in_its_place(folder):
    two_turns = [*chat("<image> or <image>?", "Both."), *chat("And <image>?", "<image> too.")]
    rows = [
        {"messages": two_turns, "images": ["blue.png", "red.png", "green.png"]},
        {"messages": chat("Hello.", "Hi."), "images": []},
        {"messages": chat("Compare.", "Unlike."), "images": ["red.png", "blue.png"]},
    ]
    assert said(read(write_rows(folder, rows))) == [
        [("<image> or <image>?", "blue", "red"), ("Both.",), ("And <image>?", "green"), ("<image> too.",)],
        [("Hello.",), ("Hi.",)],
        [("<image><image>Compare.", "red", "blue"), ("Unlike.",)],
    ]


def test_a_bad_row_is_skipped_with_its_reason(folder):
    (folder / "images/cut.png").write_bytes((folder / "images/red.png").read_bytes()[:40])
    rows = [
        {"messages": chat("<image>?", "a"), "images": images}
        for images in (["red.png"], ["gone.png"], ["cut.png"], [], ["red.png", "blue.png"], ["https://a.invalid/a.png"])
    ]
    rows.append({"messages": chat("Draw.", [{"type": "image", "image": "red.png"}])})
    listing = read(write_rows(folder, rows))
    reasons = {int(one.file.rpartition(" ")[2]): one.reason for one in listing.skipped}
    expected = "was not found", "is damaged", "lists 0", "lists 2", "does not download", "picture in an answer"
    assert len(listing.examples) == 1
    assert [part for row, part in enumerate(expected, 2) if part not in reasons[row]] == []


def test_two_columns_of_pictures_are_a_question(folder):
    rows = [{"before": "red.png", "after": f"{one}.png", "question": "What changed?", "answer": one} for one in COLOURS]
    table = write_rows(folder, rows)
    with pytest.raises(InputError, match="image_column=before,after"):
        read(table)
    assert said(read(table, image_column="after,before"))[2][0] == ("<image><image>What changed?", "blue", "red")
    assert said(read(table, image_column="after"))[2][0] == ("<image>What changed?", "blue")


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"image": "red.png", "question": "a", "answer": "b"}, {"prompt": "Read."}, "questions of its own"),
        ({"image": "red.png", "question": "a", "answer": "b"}, {"image_column": "scan"}, "has no column scan"),
        ({"image": "red.png", "prompt": "a", "chosen": "b", "rejected": "c"}, {}, "preference pairs about pictures"),
        ({"question": "a", "answer": "b"}, {"prompt": "Read."}, "has none"),
    ],
)
def test_what_would_have_no_effect_is_refused(folder, row, options, message):
    with pytest.raises(InputError, match=message):
        read(write_rows(folder, [row]), **options)


def test_data_without_pictures_is_read_as_for_any_language_model(folder):
    table = write_rows(folder, [{"question": f"What is <image> {at}?", "answer": "A tag."} for at in range(3)])
    assert read(table) == read_chats(str(table))


def test_a_picture_is_known_by_its_content_wherever_it_lies(folder, tmp_path):
    rows = [{"image": f"{one}.png", "question": f"Question {at}?", "answer": "a"} for one in COLOURS for at in range(8)]
    write_rows(folder, rows)
    here, there = read(folder).examples, read(shutil.copytree(folder, tmp_path / "moved")).examples
    assert [one.fingerprint_key for one in here] == [one.fingerprint_key for one in there]
    assert len({one.identity for one in here}) == len(rows)
    assert here[0].moved(lambda file: file.replace("/data/", "/moved/")) == there[0]
    training, validation = hold_out(here)
    assert validation and not {one.pictures for one in training} & {one.pictures for one in validation}
