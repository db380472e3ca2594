"""From a recipe to a plan and its estimate."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.forecast import explaining
from nbmem.forecast.defaults import decide_length, decide_pauses
from nbmem.forecast.planner import choose
from nbmem.forecast.situation import Situation
from nbmem.forecast.tracing import Tracer
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.recipe import Recipe
from nbmem.runs.estimate import Estimate
from nbmem.techniques.freezing import count_by_part
from nbmem.training.plan import Plan
from nbmem.units import format_bytes, total_bytes


@dataclass
class Forecast:
    """Nothing is traced until it is asked for."""

    asked: Recipe
    tracer: Tracer
    hardware: Hardware

    @functools.cached_property
    def situation(self) -> Situation:
        return Situation(self.tracer, self.asked, Budget.of(self.asked, self.hardware))

    @functools.cached_property
    def _decided(self) -> tuple[Plan, list[str]]:
        situation = self.situation
        recipe, reasons = decide_length(with_deepspeed_config(self.asked), situation.family, situation.data)
        plan = choose(recipe, situation)
        trace = self.tracer.whole(plan)
        save_s = situation.footprint(plan.recipe).save_bytes / self.hardware.disk_bytes_per_s
        recipe, pauses = decide_pauses(plan.recipe, situation.data, situation.step_s(plan, trace), save_s)
        best_bytes, disk_bytes = 2 * situation.footprint(recipe).result_bytes, self.hardware.disk_bytes
        decided = replace(
            plan,
            recipe=recipe,
            seconds_per_step=situation.step_s(plan, trace),
            keeps_best=sum(situation.disk_use(plan, trace).values()) + best_bytes < 0.8 * disk_bytes,
            gives_way=situation.gives_way(plan, trace),
        )
        return decided, [
            *explaining.give_reasons(self.asked, plan, trace, situation),
            *reasons,
            *pauses,
        ]

    @property
    def plan(self) -> Plan:
        return self._decided[0]

    @functools.cached_property
    def estimate(self) -> Estimate:
        """Without advice, which can take longer than the estimate itself."""
        situation, (plan, reasons) = self.situation, self._decided
        recipe, trace, budget = plan.recipe, self.tracer.whole(plan), situation.budget
        peak_bytes, parts = total_bytes(trace.peak), count_by_part(situation.model)
        disk, step_s = situation.disk_use(plan, trace), plan.seconds_per_step
        scorings = 1 + -(-int(recipe.steps) // int(recipe.eval_every))
        scoring_s = scorings * len(situation.data.validation) * step_s / 3 / int(recipe.batch_size)
        limit_bytes, overhead_bytes = situation.limit_bytes(recipe, trace), budget.overhead_bytes(peak_bytes)
        listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in disk.items() if size)
        host_bytes = budget.on_machine(situation.process_bytes(plan, trace))
        needs = [
            ("of device memory", peak_bytes + overhead_bytes, limit_bytes),
            ("of host RAM", situation.host_bytes(plan, trace), budget.host_bytes),
            ("of RAM in all", host_bytes, self.hardware.host_bytes),
            (f"of disk ({listed})", sum(disk.values()), self.hardware.disk_bytes),
            (f"in {recipe.backup}, for two saves or one and the export", *situation.backup_bytes(recipe)),
        ]
        return Estimate(
            recipe=recipe,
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
            disk_bytes=sum(disk.values()),
            disk_limit_bytes=self.hardware.disk_bytes,
            download_bytes=situation.download_bytes,
            save_bytes=situation.footprint(recipe).save_bytes,
            moved_bytes_per_step=trace.moved_bytes,
            seconds_per_step=step_s,
            total_seconds=int(recipe.steps) * step_s + scoring_s + situation.cache_size(recipe)[1],
            fits=self.hardware.has_room_for(recipe.gpus) and all(needed <= allowed for _, needed, allowed in needs),
            verdict=self._verdict(needs),
            reasons=reasons,
            advice=[],
        )

    def advised(self) -> Estimate:
        def attempt(recipe: Recipe) -> Estimate:
            return replace(self, asked=recipe).estimate

        estimate, situation = self.estimate, self.situation
        if estimate.fits:
            advice = explaining.advise_on_keeping(estimate, self.tracer.whole(self.plan), situation, attempt)
        else:
            advice = [estimate.verdict, *explaining.advise_on_fit(self.asked, estimate, situation, attempt)]
        return replace(estimate, advice=advice)

    def savings(self) -> list[dict[str, Any]]:
        """What each technique not yet in use would take off the peak of a step, with nothing offloaded."""
        recipe = self.plan.recipe

        def peak_bytes(plan: Plan) -> int:
            return total_bytes(self.tracer.step(plan).peak)

        plans = [(change, Plan(recipe.replace(**change))) for change in explaining.leaner_steps(recipe, self.situation)]
        plans += [({"offload": "disk"}, Plan(recipe, offload_bytes=2**50))] * (recipe.engine == "ddp")
        return [
            {
                "change": change,
                "label": explaining.describe(change),
                "saved_bytes": peak_bytes(Plan(recipe)) - peak_bytes(plan),
            }
            for change, plan in plans
        ]

    def _verdict(self, needs: list[tuple[str, int, int]]) -> str:
        title = self.hardware.title_for(self.asked.gpus)
        if not self.hardware.has_room_for(self.asked.gpus):
            return f"It does not fit: {self.hardware.title} comes {self.hardware.gpus} to a machine. Lower gpus."
        for what, needed, allowed in needs:
            if needed > allowed:
                return (
                    f"It does not fit {title}: it needs {format_bytes(needed)} {what}, "
                    f"which is {format_bytes(needed - allowed)} more than the {format_bytes(allowed)} at hand."
                )
        spare = format_bytes(needs[0][2] - needs[0][1])
        return f"It fits {title} with {spare} to spare, and the disk has room to save, resume and keep it."
