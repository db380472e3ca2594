"""Why each `auto` became what it did, and what to change when a run does not fit or takes too long."""

import random
from collections.abc import Callable
from typing import Any

from nbmem.forecast.cost_model import CostModel
from nbmem.forecast.trace import Trace
from nbmem.recipe import MEMORY_SETTINGS, SETTINGS, Recipe, allows, examples_per_rank, uses_deepspeed
from nbmem.run_plan import Plan
from nbmem.runs.estimate import Estimate
from nbmem.techniques.checkpointing import checkpointed_count
from nbmem.techniques.quantization import quantizable
from nbmem.training.build import can_be_cached, lay_out
from nbmem.training.pacing import LONGEST_WARMUP
from nbmem.units import format_bytes, format_seconds

COLAB_DAY_S = 4 * 3600  # Users report three to four hours of a free GPU at a stretch.
WORTH_ADVICE = 0.25  # Of a step's time.
_BY_FORMULA = "For DeepSpeed only the activations come from a dry run. The rest is a formula, and less exact."


def give_reasons(asked: Recipe, plan: Plan, trace: Trace, costs: CostModel) -> list[str]:
    recipe, blocks = plan.recipe, costs.footprint(plan.recipe).blocks
    host_bytes, disk_bytes = costs.offloaded_bytes(plan, trace)
    whole = recipe.micro_batch_size == examples_per_rank(recipe)
    otherwise = {
        "checkpointing": f"{checkpointed_count(recipe.checkpointing, blocks)} of the {blocks} blocks are enough",
        "micro_batch_size": "the whole batch passes at once" if whole else "the most examples that fit at once",
        "offload": f"{format_bytes(host_bytes)} go to host RAM and {format_bytes(disk_bytes)} to disk",
        "engine": "the stage that deepspeed_config names",
    }
    lines = [_BY_FORMULA] * uses_deepspeed(recipe)
    for name in MEMORY_SETTINGS:
        value = getattr(recipe, name)
        if value == "ddp" and recipe.gpus == 1:
            continue
        if getattr(asked, name) == "auto" or (name == "offload" and value != "off"):
            lines.append(f"{name}={_word(value)}: {SETTINGS[name].why.get(value) or otherwise[name]}.")
    return [*lines, f"These leave {costs.margin:.0%} of the device free, where that is possible."] if lines else []


def explain_length(asked: Recipe, recipe: Recipe, costs: CostModel) -> list[str]:
    passes, entry, count = _passes(recipe, costs), costs.family.spec, len(costs.data.training)
    amount = f"{passes:.3g} passes over {count:,} examples" if passes else "there is no data to count passes over"
    lines = []
    if asked.max_hours:
        lines.append(
            f"steps={recipe.steps} within max_hours={asked.max_hours:g}: {amount}. "
            "The run sizes that anew from its measured speed."
        )
    elif asked.steps == "auto":
        usual = f" {entry.epochs:g} are usual, held between {entry.min_steps} and {entry.max_steps} steps."
        lines.append(
            f"steps={recipe.steps}: {amount if passes else f'a guess, for {amount}'}."
            + usual * bool(passes and not asked.epochs)
        )
    if asked.warmup_steps == "auto":
        lines.append(f"warmup_steps={recipe.warmup_steps}: a tenth of the steps, up to {LONGEST_WARMUP}.")
    if pauses := {
        name: getattr(recipe, name) for name in ("save_every", "eval_every") if getattr(asked, name) == "auto"
    }:
        lines.append(f"{describe(pauses)}: often, but for a tenth of the time at most.")
    return lines


def _passes(recipe: Recipe, costs: CostModel) -> float:
    """0 without data."""

    def steps_per_pass() -> int:
        return len(costs.family.task.batches(costs.data.training, int(recipe.batch_size), random.Random(0)))

    return (
        int(recipe.steps) / costs.tracer.remember(("pass", recipe.batch_size), steps_per_pass)
        if costs.data.training
        else 0
    )


def leaner_steps(recipe: Recipe, costs: CostModel) -> list[dict[str, Any]]:
    """Each technique that a decided recipe does not use yet, as a change to it. The gentlest come first."""
    hardware, family = costs.budget.hardware, costs.family
    half = "bf16" if hardware.has_bf16 and not recipe.precision.startswith("fp16") else "fp16"
    clipping = {"clipping": "previous"} if recipe.clipping == "global" else {}
    has_frozen_encoder = any(can_be_cached(encoder, costs.model) for encoder in family.task.encoders())
    can_quantize = quantizable(costs.model, lay_out(family, costs.model, recipe).blocks)
    steps: list[tuple[Any, dict[str, Any]]] = [
        (recipe.encoders == "resident" and has_frozen_encoder, {"encoders": "cache"}),
        (recipe.gpus > 1 and recipe.engine == "ddp", {"engine": "fsdp"}),
        (recipe.checkpointing not in ("blocks", "deep"), {"checkpointing": "blocks"}),
        (recipe.checkpointing != "deep", {"checkpointing": "deep"}),
        (recipe.micro_batch_size != 1, {"micro_batch_size": 1}),
        (not recipe.step_in_backward, {"step_in_backward": True} | clipping),
        (recipe.precision == "fp32", {"precision": f"{half}-mixed"}),
        (recipe.optimizer == "adamw", {"optimizer": "adamw-8bit"}),
        (recipe.optimizer != "adafactor", {"optimizer": "adafactor"}),
        (not recipe.compute_precision.endswith("true"), {"precision": f"{half}-true"}),
        (recipe.precision.endswith("true") and costs.can_pack(recipe), {"precision": "int12"}),
        (recipe.frozen_precision != "nf4" and can_quantize, {"frozen_precision": "nf4"}),
    ]
    return [change for applies, change in steps if applies and allows(recipe, **change)]


