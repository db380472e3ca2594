"""One model, split and data set on one machine: what a plan would take of the device, the host and the disk."""

from dataclasses import dataclass

from torch import Tensor, nn

from nbmem.forecast.trace import Trace, Tracer
from nbmem.memory.budget import Budget, resident_bytes
from nbmem.memory.tensor_files import spec_bytes
from nbmem.recipe import Recipe, allows, examples_per_rank, settings_with
from nbmem.run_plan import Plan
from nbmem.settings import Trait
from nbmem.techniques.apply import held_bytes
from nbmem.techniques.ema import Ema
from nbmem.techniques.encoder_cache import identity
from nbmem.training.build import cached_encoders, lay_out
from nbmem.training.checkpoint import changed_by_training
from nbmem.training.delta import stored_specs
from nbmem.training.loader import Schedule
from nbmem.training.weights import stored_tensors
from nbmem.units import GIB, MIB, total_bytes

MARGIN = 0.03  # Of each budget, which the planner leaves free.
UNMEASURED_GPU_MARGIN = 0.08  # Of the whole GPU, until doctor has measured what CUDA takes on it.
# What training adds to a process that has imported its libraries: kernels paged in, a tokenizer, threads, plots.
# The CPU's figure is measured. CUDA's is an allowance for its driver, cuBLAS and cuDNN.
RUNTIME_BYTES = {"cpu": 130 * MIB, "cuda": int(1.5 * GIB)}


@dataclass(frozen=True)
class Footprint:
    """Sizes that follow from the weights alone."""

    resting_bytes: int  # Weights and optimizer state on the device, with nothing offloaded or sharded.
    weight_bytes: int
    gradient_bytes: int
    save_bytes: int
    result_bytes: int  # The trained weights alone.
    delta_bytes: int  # Their change from the base, in 4 bits.
    delta_save_bytes: int
    largest_block_bytes: int
    blocks: int


