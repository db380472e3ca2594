"""`predict` against plain transformers on the export."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from nbmem import InputError, Recipe, cli, hardware
from nbmem.api import client
from nbmem.data.audio import audio_example, load_audio
from nbmem.data.subtitles import find_cues
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.language import generation, sampler
from nbmem.models.language.vision import tiny as vision_tiny
from nbmem.questions import Asker
from nbmem.runs.folder import RunFolder
from nbmem.worker import jobs, predicting

ANSWER_TOKENS = 16  # The tiny recipe's `sample_tokens`.
PROMPTS = ["What is 1 + 2?", "=2+2", "And what, after all that, is 3 + 0?", "What is 4 + 1?"]


@pytest.fixture(autouse=True)
def worker_in_this_process(monkeypatch):
    def ask(job, on_progress=lambda _: None, **arguments):
        if arguments.get("to"):
            arguments["to"] = str(arguments["to"])
        return json.loads(json.dumps(jobs.run(job, arguments, Asker(on_progress))))

    monkeypatch.setattr(client, "ask_once", ask)
    monkeypatch.setattr(sampler, "ASKED_ANSWER_TOKENS", ANSWER_TOKENS)


_RUNS = {}


@pytest.fixture
def language_run(tiny, train_here):
    if "language" not in _RUNS:
        _RUNS["language"] = train_here(tiny("language").replace(steps=10, lr=1e-3, sample_share=0, replay=0))
    return _RUNS["language"]


def answers_of(folder, prompts):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        length = inputs["input_ids"].shape[1]
        written = model.generate(**inputs, do_sample=False, max_new_tokens=ANSWER_TOKENS)
        answers.append(tokenizer.decode(written[0, length:]).removesuffix("<|end|>"))
    return answers


def test_a_table_gets_transformers_answers_and_a_bad_row_loses_no_other(language_run, tmp_path, capsys):
    asked = [*PROMPTS[:2], "", "x" * 300, *PROMPTS[2:]]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(asked)])
    command = ["predict", str(language_run.folder), str(tmp_path / "in.csv"), "--json", "--to"]
    assert cli.main([*command, str(tmp_path / "out.csv")]) == 0
    assert [one["input"][-5:] for one in json.loads(capsys.readouterr().out)["failed"]] == ["row 4", "row 5"]

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == list("012345") and rows[1]["prompt"] == "'=2+2"
    assert "empty prompt" in rows[2]["error"] and "the model reads 256" in rows[3]["error"]
    expected = answers_of(language_run.model, PROMPTS)
    assert [row["prediction"].removeprefix("'") for row in rows if not row["error"]] == expected
    assert len(set(expected)) > 1
    assert {file.name for file in tmp_path.iterdir()} == {"in.csv", "out.csv"}

    before = (tmp_path / "in.csv").read_bytes()
    for to in ("in.csv", "out.csv", "out.xlsx", "out.srt"):
        assert cli.main([*command, str(tmp_path / to)]) == 2
    assert (tmp_path / "in.csv").read_bytes() == before and len(list(tmp_path.iterdir())) == 2


def test_a_strength_is_tried_as_it_is_exported(language_run):
    predicted = language_run.predict(PROMPTS[:1], strength=0.3)
    assert predicted.path == language_run.folder / "predictions.csv"
    assert [predicted[0]["prediction"]] == answers_of(language_run.export(strength=0.3), PROMPTS[:1])
    assert [predicted[0]["prediction"]] != answers_of(language_run.model, PROMPTS[:1])


def test_a_full_gpu_halves_the_batch_and_a_crash_keeps_what_is_done(language_run, tmp_path, monkeypatch):
    answer_batch = generation._answer_batch

    def with_little_room(trainer, processor, batch):
        if len(batch) > 1:
            raise torch.OutOfMemoryError
        if "crash" in batch[0].request.text:
            raise ZeroDivisionError
        return answer_batch(trainer, processor, batch)

    monkeypatch.setattr(generation, "_answer_batch", with_little_room)
    monkeypatch.setattr(sampler.TextPredictor, "requests_at_once", 4)
    with pytest.raises(ZeroDivisionError):
        language_run.predict([*PROMPTS, "crash"], tmp_path / "out.jsonl")
    assert [file.name for file in tmp_path.iterdir()] == ["out-unfinished.jsonl"]
    kept = [json.loads(line) for line in (tmp_path / "out-unfinished.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in kept] == answers_of(language_run.model, PROMPTS)


def test_a_file_that_takes_the_name_meanwhile_is_kept(language_run, tmp_path, monkeypatch):
    answer_batch = generation._answer_batch

    def while_a_file_is_saved(*arguments):
        (tmp_path / "out.csv").write_text("mine")
        return answer_batch(*arguments)

    monkeypatch.setattr(generation, "_answer_batch", while_a_file_is_saved)
    assert language_run.predict(PROMPTS, tmp_path / "out.csv").path == tmp_path / "out-2.csv"
    assert (tmp_path / "out.csv").read_text() == "mine"


def test_a_prompt_gets_the_system_prompt_that_all_the_training_data_had(tiny, tmp_path):
    def chat(system, *texts):
        roles = "system", "user", "assistant"
        return [{"role": role, "content": text} for role, text in zip(roles, (system, *texts), strict=False)]

    def asked(systems, prompt):
        rows = [json.dumps({"messages": chat(system, f"Say {at}", "No")}) for at, system in enumerate(systems)]
        (tmp_path / "chats.jsonl").write_text("\n".join(rows))
        recipe = tiny("language").replace(data=tmp_path / "chats.jsonl")
        family = load_family(recipe)
        family.task.setup(Dataset.read(recipe).training)
        return [turn.text for turn in family.sampler.requests([prompt], [])[0].turns]

    assert asked(["Refuse."] * 6, "Hi") == ["Refuse.", "Hi"]
    assert asked(["Refuse."] * 6, json.dumps(chat("Agree.", "Hi"))) == ["Agree.", "Hi"]
    assert asked(["Refuse.", "Deny."] * 3, "Hi") == ["Hi"]


def test_sample_reads_a_file_of_prompts(language_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:2]))
    samples = language_run.sample(tmp_path / "prompts.txt", PROMPTS[3])
    assert [one.input for one in samples] == [*PROMPTS[:2], PROMPTS[3]]
    with pytest.raises(InputError, match="There is no folder or file at"):
        language_run.sample("promts.txt")


def test_speech_of_any_length_is_transcribed_and_subtitled(tiny, train_here, tmp_path):
    """The encoder is cached in training, and the tiny Whisper's window is 2 s."""
    recipe = tiny("whisper").replace(train="decoder", encoders="cache", steps=25, lr=5e-3, sample_share=0)
    run = train_here(recipe)
    clips = sorted(Path(recipe.data).glob("*.wav"))[:3]
    (tmp_path / "in/sub").mkdir(parents=True)
    for clip in clips:
        shutil.copy(clip, tmp_path / "in")
    sounds = [soundfile.read(clip, dtype="float32")[0] for clip in clips]
    soundfile.write(tmp_path / "in/sub/long.flac", np.concatenate([np.pad(one, (0, 32000)) for one in sounds]), 16000)
    (tmp_path / "in/broken.wav").write_bytes(b"not a sound")

    progress = []
    broken, *short, long = run.predict(tmp_path / "in", tmp_path / "out.jsonl", on_progress=progress.append)
    assert (broken["file"], broken["prediction"], long["file"]) == ("broken.wav", None, "sub/long.flac")
    assert "Predicting (1 of 5)" in progress
    model = transformers.WhisperForConditionalGeneration.from_pretrained(run.model)
    processor = transformers.WhisperProcessor.from_pretrained(run.model)
    written = model.generate(**processor(sounds, sampling_rate=16000, return_tensors="pt"))
    expected = [text.strip() for text in processor.batch_decode(written, skip_special_tokens=True)]
    assert [row["prediction"] for row in short] == expected and all(expected)

    with pytest.raises(InputError, match="An SRT file holds one recording"):
        run.predict(tmp_path / "in", tmp_path / "all.srt")
    run.predict(tmp_path / "in", tmp_path / "subtitles")
    assert len(list((tmp_path / "subtitles").rglob("*.srt"))) == 4
    cues = find_cues((tmp_path / "subtitles/sub/long.srt").read_text())
    assert len(cues) == 3 and "".join(cue[2] for cue in cues).replace("\n", "") == long["prediction"].replace(" ", "")


