"""No column that changes what a row means is dropped or guessed, and no harmless one is asked about."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from nbmem import Recipe
from nbmem.errors import InputError
from nbmem.models import catalog
from nbmem.models.reading import SUITED_MODELS, read_data

SAID = ["The kettle is on.", "Bring two coats.", "Nobody saw it."]
GERMAN = ["Das Wasser kocht.", "Bring zwei Mäntel.", "Keiner sah es."]


@pytest.fixture
def speech(tmp_path, write_tone):
    for index in range(3):
        write_tone(f"{index}.wav", 2)
    return tmp_path


@pytest.fixture
def pictures(tmp_path):
    for name in ("0", "1", "2", "0_b", "1_b", "2_b"):
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}.png")
    return tmp_path


def write_list(folder, make_row, name="metadata.jsonl"):
    (folder / name).write_text("".join(json.dumps(make_row(index)) + "\n" for index in range(3)))
    return folder / name


def read(data, model="whisper-tiny", is_legacy=False, **settings):
    listing, _ = read_data(Recipe(model, data=data, **settings), is_legacy)
    return listing


def refusal(data, model="whisper-tiny", **settings):
    with pytest.raises(InputError) as raised:
        read(data, model, **settings)
    return raised.value


@pytest.mark.parametrize(
    "times",
    [
        {"audio": {"start_time": 0.5, "end_time": 1.5}},
        {"audio": {"offset": 0.5, "duration": 1}},
        {"segment": {"start_ms": 500, "end_ms": 1500}},
        {"audio": {"cut": {"begin": "0:00.5", "end": "0:01.5"}}},
        {"audio": {"timestamp": [0.5, 1.5]}},
        {"time": "0:00.5 - 0:01.5"},
        {"segment": {"from_s": 0.5, "to_s": 1.5}},
        {"time": {"from": "00:00:00,500", "to": "00:00:01,500"}},
    ],
    ids=str,
)
def test_times_are_used_at_any_depth(speech, times):
    def row(index):
        audio = {"path": f"{index}.wav", "sampling_rate": 8000, **times.get("audio", {})}
        return times | {"id": f"utt{index}", "audio": audio, "sentence": SAID[index]}

    write_list(speech, row)
    assert [(clip.span_s, clip.text) for clip in read(speech).examples] == [((0.5, 1), text) for text in SAID]
    if "segment" not in times and "time" not in times:
        assert [clip.span_s for clip in read(speech, is_legacy=True).examples] == [(0, 2)] * 3


def test_joined_lists_may_spell_their_keys_differently(speech):
    keys = [("audio_filepath", "text"), ("wav", "txt"), ("path", "sentence")]
    write_list(speech, lambda index: dict(zip(keys[index], (f"{index}.wav", SAID[index]), strict=True)))
    assert [clip.text for clip in read(speech).examples] == SAID


@pytest.mark.parametrize(
    "columns",
    [
        {"translation": GERMAN},
        {"extra": [{"before": text} for text in GERMAN]},
        {"metadata": [{"meaning": f"What it means is this: {text}"} for text in GERMAN]},
        {"checked": [True, False, True]},
        {"urteil": ["good", "bad", "good"]},
        {"is_valid": [True, False, True]},
        {"status": ["heard twice", "rejected", "new"]},
        {"rating": [5, 1, 4]},
        {"start_idx": [0, 800, 1600]},
        {"first_sample_offset": [800, 800, 800]},
        {"sprache": ["de", "en", "de"]},
        {"anfang": [0, 0.5, 1], "ende": [1, 1.5, 2]},
        {"start_sample": [0, 800, 1600]},
        {"clean_audio": ["2.wav", "0.wav", "1.wav"]},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_an_unknown_column_of_content_is_a_question_that_its_first_choice_settles(speech, columns):
    write_list(speech, lambda at: {"file": f"{at}.wav", "text": SAID[at]} | {key: columns[key][at] for key in columns})
    question = refusal(speech)
    assert question.setting == "columns"
    assert all(name in str(question) for name in columns)
    for settled in ({"columns": next(iter(question.choices))}, {"columns": "*=ignore"}, {"is_legacy": True}):
        assert [clip.text for clip in read(speech, **settled).examples] == SAID


def test_roles_can_be_given_to_columns_with_any_name(speech):
    rows = [f"{at}.wav;{SAID[at]};{GERMAN[at]};0,5;1,{at + 1}\n" for at in range(3)]
    (speech / "liste.csv").write_text("Datei;Englisch;Deutsch;Von;Bis\n" + "".join(rows), "utf-8")
    assert list(refusal(speech).choices) == ["Englisch=text", "Deutsch=text"]
    assert "Deutsch=text,Englisch=ignore" in refusal(speech, columns="Deutsch=text").choices
    clips = read(speech, columns="deutsch=text, englisch=ignore").examples
    assert [(clip.text, clip.start_s) for clip in clips] == [(text, 0.5) for text in GERMAN]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("sentense=text", "names sentense, but no table"),
        ("text=answer", "no use for"),
        ("text=text,file=text", "two columns"),
    ],
)
def test_a_name_or_a_role_that_does_nothing_is_refused(speech, columns, cause):
    write_list(speech, lambda at: {"file": f"{at}.wav", "text": SAID[at]})
    error = refusal(speech, columns=columns)
    assert cause in str(error)
    assert error.setting == "columns"


METADATA = {
    "common voice": lambda at: {
        **{"client_id": f"c{at}", "path": f"{at}.wav", "sentence_id": f"s{at}", "sentence": SAID[at]},
        **{"sentence_domain": "", "up_votes": at, "down_votes": at % 2, "age": ["teens", "", "fifties"][at]},
        **{"gender": "", "accents": ["Scottish English", "", "Irish English"][at], "locale": "en", "segment": ""},
    },
    "fleurs": lambda at: {
        **{"id": 900 - at, "num_samples": 16000 + at, "path": f"/old/{at}.wav", "audio": {"path": f"{at}.wav"}},
        **{"transcription": SAID[at], "raw_transcription": SAID[at].upper(), "gender": at % 2, "lang_id": 19},
    },
    "librispeech": lambda at: {"file": f"{at}.wav", "text": SAID[at], "speaker_id": at, "chapter_id": 7 * at},
    "deepspeech": lambda at: {"wav_filename": f"{at}.wav", "wav_filesize": 900 + at, "transcript": SAID[at]},
    "timit": lambda at: {"file": f"{at}.wav", "text": SAID[at], "word_detail": {"start": [0, 9], "stop": [9, 20 + at]}},
    "parler": lambda at: {"file": f"{at}.wav", "text": SAID[at], "pitch_std": 30.5 + at, "speaking_rate": 90.5 + at},
    "an audiobook": lambda at: {
        **{"file": f"{at}.wav", "text": SAID[at], "book_title": f"Volume {at} of it", "read_by": f"Reader no. {at}"},
        **{"channel": at % 2, "start_date": f"2024-03-0{at + 1}"},
    },
    "ids, dates, measures and labels": lambda at: {
        **{"file": f"{at}.wav", "text": SAID[at], "take": f"take-{at}", "when": f"2024-03-0{at + 1}"},
        **{"loudness": -20.5 - at, "sprecher": ["anna", "bernd", "anna"][at], "duration": 2.0, "project": "my book"},
    },
}


@pytest.mark.parametrize("name", METADATA)
def test_metadata_is_no_question(speech, name):
    write_list(speech, METADATA[name])
    listing = read(speech)
    assert [(clip.text, clip.span_s) for clip in listing.examples] == [(text, (0, 2)) for text in SAID]
    assert not listing.skipped


@pytest.mark.parametrize(
    "columns",
    [
        lambda at: {"original_width": 300 + at, "original_height": 400 + at, "punsafe": at / 99, "status": "success"},
        lambda at: {"label": at % 2},
        lambda at: {"comment_number": at % 2},
        lambda at: {"objects": {"bbox": [[1, 2, 3, 4 + at]], "categories": [at]}},
    ],
    ids=["laion", "a class", "flickr30k", "detections"],
)
def test_the_metadata_of_pictures_is_no_question(pictures, columns):
    write_list(pictures, lambda at: {"file_name": f"{at}.png", "text": SAID[at]} | columns(at))
    assert [one.text for one in read(pictures, "sdxl").examples] == SAID


@pytest.mark.parametrize("columns", [{"crop": [0, 0, 4, 4]}, {"xmin": 2, "xmax": 6}, {"rotation": 90}], ids=str)
def test_a_crop_is_a_question_even_if_it_is_the_same_in_each_row(pictures, columns):
    write_list(pictures, lambda at: {"file_name": f"{at}.png", "text": SAID[at]} | columns)
    assert next(iter(columns)) in str(refusal(pictures, "sdxl"))


def test_cocos_captions_are_joined_to_their_pictures(pictures):
    images = [{"id": 70 + at, "file_name": f"{at}.png", "width": 8} for at in range(3)]
    captions = [{"image_id": 70 + at, "caption": texts[at]} for texts in (SAID, GERMAN) for at in range(3)]
    (pictures / "captions.json").write_text(json.dumps({"info": {}, "images": images, "annotations": captions}))
    assert [one.captions for one in read(pictures, "sdxl").examples] == list(zip(SAID, GERMAN, strict=True))


def test_lhotses_supervisions_are_timed_from_their_cut(speech):
    def cut(at):
        supervision = {"start": 0.25, "duration": 1, "channel": 0, "text": SAID[at]}
        recording = {"id": str(at), "sources": [{"type": "file", "source": f"{at}.wav"}], "duration": 2.0}
        return {"id": f"cut{at}", "start": 0.5, "duration": 1.5, "supervisions": [supervision], "recording": recording}

    write_list(speech, cut, "cuts.jsonl")
    assert [(clip.text, clip.span_s) for clip in read(speech).examples] == [(text, (0.75, 1)) for text in SAID]


def test_a_text_in_another_language_than_its_speech_is_a_translation(speech):
    targets = ["de", "en", "fr"]
    languages = [{"source_lang": "de", "target_lang": target} for target in targets]
    write_list(speech, lambda at: {"audio_filepath": f"{at}.wav", "text": SAID[at]} | languages[at])
    listing = read(speech)
    assert [(clip.language, clip.task) for clip in listing.examples] == [("de", ""), ("de", "translate")]
    assert "translated into fr" in listing.skipped[0].reason
    assert [(clip.language, clip.task) for clip in read(speech, is_legacy=True).examples] == [("", "")] * 3


@pytest.mark.parametrize("model", ["f5tts-v1-base", "wenet-conformer"])
@pytest.mark.parametrize("marks", [{"task": "Translation"}, {"source_lang": "de", "target_lang": "en"}], ids=str)
def test_a_model_that_cannot_translate_refuses_translations(speech, model, marks):
    write_list(speech, lambda at: {"file": f"{at}.wav", "text": SAID[at]} | (marks if at else {}))
    error = refusal(speech, model)
    assert "has translations: 2 of its 3 clips" in str(error)
    assert error.setting == "model"
    for suited in error.choices:
        assert [clip.is_translation for clip in read(speech, suited).examples] == [False, True, True]
    assert len(read(speech, model, is_legacy=True).examples) == 3


def test_a_list_may_be_parquet(speech):
    rows = [{"audio": {"path": f"{at}.wav", "start": 0.5, "end": 1.0}, "text": SAID[at]} for at in range(3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), speech / "clips.parquet")
    assert [(clip.text, clip.span_s) for clip in read(speech).examples] == [(text, (0.5, 0.5)) for text in SAID]


def test_the_files_of_another_split_are_not_counted_as_skipped(speech):
    (speech / "train.tsv").write_text("path\tsentence\n0.wav\tone\n")
    (speech / "dev.tsv").write_text("path\tsentence\n1.wav\ttwo\n")
    assert [Path(skipped.file).name for skipped in read(speech).skipped] == ["2.wav"]


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ("image", "edited_image", "before and after an edit"),
        ("source", "target", "before and after an edit"),
        ("file_name", "conditioning_image", "control pictures"),
        ("image_path", "control_path_0", "control pictures"),
        ("chosen", "rejected", "preference pairs"),
        ("image", "bearbeitet", "may change what a row means: bearbeitet"),
    ],
)
def test_pairs_of_pictures_are_refused_by_name(pictures, first, second, named):
    write_list(pictures, lambda at: {first: f"{at}.png", second: f"{at}_b.png", "prompt": "make it blue"})
    assert named in str(refusal(pictures, "sdxl"))
    if second != "bearbeitet":
        assert named in str(refusal(pictures, "sdxl", options={"prompt": "a dog"}))
    listing = read(pictures, "sdxl", columns={first: "ignore", second: "file"})
    assert [Path(one.file).name for one in listing.examples] == ["0_b.png", "1_b.png", "2_b.png"]
    assert not listing.skipped


def test_a_second_picture_in_a_list_with_no_header_is_a_question(pictures):
    (pictures / "pairs.tsv").write_text("".join(f"{at}.png\t{at}_b.png\t{SAID[at]}\n" for at in range(3)))
    assert refusal(pictures, "sdxl").setting == "columns"


def test_a_list_of_captions_in_a_cell_gives_alternatives(pictures):
    write_list(pictures, lambda at: {"image": f"{at}.png", "captions": [SAID[at], GERMAN[at]]})
    assert [one.captions for one in read(pictures, "sdxl").examples] == list(zip(SAID, GERMAN, strict=True))


@pytest.mark.parametrize(
    ("model", "data", "needs", "holds"),
    [
        ("smollm2-135m", "listed", "text", "speech recordings"),
        ("smollm2-135m", "listed/metadata.jsonl", "text", "speech recordings"),
        ("smollm2-135m", "beside", "text", "speech recordings"),
        ("smollm2-135m", "pictures", "text", "pictures"),
        ("sdxl", "listed", "pictures", "speech recordings"),
        ("sdxl", "listed/metadata.jsonl", "pictures", "speech recordings"),
        ("sdxl", "beside/0.wav", "pictures", "speech recordings"),
        ("sdxl", "quiz/quiz.csv", "pictures", "text"),
        ("whisper-tiny", "quiz", "speech recordings", "text"),
        ("whisper-tiny", "pictures", "speech recordings", "pictures"),
        ("svd-xt", "quiz/quiz.csv", "videos", "text"),
    ],
)
def test_data_of_another_kind_is_named_with_models_that_suit_it(tmp_path, write_tone, model, data, needs, holds):
    for folder in ("quiz", "pictures"):
        (tmp_path / folder).mkdir()
    for index in range(3):
        write_tone(f"listed/{index}.wav")
        write_tone(f"beside/{index}.wav").with_suffix(".txt").write_text(SAID[index])
        Image.new("RGB", (8, 8)).save(tmp_path / f"pictures/{index}.png")
        (tmp_path / f"pictures/{index}.txt").write_text(SAID[index])
    write_list(tmp_path / "listed", lambda at: {"file_name": f"{at}.wav", "text": SAID[at]})
    (tmp_path / "quiz/quiz.csv").write_text("question,answer\nWhere is it?,Here.\nWho is it?,Ann.\n")
    error = refusal(tmp_path / data, model)
    assert f"This model needs {needs}, and this is {holds}" in str(error)
    assert error.setting == "model"
    if not data.endswith(".wav"):
        assert read(tmp_path / data, next(iter(error.choices))).examples


def test_a_list_with_no_rows_is_not_taken_for_text(tmp_path):
    (tmp_path / "clips.csv").write_text("file_name,caption\n")
    assert "has a header, but no rows" in str(refusal(tmp_path / "clips.csv", "wan2.1-1.3b"))


def test_documents_with_pictures_in_them_are_text(pictures):
    (pictures / "guide.md").write_text("A guide, with figures.")
    assert [one.text for one in read(pictures, "smollm2-135m").examples] == ["A guide, with figures."]


def test_every_suggested_model_is_in_the_catalog():
    assert {name for models in SUITED_MODELS.values() for name in models} <= catalog.models().keys()