class CostModel:
    def __init__(self, tracer: Tracer, recipe: Recipe, budget: Budget) -> None:
        self.tracer, self.family, self.data, self.budget = tracer, tracer.family, tracer.data, budget
        self.model = tracer.model(recipe)
        runtime_bytes = budget.hardware.runtime_bytes or RUNTIME_BYTES["cuda" if budget.hardware.is_gpu else "cpu"]
        self._process_bytes = tracer.remember("process", resident_bytes) + runtime_bytes
        self._weights: list[Tensor] = list(self.model.parameters())
        self._itemsize = self.family.source.itemsize()
        self._ema_bytes = Ema.host_bytes(self._weights) if recipe.ema else 0

    def footprint(self, recipe: Recipe) -> Footprint:
        # Those that the dry run and the numbers both depend on, and so not the many that the planner tries in turn.
        settings = [getattr(recipe, name) for name in settings_with(Trait.TRACED | Trait.FROZEN)]
        key = "footprint", recipe.encoders, self._ema_bytes, *settings
        return self.tracer.remember(key, lambda: self._footprint(recipe))

    def _footprint(self, recipe: Recipe) -> Footprint:
        layout = lay_out(self.family, self.model, recipe)
        layout.check(recipe)
        held, precision = held_bytes(layout, recipe), layout.precision(recipe)

        def resting_bytes(module: nn.Module) -> int:
            return sum(sum(held[weight]) for weight in module.parameters())

        saved = changed_by_training(stored_tensors(self.model))
        specs = {name: (precision.of(one) if one in held else one.dtype, one.shape) for name, one in saved.items()}
        result_bytes, delta_bytes = (sum(map(spec_bytes, some.values())) for some in (specs, stored_specs(specs)))
        optimizer_bytes = sum(one.optimizer_bytes for one in held.values())
        return Footprint(
            resting_bytes=resting_bytes(self.model),
            weight_bytes=sum(one.weight_bytes for one in held.values()),
            gradient_bytes=sum(
                weight.numel() * precision.of(weight).itemsize for weight in held if weight.requires_grad
            ),
            save_bytes=result_bytes + optimizer_bytes + self._ema_bytes,
            result_bytes=result_bytes,
            delta_bytes=delta_bytes,
            delta_save_bytes=delta_bytes * (1 + recipe.ema) + optimizer_bytes,
            largest_block_bytes=max(map(resting_bytes, layout.blocks), default=0),
            blocks=len(layout.blocks),
        )

    def can_pack(self, recipe: Recipe) -> bool:
        """Whether `precision=int12` would be taken."""
        layout = lay_out(self.family, self.model, recipe)
        return allows(recipe, precision="int12") and bool(layout.packed_layers(recipe.replace(precision="int12")))

    # The device.

    def limit_bytes(self, recipe: Recipe, trace: Trace | None = None) -> int:
        return self.budget.device_bytes(self._host_use_bytes(recipe, trace))

    def excess_bytes(self, peak_bytes: int, recipe: Recipe, trace: Trace | None = None) -> int:
        """By how much this peak misses what the planner may use of the device. It fits at zero or less."""
        usable_bytes = (1 - MARGIN) * self.limit_bytes(recipe, trace)
        if gpu_bytes := self.budget.hardware.gpu_bytes:
            usable_bytes = min(usable_bytes, (1 - self.margin) * gpu_bytes)
        return peak_bytes + self.budget.overhead_bytes(peak_bytes) - int(usable_bytes)

    @property
    def margin(self) -> float:
        hardware = self.budget.hardware
        return UNMEASURED_GPU_MARGIN if hardware.is_gpu and hardware.context_bytes is None else MARGIN

    # The host.

    def _passing_bytes(self, recipe: Recipe, trace: Trace | None) -> dict[str, int]:
        """By phase, what is on the host for a moment: a tensor as read and as converted, or batches in the queue."""
        largest = max(weight.numel() for weight in self._weights)
        converts = self.budget.hardware.is_gpu or bool(trace and trace.offloaded_bytes)
        encoders = [encoded.largest_weight for encoded in self._encoded(recipe)]
        batches_bytes = 3 * trace.batch_bytes + trace.engine_host_bytes if trace else 0
        passing = dict.fromkeys(("training", "validation", "sampling"), batches_bytes)
        itemsize = self._itemsize if recipe.compute_precision.endswith("true") else 4  # Or a checkpoint holds fp32.
        if recipe.backup and not recipe.lora:  # A delta is made of a tensor and its base.
            passing["saving"] = (self._itemsize + itemsize + 1) * largest
        return passing | {"loading": (itemsize + 2 * converts) * largest, "encoding": 4 * max(encoders, default=0)}

    def _host_use_bytes(self, recipe: Recipe, trace: Trace | None) -> int:
        """All but the device's tensors and what is offloaded."""
        return self._process_bytes + self._ema_bytes + max(self._passing_bytes(recipe, trace).values())

    def host_room_bytes(self, recipe: Recipe, trace: Trace) -> int:
        """For offloaded tensors."""
        budget, free_bytes = self.budget, self.budget.host_bytes
        if not budget.hardware.is_gpu:  # Only a budget for the device makes the host a tier of its own.
            free_bytes = (
                min(free_bytes, budget.hardware.host_bytes - budget.gpu_memory_bytes) if budget.gpu_memory_bytes else 0
            )
        return max(0, int((1 - 2 * MARGIN) * free_bytes) - self._host_use_bytes(recipe, trace))

    def offloaded_bytes(self, plan: Plan, trace: Trace) -> tuple[int, int]:
        """In host RAM, and on disk."""
        host_bytes = min(trace.offloaded_bytes, plan.host_room_bytes)
        return host_bytes, trace.offloaded_bytes - host_bytes

    def host_bytes(self, plan: Plan, trace: Trace) -> int:
        """What counts against `host_memory`."""
        return self._host_use_bytes(plan.recipe, trace) + self.offloaded_bytes(plan, trace)[0]

    def process_bytes(self, plan: Plan, trace: Trace) -> int:
        """The process's peak resident memory, which without a GPU includes the device's tensors."""
        if self.budget.hardware.is_gpu:
            return self.host_bytes(plan, trace)
        passing = self._passing_bytes(plan.recipe, trace)
        lasting_bytes = self._ema_bytes + self.offloaded_bytes(plan, trace)[0]
        uses_bytes = [
            total_bytes(one) + passing[phase] + lasting_bytes
            for phase, one in trace.peaks.items()
            if phase != "encoding"
        ]
        uses_bytes += [max(total_bytes(one.peak), one.loading_bytes) for one in self._encoded(plan.recipe)]
        return self._process_bytes + max(uses_bytes)

    # The disk.

    def _encoded(self, recipe: Recipe) -> list:
        cached = cached_encoders(self.family, self.model, recipe)
        return [self.tracer.encoded(index, recipe) for index, is_cached in enumerate(cached) if is_cached]

    def cache_size(self, recipe: Recipe, steps: int | None = None) -> tuple[int, float]:
        """The bytes of the encoders' cache, and the seconds to fill it."""
        cached = cached_encoders(self.family, self.model, recipe)
        if not any(cached) or not self.data.training:
            return 0, 0.0
        examples = (
            Schedule(self.family, self.data.training, recipe.decided()).examples_used(steps) + self.data.validation
        )
        encoders = [
            encoder for encoder, is_cached in zip(self.family.task.encoders(), cached, strict=True) if is_cached
        ]
        size_bytes, seconds = 0, 0.0
        for encoder, encoded in zip(encoders, self._encoded(recipe), strict=True):
            entries = len({identity(example, encoder.reads) for example in examples})
            size_bytes += entries * sum(tensor.nbytes for tensor in encoded.outputs.values())
            seconds += entries * encoded.seconds
        return size_bytes, seconds

    # Time.

    def step_s(self, plan: Plan, trace: Trace) -> float:
        """Transfers hide behind computing, or computing behind them."""
        hardware = self.budget.hardware
        disk_share = self.offloaded_bytes(plan, trace)[1] / max(1, trace.offloaded_bytes)
        moving_s = trace.moved_bytes * (1 / hardware.link_bytes_per_s + disk_share / hardware.disk_bytes_per_s)
        moving_s += self.sent_bytes(plan.recipe) / hardware.link_bytes_per_s
        compute_s = trace.compute_s * (1 if hardware.is_gpu else hardware.ranks_here(plan.recipe.gpus))  # Same cores.
        return max(compute_s, moving_s) + 0.1 * min(compute_s, moving_s)

    def sent_bytes(self, recipe: Recipe) -> int:
        """By each rank in a step. Sharded weights are gathered for both passes of every micro-batch."""
        footprint, passes = self.footprint(recipe), -(-examples_per_rank(recipe) // int(recipe.micro_batch_size))
        if recipe.engine in ("fsdp", "zero3"):
            size_bytes = passes * (2 * footprint.weight_bytes + footprint.gradient_bytes)
        else:
            size_bytes = (1 + (passes if recipe.engine == "zero2" else 1)) * footprint.gradient_bytes
        return size_bytes * (recipe.gpus - 1) // recipe.gpus
