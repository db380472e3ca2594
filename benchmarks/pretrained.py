"""Two released models fine-tuned on real data, and their exports loaded without nbmem.

python -m benchmarks.pretrained [digits|photos] [FOLDER]

A FOLDER keeps the run, so that the same command again only checks its export.
"""

import sys
import tempfile
from pathlib import Path

import nbmem
from benchmarks import harness
from benchmarks.quality import spoken_digits
from nbmem.data.audio import load_audio, read_audio
from nbmem.models.recognition import error_rates
from nbmem.ui.terminal import run_text

CHECKED_EVERY = 10  # Of the validation clips.


def train(recipe: nbmem.Recipe, folder: Path) -> nbmem.Run:
    """Train, and print the run's summary and its memory beside the forecast."""
    run = nbmem.train(recipe, folder)
    print(run_text(run))
    result = run.to_dict() | {"forecast": run.forecast}
    harness.print_table(harness.FORECAST_COLUMNS, [harness.against_forecast(recipe.model, result)])
    return run


def digits(folder: Path) -> None:
    """Train whisper-tiny on spoken digits, and compare its samples with those of transformers' pipeline."""
    from transformers import pipeline

    run = train(spoken_digits(batch_size=4, steps=60), folder)
    clips = read_audio(run.recipe.validation_data, min_s=0.1, max_s=30).examples[::CHECKED_EVERY]
    recogniser = pipeline("automatic-speech-recognition", str(run.model))
    theirs = [recogniser(load_audio(clip, 16000))["text"].strip() for clip in clips]
    ours = [sample.text for sample in run.sample(*(clip.file for clip in clips))]
    same = sum(our_text == their_text for our_text, their_text in zip(ours, theirs, strict=True))
    wer = error_rates([clip.text for clip in clips], theirs)["wer"]
    print(f"\nThe pipeline gives our transcript for {same} of {len(clips)} clips, with a WER of {wer:.1%}.")


def photos(folder: Path) -> None:
    """Train a DDPM on a few photographs, and draw from its export with diffusers."""
    from diffusers import DiffusionPipeline

    run = train(nbmem.Recipe("ddpm-cifar10", data=harness.shared("data/photos"), batch_size=4, steps=20), folder)
    image = DiffusionPipeline.from_pretrained(run.model)(num_inference_steps=3).images[0]
    print(f"\nThe pipeline loads the export, and draws an image of {image.size}.")


if __name__ == "__main__":
    parts = {"digits": digits, "photos": photos}
    for name in sys.argv[1:2] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(sys.argv[2] if len(sys.argv) > 2 else scratch))
