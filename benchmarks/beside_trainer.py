"""nbmem beside transformers' Trainer: the same model, batch, tensors and allocator settings, each in a fresh process.

python -m benchmarks.beside_trainer [same|within|decoder|large|large-dry]
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import nbmem
from benchmarks import harness, whisper_large
from benchmarks.turns import in_turns
from nbmem.data.keypad import write_keypad_clips
from nbmem.forecast.cost_model import MARGIN
from nbmem.units import format_bytes

COLUMNS = "", "mean step, s", "median step, s", "tensors", "whole process"


def stock(recipe: nbmem.Recipe, folder: Path) -> dict:
    """Train with Trainer, and return its figures."""
    return harness.train_with_peer("stock_trainer", recipe, folder)


def ours(recipe: nbmem.Recipe) -> dict:
    """Train with nbmem, while the notebook's live plot draws on the same cores. Return its figures."""
    with mock.patch("nbmem.api.run.in_notebook", lambda: True):
        return harness.train(recipe)


def compare(title: str, their_recipe: nbmem.Recipe, our_recipe: nbmem.Recipe, folder: Path) -> None:
    """Run both sides in turns, and print their times and memory."""
    theirs, mine = in_turns(partial(stock, their_recipe, folder), partial(ours, our_recipe))

    def figures(one: dict) -> list[float]:
        # Each side had the machine for half of the time on its clock.
        steps_s = [seconds / 2 for seconds in one["steps_s"][-len(theirs["steps_s"]) :]]
        return [statistics.mean(steps_s), statistics.median(steps_s), one["peak_bytes"], one["host_peak_bytes"]]

    rows = [
        [name, *(f"{seconds:.2f}" for seconds in figures(one)[:2]), *map(format_bytes, figures(one)[2:])]
        for name, one in (("Trainer", theirs), ("nbmem", mine))
    ]
    rows.append(["nbmem / Trainer", *(f"{a / b:.3f}" for a, b in zip(figures(mine), figures(theirs), strict=True))])
    print(f"\n{title}: {mine['forecast'].recipe}")
    harness.print_table(COLUMNS, rows)
    harness.print_table(harness.FORECAST_COLUMNS[:-1], [harness.against_forecast(title, mine)[:-1]])


def small(folder: Path, **settings) -> nbmem.Recipe:
    """Return a recipe for whisper-small on two keypad tones, which are in no language that it could hear."""
    write_keypad_clips(folder / "clips", clips=2, seed=0)
    defaults = {"data": folder / "clips", "batch_size": 1, "steps": 17, "precision": "fp32", "optimizer": "adamw"}
    return nbmem.Recipe("whisper-small", options={"language": "en"}, **defaults | settings)


def same(folder: Path) -> None:
    """Compare both sides with the same plain settings."""
    recipe = small(folder, checkpointing="off", step_in_backward=False)
    compare("same settings", recipe, recipe, folder)


def within(folder: Path) -> None:
    """Compare both sides within the memory that Trainer needs with gradient checkpointing.

    At batch 1 Trainer has no micro-batch to give up, so checkpointing is its fastest in that memory.
    That memory leaves Trainer no margin, so the plan gets none either. The run is held to it.
    """
    recipe = small(folder, checkpointing="blocks")
    peak_bytes = stock(recipe.replace(steps=2), folder)["peak_bytes"]
    plan = nbmem.plan(small(folder, gpu_memory=int(peak_bytes / (1 - MARGIN))))
    compare("within Trainer's memory", recipe, plan.replace(gpu_memory=peak_bytes), folder)


def decoder(folder: Path) -> None:
    """Compare with a frozen encoder. There is one training clip, so every timed step is past the first epoch."""
    recipe = small(folder, train="decoder", checkpointing="off")
    compare("decoder", recipe, recipe, folder)


def large(folder: Path) -> None:
    """Compare on whisper-large-v3 with random weights."""
    recipe = whisper_large.rehearsal(folder / "clips", offload="off", steps=4)
    compare("whisper-large-v3", recipe, recipe, folder)


def large_dry(_: Path) -> None:
    """Forecast Trainer's memory. Its loops are restated here, because it cannot run on tensors without data.

    It needs `pip install lomo-optim`.
    """
    import torch
    from transformers import WhisperForConditionalGeneration
    from transformers.optimization import Adafactor

    from nbmem.models.family import load_family

    def peak_bytes(dtype: torch.dtype, autocast: bool, adalomo: bool) -> int:
        config = load_family(nbmem.Recipe("whisper-large-v3")).model.config
        with nbmem.dry_run("a100") as memory:
            model = WhisperForConditionalGeneration._from_config(config, dtype=dtype).train()
            model.gradient_checkpointing_enable()
            if adalomo:
                from lomo_optim import AdaLomo

                for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
                    convolution.weight.requires_grad_(False)  # It fails on tensors of three dimensions.
                optimizer = AdaLomo(model)
            else:
                optimizer = Adafactor(model.parameters(), lr=1e-5, scale_parameter=False, relative_step=False)
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                inputs = {"input_features": torch.zeros(1, 128, 3000, dtype=dtype), "labels": torch.ones(1, 8).long()}
                loss = model(**inputs, use_cache=False).loss
            if adalomo:
                optimizer.fused_backward(loss, 1e-5)
            else:
                loss.backward()
                optimizer.step()
        return memory.peak_bytes

    cases = {
        "fp32, Adafactor": (torch.float32, False, False),
        "bf16=True, Adafactor": (torch.float32, True, False),
        "bf16 weights, Adafactor": (torch.bfloat16, False, False),
        "fp32, adalomo": (torch.float32, False, True),
        "bf16 weights, adalomo": (torch.bfloat16, False, True),
    }
    rows = ([name, format_bytes(peak_bytes(*case))] for name, case in cases.items())
    harness.print_table(["Trainer, with checkpointing", "tensors, forecast"], rows)


if __name__ == "__main__":
    benchmarks = {"same": same, "within": within, "decoder": decoder, "large": large, "large-dry": large_dry}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as folder:
            benchmarks[name](Path(folder))
