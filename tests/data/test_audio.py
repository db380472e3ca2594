import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from nbmem.data import ffmpeg as decoder
from nbmem.data.audio import audio_example, load_audio, read_audio
from nbmem.data.clips import Clip
from nbmem.data.ffmpeg import LONGEST_S
from nbmem.errors import InputError


def assert_is_the_tone(file, seconds):
    example = audio_example(str(file))
    samples = load_audio(example, 16000)
    assert samples.dtype == np.float32
    assert example.duration_s == pytest.approx(seconds, abs=0.08)
    assert samples.shape == (pytest.approx(example.duration_s * 16000, abs=400),)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert samples[2000:6000].std() == pytest.approx(0.5 / 2**0.5, rel=0.05)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.WAV", 96000, 6, "PCM_24"),
        ("a.wav", 44100, 2, "FLOAT"),
        ("a.flac", 22050, 2, None),
        ("a.ogg", 48000, 1, None),
        ("a.mp3", 44100, 2, None),
    ],
)
def test_any_rate_width_and_channels(write_tone, name, rate, channels, subtype):
    assert_is_the_tone(write_tone(name, 1, rate, channels, subtype=subtype), 1)


@pytest.mark.parametrize(("name", "options"), [("b.m4a", []), ("b.webm", []), ("b.mp3", ["-q:a", 4, "-write_xing", 0])])
def test_formats_that_need_ffmpeg(tmp_path, write_tone, ffmpeg, name, options):
    ffmpeg("-i", write_tone("a.wav", 3, 44100, 2), *options, tmp_path / name)
    assert_is_the_tone(tmp_path / name, 3)


def test_each_unusable_clip_is_named_with_its_reason(tmp_path, write_tone):
    write_tone("good.wav"), write_tone("long.wav", 3), write_tone("short.wav", 0.01), write_tone("none.wav", 0)
    (tmp_path / "zero.wav").touch()
    (tmp_path / "junk.mp3").write_text("<html>Not found</html>")
    for name in ["half.wav", "half.flac", "half.mp3"]:
        file = write_tone(name, 1.5, 44100)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    write_tone("twice.wav")
    rows = [f"{file.name},{file.stem}" for file in tmp_path.iterdir()]
    write_tone("unlisted.wav"), write_tone("blank.wav")
    (tmp_path / "metadata.csv").write_text("\n".join(["file,text", *rows, "blank.wav,", "twice.wav,again"]))
    listing = read_audio(str(tmp_path), min_s=0.1, max_s=2)
    assert [clip.text for clip in listing.examples] == ["good"]
    reasons = {Path(skip.file).name: skip.reason for skip in listing.skipped}
    expected = {"long.wav": "too long", "short.wav": "too short", "none.wav": "empty", "zero.wav": "empty"}
    expected |= {
        "junk.mp3": "damaged",
        "twice.wav": "different",
        "unlisted.wav": "not in",
        "blank.wav": "no transcript",
    }
    expected |= dict.fromkeys(["half.wav", "half.flac", "half.mp3"], "ends earlier")
    assert {name: expected[name] for name, reason in reasons.items() if expected[name] in reason} == expected


def test_a_file_to_try_must_be_readable_and_within_the_limit(tmp_path, write_tone):
    with pytest.raises(InputError, match="No such file"):
        audio_example(str(tmp_path / "absent.wav"))
    with pytest.raises(InputError, match="24 hours"):
        audio_example(str(write_tone("a.wav", LONGEST_S + 1, rate=1)))


