"""The run itself, on tensors that hold no data."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import nn

from nbmem.deepspeed_config import zero_settings
from nbmem.errors import RunError
from nbmem.hardware import Hardware
from nbmem.memory.device import Device
from nbmem.memory.dry_tracker import DryTracker
from nbmem.memory.process_group import ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.recipe import Decided, Recipe, settings_with, uses_deepspeed
from nbmem.run_plan import Plan
from nbmem.settings import Trait
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.encoding import LoadedEncoder
from nbmem.training.loader import Collator, for_encoder, size_of, split
from nbmem.training.trainer import Trainer
from nbmem.units import CATEGORIES, Breakdown, total_bytes

T = TypeVar("T")
TIMELINE_POINTS = 160


@dataclass(frozen=True)
class Trace:
    peaks: dict[str, Breakdown]  # By phase.
    compute_s: float  # This and what follows are for one step.
    timeline: list[Breakdown]
    block_bytes: list[int]  # What each block's forward pass left alive.
    batch_bytes: int
    offloaded_bytes: int
    moved_bytes: int
    quadratic_attention: bool
    engine_host_bytes: int = 0  # What DeepSpeed keeps in host RAM.

    @property
    def peak(self) -> Breakdown:
        return max(self.peaks.values(), key=total_bytes)


@dataclass(frozen=True)
class Encoded:
    """One encoder's pass over its largest input."""

    peak: Breakdown
    outputs: Tensors
    seconds: float
    largest_weight: int
    loading_bytes: int  # The worst sum of the weights loaded so far, and of one more as read in fp32.


@dataclass
class Tracer:
    """Remembers its answers, because planning and the panel ask the same questions again."""

    family: Family
    data: Dataset
    hardware: Hardware
    is_unwanted: Callable[[], bool] = lambda: False  # Asked between dry runs, so that a search can be dropped.
    _known: dict[Any, Any] = field(default_factory=dict)

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self._known:
            if self.is_unwanted():
                raise RunError("The question was withdrawn.")
            self._known[key] = find()
        return self._known[key]

    def step(self, plan: Plan) -> Trace:
        """Loading and one step."""
        if uses_deepspeed(plan.recipe):
            return self._by_formula(plan, self.step)
        return self.remember(self._key(plan), lambda: self._trace(plan, rest=False))

    def whole(self, plan: Plan) -> Trace:
        """Every phase of the run. Saving and exporting put nothing more on the device."""
        if uses_deepspeed(plan.recipe):
            return self._by_formula(plan, self.whole)
        return self.remember(("whole", self._key(plan), _budgets(plan.recipe)), lambda: self._trace(plan, rest=True))

    def model(self, recipe: Recipe) -> nn.Module:
        """To count, never to run."""
        return self.remember(("model", recipe.train, recipe.lora), lambda: build_frozen_as_asked(self.family, recipe))

    def _by_formula(self, plan: Plan, trace: Callable[[Plan], Trace]) -> Trace:
        model = self.model(plan.recipe)
        return _zero_by_formula(
            trace(Plan(_without_zero(plan.recipe))), plan.recipe, model, self.family.model.blocks(model)
        )

    def encoded(self, index: int, recipe: Recipe) -> Encoded:
        key = "encoded", index, recipe.compute_precision, recipe.fp32_layers, _budgets(recipe)
        return self.remember(key, lambda: self._trace_encoder(index, recipe))

    def _trace_encoder(self, index: int, recipe: Recipe) -> Encoded:
        encoder, inputs, (device, tracker) = (
            self.family.task.encoders()[index],
            self._encoder_inputs[index],
            self._device(),
        )
        with (
            tracker,
            device.computing(recipe.precision != "fp32"),
            LoadedEncoder(self.family, encoder, recipe, device) as loaded,
        ):
            tracker.seconds = 0.0
            (outputs,) = loaded.encode([inputs])
            counts = [weight.numel() for weight in loaded.lasting_weights()]
            loaded_bytes = itertools.accumulate(weight.nbytes for weight in loaded.lasting_weights())
            loading_bytes = max(size + 4 * count for size, count in zip(loaded_bytes, counts, strict=True))
            return Encoded(tracker.peak(), outputs, tracker.seconds, max(counts), loading_bytes)

    def _key(self, plan: Plan) -> tuple:
        return plan.offload_bytes, *(str(getattr(plan.recipe, name)) for name in settings_with(Trait.TRACED))

    def _device(self, ranks: int = 1) -> tuple[Device, DryTracker]:
        device = Device(self.hardware, dry=True, ranks=ProcessGroup(ranks))
        assert isinstance(device.meter, DryTracker)
        return device, device.meter

    @functools.cached_property
    def _encoder_inputs(self) -> list[Tensors]:
        return [
            encoder.largest_inputs(self.data.training + self.data.validation) for encoder in self.family.task.encoders()
        ]

    def _worst_batches(self, recipe: Recipe, cached: Sequence[bool]) -> list[Tensors]:
        """The one with the largest pass. If that takes a single pass, also the worst that keeps gradients for more."""

        def weight(batch: tuple[int, Tensors]) -> int:
            return min(batch[0], int(recipe.micro_batch_size)) * sum(tensor.nbytes for tensor in batch[1].values())

        def candidates() -> list[tuple[int, Tensors]]:
            sides = [self.data.training, self.data.validation] if self.data.validation else [self.data.training]
            return [batch for side in sides for batch in self.family.task.worst_batches(side, int(recipe.batch_size))]

        def without_data(size: int, row: Tensors) -> Tensors:
            for index, inputs in enumerate(self._encoder_inputs):
                row = row | (self.encoded(index, recipe).outputs if cached[index] else for_encoder(index, inputs))
            return {name: torch.empty(size, *one.shape, dtype=one.dtype, device="meta") for name, one in row.items()}

        whole = self.remember(("batches", recipe.batch_size), candidates)
        worst, *others = sorted(((-(-size // recipe.gpus), row) for size, row in whole), key=weight, reverse=True)
        in_passes = [batch for batch in others if worst[0] <= int(recipe.micro_batch_size) < batch[0]]
        return [without_data(*batch) for batch in (worst, *in_passes[:1])]

    def _trace(self, plan: Plan, rest: bool) -> Trace:
        recipe, (device, tracker) = plan.recipe, self._device(plan.recipe.gpus)
        model = build_frozen_as_asked(self.family, recipe)
        cached = cached_encoders(self.family, model, recipe)
        batches, collator = self._worst_batches(recipe, cached), Collator(self.family, [None] * len(cached))
        encoding = [self.encoded(index, recipe).peak for index, is_cached in enumerate(cached) if is_cached]
        with (
            tracker,
            device.computing(recipe.precision != "fp32"),
            Trainer(self.family, model, replace(plan, host_room_bytes=0), device, collator) as trainer,
        ):
            trace = self.remember(self._key(plan), lambda: _trace_steps(trainer, batches, device, tracker))
            if not rest:
                return trace
            peaks = {"encoding": max(encoding, key=total_bytes)} if encoding else {}
            peaks |= trace.peaks
            tracker.take_peak()
            with trainer.evaluating():
                piece = trainer.on_device(split(batches[0], trainer.batch_size)[0])
                trainer.loss(piece)
                peaks["validation"] = tracker.take_peak()
                self.family.sampler.dry_sample(trainer, piece)
                peaks["sampling"] = tracker.take_peak()
        return replace(trace, peaks=peaks)


def _budgets(recipe: Recipe) -> Hashable:
    """They decide whether an encoder runs block by block."""
    return recipe.gpu_memory, recipe.host_memory


def _trace_steps(trainer: Trainer, batches: list[Tensors], device: Device, tracker: DryTracker) -> Trace:
    traces = [_trace_step(trainer, batch, device, tracker) for batch in batches]
    return max(traces, key=lambda trace: total_bytes(trace.peaks["training"]))


def _trace_step(trainer: Trainer, batch: Tensors, device: Device, tracker: DryTracker) -> Trace:
    """Two micro-batches show all that more would: one that starts the gradients, and one that adds to them."""
    tiers, loading = trainer.engine.tiers, tracker.take_peak()
    passes = -(-size_of(batch) // trainer.batch_size)
    with on_host():
        traced = {name: tensor[: 2 * trainer.batch_size] for name, tensor in batch.items()}
    block_bytes = _watch_growth(trainer.engine.layout.blocks, tracker)
    tracker.seconds, tracker.timeline, tiers.moved_bytes = 0.0, [], 0
    trainer.train_step(1, traced, lr=1e-5)
    timeline, tracker.timeline = tracker.timeline, None
    repeats = max(1.0, size_of(batch) / size_of(traced))
    return Trace(
        peaks={"loading": loading, "training": tracker.take_peak()},
        compute_s=tracker.seconds * repeats,
        timeline=_thin(timeline),
        block_bytes=list(block_bytes),
        batch_bytes=sum(tensor.nbytes for tensor in batch.values()),
        offloaded_bytes=tiers.disk_bytes,
        moved_bytes=int(tiers.moved_bytes * max(1.0, passes / 2)),
        quadratic_attention=device.emulation.quadratic_attention,
    )


def _watch_growth(blocks: Sequence[nn.Module], tracker: DryTracker) -> list[int]:
    growth_bytes = [0] * len(blocks)

    def count(index: int, sign: int, *_: Any) -> None:
        if torch.is_grad_enabled():
            growth_bytes[index] += sign * tracker.live["activations"]

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(functools.partial(count, index, -1))
        block.register_forward_hook(functools.partial(count, index, 1), always_call=True)
    return growth_bytes


def _thin(timeline: list[tuple[int, ...]]) -> list[Breakdown]:
    """The worst moment of each stretch, so that no peak is lost."""
    stretch = -(-len(timeline) // TIMELINE_POINTS)
    worst = (max(timeline[start : start + stretch], key=sum) for start in range(0, len(timeline), stretch))
    return [dict(zip(CATEGORIES, moment, strict=True)) for moment in worst]


def _without_zero(recipe: Recipe) -> Decided:
    """The same forward and backward passes, with next to nothing beside the weights and the activations."""
    return recipe.replace(
        engine="ddp", deepspeed_config=None, optimizer="adafactor", step_in_backward=True, clipping="previous"
    ).decided()


def _zero_by_formula(traced: Trace, recipe: Recipe, model: nn.Module, blocks: Sequence[nn.Module]) -> Trace:
    """DeepSpeed cannot run on tensors without data. So its activations are traced, and all else is a formula."""
    settings, ranks = zero_settings(recipe), recipe.gpus
    stage, weights_bytes = settings["stage"], traced.peaks["loading"]["weights"]
    trained = [4 * weight.numel() for weight in model.parameters() if weight.requires_grad]
    shard_bytes, bucket_bytes = sum(trained) // ranks, 4 * int(settings["reduce_bucket_size"])
    # An fp32 copy of the shard and AdamW's two moments; and the gradients as they arrive, and as they are kept.
    held = {"weights": weights_bytes, "optimizer": 3 * shard_bytes}
    held["gradients"] = (sum(trained) if stage == 1 else shard_bytes) + bucket_bytes + max(trained)
    host_bytes = 0
    if stage == 3:
        sizes = [sum(4 * weight.numel() for weight in module.parameters()) for module in (model, *blocks)]
        visiting_bytes = sizes[0] - sum(sizes[1:]) + max(sizes[1:], default=0)
        host_bytes = weights_bytes // ranks * _leaves(settings, "offload_param")
        gathered_bytes = visiting_bytes + 4 * int(settings["stage3_prefetch_bucket_size"])
        held["weights"] = weights_bytes // ranks - host_bytes + min(weights_bytes, gathered_bytes)
    if _leaves(settings, "offload_optimizer"):
        host_bytes += held["optimizer"] + shard_bytes
        held |= {"optimizer": 0, "gradients": held["gradients"] - shard_bytes * (stage > 1)}
    stepping_bytes = 0 if _leaves(settings, "offload_optimizer") else shard_bytes  # The gradients, laid end to end.

    timeline = [held | {"activations": moment["activations"]} for moment in traced.timeline]
    timeline.append(held | {"activations": stepping_bytes})
    peaks = {phase: held | {"gradients": 0, "activations": one["activations"]} for phase, one in traced.peaks.items()}
    peaks["training"] = max(timeline, key=lambda moment: moment["activations"])
    peaks["loading"] |= {"weights": weights_bytes, "optimizer": held["optimizer"] * (stage < 3)}
    peaks |= {phase: peak for phase, peak in traced.peaks.items() if phase == "encoding"}
    return replace(traced, peaks=peaks, timeline=timeline, engine_host_bytes=host_bytes)


def _leaves(settings: dict, what: str) -> bool:
    return settings.get(what, {}).get("device", "none") != "none"
