"""whisper-tiny at nbmem's defaults beside transformers' Trainer at its own, on clips of 1 to 8 s.

python -m benchmarks.pack [--seeds 0 1 2] [--clips 160] [--choosing] [--sides Trainer nbmem padded]

The clips are recordings of the Free Spoken Digit Dataset, strung together by speaker. Every side takes 3 epochs at
its default rate. One judge scores them all, on clips that are never packed. A time is that of the steps, with their
audio loading and features. `padded` is nbmem with `pack=false`.

Settings are chosen with --choosing, which scores on recordings that are neither trained on nor ever reported.
"""

import argparse
import csv
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments, WhisperForConditionalGeneration, WhisperProcessor

import nbmem
from benchmarks import harness
from nbmem.data.audio import load_audio, read_audio
from nbmem.models.recognition import error_rates

HUB_ID = "openai/whisper-tiny"
RATE = 16000
SCORED_CLIPS = 96
# The data set's folder, and the takes in it, that each set of clips is made from.
RECORDINGS = {"train": ("train", range(10, 25)), "choosing": ("train", range(5, 10)), "test": ("test", range(5))}


def write_strings(split: str, count: int, folder: Path) -> Path:
    """Write clips of 1 to 8 s, each a string of digits by one speaker, and return their folder."""
    rng = random.Random(0)
    source, takes = RECORDINGS[split]
    recorded = read_audio(str(harness.shared(f"data/fsdd/{source}")), min_s=0.1, max_s=30).examples
    digits = [one for one in recorded if int(Path(one.file).stem.split("_")[2]) in takes]
    folder = folder / split
    folder.mkdir()
    rows = [("file_name", "transcription")]
    while len(rows) <= count:
        speaker = Path(rng.choice(digits).file).stem.split("_")[1]
        said = rng.sample([one for one in digits if speaker in one.file], rng.randint(2, 14))
        sound = np.concatenate([np.pad(load_audio(one, RATE), (0, RATE // 10)) for one in said])
        if RATE <= len(sound) <= 8 * RATE:
            name = f"{len(rows)}.wav"
            soundfile.write(folder / name, sound, RATE)
            rows.append((name, " ".join(one.text for one in said)))
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def features(processor: WhisperProcessor, clips: list) -> torch.Tensor:
    return processor([load_audio(one, RATE) for one in clips], sampling_rate=RATE, return_tensors="pt").input_features


def word_error_rate(model: WhisperForConditionalGeneration, processor: WhisperProcessor, folder: Path) -> float:
    """Score a model with transformers' own decoding, so that one judge serves both sides."""
    clips = read_audio(str(folder), min_s=0.1, max_s=30).examples
    heard = []
    for start in range(0, len(clips), 8):
        ids = model.eval().generate(features(processor, clips[start : start + 8]), language="en", max_new_tokens=40)
        heard += processor.batch_decode(ids, skip_special_tokens=True)
    return error_rates([one.text for one in clips], heard)["wer"]


def with_trainer(processor: WhisperProcessor, data: Path, seed: int) -> tuple[WhisperForConditionalGeneration, float]:
    """Train with transformers' Trainer. Return the model, and the seconds that its steps took."""

    def collate(clips: list) -> dict[str, torch.Tensor]:
        tokens = processor.tokenizer([f" {one.text}" for one in clips], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
        return {"input_features": features(processor, clips), "labels": labels}

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_, **__) -> None:
            self.started_s = time.monotonic()

        def on_step_end(self, *_, **__) -> None:
            self.seconds = time.monotonic() - self.started_s

    model = WhisperForConditionalGeneration.from_pretrained(HUB_ID)
    watch = Stopwatch()
    arguments = TrainingArguments(
        data.parent / "trainer",
        seed=seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        remove_unused_columns=False,
    )
    clips = read_audio(str(data), min_s=0.1, max_s=30).examples
    Trainer(model, arguments, collate, clips, callbacks=[watch]).train()
    return model, watch.seconds


def with_nbmem(data: Path, out: Path, **settings) -> tuple[WhisperForConditionalGeneration, float]:
    """Train with nbmem, and return what `with_trainer` does. It validates on two clips, as the judge comes later."""
    few = write_strings("choosing", 2, Path(tempfile.mkdtemp(dir=out.parent)))
    recipe = nbmem.Recipe("whisper-tiny", data=data, validation_data=few, **settings)
    run = nbmem.train(recipe.replace(sample_share=0, eval_every=1000), out)
    print(f"{run.recipe.steps} steps of {run.recipe.batch_size} at {run.recipe.lr:g}", file=sys.stderr)
    return WhisperForConditionalGeneration.from_pretrained(run.model), sum(one["seconds"] for one in run.history.steps)


def rows(asked: argparse.Namespace, folder: Path) -> Iterator[list]:
    data = write_strings("train", asked.clips, folder)
    scored = write_strings("choosing" if asked.choosing else "test", SCORED_CLIPS, folder)
    processor = WhisperProcessor.from_pretrained(HUB_ID, language="en", task="transcribe")
    for seed in asked.seeds:
        for side in asked.sides:
            if side == "Trainer":
                model, seconds = with_trainer(processor, data, seed)
            else:
                options = {"pack": False} if side == "padded" else {}
                model, seconds = with_nbmem(data, folder / f"{side}-{seed}", seed=seed, options=options)
            yield [side, seed, f"{seconds:.0f}", f"{word_error_rate(model, processor, scored):.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--clips", type=int, default=160, help="How many clips to train on.")
    parser.add_argument("--choosing", action="store_true")
    parser.add_argument("--sides", nargs="+", default=["Trainer", "nbmem"], choices=["Trainer", "nbmem", "padded"])
    with tempfile.TemporaryDirectory() as name:
        harness.print_table(("", "seed", "seconds", "WER"), rows(parser.parse_args(), Path(name)))
