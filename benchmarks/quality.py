"""What weights of 12 and 16 bits cost in quality.

python -m benchmarks.quality [whisper|ddpm|smollm2|digits] [--all]
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from unittest import mock

from PIL import Image

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.seeds import seed_for
from nbmem.techniques.rounding import Rounder
from nbmem.training.loader import Schedule
from nbmem.training.loop import open_trainer
from nbmem.worker.doctor import plain_plan

SEEDS = 0, 1, 2
WITH_ALL = "--all" in sys.argv  # Also fp16-true, and rounding to nearest.


def quiet(*_: object) -> None:
    """Report no progress."""


def fine_tune(recipe: Recipe, data: Dataset, *, nearest: bool = False, scored: bool = False, **changes) -> dict:
    """Take the steps of a run, without its checkpoints and samples, and return the scores on the validation data."""
    steps = changes.get("steps", recipe.steps)
    plan = plain_plan(recipe, **{"steps": steps, "warmup_steps": steps // 10} | changes)
    family = load_family(plan.recipe)
    data = data.preprocessed(family)
    schedule = Schedule(family, data.training, plan.recipe)
    to_nearest = mock.patch.object(Rounder, "round_into", lambda _, target, exact, seed: target.copy_(exact))
    examples = [*schedule.examples_used(), *data.validation]
    with (
        to_nearest if nearest else contextlib.nullcontext(),
        open_trainer(family, plan, Device(hardware.this_cpu()), examples, quiet) as trainer,
    ):
        for step in range(1, steps + 1):
            batch = trainer.collator.for_training(schedule.examples(step), seed_for(plan.recipe.seed, step))
            trainer.train_step(step, batch, schedule.lr(step))
        return trainer.validate(data.validation, scored=scored, progress=quiet).scores


def compare_rounding(recipe: Recipe, data: Dataset, **settings) -> None:
    """Print each precision's gain as a share of fp32's.

    A gain is from that precision's own starting loss, because rounding the weights once shifts that too.
    """
    settings |= {"optimizer": "adafactor", "step_in_backward": True, "clipping": "previous"}
    precisions = ["fp32", "int12", "bf16-true"]
    if WITH_ALL:
        precisions.append("fp16-true")

    def roundings(precision: str) -> list[str]:
        if precision == "fp32":
            return [""]
        if WITH_ALL and precision.endswith("true"):
            return ["stochastic", "to nearest"]
        return ["stochastic"]

    def rows() -> Iterator[list[str]]:
        gain_in_fp32 = None
        for precision in precisions:
            before = fine_tune(recipe, data, precision=precision, **settings | {"steps": 1, "lr": 1e-30})["loss"]
            for rounding in roundings(precision):
                how = settings | {"precision": precision, "nearest": rounding == "to nearest"}
                losses = [fine_tune(recipe, data, seed=seed, **how)["loss"] for seed in SEEDS]
                gain = before - statistics.mean(losses)
                if gain_in_fp32 is None:
                    gain_in_fp32 = gain
                by_seed = ", ".join(f"{loss:.4g}" for loss in losses)
                yield [precision, rounding, f"{before:.4g}", by_seed, f"{gain / gain_in_fp32:.1%}"]

    print(f"\n{recipe.model}, train={recipe.train}, {recipe.steps} steps of {recipe.batch_size}, lr {recipe.lr:g}")
    harness.print_table(["precision", "rounding", "loss before", "after, by seed", "share of fp32's gain"], rows())


def spoken_digits(**settings) -> Recipe:
    folder = harness.shared("data/fsdd")
    return Recipe("whisper-tiny", data=folder / "train", validation_data=folder / "test", **settings)


def whisper() -> None:
    """Compare on spoken digits. Only the decoder trains, on a cached encoder, so that all the runs take minutes."""
    recipe = spoken_digits(train="decoder", batch_size=2, steps=15, lr=5e-6)
    data = Dataset.read(recipe)
    compare_rounding(recipe, Dataset(data.training[10::40], data.validation[::21]), encoders="cache")


def ddpm() -> None:
    """Compare on squares of a photographed page. The model knows ordinary photographs too well to gain from them."""
    with tempfile.TemporaryDirectory() as folder, Image.open(harness.shared("data/photos/text.png")) as page:
        for left, top in itertools.product(range(0, page.width - 63, 64), (0, 64)):
            page.crop((left, top, left + 64, top + 64)).save(f"{folder}/{left:03d}-{top}.png")
        recipe = Recipe("ddpm-cifar10", data=folder, batch_size=1, steps=12, lr=5e-6)
        data = Dataset.read(recipe)
        squares = sorted(data.training + data.validation, key=lambda square: square.file)
        compare_rounding(recipe, Dataset(squares[:-4], squares[-4:]))


def smollm2() -> None:
    recipe = Recipe("smollm2-135m", data=harness.shared("data/text/e2e/train.csv"), batch_size=1, steps=8, lr=1e-5)
    data = Dataset.read(recipe)
    compare_rounding(recipe, Dataset(data.training[::20], data.validation[::5]))


def digits() -> None:
    """Repeat `benchmarks.pretrained digits` at the leanest. Checkpointing and offload would change no number."""
    recipe = spoken_digits(batch_size=4, steps=60, lr=5e-5)
    leanest = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "clipping": "previous"}
    scores = fine_tune(recipe, Dataset.read(recipe), scored=True, **leanest)
    harness.print_table(["loss", "WER"], [[f"{scores['loss']:.4f}", f"{scores['wer']:.1%}"]])


if __name__ == "__main__":
    known = {one.__name__: one for one in (whisper, ddpm, smollm2, digits)}
    for name in [word for word in sys.argv[1:] if word != "--all"] or known:
        known[name]()
