"""A step's peak as torch's CPU allocator reports it, which owes nothing to nbmem's memory tracker."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from torch.profiler import ProfilerActivity, profile, record_function

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.run_plan import Plan
from nbmem.training.loader import Schedule
from nbmem.training.loop import open_trainer
from nbmem.units import total_bytes


def count_allocations() -> profile:
    """Return a profiler that records every allocation and release on the CPU."""
    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def peak_bytes(profiler: profile, since: str | None = None) -> int:
    """Return the most that was allocated at once, since the start or since the span of that name began."""
    events = profiler.profiler.kineto_results.events()
    start_ns = next(event.start_ns() for event in events if event.name() == since) if since else 0
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    totals = itertools.accumulate(change for _, change in changes)
    return max(total for (at_ns, _), total in zip(changes, totals, strict=True) if at_ns >= start_ns)


def step_peaks(plan: Plan) -> tuple[int, int]:
    """Return the allocator's peak and the memory tracker's, over one step on the first batch."""
    family = load_family(plan.recipe)
    device = Device(hardware.this_cpu())
    data = Dataset.read(plan.recipe).preprocessed(family)
    examples = Schedule(family, data.training, plan.recipe).examples(1)
    with count_allocations() as profiler, open_trainer(family, plan, device, examples, lambda *_: None) as trainer:
        with ThreadPoolExecutor(1) as loader:  # As in the loop. The profiler does not follow it there.
            batch = loader.submit(trainer.collator.for_training, examples, 0).result()
        device.meter.take_peak()
        with record_function("step"):
            trainer.train_step(1, batch, lr=1e-5)
        tracker_bytes = total_bytes(device.meter.peak())
    return peak_bytes(profiler, since="step"), tracker_bytes
