"""What a trained model is run on, and the files that its predictions are written to."""

import csv
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from nbmem import InputError
from nbmem.data.chats import read_chats
from nbmem.data.conversations import Turn
from nbmem.data.inputs import InputReader
from nbmem.data.pauses import cut_at_pauses
from nbmem.data.picture_tables import read_picture_turns
from nbmem.data.sound import audio_example
from nbmem.data.source import Reading
from nbmem.data.subtitles import find_cues
from nbmem.data.suffixes import AUDIO
from nbmem.data.text_tables import NamedColumns, open_text_table
from nbmem.runs import predictions

RATE = 8000
QUIZ = [
    {
        "system": "Be brief.",
        "question": f"Which is {word}?",
        "context": f"On {word}.",
        "choices": ["no", word],
        "answer": 1,
    }
    for word in ("red", "hot", "wet")
]
CHAT = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]


def jsonl(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def prompts_in(file, trained_on=None, **columns):
    inputs = InputReader((), True, Reading(columns=columns)).from_path(file, trained_on)
    return [one.problem or one.prompt or [turn.text for turn in one.turns] for one in inputs]


def tone(seconds):
    return 0.3 * np.sin(np.arange(int(seconds * RATE)) * 0.5)


def test_a_row_without_its_answer_gets_the_prompt_that_training_made(tmp_path):
    data = jsonl(tmp_path / "train.jsonl", QUIZ)
    trained_on = open_text_table(data, Reading(), NamedColumns())
    trained = [[turn.text for turn in one.turns[:-1]] for one in read_chats(str(data)).examples]
    assert trained[0] == ["Be brief.", "Which is red?\n\nOn red.\n\n0. no\n1. red"]
    unlabelled = [{name: cell for name, cell in row.items() if name != "answer"} | {"who": "Ann B"} for row in QUIZ]
    assert prompts_in(jsonl(tmp_path / "new.jsonl", unlabelled), trained_on) == prompts_in(data, trained_on) == trained

    reader = InputReader((), True)
    reader.from_path(jsonl(tmp_path / "bare.jsonl", [{"question": "Why?"}]), trained_on)
    assert "it lacks system, context, choices, which training put into each prompt" in reader.reading.notices()[0]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffOne, two\r\n\r\n  three \r\n", ["One, two", "three"]),
        ("a.csv", "id;Text;note\n1;Hi;x y\n2;;z\n", [["Hi"], "has an empty prompt"]),
        ("a.csv", "prompt\nOne, two\nthree\n", [["One, two"], ["three"]]),
        ("a.csv", "id,ticket\n1,It broke.\n2,It works.\n", [["It broke."], ["It works."]]),
        ("a.csv", "instruction,input\nAdd,1 2\n", [["Add\n\n1 2"]]),
        ("a.csv", "instruction,text\nShorten,A long text\n", [["Shorten\n\nA long text"]]),
        ("a.tsv", "file_name\tcaption\na.png\tA cat\n", [["A cat"]]),
        ("a.jsonl", json.dumps({"messages": CHAT}) + "\n{oops\n", [["a", "b", "c"], "is not valid JSON"]),
        ("a.jsonl", json.dumps({"messages": CHAT[:3]}), [["a", "b", "c"]]),
        ("a.jsonl", json.dumps({"prompt": "Hi", "chosen": "Hello", "rejected": "No"}), [["Hi"]]),
    ],
)
def test_prompts_are_found_without_the_training_data(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    found = prompts_in(tmp_path / name)
    assert len(found) == len(expected)
    assert all(one == other or other in one for one, other in zip(found, expected, strict=True))


def test_a_table_of_unknown_columns_is_a_question(tmp_path):
    (tmp_path / "a.csv").write_text("betreff,inhalt\nKaputt,Es geht nicht.\nDanke,Es geht.\n")
    with pytest.raises(InputError, match="which column") as raised:
        prompts_in(tmp_path / "a.csv")
    assert "inhalt=prompt" in raised.value.choices
    assert prompts_in(tmp_path / "a.csv", betreff="prompt", inhalt="context")[1] == ["Danke\n\nEs geht."]
    (_, second) = InputReader((), True, usual_roles={"inhalt": "prompt", "gone": "context"}).from_path(
        tmp_path / "a.csv"
    )
    assert second.turns[0].text == "Es geht."
    with pytest.raises(InputError, match="has no column inhalte"):
        prompts_in(tmp_path / "a.csv", inhalte="prompt")


def test_a_table_of_recordings_may_name_stretches_and_channels(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.stack([tone(3), tone(3)], 1), RATE)
    (tmp_path / "a.csv").write_text("audio,start,end,channel\ncall.wav,1,2.5,B\ngone.wav,0,1,A\ncall.wav,9,10,A\n")
    good, gone, late = InputReader(AUDIO, False).from_path(tmp_path / "a.csv")
    assert (good.clip().span_s, good.clip().channel, good.cells["channel"]) == ((1, 1.5), 1, "B")
    assert gone.problem == "gone.wav was not found."
    with pytest.raises(InputError, match=r"lasts 3\.00 s"):
        late.clip()


def test_a_row_may_ask_about_pictures(tmp_path):
    for name in "ab":
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    files = tuple(str(tmp_path / f"{name}.png") for name in "ab")
    reader = InputReader((".png",), True)
    rows = [{"images": ["a.png", "b.png"], "question": "Alike?"}, {"images": ["gone.png"], "question": "What?"}]
    both, gone = reader.from_path(jsonl(tmp_path / "a.jsonl", rows))
    assert [(turn.text, turn.pictures) for turn in both.turns] == [("<image><image>Alike?", files)]
    assert "gone.png, which was not found" in gone.problem
    parts = [{"type": "text", "text": "See "}, {"type": "image", "image": "b.png"}]
    (chat,) = reader.from_path(jsonl(tmp_path / "a.jsonl", [{"messages": [{"role": "user", "content": parts}]}]))
    assert [(turn.text, turn.pictures) for turn in chat.turns] == [("See <image>", files[1:])]
    assert len(reader.from_path(tmp_path)) == 1  # The folder's table asks, so it is read.
    (tmp_path / "a.jsonl").unlink()
    (tmp_path / "a.csv").write_text("file_name,text\na.png,A label\nb.png,Another\n")
    assert [read_picture_turns(one.prompt)[0].shown for one in reader.from_path(tmp_path / "a.csv")] == [
        Turn("user", "<image>", pictures=(file,)).shown for file in files
    ]
    assert tuple(one.file for one in reader.from_path(tmp_path)) == files


def test_a_long_recording_is_cut_at_its_pauses_and_loses_only_silence(tmp_path):
    speech = np.concatenate([tone(3), np.zeros(RATE // 3)] * 4)
    soundfile.write(
        tmp_path / "a.wav", np.concatenate([np.zeros(2 * RATE), speech, np.zeros(5 * RATE), tone(11)]), RATE
    )
    spans = [(one.start_s, one.start_s + one.duration_s) for one in cut_at_pauses(audio_example(tmp_path / "a.wav"), 5)]
    assert max(end - start for start, end in spans) <= 5
    assert [end for _, end in spans[:4]] == pytest.approx([5.17, 8.5, 11.83, 15.2], abs=0.05)
    assert (spans[0][0], spans[4][0], spans[-1][1]) == pytest.approx((1.8, 20.13, 31.33), abs=0.05)
    assert sum(end - start for start, end in spans) == pytest.approx(13.4 + 11.2, abs=0.1)


def test_text_stays_text_in_a_spreadsheet_and_exact_in_json_lines(tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-1+cmd|' /C calc'!A0", "-3.5", 'Zürich, "so"\nlong']
    rows = [predictions.row_of({"=name": text, "prediction": 1}, text, "") for text in texts]
    rows.insert(0, predictions.row_of({"=name": ["a"], "extra": float("nan")}, None, "It failed."))
    predictions.write_table(tmp_path / "a.csv", rows)
    predictions.write_table(tmp_path / "a.jsonl", rows)
    assert [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()] == rows
    assert (tmp_path / "a.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, failed, *written = csv.reader(file)
    assert header == ["'=name", "extra", "input_prediction", "prediction", "error"]
    assert failed == ['["a"]', "", "", "", "It failed."]
    assert [row[0] for row in written] == [row[3] for row in written] == [*(f"'{one}" for one in texts[:3]), *texts[3:]]


def test_subtitles_are_short_and_keep_every_word(tmp_path):
    long = " ".join(f"word{number}" for number in range(30))
    said = [
        predictions.Speech(3600.5, 3612, long),
        predictions.Speech(0, 1, "Hi --> you"),
        predictions.Speech(2, 3, ""),
    ]
    predictions.write_subtitles(tmp_path / "a.srt", tmp_path / "a.wav", tmp_path, said)
    first, *cues = find_cues((tmp_path / "a.srt").read_text())
    assert (first[0], first[1], first[2].strip()) == ("00:00:00,000", "00:00:01,000", "Hi -> you")
    assert (cues[0][0], cues[-1][1]) == ("01:00:00,500", "01:00:12,000")
    assert " ".join(cue[2] for cue in cues).split() == long.split()
    assert all(len(cue[2].strip().splitlines()) <= 2 and max(map(len, cue[2].splitlines())) <= 42 for cue in cues)
