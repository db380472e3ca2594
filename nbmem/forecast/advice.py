"""What to change when a run does not fit or takes too long: the sentences of `Estimate.advice`.

A change is offered only after it was forecast itself, and was found to help.
"""

from collections.abc import Callable
from typing import Any

from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.trace import Trace
from nbmem.forecast.wording import quote_settings
from nbmem.recipe import MEMORY_SETTINGS, Recipe, allows
from nbmem.runs.estimate import Estimate
from nbmem.techniques.quantization import quantizable
from nbmem.training.build import can_be_cached, lay_out
from nbmem.units import format_bytes, format_seconds

Estimator = Callable[[Recipe], Estimate]  # Forecasts another recipe, for the same model, data and machine.

COLAB_DAY_S = 4 * 3600  # Users report three to four hours of a free GPU at a stretch.
NOTABLE_SHARE = 0.25  # A cost or a gain under this share of the time is not worth a sentence.
MOST_SUGGESTIONS = 2
ALL_AT_AUTO = dict.fromkeys(MEMORY_SETTINGS, "auto")


def leaner_changes(recipe: Recipe, costs: CostModel) -> list[dict[str, Any]]:
    """Return each technique that a decided recipe does not use yet, as a change. The least harmful come first."""
    family, model = costs.family, costs.model
    half = "bf16" if costs.budget.hardware.has_bf16 and not recipe.precision.startswith("fp16") else "fp16"
    has_frozen_encoder = any(can_be_cached(encoder, model) for encoder in family.task.encoders())

    changes: list[dict[str, Any]] = []
    if recipe.encoders == "resident" and has_frozen_encoder:
        changes.append({"encoders": "cache"})
    if recipe.gpus > 1 and recipe.engine == "ddp":
        changes.append({"engine": "fsdp"})
    if recipe.checkpointing not in ("blocks", "deep"):
        changes.append({"checkpointing": "blocks"})
    if recipe.checkpointing != "deep":
        changes.append({"checkpointing": "deep"})
    if recipe.micro_batch_size != 1:
        changes.append({"micro_batch_size": 1})
    if not recipe.step_in_backward:
        if recipe.clipping == "global":  # Global clipping needs all gradients at once.
            changes.append({"step_in_backward": True, "clipping": "previous"})
        else:
            changes.append({"step_in_backward": True})
    if recipe.precision == "fp32":
        changes.append({"precision": f"{half}-mixed"})
    if recipe.optimizer == "adamw":
        changes.append({"optimizer": "adamw-8bit"})
    if recipe.optimizer != "adafactor":
        changes.append({"optimizer": "adafactor"})
    if not recipe.compute_precision.endswith("true"):
        changes.append({"precision": f"{half}-true"})
    if recipe.precision.endswith("true") and costs.can_pack(recipe):
        changes.append({"precision": "int12"})
    if recipe.frozen_precision != "nf4" and quantizable(model, lay_out(family, model, recipe).blocks):
        changes.append({"frozen_precision": "nf4"})
    return [change for change in changes if allows(recipe, **change)]


def on_batch_size(asked: Recipe, examples: int) -> list[str]:
    """Return a sentence if the user's batch is larger than the training data."""
    if asked.batch_size == "auto" or not 0 < examples < int(asked.batch_size):
        return []
    return [
        f"`batch_size={asked.batch_size}` is more than the {examples:,} examples that train. The rest of a batch only "
        "repeats them, and waits in host RAM. Lower `batch_size`."
    ]


def on_fit(asked: Recipe, estimate: Estimate, costs: CostModel, estimate_of: Estimator) -> list[str]:
    """Return the smallest changes that make a run fit: one technique, all settings at `auto`, or a smaller `train`."""
    decided = estimate.recipe
    if not costs.budget.hardware.has_room_for(decided.gpus):
        return []  # The verdict has said what to do.

    suggestions = []
    for change in leaner_changes(decided, costs):
        if estimate_of(decided.replace(**change)).fits:
            suggestions.append(quote_settings(change))
        if len(suggestions) == MOST_SUGGESTIONS:
            break
    if suggestions:
        return [f"It would fit with {' or with '.join(suggestions)}."]

    at_auto = asked.replace(**ALL_AT_AUTO)
    if at_auto != asked:
        planned = estimate_of(at_auto)
        if planned.fits:
            chosen = {name: getattr(planned.recipe, name) for name in MEMORY_SETTINGS}
            differing = {name: value for name, value in chosen.items() if getattr(asked, name) not in ("auto", value)}
            return [f"It would fit with {quote_settings(differing or chosen)}."]

    if asked.train == "all":
        split = next(iter(costs.family.spec.splits), "last:2")
        if estimate_of(at_auto.replace(train=split)).fits:
            return [f"It would fit with `train={split}`, and the settings for memory left at auto."]

    sizes = [f"`{name}`" for name in ("resolution", "frames", "batch_frames") if name in costs.family.options]
    return [f"No technique is enough. Choose a smaller {', '.join(['model', *sizes])} or split, or larger hardware."]


