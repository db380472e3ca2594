"""Frozen linear layers held in 4 or 8 bits, and dequantized only while they compute."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbmem.memory import torch_compat
from nbmem.memory.tensor_files import Spec
from nbmem.memory.torch_compat import on_host, wrap_forward
from nbmem.techniques.offload import own_weights

BLOCK = 64  # Weights that share one scale in nf4.


def quantizable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Linear]:
    frozen = {weight for weights in own_weights(model, blocks) for weight in weights if not weight.requires_grad}
    linears = (module for block in blocks for module in block.modules() if isinstance(module, nn.Linear))
    return [linear for linear in linears if linear.weight in frozen and linear.weight.numel() % BLOCK == 0]


class Quantized:
    """Gives a linear layer `codes` and `scales` as parameters, which then stand in for its weight."""

    def __init__(self, linear: nn.Linear, kind: str, dtype: torch.dtype, undo: ExitStack) -> None:
        self._linear, self._nf4, self._dtype, self._shape = linear, kind == "nf4", dtype, linear.weight.shape
        with on_host():
            self.codes, self.scales = (
                nn.Parameter(torch.empty(tuple(shape), dtype=held_as, device="meta"), False)
                for held_as, shape in self.specs(kind, self._shape)
            )
        for name, parameter in (("weight_codes", self.codes), ("weight_scales", self.scales)):
            linear.register_parameter(name, parameter)
            undo.callback(delattr, linear, name)
        wrap_forward(linear, self._forward, undo)

    @staticmethod
    def specs(kind: str, shape: torch.Size) -> tuple[Spec, Spec]:
        """Of the codes and of the scales. int8 has one scale for each row."""
        if kind == "nf4":
            return (torch.uint8, (shape.numel() // 2, 1)), (torch.float32, (shape.numel() // BLOCK,))
        return (torch.uint8, shape), (torch.float32, shape[:1])

    def quantize(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Codes and scales for a weight that is on the device."""
        if weight.is_meta:
            return weight.new_empty(self.codes.shape, dtype=torch.uint8), weight.new_empty(self.scales.shape).float()
        if self._nf4:
            codes, state = torch_compat.bitsandbytes().quantize_4bit(weight, blocksize=BLOCK, quant_type="nf4")
            return codes, state.absmax
        codes, scales, _ = torch_compat.bitsandbytes().int8_vectorwise_quant(weight.half())
        return codes.view(torch.uint8), scales.float()

    def _dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        if codes.is_meta:
            # Filled, so that the forecast counts the time to write it.
            return codes.new_zeros(self._shape, dtype=self._dtype if self._nf4 else torch.float32).to(self._dtype)
        library = torch_compat.bitsandbytes()
        if self._nf4:
            state = library.QuantState(scales, self._shape, blocksize=BLOCK, quant_type="nf4", dtype=self._dtype)
            return library.dequantize_4bit(codes, state)
        return library.int8_vectorwise_dequant(codes.view(torch.int8), scales).to(self._dtype)

    def _forward(self, forward: Callable[..., Any], rows: Tensor) -> Tensor:
        def run(rows: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
            vars(self._linear)["weight"] = self._dequantize(codes, scales)
            try:
                return forward(rows)
            finally:
                del vars(self._linear)["weight"]

        # Backward dequantizes the weight again instead of keeping it.
        return checkpoint(run, rows, self.codes, self.scales, use_reentrant=False, preserve_rng_state=False)
