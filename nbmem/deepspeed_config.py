"""How a user's own DeepSpeed config bears on the recipe, and what of it goes to DeepSpeed."""

import json
from pathlib import Path
from typing import Any

from nbmem.errors import InputError
from nbmem.recipe import Recipe, examples_per_rank, uses_deepspeed

# The keys of a DeepSpeed config that a recipe has a setting for.
_SETTING_OF = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "optimizer.params.lr": "lr",
    "optimizer.params.weight_decay": "weight_decay",
}
_SWITCHES = "fp16.enabled", "bf16.enabled"
_ALWAYS = {"optimizer.params.betas": [0.9, 0.999], "optimizer.params.eps": 1e-8, "optimizer.type": "AdamW"}
_RECIPES_OWN = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"),
    *("optimizer", "scheduler", "fp16", "bf16", "amp", "torch_autocast", "activation_checkpointing"),
)


def deepspeed_extras(recipe: Recipe) -> dict[str, Any]:
    """The part of the user's config that goes to DeepSpeed as it is."""
    return {key: value for key, value in _read_config(recipe).items() if key not in _RECIPES_OWN}


def zero_settings(recipe: Recipe) -> dict[str, Any]:
    """DeepSpeed's own buckets are ten times these, and would take 2 GB of a small GPU."""
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 5 * 10**7)
    usual = buckets | {"stage3_max_reuse_distance": 0}  # Or stage 3 keeps up to a billion weights for backward.
    return usual | _read_config(recipe).get("zero_optimization", {}) | {"stage": int(recipe.engine[-1])}


def with_deepspeed_config(recipe: Recipe) -> Recipe:
    """The config decides what the recipe leaves at auto. Any other disagreement is refused."""
    if not recipe.deepspeed_config:
        return recipe
    config = _read_config(recipe)
    passes = config.pop("gradient_accumulation_steps", None)
    for key, value in _flatten(config).items():
        for name, wanted in _meaning(recipe, config, key, value).items():
            stated = getattr(recipe, name)
            recipe = recipe.replace(**{name: wanted})
            if stated not in ("auto", getattr(recipe, name)):
                raise _conflict(recipe, key, value, f"the recipe has {name}={stated}")
    if not uses_deepspeed(recipe):
        raise InputError(f"{recipe.deepspeed_config} names no zero_optimization.stage. Set engine to zero1, 2 or 3.")
    return recipe if passes is None else _with_passes(recipe, passes)


def _meaning(recipe: Recipe, config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """The settings that one key stands for."""
    section = key.partition(".")[0]
    if key in _SETTING_OF:
        return {_SETTING_OF[key]: value}
    if key == "zero_optimization.stage" and value in (1, 2, 3):
        return {"engine": f"zero{value}"}
    if key == "gradient_clipping":
        return {"clipping": "global", "max_grad_norm": value} if value else {"clipping": "off"}
    if key in _SWITCHES and value:
        return {"precision": f"{section}-mixed"}
    if key in _SWITCHES and recipe.precision.startswith(section):
        raise _conflict(recipe, key, value, f"the recipe has precision={recipe.precision}")
    if key in _SWITCHES and recipe.precision == "auto" and not any(map(_flatten(config).get, _SWITCHES)):
        return {"precision": "fp32"}
    is_off = isinstance(config[section], dict) and config[section].get("enabled") is False
    if key == "zero_optimization.stage" or (section in _RECIPES_OWN and not is_off and _ALWAYS.get(key) != value):
        raise _conflict(recipe, key, value, "the recipe decides that")
    return {}


def _with_passes(recipe: Recipe, passes: Any) -> Recipe:
    if isinstance(passes, int) and passes > 0:
        if recipe.batch_size == "auto" and recipe.micro_batch_size != "auto":
            recipe = recipe.replace(batch_size=int(recipe.micro_batch_size) * passes * recipe.gpus)
        if recipe.batch_size != "auto" and recipe.micro_batch_size == "auto":
            recipe = recipe.replace(micro_batch_size=-(-examples_per_rank(recipe) // passes))
        if recipe.batch_size != "auto" and -(-examples_per_rank(recipe) // int(recipe.micro_batch_size)) == passes:
            return recipe
    raise _conflict(recipe, "gradient_accumulation_steps", passes, "batch_size and micro_batch_size decide that")


def _conflict(recipe: Recipe, key: str, value: Any, reason: str) -> InputError:
    return InputError(
        f'{recipe.deepspeed_config} sets {key} to {json.dumps(value)}, but {reason}. Remove the key, or make it "auto".'
    )


def _read_config(recipe: Recipe) -> dict[str, Any]:
    """Without the keys that say "auto"."""
    if not (path := recipe.deepspeed_config):
        return {}
    try:
        config = json.loads(
            Path(path).expanduser().read_bytes(),
            object_hook=lambda values: {key: value for key, value in values.items() if value != "auto"},
        )
    except OSError as error:
        raise InputError(f"deepspeed_config {path} cannot be read: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"deepspeed_config {path} is not valid JSON: {error}. Correct it.") from None
    if not isinstance(config, dict) or not isinstance(config.get("zero_optimization", {}), dict):
        raise InputError(f'deepspeed_config {path} should look like {{"zero_optimization": {{"stage": 2}}}}.')
    return config


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
