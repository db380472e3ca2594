"""Forecasts rows in one process, on whichever transformers comes first on the path. `published` starts it."""

import functools
import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import nbmem
from benchmarks.published_rows import Row, preset, read_rows
from benchmarks.published_scripts import build, steps

_models: dict[tuple, torch.nn.Module] = {}


def _model(method: str, row: Row) -> torch.nn.Module:
    """Return a row's model. Rows without an optimizer leave it as they found it, so one serves them all."""
    if row["optimizer"] != "none":
        return build(row)
    key = method, row["model"], row["attention"], row["weight_dtype"]
    if key not in _models:
        _models[key] = build(row)
    _models[key].zero_grad()
    return _models[key]


def dry_run(row: Row) -> int:
    """Return the peak that `nbmem.dry_run` forecasts for the row's script."""
    with nbmem.dry_run(preset(row)) as memory:
        for _ in steps(_model("dry", row), row):
            pass
    return memory.peak_bytes


def sixteen_bytes(row: Row) -> int:
    """Return the rule of thumb for Adam: a weight, a gradient and two moments, each in fp32."""
    return 16 * row["spec"]["parameters"]


def accelerate_rule(row: Row) -> int:
    """Return what `accelerate estimate-memory` prints under "Training using Adam" for the row's dtype."""
    from accelerate.commands.estimate import estimate_training_usage

    return max(estimate_training_usage(_fp32_bytes(row), row["weight_dtype"]).values())


_sizes: dict[str, int] = {}


def _fp32_bytes(row: Row) -> int:
    from accelerate.utils import calculate_maximum_sizes

    if row["model"] not in _sizes:
        with torch.device("meta"):
            _sizes[row["model"]] = calculate_maximum_sizes(build(row, "float32"))[0]
    return _sizes[row["model"]]


@functools.cache
def _fake_mode() -> torch._subclasses.FakeTensorMode:
    return torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)


def mem_tracker(row: Row) -> int:
    """Return the peak by torch's MemTracker, on fake CPU tensors: fake CUDA ones cannot run backward without a GPU.

    It returns 0 where the model reads a tensor's value, which fake tensors refuse.
    """
    from torch.distributed._tools.mem_tracker import MemTracker

    with _fake_mode():
        model = _model("fake", row)
        tracker = MemTracker()
        tracker.track_external(model)
        try:
            with tracker:
                for _ in steps(model, row):
                    tracker.reset_mod_stats()
                    gc.collect()  # Its hooks leave cycles, which would count against it.
        except torch._subclasses.fake_tensor.DataDependentOutputException:
            return 0
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


METHODS: dict[str, Callable[[Row], int]] = {
    "nbmem": dry_run,
    "parameters x 16": sixteen_bytes,
    "accelerate": accelerate_rule,
    "MemTracker": mem_tracker,
}

if __name__ == "__main__":
    rows = {row["id"]: row for row in read_rows()}
    for method, name in json.load(sys.stdin):
        line = json.dumps({"method": method, "id": name, "bytes": METHODS[method](rows[name])})
        with Path(sys.argv[1]).open("a") as results:
            print(line, file=results)