SRT = """1
00:00:01,000 --> 00:00:03,000
<i>One</i> &amp;
two

2
00:00:03,500 --> 00:00:06,000
{\\an8}007
3
00:00:06,000 --> 00:00:09,500
3
"""
VTT = """WEBVTT

NOTE made by hand

intro
00:01.000 --> 00:03.000 align:start
<v Ann>One & two</v>

NOTE checked

second
00:03.500 --> 00:06.000
007

00:06.000 --> 00:09.500
3"""
ROLLING = """WEBVTT

00:00:01.000 --> 00:00:03.000
\x20
One<00:00:01.500><c> &amp;</c><00:00:02.000><c> two</c>

00:00:03.000 --> 00:00:03.500
One &amp; two
\x20

00:00:03.500 --> 00:00:06.000
One &amp; two
007

00:00:06.000 --> 00:00:09.500
007
3
"""
CUES = [(1, 3, "One & two"), (3.5, 6, "007"), (6, 9.5, "3")]
PARTS = [{"id": 0, "start": start, "end": end, "text": f" {text}"} for start, end, text in CUES]
TIMED = {
    "srt": {"talk.srt": SRT.replace("\n", "\r\n")},
    "vtt": {"talk.vtt": VTT},
    "youtube": {"talk.en.vtt": ROLLING},
    "shuffled": {"a.csv": "file;start;end;text\ntalk.wav;0:06;9,5;3\ntalk.wav;1;3;One & two\ntalk.wav;3,5;6;007"},
    "milliseconds": {
        "a.csv": "file,Start (ms),duration_ms,text\ntalk,1000,2000,One & two\ntalk,3500,2500,007\ntalk,6000,3500,3"
    },
    "any names": {
        "a.csv": "file,Start Time (s),End Time [ms],text\ntalk,1,3000,One & two\ntalk,3.5,6000,007\ntalk,6,9500,3"
    },
    "onset and offset": {"a.csv": "file,onset,offset,text\ntalk,1,3,One & two\ntalk,3.5,6,007\ntalk,6,9.5,3"},
    "no header": {"a.csv": "talk.wav,1,3,One & two\ntalk.wav,3.5,6,007\ntalk.wav,6,9.5,3"},
    "times last": {"a.csv": "talk.wav|One & two|1|3\ntalk.wav|007|3.5|6\ntalk.wav|3|6|9.5"},
    "audacity": {"talk.txt": "".join(f"{start:f}\t{end:f}\t{text}\n" for start, end, text in CUES)},
    "printed by whisper": {
        "talk.txt": "".join(f"[00:{start:06.3f} --> 00:{end:06.3f}]  {text}\n" for start, end, text in CUES)
    },
    "srt as txt": {"talk.txt": SRT},
    "srt with whole seconds": {"talk.srt": SRT.replace(",000", "")},
    "whisper's json": {"talk.json": json.dumps({"text": "One & two 007 3", "segments": PARTS})},
    "nested": {
        "a.jsonl": json.dumps({"audio": {"path": "talk.wav"}, "sentence": "One & two 007 3", "sentences": PARTS})
    },
    "chunks": {
        "a.jsonl": json.dumps({"file": "talk", "chunks": [{"timestamp": cue[:2], "text": cue[2]} for cue in CUES]})
    },
    "kaldi": {"wav.scp": "r talk.wav", "segments": "a r 1 3\nb r 3.5 6\nc r 6 9.5", "text": "a One & two\nb 007\nc 3"},
}


@pytest.mark.parametrize("form", TIMED)
def test_a_long_recording_is_cut_and_merged_up_to_the_limit(tmp_path, write_tone, form):
    write_tone("talk.wav", 10)
    for name, content in TIMED[form].items():
        (tmp_path / name).write_bytes(content.encode())
    listing = read_audio(str(tmp_path), min_s=0.1, max_s=5)
    assert [(clip.start_s, clip.duration_s, clip.text, clip.segments) for clip in listing.examples] == [
        (1, 5, "One & two 007", ((0, 2, "One & two"), (2.5, 5, "007"))),
        (6, 3.5, "3", ((0, 3.5, "3"),)),
    ]
    assert not listing.skipped


def test_no_clip_spans_a_skipped_row_a_long_pause_or_two_speakers(tmp_path, write_tone):
    write_tone("t.wav", 60)
    rows = ["0,1,a,x", "1,2,,x", "2,3,b,x", "3,soon,lost,x", "4,5,c,x", "12,13,你,x", "13,14,好,X", "14,15,e,y"]
    rows += ["15,50,too long,y", "59,70,past the end,y"]
    (tmp_path / "a.csv").write_text(
        "file,start,end,text,speaker\n" + "\n".join(f"t.wav,{row}" for row in rows), "utf-8"
    )
    listing = read_audio(str(tmp_path), min_s=0.1, max_s=30)
    assert [clip.text for clip in listing.examples] == ["a", "b", "c", "你好", "e"]
    assert len(listing.skipped) == 4


