"""Keeps a large embedding table in host RAM, and brings to the GPU only the rows that a batch looks up.

The problem: Gemma 4 has a table with a row for each token and layer. It takes 5 GiB, and a dense gradient as much
again, though a batch uses a few thousand of its 262,144 rows.

The method: the table's parameter holds its values on the host. A look-up gathers the rows there and uploads them. Its
backward pass downloads their gradient, and adds it to a `RowGradient`, from which row_updates.py updates those rows.
The parameter itself never gets a gradient.

The look-up is replaced at `F.embedding`, because a model's class may go on to scale the rows, as Gemma's does.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbmem.memory.device import Device
from nbmem.memory.dry_tracker import DryTracker
from nbmem.memory.torch_compat import on_host, wrap_forward

SLICE_SIZE = 2**19  # How many numbers the host works on at a time, so that they stay in its cache.
# For the forecast: the host's time for each number of a row that is looked up, and for its gradient and update.
LOOK_UP_S = 1e-9
TRAINING_S = 1e-8


class RowGradient:
    """The gradient of some rows of a table, in fp32 on the host. That of all other rows is zero."""

    def __init__(self, width: int) -> None:
        with on_host():
            self.ids = torch.empty(0, dtype=torch.long)  # Sorted, and each only once.
            self.values = torch.empty(0, width, dtype=torch.float32)

    def include(self, ids: Tensor) -> Tensor:
        """Make room for these rows, with zeros, and return the index of each in `values`."""
        all_ids, places = torch.cat([self.ids, ids]).unique(return_inverse=True)
        known_places, new_places = places.split([len(self.ids), len(ids)])
        if len(all_ids) > len(self.ids):
            wider = self.values.new_zeros(len(all_ids), self.values.shape[1])
            self.ids, self.values = all_ids, wider.index_copy_(0, known_places, self.values)
        return new_places

    def add(self, ids: Tensor, gradients: Tensor) -> None:
        """Add a gradient for each of the ids, which may repeat."""
        places = self.include(ids)
        for rows in row_slices(gradients):
            self.values.index_add_(0, places[rows], gradients[rows].float())


def row_slices(matrix: Tensor) -> list[slice]:
    """Return slices of rows that cover a matrix, each of about `SLICE_SIZE` numbers."""
    count = max(1, SLICE_SIZE // matrix.shape[1])
    return [slice(start, start + count) for start in range(0, len(matrix), count)]


class HostTable:
    """One embedding whose weight is on the host, until `undo` closes. In a dry run that weight holds nothing."""

    def __init__(self, embedding: nn.Embedding, device: Device, undo: ExitStack) -> None:
        self.weight = embedding.weight
        self.gradient: RowGradient | None = None  # Of this step's backward passes so far, with the loss scale.
        self._padding_id = embedding.padding_idx
        self._device = device
        wrap_forward(embedding, self._forward, undo)

    def load(self, slices: Iterable[Tensor], dtype: torch.dtype) -> None:
        """Give the table its values, from consecutive slices of rows."""
        if self._device.dry:
            return
        with on_host():
            self.weight.data = torch.empty(self.weight.shape, dtype=dtype, device="cpu")
            start = 0
            for rows in slices:
                self.weight.data[start : start + len(rows)] = rows
                start += len(rows)

    def rows_on_device(self, host_ids: Tensor) -> Tensor:
        """Return the rows that these ids name, with one more axis than the ids have."""
        shape = *host_ids.shape, self.weight.shape[1]
        if self._device.dry:
            rows = torch.empty(shape, dtype=self.weight.dtype, device=self._device.place)
            self._count_host_time(rows, LOOK_UP_S)
            return rows
        with on_host():
            gathered = self.weight.data.index_select(0, host_ids.flatten()).view(shape)
        return self._device.upload(gathered)

    def add_gradient(self, host_ids: Tensor, rows_gradient: Tensor) -> None:
        """Take the gradient of what `rows_on_device` returned to the host."""
        if self._device.dry:
            self._count_host_time(rows_gradient, TRAINING_S)
            return
        downloaded = self._device.download(rows_gradient)
        with on_host():
            ids = host_ids.flatten()
            downloaded = downloaded.view(len(ids), -1)
            if self._padding_id is not None:  # As in nn.Embedding, which never trains that row.
                downloaded[ids == self._padding_id] = 0
            self.gradient = self.gradient or RowGradient(downloaded.shape[1])
            self.gradient.add(ids, downloaded)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _LookUpOnHost(self, self._device):
            return forward(*args, **kwargs)

    def _count_host_time(self, rows: Tensor, seconds_per_number: float) -> None:
        """Add to a dry run's clock the copy of these rows and the host's work on them, for which the GPU waits."""
        tracker = self._device.meter
        assert isinstance(tracker, DryTracker)
        tracker.seconds += rows.nbytes / self._device.hardware.link_bytes_per_s + seconds_per_number * rows.numel()


class _LookUpOnHost(TorchFunctionMode):
    """Sends `F.embedding` to a `HostTable`."""

    def __init__(self, table: HostTable, device: Device) -> None:
        super().__init__()
        self._table = table
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is not F.embedding:
            return func(*args, **kwargs or {})
        ids, weight = args[:2]
        return _LookUp.apply(weight, self._device.download(ids), self._table)


class _LookUp(torch.autograd.Function):
    """Takes the weight only so that autograd knows whether the rows need a gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, host_ids: Tensor, table: HostTable) -> Tensor:
        ctx.host_ids = host_ids
        ctx.table = table
        return table.rows_on_device(host_ids)

    @staticmethod
    def backward(ctx: Any, rows_gradient: Tensor) -> tuple[None, None, None]:  # type: ignore[override]
        ctx.table.add_gradient(ctx.host_ids, rows_gradient)
        return None, None, None
