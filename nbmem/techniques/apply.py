"""Every technique on one network, in the order that they need, and the bytes that they will hold for it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.device import Device
from nbmem.memory.tensor_files import spec_bytes
from nbmem.recipe import Recipe
from nbmem.settings import matches, words
from nbmem.techniques import checkpointing, int12, lora
from nbmem.techniques.offload import Offloader, choose_blocks, own_weights
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.techniques.precision import Precision
from nbmem.techniques.quantization import Quantized, quantizable


@dataclass(frozen=True)
class Layout:
    """What the techniques need to know about a network. `Family` says what each means."""

    model: nn.Module
    blocks: Sequence[nn.Module] = ()
    nested_blocks: Sequence[nn.Module] = ()
    wide_layers: Sequence[Sequence[nn.Module]] = ()
    fp32_layers: Sequence[str] = ()
    fp32_streams: bool = False
    absent: Sequence[nn.Module] = ()  # Submodules that never run, and so get no weights.

    def precision(self, recipe: Recipe) -> Precision:
        return Precision(recipe.compute_precision, self.model, self.fp32_layers, self.fp32_streams)

    def quantized_layers(self, recipe: Recipe) -> list[nn.Linear]:
        return [] if recipe.frozen_precision == "auto" else quantizable(self.model, self.blocks)

    def packed_layers(self, recipe: Recipe) -> list[Any]:
        if recipe.precision != "int12":
            return []
        precision, layers = self.precision(recipe), list[Any](int12.packable(self.model, self.blocks))
        return [layer for layer in layers if precision.of(layer.weight) == torch.float16]

    def check(self, recipe: Recipe) -> None:
        """Refuses the settings that would do nothing here."""
        names = [name for name, _ in self.model.named_modules() if name]
        for pattern in words(recipe.fp32_layers):
            if not any(matches(name, [pattern]) for name in names):
                raise InputError(f"fp32_layers={pattern} matches no layer. Use a pattern over names like {names[-1]}.")
        if recipe.precision == "int12" and not self.packed_layers(recipe):
            raise InputError(
                "precision=int12 has nothing to pack: no block has a linear or convolutional layer that trains in "
                f"full, with rows of a multiple of {int12.BLOCK}. Use precision=fp16-true."
            )
        if recipe.frozen_precision != "auto" and not self.quantized_layers(recipe):
            raise InputError(
                f"frozen_precision={recipe.frozen_precision} has nothing to quantize: no block that stays in memory "
                "has a frozen linear layer. Freeze some with `train`, or leave frozen_precision at auto."
            )


class Held(NamedTuple):
    weight_bytes: int
    optimizer_bytes: int


def held_bytes(layout: Layout, recipe: Recipe) -> dict[Tensor, Held]:
    """For each parameter, from the same specs that the techniques allocate by. Ask before they are applied."""
    precision, optimizer = layout.precision(recipe), OPTIMIZERS[recipe.optimizer]
    sizes: dict[Tensor, int]
    sizes = {weight: weight.numel() * precision.of(weight).itemsize for weight in layout.model.parameters()}
    for linear in layout.quantized_layers(recipe):
        sizes[linear.weight] = sum(map(spec_bytes, Quantized.specs(recipe.frozen_precision, linear.weight.shape)))
    sizes |= {layer.weight: int12.packed_bytes(layer.weight.numel()) for layer in layout.packed_layers(recipe)}
    sizes |= {weight: 0 for module in layout.absent for weight in module.parameters()}
    return {
        weight: Held(size, weight.requires_grad * sum(map(spec_bytes, optimizer.state(weight.shape).values())))
        for weight, size in sizes.items()
    }


class Applied(NamedTuple):
    precision: Precision
    quantized: dict[Tensor, Quantized]  # By the weight that each stands in for.
    packed: dict[Tensor, int12.Packed]  # Likewise.
    activation_bytes: int  # What is left of `offload_bytes` when the blocks have gone, for activations to make up.


def apply(
    layout: Layout, recipe: Recipe, offload_bytes: int, store: Offloader, device: Device, undo: ExitStack
) -> Applied:
    """Each technique wraps the `forward` that the one before left, so they go from the innermost out."""
    precision, held = layout.precision(recipe), held_bytes(layout, recipe) if offload_bytes else {}
    quantized = {
        linear.weight: Quantized(linear, recipe.frozen_precision, precision.of(linear.weight), undo)
        for linear in layout.quantized_layers(recipe)
    }
    packed = {layer.weight: int12.Packed(layer, device, undo) for layer in layout.packed_layers(recipe)}
    held |= {one.codes: held[weight] for weight, one in packed.items() if held}
    lora.run_adapters(layout.model, recipe, undo)
    precision.shield_fp32_layers(device, undo)
    if recipe.checkpointing == "deep":
        checkpointing.chunk_wide_layers(layout.wide_layers, undo)
        checkpointing.checkpoint_modules(layout.nested_blocks, undo)
    # Offload goes inside the blocks' gradient checkpointing, because a recomputed block must fetch its weights again.
    activation_bytes = offload_bytes
    if offload_bytes:
        empty = quantized.keys() | packed.keys()
        owned = [[one for one in some if one not in empty] for some in own_weights(layout.model, layout.blocks)]
        # The codes and scales of quantized layers are new since `held`, and are held as they are.
        sizes_bytes = [sum(sum(held[one]) if one in held else one.nbytes for one in some) for some in owned]
        for index in choose_blocks(sizes_bytes, offload_bytes):
            store.offload(layout.blocks[index], owned[index])
        activation_bytes -= sum(sizes_bytes)
    # The first blocks, because the last ones' activations are the first to be freed anyway.
    count = checkpointing.checkpointed_count(recipe.checkpointing, len(layout.blocks))
    checkpointing.checkpoint_modules(layout.blocks[:count], undo)
    if count and not offload_bytes:  # Activation offload must see every saved tensor itself.
        checkpointing.checkpoint_selectively(layout.blocks[count:], device, undo)
    return Applied(precision, quantized, packed, activation_bytes)
