"""The fused update, as the host sees it: five kernels for a matrix, and one for many small tensors together.

Each launch is one torch operation, so that the dry run and the simulated GPU see its tensors. Triton is imported only
by a real launch.
"""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbmem.memory.device import Device
from nbmem.memory.torch_compat import on_host
from nbmem.recipe import Decided
from nbmem.techniques import int12

LANES, TILE_COLUMNS, CHUNK, MOST_TILES, TABLE_COLUMNS = 128, 256, 512, 2048, 9
STRIP_ROWS, FEWEST_TILE_ROWS = LANES * int12.BLOCK // TILE_COLUMNS, 64
SMALL = 2**16  # One program takes a tensor of up to so many parameters.
OPTIMIZERS = "adamw", "adafactor"
_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.uint8: 3}

_library = torch.library.Library("nbmem", "DEF")
_library.define(
    "launch(str kernel, int[] grid, Tensor[] read, Tensor(a!)[] edited, Tensor(b!)[] filled, float[] floats, "
    "int[] integers, Tensor[] read_by_address, Tensor(c!)[] edited_by_address) -> ()"
)


def _run(
    kernel: str, grid: list[int], read: list, edited: list, filled: list, floats: list, integers: list, *_: list
) -> None:
    with on_host():
        compiled = getattr(importlib.import_module("nbmem.techniques.kernels"), kernel)
        compiled[tuple(grid)](*read, *edited, *filled, *floats, *integers, num_warps=8)


_library.impl("launch", _run, "CompositeExplicitAutograd")
_library.impl("launch", lambda *_: None, "Meta")


def launch(
    kernel: str,
    grid: Sequence[int],
    read: Sequence[Tensor],
    edited: Sequence[Tensor] = (),
    filled: Sequence[Tensor] = (),
    floats: Sequence[float] = (),
    integers: Sequence[int] = (),
    by_address: tuple[Sequence[Tensor], Sequence[Tensor]] = ((), ()),
) -> None:
    torch.ops.nbmem.launch(kernel, grid, read, edited, filled, floats, integers, *by_address)


def unpack_into(codes: Tensor, weight: Tensor) -> None:
    launch("unpack", [_stretches(weight)], [codes], filled=[weight], integers=[weight.numel()])


@dataclass(frozen=True)
class Trained:
    """One tensor, as its update needs it."""

    stored: Tensor  # The weight, or its int12 codes.
    gradient: Tensor
    state: dict[str, Tensor]
    norm: Tensor  # Receives the gradient's, without the loss scale.
    has_norm: bool  # Whether it holds that already.
    seed: int


class FusedOptimizer:
    """`shared` is on the device: what undoes the loss scale, the least norm to clip by, and the joint norm or 0."""

    def __init__(self, recipe: Decided, device: Device, noise: Tensor | None) -> None:
        self._device, self._is_adamw, self._decay = device, recipe.optimizer == "adamw", recipe.weight_decay
        self._max_norm = math.inf if recipe.clipping == "off" else recipe.max_grad_norm
        self._noise = torch.zeros(1, dtype=torch.int32, device=device.place) if noise is None else noise

    def is_small(self, weight: Tensor) -> bool:
        """Adafactor's vectors, however long, have no other kernel."""
        return weight.numel() <= SMALL if self._is_adamw else weight.ndim < 2

    def update_small(self, tensors: Sequence[Trained], shared: Tensor, lr: float) -> None:
        for dtype in dict.fromkeys(one.stored.dtype for one in tensors):
            rows, gradients, edited = [], [], []
            for one in (one for one in tensors if one.stored.dtype == dtype):
                moments = [one.state.get("mean", one.state["mean_square"]), one.state["mean_square"]]
                gradients.append(one.gradient.contiguous())
                edited += [one.stored, one.norm, *one.state.values()]
                addressed = gradients[-1], one.stored, one.norm, one.state["steps"], *moments
                rows.append(
                    [*map(Tensor.data_ptr, addressed), one.stored.numel(), one.seed % 2**16, one.stored.ndim > 1]
                )
            with on_host():
                table = self._device.pinned(torch.tensor(rows, dtype=torch.int64))
            read, floats = [self._device.upload(table), shared, self._noise], [lr, self._decay, self._max_norm]
            launch("small", [len(rows)], read, (), (), floats, [self._is_adamw, _KINDS[dtype]], (gradients, edited))

    def update(self, one: Trained, shared: Tensor, lr: float) -> None:
        gradient, state, factor = one.gradient.contiguous(), one.state, shared.new_empty(())
        floats, last = (
            [lr, self._decay * (gradient.ndim > 1)],
            [gradient.numel(), one.seed % 2**16, _KINDS[one.stored.dtype]],
        )
        begin = functools.partial(
            launch, "begin", [1], edited=[state["steps"]], filled=[one.norm, factor], floats=[self._max_norm]
        )
        if self._is_adamw:
            norm = one.norm if one.has_norm else torch.linalg.vector_norm(gradient, dtype=torch.float32)
            begin(read=[norm, shared], integers=[1, False, not one.has_norm])
            edited = [one.stored, state["mean"], state["mean_square"]]
            launch(
                "adamw",
                [_stretches(gradient)],
                [gradient, factor, state["steps"], self._noise],
                edited,
                (),
                floats,
                last,
            )
            return
        rows, columns, moments = len(state["rows"]), len(state["columns"]), [state["rows"], state["columns"]]
        across = -(-columns // TILE_COLUMNS)
        tile_rows = max(FEWEST_TILE_ROWS, -(-rows // (MOST_TILES // across * STRIP_ROWS)) * STRIP_ROWS)
        grid, chunks = [-(-rows // tile_rows), across], [-(-length // CHUNK) for length in (rows, columns)]
        sizes = across * rows, grid[0] * columns, grid[0] * across, chunks[0]
        by_row, by_column, by_tile, row_totals = map(shared.new_empty, sizes)
        shape = [rows, columns, tile_rows]
        launch("squares", grid, [gradient], filled=[by_row, by_column, by_tile], integers=shape)
        begin(read=[by_tile, shared], integers=[len(by_tile), True, True])
        read = [by_row, by_column, factor, state["steps"]]
        launch("moments", [sum(chunks)], read, moments, [row_totals], integers=[rows, columns, *grid])
        read = [gradient, factor, *moments, row_totals]
        launch("step_size", grid, read, filled=[by_tile], integers=shape)
        launch("adafactor", grid, [*read, by_tile, self._noise], [one.stored], (), floats, shape + last)


def takes(weight: Tensor) -> bool:
    """Partial sums are added up by one program, which bounds the sides of a matrix."""
    return weight.ndim < 2 or max(len(weight) / CHUNK, weight.shape[1:].numel() / TILE_COLUMNS) <= MOST_TILES


def _stretches(tensor: Tensor) -> int:
    return -(-tensor.numel() // (LANES * int12.BLOCK))
