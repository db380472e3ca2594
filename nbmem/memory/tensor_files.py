"""Safetensors files, one tensor at a time.

The library's own writer wants every tensor at once, and the pages that its reader maps count as resident memory.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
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
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(header_bytes, 10**8)))
            header.pop("__metadata__", None)
            self.specs: dict[str, Spec] = {name: (_DTYPES[at["dtype"]], at["shape"]) for name, at in header.items()}
            self._offsets = {name: 8 + header_bytes + at["data_offsets"][0] for name, at in header.items()}
            ends = [self._offsets[name] + spec_bytes(spec) for name, spec in self.specs.items()]
            if max(ends, default=0) > path.stat().st_size:
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged or incomplete. Copy it again, or delete it if downloaded.") from None

    def read(self, name: str) -> Tensor:
        dtype, shape = self.specs[name]
        tensor = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        with self.path.open("rb") as file:
            file.seek(self._offsets[name])
            file.readinto(_bytes_of(tensor))
        return tensor


def in_file_order(specs: Mapping[str, Spec]) -> list[str]:
    """Widest first, so that all are aligned."""
    return sorted(specs, key=lambda name: -specs[name][0].itemsize)


def write_tensors(path: Path, specs: Mapping[str, Spec], read: Callable[[str], Tensor], *, durable: bool = True) -> str:
    """Writes what `read` gives for each name, and returns the file's SHA-256."""
    names = in_file_order(specs)
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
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
            put(_bytes_of(read(name).to(specs[name][0]).reshape(tuple(specs[name][1]))))
        if durable:
            file.flush()
            os.fsync(file.fileno())
    return digest.hexdigest()
