"""Forecasts memory and time by running the real training code on `meta` tensors, which hold no data.

Problem. Formulas for a model's memory miss whatever their author did not think of: autocast's copies, a kernel's
scratch, a tensor that lives a moment too long. And each new model or technique would need a formula of its own.

Method. Build the real model on `meta`, apply the plan's techniques (gradient checkpointing, offload and so on), and
take one training step on the batch that needs most memory. Meanwhile a `DryTracker` counts the live tensors and adds
up each operation's time. Such a dry run, and its result, is called a trace. `Tracer.step` traces loading and that
step. `Tracer.whole` adds validation, sampling, replay, and the frozen encoders (a text encoder, a VAE) that are cached.

Invariants.
- Nothing is downloaded or read but configs and the list of examples.
- The code that is traced is the code that trains. Only DeepSpeed's ZeRO stages are a formula, in zero_formula.py.
- A step's trace is cached by `offload_bytes` and the settings marked `Trait.TRACED`, and a whole run's also by the
  memory budgets. So a setting that changes memory must have that trait, or it would get a stale trace.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from nbmem.errors import RunError
from nbmem.forecast.footprint import Footprint, reading_bytes
from nbmem.forecast.zero_formula import ZeroMemory, without_zero
from nbmem.hardware import Hardware
from nbmem.memory.device import Device
from nbmem.memory.dry_tracker import DryTracker
from nbmem.memory.process_group import ProcessGroup
from nbmem.memory.torch_compat import on_host
from nbmem.memory.tracker import tensors_in
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.models.model import Tensors
from nbmem.recipe import Recipe, settings_with, uses_deepspeed
from nbmem.run_plan import Plan
from nbmem.settings import Trait
from nbmem.training.build import build_frozen_as_asked, cached_encoders
from nbmem.training.encoding import LoadedEncoder
from nbmem.training.general_set import has_general_inputs
from nbmem.training.loader import Collator, for_encoder, size_of, split
from nbmem.training.replay import ReplaySchedule
from nbmem.training.trainer import Loss, Trainer
from nbmem.units import CATEGORIES, Breakdown, total_bytes

T = TypeVar("T")
TIMELINE_POINTS = 160
_ONLY_FOR_THE_UPDATE = "optimizer", "step_in_backward", "clipping"


@dataclass(frozen=True)
class Trace:
    """What a dry run found. `peaks` covers each traced phase, and every other field one training step."""

    peaks: dict[str, Breakdown]  # By phase, such as "loading" or "training".
    compute_s: float
    timeline: list[Breakdown]
    block_bytes: list[int]  # What each block kept for the backward pass, summed over the traced micro-batches.
    forward_bytes: int  # The most that the first forward pass added to what the GPU holds between steps.
    batch_bytes: int
    offloaded_bytes: int  # What is kept off the GPU.
    moved_bytes: int  # What is copied between the GPU and where it is kept.
    quadratic_attention: bool  # Whether attention fell back to the kernel that holds tokens x tokens scores.
    engine_host_bytes: int = 0  # What DeepSpeed keeps in host RAM.
    # Only in a whole run's trace: an update of replay's, and one pass of the base as it writes general inputs.
    replay: "Trace | None" = None
    writing: "Trace | None" = None

    @property
    def peak(self) -> Breakdown:
        """Return what is alive at the worst moment of any phase."""
        return max(self.peaks.values(), key=total_bytes)


@dataclass(frozen=True)
class EncoderTrace:
    """What a dry run of one frozen encoder found, on its largest input."""

    peak: Breakdown
    outputs: Tensors
    seconds: float
    largest_weight: int  # In parameters.
    loading_bytes: int  # The peak while loading: the weights so far, and the buffer for reading the latest.


class _UniformBatch(NamedTuple):
    """A batch whose rows all have the same shapes."""

    rows: int
    row: Tensors


class _Moment(NamedTuple):
    """A moment of a dry run."""

    seconds: float
    live: Breakdown
    timeline_index: int


class _TimedTrainer(Trainer):
    """A trainer that calls `around_forward` before and after each forward pass, so that one can be measured alone."""

    around_forward: Callable[[], None] | None = None

    def _loss_of_host_batch(self, loss: Loss, host_batch: Tensors) -> tuple[Tensor, Tensor]:
        if self.around_forward:
            self.around_forward()
        result = super()._loss_of_host_batch(loss, host_batch)
        if self.around_forward:
            self.around_forward()
        return result


@dataclass
class Tracer:
    """Makes the dry runs of one model and dataset, and caches them, because the same queries recur."""

    family: Family
    data: Dataset
    hardware: Hardware
    is_unwanted: Callable[[], bool] = lambda: False  # Asked before each dry run, so that a search can be dropped.
    _known: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.family.task.expect(self.data.training)

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return what `find` returns. It is called only the first time that this key is asked for."""
        if key not in self._known:
            if self.is_unwanted():
                raise RunError("The question was withdrawn.")
            self._known[key] = find()
        return self._known[key]

    def step(self, plan: Plan) -> Trace:
        """Trace loading and one training step."""
        if uses_deepspeed(plan.recipe):
            return self._with_zero(plan.recipe, self.step)
        return self.remember(_trace_key(plan), lambda: self._trace(plan, all_phases=False))

    def whole(self, plan: Plan) -> Trace:
        """Trace every phase of the run. Checkpoints and the export put nothing more on the GPU."""
        if uses_deepspeed(plan.recipe):
            return self._with_zero(plan.recipe, self.whole)
        key = "whole", _trace_key(plan), _budgets(plan.recipe)
        return self.remember(key, lambda: self._trace(plan, all_phases=True))

    def encoded(self, index: int, recipe: Recipe) -> EncoderTrace:
        """Trace one of the task's encoders."""
        key = "encoded", index, recipe.compute_precision, recipe.fp32_layers, _budgets(recipe)
        return self.remember(key, lambda: self._trace_encoder(index, recipe))

    def model(self, recipe: Recipe) -> nn.Module:
        """Return the model, frozen as the recipe asks. It is for counting, and must never be run or changed."""
        return self.remember(("model", recipe.train, recipe.lora), lambda: build_frozen_as_asked(self.family, recipe))

    def footprint(self, recipe: Recipe) -> Footprint:
        """Return the sizes that follow from the weights alone."""
        # The key has the settings with both traits: they change memory, and cannot change on a resume.
        settings = [getattr(recipe, name) for name in settings_with(Trait.TRACED | Trait.FROZEN)]
        key = "footprint", recipe.encoders, recipe.ema, *settings
        return self.remember(key, lambda: Footprint.of(self.family, self.model(recipe), recipe))

    def _trace(self, plan: Plan, all_phases: bool) -> Trace:
        recipe = plan.recipe
        device, tracker = self._dry_device(recipe.gpus)
        model = build_frozen_as_asked(self.family, recipe)
        cached = cached_encoders(self.family, model, recipe)
        batches = self._worst_batches(recipe, cached)
        encoder_peaks = [self.encoded(index, recipe).peak for index, is_cached in enumerate(cached) if is_cached]
        collator = Collator(self.family, [None] * len(cached))  # A dry run reads no encoder's cache.
        # Host RAM is taken to be full, so that `tiers.disk_bytes` is the total that is offloaded.
        plan_without_host = replace(plan, host_room_bytes=0)
        with (
            tracker,
            device.computing(in_16_bits=recipe.precision != "fp32"),
            _TimedTrainer(self.family, model, plan_without_host, device, collator) as trainer,
        ):
            trace = self.remember(_trace_key(plan), lambda: _trace_worst_step(trainer, batches, device, tracker))
            if not all_phases:
                return trace

            peaks = {}
            if encoder_peaks:
                peaks["encoding"] = max(encoder_peaks, key=total_bytes)
            peaks |= trace.peaks
            tracker.take_peak()  # Each phase has a peak of its own.
            with trainer.evaluating():
                micro_batch = trainer.on_device(split(batches[0], trainer.batch_size)[0])
                trainer.loss(micro_batch)
                peaks["validation"] = tracker.take_peak()
                self.family.sampler.dry_sample(trainer, micro_batch)
                peaks["sampling"] = tracker.take_peak()
                del micro_batch
            trace = replace(trace, peaks=peaks)
            if has_general_inputs(self.family, recipe):
                trace = self._with_general_inputs(trace, trainer, cached, device, tracker)
        return trace

    def _with_general_inputs(
        self, trace: Trace, trainer: _TimedTrainer, cached: Sequence[bool], device: Device, tracker: DryTracker
    ) -> Trace:
        """Add the writing of general inputs, as a part of sampling, and replay's update, as a part of training."""
        replay, recipe = self.family.replay, trainer.recipe
        assert replay
        rows = math.ceil(ReplaySchedule.of(recipe).rows / recipe.gpus) if recipe.replay else 1
        with on_host():
            largest = _UniformBatch(rows, replay.largest_recording(self.data.general))
            batch = self._without_data(largest, recipe, cached if replay.reads == "file" else ())

        tiers = trainer.engine.tiers
        with trainer.evaluating():
            micro_batch = trainer.on_device(split(batch, trainer.batch_size)[0])
            write_a_token = replay.dry_writing(trainer, micro_batch)
            tracker.seconds = 0.0
            tiers.moved_bytes = 0
            write_a_token()
            writing = replace(trace, compute_s=tracker.seconds, moved_bytes=tiers.moved_bytes)
            del micro_batch, write_a_token
        peaks = trace.peaks | {"sampling": max(trace.peaks["sampling"], tracker.take_peak(), key=total_bytes)}
        if not recipe.replay:
            return replace(trace, peaks=peaks, writing=writing)

        update = _trace_step(trainer, batch, device, tracker, trainer.replay_step)
        peaks["training"] = max(peaks["training"], update.peak, key=total_bytes)
        return replace(trace, peaks=peaks, writing=writing, replay=update)

    def _with_zero(self, recipe: Recipe, trace_plan: Callable[[Plan], Trace]) -> Trace:
        """Trace the activations without DeepSpeed, and add what its stage holds."""
        plain = without_zero(recipe)
        traced = trace_plan(Plan(plain))
        zero = ZeroMemory.of(recipe, self.footprint(plain), traced.peaks["loading"]["weights"])
        timeline = zero.timeline(traced.timeline)
        peaks = zero.peaks(traced.peaks, timeline)
        return replace(traced, peaks=peaks, timeline=timeline, engine_host_bytes=zero.host_bytes)

    def _trace_encoder(self, index: int, recipe: Recipe) -> EncoderTrace:
        encoder = self.family.task.encoders()[index]
        inputs = self._largest_encoder_inputs[index]
        device, tracker = self._dry_device()
        with (
            tracker,
            device.computing(in_16_bits=recipe.precision != "fp32"),
            LoadedEncoder(self.family, encoder, recipe, device) as loaded,
        ):
            tracker.seconds = 0.0  # Loading happens once, and not for each example.
            (outputs,) = loaded.encode([inputs])
            weights = list(loaded.lasting_weights())
            loaded_bytes, loading_bytes = 0, 0
            for weight in weights:
                loaded_bytes += weight.nbytes
                buffer_bytes = reading_bytes(self.family.source, 4 * weight.numel())  # The file may hold fp32.
                loading_bytes = max(loading_bytes, loaded_bytes + buffer_bytes)
            largest_weight = max(weight.numel() for weight in weights)
            return EncoderTrace(tracker.peak(), outputs, tracker.seconds, largest_weight, loading_bytes)

    def _dry_device(self, ranks: int = 1) -> tuple[Device, DryTracker]:
        device = Device(self.hardware, dry=True, ranks=ProcessGroup(ranks))
        assert isinstance(device.meter, DryTracker)
        return device, device.meter

    @functools.cached_property
    def _largest_encoder_inputs(self) -> list[Tensors]:
        examples = self.data.training + self.data.validation
        return [encoder.largest_inputs(examples) for encoder in self.family.task.encoders()]

    def _worst_batches(self, recipe: Recipe, cached: Sequence[bool]) -> list[Tensors]:
        """Return the one or two batches of a rank that may need most memory.

        The first has the largest micro-batch. If that batch is a single micro-batch, a batch of more but shorter
        examples can need more memory, because gradient accumulation keeps the gradients alive through its forward
        pass. The worst such batch is then the second.
        """
        micro_batch_size = int(recipe.micro_batch_size)

        def micro_batch_bytes(batch: _UniformBatch) -> int:
            return min(batch.rows, micro_batch_size) * sum(tensor.nbytes for tensor in batch.row.values())

        of_all_ranks = self.remember(("batches", recipe.batch_size), lambda: self._large_batches(recipe))
        of_one_rank = [_UniformBatch(math.ceil(rows / recipe.gpus), row) for rows, row in of_all_ranks]
        worst, *others = sorted(of_one_rank, key=micro_batch_bytes, reverse=True)
        chosen = [worst]
        if worst.rows <= micro_batch_size:
            accumulated = [batch for batch in others if batch.rows > micro_batch_size]
            chosen += accumulated[:1]
        return [self._without_data(batch, recipe, cached) for batch in chosen]

    def _large_batches(self, recipe: Recipe) -> list[tuple[int, Tensors]]:
        """Return the task's candidates for the worst batch, among the training and the validation examples."""
        batch_size = int(recipe.batch_size)
        training = self.data.training
        if self.data.mixture:
            training = self.data.mixture.with_repeats(training, batch_size)
        batches = list(self.family.task.worst_batches(training, batch_size))
        if self.data.validation:
            batches += self.family.task.worst_batches(self.data.validation, batch_size)
        return batches

    def _without_data(self, batch: _UniformBatch, recipe: Recipe, cached: Sequence[bool]) -> Tensors:
        """Make the batch on `meta`, with each encoder's outputs if `cached` says so, and otherwise its inputs."""
        row = dict(batch.row)
        for index, is_cached in enumerate(cached):
            if is_cached:
                row |= self.encoded(index, recipe).outputs
            else:
                row |= for_encoder(index, self._largest_encoder_inputs[index])
        return {name: torch.empty(batch.rows, *one.shape, dtype=one.dtype, device="meta") for name, one in row.items()}


