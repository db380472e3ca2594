"""Trained weights held in 12 bits, and unpacked to fp16 only while their layer computes.

Weights are quantized in groups of 32: a group is 32 integers from -2047 to 2047, times one power of two. fp16 holds
each such value exactly, and packing such values again loses nothing. So a checkpoint holds plain fp16, and resuming
from it loses nothing either.

An integer is stored as a code from 1 to 4095, by adding 2048. The bytes of a tensor are three planes in a row:

    high        a byte for each weight: the upper 8 bits of its code
    low         a byte for two weights: the lower 4 bits of weight i of a group, and above them those of weight i + 16
    exponents   a byte for each group, counted from LEAST_EXPONENT
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.memory.device import Device
from nbmem.techniques.coded_weight import add_codes, decode_on_use, is_read_by_its_parent
from nbmem.techniques.offload import own_weights
from nbmem.techniques.rounding import FP16_MAX

BLOCK = 32  # The weights in a group.
LARGEST = 2047  # The largest magnitude of an integer.
LEAST_EXPONENT = -24  # That of fp16's smallest number.
SLICE_SIZE = 2**21  # Packing in plain PyTorch takes several fp32 copies of what it works on.
_FP32_BIAS = 127  # What fp32 adds to an exponent before storing it.
_FP32_MANTISSA_BITS = 23  # The stored exponent lies above these bits.
_PACKABLE = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def packable(model: nn.Module, blocks: Sequence[nn.Module]) -> list[Any]:
    """Return the blocks' trained linear and convolutional layers whose rows divide into groups of 32 weights."""
    trained = {weight for weights in own_weights(model, blocks) for weight in weights if weight.requires_grad}
    modules = (module for block in blocks for module in block.modules() if not is_read_by_its_parent(module))
    layers = (module for module in modules if isinstance(module, _PACKABLE))
    return [layer for layer in layers if layer.weight in trained and layer.weight.shape[1:].numel() % BLOCK == 0]


def packed_bytes(size: int) -> int:
    return size + size // 2 + size // BLOCK


def _planes(packed: Tensor, part: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Return views of the three planes for this part of the weights, each with a row for each group."""
    size = len(packed) * BLOCK // packed_bytes(BLOCK)
    groups = slice(part.start // BLOCK, part.stop // BLOCK)
    planes = packed.split([size, size // 2, size // BLOCK])
    high, low, exponents = (plane.view(size // BLOCK, -1)[groups] for plane in planes)
    return high, low, exponents


def _power_of_two(exponents: Tensor) -> Tensor:
    """Build 2 ** exponents from its bits, which is exact."""
    return exponents.add(_FP32_BIAS).bitwise_left_shift_(_FP32_MANTISSA_BITS).view(torch.float32)


def unpack(packed: Tensor, part: slice) -> Tensor:
    """Return this part of the weights, flat and in fp32."""
    high, low, exponents = _planes(packed, part)
    integers = torch.cat([low & 15, low >> 4], 1).float().add_(high, alpha=16).sub_(LARGEST + 1)
    return integers.mul_(_power_of_two(exponents.int() + LEAST_EXPONENT)).flatten()


def pack(packed: Tensor, part: slice, exact: Tensor, noise: Tensor | float = 0.5) -> None:
    """Round fp32 values into this part of the weights. This overwrites `exact`.

    Uniform `noise` from 0 up to 1 rounds stochastically, and a constant half rounds to nearest.
    """
    values = exact.view(-1, BLOCK).clamp_(-FP16_MAX, FP16_MAX)
    # Each group's exponent is the least at which its largest value fits. With floor(log2(largest)) - 10, that value
    # scales to between 1024 and 2048. If it is over 2047, it could round up to 2048, so the exponent rises by one.
    largest = values.abs().amax(1, keepdim=True)
    exponent = (largest.view(torch.int32) >> _FP32_MANTISSA_BITS).sub_(_FP32_BIAS + 10).clamp_(min=LEAST_EXPONENT)
    exponent += largest * _power_of_two(-exponent) > LARGEST

    below = values.mul_(_power_of_two(-exponent)).floor()
    if isinstance(noise, Tensor):
        noise = noise.view(-1, BLOCK)
    rises = values.sub_(below).add_(noise) >= 1
    codes = below.short().add_(rises).add_(LARGEST + 1)

    high, low, exponents = _planes(packed, part)
    high.copy_(codes >> 4)
    low.copy_(torch.add(*(codes & 15).chunk(2, 1), alpha=16))
    exponents.copy_(exponent - LEAST_EXPONENT)


class Packed:
    """Gives a layer `codes` as a parameter. Its own weight keeps its shape and its gradient, but holds no bytes."""

    def __init__(self, layer: Any, device: Device, undo: ExitStack) -> None:
        self._device = device
        self._weight = layer.weight
        self.unpack_into: Callable[[Tensor, Tensor], object] = _unpack_plainly  # The engine may put a kernel here.
        self.codes = add_codes(layer, "weight_codes", (torch.uint8, [packed_bytes(self._weight.numel())]), undo)
        decode_on_use(layer, [self.codes], lambda codes: _Unpack.apply(self._weight, codes, self), undo)

    def pack(self, slices: Iterable[Tensor]) -> Tensor:
        """Return codes on the device for a weight that is given as consecutive slices of its rows."""
        codes = torch.empty(self.codes.shape, dtype=torch.uint8, device=self._device.place)

        def fill() -> None:
            start = 0
            for rows in slices:
                for piece in rows.reshape(-1).split(SLICE_SIZE):
                    pack(codes, slice(start, start + len(piece)), self._device.upload(piece, torch.float32))
                    start += len(piece)

        self._device.repeat(("pack", self._weight.numel()), fill)
        return codes

    def unpack(self, codes: Tensor) -> Tensor:
        """Return the whole weight in fp16."""
        weight = torch.empty(self._weight.shape, dtype=torch.float16, device=codes.device)
        self.unpack_into(codes, weight)
        return weight


def _unpack_plainly(codes: Tensor, weight: Tensor) -> None:
    for start in range(0, weight.numel(), SLICE_SIZE):
        part = slice(start, start + SLICE_SIZE)
        weight.view(-1)[part] = unpack(codes, part)


class _Unpack(torch.autograd.Function):
    """Takes the values from the codes, and passes their gradient on to the weight that holds none."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, codes: Tensor, packed: Packed) -> Tensor:
        return packed.unpack(codes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient, None, None
