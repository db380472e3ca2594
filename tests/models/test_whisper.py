"""Whisper's labels, its generation config and its export."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoConfig, WhisperForConditionalGeneration, pipeline

import nbmem
from nbmem import InputError, Recipe, cli, hardware
from nbmem.data.audio import load_audio, read_audio
from nbmem.data.clips import Clip
from nbmem.data.examples import Listing
from nbmem.data.keypad import write_keypad_clips
from nbmem.models import catalog
from nbmem.models.family import load_family
from nbmem.models.reading import read_data
from nbmem.training.weights import build_empty
from nbmem.worker import jobs


def transcribe(folder, examples):
    recogniser = pipeline("automatic-speech-recognition", str(folder))
    return [recogniser(load_audio(example, 16000))["text"].strip() for example in examples]


def write_clips(folder, rows, columns=("transcription",), seconds=1):
    """Write an audio folder with a tone of its own for each row."""
    folder.mkdir(exist_ok=True)
    for index in range(len(rows)):
        tone = np.sin(2 * np.pi * (300 + 700 * index) * np.arange(16000 * seconds) / 16000)
        soundfile.write(folder / f"{index}.wav", 0.3 * tone, 16000)
    with (folder / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("file_name", *columns), *((f"{at}.wav", *row) for at, row in enumerate(rows))])
    return folder


def edited(recipe, folder, generation, **config):
    """Return the recipe with a copy of its model that has these changes. With `generation` None it has no such file."""
    shutil.copytree(recipe.model, folder)
    for file, changes in ((folder / "config.json", config), (folder / "generation_config.json", generation)):
        if changes is None:
            file.unlink()
        else:
            file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return recipe.replace(model=folder)


def screened(recipe):
    """Return the family, set up on all the recipe's clips, and those clips as it takes them."""
    family = load_family(recipe)
    listing, _ = read_data(recipe)
    family.task.setup(listing.examples)
    return family, family.task.preprocess(listing)


def spelled(family, example, timed=False):
    return family.task.tokens.tokenizer.decode(family.task.tokens.labels(example, timed), decode_with_timestamps=True)


@pytest.mark.parametrize("size", ["tiny", "base.en", "small"])
def test_the_catalog_counts_what_it_builds(size):
    entry = catalog.models()[f"whisper-{size}"][1]
    assert build_empty(load_family(Recipe(entry.name)).model.network()).num_parameters() == entry.parameters


@pytest.mark.parametrize("size", ["medium", "large-v3", "large-v3-turbo"])
def test_the_catalog_states_the_released_architecture(shared, size):
    released = AutoConfig.from_pretrained(shared / f"models/configs/whisper-{size}").to_dict()
    stated = catalog.models()[f"whisper-{size}"][1].configs["config.json"]
    assert all(released[name] == value for name, value in stated.items() if name != "pad_token_id")


def test_pretrained_whisper_hears_through_us_what_the_pipeline_hears_from_our_export(shared, train_here, tmp_path):
    clips = read_audio(str(shared / "data/ljspeech"), min_s=0.1, max_s=30).examples
    data = tmp_path / "list.csv"
    with data.open("w", newline="") as file:
        csv.writer(file).writerows([("file_name", "transcription"), (clips[1].file, clips[1].text)])
    other = tmp_path / "other.csv"
    other.write_text(f"file_name,transcription\n{clips[7].file},{clips[7].text}\n")
    run = train_here(Recipe("whisper-tiny", data=other, validation_data=data, train="decoder", steps=1, lr=1e-6))
    assert "Language: English (en). Task: transcribe." in run.history.notices
    assert run.before["wer"] < 0.3
    assert transcribe(run.model, clips[1:2]) == [run.history.samples[1][0]["text"]]
    for name in ("config", "generation_config", "preprocessor_config", "tokenizer", "tokenizer_config", "vocab"):
        assert (run.model / f"{name}.json").is_file()


def test_the_export_decodes_in_the_language_that_was_trained(tiny, train_here):
    run = train_here(tiny("whisper").replace(options={"language": "Swahili"}, precision="fp16-true"))
    model, loading = WhisperForConditionalGeneration.from_pretrained(run.model, output_loading_info=True)
    assert not any(loading.values())
    assert (model.generation_config.language, model.dtype) == ("sw", torch.float32)


