"""Trained weights held in 12 bits, and unpacked to fp16 only while their layer computes.

A block of 32 weights is 32 integers from -2047 to 2047, times one power of two. fp16 holds each such value exactly, and
packing such values again loses nothing. So a checkpoint holds plain fp16, and still resumes exactly.

The bytes are three planes: the upper 8 bits; the lower 4, paired across the halves of a block; and the exponents.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host, wrap_forward
from nbmem.techniques.offload import own_weights

BLOCK, LARGEST, LEAST_EXPONENT = 32, 2047, -24  # The last is that of fp16's smallest number.
SLICE = 2**21  # Packing in plain PyTorch takes several fp32 copies.
Layer = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


def packable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    trained = {weight for weights in own_weights(model, blocks) for weight in weights if weight.requires_grad}
    layers = (module for block in blocks for module in block.modules() if isinstance(module, Layer))
    return [layer for layer in layers if layer.weight in trained and layer.weight.shape[1:].numel() % BLOCK == 0]


def packed_bytes(size: int) -> int:
    return size + size // 2 + size // BLOCK


def _planes(packed: Tensor, part: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Of these weights, with a row for each block."""
    size = len(packed) * BLOCK // packed_bytes(BLOCK)
    blocks = slice(part.start // BLOCK, part.stop // BLOCK)
    high, low, exponents = (
        plane.view(size // BLOCK, -1)[blocks] for plane in packed.split([size, size // 2, size // BLOCK])
    )
    return high, low, exponents


def _power_of_two(exponents: Tensor) -> Tensor:
    return exponents.add(127).bitwise_left_shift_(23).view(torch.float32)


def unpack(packed: Tensor, part: slice) -> Tensor:
    """Flat, and in fp32."""
    high, low, exponents = _planes(packed, part)
    codes = torch.cat([low & 15, low >> 4], 1).float().add_(high, alpha=16).sub_(LARGEST + 1)
    return codes.mul_(_power_of_two(exponents.int() + LEAST_EXPONENT)).flatten()


def pack(packed: Tensor, part: slice, exact: Tensor, noise: Tensor | float = 0.5) -> None:
    """`exact` is fp32, and is used up. Uniform `noise` from 0 to 1 rounds it stochastically, and a half to nearest."""
    values = exact.view(-1, BLOCK).clamp_(-65504.0, 65504.0)
    largest = values.abs().amax(1, keepdim=True)
    least = (largest.view(torch.int32) >> 23).sub_(127 + 10).clamp_(min=LEAST_EXPONENT)
    least += largest * _power_of_two(-least) > LARGEST
    below = values.mul_(_power_of_two(-least)).floor()
    rises = values.sub_(below).add_(noise.view(-1, BLOCK) if isinstance(noise, Tensor) else noise) >= 1
    codes = below.short().add_(rises).add_(LARGEST + 1)
    high, low, exponents = _planes(packed, part)
    high.copy_(codes >> 4)
    low.copy_(torch.add(*(codes & 15).chunk(2, 1), alpha=16))
    exponents.copy_(least - LEAST_EXPONENT)


class Packed:
    """Gives a layer `codes` as a parameter. Its own weight keeps its shape and its gradient, but holds no bytes."""

    def __init__(self, layer: Any, device: Device, undo: ExitStack) -> None:
        self._layer, self._device, self._weight = layer, device, layer.weight
        self.unpack_into: Callable[[Tensor, Tensor], object] = self._unpack_plainly  # Or a fused kernel.
        with on_host():
            size_bytes = packed_bytes(self._weight.numel())
            self.codes = nn.Parameter(torch.empty(size_bytes, dtype=torch.uint8, device="meta"), False)
        layer.register_parameter("weight_codes", self.codes)
        undo.callback(delattr, layer, "weight_codes")
        wrap_forward(layer, self._forward, undo)

    def pack(self, weight: Tensor) -> Tensor:
        """From the host, to codes on the device."""
        codes, flat = torch.empty(self.codes.shape, dtype=torch.uint8, device=self._device.place), weight.reshape(-1)

        def fill() -> None:
            for part in self._parts():
                pack(codes, part, self._device.upload(flat[part], torch.float32))

        self._device.repeat(("pack", len(flat)), fill)
        return codes

    def unpack(self, codes: Tensor) -> Tensor:
        weight = torch.empty(self._weight.shape, dtype=torch.float16, device=codes.device)
        self.unpack_into(codes, weight)
        return weight

    def _parts(self) -> Iterator[slice]:
        return (slice(start, start + SLICE) for start in range(0, self._weight.numel(), SLICE))

    def _unpack_plainly(self, codes: Tensor, weight: Tensor) -> None:
        for part in self._parts():
            weight.view(-1)[part] = unpack(codes, part)

    def _forward(self, forward: Callable[..., Any], rows: Tensor) -> Tensor:
        def run(rows: Tensor, codes: Tensor) -> Tensor:
            vars(self._layer)["weight"] = _Unpack.apply(self._weight, codes, self)
            try:
                return forward(rows)
            finally:
                del vars(self._layer)["weight"]

        # Backward unpacks the weight again instead of keeping it.
        return checkpoint(run, rows, self.codes, use_reentrant=False, preserve_rng_state=False)


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, codes: Tensor, packed: Packed) -> Tensor:
        return packed.unpack(codes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient, None, None