def describe(change: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_word(value)}" for name, value in change.items())


def on_batch_size(asked: Recipe, costs: CostModel) -> list[str]:
    if asked.batch_size == "auto" or not 0 < (count := len(costs.data.training)) < int(asked.batch_size):
        return []
    return [
        f"batch_size={asked.batch_size} is more than the {count:,} examples that train. The rest of a batch only "
        "repeats them, and waits in host RAM. Lower batch_size."
    ]


def advise_on_fit(
    asked: Recipe, estimate: Estimate, costs: CostModel, attempt: Callable[[Recipe], Estimate]
) -> list[str]:
    """The smallest changes that fit: one technique, or else leaving all to nbmem, or else training less."""
    decided = estimate.recipe
    if not costs.budget.hardware.has_room_for(decided.gpus):
        return []
    fitting: list[str] = []
    for change in leaner_steps(decided, costs):
        if len(fitting) < 2 and attempt(decided.replace(**change)).fits:
            fitting.append(describe(change))
    if fitting:
        return [f"It would fit with {' or with '.join(fitting)}."]
    free = asked.replace(**dict.fromkeys(MEMORY_SETTINGS, "auto"))
    if free != asked and (other := attempt(free)).fits:
        changed = [
            name for name in MEMORY_SETTINGS if getattr(asked, name) not in ("auto", getattr(other.recipe, name))
        ]
        return [f"It would fit with {describe({name: getattr(other.recipe, name) for name in changed})}."]
    if asked.train == "all":
        split = next(iter(costs.family.spec.splits), "last:2")
        if attempt(free.replace(train=split)).fits:
            return [f"It would fit with train={split}, and the settings for memory left at auto."]
    sizes = [name for name in ("resolution", "frames", "batch_frames") if name in costs.family.options]
    return [f"No technique is enough. Choose a smaller {', '.join(['model', *sizes])} or split, or larger hardware."]


def advise_on_time(
    asked: Recipe, estimate: Estimate, trace: Trace, costs: CostModel, attempt: Callable[[Recipe], Estimate]
) -> list[str]:
    """Of a run that fits, and only where there is something to gain."""
    recipe, advice, is_gpu = estimate.recipe, [], costs.budget.hardware.is_gpu
    if trace.quadratic_attention and is_gpu:
        advice.append("Attention takes the kernel that holds tokens x tokens here, which is slow and large.")
    if trace.moved_bytes and (share := 1 - trace.compute_s / estimate.seconds_per_step) > WORTH_ADVICE:
        advice.append(
            f"Offloading moves {format_bytes(trace.moved_bytes)} each step, which is {share:.0%} of its time."
        )
    if asked.max_hours:
        usual_passes = costs.family.spec.epochs
        if estimate.total_seconds > 3600 * asked.max_hours:
            cut = (
                "So max_hours will cut it short"
                if int(recipe.steps) > 1
                else "That is with a single step: raise max_hours"
            )
            advice.append(f"It takes roughly {format_seconds(estimate.total_seconds)}. {cut}.")
        elif (
            asked.steps == "auto" and not (asked.patience or asked.epochs) and _passes(recipe, costs) > 3 * usual_passes
        ):
            advice.append(
                f"That is {_passes(recipe, costs):.0f} passes over the data, where {usual_passes:g} are usual. "
                "Set patience=3, to stop when the model overfits."
            )
    elif estimate.total_seconds > COLAB_DAY_S and is_gpu:
        faster = ""
        if recipe.train == "all" and (split := next(iter(costs.family.spec.splits), None)):
            other_s = attempt(recipe.replace(train=split, encoders="auto", offload="auto")).total_seconds
            if other_s < (1 - WORTH_ADVICE) * estimate.total_seconds:
                faster = f" With train={split} it would take {format_seconds(other_s)}."
        advice.append(
            f"At roughly {format_seconds(estimate.total_seconds)} it outlasts a day of free Colab (about 4 h). "
            f"Set max_hours=3.5 to end in time, or resume it on later days.{faster}"
        )
    return advice


def beside_full_fine_tuning(asked: Recipe, estimate: Estimate, attempt: Callable[[Recipe], Estimate]) -> list[str]:
    def cost(one: Estimate) -> str:
        device, step = format_bytes(one.peak_bytes + one.overhead_bytes), format_seconds(one.seconds_per_step)
        return f"{device} of the device and {step} a step, for a result of {format_bytes(one.result_bytes)}"

    if not asked.lora:
        return []
    full = attempt(
        asked.replace(lora=None, lora_alpha=None, **dict.fromkeys((*MEMORY_SETTINGS, "frozen_precision"), "auto"))
    )
    return [f"LoRA takes {cost(estimate)}. Full fine-tuning {f'takes {cost(full)}' if full.fits else 'does not fit'}."]


def _word(value: Any) -> str:
    return str(value).lower()
