"""From a recipe to its plan, which a run obeys, and its estimate, which the user reads.

The settings are decided in three stages: the batch size, length and learning rate (`training_defaults`), then all that
bears on memory (`planner`), and last the warm-up and the intervals of checkpoints and validations, which depend on how
long a step takes (`pacing`).
"""

import contextlib
import functools
import math
from dataclasses import dataclass, replace
from typing import Any

from nbmem.deepspeed_config import with_deepspeed_config
from nbmem.errors import InputError
from nbmem.forecast import advice, explanations, planner
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.disk import DiskModel, Need
from nbmem.forecast.replay import recording_s, replay_s_per_step, with_replay
from nbmem.forecast.trace import Tracer
from nbmem.forecast.training_defaults import with_training_defaults
from nbmem.forecast.wording import quote_settings
from nbmem.hardware import Hardware
from nbmem.memory.budget import Budget
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan
from nbmem.runs.estimate import Estimate
from nbmem.techniques.freezing import count_by_part
from nbmem.training import pacing, sessions
from nbmem.units import format_bytes, total_bytes

DEFAULT_LORA_RANK = 16
DOWNLOAD_BYTES_PER_S = 1e8  # From the Hub to a hosted notebook. An assumption.
FORWARD_SHARE = 1 / 3  # Of a training step's time. The backward pass has twice the arithmetic.
EVERYTHING_BYTES = 2**50  # As `offload_bytes`: offload all that can be.


