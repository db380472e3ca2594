"""What whisper-tiny forgets of ordinary English when it learns spoken digits, with `replay_data` and without.

python -m benchmarks.forgetting_speech [--seeds 0 1 2] [--steps N] [--sides replayed plain]

The reference data has only eight recorded sentences, so Piper (`pip install piper-tts`) speaks more. No sentence that
is scored is replayed. Plain transformers judges every side, after Whisper's own normalizer, which makes "two" a 2.
"""

import argparse
import csv
import itertools
import json
import tempfile
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jiwer
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig
from transformers import pipeline

import nbmem
from benchmarks import harness
from benchmarks.forgetting_data import QUESTIONS
from nbmem.data.sound import audio_example, load_audio

Clips = list[tuple[Path, str]]  # Each with its transcript.
SIDES = "replayed", "plain"
REPLAYED_VOICES = "en_US-john-medium", "en_US-ljspeech-medium"
OTHER_VOICE = "en_GB-cori-high"
REPLAYED_CLIPS = 64


def load_voice(name: str) -> PiperVoice:
    locale, speaker, quality = name.split("-")
    file = f"en/{locale}/{speaker}/{quality}/{name}.onnx"
    return PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", one) for one in (file, f"{file}.json")))


def speak(sentences: Sequence[str], voice_names: Sequence[str], folder: Path) -> Clips:
    """Write a clip of each sentence into a new folder, by the voices in turn, and the same at every call."""
    voices = itertools.cycle(map(load_voice, voice_names))
    folder.mkdir()
    clips = [(folder / f"{number}.wav", sentence) for number, sentence in enumerate(sentences)]
    for (path, sentence), voice in zip(clips, voices, strict=False):
        with wave.open(str(path), "wb") as sound:
            voice.synthesize_wav(sentence, sound, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return clips


def general_sentences() -> list[str]:
    """Return the first sentences of some word problems."""
    lines = harness.shared("data/text/gsm8k/train.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["question"].split(". ")[0] for line in lines[:REPLAYED_CLIPS]]


def recorded_sentences() -> Clips:
    speech = harness.shared("data/ljspeech")
    with (speech / "metadata.csv").open(encoding="utf-8") as file:
        lines = csv.reader(file, delimiter="|", quoting=csv.QUOTE_NONE)
        return [(speech / f"wavs/{name}.wav", text) for name, _, text in lines]


def spoken_digits() -> Clips:
    folder = harness.shared("data/fsdd/test")
    with (folder / "metadata.csv").open(encoding="utf-8") as file:
        return [(folder / row["file_name"], row["transcription"]) for row in csv.DictReader(file)][::5]


def word_error_rates(model: str | Path, sets: Sequence[Clips]) -> Iterator[str]:
    transcriber = pipeline("automatic-speech-recognition", str(model), device="cpu")
    for clips in sets:
        sounds = [load_audio(audio_example(str(file)), 16_000) for file, _ in clips]
        heard = transcriber(sounds, batch_size=8, generate_kwargs={"language": "en", "num_beams": 1, "max_length": 64})
        normalize = transcriber.tokenizer.normalize
        rate = jiwer.wer([normalize(text) for _, text in clips], [normalize(one["text"]) for one in heard])
        yield f"{rate:.1%}"


def rows(asked: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    speak(general_sentences(), REPLAYED_VOICES, folder / "general")
    in_same_voices = speak(list(QUESTIONS), REPLAYED_VOICES, folder / "same")
    in_another_voice = speak(list(QUESTIONS), [OTHER_VOICE], folder / "other")
    sets = spoken_digits(), in_same_voices, recorded_sentences(), in_another_voice
    yield ["the base", "", *word_error_rates("openai/whisper-tiny", sets)]
    (folder / "held-out").mkdir()  # Validation is kept short, as the judge comes later.
    for file, text in sets[0][:2]:
        (folder / "held-out" / file.name).write_bytes(file.read_bytes())
        (folder / "held-out" / f"{file.stem}.txt").write_text(text)
    data = {"data": harness.shared("data/fsdd/train"), "validation_data": folder / "held-out"}
    digits = nbmem.Recipe("whisper-tiny", **data, steps=asked.steps, sample_share=0)
    for seed in asked.seeds:
        for side in asked.sides:
            general = folder / "general" if side == "replayed" else None
            recipe = digits.replace(replay_data=general, seed=seed, eval_every=10**6)
            yield [side, seed, *word_error_rates(nbmem.train(recipe, folder / f"{side}-{seed}").model, sets)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, help="In place of the default length.")
    columns = "", "seed", "WER, 40 digits", "64 questions", "8 recorded sentences", "the questions in another voice"
    with tempfile.TemporaryDirectory() as scratch:
        harness.print_table(columns, rows(parser.parse_args(), Path(scratch)))
