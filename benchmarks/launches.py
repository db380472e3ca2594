"""Full-size steps on the simulated GPU, with nothing computed: kernel launches, memory traffic and waits of the host.

SIMULATED_GPU=hollow python -m tests.simulated_gpu python -m benchmarks.launches [NAME ...]

With `colab:` before its name, a model steps with the plan that it gets on a free Colab, within the T4's memory.
"""

import collections
import contextlib
import dataclasses
import sys
from unittest import mock

import torch
import torch.fx.experimental._config

from benchmarks import harness
from nbmem import Recipe, hardware
from nbmem.memory.device import Device
from nbmem.run_plan import Plan
from nbmem.techniques import fused, fused_layers
from nbmem.techniques.steppers import FusedStepper, PlainStepper
from nbmem.techniques.updater import Updater
from nbmem.training import trainer as training
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.engines import whole
from nbmem.training.loader import Collator
from nbmem.training.weights import stored_tensors
from nbmem.units import format_bytes, total_bytes
from nbmem.worker.jobs import forecast
from tests import simulated_gpu

LEAN = {"precision": "fp16-true", "optimizer": "adafactor", "step_in_backward": True, "checkpointing": "blocks"}
BATCH_SIZES = {"whisper-large-v3": 8, "qwen3-8b": 2, "flux.1-dev": 1}
PLANNED = "flux.1-dev", "flux.2-klein-4b", "z-image", "wan2.1-1.3b"
T4 = hardware.find("t4")
OTHER_KERNELS = "unpack", "rotate", "gate", "gate_gradients", "score_logits", "logit_gradients"  # Not the update's.
COLUMNS = "model", "launches in updates, plain", "fused", "in all, plain", "fused", "bytes a parameter", "waits", "peak"


@dataclasses.dataclass
class Figures:
    """Of one step."""

    update_launches: int = 0
    all_launches: int = 0
    waits: int = 0
    update_bytes: int = 0  # That the fused updates read and write.
    parameters: int = 0
    peak_bytes: int = 0


def reader_without_values(_, model, *__):
    """Return a reader whose weights are never written, and so take no RAM."""
    tensors = stored_tensors(model)

    def read(name: str) -> torch.Tensor:
        return torch.empty(tensors[name].shape, dtype=torch.half if tensors[name].is_meta else tensors[name].dtype)

    return read


def measure_step(plan: Plan, *, is_fused: bool, caps: bool, watch=None) -> Figures:
    """Take one step on the worst batch, inside the context `watch`. Without `caps`, the GPU's memory is no limit."""
    recipe = plan.recipe
    tracer = forecast(recipe, T4).tracer
    model = build_frozen_as_asked(tracer.family, recipe)
    device = Device(dataclasses.replace(T4, has_triton=is_fused), caps=caps)
    cached = cached_encoders(tracer.family, model, recipe)
    worst = tracer._worst_batches(recipe, cached)[0]
    batch = {name: device.pinned(torch.ones(one.shape, dtype=one.dtype)) for name, one in worst.items()}
    counts = collections.Counter()
    figures = Figures()
    launch = fused.launch

    def counting_launches(owner, name):
        update = getattr(owner, name)

        def counted_update(*arguments):
            counts.update(simulated_gpu.counts())
            update(*arguments)
            own_counts = simulated_gpu.counts()
            counts.update(own_counts)
            figures.update_launches += sum(own_counts.values())

        return mock.patch.object(owner, name, counted_update)

    def counted_launch(kernel, grid, **arguments):
        if kernel not in OTHER_KERNELS:
            for role, crossings in {"read": 1, "filled": 1, "edited": 2}.items():
                tensors = [*arguments.get(role, ()), *arguments.get(f"{role}_by_address", ())]
                figures.update_bytes += crossings * sum(tensor.nbytes for tensor in tensors)
        launch(kernel, grid, **arguments)

    with (
        mock.patch.object(training, "reader", reader_without_values),
        mock.patch.object(whole, "fused_problem", lambda *_: None),  # It has no values to compare.
        mock.patch.object(fused_layers, "_problem_in_trial", lambda *_: None),
        counting_launches(Updater, "_update_each"),  # With step in backward.
        counting_launches(FusedStepper, "update_all"),  # Without it.
        counting_launches(PlainStepper, "update_all"),
        mock.patch.object(fused, "launch", counted_launch),
        training.Trainer(tracer.family, model, plan, device, Collator(tracer.family, [None] * len(cached))) as trainer,
    ):
        simulated_gpu.counts()
        with watch or contextlib.nullcontext():
            trainer.train_step(1, batch, 1e-5).item()
        counts.update(simulated_gpu.counts())
        figures.waits = sum(count for name, count in counts.items() if name.startswith("sync:"))
        figures.all_launches = counts.total() - figures.waits
        figures.parameters = sum(weight.numel() for weight in trainer.engine.trained().values())
        figures.peak_bytes = total_bytes(device.meter.peak())
    return figures


def planned_row(model: str) -> list:
    answer = forecast(Recipe(model, replay=0), T4)
    plan = answer.plan
    forecast_bytes = total_bytes(answer.tracer.step(plan).peak)
    settings = f"{plan.recipe.precision}, {plan.recipe.optimizer}, offload={plan.recipe.offload}"
    title = f"{model} as planned: {settings}, forecast {format_bytes(forecast_bytes)}"
    simulated_gpu.set_capacity()
    ours = measure_step(plan, is_fused=True, caps=True)
    return [title, "", f"{ours.update_launches:,}", "", f"{ours.all_launches:,}", *last_cells(ours)]


def lean_row(model: str) -> list:
    encoders = "cache" if "flux" in model else "resident"
    plan = Plan(Recipe(model, batch_size=BATCH_SIZES[model], encoders=encoders, replay=0, **LEAN).decided())
    simulated_gpu.set_capacity(2**50)  # Without offload they need a larger GPU.
    plain = measure_step(plan, is_fused=False, caps=False)
    ours = measure_step(plan, is_fused=True, caps=False)
    launches = plain.update_launches, ours.update_launches, plain.all_launches, ours.all_launches
    return [model, *(f"{count:,}" for count in launches), *last_cells(ours)]


def last_cells(figures: Figures) -> list:
    return [f"{figures.update_bytes / figures.parameters:.1f}", figures.waits, format_bytes(figures.peak_bytes)]


def row(name: str) -> list:
    if name.startswith("colab:"):
        return planned_row(name.removeprefix("colab:"))
    return lean_row(name)


if __name__ == "__main__":
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    names = sys.argv[1:] or [*BATCH_SIZES, *(f"colab:{name}" for name in PLANNED)]
    harness.print_table(COLUMNS, map(row, names))
