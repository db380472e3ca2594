"""Decides `replay=auto`, and prices what a run does on general inputs."""

from dataclasses import replace

from nbmem.errors import InputError
from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.trace import Trace
from nbmem.models.general_data import check_replay
from nbmem.recipe import Recipe
from nbmem.run_plan import Plan
from nbmem.training.general_set import has_general_inputs
from nbmem.training.replay import ReplaySchedule, rows_to_record, steps_to_record_for

FORWARD_SHARE = 1 / 3  # Of an update's time.


def with_replay(recipe: Recipe, costs: CostModel) -> tuple[Recipe, list[str]]:
    """Return the recipe with `replay` decided, and a sentence on why. The task must have seen the examples."""
    family = costs.family
    check_replay(recipe, family.spec)
    if family.replay is None or not has_general_inputs(family, recipe):
        return recipe.replace(replay=0), []
    is_asked_for = bool(recipe.replay_data) or recipe.replay not in ("auto", 0)
    if not family.replay.can_change(costs.model):
        if is_asked_for:
            raise InputError(
                f"With `train={recipe.train}`, no weight that trains sees general text, so replay would do nothing. "
                "Remove `replay` and `replay_data`.",
                setting="replay",
            )
        return recipe.replace(replay=0), []
    if recipe.replay != "auto":
        return recipe, []
    if getattr(family.task, "objective", "") == "dpo" and not is_asked_for:
        return recipe.replace(replay=0), ["`replay=0`: DPO's own loss keeps the model near its base."]
    share = family.replay.default_share(costs.data.first_epoch)
    inputs = "`replay_data`" if recipe.replay_data else "general text that the base writes"
    return recipe.replace(replay=share), [f"`replay={share:g}`: against forgetting, it also trains on {inputs}."]


def replay_s_per_step(plan: Plan, trace: Trace, costs: CostModel) -> float:
    """Return the time that replay's updates add to a step, on average."""
    if trace.replay is None:
        return 0.0
    return costs.step_s(plan, trace.replay) / ReplaySchedule.of(plan.recipe).every


def recording_s(plan: Plan, trace: Trace, costs: CostModel) -> float:
    """Return the time that the base takes to record the general set, if none of it is cached."""
    replay, recipe = costs.family.replay, plan.recipe
    if replay is None or trace.writing is None:
        return 0.0
    count = rows_to_record(recipe, steps_to_record_for(plan))
    alone = replace(plan, recipe=recipe.replace(gpus=1).decided()) if recipe.engine == "ddp" else plan
    seconds = replay.writing_passes(costs.data.general, count) * costs.step_s(alone, trace.writing)
    if recipe.replay_data and trace.replay:  # The base also reads each of the user's rows.
        row_s = FORWARD_SHARE * costs.step_s(plan, trace.replay) / ReplaySchedule.of(recipe).rows
        seconds += min(count, len(costs.data.general)) * row_s
    return seconds
