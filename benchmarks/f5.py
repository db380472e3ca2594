"""F5-TTS: forecasts for a T4, the price of checkpointing, a tiny model that learns a clip, and the full size for real.

`python -m benchmarks.f5 [forecasts] [checkpointing] [overfitting] [full-size]` runs those parts, or all of them.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import soundfile
import torch

import nbmem
from benchmarks.harness import FORECAST_COLUMNS, against_forecast, print_table, shared, train
from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.f5.flow import continue_mel
from nbmem.models.f5.frames import FRAMES_PER_S
from nbmem.models.f5.tiny import write_model
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training.loop import open_trainer
from nbmem.training.weights import Weights
from nbmem.units import format_bytes, total_bytes
from nbmem.worker.jobs import forecast

# The whole batch passes at once, and nothing is offloaded.
AT_ONCE = {"batch_size": 64, "micro_batch_size": 64, "offload": "off"}
PLAIN = AT_ONCE | {"precision": "fp32", "optimizer": "adamw", "step_in_backward": False, "checkpointing": "off"}
MIXED = PLAIN | {"precision": "fp16-mixed"}
LEAN = AT_ONCE | {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "deep"}
SHARES = ("off", 0.5, "blocks")
ROUNDS = 6


def write_clips(folder: Path, ljspeech: Path, clips: list[str], frames: int | None = None) -> Path:
    """Write some of LJSpeech's clips with a list in F5-TTS's own format. With `frames`, cut each to so many."""
    rows = [line.split("|") for line in (ljspeech / "metadata.csv").read_text().splitlines()]
    texts = {name: normalised for name, _, normalised in rows}
    folder.mkdir()
    lines = ["audio_file|text"]
    for index, clip in enumerate(clips):
        wave, rate = soundfile.read(ljspeech / "wavs" / f"{clip}.wav")
        if frames:
            wave = wave[: int((frames - 0.5) / FRAMES_PER_S * rate)]
        soundfile.write(folder / f"{index}.wav", wave, rate)
        lines.append(f"{index}.wav|{texts[clip]}")
    (folder / "metadata.csv").write_text("\n".join(lines))
    return folder


def forecasts(_: Path) -> None:
    """Print the memory that each model is forecast to need on a T4."""

    def row(model: str, name: str, settings: dict) -> list[str]:
        estimate = forecast(nbmem.Recipe(model, **settings), hardware.find("t4")).estimate
        sizes = estimate.peak_bytes, estimate.breakdown["activations"], estimate.peak_bytes + estimate.overhead_bytes
        return [model, name, *map(format_bytes, sizes)]

    cases = [
        ("f5tts-v1-base", "fp32, AdamW", PLAIN),
        *(("f5tts-v1-base", f"fp16-mixed, checkpointing {one}", MIXED | {"checkpointing": one}) for one in SHARES),
        *((model, "lean", LEAN) for model in ("f5tts-v1-base", "e2tts-base", "f5-mmdit")),
    ]
    print_table(
        ("model", "settings", "tensors", "activations at the peak", "with overhead"), (row(*at) for at in cases)
    )


def checkpointing(folder: Path) -> None:
    """Print what gradient checkpointing saves and costs for each backbone, at a small size."""
    data = write_clips(folder / "data", shared("data/ljspeech"), ["LJ001-0004", "LJ001-0006"])
    held_out = write_clips(folder / "held-out", shared("data/ljspeech"), ["LJ001-0008"])

    def rows() -> Iterator[list[str]]:
        for backbone in ("DiT", "UNetT", "MMDiT"):
            torch.manual_seed(0)
            write_model(folder / backbone, backbone, dim=384, depth=6, heads=6, dim_head=64, dropout=0.1)
            recipe = nbmem.Recipe(folder / backbone, data=data, validation_data=held_out, **PLAIN)
            results = _compare_shares(recipe)
            _, plain_step_s, _ = results[0]
            for share, (peak_bytes, step_s, loss) in zip(SHARES, results, strict=True):
                extra = statistics.median(one / plain for one, plain in zip(step_s, plain_step_s, strict=True)) - 1
                yield [backbone, str(share), format_bytes(peak_bytes), f"{extra:+.0%}", f"{loss:.6f}"]

    print_table(("backbone", "checkpointing", "tensors", "extra time", "validation loss"), rows())


def _compare_shares(recipe: nbmem.Recipe) -> list[tuple[int, list[float], float]]:
    """Return for each share the peak, the processor time of each step but the first, and the validation loss."""
    family = load_family(recipe)
    data = Dataset.read(recipe).preprocessed(family)
    decided = forecast(recipe, hardware.this_cpu()).plan.recipe
    results = []
    for share in SHARES:
        device = Device(hardware.this_cpu())
        step_s = []
        with open_trainer(family, Plan(decided.replace(checkpointing=share)), device, [], _quiet) as trainer:
            for step in range(1, ROUNDS + 1):
                batch = trainer.collator.for_training(data.training, step)
                started_s = time.process_time()
                trainer.train_step(step, batch, lr=3e-4)
                step_s.append(time.process_time() - started_s)
            loss = trainer.validate(data.validation, scored=False, progress=_quiet).scores["loss"]
            results.append((total_bytes(device.meter.take_peak()), step_s[1:], loss))
    return results


def _quiet(*_: object) -> None:
    pass


def overfit(ljspeech: Path, folder: Path, run: Callable = nbmem.train) -> dict[str, float]:
    """Train on one clip. Return how far sampled frames are from its real ones, given the text and 30 frames."""
    torch.manual_seed(0)
    write_model(folder / "tiny", dim=160, text_dim=64)
    data = write_clips(folder / "clip", ljspeech, ["LJ001-0008"])
    recipe = nbmem.Recipe(folder / "tiny", data=data, steps=500, lr=3e-3, options={"sample_steps": 2})
    trained = run(recipe, folder / "run").model
    family = load_family(recipe)
    clip = Dataset.read(recipe).preprocessed(family).training[0]
    inputs = family.task.inputs(clip, torch.Generator().manual_seed(1), training=False)
    mel, ids, noise = (inputs[name][None] for name in ("mel", "ids", "noise"))
    known, real = mel[:, :30], mel[:, 30:]
    guesses = {"the clip's average frame": real.mean(1, keepdim=True)}
    for name, stage in (("before", recipe), ("after", recipe.replace(model=trained))):
        part = load_family(stage).model.network()
        model = part.build().eval().requires_grad_(False)
        weights = Weights(part, model, stage)
        model.load_state_dict({key: weights.read(key) for key in model.state_dict()})
        guesses[name] = continue_mel(model, known, ids, noise, 32, torch.float32)
    return {name: float((guess - real).abs().mean()) for name, guess in guesses.items()}


def overfitting(folder: Path) -> None:
    """Print how well a tiny model learns one clip."""
    distances = overfit(shared("data/ljspeech"), folder)
    print_table(("frames", "mean distance in log-mel"), ((name, f"{far:.2f}") for name, far in distances.items()))


def full_size(folder: Path) -> None:
    """Run one step of the full-size model with random weights, and print its memory beside the forecast."""
    data = write_clips(folder / "data", shared("data/ljspeech"), ["LJ001-0001", "LJ001-0003"] * 2, frames=800)
    held_out = write_clips(folder / "held-out", shared("data/ljspeech"), ["LJ001-0008"])
    settings = {"data": data, "validation_data": held_out, "steps": 1, "options": {"sample_steps": 1}}
    result = train(nbmem.Recipe("f5tts-v1-base", random_weights=True, **settings, **LEAN))
    print_table(FORECAST_COLUMNS, [against_forecast("f5tts-v1-base, lean, 4 x 800 frames", result)])


if __name__ == "__main__":
    parts = {part.__name__.replace("_", "-"): part for part in (forecasts, checkpointing, overfitting, full_size)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
