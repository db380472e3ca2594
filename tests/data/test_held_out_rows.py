"""Rows that a list holds out for testing, or marks as bad, never train."""

import json
from pathlib import Path

import pytest
from PIL import Image

from nbmem import Recipe
from nbmem.errors import InputError
from nbmem.models.reading import read_data

SAID = ["The kettle is on.", "Bring two coats.", "Nobody saw it."]


@pytest.fixture
def write_speech(tmp_path, write_tone):
    def write(columns):
        rows = []
        for at, text in enumerate(SAID):
            write_tone(f"{at}.wav")
            rows.append({"file": f"{at}.wav", "text": text} | {name: cells[at] for name, cells in columns.items()})
        (tmp_path / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path

    return write


def texts(listing):
    return [example.text for example in listing.examples]


@pytest.mark.parametrize(
    "columns",
    [
        {"split": ["train", "test", "train"]},
        {"Set": ["", "Validation.", ""]},
        {"subset": ["train-clean-100", "dev-other", "extra"]},
        {"partition": ["train", "val", "restval"]},
        {"subsets": [["{XL}"], ["{XL}", "{TEST}"], ["{S}"]]},
        {"meta": [{"data_split": split} for split in ("train", "dev", "train")]},
        {"Usage": ["Training", "PublicTest", "Training"]},
        {"valid": [True, False, True]},
        {"keep": [1, 0, 1], "exclude": [0, 0, 0]},
        {"exclude": ["", "x", ""]},
        {"_skipme": ["", "too noisy", ""]},
        {"status": ["approved", "rejected", "approved"]},
        {"review": [{"ok": flag} for flag in ("yes", "no", "yes")]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_such_a_row_is_left_out_and_is_no_fault(write_speech, columns):
    recipe = Recipe("whisper-tiny", data=write_speech(columns))
    listing, _ = read_data(recipe)
    assert (texts(listing), listing.skipped) == ([SAID[0], SAID[2]], [])
    assert texts(read_data(recipe, is_legacy=True)[0]) == SAID


def test_a_split_may_first_show_in_the_last_row_of_a_table_of_texts(tmp_path):
    rows = [f"What is {n} + 1?,{n + 1},train\n" for n in range(1001)]
    file = tmp_path / "sums.csv"
    file.write_text("question,answer,set\n" + "".join(rows) + "What is held out?,This.,test\n")
    listing, validation = read_data(Recipe("smollm2-135m", data=file, validation_data=file))
    assert [one.row for one in listing.examples] == list(range(2, 1003))
    assert ([one.row for one in validation.examples], listing.skipped) == ([1003], [])
    assert len(read_data(Recipe("smollm2-135m", data=file), is_legacy=True)[0].examples) == 1002


def test_a_subset_may_be_a_topic(write_speech):
    folder = write_speech({"subset": ["test_driving", "dev tools", "news"]})
    assert texts(read_data(Recipe("whisper-tiny", data=folder))[0]) == SAID


@pytest.mark.parametrize(("splits", "scored"), [(["train", "test", "dev"], 2), (["train", "test", "train"], 1)])
def test_the_same_table_gives_its_validation_rows_or_else_its_test_rows(write_speech, splits, scored):
    folder = write_speech({"split": splits})
    _, validation = read_data(Recipe("whisper-tiny", data=folder, validation_data=folder))
    assert texts(validation) == [SAID[scored]]


@pytest.mark.parametrize("columns", [{"split": ["test"] * 3}, {"valid": [False] * 3}], ids=str)
def test_a_table_with_no_other_rows_names_the_setting_that_trains_on_them(write_speech, columns):
    folder = write_speech(columns)
    ignoring = f"{next(iter(columns))}=ignore"
    with pytest.raises(InputError, match=f"`columns={ignoring}`"):
        read_data(Recipe("whisper-tiny", data=folder))
    assert texts(read_data(Recipe("whisper-tiny", data=folder, columns=ignoring))[0]) == SAID


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_clip_spans_a_held_out_stretch(tmp_path, write_tone, is_nested):
    write_tone("talk.wav", 3)
    splits = ["train", "test", "train"]
    pieces = [{"start": at, "end": at + 1, "text": SAID[at], "split": splits[at]} for at in range(3)]
    rows = [{"file": "talk.wav"} | piece for piece in pieces]
    if is_nested:
        rows = [{"file": "talk.wav", "text": " ".join(SAID), "segments": pieces}]
    (tmp_path / "list.json").write_text(json.dumps(rows))
    listing, _ = read_data(Recipe("whisper-tiny", data=tmp_path))
    assert [(clip.span_s, clip.text) for clip in listing.examples] == [((0, 1), SAID[0]), ((2, 1), SAID[2])]


@pytest.mark.parametrize("options", [{}, {"prompt": "zork"}], ids=["captions beside", "no captions"])
@pytest.mark.parametrize(
    ("held_out", "tables"),
    [
        ("b.png", {"splits.csv": "file_name,split\na.png,train\nb.png,test\n"}),
        ("b.png", {"train.txt": "a.png\n", "val.txt": "b.png\n"}),
        ("val2017/b.png", {}),
    ],
    ids=["a column", "two lists", "two folders"],
)
def test_pictures_that_follow_no_list_are_held_out_too(tmp_path, held_out, tables, options):
    for name in ("a.png" if tables else "train2017/a.png", held_out):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
        (tmp_path / name).with_suffix(".txt").write_text("a barn")
    for name, content in tables.items():
        (tmp_path / name).write_text(content)
    listing, _ = read_data(Recipe("sdxl", data=tmp_path, options=options))
    assert ([Path(one.file).name for one in listing.examples], listing.skipped) == (["a.png"], [])