def on_time(asked: Recipe, estimate: Estimate, trace: Trace, costs: CostModel, estimate_of: Estimator) -> list[str]:
    """Return sentences on the speed and the length of a run that fits, where there is something to gain."""
    is_gpu = costs.budget.hardware.is_gpu
    advice = []
    if trace.quadratic_attention and is_gpu:
        advice.append("Attention takes the kernel that holds tokens x tokens here, which is slow and large.")
    if trace.moved_bytes:
        waiting_share = 1 - trace.compute_s / estimate.seconds_per_step
        if waiting_share > NOTABLE_SHARE:
            moved = format_bytes(trace.moved_bytes)
            advice.append(f"Offloading moves {moved} each step, which is {waiting_share:.0%} of its time.")
    if asked.max_hours:
        advice += _on_time_limit(3600 * asked.max_hours, estimate)
    if asked.session_hours:
        advice += _on_sessions(asked.session_hours, estimate)
    elif not asked.max_hours and is_gpu and estimate.total_seconds > COLAB_DAY_S:
        advice.append(_on_long_run(estimate, costs, estimate_of))
    return advice


def _on_time_limit(limit_s: float, estimate: Estimate) -> list[str]:
    """Return a sentence if `max_hours` is too short for the run."""
    if estimate.total_seconds <= limit_s:
        return []
    takes = f"It takes roughly {format_seconds(estimate.total_seconds)}."
    if int(estimate.recipe.steps) > 1:
        return [f"{takes} So `max_hours` will cut it short."]
    return [f"{takes} That is with a single step: raise `max_hours`."]


def _on_sessions(session_hours: float, estimate: Estimate) -> list[str]:
    """Return a sentence on how many sessions the run takes, if that is more than one."""
    if estimate.sessions == 1:
        return []
    session = format_seconds(3600 * session_hours)
    if estimate.sessions == estimate.recipe.steps:
        return [f"A session of {session} leaves time for one step at most. Raise `session_hours`."]
    return [f"It takes about {estimate.sessions:,} sessions of {session}. After each pause, start it again to go on."]


def _on_long_run(estimate: Estimate, costs: CostModel, estimate_of: Estimator) -> str:
    """Return what to do about a run that outlasts a free session, with a part to train if that is much faster."""
    advice = (
        f"At roughly {format_seconds(estimate.total_seconds)} it outlasts a day of free Colab (about 4 h). "
        "Set `session_hours=3.5` to train it over several days, or `max_hours=3.5` to shorten it."
    )
    split = next(iter(costs.family.spec.splits), None)
    if estimate.recipe.train == "all" and split:
        split_s = estimate_of(estimate.recipe.replace(train=split, encoders="auto", offload="auto")).total_seconds
        if split_s < (1 - NOTABLE_SHARE) * estimate.total_seconds:
            advice += f" With `train={split}` it would take {format_seconds(split_s)}."
    return advice


def on_lora(asked: Recipe, estimate: Estimate, estimate_of: Estimator) -> list[str]:
    """Return, for a LoRA run, a sentence that sets its cost beside that of full fine-tuning."""
    if not asked.lora:
        return []
    full = estimate_of(asked.replace(lora=None, lora_alpha=None, frozen_precision="auto", **ALL_AT_AUTO))
    full_cost = f"takes {_cost_in_words(full)}" if full.fits else "does not fit"
    return [f"LoRA takes {_cost_in_words(estimate)}. Full fine-tuning {full_cost}."]


def _cost_in_words(estimate: Estimate) -> str:
    memory = format_bytes(estimate.peak_bytes + estimate.overhead_bytes)
    step = format_seconds(estimate.seconds_per_step)
    return f"{memory} of GPU memory and {step} a step, for a result of {format_bytes(estimate.result_bytes)}"
