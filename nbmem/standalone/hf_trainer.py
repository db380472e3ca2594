"""transformers' `Trainer` as the loop around a prepared model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.patches import accelerator_redirected
from nbmem.recipe import Recipe
from nbmem.standalone.borrowed import holds_plain_weights

# Trainer's arguments for what `prepare` does itself, with the setting that takes the place of each.
_REPLACED = {
    "fp16": "precision",
    "bf16": "precision",
    "deepspeed": "offload",
    "fsdp": "offload",
    "gradient_checkpointing": "checkpointing",
    "activation_checkpointing": "checkpointing",  # The same, as newer versions call it.
}
# Those that may stay if they have their default or agree with `prepare`'s setting.
_MUST_AGREE = {"learning_rate": "lr", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}


def check_arguments(arguments: Any, recipe: Recipe) -> None:
    """Raise for `TrainingArguments` that Trainer would silently ignore, or whose work it would do a second time."""
    defaults = type(arguments)
    for theirs, ours in _REPLACED.items():
        if getattr(arguments, theirs, None):
            raise InputError(
                f"Remove `{theirs}` from the TrainingArguments, and give `{ours}` to `nbmem.prepare` instead.",
                setting=ours,
            )
    for theirs, ours in _MUST_AGREE.items():
        value = getattr(arguments, theirs)
        if value not in (getattr(defaults, theirs), _as_trainer_has_it(recipe, ours)):
            turns_clipping_off = ours == "max_grad_norm" and not value
            setting = "clipping='off'" if turns_clipping_off else f"{ours}={value}"
            raise InputError(f"Trainer's `{theirs}={value}` has no effect here. Give `{setting}` to `nbmem.prepare`.")
    if arguments.optim != defaults.optim:
        raise InputError(
            "Trainer's `optim` has no effect here. Remove it, and give `optimizer` to `nbmem.prepare`.",
            setting="optimizer",
        )
    if arguments.n_gpu > 1 or arguments.world_size > 1:
        raise InputError("A prepared model trains on one GPU. Set CUDA_VISIBLE_DEVICES=0 before torch is imported.")
    if not holds_plain_weights(recipe) and arguments.save_strategy != "no":
        raise InputError(
            'Trainer cannot save weights that are offloaded or quantized. Set `save_strategy="no"`, and save the model '
            "after `optimizer.undo()`."
        )


def _as_trainer_has_it(recipe: Recipe, setting: str) -> Any:
    if setting == "max_grad_norm" and recipe.clipping == "off":
        return 0
    return getattr(recipe, setting)


def redirected(
    accelerator: Any, backward: Callable[..., None], gradient_norm: Callable[[], float]
) -> AbstractContextManager:
    """Make a Trainer's accelerator call a prepared optimizer's `backward`, and leave the clipping to its `step`."""

    def run_backward(loss: Tensor) -> None:
        backward(loss / accelerator.gradient_accumulation_steps, accumulate=not accelerator.sync_gradients)

    return accelerator_redirected(accelerator, run_backward, gradient_norm)
