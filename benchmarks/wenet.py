"""WeNet on the CPU. Name parts to run only those: checkpointing, scratch, forecast."""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import yaml

import nbmem
from benchmarks.harness import FORECAST_COLUMNS, against_forecast, print_table, shared, train
from nbmem import hardware
from nbmem.data.keypad import write_keypad_clips
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.models.wenet.folder import write_folder
from nbmem.models.wenet.network import Network
from nbmem.models.wenet.spec import CONFORMER, RELEASED_UNIT_COUNT
from nbmem.models.wenet.units import Units
from nbmem.run_plan import Plan
from nbmem.training.loader import Schedule
from nbmem.training.loop import open_trainer
from nbmem.units import format_bytes, total_bytes

STACK = {"attention_heads": 2, "linear_units": 128}
SMALL = {
    "encoder_conf": STACK | {"output_size": 48, "num_blocks": 2, "cnn_module_kernel": 7},
    "decoder": "transformer",
    "decoder_conf": STACK | {"num_blocks": 1},
    "model_conf": {"ctc_weight": 0.5, "lsm_weight": 0.1},
    # Words as units: many of these clips have fewer encoded frames than letters.
    "tokenizer_conf": {"split_with_space": True},
    "dataset_conf": {"fbank_conf": {"dither": 1.0}, "spec_aug_conf": {"max_t": 4, "max_f": 6}},
}


def full_size(folder: Path) -> nbmem.Recipe:
    """Write a full-size Conformer with random weights. `random_weights` would give it only the data's few units."""
    data = shared("data/wenet-samples/data.list")
    held_out = folder / "held-out"
    write_keypad_clips(held_out, clips=2, seed=0)
    recipe = nbmem.Recipe(
        "wenet-conformer", random_weights=True, data=data, validation_data=held_out, batch_size=2, micro_batch_size=2
    ).replace(steps=3, warmup_steps=0, lr=1e-4, precision="fp32", optimizer="adamw", step_in_backward=False)
    family = load_family(recipe)
    Dataset.read(recipe).preprocessed(family)
    model = family.model
    spare = [f"<spare{index}>" for index in range(len(model.units.symbols), RELEASED_UNIT_COUNT)]
    units = Units(model.units.symbols + spare, model.units.splitter)
    torch.manual_seed(0)
    state = Network(model.config, RELEASED_UNIT_COUNT, model.statistics).state_dict()
    steady = CONFORMER | {"dataset_conf": CONFORMER["dataset_conf"] | {"speed_perturb": False}}  # Every step alike.
    write_folder(folder, steady, model.config, units, model.statistics, state)
    return recipe.replace(model=folder, random_weights=False, clipping="global", max_grad_norm=5, offload="off")


def measure(recipe: nbmem.Recipe) -> tuple[int, float, float]:
    """Return the peak bytes, the CPU seconds of a step after the first, and the validation loss."""
    family = load_family(recipe)
    device = Device(hardware.this_cpu())
    data = Dataset.read(recipe).preprocessed(family)
    schedule = Schedule(family, data.training, recipe)
    steps_s = []
    with open_trainer(family, Plan(recipe), device, data.training, lambda *_: None) as trainer:
        for step in range(1, recipe.steps + 1):
            batch = trainer.collator.for_training(schedule.examples(step), step)
            started_s = time.process_time()
            trainer.train_step(step, batch, schedule.lr(step))
            steps_s.append(time.process_time() - started_s)
        peak_bytes = total_bytes(device.meter.take_peak())
        loss = trainer.validate(data.validation, scored=False, progress=lambda *_: None).scores["loss"]
    return peak_bytes, sum(steps_s[1:]) / len(steps_s[1:]), loss


def checkpointing(folder: Path) -> None:
    """Print what gradient checkpointing saves and costs at full size."""

    def rows(recipe: nbmem.Recipe) -> Iterator[list[object]]:
        plain_s = None
        for share in (0, 0.5, 1):
            peak_bytes, step_s, loss = measure(recipe.replace(checkpointing=share))
            plain_s = plain_s or step_s
            yield [share, format_bytes(peak_bytes), f"{step_s:.1f}", f"{step_s / plain_s - 1:+.0%}", f"{loss:.6f}"]

    print_table(("share", "tensors", "CPU s a step", "extra time", "validation loss"), rows(full_size(folder)))


def scratch(folder: Path) -> None:
    """Train a small Conformer from scratch on the spoken digits, and print its error rates."""
    (folder / "train.yaml").write_text(yaml.safe_dump(SMALL))
    data = {"data": shared("data/fsdd/train"), "validation_data": shared("data/fsdd/test")}
    before_s = children_cpu_s()
    started_s = time.monotonic()
    result = train(nbmem.Recipe(folder, random_weights=True, steps=600, eval_every=600, lr=3e-3, **data))
    rates = [f"{result[when]['wer']:.1%}" for when in ("before", "after")]
    row = [
        result["forecast"].parameters,
        *rates,
        round(children_cpu_s() - before_s),
        round(time.monotonic() - started_s),
    ]
    print_table(("parameters", "WER before", "WER after", "CPU s", "wall s"), [row])


def children_cpu_s() -> float:
    """Return the CPU time of all the workers that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def forecast(folder: Path) -> None:
    """Print a full-size run's memory beside its forecast."""
    result = train(full_size(folder).replace(checkpointing="off"))
    print_table(FORECAST_COLUMNS, [against_forecast("wenet-conformer", result)])


if __name__ == "__main__":
    for part in (checkpointing, scratch, forecast):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as temporary:
                part(Path(temporary))
