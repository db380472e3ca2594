"""Puts every technique on one network, in the order that they need, and says how many bytes they will hold for it."""

from collections.abc import Collection, Sequence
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
from nbmem.techniques.fused_layers import fuse_layers
from nbmem.techniques.grouped_attention import repeat_grouped_heads
from nbmem.techniques.offload import Offloader, choose_blocks, own_weights
from nbmem.techniques.optimizers import OPTIMIZERS
from nbmem.techniques.precision import Precision
from nbmem.techniques.quantization import Quantized, quantizable


@dataclass(frozen=True)
class Layout:
    """What the techniques need to know about a network."""

    model: nn.Module
    blocks: Sequence[nn.Module] = ()  # The repeated layers, in their order: the units of recomputation and offload.
    nested_blocks: Sequence[nn.Module] = ()  # What `checkpointing=deep` also recomputes, each on its own.
    wide_layers: Sequence[Sequence[nn.Module]] = ()  # Chains that `checkpointing=deep` runs in chunks of rows.
    fp32_layers: Sequence[str] = ()  # Patterns of the layers that stay in fp32.
    fp32_streams: bool = False  # Whether fp32 tensors are passed to 16-bit layers.
    absent: Sequence[nn.Module] = ()  # Submodules that never run, and so get no weights.
    host_tables: Sequence[nn.Embedding] = ()  # Large embeddings that are only looked up, and stay in host RAM.
    may_group_heads: Sequence[nn.Module] = ()  # Modules of unknown code, whose attention may have grouped queries.
    fuses_layers: bool = False  # Whether its norms, rotary embeddings and gates are replaced by fused ones.

    def precision(self, recipe: Recipe) -> Precision:
        return Precision(recipe.compute_precision, self.model, self.fp32_layers, self.fp32_streams, self.host_tables)

    def quantized_layers(self, recipe: Recipe) -> list[Any]:
        """Return the frozen layers that `frozen_precision` holds in 4 or 8 bits."""
        if not recipe.quantizes:
            return []
        return quantizable(self.model, self.blocks)

    def packed_layers(self, recipe: Recipe) -> list[Any]:
        """Return the trained layers that `precision=int12` packs."""
        if recipe.precision != "int12":
            return []
        precision = self.precision(recipe)
        layers = int12.packable(self.model, self.blocks)
        return [layer for layer in layers if precision.of(layer.weight) == torch.float16]

    def check(self, recipe: Recipe) -> None:
        """Raise if a setting would do nothing to this network."""
        names = [name for name, _ in self.model.named_modules() if name]
        for pattern in words(recipe.fp32_layers):
            if not any(matches(name, [pattern]) for name in names):
                cure = f"Use a pattern over names like {names[-1]}." if names else "This model has no layers inside it."
                raise InputError(f"`fp32_layers={pattern}` matches no layer. {cure}", setting="fp32_layers")
        if recipe.precision == "int12" and not self.packed_layers(recipe):
            raise InputError(
                "`precision=int12` has nothing to pack: no block has a linear or convolutional layer that trains in "
                f"full, with rows of a multiple of {int12.BLOCK}. Use `precision=fp16-true`.",
                setting="precision",
            )
        if recipe.quantizes and not self.quantized_layers(recipe):
            raise InputError(
                f"`frozen_precision={recipe.frozen_precision}` has nothing to quantize: no block that stays in memory "
                "has a frozen linear layer. Freeze some with `train`, or leave `frozen_precision` at auto.",
                setting="frozen_precision",
            )


class Held(NamedTuple):
    """The bytes that one parameter takes on the GPU for the whole run, unless it is offloaded."""

    weight_bytes: int
    optimizer_bytes: int


def held_bytes(layout: Layout, recipe: Recipe) -> dict[Tensor, Held]:
    """Return each parameter's bytes, from the specs that the techniques allocate by. Ask before they are applied."""
    precision = layout.precision(recipe)
    weight_bytes: dict[Tensor, int] = {}
    for weight in layout.model.parameters():
        weight_bytes[weight] = weight.numel() * precision.of(weight).itemsize
    for layer in layout.quantized_layers(recipe):
        weight_bytes[layer.weight] = sum(map(spec_bytes, Quantized.specs(recipe.frozen_precision, layer.weight.shape)))
    for layer in layout.packed_layers(recipe):
        weight_bytes[layer.weight] = int12.packed_bytes(layer.weight.numel())
    for module in layout.absent:
        weight_bytes |= dict.fromkeys(module.parameters(), 0)
    held = {weight: Held(size, _state_bytes(weight, recipe.optimizer)) for weight, size in weight_bytes.items()}
    return held | {table.weight: Held(0, 0) for table in layout.host_tables}


