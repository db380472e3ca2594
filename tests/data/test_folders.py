import cProfile
import pstats
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from nbmem.data import archives, listings, sound
from nbmem.data.audio import read_audio
from nbmem.data.decoding import MOST_TEXT_BYTES
from nbmem.data.images import read_images
from nbmem.data.video import read_videos
from nbmem.errors import InputError


def read(path):
    return read_audio(str(path), min_s=0.1, max_s=30)


def texts(path):
    return [clip.text for clip in read(path).examples]


@pytest.mark.parametrize(
    "reader", [read, lambda path: read_images(path, captions=True), lambda path: read_videos(path, frames=2, stride=1)]
)
def test_missing_and_empty_folders(tmp_path, reader):
    with pytest.raises(InputError, match=r"no folder or file at .*absent"):
        reader(str(tmp_path / "absent"))
    with pytest.raises(InputError, match="holds no"):
        reader(str(tmp_path))


def test_nested_folders_with_lists_and_sidecars_among_clutter(tmp_path, write_tone):
    for name in ["a/1.wav", "b/10.wav", "b/2.wav", "b/3.wav", "b/._2.wav", "__MACOSX/b/2.wav", ".trash/2.wav"]:
        write_tone(name)
    (tmp_path / "a/metadata.csv").write_text("file,text\n1.wav,one\n")
    (tmp_path / "b/2.TXT").write_text("two\r\n")
    (tmp_path / "b/10.wav.txt").write_text("ten", "utf-16")
    (tmp_path / "README.txt").write_text("Digits, spoken.")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert texts(tmp_path) == ["one", "two", "ten"]
    assert [Path(skip.file).name for skip in read(tmp_path).skipped] == ["3.wav"]


def test_a_test_folder_beside_train_is_not_trained_on(tmp_path, write_tone):
    for name in ["train", "test"]:
        write_tone(f"{name}/a.wav").with_suffix(".txt").write_text(name)
    assert texts(tmp_path) == ["train"]
    assert not read(tmp_path).skipped
    assert read(tmp_path).notices[0].startswith("test: kept out of training")
    assert texts(tmp_path / "test") == ["test"]


@pytest.mark.parametrize("prefix", ["", "D:\\old\\"])
def test_a_missing_file_gives_its_text_to_no_namesake(tmp_path, write_tone, prefix):
    write_tone("bo/1.wav")
    (tmp_path / "metadata.csv").write_text(f"file,text\n{prefix}ann/1.wav,by ann\n{prefix}bo/1.wav,by bo\n")
    assert texts(tmp_path) == ["by bo"]


def test_a_name_that_fits_two_files_is_not_guessed(tmp_path, write_tone):
    write_tone("ann/1.wav")
    write_tone("bo/1.wav")
    (tmp_path / "metadata.csv").write_text("file,text\n1.wav,one\n")
    with pytest.raises(InputError, match=r"could be .*ann/1.wav or .*bo/1.wav"):
        read(tmp_path)


def test_a_stray_caption_is_not_taken_for_a_list(tmp_path, write_tone):
    write_tone("cat.wav").with_suffix(".txt").write_text("its own")
    write_tone("dog.wav")
    (tmp_path / "deleted.txt").write_text("cat, asleep")
    assert texts(tmp_path) == ["its own"]


def test_two_lists_need_a_choice(tmp_path, write_tone):
    write_tone("1.wav")
    for name in ["old", "new"]:
        (tmp_path / f"{name}.csv").write_text(f"file,text\n1.wav,{name}\n")
    with pytest.raises(InputError, match="several lists"):
        read(tmp_path)
    assert texts(tmp_path / "new.csv") == ["new"]


def test_a_zip_is_read_and_read_again_when_it_changes(tmp_path, write_tone):
    clip = write_tone("set/clips/été.wav")
    for text in ["one", "two"]:
        (clip.parent / "metadata.csv").write_text(f"file,text\nété.wav,{text}\n", "utf-8")
        assert texts(shutil.make_archive(tmp_path / "clips", "zip", tmp_path / "set")) == [text]