def test_labels_are_the_tokenizers_own_with_and_without_timestamps():
    family = load_family(Recipe("whisper-tiny", options={"language": "sw", "task": "translate"}))
    family.task.setup([])
    tokens, example = family.task.tokens, Clip("", "Hi there", segments=((0.5, 1.0, "Hi"), (1.2, 2.0, "there")))
    decoded = [
        tokens.tokenizer.decode(tokens.labels(example, timed), decode_with_timestamps=True) for timed in (False, True)
    ]
    assert decoded[0] == "<|sw|><|translate|><|notimestamps|> Hi there<|endoftext|>"
    assert decoded[1] == "<|sw|><|translate|><|0.50|> Hi<|1.00|><|1.20|> there<|2.00|><|endoftext|>"
    timed = [
        len(family.task.inputs(example, torch.Generator().manual_seed(seed), True)["labels"]) for seed in range(20)
    ]
    assert set(timed) == {6, 9}
    screened = family.task.preprocess(Listing([example, Clip("long.wav", "word " * 500)]))
    assert screened.examples == [example] and "tokens, past 448" in screened.skipped[0].reason


def test_a_transcript_of_too_many_words_is_named_without_a_tokenizer(tmp_path):
    write_keypad_clips(tmp_path, clips=2, seed=0)
    (tmp_path / "metadata.csv").write_text(f"file,text\npress-000.wav,one\npress-001.wav,{'word ' * 500}\n")
    listing, _ = read_data(Recipe("whisper-large-v3", data=tmp_path))
    assert [clip.text for clip in listing.examples] == ["one"]
    assert listing.skipped[0].file.endswith("press-001.wav") and "500 words" in listing.skipped[0].reason


def test_a_rehearsal_needs_no_tokenizer_and_an_english_model_no_other_language(monkeypatch):
    monkeypatch.setattr("nbmem.models.source.Source.local", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    family = load_family(Recipe("whisper-large-v3", random_weights=True))
    family.task.setup([])
    assert family.task.tokens.decode(family.task.tokens.labels(Clip("", "jambo"))) == "jambo"
    with pytest.raises(InputError, match="only transcribes English"):
        load_family(Recipe("whisper-tiny.en", random_weights=True, options={"language": "sw"})).task.setup([])


def test_the_pipeline_writes_all_that_was_trained_and_each_clip_in_its_language(tiny, train_here, tmp_path):
    """The base forbids every byte, and to begin with a space or to end at once."""
    barred = {"suppress_tokens": list(range(256)), "begin_suppress_tokens": list(range(257)), "no_repeat_ngram_size": 2}
    rows = [("[aaa]", "English"), ("你", "sw-KE"), ("", "en")]
    data = write_clips(tmp_path / "data", rows, ("transcription", "language"))
    recipe = edited(tiny("whisper"), tmp_path / "base", barred | {"language": "sw", "_from_model_config": True})
    held = shutil.copytree(data, tmp_path / "held")
    recipe = recipe.replace(data=data, validation_data=held, options={"keep_silent": True}, sample_share=0)
    run = train_here(recipe.replace(batch_size=3, steps=120, lr=4e-3, eval_every=120, save_every=120))
    assert "Language: English (en), Swahili (sw). Task: transcribe." in run.history.notices
    assert run.after["cer"] == 0
    files = [str(data / f"{index}.wav") for index in range(3)]
    listen = pipeline("automatic-speech-recognition", str(run.model))
    assert [listen(soundfile.read(file)[0])["text"].strip() for file in files] == ["[aaa]", "你", ""]
    features = listen.feature_extractor([soundfile.read(file)[0] for file in files], sampling_rate=16000)
    detected = listen.model.detect_language(torch.tensor(np.array(features.input_features)))
    assert listen.tokenizer.convert_ids_to_tokens(detected) == ["<|en|>", "<|sw|>", "<|en|>"]
    assert listen.tokenizer.convert_tokens_to_ids("z") in listen.model.generation_config.suppress_tokens
    shutil.move(data, tmp_path / "moved")
    again = jobs.export(folder=run.folder, to=tmp_path / "again", save="last", format="model")
    assert (tmp_path / again / "generation_config.json").read_text() == (
        run.model / "generation_config.json"
    ).read_text()
    assert [one["text"] for one in jobs.sample(run.folder, [tmp_path / "moved/1.wav"], hardware.this_cpu())] == ["你"]


@pytest.mark.parametrize("text", ["请坐", "สวัสดี", "আমি", '"Stop" (now): ♪'])
def test_the_released_suppressions_give_way_to_what_is_trained_and_to_nothing_else(text):
    family = load_family(Recipe("whisper-tiny"))
    family.task.setup([Clip("", text)])
    base, labels = family.source.config("generation_config.json"), family.task.tokens.labels(Clip("", text))[3:]
    assert labels[0] in base["begin_suppress_tokens"] or set(labels) & set(base["suppress_tokens"])
    assert set(family.task.generation["suppress_tokens"]) == set(base["suppress_tokens"]) - set(labels)
    assert set(family.task.generation["begin_suppress_tokens"]) == set(base["begin_suppress_tokens"]) - {labels[0]}
    assert all(family.task.generation[key] == base[key] for key in ("lang_to_id", "task_to_id", "alignment_heads"))


def test_without_the_data_only_control_tokens_stay_suppressed():
    family = load_family(Recipe("whisper-tiny"))
    family.task.setup([])
    assert min(family.task.generation["suppress_tokens"]) > family.task.tokens.end
    assert not family.task.generation["begin_suppress_tokens"]
    assert "language" not in family.task.generation


SWAHILI_TRANSLATION = [[1, 259], [2, 260], [3, 265]]


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ({"language": "<|sw|>", "task": "translate"}, {}),
        ({"language": "swahili", "task": "translate"}, {"forced_decoder_ids": [[1, 258]]}),
        ({"forced_decoder_ids": SWAHILI_TRANSLATION, "lang_to_id": None, "max_length": 5}, {}),
        (None, {"forced_decoder_ids": SWAHILI_TRANSLATION}),
    ],
)
def test_a_fine_tune_as_the_base_keeps_its_language_and_gets_a_whole_config(tiny, tmp_path, generation, config):
    recipe = edited(tiny("whisper"), tmp_path / "base", generation, **config)
    family, data = screened(recipe)
    assert spelled(family, data.examples[0]).startswith("<|sw|><|translate|>")
    whole = load_family(tiny("whisper")).source.config("generation_config.json")
    whole = whole | {"language": "sw", "task": "translate", "transformers_version": None}
    assert all(family.task.generation[key] == value for key, value in whole.items() if value)
    assert screened(recipe.replace(options={"language": "en"}))[0].task.generation["language"] == "en"