@pytest.mark.parametrize("suffix", [".flac", ".mp3", ".m4a"])
def test_a_cut_holds_the_sound_of_its_own_seconds(tmp_path, ffmpeg, suffix):
    time_s = np.arange(6 * 16000) / 16000
    soundfile.write(tmp_path / "source.wav", 0.5 * np.sin(2 * np.pi * 300 * (1 + time_s // 1) * time_s), 16000)
    ffmpeg("-i", tmp_path / "source.wav", tmp_path / f"talk{suffix}")
    (tmp_path / "talk.srt").write_text("1\n00:00:03,000 --> 00:00:04,000\nfour\n")
    [clip] = read_audio(str(tmp_path / f"talk{suffix}"), min_s=0.1, max_s=30).examples
    expected = 0.5 * np.sin(2 * np.pi * 1200 * time_s[:16000])
    assert np.abs(load_audio(clip, 16000) - expected).mean() < 0.03


def test_a_record_that_fits_stays_whole_and_keeps_its_times(tmp_path, write_tone):
    write_tone("talk.wav", 10)
    (tmp_path / "a.jsonl").write_text(json.dumps({"file": "talk", "text": "One & two 007 3", "segments": PARTS}))
    [clip] = read_audio(str(tmp_path), min_s=0.1, max_s=30).examples
    assert (clip.start_s, clip.duration_s, clip.text, clip.segments) == (0, 10, "One & two 007 3", tuple(CUES))


def test_an_offset_with_no_duration_runs_to_the_end(tmp_path, write_tone):
    write_tone("a.wav", 3)
    (tmp_path / "manifest.json").write_text('{"audio_filepath": "a.wav", "offset": 1, "text": "one"}')
    [clip] = read_audio(str(tmp_path), min_s=0.1, max_s=30).examples
    assert (clip.start_s, clip.duration_s) == (1, 2)


def test_no_clip_spans_two_languages_or_a_silence_that_is_kept(tmp_path, write_tone):
    write_tone("t.wav", 5)
    rows = "t,0,1,a,en\nt,1,2,b,en\nt,2,3,c,sw\nt,3,4,,sw\nt,4,5,d,sw"
    (tmp_path / "a.csv").write_text(f"file,start,end,text,language\n{rows}")
    clips = read_audio(str(tmp_path), min_s=0.1, max_s=30, keep_silent=True).examples
    assert [(clip.text, clip.language) for clip in clips] == [("a b", "en"), ("c", "sw"), ("", "sw"), ("d", "sw")]
    assert clips[2].segments == ()


def test_an_empty_transcript_is_kept_on_request_and_a_missing_one_never(tmp_path, write_tone):
    write_tone("said.wav").with_suffix(".txt").write_text("one")
    soundfile.write(tmp_path / "empty.wav", np.zeros(8000), 8000)
    (tmp_path / "empty.txt").write_text("\n")
    write_tone("missing.wav")
    for keep_silent, texts in {False: ["one"], True: ["", "one"]}.items():
        clips = read_audio(str(tmp_path), min_s=0.1, max_s=30, keep_silent=keep_silent).examples
        assert [clip.text for clip in clips] == texts


@pytest.mark.parametrize("suffix", [".flac", ".m4a"])
def test_silence_with_a_transcript_is_named_and_channels_that_cancel_are_rescued(tmp_path, ffmpeg, suffix):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    sounds = {"cancels": np.c_[tone, -tone], "late": np.r_[np.zeros(32000), tone / 100], "silent": 0 * tone}
    for name, sound in sounds.items():
        soundfile.write(tmp_path / ".source.wav", sound, 16000)
        ffmpeg("-i", tmp_path / ".source.wav", tmp_path / f"{name}{suffix}")
        (tmp_path / f"{name}.txt").write_text(name)
    listing = read_audio(str(tmp_path), min_s=0.1, max_s=30)
    assert [clip.text for clip in listing.examples] == ["cancels", "late"]
    assert "is silent" in listing.skipped[0].reason
    assert_is_the_tone(tmp_path / f"cancels{suffix}", 1)


@pytest.mark.parametrize("options", [[], ["-write_xing", 0]])
def test_a_late_cut_of_an_mp3_is_read_through_an_index(tmp_path, ffmpeg, monkeypatch, options):
    sound = np.zeros(70 * 16000)
    sound[66 * 16000 : 66 * 16000 + 1600] = 0.5 * np.sin(np.arange(1600) / 4)
    soundfile.write(tmp_path / "source.wav", sound, 16000)
    file = tmp_path / "talk.mp3"
    ffmpeg("-i", tmp_path / "source.wav", "-q:a", 4, *options, file)
    whole = load_audio(Clip(str(file)), 16000)
    read = []
    run = decoder.run

    def record_and_run(file, *arguments, **options):
        read.append(file)
        return run(file, *arguments, **options)

    monkeypatch.setattr(decoder, "run", record_and_run)
    for start_s in (65, 65.5):
        cut = load_audio(Clip(str(file), start_s=start_s, duration_s=2), 16000)
        onset, expected = (np.argmax(abs(one) > 0.2) for one in (cut, whole))
        assert (len(cut), onset + start_s * 16000) == (32000, pytest.approx(expected, abs=32))
    assert [Path(one).suffix for one in read] == [".mp3", ".mov", ".mov"]
