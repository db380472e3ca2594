"""LoRA: a frozen linear layer computes W x + (alpha / rank) B A x, and only the two thin matrices train."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host, wrap_forward
from nbmem.recipe import Recipe
from nbmem.settings import last_blocks, matches, split_patterns, words
from nbmem.techniques.offload import own_weights

DOWN, UP = "lora_A", "lora_B"


def adaptable(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, nn.Linear]:
    """By name, the linear layers of the repeated blocks whose weights would otherwise train."""
    trained = {weight for weights in own_weights(model, blocks) for weight in weights if weight.requires_grad}
    return {name: one for name, one in model.named_modules() if isinstance(one, nn.Linear) and one.weight in trained}


def add_adapters(
    model: nn.Module, recipe: Recipe, blocks: Sequence[nn.Module], splits: Mapping[str, Sequence[str]]
) -> None:
    """After `freeze`, on a model without data. It freezes all else."""
    assert recipe.lora
    layers = adaptable(model, blocks)
    for word in words(recipe.train):
        patterns = ["*"] if last_blocks(word) else split_patterns(word, splits)
        if not any(matches(f"{name}.weight", patterns) for name in layers):
            raise InputError(
                f"lora adapts the linear layers of the repeated blocks, and train={word} selects none of "
                f"{recipe.model}. Change train, or remove lora."
            )
    model.requires_grad_(False)
    for layer in layers.values():
        for name, shape in ((DOWN, (recipe.lora, layer.in_features)), (UP, (layer.out_features, recipe.lora))):
            with on_host():
                layer.register_parameter(name, nn.Parameter(torch.empty(shape, device="meta")))


def alpha_of(recipe: Recipe) -> float:
    return float(recipe.lora_alpha or recipe.lora or 0)


def run_adapters(model: nn.Module, recipe: Recipe, undo: ExitStack) -> None:
    for layer in model.modules() if recipe.lora else ():
        if hasattr(layer, DOWN):
            wrap_forward(layer, functools.partial(_adapted, layer, alpha_of(recipe) / (recipe.lora or 1)), undo)


def _adapted(layer: nn.Module, scale: float, forward: Callable[..., Any], /, rows: Tensor) -> Tensor:
    change = F.linear(F.linear(rows, getattr(layer, DOWN)), getattr(layer, UP))
    return torch.add(forward(rows), change, alpha=scale)