def _state_bytes(weight: Tensor, optimizer: str) -> int:
    if not weight.requires_grad:
        return 0
    return sum(map(spec_bytes, OPTIMIZERS[optimizer].state(weight.shape).values()))


class Applied(NamedTuple):
    """What the engine needs in order to load the weights and run the network."""

    precision: Precision
    quantized: dict[Tensor, Quantized]  # By the weight that each stands in for.
    packed: dict[Tensor, int12.Packed]  # Likewise.
    activation_bytes: int  # How much of `offload_bytes` the blocks cannot supply, so that activations must.
    notices: list[str]  # It grows during the first step, if a fused kernel fails its check.


def apply(
    layout: Layout, recipe: Recipe, offload_bytes: int, store: Offloader, device: Device, undo: ExitStack
) -> Applied:
    """Apply the recipe's techniques, until `undo` closes.

    Each technique wraps `forward` around the earlier wrappers, so they are applied from the innermost to the outermost.
    """
    precision = layout.precision(recipe)
    held = held_bytes(layout, recipe) if offload_bytes else {}

    notices: list[str] = []
    if layout.fuses_layers:
        fuse_layers(layout.model, precision.dtype, device, notices, undo)
    quantized = {
        layer.weight: Quantized(layer, recipe.frozen_precision, precision.of(layer.weight), undo)
        for layer in layout.quantized_layers(recipe)
    }
    packed = {layer.weight: int12.Packed(layer, device, undo) for layer in layout.packed_layers(recipe)}
    lora.run_adapters(layout.model, recipe, undo)
    repeat_grouped_heads(layout.model, layout.may_group_heads, device.hardware, undo)
    precision.shield_fp32_layers(device, undo)
    if recipe.checkpointing == "deep":
        checkpointing.chunk_wide_layers(layout.wide_layers, undo)
        checkpointing.checkpoint_modules(layout.nested_blocks, undo)

    # Offload goes inside the blocks' gradient checkpointing, because a recomputed block must fetch its weights again.
    activation_bytes = 0
    if offload_bytes:
        held |= {layer.codes: held[weight] for weight, layer in packed.items()}
        blocks_bytes = _offload_blocks(layout, offload_bytes, held, quantized.keys() | packed.keys(), store)
        activation_bytes = offload_bytes - blocks_bytes

    # A fraction checkpoints the first blocks, because backward frees the last blocks' activations first anyway.
    count = checkpointing.checkpointed_count(recipe.checkpointing, len(layout.blocks))
    checkpointing.checkpoint_modules(layout.blocks[:count], undo)
    if count and not offload_bytes:  # Activation offload must see every saved tensor itself.
        checkpointing.checkpoint_selectively(layout.blocks[count:], device, undo)
    return Applied(precision, quantized, packed, activation_bytes, notices)


def _offload_blocks(
    layout: Layout, wanted_bytes: int, held: dict[Tensor, Held], replaced: Collection[Tensor], store: Offloader
) -> int:
    """Offload enough blocks for `wanted_bytes`, and return the total bytes of all blocks, offloaded or not.

    The `replaced` weights hold no bytes, because codes stand in for them.
    """

    def bytes_of(weight: Tensor) -> int:
        if weight in held:
            return sum(held[weight])
        return weight.nbytes  # The codes and scales of a quantized layer, which are held as they are.

    weights_by_block = [
        [weight for weight in weights if weight not in replaced] for weights in own_weights(layout.model, layout.blocks)
    ]
    sizes_bytes = [sum(map(bytes_of, weights)) for weights in weights_by_block]
    for index in choose_blocks(sizes_bytes, wanted_bytes):
        store.offload(layout.blocks[index], weights_by_block[index])
    return sum(sizes_bytes)
