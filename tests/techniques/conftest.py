import functools
from dataclasses import dataclass

import pytest
from torch import Tensor

from nbmem import hardware
from nbmem.memory.device import Device
from nbmem.models.dataset import Dataset
from nbmem.models.family import load_family
from nbmem.techniques.optimizers import BETAS
from nbmem.training.loader import Schedule
from nbmem.training.loop import open_trainer
from nbmem.units import Breakdown, total_bytes
from nbmem.worker.doctor import plain_plan
from tests.techniques.gradients import MAX_GRAD_NORM

LR = 1e-3


@dataclass
class TwoSteps:
    """What two steps of a tiny model leave. Tensors are on the host, by name."""

    batches: list[dict[str, Tensor]]
    losses: list[float]
    start: dict[str, Tensor]
    weights: dict[str, Tensor]
    trained: set[str]
    state: dict[str, Tensor]  # The optimizer's, at the end.
    clipped: dict[str, Tensor]  # The first step's gradients as AdamW got them, flat.
    first_norm: float  # Their joint norm before clipping.
    peak: Breakdown
    saved_bytes: int  # Of the activations that are held between the forward and the backward pass.
    held_bytes: int  # Of all that is held then.
    gradient_bytes: int  # That are left when the backward pass has ended.
    disk_bytes: int

    @property
    def peak_bytes(self):
        return total_bytes(self.peak)

    @property
    def gradients(self):
        """The first step's true gradients, if the clipping was global."""
        return {name: one * max(1, self.first_norm / MAX_GRAD_NORM) for name, one in self.clipped.items()}


def take_two_steps(trainer, device, batches):
    engine = trainer.engine

    def copies(tensors):
        return {name: engine.get(tensor) for name, tensor in tensors.items()}

    at_backward, after_backward = [], []
    backward = engine.updater.backward

    def note_and_run_backward(*arguments, **options):
        at_backward.append(dict(device.meter.live))
        backward(*arguments, **options)
        after_backward.append(dict(device.meter.live))

    engine.updater.backward = note_and_run_backward
    start = copies(engine.tensors)
    device.meter.take_peak()
    losses = [trainer.train_step(1, batches[0], LR).item()]
    first_norm = engine.updater.clipper.previous_norm
    means = copies({name: state["mean"] for name, state in engine.optimizer_state.items() if "mean" in state})
    losses.append(trainer.train_step(2, batches[1], LR).item())
    peak = device.meter.peak()
    return TwoSteps(
        batches=batches,
        losses=losses,
        start=start,
        weights=copies(engine.tensors),
        trained=set(engine.trained()),
        state=copies(engine.state()[0]),
        clipped={name: mean / (1 - BETAS[0]) for name, mean in means.items()},
        first_norm=first_norm,
        peak=peak,
        saved_bytes=max(live["activations"] for live in at_backward),
        held_bytes=max(map(total_bytes, at_backward)),
        gradient_bytes=max(live["gradients"] for live in after_backward),
        disk_bytes=engine.tiers.disk_bytes,
    )


@pytest.fixture(scope="session")
def two_steps(tiny):
    """two_steps("whisper", checkpointing="blocks") is a `TwoSteps`. All else is plain, and clipping is the default."""

    @functools.cache
    def run(name, **changes):
        plan = plain_plan(tiny(name), **{"clipping": "auto", "max_grad_norm": MAX_GRAD_NORM} | changes)
        family = load_family(plan.recipe)
        device = Device(hardware.this_cpu())
        schedule = Schedule(family, Dataset.read(plan.recipe).preprocessed(family).training, plan.recipe)
        examples = [schedule.examples(1), schedule.examples(2)]
        with open_trainer(family, plan, device, examples[0] + examples[1], lambda *_: None) as trainer:
            return take_two_steps(trainer, device, [trainer.collator.for_training(some, seed=0) for some in examples])

    return run
