"""Safetensors files, one tensor at a time. The writer is ours, because the library's wants every tensor at once."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nbmem.errors import InputError

Spec = tuple[torch.dtype, Sequence[int]]

_DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "BOOL": torch.bool, "U8": torch.uint8},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def spec_bytes(spec: Spec) -> int:
    return spec[0].itemsize * math.prod(spec[1])


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


class TensorFile:
    """The file stays open, and so keeps its room on the disk, for as long as this lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = safe_open(path, "pt", backend="pread")  # Mapped pages would count as resident memory.
            stored = {name: self._file.get_slice(name) for name in self._file.offset_keys()}
            self.specs: dict[str, Spec] = {
                name: (_DTYPES[at.get_dtype()], at.get_shape()) for name, at in stored.items()
            }
        except (SafetensorError, KeyError):
            raise InputError(f"{path} is damaged or incomplete. Copy it again, or delete it if downloaded.") from None
        self.metadata: dict[str, str] = self._file.metadata() or {}

    def read(self, name: str) -> Tensor:
        return self._file.get_tensor(name)


def in_file_order(specs: Mapping[str, Spec]) -> list[str]:
    """Widest first, so that all are aligned."""
    return sorted(specs, key=lambda name: -specs[name][0].itemsize)


def write_tensors(
    path: Path,
    specs: Mapping[str, Spec],
    read: Callable[[str], Tensor],
    *,
    durable: bool = True,
    metadata: Mapping[str, str] | None = None,
) -> str:
    """Writes what `read` gives for each name, and returns the file's SHA-256."""
    names = in_file_order(specs)
    header: dict[str, dict] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        start, end = end, end + spec_bytes(specs[name])
        header[name] = {"dtype": _CODES[specs[name][0]], "shape": list(specs[name][1]), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    with path.open("wb") as file:

        def put(data: bytes | memoryview) -> None:
            digest.update(data)
            file.write(data)

        put(len(text).to_bytes(8, "little") + text)
        for name in names:
            if spec_bytes(specs[name]):  # A marker has only its name.
                put(_bytes_of(read(name).to(specs[name][0]).reshape(tuple(specs[name][1]))))
        if durable:
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()
