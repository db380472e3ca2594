"""What a plan would cost on one machine, in GPU memory, host RAM and time. It turns traces into figures to compare."""

from torch import Tensor

from nbmem.forecast.footprint import Footprint, reading_bytes
from nbmem.forecast.trace import EncoderTrace, Trace, Tracer
from nbmem.memory.budget import Budget, resident_bytes
from nbmem.recipe import Recipe, allows
from nbmem.run_plan import Plan
from nbmem.techniques.encoder_cache import identity
from nbmem.training.build import cached_encoders, lay_out
from nbmem.training.loader import Schedule
from nbmem.units import GIB, MIB, total_bytes

MARGIN = 0.03  # The share of each budget that the planner leaves free.
UNMEASURED_GPU_MARGIN = 0.08  # The share of the whole GPU left free, until doctor has measured what CUDA takes on it.
# What training adds to a process that has imported its libraries: kernels paged in, a tokenizer, threads, plots.
CPU_RUNTIME_BYTES = 130 * MIB  # Measured.
CUDA_RUNTIME_BYTES = int(1.5 * GIB)  # An allowance for the driver, cuBLAS and cuDNN.
BATCHES_ON_HOST = 3  # The one that trains, and the next one twice: as examples, and stacked.
UNHIDDEN_SHARE = 0.1  # Computing and transfers overlap, except for this share of whichever is shorter.


