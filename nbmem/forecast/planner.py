"""The planner chooses a value for each memory setting that the user left at `auto`, so that the run fits and is fast.

Problem. There are thousands of combinations of precision, optimizer, `step_in_backward` (updating each weight during
the backward pass), `engine` (DDP or FSDP), micro-batch, gradient checkpointing and offload. Only a dry run on `meta`
tensors (a `Trace`, see trace.py) says whether one fits, and that takes up to a second.

Method. Three nested choices, of which the outermost matters most to the training result.
1. The rung. Go down a ladder from mixed precision with AdamW to 16-bit weights with Adafactor, which needs least
   memory, and stop at the first rung on which anything fits (`_Search.run`).
2. The variant. On a rung, try each engine, without and with step in backward (`_best_variant`). The first variant
   that needs no gradient checkpointing ends the comparison.
3. The activations. For a variant, find the fewest checkpointed blocks or the largest micro-batch that fits
   (`_fastest_without_offload`). Memory falls almost linearly with either, so a few traces find it (`_first_fit`).
If nothing fits on the last rung, offload as little as will do. If that would spill to disk, try frozen weights of 8
bits and trained ones of 12 (`_offloading_plan`). Without the first, training a part would be slower than training all.
A plan is not traced if a lower bound rules it out: its weights and their state, with its gradients or with the forward
pass of an earlier trace (`_least_excess_bytes`).

Invariants.
- A setting that the user gave is never changed: every choice goes through `_candidates`.
- A slower plan is preferred to one that changes the training result, with two exceptions. Offload is so slow that it
  comes after the whole ladder, and step in backward is taken where it is found to be clearly faster.
- Where nothing fits, the answer is the plan that needs least memory. The caller reports by how much that is over.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.disk import DiskModel
from nbmem.forecast.trace import Trace, forward_pass_key
from nbmem.recipe import Recipe, allows, examples_per_rank
from nbmem.run_plan import Plan
from nbmem.techniques.quantization import quantizable
from nbmem.training.build import can_be_cached, lay_out
from nbmem.units import total_bytes

# A variant changes the clipping or the engine, so it replaces an earlier one only if it saves this share of the time.
LEAST_VARIANT_GAIN = 0.05
LEAST_GRADIENT_SHARE = 0.05  # Of the peak. With fewer gradients, step in backward is not worth a trace.
LEAST_GAIN_OF_FEWER_BITS = 0.25  # Weights of 8 or 12 bits lose precision, so they must save this share of the time.
CACHE_SHARE_OF_DISK = 0.5  # The most of the free disk that the encoders' cache may take.
ENCODING_SHARE_OF_TIME = 0.3  # The most of `max_hours` that filling it may take.
OFFLOAD_ATTEMPTS = 8
GUESS_MARGIN = 0.9  # A plan is not traced if even this share of its guessed extra memory is more than is spare.


def choose(recipe: Recipe, costs: CostModel, disk: DiskModel) -> Plan:
    """Return the fastest plan that fits or, where nothing fits, the leanest."""
    # The training step is nearly always the hungriest phase, and it is quicker to trace than the whole run.
    plan = _Search(recipe, costs, disk, costs.tracer.step).run()
    whole = costs.tracer.whole(plan)
    is_another_phase_hungrier = whole.peak != costs.tracer.step(plan).peak
    if is_another_phase_hungrier and costs.excess_bytes(total_bytes(whole.peak), plan.recipe, whole) > 0:
        return _Search(recipe, costs, disk, costs.tracer.whole).run()
    return plan


class _Search:
    """One search for a plan. `trace` is what plans are judged by: one step, or the whole run."""

    def __init__(self, asked: Recipe, costs: CostModel, disk: DiskModel, trace: Callable[[Plan], Trace]) -> None:
        self._asked = asked
        self._costs = costs
        self._disk = disk
        self._trace_of = trace
        # Only this search's own traces bound other plans, so that its answer does not depend on what was asked before.
        self._traced: list[Plan] = []
        self._by_forward_pass: dict[Hashable, Trace] = {}
        self._micro_batch_sizes = self._candidates("micro_batch_size", _even_splits(examples_per_rank(asked)))

    def run(self) -> Plan:
        variants: list[Recipe] = []
        for rung in self._rungs():
            variants = self._variants(rung)
            plan = self._best_variant(variants)
            if plan:
                return self._with_offload_decided(plan)
        return self._offloading_plan(variants)

    def _candidates(self, name: str, if_auto: Sequence[Any]) -> list[Any]:
        """Return the values to try for a setting: these if it is `auto`, and otherwise only the user's own."""
        asked = getattr(self._asked, name)
        return list(if_auto) if asked == "auto" else [asked]

    def _value_or(self, name: str, if_auto: Any) -> Any:
        """Return this value for a setting if it is `auto`, and otherwise the user's own."""
        return self._candidates(name, [if_auto])[0]

    # 1. The numerics.

    def _rungs(self) -> Iterator[Recipe]:
        """Yield the recipe with each precision and optimizer, from the most exact to the leanest."""
        hardware = self._costs.budget.hardware
        half = "bf16" if hardware.has_bf16 else "fp16"
        # A CPU is fastest in fp32. But if the user set `fp32_layers`, that has an effect only in a 16-bit run.
        fastest = f"{half}-mixed" if hardware.is_gpu or self._asked.fp32_layers else "fp32"
        ladder = [
            (fastest, "adamw"),
            (fastest, "adamw-8bit"),
            (fastest, "adafactor"),
            (f"{half}-true", "adamw-8bit"),
            (f"{half}-true", "adafactor"),
        ]
        rungs = []
        for precision, optimizer in ladder:
            rung = {
                "precision": self._value_or("precision", precision),
                "optimizer": self._value_or("optimizer", optimizer),
            }
            if rung not in rungs and allows(self._asked, **rung):
                rungs.append(rung)

        leanest_optimizer = rungs[-1]["optimizer"]
        for rung in rungs:
            recipe = self._asked.replace(**rung)
            recipe = recipe.replace(encoders=self._choose_encoders(recipe))
            if recipe.optimizer == leanest_optimizer or not self._state_overfills_disk(recipe, leanest_optimizer):
                yield recipe

    def _state_overfills_disk(self, recipe: Recipe, leanest_optimizer: str) -> bool:
        """Return whether this optimizer's state leaves no room for two checkpoints, where the leanest one's would."""
        leanest = recipe.replace(optimizer=leanest_optimizer)
        # The first is for full checkpoints, and the second allows the backup to hold deltas in their place.
        for has_room in (self._disk.has_room_for_saves, self._disk.has_room_for_copies):
            if not has_room(recipe) and has_room(leanest):
                return True
        return False

    def _choose_encoders(self, recipe: Recipe) -> str:
        """Return `cache` for frozen encoders, unless their cache would take too much of the disk or of the time."""
        if recipe.encoders != "auto":
            return recipe.encoders
        encoders = self._costs.family.task.encoders()
        if not any(can_be_cached(encoder, self._costs.model) for encoder in encoders):
            return "resident"
        cache_bytes, encoding_s = self._costs.cache_size(recipe.replace(encoders="cache"))
        if cache_bytes > CACHE_SHARE_OF_DISK * self._disk.cache_disk.free_bytes:
            return "resident"
        if recipe.max_hours and encoding_s > ENCODING_SHARE_OF_TIME * 3600 * recipe.max_hours:
            # The run ends before most examples repeat, so a cache saves little. But an encoder that is a network of its
            # own may not fit on the GPU beside the model. Any other has a submodule's name as its `part`.
            are_parts_of_the_model = all(isinstance(encoder.part, str) for encoder in encoders)
            if are_parts_of_the_model:
                return "resident"
        return "cache"

    # 2. The variant.

    def _variants(self, rung: Recipe) -> list[Recipe]:
        """Return the rung with each engine: first without step in backward, and then with it."""
        in_backward_choices = [False] if self._asked.clipping == "global" else [False, True]
        engine_choices = ["ddp"] if self._asked.gpus == 1 else ["ddp", "fsdp"]
        variants = []
        for step_in_backward in self._candidates("step_in_backward", in_backward_choices):
            clipping = self._value_or("clipping", "previous" if step_in_backward else "global")
            for engine in self._candidates("engine", engine_choices):
                change = {"step_in_backward": step_in_backward, "clipping": clipping, "engine": engine}
                if allows(rung, **change):
                    variants.append(rung.replace(**change))
        return variants

    def _best_variant(self, variants: list[Recipe]) -> Plan | None:
        """Return the fastest plan of these variants that fits with nothing offloaded, or None if none does."""
        best = None
        for variant in variants:
            if best and variant.step_in_backward and not self._gradients_matter(best):
                continue
            plan = self._fastest_without_offload(variant)
            if plan and (best is None or self._seconds(plan) < (1 - LEAST_VARIANT_GAIN) * self._seconds(best)):
                best = plan
            if best and best.recipe.checkpointing == "off":
                break  # Nothing is computed twice, so more room would buy little.
        return best

    def _gradients_matter(self, plan: Plan) -> bool:
        """Return whether gradients are a real part of the peak. They are all that step in backward frees."""
        peak = self._trace(plan).peak
        return peak["gradients"] > LEAST_GRADIENT_SHARE * total_bytes(peak)

    # 3. The activations.

    def _fastest_without_offload(self, variant: Recipe) -> Plan | None:
        """Return this variant's fastest plan that fits with nothing offloaded, or None if there is none.

        It takes the faster of two: the full batch with the fewest checkpointed blocks, and the largest micro-batch with
        no gradient checkpointing. If neither fits, it checkpoints every block and shrinks the micro-batch. Last it
        tries `deep`, which also checkpoints inside the blocks.
        """
        sizes = self._micro_batch_sizes
        levels = self._checkpointing_levels(variant)
        fastest = _plan_with(variant, sizes[0], levels[0])
        if self._fits(fastest):
            return fastest
        if variant.step_in_backward and self._asked.step_in_backward == "auto":
            sizes = sizes[:1]  # Gradient accumulation keeps every gradient, which undoes step in backward.

        # The first level has just failed with the full batch, so it is skipped unless it is the only one.
        checkpointed = self._fewest_recomputed_blocks(variant, sizes[0], levels[1:] or levels)
        accumulated = self._largest_micro_batch(variant, sizes, levels[0])
        fitting = [plan for plan in (checkpointed, accumulated) if plan]
        if fitting:
            return min(fitting, key=self._seconds)
        combined = self._largest_micro_batch(variant, sizes, levels[-1])
        return combined or self._largest_micro_batch(variant, sizes, self._value_or("checkpointing", "deep"))

    def _checkpointing_levels(self, variant: Recipe) -> list[Any]:
        """Return the values of `checkpointing` to try: off, one block, two blocks and so on, up to all of them."""
        if self._costs.family.model.asks_for_checkpointing():
            return self._candidates("checkpointing", ["blocks"])
        blocks = self._costs.footprint(variant).blocks
        shares = [round(count / blocks, 3) for count in range(1, blocks)]
        return self._candidates("checkpointing", ["off", *shares, "blocks"])

    def _fewest_recomputed_blocks(self, variant: Recipe, size: int, levels: list[Any]) -> Plan | None:
        def freed_bytes(first: Trace) -> list[int]:
            """Each further block that is checkpointed frees what its forward pass had left alive."""
            # The first plan checkpoints block 0 already. With at least 1 byte each, `_first_fit` never divides by zero.
            return [0, *itertools.accumulate(max(1, size_bytes) for size_bytes in first.block_bytes[1:])]

        return self._first_fit([_plan_with(variant, size, level) for level in levels], freed_bytes)

    def _largest_micro_batch(self, variant: Recipe, sizes: list[int], level: Any) -> Plan | None:
        def freed_bytes(first: Trace) -> list[int]:
            """Each example fewer frees its equal share of the activations."""
            example_bytes = max(1, max(first.peak["activations"], first.forward_bytes) // sizes[0])
            return [example_bytes * (sizes[0] - size) for size in sizes]

        return self._first_fit([_plan_with(variant, size, level) for size in sizes], freed_bytes)

    def _first_fit(self, plans: Sequence[Plan], guess_freed_bytes: Callable[[Trace], Sequence[int]]) -> Plan | None:
        """Return the first of these plans that fits, or None. They go from the hungriest to the leanest.

        This is the secant method. From the first plan's trace, `guess_freed_bytes` says roughly what each plan frees.
        The plan that should just fit is traced next. If it is still too large, its measured saving rescales the
        guesses.
        """
        if self._fits(plans[0]):
            return plans[0]
        if self._least_excess_bytes(plans[-1]) > 0:
            return None
        guessed_bytes = guess_freed_bytes(self._similar_trace(plans[0]) or self._trace(plans[0]))
        too_large = 0  # The index of the last plan that is known not to fit.
        fitting = len(plans)  # The index of the first that is known to fit, or one past the end while there is none.
        slope = 1.0  # The bytes that are really freed, for each byte that is guessed.

        def freed_bytes(hungrier: int, leaner: int) -> float:
            return slope * (guessed_bytes[leaner] - guessed_bytes[hungrier])

        while fitting - too_large > 1:
            excess_bytes = self._excess_bytes(plans[too_large])
            promising = [
                index for index in range(too_large + 1, fitting) if freed_bytes(too_large, index) >= excess_bytes
            ]
            if promising:
                tried = promising[0]
            elif fitting == len(plans):
                tried = fitting - 1  # If even the leanest misses, all do.
            elif self._spare_bytes(plans[fitting]) < GUESS_MARGIN * freed_bytes(fitting - 1, fitting):
                break  # The next hungrier plan would take clearly more than this one has to spare.
            elif slope > 0:
                tried = fitting - 1
            else:
                tried = (too_large + fitting) // 2  # The guesses have proved useless here.

            tried_excess_bytes = self._excess_bytes(plans[tried])
            if tried_excess_bytes <= 0:
                fitting = tried
            else:
                if plans[too_large] in self._traced and plans[tried] in self._traced:  # Else one is only a bound.
                    slope = (excess_bytes - tried_excess_bytes) / (guessed_bytes[tried] - guessed_bytes[too_large])
                too_large = tried
        return plans[fitting] if fitting < len(plans) else None

    # Offload, where nothing else is left.

    def _offloading_plan(self, leanest_variants: list[Recipe]) -> Plan:
        """Return the leanest variant with offload. Where that would spill to disk, fewer bits may take its place."""
        able = [variant for variant in leanest_variants if _can_offload(variant)]
        variant = (able or leanest_variants)[-1]
        best = self._with_offload_decided(self._fit_by_offloading(variant))
        for smaller in self._with_fewer_bits(variant):
            if best.recipe.offload != "disk":
                break
            plan = self._with_offload_decided(self._fit_by_offloading(smaller))
            if self._fits(plan) and self._seconds(plan) < (1 - LEAST_GAIN_OF_FEWER_BITS) * self._seconds(best):
                best = plan
        return best

    def _with_fewer_bits(self, variant: Recipe) -> Iterator[Recipe]:
        """Yield the variant with its frozen weights in 8 bits, and then with its trained ones in 12 as well."""
        model = self._costs.model
        if variant.frozen_precision == "auto" and allows(variant, frozen_precision="int8"):
            blocks = lay_out(self._costs.family, model, variant).blocks
            if quantizable(model, blocks):
                variant = variant.replace(frozen_precision="int8")
                yield variant
        if self._asked.precision == "auto" and self._costs.can_pack(variant):
            yield variant.replace(precision="int12")

    def _fit_by_offloading(self, variant: Recipe) -> Plan:
        """Return the first plan that offload makes fit, or else the leanest.

        The whole batch is tried first, because the offloaded blocks travel again for each micro-batch.
        """
        full_batch, smallest = self._micro_batch_sizes[0], self._micro_batch_sizes[-1]
        blocks = self._value_or("checkpointing", "blocks")
        deep = self._value_or("checkpointing", "deep")
        tried = []
        for size, level in dict.fromkeys([(full_batch, blocks), (full_batch, deep), (smallest, deep)]):
            plan = _plan_with(variant, size, level)
            if _can_offload(variant):
                plan = self._with_least_offload(plan)
            if self._fits(plan) and not self._overfills_host(plan):
                return plan
            tried.append(plan)
        return min(tried, key=lambda plan: total_bytes(self._trace(plan).peak))

    def _with_least_offload(self, plan: Plan) -> Plan:
        """Raise `offload_bytes` by what is still missing, until the plan fits or nothing is left to offload."""
        block_bytes = self._costs.footprint(plan.recipe).largest_block_bytes
        # Up to three offloaded blocks are on the GPU at once: the one that runs, and two in transit. Those two count
        # against the saving, so the search starts with that much.
        wanted_bytes = 2 * block_bytes
        best = plan
        for attempt in range(OFFLOAD_ATTEMPTS):
            excess_bytes = self._traced_excess_bytes(best)
            if excess_bytes <= 0:
                break
            wanted_bytes += excess_bytes + block_bytes * attempt // 2  # Ever larger steps get past a plateau.
            candidate = replace(plan, offload_bytes=wanted_bytes)
            if self._traced_excess_bytes(candidate) < excess_bytes:
                best = candidate
            if self._trace(candidate).offloaded_bytes < wanted_bytes:
                break
        return best

    def _with_offload_decided(self, plan: Plan) -> Plan:
        """Set `offload` to off, cpu or disk, whichever is the slowest storage needed, and give host RAM its share."""
        if not plan.offload_bytes:
            return Plan(plan.recipe.replace(offload=self._value_or("offload", "off")).decided())
        trace = self._trace(plan)
        room_bytes = self._costs.host_room_bytes(plan.recipe, trace)
        offload = self._value_or("offload", "cpu" if trace.offloaded_bytes <= room_bytes else "disk")
        if offload == "cpu":  # Where the disk is not allowed the host takes it all, and the estimate says if it can.
            room_bytes = max(room_bytes, trace.offloaded_bytes)
        return Plan(plan.recipe.replace(offload=offload).decided(), plan.offload_bytes, room_bytes)

    def _overfills_host(self, plan: Plan) -> bool:
        """Return whether the user has ruled out the disk, and host RAM cannot take what is offloaded."""
        trace = self._trace(plan)
        return plan.recipe.offload == "cpu" and trace.offloaded_bytes > self._costs.host_room_bytes(plan.recipe, trace)

    # What a plan costs.

    def _trace(self, plan: Plan) -> Trace:
        trace = self._trace_of(plan)
        self._traced.append(plan)
        self._by_forward_pass.setdefault(forward_pass_key(plan), trace)
        return trace

    def _similar_trace(self, plan: Plan) -> Trace | None:
        """Return the trace of a plan that differs from this one at most in how it updates the weights."""
        return self._by_forward_pass.get(forward_pass_key(plan))

    def _fits(self, plan: Plan) -> bool:
        return self._excess_bytes(plan) <= 0

    def _spare_bytes(self, plan: Plan) -> int:
        return -self._excess_bytes(plan)

    def _excess_bytes(self, plan: Plan) -> int:
        """Return by how much a plan misses the GPU's memory. It is traced only if its lower bound would fit."""
        if not plan.offload_bytes and plan not in self._traced:
            least_excess_bytes = self._least_excess_bytes(plan)
            if least_excess_bytes > 0:
                return least_excess_bytes
        return self._traced_excess_bytes(plan)

    def _least_excess_bytes(self, plan: Plan) -> int:
        footprint = self._costs.footprint(plan.recipe)
        least_peak_bytes = footprint.least_peak_bytes(plan.recipe)
        similar = self._similar_trace(plan)
        if similar and plan.recipe.engine == "ddp":  # The other engines hold only a shard.
            least_peak_bytes = max(least_peak_bytes, footprint.resting_bytes + similar.forward_bytes)
        return self._costs.excess_bytes(least_peak_bytes, plan.recipe)

    def _traced_excess_bytes(self, plan: Plan) -> int:
        trace = self._trace(plan)
        return self._costs.excess_bytes(total_bytes(trace.peak), plan.recipe, trace)

    def _seconds(self, plan: Plan) -> float:
        return self._costs.step_s(plan, self._trace(plan))


def _plan_with(variant: Recipe, micro_batch_size: int, checkpointing: Any) -> Plan:
    return Plan(variant.replace(micro_batch_size=micro_batch_size, checkpointing=checkpointing).decided())


def _can_offload(variant: Recipe) -> bool:
    """Return whether offload is allowed. The sharded engines move the blocks themselves."""
    return variant.engine == "ddp" and variant.offload != "off"


def _even_splits(batch_size: int) -> list[int]:
    """Return the micro-batch sizes worth trying, largest first: for each number of micro-batches, the smallest."""
    sizes = {math.ceil(batch_size / micro_batches) for micro_batches in range(1, batch_size + 1)}
    return sorted(sizes, reverse=True)
