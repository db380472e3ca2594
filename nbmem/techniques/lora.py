"""LoRA: a frozen linear layer computes W x + (alpha / rank) B A x, and only the two thin matrices train.

A and B become parameters of the layer itself, `lora_A` and `lora_B`, so that precision, offload and checkpoints treat
them like any other.

Adapters in the blocks cannot tell apart two tokens whose rows in a frozen head are equal, as those of tokens that the
base never saw often are. So an embedding or a head may ask for single rows to train too, by listing their indices in
an attribute `adapted_rows`. It then gets a parameter `lora_rows`, which starts at zero, and which its own `forward`
must add to those rows of its weight. Layers that share a weight share that parameter.
"""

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

DOWN, UP, ROWS = "lora_A", "lora_B", "lora_rows"


def is_transposed(layer: nn.Module) -> bool:
    """Return whether this is GPT-2's Conv1D: a linear layer whose weight is stored as inputs by outputs."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_transposed(layer)


def features(layer: Any) -> tuple[int, int]:
    """Return the sizes of a linear layer's input and output."""
    rows, columns = layer.weight.shape
    return (rows, columns) if is_transposed(layer) else (columns, rows)


def adapted_rows(layer: nn.Module) -> list[int]:
    """Return the indices of the rows that a layer asks to train beside the adapters."""
    return list(getattr(layer, "adapted_rows", ()))


def adaptable(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """Return, by name, the linear layers of the repeated blocks whose weights would otherwise train."""
    trained = {weight for weights in own_weights(model, blocks) for weight in weights if weight.requires_grad}
    return {name: layer for name, layer in model.named_modules() if is_linear(layer) and layer.weight in trained}


def add_adapters(
    model: nn.Module, recipe: Recipe, blocks: Sequence[nn.Module], splits: Mapping[str, Sequence[str]]
) -> None:
    """Give an adapter to each layer that `train` has left unfrozen, and freeze all else. The model has no data yet."""
    assert recipe.lora
    layers = adaptable(model, blocks)
    for word in words(recipe.train):
        patterns = ["*"] if last_blocks(word) else split_patterns(word, splits)
        if not any(matches(f"{name}.weight", patterns) for name in layers):
            raise InputError(
                f"`lora` adapts the linear layers of the repeated blocks, and `train={word}` selects none of "
                f"{recipe.model}. Change `train`, or remove `lora`.",
                setting="train",
            )
    model.requires_grad_(False)
    for layer in layers.values():
        in_features, out_features = features(layer)
        layer.register_parameter(DOWN, _empty_parameter(recipe.lora, in_features))
        layer.register_parameter(UP, _empty_parameter(out_features, recipe.lora))
    _add_row_changes(model)


def alpha_of(recipe: Recipe) -> float:
    """Return LoRA's alpha, which by default is the rank."""
    return float(recipe.lora_alpha or recipe.lora or 0)


def run_adapters(model: nn.Module, recipe: Recipe, undo: ExitStack) -> None:
    """Make each layer that has an adapter add its output, until `undo` is closed."""
    if not recipe.lora:
        return
    scale = alpha_of(recipe) / recipe.lora
    for layer in model.modules():
        if hasattr(layer, DOWN):
            wrap_forward(layer, functools.partial(_adapted_forward, layer, scale), undo)


def _add_row_changes(model: nn.Module) -> None:
    changes: dict[Any, nn.Parameter] = {}  # By the weight that each is added to.
    for layer in model.modules():
        if adapted_rows(layer):
            weight: Any = layer.weight
            if weight not in changes:
                changes[weight] = _empty_parameter(len(adapted_rows(layer)), weight.shape[1])
            layer.register_parameter(ROWS, changes[weight])


def _empty_parameter(*shape: int) -> nn.Parameter:
    with on_host():
        return nn.Parameter(torch.empty(shape, device="meta"))


def _adapted_forward(layer: nn.Module, scale: float, forward: Callable[..., Any], /, inputs: Tensor) -> Tensor:
    change = F.linear(F.linear(inputs, getattr(layer, DOWN)), getattr(layer, UP))
    return torch.add(forward(inputs), change, alpha=scale)