def test_a_run_that_recorded_nothing_goes_on_in_english_whatever_the_base_and_the_columns_say(tiny, tmp_path):
    recipe = edited(tiny("whisper"), tmp_path / "base", {"language": "sw"})
    clip, stored = Clip("", "a", language="sw", task="translate"), {}
    for _ in range(2):
        family = load_family(recipe)
        family.task.from_data = stored
        family.task.setup([clip])
        stored = json.loads(json.dumps(family.task.from_data))
        assert spelled(family, clip).startswith("<|en|><|transcribe|>") and family.task.generation["language"] == "en"


def test_columns_give_each_clip_its_prompt_unless_an_option_does(tiny, tmp_path):
    rows = [("a", "Kiswahili", "translation"), ("b", "swa", "transcribe"), ("c", "en_US", "asr"), ("d", "rw", "asr")]
    recipe = tiny("whisper").replace(data=write_clips(tmp_path, [*rows, rows[1]], ("text", "language", "task")))
    family, data = screened(recipe)
    expected = [("sw", "translate"), ("sw", "transcribe"), ("en", "transcribe"), ("sw", "transcribe")]
    assert [spelled(family, clip).split("<|no")[0] for clip in data.examples[:4]] == [
        f"<|{language}|><|{task}|>" for language, task in expected
    ]
    assert [clip.text for clip in family.task.probe_examples(data.examples)] == ["d"]
    assert any("('rw')" in text for text in data.notices)
    family, data = screened(recipe.replace(options={"language": "en", "task": "translate"}))
    assert set(map(family.task.tokens.prompts.of, data.examples)) == {("en", "translate")}
    assert any("`language=en` holds for every clip" in text and "Kiswahili, swa, rw" in text for text in data.notices)


