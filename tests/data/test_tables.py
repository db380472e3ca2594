"""The one reader of tables, and the decoding of text beneath it."""

import json
import tracemalloc

import pytest

from nbmem.data import decoding
from nbmem.data.decoding import TextFile
from nbmem.data.layouts import Layout, clues_for, match_layout
from nbmem.data.source import Reading
from nbmem.data.tables import read_table
from nbmem.errors import InputError

LAYOUTS = [Layout("questions", {"prompt": "question", "answer": "answer"}, {"context": "hint"}, several=("context",))]
ROWS = [{"question": "Why, then?", "answer": "a, // b,]"}, {"question": "Code?", "answer": "    return 1"}]
CSV = 'question,answer\n"Why, then?","a, // b,]"\nCode?,    return 1\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table_in(file):
    return read_table(file, Reading(), clues_for(LAYOUTS))


FORMS = {
    "plain.csv": CSV,
    "fenced.csv": f"```csv\n{CSV}```\n",
    "joined.csv": CSV.replace("Code?", "question,answer\nCode?"),
    "fenced.jsonl": f"```json\n{LINES}```\n",
    "commented.jsonl": "// Made on Monday\n" + LINES.replace("}", ",}"),
    "commented.json": "// Made on Monday\n" + json.dumps(ROWS, indent=1).replace("}\n]", "},\n]"),
    "by-column.json": json.dumps({name: {str(at): row[name] for at, row in enumerate(ROWS)} for name in ROWS[0]}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_cells(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name])
    assert [(record.cells, record.problem) for record in table_in(tmp_path / name).records()] == [
        (row, "") for row in ROWS
    ]


def test_nested_values_and_numbers_are_kept(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"question": 1.50, "answer": {"count": 2, "note": null}}')
    [record] = table_in(tmp_path / "a.jsonl").records()
    assert str(record.cells["question"]) == "1.50"
    assert json.dumps(record.cells["answer"]) == '{"count": 2, "note": null}'


def test_a_column_that_only_the_last_row_has_is_asked_about(tmp_path):
    file = tmp_path / "a.jsonl"
    file.write_text(LINES * 1000 + json.dumps(ROWS[0] | {"passage": "Because."}))
    with pytest.raises(InputError) as raised:
        match_layout(table_in(file), LAYOUTS, Reading())
    assert list(raised.value.choices) == ["passage=ignore", "passage=context"]
    match = match_layout(table_in(file), LAYOUTS, Reading(columns={"passage": "context"}))
    *_, last = table_in(file).records()
    assert match.cells(last) == {"prompt": "Why, then?", "answer": "a, // b,]", "context": {"passage": "Because."}}


def test_columns_with_unknown_names_are_not_taken_by_their_order(tmp_path):
    (tmp_path / "a.csv").write_text("antwort,frage\nParis.,Wo steht der Turm?\nRom.,Wo steht der Dom?\n")
    with pytest.raises(InputError) as raised:
        match_layout(table_in(tmp_path / "a.csv"), LAYOUTS, Reading())
    assert list(raised.value.choices) == ["antwort=prompt,frage=answer", "frage=prompt,antwort=answer"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_large_table_is_never_held_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2**14)
    answer = "word " * 100
    line = f"Why?,{answer}\n" if name == "a.csv" else json.dumps({"question": "Why?", "answer": answer}) + "\n"
    header = "question,answer\n" if name == "a.csv" else ""
    (tmp_path / name).write_text(header + line * 10_000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in table_in(tmp_path / name).records())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 10_000
    assert peak_bytes < (tmp_path / name).stat().st_size / 4


SENTENCES = {
    "cp1251": "Сегодня хорошая погода. Где находится вокзал?",
    "koi8-r": "Сегодня хорошая погода. Где находится вокзал?",
    "cp1250": "Dziękuję bardzo za pomoc, życzę miłego dnia.",
    "cp1252": "Très bien, où est la gare ? C’est là-bas.",
    "cp1253": "Καλημέρα σας, πού είναι ο σταθμός;",
    "cp1254": "Bugün hava çok güzel, değil mi?",
    "cp1256": "الطقس جميل اليوم في المدينة",
    "cp874": "วันนี้อากาศดีมาก",
    "cp932": "駅はどこですか。①番の出口です。",
    "cp949": "오늘은 날씨가 좋습니다.",
    "gbk": "今天天气很好，火车站在哪里？",
    "big5": "今天天氣很好，我們去公園。",
}


@pytest.mark.parametrize("encoding", SENTENCES)
def test_an_encoding_is_detected(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(f'question;answer\r\nWhat?;"{SENTENCES[encoding]}"\r\n'.encode(encoding))
    [record] = table_in(tmp_path / "a.csv").records()
    assert record.cells["answer"] == SENTENCES[encoding]


@pytest.mark.parametrize(
    "captions",
    [
        [("cp1251", "да"), ("cp1251", "нет"), ("cp1251", SENTENCES["cp1251"]), ("utf-8", "été")],
        [("cp1252", "a naïve painting"), ("cp1252", "a café in São Paulo"), ("cp1252", SENTENCES["cp1252"])],
        list(SENTENCES.items()),
    ],
    ids=["short words", "one that misleads alone", "from many machines"],
)
def test_the_captions_of_a_folder_are_judged_together(tmp_path, captions):
    files = [tmp_path / f"{index}.txt" for index in range(len(captions))]
    for file, (encoding, text) in zip(files, captions, strict=True):
        file.write_bytes(text.encode(encoding))
    reading = Reading()
    assert [TextFile(file, reading, is_caption=True).read() for file in files] == [text for _, text in captions]


def test_a_run_of_the_first_release_keeps_its_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes("Сегодня хорошая погода".encode("cp1251"))
    assert TextFile(tmp_path / "a.txt", Reading(is_legacy=True)).read() == "Ñåãîäíÿ õîðîøàÿ ïîãîäà"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("block_bytes", [1, 2, 3, 5])
def test_a_block_may_end_anywhere(tmp_path, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block_bytes)
    (tmp_path / "a.txt").write_bytes("é\r\n你好\r\r\n\rend".encode(encoding))
    assert list(TextFile(tmp_path / "a.txt", Reading()).lines()) == ["é", "你好", "", "end"]
