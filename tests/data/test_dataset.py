import hashlib
import shutil

import pytest
from PIL import Image

import nbmem
from nbmem.data.examples import Example, Listing
from nbmem.data.pictures import Picture
from nbmem.models import dataset, drive_copies
from nbmem.models.dataset import Dataset


def test_repeats_and_the_prior_are_for_training_alone(monkeypatch):
    pictures = [Example(f"/a/{index}.png", "zork", repeats=3) for index in range(8)]
    prior = [Example("/a/reg/0.png", "a dog", is_prior=True)]
    monkeypatch.setattr(dataset, "read_sets", lambda *_: ([Listing(pictures, prior=prior)], None))
    data = Dataset.read(nbmem.Recipe("flux.1-dev"))
    assert len(data.validation) == 2
    assert data.training == [one for one in pictures if one not in data.validation for _ in range(3)] + prior


def test_the_fingerprint_is_the_one_that_stored_runs_hold():
    training = [Picture("/a/1.png", "one", captions=("one", "uno")), Picture("/b/2.png", is_prior=True)]
    assert Dataset(training).fingerprint() == hashlib.sha256(b"[('1.png', 'one uno', 0.0)]").hexdigest()


def test_a_language_column_that_the_model_has_no_use_for_is_named(tmp_path, write_tone):
    write_tone("a.wav", 1)
    (tmp_path / "metadata.csv").write_text("file,text,language\na.wav,one,en\n")
    assert "is told no language" in Dataset.read(nbmem.Recipe("f5tts-v1-base", data=tmp_path)).notices[-2]


@pytest.mark.parametrize("failures", [drive_copies.FETCH_TRIES - 1, drive_copies.FETCH_TRIES])
def test_a_copy_from_drive_is_tried_again(tmp_path, monkeypatch, failures):
    Image.new("RGB", (8, 8)).save(file := tmp_path / "a.png")
    waits_s, copy = [], shutil.copy2

    def flaky(source, to):
        if len(waits_s) < failures:
            to.write_text("half")
            raise OSError("Input/output error")
        copy(source, to)

    monkeypatch.setattr(shutil, "copy2", flaky)
    monkeypatch.setattr(drive_copies._fetch.retry, "sleep", waits_s.append)
    monkeypatch.setattr("nbmem.places.mounted_drives", lambda: [tmp_path])
    data = Dataset([Example(str(file))])
    if failures == drive_copies.FETCH_TRIES:
        with pytest.raises(OSError, match="Input/output"):
            data.on_local_disk(print)
    else:
        [local] = data.on_local_disk(print).training
        assert local.file != str(file) and Image.open(local.file).size == (8, 8)
    assert waits_s == [1, 2, 4]
