"""How an engine fills a model, and what is left when that fails."""

import psutil
import pytest
import torch

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.family import load_family
from nbmem.techniques.offload import Offloader
from nbmem.training.build import build_frozen_as_asked, build_model, lay_out, reader
from nbmem.training.weights import Weights
from nbmem.worker.doctor import plain_plan


def start(recipe, **changes):
    """Return the empty model, and a function that loads it and returns its engine."""
    plan = plain_plan(recipe, **changes)
    family = load_family(plan.recipe)
    model = build_frozen_as_asked(family, plan.recipe)
    device = Device(hardware.this_cpu())
    read = reader(family.model.network(), model, plan.recipe, device)
    return model, lambda: build_model(lay_out(family, model, plan.recipe), plan, device, read, trains=True)


def loaded_values(recipe, **changes):
    model, load = start(recipe, **changes)
    engine = load()
    values = {name: engine.get(weight) for name, weight in model.named_parameters()}
    engine.close()
    return values


@pytest.mark.parametrize(
    "changes",
    [
        {"precision": "fp16-true"},
        {"offload": "cpu"},
        {"precision": "int12", "offload": "disk"},
        {"train": "last:1", "frozen_precision": "nf4"},
    ],
    ids=str,
)
def test_weights_arrive_in_slices_and_none_is_read_whole(tiny, monkeypatch, changes):
    expected = loaded_values(tiny("whisper"), **changes)
    read = Weights.read

    def three_rows_at_a_time(weights, name):
        yield from read(weights, name).split(3)

    monkeypatch.setattr(Weights, "slices", three_rows_at_a_time)
    monkeypatch.setattr(Weights, "read", lambda _, name: pytest.fail(f"{name} was read whole."))
    torch.testing.assert_close(loaded_values(tiny("whisper"), **changes), expected, rtol=0, atol=0, equal_nan=True)


def test_a_start_that_fails_takes_off_its_wrappers_and_closes_its_file(tiny, monkeypatch):
    open_at_failure = []

    def run_out(*_):
        open_at_failure.append(psutil.Process().num_fds())
        raise torch.OutOfMemoryError("Out of memory.")

    model, load = start(tiny("whisper"), offload="disk", checkpointing="blocks", precision="int12")
    wrapped_before = [module for module in model.modules() if "forward" in vars(module)]
    monkeypatch.setattr(Offloader, "zeros_for", run_out)  # After the weights have been loaded.
    with pytest.raises(torch.OutOfMemoryError) as failure:
        load()
    assert failure.traceback  # It holds the engine, as a caller's does while it plans again.
    assert psutil.Process().num_fds() == open_at_failure[0] - 1
    assert [module for module in model.modules() if "forward" in vars(module)] == wrapped_before
    assert not any(name.endswith("_codes") for name, _ in model.named_parameters())