@pytest.mark.slow
def test_released_whisper_gives_transformers_transcripts(shared, train_here):
    voice = shared / "data/ljspeech"
    run = train_here(Recipe("whisper-tiny", data=voice, steps=1, batch_size=1, lr=1e-6, sample_share=0))
    clips = sorted(voice.glob("wavs/*.wav"))[:3]
    pipeline = transformers.pipeline("automatic-speech-recognition", run.model)
    sounds = [load_audio(audio_example(clip), 16000) for clip in clips]
    expected = [pipeline(sound, generate_kwargs={"num_beams": 1})["text"].strip() for sound in sounds]
    assert [row["prediction"] for row in run.predict(clips)] == expected and len(set(expected)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wenet", "sd", "svd", "f5"])
def test_the_other_families_predict(family, tiny, train_here, tmp_path):
    recipe = tiny(family).replace(steps=1, sample_share=0)
    run = train_here(recipe)
    inputs = {"wenet": "*.wav", "svd": "*.png"}.get(family)
    if family == "svd":
        from PIL import Image

        Image.new("RGB", (64, 64), "red").save(tmp_path / "red.png")
    asked = sorted(Path(tmp_path if family == "svd" else recipe.data).rglob(inputs))[:2] if inputs else ["one", "two"]
    predicted = run.predict([*asked, "gone.wav" if inputs else " "], tmp_path / "out.csv")
    assert len(predicted.failed) == 1 and predicted[-1]["prediction"] is None
    if family == "wenet":
        assert [row["prediction"] for row in predicted[:-1]] == [one.text for one in run.sample(*asked)]
    else:
        assert all((tmp_path / row["prediction"]).stat().st_size for row in predicted[:-1])


@pytest.mark.slow
def test_a_model_that_reads_pictures_takes_files_or_a_table(train_here, tmp_path):
    recipe = vision_tiny.write_tiny(tmp_path).replace(steps=1, sample_share=0)
    run = train_here(recipe)
    by_file = run.predict(sorted(Path(recipe.data).glob("*.png")))
    by_table = run.predict(recipe.data)
    assert (len(by_file), len(by_table), by_file.failed, by_table.failed) == (12, 12, [], [])
    sampled = run.sample(Path(recipe.data, "0-0.png"))[0].text.removesuffix(generation.CUT_OFF)
    assert by_file[0]["prediction"] == by_table[0]["prediction"] == sampled


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("family", ["whisper", "language"])
def test_it_predicts_at_a_strength_on_a_gpu_that_training_filled(family, tiny, train_here, tmp_path):
    """Whisper's encoder was cached in training. It now stays in the model, so as much again is offloaded."""
    recipe = tiny(family).replace(steps=1, sample_share=0, replay=0)
    inputs = PROMPTS[:2]
    if family == "whisper":
        recipe = recipe.replace(train="decoder", encoders="cache")
        inputs = [str(file) for file in sorted(Path(recipe.data).glob("*.wav"))[:2]]
    run = train_here(recipe)

    def predicted(name):
        return predicting.predict(run.folder, inputs, str(tmp_path / name), hardware.find("here"), strength=0.5)

    with_room = predicted("a.csv")
    files = RunFolder(run.folder)
    files.update_plan(estimate=files.read_plan()["estimate"] | {"peak_bytes": 2**50})
    assert predicted("b.csv")["rows"] == with_room["rows"] and with_room["failed"] == []
