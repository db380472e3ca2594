"""Why each `auto` became what it did: the sentences of `Estimate.reasons`."""

from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.trace import Trace
from nbmem.forecast.training_defaults import steps_per_epoch
from nbmem.forecast.wording import quote_settings
from nbmem.recipe import MEMORY_SETTINGS, SETTINGS, Recipe, examples_per_rank, uses_deepspeed
from nbmem.run_plan import Plan
from nbmem.techniques.checkpointing import checkpointed_count
from nbmem.training.pacing import LONGEST_WARMUP
from nbmem.units import format_bytes


def explain_memory_settings(asked: Recipe, plan: Plan, trace: Trace, costs: CostModel) -> list[str]:
    """Return a sentence for each setting that the planner decided, and one on where offloaded tensors go."""
    recipe = plan.recipe
    lines = []
    if uses_deepspeed(recipe):
        lines.append("For DeepSpeed only the activations come from a dry run. The rest is a formula, and less exact.")
    for name in MEMORY_SETTINGS:
        value = getattr(recipe, name)
        if name == "engine" and value == "ddp" and recipe.gpus == 1:
            continue  # One GPU needs no engine.
        is_offloading = name == "offload" and value != "off"
        if getattr(asked, name) == "auto" or is_offloading:
            why = SETTINGS[name].why.get(value) or _reason_from_plan(name, plan, trace, costs)
            lines.append(f"{quote_settings({name: value})}: {why}.")
    if recipe.quantizes and not asked.quantizes:
        why = SETTINGS["frozen_precision"].why[recipe.frozen_precision]
        lines.append(f"{quote_settings({'frozen_precision': recipe.frozen_precision})}: {why}.")
    if lines:
        lines.append(f"These leave {costs.margin:.0%} of the GPU memory free, where that is possible.")
    if costs.footprint(recipe).table_state_bytes:
        lines.append(
            "The table of per-layer embeddings stays in host RAM. Only the rows that a step uses are updated, by "
            "Adafactor's rule whatever `optimizer` is."
        )
    return lines


def _reason_from_plan(name: str, plan: Plan, trace: Trace, costs: CostModel) -> str:
    """Return the reason for a value that has none of its own in the setting's declaration, such as a number."""
    recipe = plan.recipe
    if name == "checkpointing":
        blocks = costs.footprint(recipe).blocks
        return f"{checkpointed_count(recipe.checkpointing, blocks)} of the {blocks} blocks are enough"
    if name == "micro_batch_size":
        if recipe.micro_batch_size == examples_per_rank(recipe):
            return "the whole batch passes at once"
        return "the most examples that fit at once"
    if name == "offload":
        host_bytes, disk_bytes = costs.offloaded_bytes(plan, trace)
        return f"{format_bytes(host_bytes)} go to host RAM and {format_bytes(disk_bytes)} to disk"
    assert name == "engine", f"The setting {name} gives no reason for {getattr(recipe, name)}."
    return "the stage that `deepspeed_config` names"


def explain_length(asked: Recipe, recipe: Recipe, costs: CostModel) -> list[str]:
    """Return sentences on `steps`, `warmup_steps`, `save_every` and `eval_every`, where they were left at `auto`."""
    lines = []
    if asked.max_hours or asked.steps == "auto":
        lines.append(_explain_steps(asked, recipe, costs))
    if asked.warmup_steps == "auto":
        lines.append(f"`warmup_steps={recipe.warmup_steps}`: a tenth of the steps, up to {LONGEST_WARMUP}.")
    pauses = {name: getattr(recipe, name) for name in ("save_every", "eval_every") if getattr(asked, name) == "auto"}
    if pauses:
        lines.append(f"{quote_settings(pauses)}: often, but for a tenth of the time at most.")
    return lines


def _explain_steps(asked: Recipe, recipe: Recipe, costs: CostModel) -> str:
    steps = f"`steps={recipe.steps}`"
    epochs = _count_epochs(recipe, costs)
    if epochs:
        amount = f"{epochs:.3g} epochs over {len(costs.data.first_epoch):,} examples"
    else:
        amount = "a guess, for there is no data to count epochs over"
    if asked.max_hours:
        limit = f"`max_hours={asked.max_hours:g}`"
        longest = "the default length" if asked.steps == "auto" and not asked.epochs else "the length that you set"
        return f"{steps} within {limit}: {amount}. The measured speed settles that, up to {longest}."
    if asked.epochs or not epochs:
        return f"{steps}: {amount}."
    spec = costs.family.spec
    return (
        f"{steps}: {amount}. The default is {spec.epochs:g} epochs, held between {spec.min_steps} and "
        f"{spec.max_steps} steps, and never less than one epoch."
    )


def _count_epochs(recipe: Recipe, costs: CostModel) -> float:
    """Return how many epochs a decided recipe's steps make, or 0 if there is no data."""
    if not costs.data.training:
        return 0
    epoch_steps = costs.tracer.remember(
        ("steps per epoch", recipe.batch_size),
        lambda: steps_per_epoch(costs.family, costs.data.first_epoch, int(recipe.batch_size)),
    )
    return int(recipe.steps) / epoch_steps
