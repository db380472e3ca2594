"""With no `language`, Whisper trains in the one that it hears, and asks where that is not clear."""

import csv
import json
import shutil

import pytest
import soundfile

from nbmem import InputError, Recipe, hardware
from nbmem.data.audio import read_audio
from nbmem.data.clips import Clip
from nbmem.data.keypad import write_keypad_clips
from nbmem.models.family import load_family
from nbmem.models.whisper.hearing import Guess, choose_language, clips_to_hear
from nbmem.models.whisper.languages import LANGUAGES, languages_written_in, main_scripts
from nbmem.worker import jobs

ENGLISH = "the ferry is late"
GERMAN = "die Fähre verspätet sich"
RUSSIAN = "паром опаздывает"
HINDI = "नाव देर से है"
CHINESE = "渡轮晚点了"


def guess(text, readiness=1.0, is_transcript=True, **probabilities):
    """Return a guess with these probabilities, and the rest spread over the other languages."""
    rest = (1 - sum(probabilities.values())) / (len(LANGUAGES) - len(probabilities))
    return Guess(Clip("a.wav", text), dict.fromkeys(LANGUAGES, rest) | probabilities, readiness, is_transcript)


def count_tokens(text):
    """Stand in for Whisper's tokenizer, which has one token for an English word and more for others."""
    return sum(1 if word in ENGLISH.split() else 2 for word in text.split())


CLEAR = {
    "sure": ([guess(GERMAN, de=0.97)], "de"),
    "the script tells twins apart": ([guess(HINDI, ur=0.6, hi=0.35)], "hi"),
    "faint English with English words": ([guess(ENGLISH, en=0.45, ko=0.2)], "en"),
    "one clip with an accent": ([*[guess(ENGLISH, en=0.99)] * 5, guess(ENGLISH, cy=0.95)], "en"),
    "Chinese with borrowed words": ([guess(f"{CHINESE} by ten minutes", zh=0.9)], "zh"),
    "a translation": ([guess(ENGLISH, is_transcript=False, zh=0.99)], "zh"),
    "a model that cannot tell": ([guess(ENGLISH, readiness=0.01, sw=0.9)], None),
}
UNCLEAR = {
    "close languages": ([guess(RUSSIAN, ru=0.5, uk=0.4)], "not sure", ["ru", "uk"]),
    "faint English with other words": ([guess(GERMAN, en=0.6, de=0.1)], "not sure", ["en", "de"]),
    "another script": ([guess(RUSSIAN, en=0.9, ru=0.02)], "in Cyrillic", ["en", "ru"]),
    "English text for Chinese speech": ([guess(ENGLISH, zh=0.99, en=0.005)], "task=translate", ["zh", "en"]),
    "two languages": ([*[guess(ENGLISH, en=0.99)] * 8, *[guess(GERMAN, de=0.99)] * 2], "several", ["en", "de"]),
    "two scripts": ([*[guess(ENGLISH, en=0.99)] * 9, guess(CHINESE, zh=0.99)], "several", ["en", "zh"]),
    "a model that cannot tell": ([guess(RUSSIAN, readiness=0.01, ru=0.1)], "cannot tell", ["ru"]),
}


@pytest.mark.parametrize("case", CLEAR)
def test_a_clear_language_is_taken(case):
    guesses, language = CLEAR[case]
    assert choose_language(guesses, "", count_tokens) == language


@pytest.mark.parametrize("case", UNCLEAR)
def test_an_unclear_language_is_a_question(case):
    guesses, cause, first_choices = UNCLEAR[case]
    with pytest.raises(InputError, match=cause) as question:
        choose_language(guesses, "", count_tokens)
    assert question.value.setting == "language"
    assert list(question.value.choices)[: len(first_choices)] == first_choices


def test_the_base_models_language_only_decides_a_close_call():
    assert choose_language([guess(RUSSIAN, ru=0.5, uk=0.4)], "uk", count_tokens) == "uk"
    assert choose_language([guess(GERMAN, de=0.97, en=0.02)], "en", count_tokens) == "de"


def test_scripts_rule_languages_out():
    assert main_scripts(["フェリーが遅れています。", "123"]) == ["Hiragana", "Katakana"]
    assert languages_written_in(main_scripts(["안녕하세요"])) == {"ko"}
    assert {"sr", "sw", "vi"} <= languages_written_in(["Latin"])
    assert not {"ru", "hi", "zh"} & languages_written_in(["Latin"])
    assert languages_written_in(main_scripts(["42"])) == set(LANGUAGES)


