"""From a recipe to a plan and its estimate."""

import contextlib
import functools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.errors import InputError
from nbmem.forecast import explanations
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.disk import DiskModel
from nbmem.forecast.planner import ENCODING_SHARE_OF_TIME, choose
from nbmem.forecast.trace import Tracer
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.models.dataset import Dataset
from nbmem.models.family import Family
from nbmem.recipe import Decided, Recipe
from nbmem.run_plan import Plan
from nbmem.runs.estimate import Estimate
from nbmem.techniques.freezing import count_by_part
from nbmem.training import pacing
from nbmem.units import format_bytes, total_bytes

STEPS_WITHOUT_DATA, DEFAULT_LORA_RANK = 1000, 16
DOWNLOAD_BYTES_PER_S = 1e8  # From the Hub to a hosted notebook. An assumption.


@dataclass
class Forecast:
    """Nothing is traced until it is asked for."""

    asked: Recipe
    tracer: Tracer
    hardware: Hardware

    @functools.cached_property
    def costs(self) -> CostModel:
        return CostModel(self.tracer, self.asked, Budget.of(self.asked, self.hardware))

    @functools.cached_property
    def disk(self) -> DiskModel:
        return DiskModel(self.costs)

    @functools.cached_property
    def _decided(self) -> tuple[Plan, list[str]]:
        costs, asked = self.costs, self.asked
        recipe, reasons = decide_length(with_deepspeed_config(asked), costs.family, costs.data)
        fills_time = asked.max_hours and asked.steps == "auto" and not asked.epochs
        plan = choose(recipe.replace(steps=pacing.MOST_STEPS) if fills_time else recipe, costs, self.disk)
        plan = self._with_times(plan)
        following = [name for name in pacing.FOLLOW_THE_LENGTH if getattr(asked, name) == "auto"]
        durations = pacing.Durations.forecast_by(plan)
        if asked.max_hours:
            plan = replace(
                plan, timed=following + ["steps"] * bool(fills_time), most_steps=self._most_steps(plan.recipe)
            )
        if fills_time and asked.max_hours:
            left_s = pacing.AIM * 3600 * asked.max_hours - self._opening_s(plan, plan.recipe)
            decided = pacing.fit_into(left_s, plan, durations, plan.recipe)
        else:  # Only a measured speed cuts a stated length short.
            decided = durations.with_steps(plan.recipe, plan.recipe.steps, following)
        plan = replace(plan, recipe=decided)
        trace = self.tracer.whole(plan)
        return plan, [
            *explanations.give_reasons(asked, plan, trace, costs),
            *explanations.explain_length(asked, decided, costs),
            *reasons,
        ]

    def _with_times(self, plan: Plan) -> Plan:
        costs, disk, trace = self.costs, self.disk, self.tracer.whole(plan)
        plan = replace(
            plan,
            seconds_per_step=(step_s := costs.step_s(plan, trace)),
            validation_s=len(costs.data.validation) * step_s / 3 / plan.recipe.batch_size,
            keeps_best=disk.keeps_best(plan, trace),
            gives_way=disk.gives_way(plan, trace),
            backs_up_deltas=disk.backs_up_deltas(plan.recipe),
        )
        save_s, closing_s = disk.seconds(plan)
        return replace(plan, save_s=save_s, closing_s=closing_s)

    def _most_steps(self, recipe: Decided) -> int:
        """Of a timed run. Where the cache cannot be filled for all the data in good time, it meets only a part."""
        allowed_s = ENCODING_SHARE_OF_TIME * 3600 * (recipe.max_hours or 0)
        if recipe.steps < pacing.MOST_STEPS or (encoding_s := self.costs.cache_size(recipe)[1]) <= allowed_s:
            return recipe.steps
        return math.ceil(len(self.costs.data.training) / recipe.batch_size * allowed_s / encoding_s)

    def _opening_s(self, plan: Plan, recipe: Decided) -> float:
        """Before the first step: the download, loading, the encoders' cache and a validation."""
        loading_s = self.costs.footprint(recipe).weight_bytes / self.hardware.disk_bytes_per_s
        encoding_s = self.costs.cache_size(recipe, plan.most_steps)[1]
        return self.disk.download_bytes / DOWNLOAD_BYTES_PER_S + loading_s + encoding_s + plan.validation_s

    @property
    def plan(self) -> Plan:
        return self._decided[0]

    @functools.cached_property
    def estimate(self) -> Estimate:
        """Without advice, which can take longer than the estimate itself."""
        costs, (plan, reasons) = self.costs, self._decided
        recipe, trace, budget = plan.recipe, self.tracer.whole(plan), costs.budget
        peak_bytes, parts = total_bytes(trace.peak), count_by_part(costs.model)
        disk_needs, step_s = self.disk.needs(plan, trace), plan.seconds_per_step
        limit_bytes, overhead_bytes = costs.limit_bytes(recipe, trace), budget.overhead_bytes(peak_bytes)
        host_bytes = budget.on_machine(costs.process_bytes(plan, trace))
        needs = [
            ("of device memory", peak_bytes + overhead_bytes, limit_bytes),
            ("of host RAM", costs.host_bytes(plan, trace), budget.host_bytes),
            ("of RAM in all", host_bytes, self.hardware.host_bytes),
            *disk_needs,
        ]
        return Estimate(
            recipe=recipe.replace(),  # As a plain Recipe, which users compare with theirs.
            hardware=self.hardware.title_for(recipe.gpus),
            parameters=sum(count for *_, count in parts),
            trainable_parameters=sum(count for _, count, _ in parts),
            parts=[
                {"name": name, "trainable_parameters": trained, "parameters": count} for name, trained, count in parts
            ],
            peak_bytes=peak_bytes,
            breakdown=trace.peak,
            phases={phase: total_bytes(peak) for phase, peak in trace.peaks.items()},
            timeline=trace.timeline,
            overhead_bytes=overhead_bytes,
            limit_bytes=limit_bytes,
            host_bytes=host_bytes,
            host_limit_bytes=budget.on_machine(budget.process_bytes),
            disk_bytes=disk_needs[0][1],
            disk_limit_bytes=disk_needs[0][2],
            download_bytes=self.disk.download_bytes,
            save_bytes=costs.footprint(recipe).save_bytes,
            result_bytes=costs.footprint(recipe).result_bytes if recipe.lora else self.disk.model_bytes(recipe),
            moved_bytes_per_step=trace.moved_bytes,
            seconds_per_step=step_s,
            total_seconds=self._opening_s(plan, recipe) + pacing.Durations.forecast_by(plan).rest_s(recipe, 0),
            fits=self.hardware.has_room_for(recipe.gpus) and all(needed <= allowed for _, needed, allowed in needs),
            verdict=self._verdict(needs),
            reasons=reasons,
            advice=explanations.on_batch_size(self.asked, costs),
        )

    def advised(self) -> Estimate:
        def attempt(recipe: Recipe) -> Estimate:
            return replace(self, asked=recipe).estimate

        estimate, costs = self.estimate, self.costs
        if estimate.fits:
            advice = explanations.advise_on_time(self.asked, estimate, self.tracer.whole(self.plan), costs, attempt)
            advice += costs.family.task.advice(costs.data.training)
            advice += explanations.beside_full_fine_tuning(self.asked, estimate, attempt)
        else:
            advice = [estimate.verdict, *explanations.advise_on_fit(self.asked, estimate, costs, attempt)]
        return replace(estimate, advice=[*advice, *estimate.advice, *self.disk.notices(self.plan)])

    def savings(self) -> list[dict[str, Any]]:
        """What each technique not yet in use would take off the peak of a step, with nothing offloaded."""
        recipe = self.plan.recipe

        def peak_bytes(plan: Plan) -> int:
            return total_bytes(self.tracer.step(plan).peak)

        plans = [
            (change, Plan(recipe.replace(**change).decided()))
            for change in explanations.leaner_steps(recipe, self.costs)
        ]
        if not recipe.lora:
            with contextlib.suppress(InputError):  # Nothing that trains is a linear layer.
                self.tracer.model(adapted := recipe.replace(lora=DEFAULT_LORA_RANK).decided())
                plans.append(({"lora": DEFAULT_LORA_RANK}, Plan(adapted)))
        plans += [({"offload": "disk"}, Plan(recipe, offload_bytes=2**50))] * (recipe.engine == "ddp")
        return [
            {
                "change": change,
                "label": explanations.describe(change),
                "saved_bytes": peak_bytes(Plan(recipe)) - peak_bytes(plan),
            }
            for change, plan in plans
        ]

    def _verdict(self, needs: list[tuple[str, int, int]]) -> str:
        title = self.hardware.title_for(self.asked.gpus)
        if not self.hardware.has_room_for(self.asked.gpus):
            return f"It does not fit: {self.hardware.title} comes {self.hardware.gpus} to a machine. Lower gpus."
        # Without a GPU the device has what the host leaves, so it is short whenever the host is.
        for what, needed, allowed in needs if self.hardware.is_gpu else [needs[1], *needs]:
            if needed > allowed:
                return (
                    f"It does not fit {title}: it needs {format_bytes(needed)} {what}, "
                    f"which is {format_bytes(needed - allowed)} more than the {format_bytes(allowed)} at hand."
                )
        spare = format_bytes(needs[0][2] - needs[0][1])
        return f"It fits {title} with {spare} to spare, and the disk has room to save, resume and keep it."


