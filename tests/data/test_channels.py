"""A row that names a channel of its recording trains on that channel alone."""

import numpy as np
import pytest
import soundfile

from nbmem.data.audio import load_audio, read_audio
from nbmem.data.source import DataSource
from nbmem.errors import InputError

LEVELS = {"hello": 0.25, "goodbye": 0.75}  # What is said on each channel, and the level of that channel.


@pytest.fixture
def read(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.tile(list(LEVELS.values()), (16000, 1)), 8000)

    def write_and_read(files, is_legacy=False):
        """Return the level of each clip, by its text."""
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        clips = read_audio(DataSource(str(tmp_path), is_legacy=is_legacy), min_s=0.1, max_s=30).examples
        assert len({clip.identity for clip in clips}) == len({clip.encoder_key for clip in clips}) == len(clips)
        return {clip.text: round(float(np.median(load_audio(clip, 8000))), 2) for clip in clips}

    return write_and_read


@pytest.mark.parametrize(("first", "second"), [("0", "1"), ("1", "2"), ("A", "B"), ("left", "right")])
def test_a_list_may_count_its_channels_in_any_way(read, first, second):
    assert read({"metadata.csv": f"file,text,channel\ncall.wav,hello,{first}\ncall.wav,goodbye,{second}\n"}) == LEVELS


@pytest.mark.parametrize(
    "files",
    [
        {"call.stm": ";; A comment.\ncall 2 ann 0.5 1.5 <o,f0,female> goodbye\n"},
        {"wav.scp": "r call.wav\n", "text": "u goodbye\n", "segments": "u r 0.5 1.5 1\n"},
        {"manifest.json": '{"audio_filepath": "call.wav", "text": "goodbye", "channel_selector": 1}'},
    ],
    ids=["stm", "kaldi", "nemo"],
)
def test_a_known_format_needs_no_other_rows_to_show_how_it_counts(read, files):
    assert read(files) == {"goodbye": 0.75}


def test_a_lone_1_is_a_question_and_a_lone_2_is_the_number_of_channels(read):
    with pytest.raises(InputError, match="from 0 or from 1"):
        read({"metadata.csv": "file,text,channel\ncall.wav,hello,1\n"})
    assert read({}, is_legacy=True) == {"hello": 0.5}
    assert read({"metadata.csv": "file,text,channel\ncall.wav,hello,2\n"}) == {"hello": 0.5}
