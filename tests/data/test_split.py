import json
import shutil

import pytest

from nbmem import Recipe, migrations
from nbmem.data.chats import read_chats
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing
from nbmem.data.pictures import Picture, Video
from nbmem.data.source import DataSource
from nbmem.data.split import hold_out, without_leaks
from nbmem.models.dataset import Dataset


def clips(count, folder="/data", speakers=0):
    return [Clip(f"{folder}/{n}.wav", str(n), speaker=f"s{n % speakers}" if speakers else "") for n in range(count)]


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def said(examples):
    """What each conversation says, without its roles."""
    return [tuple(turn[1] for turn in example.turns) for example in examples]


@pytest.mark.parametrize(
    ("count", "held"), [(2, 1), (7, 1), (8, 2), (29, 2), (30, 6), (144, 28), (800, 50), (9_000, 200)]
)
def test_enough_is_held_out_for_a_verdict_where_the_data_can_spare_it(count, held):
    training, validation = hold_out(clips(count))
    assert len(validation) == held
    assert sorted(training + validation, key=lambda clip: int(clip.text)) == clips(count)


@pytest.mark.parametrize("count", [1, 5])
def test_a_lone_example_does_not_validate_itself_however_often_it_is_listed(count):
    listed = count * clips(1)
    assert hold_out(listed) == (listed, [])


def test_the_folders_location_changes_nothing():
    here, there = (hold_out(clips(200, folder))[1] for folder in ["/content/clips", "/home/ann/a/b"])
    assert [clip.text for clip in here] == [clip.text for clip in there]


@pytest.mark.parametrize(
    ("count", "speakers", "apart"), [(1000, 1, False), (900, 3, False), (120, 4, True), (1000, 50, True)]
)
def test_speakers_are_held_out_whole_where_all_their_clips_can_be_scored(count, speakers, apart):
    training, validation = hold_out(clips(count, speakers=speakers))
    assert {clip.speaker for clip in training}.isdisjoint(clip.speaker for clip in validation) == apart
    assert len(training) + len(validation) == count
    assert 25 <= len(validation) <= 64


def test_whole_recordings():
    training, validation = hold_out([Clip(f"/a/{n % 3}.wav", start_s=n, duration_s=1) for n in range(90)])
    assert (len({clip.file for clip in training}), len({clip.file for clip in validation})) == (2, 1)
    assert (len(training), len(validation)) == (60, 30)


def test_the_windows_of_one_video_share_no_frame_across_the_split():
    training, held = hold_out([Video("/a/film.mp4", start_s=n, duration_s=2) for n in range(20)])
    assert (training[-1].start_s, [window.start_s for window in held]) == (16, [18, 19])


def test_a_file_that_is_listed_several_times_is_on_one_side():
    training, validation = hold_out([Picture(f"/a/{n // 4}.png", str(n)) for n in range(8)])
    assert ([one.file for one in training], [one.file for one in validation]) == (4 * ["/a/0.png"], 4 * ["/a/1.png"])


def test_a_table_that_is_sorted_by_its_label_is_not_validated_on_the_last_label_alone(tmp_path):
    rows = [chat(f"Message {n}", f"label {n // 20}") for n in range(400)]
    data = Dataset.read(Recipe("smollm2-135m", data=write_rows(tmp_path / "rows.jsonl", rows)))
    assert len({answer for _, answer in said(data.training)}) == 20
    assert len({answer for _, answer in said(data.validation)}) > 8


@pytest.mark.parametrize("opening", ["Hi {}", "Hi"])
def test_a_conversation_that_is_listed_turn_by_turn_stays_on_one_side(tmp_path, opening):
    texts = opening, "Hello {}", "Late?", "No", "Sure?", "Yes"
    rows = [chat(*(text.format(n) for text in texts[:length])) for length in (2, 4, 6) for n in range(30)]
    data = Dataset.read(Recipe("smollm2-135m", data=write_rows(tmp_path / "rows.jsonl", rows)))
    assert data.validation and len(data.training) + len(data.validation) == 90
    assert not {turns[:2] for turns in said(data.validation)} & {turns[:2] for turns in said(data.training)}