def decide_length(recipe: Recipe, family: Family, data: Dataset) -> tuple[Recipe, list[str]]:
    """The batch, the steps and the learning rate, from the family and the amount of data."""
    entry, count = family.spec, len(data.training)
    chosen: dict[str, Any] = {}
    batch_size, reasons, default_lr = recipe.batch_size, [], family.default_lr(recipe)
    if batch_size == "auto":
        least = 1 if recipe.micro_batch_size == "auto" else int(recipe.micro_batch_size)
        usual_size = min(family.task.default_batch_size(data.training, entry.batch_size), count or entry.batch_size)
        batch_size = chosen["batch_size"] = recipe.gpus * max(least, -(-usual_size // recipe.gpus))
    lr, why = default_lr, f"usual for {'LoRA on ' * bool(recipe.lora)}this model"
    if recipe.steps == "auto":
        per_epoch = len(family.task.batches(data.training, int(batch_size), random.Random(0))) if count else 0
        steps = math.ceil((recipe.epochs or entry.epochs) * per_epoch) or STEPS_WITHOUT_DATA
        if count and not recipe.epochs:
            steps = min(max(steps, entry.min_steps), entry.max_steps)
            if (excess := steps / per_epoch / entry.epochs) > 1.5:
                # Adam moves a weight by about the rate times the square root of the steps.
                lr = float(f"{default_lr * max(0.5, excess**-0.5):.2g}")
                why = f"less than the usual {default_lr:g}, because so few examples are each met many times"
        chosen |= {"steps": steps, "epochs": None}
    if recipe.lr == "auto":
        chosen["lr"] = lr
        reasons.append(f"lr={lr:g}: {why}.")
    if recipe.max_grad_norm == "auto" and recipe.clipping != "off":
        chosen["max_grad_norm"] = entry.max_grad_norm
    if usual := [f"{name}={chosen[name]}" for name in ("batch_size", "max_grad_norm") if name in chosen]:
        reasons.append(f"{', '.join(usual)}: usual for this model.")
    return recipe.replace(**chosen), reasons
