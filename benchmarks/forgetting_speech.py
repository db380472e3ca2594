"""What whisper-tiny forgets of ordinary English when it learns spoken digits, with `replay_data` and without.

python -m benchmarks.forgetting_speech [--seeds 0 1 2] [--steps N] [--sides replayed plain]

The reference data has only eight recorded sentences, so Piper (`pip install piper-tts`) speaks more. What is replayed
shares neither a sentence nor a voice with what is scored. Plain transformers judges every side.
"""

import argparse
import csv
import json
import tempfile
import wave
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import pipeline

import nbmem
from benchmarks import harness
from benchmarks.forgetting_data import QUESTIONS
from nbmem.data.sound import audio_example, load_audio
from nbmem.models.recognition import error_rates

Clips = list[tuple[Path, str]]  # Each with its transcript.
SIDES = "replayed", "plain"
REPLAYED_VOICE, SCORED_VOICE = "en_US-john-medium", "en_GB-cori-high"
REPLAYED_CLIPS = 64


def speak(sentences: Sequence[str], voice_name: str, folder: Path) -> Clips:
    """Write a clip of each sentence into a new folder. Without Piper's noise, they are the same at every call."""
    from piper import PiperVoice, SynthesisConfig

    locale, speaker, quality = voice_name.split("-")
    file = f"en/{locale}/{speaker}/{quality}/{voice_name}.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (file, f"{file}.json")))
    folder.mkdir()
    clips = [(folder / f"{number}.wav", sentence) for number, sentence in enumerate(sentences)]
    for path, sentence in clips:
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
        yield f"{error_rates([text for _, text in clips], [one['text'] for one in heard])['wer']:.1%}"


def rows(asked: argparse.Namespace, folder: Path) -> Iterator[list[Any]]:
    speak(general_sentences(), REPLAYED_VOICE, folder / "general")
    sets = spoken_digits(), speak(list(QUESTIONS), SCORED_VOICE, folder / "questions"), recorded_sentences()
    yield ["the base", "", *word_error_rates("openai/whisper-tiny", sets)]
    digits = nbmem.Recipe("whisper-tiny", data=harness.shared("data/fsdd/train"), steps=asked.steps, sample_share=0)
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
    columns = "", "seed", "WER on 40 digits", "on 64 spoken questions", "on 8 recorded sentences"
    with tempfile.TemporaryDirectory() as scratch:
        harness.print_table(columns, rows(parser.parse_args(), Path(scratch)))
