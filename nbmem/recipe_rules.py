"""Which settings cannot go together. A recipe is checked when it is built, so an impossible one never exists."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbmem.errors import InputError

# A recipe's values by their names.
Values = Mapping[str, Any]


class Limit(NamedTuple):
    """Values of a setting that an engine cannot do, and why."""

    values: tuple[Any, ...]
    reason: str


_SHARDING_LIMITS = {
    "offload": Limit(("cpu", "disk"), "it moves the blocks itself"),
    "frozen_precision": Limit(("nf4", "int8"), "quantized layers cannot be cut into shards"),
    "precision": Limit(("int12",), "packed layers cannot be cut into shards"),
}
_FSDP_LIMITS = _SHARDING_LIMITS | {
    "optimizer": Limit(("adamw-8bit",), "its blocks of 256 would straddle the shards"),
}
_ZERO_LIMITS = _SHARDING_LIMITS | {
    "optimizer": Limit(("adamw-8bit", "adafactor"), "it lays all weights end to end, which only AdamW can update"),
    "precision": Limit(("fp16-true", "bf16-true", "int12"), "it does not round stochastically"),
    "step_in_backward": Limit((True,), "it updates all weights at once"),
    "clipping": Limit(("previous", "per-tensor"), "it clips by the joint norm alone"),
}
_ENGINE_LIMITS = {"fsdp": _FSDP_LIMITS, "zero1": _ZERO_LIMITS, "zero2": _ZERO_LIMITS, "zero3": _ZERO_LIMITS}


def check_combinations(recipe: Values) -> None:
    """Raise if two settings contradict each other, or if one would have no effect."""
    _check_contradictions(recipe)
    _check_effects(recipe)
    _check_engine(recipe)
    _check_batch(recipe)


def _check_contradictions(recipe: Values) -> None:
    if recipe["epochs"] is not None and recipe["steps"] != "auto":
        raise InputError("Both `steps` and `epochs` are set. Keep one of them.", setting="epochs")
    if recipe["step_in_backward"] is True and recipe["clipping"] == "global":
        raise InputError(
            "`clipping=global` needs all gradients at once, which `step_in_backward` never has. "
            "Use `clipping=previous` or `clipping=per-tensor`.",
            setting="clipping",
        )
    _check_at_most(recipe, "micro_batch_size", "batch_size")
    if not recipe["max_hours"]:  # The clock may end a run inside its warm-up.
        _check_at_most(recipe, "warmup_steps", "steps")


def _check_at_most(recipe: Values, part: str, whole: str) -> None:
    if "auto" not in (recipe[part], recipe[whole]) and recipe[part] > recipe[whole]:
        raise InputError(
            f"`{part}` ({recipe[part]}) is more than `{whole}` ({recipe[whole]}). Lower `{part}`.", setting=part
        )


def _check_effects(recipe: Values) -> None:
    if recipe["clipping"] == "off" and recipe["max_grad_norm"] != "auto":
        raise _without_effect("max_grad_norm", "clipping=off")
    if recipe["fp32_layers"] and recipe["precision"] == "fp32":
        raise _without_effect("fp32_layers", "precision=fp32")
    if recipe["deepspeed_config"] and recipe["engine"] in ("ddp", "fsdp"):
        raise _without_effect("deepspeed_config", f"engine={recipe['engine']}")
    if recipe["replay_data"] and recipe["replay"] == 0:
        raise _without_effect("replay_data", "replay=0")
    if recipe["session_hours"] and recipe["max_hours"] and recipe["max_hours"] <= recipe["session_hours"]:
        raise InputError(
            "`max_hours` ends the run before `session_hours` would pause it. Remove `max_hours` to train for the whole "
            "length in several sessions, or remove `session_hours`.",
            setting="session_hours",
        )
    if recipe["lora_alpha"] and not recipe["lora"]:
        raise InputError(
            "`lora_alpha` has no effect without `lora`. Set a rank, such as `lora=16`, or remove it.",
            setting="lora_alpha",
        )


def _without_effect(name: str, other: str) -> InputError:
    return InputError(f"`{name}` has no effect with `{other}`. Remove one of them.", setting=name)


def _check_engine(recipe: Values) -> None:
    for name, limit in _ENGINE_LIMITS.get(recipe["engine"], {}).items():
        if recipe[name] in limit.values:
            raise InputError(
                f"`engine={recipe['engine']}` cannot do `{name}={str(recipe[name]).lower()}`: {limit.reason}. "
                f"Leave `{name}` at auto, or use `engine=ddp`.",
                setting=name,
            )


def _check_batch(recipe: Values) -> None:
    """Raise unless the batch can be shared among the ranks."""
    batch_size, gpus = recipe["batch_size"], recipe["gpus"]
    if batch_size == "auto":
        return
    if gpus > batch_size:
        raise InputError(
            f"`batch_size` ({batch_size}) is the total over all ranks, so `gpus={gpus}` would leave some idle. "
            "Raise `batch_size`, or lower `gpus`.",
            setting="batch_size",
        )
    per_rank = math.ceil(batch_size / gpus)
    if recipe["micro_batch_size"] != "auto" and recipe["micro_batch_size"] > per_rank:
        raise InputError(
            f"`micro_batch_size` ({recipe['micro_batch_size']}) is more than a rank's share of the batch "
            f"({per_rank}). Lower `micro_batch_size`.",
            setting="micro_batch_size",
        )