def _trace_key(plan: Plan, without: Sequence[str] = ()) -> tuple:
    """Return all of a plan that a traced step depends on, but for the settings named in `without`."""
    names = [name for name in settings_with(Trait.TRACED) if name not in without]
    return plan.offload_bytes, *(str(getattr(plan.recipe, name)) for name in names)


def forward_pass_key(plan: Plan) -> tuple:
    """Return all of a plan that its forward pass depends on."""
    return _trace_key(plan, without=_ONLY_FOR_THE_UPDATE)


def _budgets(recipe: Recipe) -> Hashable:
    """Return the settings that decide whether an encoder is loaded whole, or runs block by block."""
    return recipe.gpu_memory, recipe.host_memory


def _trace_worst_step(trainer: _TimedTrainer, batches: list[Tensors], device: Device, tracker: DryTracker) -> Trace:
    """Trace a step on each batch, with a trainer that has just loaded, and return the one with the highest peak."""
    loading_peak = tracker.take_peak()
    traces = [_trace_step(trainer, batch, device, tracker, trainer.train_step) for batch in batches]
    worst = max(traces, key=lambda trace: total_bytes(trace.peak))
    return replace(worst, peaks={"loading": loading_peak} | worst.peaks)


def _trace_step(
    trainer: _TimedTrainer, batch: Tensors, device: Device, tracker: DryTracker, take_step: Callable[..., object]
) -> Trace:
    """Trace one step on this batch.

    Two micro-batches show all the memory that more would: one that starts the gradients, and one that adds to them.
    So only two are run. Each further one is taken to last as long as the first, plus the time to add its gradients.
    """
    micro_batch_size = trainer.batch_size
    with on_host():  # Cutting the batch is no work of the GPU's.
        traced_batch = {name: tensor[: 2 * micro_batch_size] for name, tensor in batch.items()}
    timeline: list[tuple[int, ...]] = []
    moments: list[_Moment] = []  # The start and the end of each forward pass.
    trainer.around_forward = lambda: moments.append(_Moment(tracker.seconds, dict(tracker.live), len(timeline)))
    block_bytes = _watch_block_activations(trainer.engine.layout.blocks, tracker)
    tiers = trainer.engine.tiers
    tiers.moved_bytes = 0
    tracker.seconds = 0.0
    tracker.timeline = timeline

    take_step(1, traced_batch, lr=1e-5)

    tracker.timeline = None
    trainer.around_forward = None
    first_start, first_end, *later = moments
    compute_s = tracker.seconds
    untraced_micro_batches = (size_of(batch) - size_of(traced_batch)) / micro_batch_size
    if untraced_micro_batches:
        second_start = later[0]
        # Two gradients are read, and one is written.
        adding_s = 3 * second_start.live["gradients"] / tracker.hardware.memory_bytes_per_s
        compute_s += untraced_micro_batches * (second_start.seconds - first_start.seconds + adding_s)
    micro_batches = math.ceil(size_of(batch) / micro_batch_size)
    return Trace(
        peaks={"training": tracker.take_peak()},
        compute_s=compute_s,
        timeline=_thin_out(timeline),
        block_bytes=list(block_bytes),
        forward_bytes=max(map(sum, timeline[: first_end.timeline_index])) - total_bytes(first_start.live),
        batch_bytes=sum(tensor.nbytes for tensor in batch.values()),
        offloaded_bytes=tiers.disk_bytes,
        # This is an upper bound, because the optimizer's state travels only once.
        moved_bytes=int(tiers.moved_bytes * max(1.0, micro_batches / 2)),
        quadratic_attention=device.emulation.quadratic_attention,
    )


