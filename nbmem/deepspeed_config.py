"""How a user's own DeepSpeed config bears on the recipe, and what of it goes to DeepSpeed.

Some of its keys mean the same as a setting. Such a key decides a setting that the recipe leaves at `auto`, and may not
contradict one that the recipe states. Other keys are about things that nbmem does itself, such as the scheduler, and
are refused. The rest goes to DeepSpeed as it is.
"""

import json
import math
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.recipe import Recipe, examples_per_rank, uses_deepspeed

# The keys, with dots for nesting, whose value is simply that of a setting.
_SETTING_OF = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
}
_PRECISION_SWITCHES = "fp16.enabled", "bf16.enabled"
# nbmem always uses these values, so a config may state them too.
_FIXED_VALUES = {"optimizer.params.betas": [0.9, 0.999], "optimizer.params.eps": 1e-8, "optimizer.type": "AdamW"}
# The sections that the recipe is in charge of, and that never reach DeepSpeed.
_SECTIONS_OWNED_BY_RECIPE = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "optimizer",
    "scheduler",
    "fp16",
    "bf16",
    "amp",
    "torch_autocast",
    "activation_checkpointing",
)
_BUCKET_SIZE = 5 * 10**7  # In elements. DeepSpeed's default is ten times this, and would take 2 GB of a small GPU.
_ZERO_DEFAULTS = {
    "reduce_bucket_size": _BUCKET_SIZE,
    "allgather_bucket_size": _BUCKET_SIZE,
    "stage3_prefetch_bucket_size": _BUCKET_SIZE,
    "stage3_max_reuse_distance": 0,  # Or stage 3 keeps up to a billion gathered weights for the backward pass.
}


def deepspeed_extras(recipe: Recipe) -> dict[str, Any]:
    """Return the part of the user's config that goes to DeepSpeed as it is."""
    return {key: value for key, value in _read_config(recipe).items() if key not in _SECTIONS_OWNED_BY_RECIPE}


def zero_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the `zero_optimization` section: nbmem's defaults, the user's changes, and the engine's stage."""
    stage = int(recipe.engine.removeprefix("zero"))
    return _ZERO_DEFAULTS | _read_config(recipe).get("zero_optimization", {}) | {"stage": stage}


def with_deepspeed_config(recipe: Recipe) -> Recipe:
    """Return the recipe with its `auto` settings decided by the config. Raise if the two disagree."""
    if not recipe.deepspeed_config:
        return recipe
    config = _read_config(recipe)
    accumulation_steps = config.pop("gradient_accumulation_steps", None)  # It depends on the batch sizes, so is last.
    for key, value in _flatten(config).items():
        for name, wanted in _settings_for(recipe, config, key, value).items():
            stated = getattr(recipe, name)
            recipe = recipe.replace(**{name: wanted})  # This also parses the value, so that the two can be compared.
            if stated not in ("auto", getattr(recipe, name)):
                raise _conflict(recipe, key, value, f"the recipe has `{name}={stated}`")
    if not uses_deepspeed(recipe):
        raise InputError(
            f"{recipe.deepspeed_config} names no zero_optimization.stage. Set `engine` to zero1, zero2 or zero3.",
            setting="engine",
        )
    if accumulation_steps is None:
        return recipe
    return _with_accumulation(recipe, accumulation_steps)


def _settings_for(recipe: Recipe, config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return the settings that one key stands for. Raise if it asks for what only the recipe may decide."""
    section = key.partition(".")[0]
    if key in _SETTING_OF:
        return {_SETTING_OF[key]: value}
    if key == "zero_optimization.stage":
        if value not in (1, 2, 3):
            raise _conflict(recipe, key, value, "the recipe decides that")
        return {"engine": f"zero{value}"}
    if key == "gradient_clipping":
        return {"clipping": "global", "max_grad_norm": value} if value else {"clipping": "off"}
    if key in _PRECISION_SWITCHES:
        if value:
            return {"precision": f"{section}-mixed"}
        if recipe.precision.startswith(section):
            raise _conflict(recipe, key, value, f"the recipe has `precision={recipe.precision}`")
        any_is_on = any(_flatten(config).get(switch) for switch in _PRECISION_SWITCHES)
        if recipe.precision == "auto" and not any_is_on:
            return {"precision": "fp32"}
    is_turned_off = isinstance(config[section], dict) and config[section].get("enabled") is False
    if section in _SECTIONS_OWNED_BY_RECIPE and not is_turned_off and _FIXED_VALUES.get(key) != value:
        raise _conflict(recipe, key, value, "the recipe decides that")
    return {}


def _with_accumulation(recipe: Recipe, steps: Any) -> Recipe:
    """Return the recipe with batch sizes that give each rank `steps` micro-batches. Raise if none do."""
    conflict = _conflict(
        recipe, "gradient_accumulation_steps", steps, "`batch_size` and `micro_batch_size` decide that"
    )
    if not isinstance(steps, int) or steps < 1:
        raise conflict
    if recipe.batch_size == "auto" and recipe.micro_batch_size == "auto":
        raise conflict
    if recipe.batch_size == "auto":
        recipe = recipe.replace(batch_size=int(recipe.micro_batch_size) * steps * recipe.gpus)
    if recipe.micro_batch_size == "auto":
        recipe = recipe.replace(micro_batch_size=math.ceil(examples_per_rank(recipe) / steps))
    if math.ceil(examples_per_rank(recipe) / int(recipe.micro_batch_size)) != steps:
        raise conflict
    return recipe


def _conflict(recipe: Recipe, key: str, value: Any, reason: str) -> InputError:
    return InputError(
        f'{recipe.deepspeed_config} sets {key} to {json.dumps(value)}, but {reason}. Remove the key, or make it "auto".'
    )


def _read_config(recipe: Recipe) -> dict[str, Any]:
    """Return the user's config without the keys that say "auto". It is empty if the recipe names none."""
    path = recipe.deepspeed_config
    if not path:
        return {}

    def without_autos(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value != "auto"}

    def refusal(problem: str) -> InputError:
        return InputError(f"`deepspeed_config` {path} {problem}", setting="deepspeed_config")

    try:
        config = json.loads(Path(path).expanduser().read_bytes(), object_hook=without_autos)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"is not valid JSON: {error}. Correct it.") from None
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise refusal('should look like {"zero_optimization": {"stage": 2}}.')
    return config


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested sections as one, with dots in the keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat
