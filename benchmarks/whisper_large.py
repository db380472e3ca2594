"""Large Whispers with every parameter trained: forecasts for real GPUs, and real runs here.

python -m benchmarks.whisper_large [forecasts|offloaded|released]

The run with no offload is in benchmarks.beside_trainer, which times it against transformers' Trainer.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nbmem
from benchmarks import harness
from nbmem.data.audio import audio_example, load_audio
from nbmem.data.keypad import write_keypad_clips
from nbmem.forecast.wording import describe
from nbmem.units import format_bytes

LEANEST = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True}
FORECASTS = [
    ("t4", {"batch_size": 8, "checkpointing": "deep", "offload": "off"} | LEANEST),
    ("t4", {"batch_size": 8, "checkpointing": "blocks", "offload": "off"} | LEANEST),
    ("t4", {"batch_size": 8}),
    ("2080ti", {"batch_size": 8, "precision": "fp32", "offload": "off"}),
]


def forecasts() -> None:
    """Print forecasts for real GPUs. They have no data, and so assume the longest transcripts that Whisper takes."""

    def row(card: str, asked: dict) -> list[str]:
        estimate = nbmem.estimate(nbmem.Recipe("whisper-large-v3", **asked), card)
        names = (*LEANEST, "checkpointing", "micro_batch_size")
        chosen = {name: getattr(estimate.recipe, name) for name in names if name not in asked}
        sizes = estimate.peak_bytes, estimate.peak_bytes + estimate.overhead_bytes, estimate.host_bytes
        return [card, describe(asked), describe(chosen), *map(format_bytes, sizes), "yes" if estimate.fits else "no"]

    columns = "card", "asked", "chosen", "tensors", "with overhead", "host RAM", "fits"
    harness.print_table(columns, (row(*case) for case in FORECASTS))


def rehearsal(folder: Path, **settings) -> nbmem.Recipe:
    """Return a recipe with random weights. At batch 1 the peak is the head's gradient, which `deep` does not lower."""
    write_keypad_clips(folder, clips=2, seed=0)
    defaults = {"random_weights": True, "data": folder, "batch_size": 1, "steps": 2, "checkpointing": "blocks"}
    return nbmem.Recipe("whisper-large-v3", **defaults | LEANEST | settings)


def offloaded() -> None:
    """Train whisper-large-v3 in 1.5 GiB of GPU memory, with its weights on disk."""
    with tempfile.TemporaryDirectory() as folder:
        result = harness.train(rehearsal(Path(folder), gpu_memory="1.5GiB", host_memory="1.5GiB", offload="disk"))
    harness.print_table(harness.FORECAST_COLUMNS, [harness.against_forecast("offloaded", result)])
    print(f"\nLosses: {result['losses']}")


def released() -> None:
    """Train the released large-v3-turbo on spoken digits with one command, and run its export in transformers."""
    import torch
    from transformers import pipeline

    digits = harness.shared("data/fsdd")
    with tempfile.TemporaryDirectory() as folder:
        held = Path(folder, "held")
        held.mkdir()
        rows = (digits / "test/metadata.csv").read_text().splitlines()[1::130]
        for name, text in (row.split(",") for row in rows):
            Path(shutil.copy(digits / "test" / name, held)).with_suffix(".txt").write_text(text)
        flags = {"model": "whisper-large-v3-turbo", "data": digits / "train", "validation_data": held} | LEANEST
        flags |= {"checkpointing": "deep", "batch_size": 1, "steps": 4, "sample_share": 0, "out": f"{folder}/run"}
        command = [sys.executable, "-m", "nbmem", "train", "--json"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        result["forecast"] = nbmem.Run(flags["out"]).forecast
        harness.print_table(harness.FORECAST_COLUMNS, [harness.against_forecast(result["forecast"].hardware, result)])
        print(f"\nLosses: {result['losses']}. Validation: {result['before']}, then {result['after']}.", flush=True)
        listen = pipeline("automatic-speech-recognition", result["model"], dtype=torch.float32, device="cpu")
        assert all(weight.isfinite().all() for weight in listen.model.parameters())
        sound = load_audio(audio_example(str(digits / "test" / rows[0].split(",")[0])), 16000)
        print(f"transformers hears {listen(sound)['text']!r} in {rows[0]}.")


if __name__ == "__main__":
    parts = {"forecasts": forecasts, "offloaded": offloaded, "released": released}
    for name in sys.argv[1:] or ["forecasts", "offloaded"]:
        parts[name]()