def test_usual_names_and_codes_of_languages_are_understood():
    names = {
        "zh": ["Mandarin", "zh-TW", "cmn_hans_cn", "Chinese (Simplified)", "中文"],
        "pt": ["pt-BR", "por", "Brazilian Portuguese", "Português"],
        "no": ["no", "nb_NO", "Norwegian Bokmål"],
        "tl": ["Filipino", "fil_ph", "Tagalog"],
        "ht": ["Haitian Creole"],
        "jw": ["jv", "Javanese"],
        "my": ["Burmese"],
        "he": ["iw"],
        "yue": ["yue_hant_hk"],
    }
    read = catalog.families()["whisper"].read_options
    assert {code: {read({"language": name})["language"] for name in some} for code, some in names.items()} == {
        code: {code} for code in names
    }
    for name, advice in (("Kinyarwanda", "closest related"), ("nan-tw", "closest related"), ("Swahli", "Swahili\\.$")):
        with pytest.raises(InputError, match=advice):
            read({"language": name})


def test_control_tokens_are_used_as_such_or_refused(tmp_path):
    used = {
        "<|startoftranscript|><|de|><|translate|><|notimestamps|> Hi<|endoftext|>": (
            "<|de|><|translate|><|notimestamps|> Hi<|endoftext|>"
        ),
        "<|0.00|> Hi<|0.50|><|1.20|> there<|2.04|>": (
            "<|de|><|translate|><|0.00|> Hi<|0.50|><|1.20|> there<|2.00|><|endoftext|>"
        ),
        "<|1.5|>Late<|2|>": "<|de|><|translate|><|1.50|> Late<|2.00|><|endoftext|>",
        "<|nospeech|>": "<|de|><|translate|><|notimestamps|><|endoftext|>",
    }
    refused = ["a <|en|> b", "<|laugh|>", "<|0.00|> a", "<|0.00|> a<|1.00|> b", "<|1.00|> a<|0.50|>", "<|0|> a<|9|>"]
    write_clips(tmp_path, [[text] for text in (*used, *refused)], seconds=2)
    with pytest.raises(InputError, match="marks some clips as translations"):
        screened(Recipe("whisper-tiny", data=tmp_path))
    family, data = screened(Recipe("whisper-tiny", data=tmp_path, options={"task": "translate"}))
    assert [spelled(family, clip, bool(clip.segments)) for clip in data.examples] == list(used.values())
    assert [clip.text for clip in data.examples] == ["Hi", "Hi there", "Late", ""]
    assert len({one.file for one in data.skipped}) == len(refused)
    assert spelled(family, data.examples[3], timed=True).endswith("<|translate|><|0.00|><|endoftext|>")
    assert family.task.generation["max_initial_timestamp_index"] == 75


def test_an_empty_transcript_is_skipped_with_the_option_that_keeps_it(tmp_path):
    listing, _ = read_data(Recipe("whisper-tiny", data=write_clips(tmp_path, [["a"], [""]])))
    assert len(listing.examples) == 1 and "keep_silent" in listing.skipped[0].reason


def test_a_window_that_cuts_a_segment_off_ends_with_that_segments_start(tmp_path):
    write_clips(tmp_path, [["a"]], seconds=80)
    rows = [(1, 12, "one"), (12, 25, "two"), (26, 40, "three"), (40, 50, "four"), (54, 70, "after a long pause")]
    lines = [f"0.wav,{start},{end},{text}" for start, end, text in rows]
    (tmp_path / "metadata.csv").write_text("\n".join(["file,start,end,text", *lines]))
    family, data = screened(Recipe("whisper-tiny", data=tmp_path))
    assert [[one.duration_s for one in family.task.variants(clip)] for clip in data.examples] == [[24, 30], [24], [16]]
    plain, window = (
        family.task.tokens.tokenizer.decode(
            family.task.inputs(one, torch.Generator(), True)["labels"][2:], decode_with_timestamps=True
        )
        for one in family.task.variants(data.examples[0])
    )
    assert plain == "<|notimestamps|> one two<|endoftext|>"
    assert window == "<|0.00|> one<|11.00|><|11.00|> two<|24.00|><|25.00|><|endoftext|>"
    assert len(family.task.largest_inputs(data.examples[:1])["labels"]) == 10