def test_rows_that_the_validation_data_has_too_do_not_train(tmp_path):
    rows = [chat(f"Door {n}?", "Shut.") for n in range(6)]
    longer = chat("Door 1?", "Shut.", "Sure?", "Yes.")
    files = write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "held.jsonl", [rows[0], longer])
    data = Dataset.read(Recipe("smollm2-135m", data=files[0], validation_data=files[1]))
    assert [question for question, _ in said(data.training)] == [f"Door {n}?" for n in range(2, 6)]
    assert len(data.validation) == 2 and "leaves out 2 examples" in str(data.notices)


def test_a_clip_that_was_copied_into_the_validation_folder_does_not_train(tmp_path, write_tone):
    for folder in ("train", "test"):
        (tmp_path / folder).mkdir()
    for name, seconds in (("train/a", 1), ("train/b", 2), ("train/c", 3), ("test/b", 4)):
        write_tone(f"{name}.wav", seconds)
        (tmp_path / f"{name}.txt").write_text("a tone")
    for suffix in ("wav", "txt"):
        shutil.copy(tmp_path / f"train/a.{suffix}", tmp_path / "test")
    data = Dataset.read(Recipe(data=tmp_path / "train", validation_data=tmp_path / "test"))
    assert [clip.duration_s for clip in data.training] == [2, 3]


def test_a_copy_is_found_among_several_validation_files_of_its_name(tmp_path):
    contents = {"train/0.png": "copied", "train/1.png": "own", "test/cats/0.png": "copied", "test/dogs/0.png": "other"}
    pictures = []
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
        pictures.append(Picture(str(tmp_path / name)))
    assert without_leaks(Listing(pictures[:2]), Listing(pictures[2:])).examples == [pictures[1]]


@pytest.mark.parametrize("held_out", ["test", "holdout", "testing"])
def test_a_folder_of_texts_gives_each_side_its_own_split(tmp_path, held_out):
    write_rows(tmp_path / "train.jsonl", [chat("Door?", "Shut.")])
    write_rows(tmp_path / f"{held_out}.jsonl", [chat("Window?", "Open.")])
    assert said(read_chats(str(tmp_path)).examples) == [("Door?", "Shut.")]
    assert said(read_chats(DataSource(str(tmp_path), is_for_validation=True)).examples) == [("Window?", "Open.")]


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize("held_out", [["test"], ["val", "test"]])
def test_a_folder_of_clips_gives_each_side_its_own_split(tmp_path, write_tone, is_listed, held_out):
    lines = ["file_name,text"]
    for split in ("train", *held_out):
        (tmp_path / split / "ann").mkdir(parents=True)
        write_tone(f"{split}/ann/a.wav", 1)
        lines.append(f"{split}/ann/a.wav,{split}")
        if not is_listed:
            (tmp_path / split / "ann/a.txt").write_text(split)
    if is_listed:
        (tmp_path / "metadata.csv").write_text("\n".join(lines))
    data = Dataset.read(Recipe("whisper-tiny", data=tmp_path, validation_data=tmp_path))
    assert [clip.text for clip in data.training] == ["train"]
    assert [clip.text for clip in data.validation] == held_out[:1] and not data.skipped


def test_data_that_is_its_own_validation_data_all_trains(tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [chat(f"Door {n}?", "Shut.") for n in range(6)])
    data = Dataset.read(Recipe("smollm2-135m", data=file, validation_data=file))
    assert len(data.training) == len(data.validation) == 6 and "memorized" in str(data.notices)


def test_a_run_that_held_out_a_twentieth_goes_on_with_that(tmp_path):
    recipe = Recipe(
        "smollm2-135m", data=write_rows(tmp_path / "a.jsonl", [chat(f"Door {n}?", "Shut.") for n in range(100)])
    )
    assert [len(Dataset.read(recipe, data_rules=rules).validation) for rules in (2, 3)] == [5, 20]


def test_a_run_that_skipped_tool_calls_goes_on_without_them(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "open", "arguments": {}}}]}
    calling = {"messages": [{"role": "user", "content": "Open it."}, call]}
    rows = [calling, *(chat(f"Door {n}?", "Shut.") for n in range(20))]
    recipe = Recipe("smollm2-135m", data=write_rows(tmp_path / "a.jsonl", rows))
    read = [Dataset.read(recipe, data_rules=rules) for rules in (2, 3)]
    assert [len(data.training + data.validation) for data in read] == [20, 21]


def test_a_stored_run_keeps_the_split_that_it_began_with():
    training, validation = migrations.first_split(clips(900, speakers=3))
    assert (len(training), len(validation)) == (600, 64)
    assert migrations.first_split(clips(1)) == (clips(1), clips(1))