def _watch_block_activations(blocks: Sequence[nn.Module], tracker: DryTracker) -> list[int]:
    """Return a list that fills, as the model runs, with what each block keeps for the backward pass."""
    block_bytes = [0] * len(blocks)

    def before_block(index: int, *_: Any) -> None:
        if torch.is_grad_enabled():
            block_bytes[index] -= tracker.live["activations"]

    def after_block(index: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            block_bytes[index] += tracker.live["activations"]
            # Before the first trained weight, a block's output is gone as soon as the next block has run.
            block_bytes[index] -= sum(tensor.nbytes for tensor in tensors_in(output) if not tensor.requires_grad)

    for index, block in enumerate(blocks):
        block.register_forward_pre_hook(functools.partial(before_block, index))
        # Gradient checkpointing ends a recomputation early with an exception, and this hook must run even then.
        block.register_forward_hook(functools.partial(after_block, index), always_call=True)
    return block_bytes


def _thin_out(timeline: list[tuple[int, ...]]) -> list[Breakdown]:
    """Cut the timeline into TIMELINE_POINTS stretches, and keep the worst moment of each, so that no peak is lost."""
    stretch = math.ceil(len(timeline) / TIMELINE_POINTS)
    worst_moments = [max(timeline[start : start + stretch], key=sum) for start in range(0, len(timeline), stretch)]
    return [dict(zip(CATEGORIES, moment, strict=True)) for moment in worst_moments]
