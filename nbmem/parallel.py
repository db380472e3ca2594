"""What each engine cannot do, and how a batch falls to the ranks."""

from typing import TYPE_CHECKING

from nbmem.errors import InputError

if TYPE_CHECKING:
    from nbmem.recipe import Recipe

_SHARDED_CANNOT: dict[str, tuple[tuple, str]] = {
    "offload": (("cpu", "disk"), "it moves the blocks itself"),
    "frozen_precision": (("nf4", "int8"), "quantized layers cannot be cut into shards"),
}
_ZERO_CANNOT = _SHARDED_CANNOT | {
    "optimizer": (("adamw-8bit", "adafactor"), "it lays all weights end to end, which only AdamW can update"),
    "precision": (("fp16-true", "bf16-true"), "it does not round stochastically"),
    "step_in_backward": ((True,), "it updates all weights at once"),
    "clipping": (("previous", "per-tensor"), "it clips by the joint norm alone"),
}
_CANNOT = dict.fromkeys(("zero1", "zero2", "zero3"), _ZERO_CANNOT) | {
    "fsdp": _SHARDED_CANNOT | {"optimizer": (("adamw-8bit",), "its blocks of 256 would straddle the shards")}
}


def check_engine(recipe: "Recipe") -> None:
    for name, (values, reason) in _CANNOT.get(recipe.engine, {}).items():
        if (value := getattr(recipe, name)) in values:
            raise InputError(
                f"engine={recipe.engine} cannot do {name}={str(value).lower()}: {reason}. "
                f"Leave {name} at auto, or use engine=ddp."
            )
    if recipe.deepspeed_config and recipe.engine in ("ddp", "fsdp"):
        raise InputError(f"deepspeed_config has no effect with engine={recipe.engine}. Remove one of them.")
    if recipe.batch_size != "auto":
        if recipe.gpus > int(recipe.batch_size):
            raise InputError(
                f"batch_size ({recipe.batch_size}) is the total over all ranks, so gpus={recipe.gpus} would leave some "
                "idle. Raise batch_size, or lower gpus."
            )
        if recipe.gpus > 1 and recipe.micro_batch_size != "auto" and int(recipe.micro_batch_size) > share(recipe):
            raise InputError(
                f"micro_batch_size ({recipe.micro_batch_size}) is more than a rank's share of the batch "
                f"({share(recipe)}). Lower micro_batch_size."
            )


def share(recipe: "Recipe") -> int:
    """The most examples of a batch that fall to one rank."""
    return -(-int(recipe.batch_size) // recipe.gpus)


def is_zero(recipe: "Recipe") -> bool:
    return recipe.engine.startswith("zero")


def needs_process_group(recipe: "Recipe") -> bool:
    return recipe.gpus > 1 or recipe.engine not in ("auto", "ddp") or bool(recipe.deepspeed_config)
