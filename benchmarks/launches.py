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
from nbmem.techniques import fused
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
MODELS = {"whisper-large-v3": 8, "qwen3-8b": 2, "flux.1-dev": 1}  # With their batches.
PLANNED = "flux.1-dev", "flux.2-klein-4b", "z-image", "wan2.1-1.3b"
T4 = hardware.find("t4")


def unwritten(_, model, *__):
    """A reader whose weights take no RAM."""
    tensors = stored_tensors(model)
    return lambda name: torch.empty(
        tensors[name].shape, dtype=torch.half if tensors[name].is_meta else tensors[name].dtype
    )


def step(plan: Plan, is_fused: bool) -> dict:
    recipe, tracer = plan.recipe, forecast(plan.recipe, T4).tracer
    model, device = build_frozen_as_asked(tracer.family, recipe), Device(dataclasses.replace(T4, has_triton=is_fused))
    cached = cached_encoders(tracer.family, model, recipe)
    worst = tracer._worst_batches(recipe, cached)[0]
    batch = {name: device.pinned(torch.ones(one.shape, dtype=one.dtype)) for name, one in worst.items()}
    counts, figures = collections.Counter(), collections.Counter()

    def update(*arguments, update=Updater._update_alone):
        counts.update(simulated_gpu.counts())
        update(*arguments)
        counts.update(own := simulated_gpu.counts())
        figures["in updates"] += sum(own.values())

    def launch(kernel, grid, read, edited=(), filled=(), floats=(), integers=(), by_address=((), ()), run=fused.launch):
        once, twice = [*read, *filled, *by_address[0]], [*edited, *by_address[1]]
        figures["traffic"] += sum(one.nbytes for one in once + 2 * twice) * (kernel != "unpack")
        run(kernel, grid, read, edited, filled, floats, integers, by_address)

    with (
        mock.patch.object(training, "reader", unwritten),
        mock.patch.object(whole, "fused_problem", lambda *_: None),  # It has no values to compare.
        mock.patch.object(Updater, "_update_alone", update),
        mock.patch.object(fused, "launch", launch),
        device.computing(in_16_bits=True),
        training.Trainer(tracer.family, model, plan, device, Collator(tracer.family, [None] * len(cached))) as trainer,
    ):
        simulated_gpu.counts()
        trainer.train_step(1, batch, 1e-5).item()
        counts.update(simulated_gpu.counts())
        waits = sum(count for name, count in counts.items() if name.startswith("sync:"))
        figures["traffic"] /= sum(one.numel() for one in trainer.engine.trained().values())
        return {**figures, "all": counts.total() - waits, "waits": waits, "peak": total_bytes(device.meter.peak())}


def row(name: str) -> list:
    is_planned, plain = name.startswith("colab:"), {}
    if is_planned:
        answer = forecast(Recipe(model := name.removeprefix("colab:")), T4)
        plan, forecast_bytes = answer.plan, total_bytes(answer.tracer.step(answer.plan).peak)
        settings = f"{plan.recipe.precision}, {plan.recipe.optimizer}, offload={plan.recipe.offload}"
        name = f"{model} as planned: {settings}, forecast {format_bytes(forecast_bytes)}"
    else:
        encoders = "cache" if "flux" in name else "resident"
        plan = Plan(Recipe(name, batch_size=MODELS[name], encoders=encoders, **LEAN).decided())
    with contextlib.ExitStack() as stack:
        if not is_planned:  # Without offload they need a larger GPU.
            stack.callback(simulated_gpu._ask, "limit", simulated_gpu.TOTAL_BYTES)
            simulated_gpu._ask("limit", 2**50)
            plain = step(plan, is_fused=False)
        ours = step(plan, is_fused=True)
    launches = (f"{one[key]:,}" if one else "" for key in ("in updates", "all") for one in (plain, ours))
    return [name, *launches, f"{ours['traffic']:.1f}", ours["waits"], format_bytes(ours["peak"])]


if __name__ == "__main__":
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    columns = (
        "model",
        "launches in updates, plain",
        "fused",
        "in all, plain",
        "fused",
        "bytes a parameter",
        "waits",
        "peak",
    )
    harness.print_table(columns, map(row, sys.argv[1:] or [*MODELS, *(f"colab:{name}" for name in PLANNED)]))