@dataclass
class Forecast:
    """The forecast of one recipe on one machine. Nothing is traced until `plan` or `estimate` is asked for."""

    asked: Recipe
    tracer: Tracer
    hardware: Hardware

    @functools.cached_property
    def costs(self) -> CostModel:
        return CostModel(self.tracer, self.asked, Budget.of(self.asked, self.hardware))

    @functools.cached_property
    def disk(self) -> DiskModel:
        return DiskModel(self.costs)

    # The plan.

    @functools.cached_property
    def plan(self) -> Plan:
        """Return the plan, in which every `auto` is decided."""
        asked = self.asked
        recipe, _ = self._defaults_and_reasons
        has_default_length = asked.steps == "auto" and not asked.epochs
        plan = self._with_storage_and_times(planner.choose(recipe, self.costs, self.disk))

        durations = pacing.Durations.forecast_by(plan)
        step_dependent = [name for name in pacing.STEP_DEPENDENT_SETTINGS if getattr(asked, name) == "auto"]
        if asked.max_hours and has_default_length:
            plan = replace(plan, timed=[*step_dependent, "steps"], most_steps=self._most_steps(plan))
            training_s = pacing.AIM * 3600 * asked.max_hours - self._opening_s(plan) - self._on_the_base_s(plan)
            decided = pacing.fit_into(training_s, plan, durations, plan.recipe)
        else:  # A length that the user gave is cut short only by a measured speed, and never by a forecast.
            if asked.max_hours:
                plan = replace(plan, timed=step_dependent, most_steps=plan.recipe.steps)
            decided = durations.with_steps(plan.recipe, plan.recipe.steps, step_dependent)
        return replace(plan, recipe=decided)

    @functools.cached_property
    def _defaults_and_reasons(self) -> tuple[Recipe, list[str]]:
        costs = self.costs
        asked = with_deepspeed_config(self.asked)
        recipe, reasons = with_training_defaults(asked, costs.family, costs.data.first_epoch)
        recipe, reasons_for_replay = with_replay(recipe, costs)
        return recipe, reasons + reasons_for_replay

    def _with_storage_and_times(self, plan: Plan) -> Plan:
        trace = self.tracer.whole(plan)
        step_s = self.costs.step_s(plan, trace)
        validation_batches = len(self.costs.data.validation) / plan.recipe.batch_size
        plan = replace(
            plan,
            storage=self.disk.storage_plan(plan, trace),
            seconds_per_step=step_s + replay_s_per_step(plan, trace, self.costs),
            validation_s=validation_batches * FORWARD_SHARE * step_s,
        )
        save_s, closing_s = self.disk.seconds(plan)  # These depend on the storage plan.
        return self._with_answering(replace(plan, save_s=save_s, closing_s=closing_s))

    def _with_answering(self, plan: Plan) -> Plan:
        """Add the time of the answers that the verdict goes by. Where the base runs out of time, both give fewer."""
        recipe, writing = plan.recipe, self.tracer.whole(plan).writing
        passes = self.costs.family.task.answering_passes(self.costs.data.validation)
        if writing is None or not any(passes):
            return plan
        # Reading the prompts takes about as long as a validation.
        base_s, result_s = (plan.validation_s + count * self.costs.step_s(plan, writing) for count in passes)
        limit_s = pacing.answering_limit_s(recipe.steps * plan.seconds_per_step, recipe.max_hours, recipe.session_hours)
        answered_share = min(1.0, limit_s / base_s)
        return replace(plan, base_answering_s=answered_share * base_s, answering_s=answered_share * result_s)

    def _most_steps(self, plan: Plan) -> int:
        """Return the most steps that a run with `max_hours` may take, given the plan with the default length.

        If encoding all the data would take too large a share of the time, the run is limited to a part of the data.
        """
        recipe = plan.recipe
        allowed_s = planner.ENCODING_SHARE_OF_TIME * 3600 * (recipe.max_hours or 0)
        _, encoding_s = self.costs.cache_size(recipe)
        encoding_s += self._reference_s(plan)
        if encoding_s <= allowed_s:
            return recipe.steps
        encoded_steps = math.ceil(len(self.costs.data.training) / recipe.batch_size * allowed_s / encoding_s)
        return min(recipe.steps, encoded_steps)

    def _opening_s(self, plan: Plan) -> float:
        """Return the time before the first step: the download, loading, the caches and a validation."""
        download_s = self.disk.download_bytes / DOWNLOAD_BYTES_PER_S
        loading_s = self.costs.footprint(plan.recipe).weight_bytes / self.hardware.disk_bytes_per_s
        _, encoding_s = self.costs.cache_size(plan.recipe, plan.most_steps)
        general_s = recording_s(plan, self.tracer.whole(plan), self.costs)
        return download_s + loading_s + encoding_s + general_s + plan.validation_s

    def _on_the_base_s(self, plan: Plan) -> float:
        """Return the time that only the first session spends on the base model, because the run keeps the results."""
        return self._reference_s(plan) + plan.base_answering_s

    def _reference_s(self, plan: Plan) -> float:
        """Return the time of the base's one pass over the examples, if the task's loss compares with the base."""
        if not self.costs.family.task.reference:
            return 0.0
        epoch_steps = len(self.costs.data.first_epoch) / plan.recipe.batch_size or plan.recipe.steps
        steps = min(plan.most_steps or plan.recipe.steps, epoch_steps)
        return steps * FORWARD_SHARE * plan.seconds_per_step + plan.validation_s

    def _total_s_and_sessions(self, plan: Plan) -> tuple[float, int]:
        """Return the time of the whole run, and how many sessions `session_hours` cuts it into."""
        opening_s = self._opening_s(plan)
        remaining_s = self._on_the_base_s(plan) + pacing.Durations.forecast_by(plan).remaining_s(plan.recipe, 0)
        if not plan.recipe.session_hours:
            return opening_s + remaining_s, 1
        # A hosted notebook's disk is empty in each session, so each one downloads and encodes again.
        overhead_s = opening_s + plan.save_s + plan.closing_s
        work_s = remaining_s - plan.save_s - plan.closing_s
        count = sessions.count_sessions(plan.recipe.session_hours, work_s, overhead_s, plan.seconds_per_step)
        count = min(count, plan.recipe.steps)
        return work_s + count * overhead_s, count

    # The estimate.

    @functools.cached_property
    def estimate(self) -> Estimate:
        """Return the estimate, with only the advice that needs no further forecast. `advised` adds the rest."""
        costs, plan = self.costs, self.plan
        recipe, budget = plan.recipe, costs.budget
        trace = self.tracer.whole(plan)
        footprint = costs.footprint(recipe)
        parts = count_by_part(costs.model)
        peak_bytes = total_bytes(trace.peak)
        overhead_bytes = budget.overhead_bytes(peak_bytes)
        total_s, session_count = self._total_s_and_sessions(plan)

        gpu = Need("of GPU memory", peak_bytes + overhead_bytes, costs.limit_bytes(recipe, trace))
        host = Need("of host RAM", costs.host_bytes(plan, trace), budget.host_bytes)
        machine = Need("of RAM in all", budget.on_machine(costs.process_bytes(plan, trace)), self.hardware.host_bytes)
        run_disk, *other_disks = self.disk.needs(plan, trace)
        # Without a GPU the tensors get what the host leaves, so a shortage of host RAM is the cause to name first.
        memory = [gpu, host, machine] if self.hardware.is_gpu else [host, gpu, machine]
        unmet = [need for need in [*memory, run_disk, *other_disks] if need.needed_bytes > need.available_bytes]

        return Estimate(
            recipe=recipe.replace(),  # As a plain Recipe, which users compare with theirs.
            hardware=self.hardware.title_for(recipe.gpus),
            parameters=sum(count for _, _, count in parts),
            trainable_parameters=sum(trained for _, trained, _ in parts),
            parts=[
                {"name": name, "trainable_parameters": trained, "parameters": count} for name, trained, count in parts
            ],
            peak_bytes=peak_bytes,
            breakdown=trace.peak,
            phases={phase: total_bytes(peak) for phase, peak in trace.peaks.items()},
            timeline=trace.timeline,
            overhead_bytes=overhead_bytes,
            limit_bytes=gpu.available_bytes,
            host_bytes=machine.needed_bytes,
            host_limit_bytes=budget.on_machine(budget.process_bytes),
            disk_bytes=run_disk.needed_bytes,
            disk_limit_bytes=run_disk.available_bytes,
            download_bytes=self.disk.download_bytes,
            save_bytes=footprint.save_bytes,
            result_bytes=footprint.result_bytes if recipe.lora else self.disk.model_bytes(recipe),
            moved_bytes_per_step=trace.moved_bytes,
            offloaded_bytes=trace.offloaded_bytes,
            seconds_per_step=plan.seconds_per_step,
            total_seconds=total_s,
            sessions=session_count,
            fits=self.hardware.has_room_for(recipe.gpus) and not unmet,
            verdict=self._verdict(unmet, spare_bytes=gpu.available_bytes - gpu.needed_bytes),
            reasons=self._reasons(),
            advice=advice.on_batch_size(self.asked, len(costs.data.training)),
        )

    def _verdict(self, unmet: list[Need], spare_bytes: int) -> str:
        if not self.hardware.has_room_for(self.asked.gpus):
            return f"It does not fit: {self.hardware.title} comes {self.hardware.gpus} to a machine. Lower `gpus`."
        title = self.hardware.title_for(self.asked.gpus)
        if unmet:
            description, needed_bytes, available_bytes = unmet[0]
            return (
                f"It does not fit {title}: it needs {format_bytes(needed_bytes)} {description}, which is "
                f"{format_bytes(needed_bytes - available_bytes)} more than the {format_bytes(available_bytes)} at hand."
            )
        fits = f"It fits {title} with {format_bytes(spare_bytes)} to spare"
        if self.disk.on_keeping(self.plan):  # The advice then says how the checkpoints or the result are kept.
            return f"{fits}."
        return f"{fits}, and the disk has room to save, resume and keep it."

    def _reasons(self) -> list[str]:
        _, reasons_for_defaults = self._defaults_and_reasons
        return [
            *explanations.explain_memory_settings(self.asked, self.plan, self.tracer.whole(self.plan), self.costs),
            *explanations.explain_length(self.asked, self.plan.recipe, self.costs),
            *reasons_for_defaults,
        ]

    def advised(self) -> Estimate:
        """Return the estimate with all its advice. That takes forecasts of other recipes, and so more time."""

        def estimate_of(recipe: Recipe) -> Estimate:
            return replace(self, asked=recipe).estimate

        estimate, costs = self.estimate, self.costs
        if estimate.fits:
            lines = advice.on_time(self.asked, estimate, self.tracer.whole(self.plan), costs, estimate_of)
            lines += costs.family.task.advice(costs.data.training)
            lines += advice.on_lora(self.asked, estimate, estimate_of)
        else:
            lines = [estimate.verdict, *advice.on_fit(self.asked, estimate, costs, estimate_of)]
        return replace(estimate, advice=[*lines, *estimate.advice, *self.disk.notices(self.plan)])

    def savings(self) -> list[dict[str, Any]]:
        """Return what each technique that is not in use would take off the peak of a step with nothing offloaded."""
        recipe = self.plan.recipe
        alternatives = []
        for change in advice.leaner_changes(recipe, self.costs):
            alternatives.append((change, Plan(recipe.replace(**change).decided())))
        if not recipe.lora:
            with contextlib.suppress(InputError):  # It is raised if nothing that trains is a linear layer.
                adapted = recipe.replace(lora=DEFAULT_LORA_RANK).decided()
                self.tracer.model(adapted)
                alternatives.append(({"lora": DEFAULT_LORA_RANK}, Plan(adapted)))
        if recipe.engine == "ddp":
            alternatives.append(({"offload": "disk"}, Plan(recipe, offload_bytes=EVERYTHING_BYTES)))

        def peak_bytes(plan: Plan) -> int:
            return total_bytes(self.tracer.step(plan).peak)

        present_bytes = peak_bytes(Plan(recipe))
        return [
            {"change": change, "label": quote_settings(change), "saved_bytes": present_bytes - peak_bytes(plan)}
            for change, plan in alternatives
        ]
