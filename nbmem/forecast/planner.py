"""The fastest settings that fit. Whatever changes the numbers is given up only when nothing else is left."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.disk import DiskModel
from nbmem.forecast.trace import Trace
from nbmem.recipe import Recipe, allows, examples_per_rank
from nbmem.run_plan import Plan
from nbmem.training.build import can_be_cached
from nbmem.units import total_bytes

WORTH_A_CHANGE = 0.95  # Stepping in backward changes the clipping, so it must save 5% of the time to be chosen.
WORTH_PACKING = 0.75
CACHE_SHARE_OF_DISK, ENCODING_SHARE_OF_TIME = 0.5, 0.3


def choose(recipe: Recipe, costs: CostModel, disk: DiskModel) -> Plan:
    """Decides every `auto` that bears on memory. Where nothing fits, it returns the leanest plan."""
    # A step is nearly always the hungriest phase, and the quickest way to compare plans.
    plan = _Search(recipe, costs, disk, costs.tracer.step).run()
    whole, step = costs.tracer.whole(plan), costs.tracer.step(plan)
    if whole.peak != step.peak and costs.excess_bytes(total_bytes(whole.peak), plan.recipe, whole) > 0:
        return _Search(recipe, costs, disk, costs.tracer.whole).run()
    return plan


class _Search:
    def __init__(self, asked: Recipe, costs: CostModel, disk: DiskModel, trace: Callable[[Plan], Trace]) -> None:
        self._asked, self._costs, self._disk, self._trace = asked, costs, disk, trace
        self._micro_batches = self._choices("micro_batch_size", *_even_splits(examples_per_rank(asked)))

    def run(self) -> Plan:
        for variants in self._numerics():
            best = None
            for recipe in variants:
                if best and recipe.step_in_backward and not self._gradients_matter(best):
                    continue
                plan = self._fastest_resident(recipe)
                if plan and (best is None or self._seconds(plan) < WORTH_A_CHANGE * self._seconds(best)):
                    best = plan
                if best and best.recipe.checkpointing == "off":
                    break
            if best:
                return self._settle_offload(best)
        plan = self._settle_offload(self._offloaded(recipe := self._last_resort(variants)))
        if plan.recipe.offload == "disk" and self._asked.precision == "auto" and self._costs.can_pack(recipe):
            packed = self._settle_offload(self._offloaded(recipe.replace(precision="int12")))
            if self._excess_bytes(packed) <= 0 and self._seconds(packed) < WORTH_PACKING * self._seconds(plan):
                return packed
        return plan

    def _gradients_matter(self, plan: Plan) -> bool:
        """They are all that stepping in backward frees."""
        peak = self._trace(plan).peak
        return peak["gradients"] > (1 - WORTH_A_CHANGE) * total_bytes(peak)

    def _last_resort(self, variants: list[Recipe]) -> Recipe:
        """Of the leanest numerics, the variant that can offload if there is one."""
        return next((one for one in reversed(variants) if one.engine == "ddp" and one.offload != "off"), variants[-1])

    def _choices(self, name: str, *if_auto: Any) -> list:
        return list(if_auto) if (asked := getattr(self._asked, name)) == "auto" else [asked]

    def _numerics(self) -> Iterator[list[Recipe]]:
        """Each precision and optimizer, from the most exact to the leanest; with each engine, and step in backward."""
        hardware = self._costs.budget.hardware
        half = "bf16" if hardware.has_bf16 else "fp16"
        fast = f"{half}-mixed" if hardware.is_gpu or self._asked.fp32_layers else "fp32"
        ladder = [(fast, "adamw"), (fast, "adamw-8bit"), (fast, "adafactor")]
        ladder += [(f"{half}-true", "adamw-8bit"), (f"{half}-true", "adafactor")]
        allowed = [(self._choices("precision", one)[0], self._choices("optimizer", other)[0]) for one, other in ladder]
        in_backward = self._choices(
            "step_in_backward", *([False] if self._asked.clipping == "global" else [False, True])
        )
        engines = self._choices("engine", *["ddp", "fsdp"][: self._asked.gpus])
        rungs = [
            self._asked.replace(precision=precision, optimizer=optimizer)
            for precision, optimizer in dict.fromkeys(allowed)
            if allows(self._asked, precision=precision, optimizer=optimizer)
        ]
        for recipe in rungs:
            recipe = recipe.replace(encoders=self._choices("encoders", self._encoders(recipe))[0])
            if recipe.optimizer != rungs[-1].optimizer and not self._can_be_saved(recipe, rungs):
                continue
            variants = [
                {"step_in_backward": at_once, "engine": engine}
                | {"clipping": self._choices("clipping", "previous" if at_once else "global")[0]}
                for at_once in in_backward
                for engine in engines
            ]
            yield [recipe.replace(**variant) for variant in variants if allows(recipe, **variant)]

    def _can_be_saved(self, recipe: Recipe, rungs: list[Recipe]) -> bool:
        """Unless a leaner optimizer would make the room that this one lacks: for two checkpoints, or for two deltas."""
        leaner, disk = recipe.replace(optimizer=rungs[-1].optimizer), self._disk
        return all(fits(recipe) or not fits(leaner) for fits in (disk.has_room_for_saves, disk.has_room_for_copies))

    def _encoders(self, recipe: Recipe) -> str:
        costs = self._costs
        if recipe.encoders != "auto" or not any(
            can_be_cached(one, costs.model) for one in costs.family.task.encoders()
        ):
            return "resident"
        cache_bytes, encoding_s = costs.cache_size(recipe.replace(encoders="cache"))
        is_slow = recipe.max_hours and encoding_s > ENCODING_SHARE_OF_TIME * 3600 * recipe.max_hours
        if is_slow and all(isinstance(one.part, str) for one in costs.family.task.encoders()):
            return "resident"  # Few examples would be met twice, and such encoders are no larger than the network.
        return "cache" if cache_bytes <= CACHE_SHARE_OF_DISK * self._disk.cache_disk.free_bytes else "resident"

    def _fastest_resident(self, recipe: Recipe) -> Plan | None:
        """Either the whole batch with as few checkpoints as fit, or as large a micro-batch as fits with none."""
        sizes, blocks = self._micro_batches, self._costs.footprint(recipe).blocks
        shares = ["off", *(round(count / blocks, 3) for count in range(1, blocks)), "blocks"]
        shares = self._choices(
            "checkpointing", *(shares[-1:] if self._costs.family.model.asks_for_checkpointing() else shares)
        )

        def plan(size: int, checkpointing: Any) -> Plan:
            return Plan(recipe.replace(micro_batch_size=size, checkpointing=checkpointing).decided())

        def by_size(checkpointing: Any) -> Plan | None:
            def freed_bytes(whole: Trace) -> list[int]:
                return [max(1, whole.peak["activations"] // sizes[0]) * (sizes[0] - size) for size in sizes]

            return self._first_fit([plan(size, checkpointing) for size in sizes], freed_bytes)

        def freed_by_blocks(first_block: Trace) -> list[int]:
            return [0, *itertools.accumulate(max(1, size) for size in first_block.block_bytes[1:])]

        if self._excess_bytes(fastest := plan(sizes[0], shares[0])) <= 0:
            return fastest
        if recipe.step_in_backward and self._asked.step_in_backward == "auto":
            sizes = sizes[:1]  # Micro-batches keep every gradient, which undoes stepping in backward.
        found = [
            self._first_fit([plan(sizes[0], one) for one in shares[1:] or shares], freed_by_blocks),
            by_size(shares[0]),
        ]
        if fits := [plan for plan in found if plan]:
            return min(fits, key=self._seconds)
        return by_size(shares[-1]) or by_size(self._choices("checkpointing", "deep")[0])

    def _first_fit(self, plans: Sequence[Plan], freed_bytes: Callable[[Trace], Sequence[int]]) -> Plan | None:
        """Plans go from hungry to lean, and `freed_bytes` says from the first one's trace about what each would free.

        Memory falls in line with that, up to a point. So the search follows the line from the hungry end.
        """
        if self._excess_bytes(plans[0]) <= 0:
            return plans[0]
        if self._floor_excess_bytes(plans[-1]) > 0:
            return None
        at = freed_bytes(self._trace(plans[0]))
        low, high, slope = 0, len(plans), 1.0  # The leanest plan known to miss, and the hungriest known to fit.
        while high - low > 1:
            over_bytes = self._traced_excess_bytes(plans[low])
            on_line = next((one for one in range(low + 1, high) if slope * (at[one] - at[low]) >= over_bytes), None)
            if on_line is None and high < len(plans):
                if -self._excess_bytes(plans[high]) < 0.9 * slope * (at[high] - at[high - 1]):
                    break  # The next one up would take more than is left.
                on_line = high - 1 if slope > 0 else (low + high) // 2
            tried = high - 1 if on_line is None else on_line
            if (excess_bytes := self._excess_bytes(plans[tried])) <= 0:
                high = tried
            else:
                low, slope = tried, (over_bytes - excess_bytes) / (at[tried] - at[low])
        return plans[high] if high < len(plans) else None

    def _offloaded(self, recipe: Recipe) -> Plan:
        sizes = self._micro_batches
        blocks, deep = (self._choices("checkpointing", setting)[0] for setting in ("blocks", "deep"))
        options = dict.fromkeys([(sizes[0], blocks), (sizes[0], deep), (sizes[-1], deep)])
        tried = []
        for size, checkpointing in options:
            plan = Plan(recipe.replace(micro_batch_size=size, checkpointing=checkpointing).decided())
            tried.append(plan if recipe.offload == "off" or recipe.engine != "ddp" else self._least_offload(plan))
            if self._excess_bytes(tried[-1]) <= 0 and not self._lacks_room(tried[-1]):
                return tried[-1]
        return min(tried, key=lambda plan: total_bytes(self._trace(plan).peak))

    def _least_offload(self, plan: Plan) -> Plan:
        """The first blocks to leave save nothing, because up to three are on the device as visitors."""
        block_bytes = self._costs.footprint(plan.recipe).largest_block_bytes
        best, wanted_bytes = plan, 2 * block_bytes
        for attempt in range(8):
            excess_bytes = self._traced_excess_bytes(best)
            if excess_bytes <= 0:
                break
            wanted_bytes += excess_bytes + block_bytes * attempt // 2
            plan = replace(plan, offload_bytes=wanted_bytes)
            if self._traced_excess_bytes(plan) < excess_bytes:
                best = plan
            if self._trace(plan).offloaded_bytes < wanted_bytes:
                break  # There is nothing left to offload.
        return best

    def _settle_offload(self, plan: Plan) -> Plan:
        trace = self._trace(plan)
        room_bytes = self._costs.host_room_bytes(plan.recipe, trace)
        needed = "off" if not plan.offload_bytes else "cpu" if trace.offloaded_bytes <= room_bytes else "disk"
        offload = self._choices("offload", needed)[0]
        # Where the disk is not allowed the host takes it all, and the estimate says whether it can.
        room_bytes = max(room_bytes, trace.offloaded_bytes) if offload == "cpu" else room_bytes
        return Plan(
            plan.recipe.replace(offload=offload).decided(), plan.offload_bytes, room_bytes if plan.offload_bytes else 0
        )

    def _lacks_room(self, plan: Plan) -> bool:
        trace = self._trace(plan)
        return plan.recipe.offload == "cpu" and trace.offloaded_bytes > self._costs.host_room_bytes(plan.recipe, trace)

    def _excess_bytes(self, plan: Plan) -> int:
        if not plan.offload_bytes and (excess_bytes := self._floor_excess_bytes(plan)) > 0:
            return excess_bytes
        return self._traced_excess_bytes(plan)

    def _floor_excess_bytes(self, plan: Plan) -> int:
        """Of the weights, their state and their gradients alone, which takes no trace."""
        recipe, footprint = plan.recipe, self._costs.footprint(plan.recipe)
        keeps_gradients = not recipe.step_in_backward or recipe.micro_batch_size != examples_per_rank(recipe)
        floor_bytes = footprint.resting_bytes + keeps_gradients * footprint.gradient_bytes
        floor_bytes //= 1 if recipe.engine == "ddp" else recipe.gpus
        floor_bytes *= not recipe.deepspeed_config  # Which may offload any of them.
        return self._costs.excess_bytes(floor_bytes, recipe)

    def _traced_excess_bytes(self, plan: Plan) -> int:
        trace = self._trace(plan)
        return self._costs.excess_bytes(total_bytes(trace.peak), plan.recipe, trace)

    def _seconds(self, plan: Plan) -> float:
        return self._costs.step_s(plan, self._trace(plan))


def _even_splits(batch_size: int) -> list[int]:
    """For each number of passes, the smallest micro-batch that gives it."""
    return list(dict.fromkeys(-(-batch_size // passes) for passes in range(1, batch_size + 1)))