def test_clips_that_do_not_say_whether_they_are_translations_are_a_question(tiny, tmp_path):
    rows = [("a", "translate"), ("b", "transcribe"), ("c", "read")]
    with pytest.raises(InputError, match=r"2\.wav") as refusal:
        screened(tiny("whisper").replace(data=write_clips(tmp_path / "both", rows, ("text", "task"))))
    assert (refusal.value.setting, list(refusal.value.choices)) == ("task", ["transcribe", "translate"])
    family, data = screened(tiny("whisper").replace(data=write_clips(tmp_path / "one", rows[1:], ("text", "task"))))
    assert set(map(family.task.tokens.prompts.of, data.examples)) == {("en", "transcribe")}


def test_a_token_that_has_no_embedding_gets_its_clip_skipped(tiny, tmp_path):
    recipe = edited(tiny("whisper"), tmp_path / "base", {}, vocab_size=266)  # It ends before the timestamps.
    data = write_clips(tmp_path / "data", [["plain"], ["<|0.00|> timed<|0.50|>"]])
    _, listing = screened(recipe.replace(data=data))
    assert [clip.text for clip in listing.examples] == ["plain"]
    assert "no embedding" in listing.skipped[0].reason


def masked_frames(family, clip, seed):
    """Return the frames that are all zero in a clip's features, as a training step gets them."""
    [encoder] = family.task.encoders()
    features = encoder.inputs(family.task.vary(clip, random.Random(seed)))["features"]
    return (features == 0).all(0).nonzero().flatten().tolist()


def test_spec_augment_is_applied_where_the_config_asks_for_it(tiny, tmp_path):
    recipe = edited(tiny("whisper"), tmp_path / "base", {}, apply_spec_augment=True, mask_time_prob=0.3)
    recipe = recipe.replace(data=write_clips(tmp_path / "data", [["a"]]))
    family, data = screened(recipe)
    [clip] = data.examples
    [encoder] = family.task.encoders()
    masks = [masked_frames(family, clip, seed) for seed in (0, 0, 1)]
    assert masks[0] == masks[1] != masks[2]
    for frames in masks:  # Three spans of 10, which may overlap, within the clip's 100 frames and not in the padding.
        assert 10 < len(frames) <= 30 and max(frames) < 100
    assert encoder.never_cached
    assert encoder.inputs(clip)["features"].all(), "Validation is not masked."

    turned_off, _ = screened(recipe.replace(options={"spec_augment": False}))
    released_run = load_family(recipe)
    released_run.task.from_data = {"usual": {"language": "en", "task": "transcribe"}, "per_clip": True}
    released_run.task.setup([clip])
    for family in (turned_off, released_run):
        assert masked_frames(family, clip, 0) == []
        assert not family.task.encoders()[0].never_cached


def test_our_subclasses_give_the_loss_and_gradients_of_transformers_own_model(tiny):
    family, data = screened(tiny("whisper"))
    theirs = WhisperForConditionalGeneration.from_pretrained(tiny("whisper").model)
    ours = family.model.network().build()
    ours.load_state_dict(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    clip = data.examples[0]
    features = family.task.encoders()[0].inputs(clip)["features"][None]
    labels = family.task.inputs(clip, torch.Generator(), False)["labels"][None]

    batch = {"encoded": ours.model.encoder(features)[0], "labels": labels}
    total, count = family.task.loss(ours, batch, torch.float32, random.Random(0))
    their_loss = theirs(features, labels=labels).loss
    torch.testing.assert_close(total / count, their_loss)
    (total / count).backward()
    their_loss.backward()
    torch.testing.assert_close(ours.model.encoder.conv1.weight.grad, theirs.model.encoder.conv1.weight.grad)
    torch.testing.assert_close(ours.proj_out.weight.grad, theirs.proj_out.weight.grad)


@pytest.mark.slow
def test_the_demo_shows_a_clear_gain(tmp_path, capsys):
    assert cli.main(["demo", "--out", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["after"]["wer"] < 0.3 < 0.9 < result["before"]["wer"]
    clips = read_audio(result["recipe"]["validation_data"], min_s=0.1, max_s=30).examples[:5]
    heard = [sample.text for sample in nbmem.Run(tmp_path).sample(*(clip.file for clip in clips))]
    assert transcribe(result["model"], clips) == heard