class CostModel:
    """Prices plans for one model, `train` and dataset. Plans may differ in any setting that the planner decides."""

    def __init__(self, tracer: Tracer, recipe: Recipe, budget: Budget) -> None:
        self.tracer = tracer
        self.family = tracer.family
        self.data = tracer.data
        self.budget = budget
        self.model = tracer.model(recipe)
        self._hardware = budget.hardware
        self._weights: list[Tensor] = list(self.model.parameters())
        # This process has imported what a run imports, and holds the same list of examples.
        imported_bytes = tracer.remember("process", resident_bytes)
        assumed_runtime_bytes = CUDA_RUNTIME_BYTES if self._hardware.is_gpu else CPU_RUNTIME_BYTES
        runtime_bytes = self._hardware.runtime_bytes or assumed_runtime_bytes
        preprocessed_bytes = tracer.remember("preprocessing", self._preprocessing_bytes)
        self._bare_process_bytes = imported_bytes + runtime_bytes + preprocessed_bytes

    def footprint(self, recipe: Recipe) -> Footprint:
        """Return the sizes that follow from the weights alone."""
        return self.tracer.footprint(recipe)

    def can_pack(self, recipe: Recipe) -> bool:
        """Return whether `precision=int12` is allowed with these settings, and would have layers to pack."""
        if not allows(recipe, precision="int12"):
            return False
        layout = lay_out(self.family, self.model, recipe)
        return bool(layout.packed_layers(recipe.replace(precision="int12")))

    # GPU memory.

    def limit_bytes(self, recipe: Recipe, trace: Trace | None = None) -> int:
        """Return the GPU memory at hand, for tensors and overhead together."""
        return self.budget.device_bytes(self._host_use_bytes(recipe, trace))

    def excess_bytes(self, peak_bytes: int, recipe: Recipe, trace: Trace | None = None) -> int:
        """Return by how much this peak is over what the planner may use of the GPU. It fits at zero or less."""
        usable_bytes = (1 - MARGIN) * self.limit_bytes(recipe, trace)
        if self._hardware.gpu_bytes:
            usable_bytes = min(usable_bytes, (1 - self.margin) * self._hardware.gpu_bytes)
        return peak_bytes + self.budget.overhead_bytes(peak_bytes) - int(usable_bytes)

    @property
    def margin(self) -> float:
        """Return the share of the GPU that the planner leaves free."""
        is_unmeasured_gpu = self._hardware.is_gpu and self._hardware.context_bytes is None
        return UNMEASURED_GPU_MARGIN if is_unmeasured_gpu else MARGIN

    # Host RAM.

    def host_room_bytes(self, recipe: Recipe, trace: Trace) -> int:
        """Return the host RAM that is left for offloaded tensors."""
        budget = self.budget
        if self._hardware.is_gpu:
            free_bytes = budget.host_bytes
        elif budget.gpu_memory_bytes:  # The CPU stands in for a GPU of this size, and the rest of the RAM is the host.
            free_bytes = min(budget.host_bytes, self._hardware.host_bytes - budget.gpu_memory_bytes)
        else:  # The tensors are in host RAM already.
            free_bytes = 0
        return max(0, int((1 - 2 * MARGIN) * free_bytes) - self._host_use_bytes(recipe, trace))

    def offloaded_bytes(self, plan: Plan, trace: Trace) -> tuple[int, int]:
        """Return how much of what is offloaded goes to host RAM, and how much to disk."""
        host_bytes = min(trace.offloaded_bytes, plan.host_room_bytes)
        return host_bytes, trace.offloaded_bytes - host_bytes

    def host_bytes(self, plan: Plan, trace: Trace) -> int:
        """Return the host RAM that counts against `host_memory`."""
        offloaded_to_host_bytes, _ = self.offloaded_bytes(plan, trace)
        return self._host_use_bytes(plan.recipe, trace) + offloaded_to_host_bytes

    def process_bytes(self, plan: Plan, trace: Trace) -> int:
        """Return the process's peak resident memory. Without a GPU, that includes the tensors that one would hold."""
        if self._hardware.is_gpu:
            return self.host_bytes(plan, trace)
        offloaded_to_host_bytes, _ = self.offloaded_bytes(plan, trace)
        lasting_bytes = self.footprint(plan.recipe).host_bytes + offloaded_to_host_bytes
        transient_bytes = self._transient_bytes(plan.recipe, trace)
        peaks_bytes = []
        for phase, peak in trace.peaks.items():
            if phase != "encoding":
                peaks_bytes.append(total_bytes(peak) + transient_bytes[phase] + lasting_bytes)
        for encoder in self._cached_encoder_traces(plan.recipe).values():
            peaks_bytes += [total_bytes(encoder.peak), encoder.loading_bytes]
        return self._bare_process_bytes + max(peaks_bytes)

    def _preprocessing_bytes(self) -> int:
        """Return what a run adds to the examples before it trains, such as token ids, unless they have it already."""
        task = self.family.task
        return task.preprocessing_bytes(self.data.training) + task.preprocessing_bytes(self.data.validation)

    def _host_use_bytes(self, recipe: Recipe, trace: Trace | None) -> int:
        """Return the host RAM that the process needs apart from offloaded tensors and those that a GPU would hold."""
        transient_bytes = max(self._transient_bytes(recipe, trace).values())
        return self._bare_process_bytes + self.footprint(recipe).host_bytes + transient_bytes

    def _transient_bytes(self, recipe: Recipe, trace: Trace | None) -> dict[str, int]:
        """Return, for each phase, what is in host RAM only while that phase lasts."""
        step_bytes = BATCHES_ON_HOST * trace.batch_bytes + trace.engine_host_bytes if trace else 0
        encoders = self._cached_encoder_traces(recipe).values()
        largest_encoder_weight = max((encoder.largest_weight for encoder in encoders), default=0)
        return {
            "encoding": reading_bytes(self.family.source, 4 * largest_encoder_weight),  # In fp32 at worst.
            # A checkpoint is written between steps, when the GPU holds just what it held after loading.
            "loading": max(self._loading_bytes(), self._checkpointing_bytes(recipe)),
            "training": step_bytes,
            "validation": step_bytes,
            "sampling": step_bytes,
        }

    def _loading_bytes(self) -> int:
        """Return the host RAM for loading the largest tensor: in up to 4 bytes as read, and in 2 as converted."""
        largest_weight = max(weight.numel() for weight in self._weights)
        return reading_bytes(self.family.source, (4 + 2) * largest_weight)

    def _checkpointing_bytes(self, recipe: Recipe) -> int:
        """Return the host RAM for writing or reading a checkpoint, which moves one tensor at a time.

        A weight goes in slices, unless it is offloaded, packed or sharded. The optimizer's state is read whole.
        """
        footprint = self.footprint(recipe)
        weight_itemsize = 2 if recipe.compute_precision.endswith("true") else 4
        whole_bytes = weight_itemsize * footprint.largest_trained_in_blocks
        if recipe.ema:
            whole_bytes = 4 * max(weight.numel() for weight in self._weights if weight.requires_grad)
        elif recipe.optimizer == "adamw":
            whole_bytes = 4 * footprint.largest_trained
        elif recipe.gpus > 1:
            whole_bytes = weight_itemsize * footprint.largest_trained
        elif recipe.optimizer == "adamw-8bit":
            whole_bytes = max(whole_bytes, footprint.largest_trained)
        if recipe.backup and not recipe.lora:  # A backup may need a delta: the base is read, and codes are made.
            return whole_bytes + 2 * self._loading_bytes()
        return whole_bytes

    # The encoders' cache.

    def cache_size(self, recipe: Recipe, steps: int | None = None) -> tuple[int, float]:
        """Return the bytes of the encoders' cache and the seconds to fill it, for the examples that `steps` use."""
        if not self.data.training:
            return 0, 0.0
        traces = self._cached_encoder_traces(recipe)
        if not traces:
            return 0, 0.0
        schedule = Schedule(self.family, self.data.training, recipe.decided())
        examples = schedule.examples_used(steps) + self.data.validation
        encoders = self.family.task.encoders()
        size_bytes, seconds = 0, 0.0
        for index, trace in traces.items():
            entries = len({identity(example, encoders[index].reads) for example in examples})
            size_bytes += entries * sum(tensor.nbytes for tensor in trace.outputs.values())
            seconds += entries * trace.seconds
        return size_bytes, seconds

    def _cached_encoder_traces(self, recipe: Recipe) -> dict[int, EncoderTrace]:
        """Return the trace of each encoder whose outputs are cached, by its index among the task's encoders."""
        cached = cached_encoders(self.family, self.model, recipe)
        return {index: self.tracer.encoded(index, recipe) for index, is_cached in enumerate(cached) if is_cached}

    # Time.

    def step_s(self, plan: Plan, trace: Trace) -> float:
        """Return the time of one step. Computing and transfers overlap, so the longer of the two sets most of it."""
        hardware, recipe = self._hardware, plan.recipe
        compute_s = trace.compute_s
        if not hardware.is_gpu:  # The ranks share the same cores.
            compute_s *= hardware.ranks_here(recipe.gpus)

        _, offloaded_to_disk_bytes = self.offloaded_bytes(plan, trace)
        disk_share = offloaded_to_disk_bytes / max(1, trace.offloaded_bytes)
        disk_s = disk_share * trace.moved_bytes / hardware.disk_bytes_per_s
        offloading_s = trace.moved_bytes / hardware.link_bytes_per_s + disk_s

        footprint = self.footprint(recipe)
        sending_s = footprint.sent_bytes(recipe) / hardware.link_bytes_per_s
        # The all-reduce of an offloaded block's gradients cannot overlap, as the block leaves the GPU right after.
        waiting_s = sending_s * min(1.0, trace.offloaded_bytes / footprint.resting_bytes)
        moving_s = offloading_s + sending_s - waiting_s
        return max(compute_s, moving_s) + UNHIDDEN_SHARE * min(compute_s, moving_s) + waiting_s
