"""The fused update, as the host sees it: which kernels of kernels.py are launched, and with what.

A matrix takes five launches with Adafactor and three with either AdamW, and any number of small tensors share one. Each
launch is one torch operation, so that the dry run and the simulated GPU see its tensors. Only a real launch imports
Triton.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host
from nbmem.techniques import tiling
from nbmem.techniques.optimizers import BETAS, AdamW8Bit
from nbmem.techniques.tiling import CHUNK, MOST_TILES, TILE_COLUMNS, Tiles, count_stretches

OPTIMIZERS = "adamw", "adamw-8bit", "adafactor"
SMALL_SIZE = 2**16  # One program of AdamW takes a whole tensor of up to this many weights.
# Triton compiles a kernel anew for pointers and integers that divide by this, and for integers that need 64 bits.
TRITON_ALIGNMENT = 16
LARGEST_SIZE = 2**31 - 1
_NOISE_PERIOD = 2**16  # A multiple of the rounding noise's period in any dtype.
_KINDS = {
    torch.float32: tiling.FP32,
    torch.float16: tiling.FP16,
    torch.bfloat16: tiling.BF16,
    torch.uint8: tiling.INT12,
}

_library = torch.library.Library("nbmem", "DEF")
_library.define(
    "launch(str kernel, int[] grid, Tensor[] read, Tensor(a!)[] edited, Tensor(b!)[] filled, float[] floats, "
    "int[] integers, Tensor[] read_by_address, Tensor(c!)[] edited_by_address) -> ()"
)


def _run_kernel(
    name: str, grid: list[int], read: list, edited: list, filled: list, floats: list, integers: list, *_: list
) -> None:
    with on_host():
        from nbmem.techniques import kernels, layer_kernels

        kernel = getattr(kernels, name, None) or getattr(layer_kernels, name)
        kernel[tuple(grid)](*read, *edited, *filled, *floats, *integers, num_warps=8)


_library.impl("launch", _run_kernel, "CompositeExplicitAutograd")
_library.impl("launch", lambda *_: None, "Meta")


def launch(
    kernel: str,
    grid: Sequence[int],
    *,
    read: Sequence[Tensor],
    edited: Sequence[Tensor] = (),
    filled: Sequence[Tensor] = (),
    floats: Sequence[float] = (),
    integers: Sequence[int] = (),
    read_by_address: Sequence[Tensor] = (),
    edited_by_address: Sequence[Tensor] = (),
) -> None:
    """Launch a kernel, which gets its arguments in this order. It finds those `by_address` through a table."""
    torch.ops.nbmem.launch(kernel, grid, read, edited, filled, floats, integers, read_by_address, edited_by_address)


def takes(weight: Tensor) -> bool:
    """Return whether the kernels can update this weight. One program adds up all partial sums, which bounds a side."""
    if weight.numel() > LARGEST_SIZE:  # No check of a small stand-in would cover the kernels for such a size.
        return False
    if weight.ndim < 2:
        return True
    return len(weight) <= MOST_TILES * CHUNK and weight.shape[1:].numel() <= MOST_TILES * TILE_COLUMNS


def is_small(optimizer: str, shape: Sequence[int]) -> bool:
    """Return whether one program updates a whole tensor of this shape. Adafactor has no other way for a vector."""
    if optimizer == "adamw":
        return math.prod(shape) <= SMALL_SIZE
    if optimizer == "adamw-8bit":
        return math.prod(shape) < AdamW8Bit.SMALLEST  # These keep fp32 moments, and so take AdamW's kernel.
    return len(shape) < 2


def unpack_into(codes: Tensor, weight: Tensor) -> None:
    """Unpack int12 codes into an fp16 weight."""
    size = weight.numel()
    launch("unpack", [count_stretches(size)], read=[codes], filled=[weight], integers=[size])


@dataclass(frozen=True)
class Operands:
    """One tensor, as its update needs it."""

    stored: Tensor  # The weight, or its int12 codes.
    gradient: Tensor
    state: dict[str, Tensor]
    norm: Tensor  # Receives the gradient's norm, without the loss scale.
    has_norm: bool  # Whether it holds that already.
    seed: int  # Of the rounding noise.
    step: int  # Counted from 1. Only coded moments go by it: the others count their own steps.


class FusedOptimizer:
    """Launches the kernels of one optimizer. `noise` is a `Rounder`'s, or None if every weight is fp32."""

    def __init__(
        self, optimizer: str, weight_decay: float, max_norm: float, device: Device, noise: Tensor | None
    ) -> None:
        self._is_adamw = optimizer != "adafactor"
        self._code_tables = AdamW8Bit.code_tables(device) if optimizer == "adamw-8bit" else None
        self._weight_decay = weight_decay
        self._max_norm = max_norm
        self._device = device
        self._noise = torch.zeros(1, dtype=torch.int32, device=device.place) if noise is None else noise

    def scalars(self, unscale: Tensor | float, least_norm: Tensor | float, joint_norm: Tensor | float) -> Tensor:
        """Return, on the device, the numbers that all of a step's updates share.

        They are the factor that undoes the loss scale, the least norm to clip by, and the joint norm, which is 0 where
        it is unknown. Each is filled in by a launch, because a copy from the host would wait for the device.
        """
        scalars = torch.empty(3, device=self._device.place)
        for place, value in zip(scalars, (unscale, least_norm, joint_norm), strict=True):
            place.fill_(value)
        return scalars

    def update_small(self, tensors: Sequence[Operands], scalars: Tensor, lr: float) -> None:
        """Update tensors that are `is_small`, in one launch for each dtype."""
        for dtype in dict.fromkeys(one.stored.dtype for one in tensors):
            alike = [one for one in tensors if one.stored.dtype == dtype]
            gradients = [one.gradient.contiguous() for one in alike]
            rows = [_table_row(one, gradient) for one, gradient in zip(alike, gradients, strict=True)]
            with on_host():
                table = self._device.pinned(torch.tensor(rows, dtype=torch.int64))
            launch(
                "small",
                [len(alike)],
                read=[self._device.upload(table), scalars, self._noise],
                floats=[lr, self._weight_decay, self._max_norm],
                integers=[self._is_adamw, _KINDS[dtype]],
                read_by_address=gradients,
                edited_by_address=[tensor for one in alike for tensor in (one.stored, one.norm, *one.state.values())],
            )

    def update(self, one: Operands, scalars: Tensor, lr: float) -> None:
        """Update one tensor that is large, or packed."""
        gradient = one.gradient.contiguous()
        if gradient.storage_offset() * gradient.itemsize % TRITON_ALIGNMENT:
            gradient = gradient.clone()  # A misaligned view of a bucket would need a kernel that was never checked.
        factor = scalars.new_empty(())  # `norm_and_factor` puts here what the gradient is multiplied by.
        decay = self._weight_decay if gradient.ndim > 1 else 0.0
        if "mean_codes" in one.state:
            self._adamw_8bit(one, gradient, factor, scalars, [lr, decay])
        elif self._is_adamw:
            self._adamw(one, gradient, factor, scalars, [lr, decay])
        else:
            self._adafactor(one, gradient, factor, scalars, [lr, decay])

    def _norm_and_factor(
        self, one: Operands, partials: Tensor, factor: Tensor, scalars: Tensor, *, are_squares: bool, are_scaled: bool
    ) -> None:
        """Find the gradient's norm and its factor, and count the step unless it is skipped."""
        launch(
            "norm_and_factor",
            [1],
            read=[partials, scalars],
            edited=[one.state["steps"] if "steps" in one.state else scalars.new_empty(())],
            filled=[one.norm, factor],
            floats=[self._max_norm],
            integers=[partials.numel(), are_squares, are_scaled],
        )

    def _factor_from_norm(self, one: Operands, gradient: Tensor, factor: Tensor, scalars: Tensor) -> None:
        norm = one.norm if one.has_norm else torch.linalg.vector_norm(gradient, dtype=torch.float32)
        self._norm_and_factor(one, norm, factor, scalars, are_squares=False, are_scaled=not one.has_norm)

    def _adamw(self, one: Operands, gradient: Tensor, factor: Tensor, scalars: Tensor, rates: list[float]) -> None:
        state = one.state
        self._factor_from_norm(one, gradient, factor, scalars)
        launch(
            "adamw",
            [count_stretches(gradient.numel())],
            read=[gradient, factor, state["steps"], self._noise],
            edited=[one.stored, state["mean"], state["mean_square"]],
            floats=rates,
            integers=_how_to_write(one),
        )

    def _adamw_8bit(self, one: Operands, gradient: Tensor, factor: Tensor, scalars: Tensor, rates: list[float]) -> None:
        assert self._code_tables is not None
        moments = [one.state[name] for name in ("mean_codes", "square_codes", "mean_scales", "square_scales")]
        self._factor_from_norm(one, gradient, factor, scalars)
        launch(
            "adamw_8bit",
            [count_stretches(gradient.numel())],
            read=[gradient, factor, self._code_tables, self._noise],
            edited=[one.stored, *moments],
            floats=[*rates, *(1 - beta**one.step for beta in BETAS)],
            integers=_how_to_write(one),
        )

    def _adafactor(self, one: Operands, gradient: Tensor, factor: Tensor, scalars: Tensor, rates: list[float]) -> None:
        moments = [one.state["rows"], one.state["columns"]]
        rows, columns = map(len, moments)
        tiles = Tiles.of(rows, columns)
        grid = [tiles.down, tiles.across]
        shape = [rows, columns, tiles.tile_rows]
        row_chunks = math.ceil(rows / CHUNK)
        column_chunks = math.ceil(columns / CHUNK)

        # Each program leaves partial sums, and the next kernel adds them up in a fixed order.
        by_row = scalars.new_empty(tiles.across * rows)
        by_column = scalars.new_empty(tiles.down * columns)
        by_tile = scalars.new_empty(tiles.down * tiles.across)
        row_totals = scalars.new_empty(row_chunks)

        launch("squares", grid, read=[gradient], filled=[by_row, by_column, by_tile], integers=shape)
        self._norm_and_factor(one, by_tile, factor, scalars, are_squares=True, are_scaled=True)
        launch(
            "moments",
            [row_chunks + column_chunks],
            read=[by_row, by_column, factor, one.state["steps"]],
            edited=moments,
            filled=[row_totals],
            integers=[rows, columns, *grid],
        )
        direction = [gradient, factor, *moments, row_totals]  # All that the direction is computed from.
        launch("direction_squares", grid, read=direction, filled=[by_tile], integers=shape)
        launch(
            "adafactor",
            grid,
            read=[*direction, by_tile, self._noise],
            edited=[one.stored],
            floats=rates,
            integers=shape + _how_to_write(one),
        )


def _how_to_write(one: Operands) -> list[int]:
    """Return the last arguments of a kernel that writes weights: their count, the seed, and how they are stored."""
    return [one.gradient.numel(), one.seed % _NOISE_PERIOD, _KINDS[one.stored.dtype]]


def _table_row(one: Operands, gradient: Tensor) -> list[int]:
    """Describe a small tensor by the `TABLE_COLUMNS` numbers that `kernels.small` reads."""
    mean_square = one.state["mean_square"]
    mean = one.state.get("mean", mean_square)  # Adafactor has none, and never reads this address.
    tensors = gradient, one.stored, one.norm, one.state["steps"], mean, mean_square
    is_matrix = one.stored.ndim > 1
    return [*(tensor.data_ptr() for tensor in tensors), one.stored.numel(), one.seed % _NOISE_PERIOD, is_matrix]