def test_a_zip_from_a_chinese_windows_finds_its_files(tmp_path, write_tone):
    name = "今天天气很好.wav"
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_tone("a.wav"), "x" * 12 + ".wav")
        archive.writestr("metadata.csv", f"file,text\n{name},one\n")
    in_gbk = (tmp_path / "a.zip").read_bytes().replace(b"x" * 12 + b".wav", name.encode("gbk"))
    (tmp_path / "a.zip").write_bytes(in_gbk)
    assert texts(tmp_path / "a.zip") == ["one"]


@pytest.mark.parametrize("name", ["../../../escaped.wav", "{}/escaped.wav", "a\\..\\..\\escaped.wav"])
def test_a_zip_cannot_write_outside_its_folder(tmp_path, monkeypatch, name):
    monkeypatch.setenv("NBMEM_CACHE", str(tmp_path / "cache"))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name.format(tmp_path), "x")
    with pytest.raises(InputError, match="outside the zip"):
        read(tmp_path / "a.zip")
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["a.zip"]


def test_zips_that_are_cut_off_or_expand_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ZIP_GRACE_BYTES", 1000)
    file = tmp_path / "a.zip"
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.wav", bytes(1_000_000))
    with pytest.raises(InputError, match="100 times its size"):
        read(file)
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged or incomplete"):
        read(file)


def test_a_huge_list_is_refused_unread(tmp_path):
    with (tmp_path / "metadata.csv").open("wb") as file:
        file.truncate(MOST_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="limit of 2"):
        read(tmp_path)


def test_ten_times_the_files_are_ten_times_the_work(tmp_path, write_tone):
    def calls(count):
        for index in range(count):  # All of one name and listed from elsewhere, which is the hardest to look up.
            write_tone(f"{count}/{index}/a.wav", 0.1)
        rows = "".join(f"/elsewhere/{index}/a.wav,text\n" for index in range(count))
        (tmp_path / f"{count}/metadata.csv").write_text(rows)
        with cProfile.Profile() as profile:
            assert len(texts(tmp_path / str(count))) == count
        return pstats.Stats(profile).total_calls

    assert calls(300) < 11 * calls(30)


def test_the_readers_load_no_torch():
    code = "import sys, nbmem.data.audio, nbmem.data.video; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_data_is_listed_again_only_when_it_has_changed(tmp_path, write_tone, monkeypatch):
    opened = []
    measure = sound.measure_duration_s

    def measure_and_record(file):
        opened.append(file)
        return measure(file)

    monkeypatch.setattr(sound, "measure_duration_s", measure_and_record)
    write_tone("far/a.wav", 2)
    write_tone("set/b.wav", 2)
    rows = f"file,start,end,text\n{tmp_path}/far/a.wav,0,1,one\nb,0,1,two\nc,0,1,six\n"
    changes = [
        lambda: (tmp_path / "set/metadata.csv").write_text(rows),
        lambda: (tmp_path / "set/metadata.csv").write_text(rows.replace("one", "ten")),
        lambda: write_tone("far/a.wav", 0.5),
        lambda: write_tone("set/new/c.wav", 2),
        lambda: (tmp_path / "set/b.wav").unlink(),
    ]
    before = None
    for change in changes:
        change()
        time.sleep(2 * listings.CLOCK_TICK_NS / 1e9)
        listing = read(tmp_path / "set")
        assert opened and listing != before
        opened.clear()
        before = read(tmp_path / "set")
        assert before == listing
        assert not opened


def test_a_file_that_changes_while_it_is_listed_is_read_again(tmp_path, write_tone, monkeypatch):
    caption = write_tone("a.wav").with_suffix(".txt")
    caption.write_text("half")

    def finish_the_caption(file):
        caption.write_text("whole")
        return False

    time.sleep(2 * listings.CLOCK_TICK_NS / 1e9)
    monkeypatch.setattr(sound, "is_silent", finish_the_caption)
    assert [texts(tmp_path), texts(tmp_path)] == [["half"], ["whole"]]
