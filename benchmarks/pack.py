"""whisper-tiny with `pack`, beside transformers' Trainer, on clips of 1 to 8 s: python -m benchmarks.pack [SEED ...]

The clips are recordings of the Free Spoken Digit Dataset, strung together by speaker. One judge scores both sides, on
held-out clips that are never packed. A time is that of the steps, with their audio loading and features.
"""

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
LR = 5e-5
TRAINER = {"batch_size": 4, "steps": 20}
PACKED = {"batch_size": 1, "steps": 26}, {"batch_size": 2, "steps": 16}
CLIPS = {"train": 400, "test": 48}


def write_strings(split: str, folder: Path) -> Path:
    """Write clips of 1 to 8 s, each a string of digits by one speaker, and return their folder."""
    rng = random.Random(0)
    digits = read_audio(str(harness.shared(f"data/fsdd/{split}")), min_s=0.1, max_s=30).examples
    folder = folder / split
    folder.mkdir()
    rows = [("file_name", "transcription")]
    while len(rows) <= CLIPS[split]:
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
        per_device_train_batch_size=TRAINER["batch_size"],
        max_steps=TRAINER["steps"],
        warmup_steps=TRAINER["steps"] // 10,
        learning_rate=LR,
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


def with_pack(data: Path, out: Path, **settings) -> tuple[WhisperForConditionalGeneration, float]:
    """Train with nbmem, and return what `with_trainer` does. It validates on two clips, as the judge comes later."""
    few = data.parent / "few.csv"
    few.write_text("file_name,transcription\ntest/1.wav,one\ntest/2.wav,two\n")
    recipe = nbmem.Recipe("whisper-tiny", data=data, validation_data=few, options={"pack": True}, lr=LR, **settings)
    run = nbmem.train(recipe.replace(sample_share=0, eval_every=1000), out)
    return WhisperForConditionalGeneration.from_pretrained(run.model), sum(one["seconds"] for one in run.history.steps)


def rows(seeds: list[int], folder: Path) -> Iterator[list]:
    def row(title: str, length: dict, model: WhisperForConditionalGeneration, seconds: float) -> list:
        steps = "{steps} x {batch_size}".format(**length)
        return [title, steps, seed, f"{seconds:.0f}", f"{word_error_rate(model, processor, test):.1%}"]

    data, test = (write_strings(split, folder) for split in CLIPS)
    processor = WhisperProcessor.from_pretrained(HUB_ID, language="en", task="transcribe")
    for seed in seeds:
        yield row("Trainer", TRAINER, *with_trainer(processor, data, seed))
        for index, length in enumerate(PACKED):
            yield row("pack", length, *with_pack(data, folder / f"run-{seed}-{index}", seed=seed, **length))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        columns = "", "steps x batch", "seed", "seconds", "WER"
        harness.print_table(columns, rows(list(map(int, sys.argv[1:] or (0, 1, 2))), Path(name)))
