"""How much of a step on a free Colab is work other than matrix products and attention, with plain and fused layers.

SIMULATED_GPU=hollow python -m tests.simulated_gpu python -m benchmarks.work_shares [NAME ...]

Each model takes the plan that it gets by default, with `replay=0`. The forecast gives the time. The same step then runs
on the simulated GPU, through torch's CUDA path, where its launches and bytes are counted and priced at the same rates.
The optimizer's update counts as other work.
"""

import sys
from collections.abc import Iterator
from unittest import mock

import torch
import torch.fx.experimental._config

from benchmarks import harness
from benchmarks.launches import T4, measure_step
from nbmem import Recipe
from nbmem.forecast.trace import Tracer
from nbmem.memory.kernel_times import kernel_bytes, kernel_seconds
from nbmem.memory.torch_compat import EagerMode
from nbmem.memory.tracker import tensors_in
from nbmem.run_plan import Plan
from nbmem.techniques import apply
from nbmem.training.trainer import Trainer
from nbmem.worker.jobs import forecast
from tests import simulated_gpu

# Each model's options. Qwen3-4B has the mean length of Unsloth's published run, which took 643 tokens a second.
MODELS = {"qwen3-0.6b": {}, "qwen3-4b": {"max_tokens": 906}, "qwen3-8b": {}, "z-image": {}, "wan2.1-1.3b": {}}
PRODUCTS = "mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"
COLUMNS = "model", "layers", "forecast, s", "tokens/s", "other work", "simulated", "launches", "other work's GB"


class Ledger(EagerMode):
    """Adds up the time of the device's products and of its other operations, and the bytes of the others."""

    def __init__(self) -> None:
        super().__init__()
        self.products_s = 0.0
        self.others_s = 0.0
        self.others_bytes = 0

    def dispatch(self, func, args, kwargs):
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        is_on_device = all(tensor.device.type != "cpu" for tensor in tensors_in([args, result]) if tensor.ndim)
        only_describes = func.is_view or "empty" in name or name in ("_unsafe_view", "set_", "is_pinned")
        if only_describes or not is_on_device or next(tensors_in([args, result]), None) is None:
            return result
        call = T4, func, args, {key: value for key, value in kwargs.items() if key != "out"}, result
        if name in PRODUCTS or "attention" in name:
            self.products_s += kernel_seconds(*call)
        else:
            self.others_s += kernel_seconds(*call)
            self.others_bytes += kernel_bytes(*call)
        return result


def forecast_share(tracer: Tracer, plan: Plan) -> tuple[float, float]:
    """Return the forecast seconds of a step's computing, and the share of them that is other work."""
    ledger = Ledger()
    train_step = Trainer.train_step

    def watched_step(*arguments, **keywords):
        with ledger:
            return train_step(*arguments, **keywords)

    with mock.patch.object(Trainer, "train_step", watched_step):
        compute_s = Tracer(tracer.family, tracer.data, T4).step(plan).compute_s
    return compute_s, 1 - ledger.products_s / compute_s


def rows(model: str) -> Iterator[list[str]]:
    answer = forecast(Recipe(model, replay=0, options=MODELS[model]), T4)
    plan, tracer = answer.plan, answer.tracer
    assert plan.recipe.micro_batch_size == plan.recipe.batch_size, "A dry run traces only two micro-batches."
    tokens = tracer._worst_batches(plan.recipe, [])[0]["ids"].numel() if model.startswith("qwen") else 0
    simulated_gpu.set_capacity(2**50)  # With plain layers, the same plan needs more memory.
    for layers, fuse_layers in {"plain": lambda *_: None, "fused": apply.fuse_layers}.items():
        with mock.patch.object(apply, "fuse_layers", fuse_layers):
            seconds, share = forecast_share(tracer, plan)
            counted = Ledger()
            launches = measure_step(plan, is_fused=True, caps=False, watch=counted).all_launches
        yield [
            model,
            layers,
            f"{seconds:.2f}",
            f"{tokens / seconds:,.0f}" if tokens else "",
            f"{share:.1%}",
            f"{counted.others_s / (counted.others_s + counted.products_s):.1%}",
            f"{launches:,}",
            f"{counted.others_bytes / 1e9:,.0f}",
        ]


if __name__ == "__main__":
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
    harness.print_table(COLUMNS, (row for model in sys.argv[1:] or MODELS for row in rows(model)))
