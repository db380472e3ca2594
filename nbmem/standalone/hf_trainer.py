"""transformers' `Trainer` as the loop around a prepared model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from torch import Tensor

from nbmem.errors import InputError
from nbmem.recipe import Recipe

# Trainer's arguments for what `prepare` does itself, with the setting that takes the place of each.
_REPLACED = {
    **dict.fromkeys(("fp16", "bf16"), "precision"),
    **dict.fromkeys(("deepspeed", "fsdp"), "offload"),
    **dict.fromkeys(("gradient_checkpointing", "activation_checkpointing"), "checkpointing"),  # It is being renamed.
}
_MUST_AGREE = {"learning_rate": "lr", "weight_decay": "weight_decay", "max_grad_norm": "max_grad_norm"}


def check_arguments(arguments: Any, recipe: Recipe) -> None:
    """Trainer would ignore these in silence, or do their work a second time."""
    for theirs, ours in _REPLACED.items():
        if getattr(arguments, theirs, None):
            raise InputError(f"Remove {theirs} from the TrainingArguments, and give {ours} to nbmem.prepare instead.")
    asked = recipe.to_dict() | ({"max_grad_norm": 0} if recipe.clipping == "off" else {})
    for theirs, ours in _MUST_AGREE.items():
        if (value := getattr(arguments, theirs)) not in (getattr(type(arguments), theirs), asked[ours]):
            setting = "clipping='off'" if ours == "max_grad_norm" and not value else f"{ours}={value}"
            raise InputError(f"Trainer's {theirs}={value} has no effect here. Give {setting} to nbmem.prepare.")
    if arguments.optim != type(arguments).optim:
        raise InputError("Trainer's optim has no effect here. Remove it, and give optimizer to nbmem.prepare.")
    if arguments.n_gpu > 1 or arguments.world_size > 1:
        raise InputError("A prepared model trains on one GPU. Set CUDA_VISIBLE_DEVICES=0 before torch is imported.")
    is_whole = recipe.offload == "off" and recipe.frozen_precision == "auto" and recipe.precision != "int12"
    if not is_whole and arguments.save_strategy != "no":
        raise InputError(
            'Trainer cannot save weights that are offloaded or quantized. Set save_strategy="no", and save the model '
            "after optimizer.undo()."
        )


def redirect(accelerator: Any, backward: Callable[..., None], norm: Callable[[], float], undo: ExitStack) -> None:
    """Trainer leaves the backward pass and the clipping to its accelerator, so that is where they are taken over."""

    def run_backward(loss: Tensor) -> None:
        backward(loss / accelerator.gradient_accumulation_steps, accumulate=not accelerator.sync_gradients)

    changes: dict[str, Any] = {
        "backward": run_backward,
        "clip_grad_norm_": lambda *_: norm(),  # The optimizer's step clips, and Trainer only logs this.
        "device_placement": False,  # Or it would copy the optimizer's whole state to the GPU, offloaded or not.
    }
    undo.enter_context(mock.patch.multiple(accelerator, **changes))
