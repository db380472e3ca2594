"""What a family would say of its model, guessed for any model."""

from collections.abc import Sequence

from torch import nn


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists in which some class of module repeats and has layers of its own."""
    members = [child for child in model.children() if _has_layers(child)]
    if isinstance(model, nn.ModuleList | nn.Sequential) and len({type(member) for member in members}) < len(members):
        return members
    return [block for child in model.children() for block in find_blocks(child)]


def nested_blocks(blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Such as a block's attention and its feed-forward layer."""
    return [child for block in blocks for child in block.children() if _has_layers(child)]


def wide_layers(blocks: Sequence[nn.Module]) -> list[Sequence[nn.Module]]:
    """Only what is certain to treat each row on its own: a plain sequence of linear layers and activations."""
    by_row = nn.Linear, nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh
    sequences = [module for block in blocks for module in block.modules() if type(module) is nn.Sequential]
    return [[module] for module in sequences if len(module) > 2 and all(type(layer) in by_row for layer in module)]


def _has_layers(module: nn.Module) -> bool:
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_callable and any(next(child.parameters(), None) is not None for child in module.children())
