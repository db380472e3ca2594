import functools
from types import SimpleNamespace

import pytest

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.training.loader import Schedule
from nbmem.training.loop import open_trainer
from nbmem.units import total_bytes
from nbmem.worker.doctor import plain_plan


@pytest.fixture(scope="session")
def two_steps(tiny):
    """What two steps of a tiny model leave, with these settings changed from the plain ones."""

    @functools.cache
    def run(name, **changes):
        plan = plain_plan(tiny(name), **changes)
        family, device = load_family(plan.recipe), Device(hardware.this_cpu())
        schedule = Schedule(family, Dataset.read(plan.recipe).preprocessed(family).training, plan.recipe)
        examples = [schedule.examples(1), schedule.examples(2)]
        with open_trainer(family, plan, device, examples[0] + examples[1], lambda *_: None) as trainer:
            engine, batches = trainer.engine, [trainer.collator.for_training(batch, seed=0) for batch in examples]
            start = {name: engine.get(tensor) for name, tensor in engine.tensors.items()}
            device.meter.take_peak()
            held, backward = [], engine.updater.backward
            engine.updater.backward = lambda *a, **k: (held.append(device.meter.live_bytes), backward(*a, **k))
            losses = [trainer.train_step(step, batch, 1e-3).item() for step, batch in enumerate(batches, 1)]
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
