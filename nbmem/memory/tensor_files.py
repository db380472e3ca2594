"""Safetensors files, read and written one tensor or one slice of rows at a time.

Host RAM is as scarce as GPU memory: with an 8 B model offloaded, less RAM is free than its embedding takes.
So files are read with `pread`, because mapped pages would count as resident memory. The writer is ours, because the
library's wants every tensor at once.
"""

import hashlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nbmem.errors import InputError
from nbmem.units import MIB

Spec = tuple[torch.dtype, Sequence[int]]

SLICE_BYTES = 32 * MIB  # The most of a large tensor that is in host RAM at once, where it is read in slices.
_ROW_GROUP = 64  # So that no slice ends inside a group of weights that share a scale.
_LENGTH_BYTES = 8  # A file begins with the length of its header.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def spec_bytes(spec: Spec) -> int:
    """Return the size of a tensor of this dtype and shape."""
    dtype, shape = spec
    return dtype.itemsize * math.prod(shape)


def row_ranges(spec: Spec) -> list[range]:
    """Cut a tensor's first dimension into ranges of about `SLICE_BYTES`, each a multiple of `_ROW_GROUP` rows."""
    dtype, (row_count, *row_shape) = spec
    group_bytes = _ROW_GROUP * spec_bytes((dtype, row_shape))
    rows_per_slice = _ROW_GROUP * max(1, SLICE_BYTES // group_bytes)
    return [range(start, min(start + rows_per_slice, row_count)) for start in range(0, row_count, rows_per_slice)]


class TensorFile:
    """A safetensors file. It stays open, and so keeps its room on the disk, for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.specs: dict[str, Spec] = {}
        try:
            self._file = safe_open(path, "pt", backend="pread")
            for name in self._file.offset_keys():
                stored = self._file.get_slice(name)
                self.specs[name] = _DTYPES[stored.get_dtype()], stored.get_shape()
        except (SafetensorError, KeyError):
            raise InputError(f"{path} is damaged or incomplete. Copy it again, or delete it if downloaded.") from None
        self.metadata: dict[str, str] = self._file.metadata() or {}

        # The library reads a whole tensor to give a slice of it, so slices are read from a descriptor of our own.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        # The library has checked that the tensors lie end to end, in this order, up to the end of the file.
        self._offsets: dict[str, int] = {}
        offset = os.fstat(self._descriptor).st_size
        for name in reversed(self.specs):
            offset -= spec_bytes(self.specs[name])
            self._offsets[name] = offset

    def read(self, name: str) -> Tensor:
        return self._file.get_tensor(name)

    def read_rows(self, name: str, rows: range) -> Tensor:
        """Read consecutive rows of a tensor, and no other part of it."""
        dtype, (_, *row_shape) = self.specs[name]
        row_bytes = spec_bytes((dtype, row_shape))
        content = bytearray(len(rows) * row_bytes)
        if os.preadv(self._descriptor, [content], self._offsets[name] + rows.start * row_bytes) != len(content):
            raise InputError(f"{self.path} was cut short while it was being read. Copy it again.")
        return torch.frombuffer(content, dtype=dtype).view(len(rows), *row_shape)

    def slices(self, name: str) -> Iterator[Tensor]:
        """Yield a tensor in consecutive slices of rows. One of up to `SLICE_BYTES` comes whole."""
        if spec_bytes(self.specs[name]) <= SLICE_BYTES:
            yield self.read(name)
            return
        for rows in row_ranges(self.specs[name]):
            yield self.read_rows(name, rows)


def in_file_order(specs: Mapping[str, Spec]) -> list[str]:
    """Return the names in the order in which they are written: the widest dtype first, so that all are aligned."""
    return sorted(specs, key=lambda name: -specs[name][0].itemsize)


def write_tensors(
    path: Path,
    specs: Mapping[str, Spec],
    read: Callable[[str], Tensor | Iterable[Tensor]],
    *,
    durable: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> str:
    """Write a safetensors file, and return its SHA-256.

    For each name, `read` gives the whole tensor or its consecutive slices. With `durable` the file is on the disk when
    this returns.
    """
    names = in_file_order(specs)
    digest = hashlib.sha256()
    with path.open("wb") as file:

        def put(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        put(_header(names, specs, metadata or {}))
        for name in names:
            if not spec_bytes(specs[name]):  # A marker, such as SDXL's v_pred, has only its name.
                continue
            end = file.tell() + spec_bytes(specs[name])
            content = read(name)
            for part in [content] if isinstance(content, Tensor) else content:
                put(_bytes_of(part.to(specs[name][0])))
                del part  # Or two would be in memory while the next one is read.
            del content
            if file.tell() != end:
                raise ValueError(f"{name} does not have the shape {tuple(specs[name][1])} that the header states.")
        if durable:
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()


def _header(names: Sequence[str], specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """Return the start of a file: the header's length, and the header, padded so that the tensors are aligned."""
    entries: dict[str, dict] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for name in names:
        dtype, shape = specs[name]
        end = start + spec_bytes(specs[name])
        entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data
