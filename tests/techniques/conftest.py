import functools
from types import SimpleNamespace

import pytest

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.family import load_family
from nbmem.training.data import Data
from nbmem.training.feed import Schedule
from nbmem.training.loop import open_workbench
from nbmem.units import total_bytes
from nbmem.worker.examining import plain_plan


@pytest.fixture(scope="session")
def two_steps(twin):
    """What two steps of a twin leave, with these settings changed from the plain ones."""

    @functools.cache
    def run(name, **changes):
        plan = plain_plan(twin(name), **changes)
        family, device = load_family(plan.recipe), Device(hardware.this_cpu())
        schedule = Schedule(family, Data.read(plan.recipe).screened(family).training, plan.recipe)
        examples = [schedule.examples(1), schedule.examples(2)]
        with open_workbench(family, plan, device, examples[0] + examples[1], lambda *_: None) as bench:
            engine, batches = bench.engine, [bench.feed.for_training(batch, seed=0) for batch in examples]
            start = {name: engine.get(tensor) for name, tensor in engine.tensors.items()}
            device.meter.take_peak()
            held, backward = [], engine.updater.backward
            engine.updater.backward = lambda *a, **k: (held.append(device.meter.live_bytes), backward(*a, **k))
            losses = [bench.train_step(step, batch, 1e-3).item() for step, batch in enumerate(batches, 1)]
            return SimpleNamespace(
                losses=losses,
                start=start,
                weights={name: engine.get(tensor) for name, tensor in engine.tensors.items()},
                trained=set(engine.trained()),
                peak=device.meter.peak(),
                peak_bytes=total_bytes(device.meter.peak()),
                held_bytes=max(held),  # Between the forward and the backward pass.
                batches=batches,
                disk_bytes=engine.tiers.disk_bytes,
            )

    return run