def test_the_clips_that_are_heard_span_the_data_and_hold_speech():
    clips = [Clip(str(index), "word") for index in range(100)]
    others = [Clip("silent"), Clip("named", "word", language="de")]
    assert [int(clip.file) for clip in clips_to_hear(others + clips)] == list(range(5, 100, 10))
    assert clips_to_hear(others) == []


def test_an_english_only_model_asks_about_another_script():
    recipe = Recipe("whisper-tiny.en")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbmem.models.whisper.files.WhisperFiles.download", lambda _: None)  # Bytes serve as tokens.
        load_family(recipe).task.setup([Clip("a.wav", ENGLISH)])
        load_family(recipe.replace(options={"language": "en"})).task.setup([Clip("a.wav", RUSSIAN)])
        with pytest.raises(InputError, match="in Cyrillic"):
            load_family(recipe).task.setup([Clip("a.wav", RUSSIAN)])


def exported_language(folder):
    return json.loads((folder / "generation_config.json").read_text()).get("language")


def test_the_language_that_is_heard_is_kept_for_a_resume_and_a_later_export(tiny, train_here, tmp_path):
    """The base has learnt to hear Swahili in everything, and its config does not say so."""
    recipe = tiny("whisper").replace(sample_share=0)
    taught = train_here(recipe.replace(options={"language": "sw"}, steps=40, lr=1e-2, eval_every=40, save_every=40))
    base = shutil.copytree(taught.model, tmp_path / "base")
    (base / "generation_config.json").unlink()

    recipe, out = recipe.replace(model=base, train="decoder", steps=2), tmp_path / "run"
    stated = train_here(recipe.replace(options={"language": "sw"}))
    train_here(recipe, out, should_stop=lambda: b'"step": 1' in (out / "events.jsonl").read_bytes())
    heard = train_here(recipe, out)
    assert (heard.before, heard.losses) == (stated.before, stated.losses)
    jobs.export(folder=out, to=tmp_path / "again", save="last", format="model")
    assert exported_language(heard.model) == exported_language(tmp_path / "again") == "sw"


def write_list(file, rows):
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows([("file_name", "transcription"), *rows])
    return file


def released_tiny(data, validation_data, **settings):
    settings = {"train": "decoder", "steps": 1, "batch_size": 1, "lr": 1e-6, "sample_share": 0} | settings
    return Recipe("whisper-tiny", data=data, validation_data=validation_data, **settings)


@pytest.fixture
def mandarin(shared, tmp_path):
    """The Mandarin sample, and a list that holds its first two seconds to validate on."""
    clip, _ = read_audio(str(shared / "data/wenet-samples/data.list"), min_s=0.1, max_s=30).examples
    sound, rate = soundfile.read(clip.file)
    soundfile.write(tmp_path / "start.wav", sound[: 2 * rate], rate)
    return clip, write_list(tmp_path / "held.csv", [("start.wav", clip.text[:5])])


@pytest.mark.slow
def test_mandarin_trains_resumes_samples_and_exports_as_chinese(mandarin, train_here, tmp_path):
    clip, held = mandarin
    recipe = released_tiny(write_list(tmp_path / "list.csv", [(clip.file, clip.text)]), held)
    run = train_here(recipe, tmp_path / "run")
    assert "Language: Chinese (zh). Task: transcribe." in run.history.notices
    assert exported_language(run.model) == "zh"

    resumed = train_here(recipe.replace(steps=2), tmp_path / "run")
    assert resumed.steps == 2
    assert exported_language(resumed.model) == "zh"
    [sample] = jobs.sample(run.folder, [clip.file], hardware.this_cpu())
    assert main_scripts([sample["text"]]) == ["Han"]


@pytest.mark.slow
def test_mandarin_with_english_texts_is_a_question(mandarin, train_here, tmp_path):
    clip, held = mandarin
    recipe = released_tiny(write_list(tmp_path / "list.csv", [(clip.file, "An analysis by estate agents")]), held)
    with pytest.raises(InputError, match=r"Chinese \(zh\).*Latin") as question:
        train_here(recipe)
    assert next(iter(question.value.choices)) == "zh"
    translating = train_here(recipe.replace(options={"task": "translate"}))
    assert "Language: Chinese (zh). Task: translate." in translating.history.notices


@pytest.mark.slow
@pytest.mark.parametrize("data", ["fsdd/train", "ljspeech", "keypad"])
def test_the_tutorials_data_is_english_without_a_question(shared, train_here, tmp_path, data):
    write_keypad_clips(tmp_path / "keypad", clips=40, seed=1)  # Those of the demo.
    write_keypad_clips(tmp_path / "held", clips=1, seed=2)
    folder = tmp_path / data if data == "keypad" else shared / "data" / data
    run = train_here(released_tiny(folder, tmp_path / "held"))
    assert "Language: English (en). Task: transcribe." in run.history.notices
