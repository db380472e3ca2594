"""Weight files of either kind, safetensors or torch's, opened without reading their tensors."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.tensor_files import SLICE_BYTES, Spec, TensorFile, row_ranges, spec_bytes
from nbmem.memory.torch_compat import on_host

# A tensor that has not been read yet: its dtype and shape, and a function that reads it.
Stored = tuple[Spec, Callable[[], Tensor]]


@runtime_checkable
class SlicedReader(Protocol):
    """A function that reads one tensor, and can also give it in consecutive slices of rows, for `slices_of`."""

    def __call__(self) -> Tensor: ...

    def slices(self) -> Iterator[Tensor]: ...


@dataclass(frozen=True)
class TensorReader:
    """The `SlicedReader` of one tensor of a safetensors file."""

    file: TensorFile
    name: str

    def __call__(self) -> Tensor:
        return self.file.read(self.name)

    def slices(self) -> Iterator[Tensor]:
        return self.file.slices(self.name)


def is_safetensors(path: Path) -> bool:
    """Return whether the suffix or else the header says safetensors. Such files are also named .sft."""
    return path.suffix == ".safetensors" or _first_bytes(path)[8:] == b"{"


def open_weights(path: Path) -> dict[str, Stored]:
    """Return each tensor of a weight file by its name. In a torch file, the keys of nested dicts are joined by dots."""
    if is_safetensors(path):
        file = TensorFile(path)
        return {name: (spec, TensorReader(file, name)) for name, spec in file.specs.items()}
    is_zip = _first_bytes(path).startswith(b"PK")  # Only torch's newer format can be mapped.
    try:
        with on_host():
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which nbmem never unpickles. "
            "Save its state dict alone, or as safetensors."
        ) from None
    return {name: ((tensor.dtype, tensor.shape), tensor.detach) for name, tensor in _flatten(content, ())}


def slices_of(stored: Stored) -> Iterator[Tensor]:
    """Yield a tensor in consecutive slices of rows, each of about `SLICE_BYTES` at most. A small one comes whole.

    Only a tensor with a `SlicedReader` is also read that way. Any other is read and then cut.
    """
    spec, read = stored
    if isinstance(read, SlicedReader):
        yield from read.slices()
    elif spec_bytes(spec) <= SLICE_BYTES:
        yield read()
    else:
        whole = read()
        for rows in row_ranges(spec):
            yield whole[rows.start : rows.stop]


def have_same_values(first: Stored, second: Stored) -> bool:
    """Return whether two stored tensors are equal, in the coarser of their two dtypes."""
    (first_dtype, first_shape), (second_dtype, second_shape) = first[0], second[0]
    if tuple(first_shape) != tuple(second_shape):
        return False
    with on_host():
        if first_dtype == second_dtype:
            return all(map(torch.equal, slices_of(first), slices_of(second)))
        dtype = min(first_dtype, second_dtype, key=lambda one: one.itemsize)
        return torch.equal(first[1]().to(dtype), second[1]().to(dtype))


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(9)


def _flatten(content: Any, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield ".".join(keys), content
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from _flatten(value, [*keys, str(key)])
