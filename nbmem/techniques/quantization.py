"""Frozen linear layers held in 4 or 8 bits by bitsandbytes, and dequantized only while they compute."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory import patches
from nbmem.memory.tensor_files import Spec
from nbmem.techniques.coded_weight import add_codes, decode_on_use, is_read_by_its_parent
from nbmem.techniques.lora import is_linear
from nbmem.techniques.offload import own_weights

BLOCK = 64  # This many weights share one scale in nf4.


def quantizable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[Any]:
    """Return the blocks' frozen linear layers whose weights divide into groups of 64."""
    frozen = {weight for weights in own_weights(model, blocks) for weight in weights if not weight.requires_grad}
    modules = (module for block in blocks for module in block.modules() if not is_read_by_its_parent(module))
    layers: list[Any] = [module for module in modules if is_linear(module)]
    return [layer for layer in layers if layer.weight in frozen and layer.weight.numel() % BLOCK == 0]


class Quantized:
    """Gives a linear layer `codes` and `scales` as parameters, which then stand in for its weight.

    `kind` is `nf4` or `int8`, and `dtype` is what the layer computes in.
    """

    def __init__(self, layer: Any, kind: str, dtype: torch.dtype, undo: ExitStack) -> None:
        self._is_nf4 = kind == "nf4"
        self._dtype = dtype
        self._shape = layer.weight.shape
        codes_spec, scales_spec = self.specs(kind, self._shape)
        self.codes = add_codes(layer, "weight_codes", codes_spec, undo)
        self.scales = add_codes(layer, "weight_scales", scales_spec, undo)
        decode_on_use(layer, [self.codes, self.scales], self._dequantize, undo)

    @staticmethod
    def specs(kind: str, shape: torch.Size) -> tuple[Spec, Spec]:
        """Return the dtype and shape of the codes and of the scales. int8 has one scale for each row."""
        if kind == "nf4":
            return (torch.uint8, (shape.numel() // 2, 1)), (torch.float32, (shape.numel() // BLOCK,))
        return (torch.uint8, shape), (torch.float32, shape[:1])

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the codes and the scales for a weight that is on the device."""
        if weight.is_meta:
            return weight.new_empty(self.codes.shape, dtype=torch.uint8), weight.new_empty(self.scales.shape).float()
        if self._is_nf4:
            codes, state = patches.bitsandbytes().quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
            return codes, state.absmax
        codes, scales, _ = patches.bitsandbytes().int8_vectorwise_quant(weight.half())
        return codes.view(torch.uint8), scales.float()

    def _dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        if codes.is_meta:
            # As bitsandbytes does it: int8 passes through fp32. It is filled, so that the forecast counts the time.
            first_dtype = self._dtype if self._is_nf4 else torch.float32
            return codes.new_zeros(self._shape, dtype=first_dtype).to(self._dtype)
        library = patches.bitsandbytes()
        if self._is_nf4:
            state = library.QuantState(scales, self._shape, blocksize=BLOCK, quant_type="nf4", dtype=self._dtype)
            return library.dequantize_4bit(codes, state)
        return library.int8_vectorwise_dequant(codes.view(torch.int8), scales).to(self._dtype)
