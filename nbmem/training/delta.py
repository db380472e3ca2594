"""A fine-tune as its change from the base model, at 4.5 bits a parameter.

It is a safetensors file. Each changed matrix is rows of 36 bytes: 64 nf4 codes, and their fp32 scale. Vectors and
integers are few, and stored as they are. The header has each matrix's dtype, and a digest of each tensor of the base.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.tensor_files import Spec, TensorFile, write_tensors
from nbmem.memory.torch_compat import bitsandbytes, on_host
from nbmem.models.model import Stored

FORMAT_VERSION, HEADER_KEY = 1, "nbmem_delta"
BLOCK, CODE_BYTES, SCALE_BYTES = 64, 32, 4
STEPS_TO_ONE = 2**12
CHUNK_ELEMENTS = 2**20  # An embedding can be gigabytes, and each step below makes an fp32 copy.


def is_delta(file: TensorFile) -> bool:
    return HEADER_KEY in file.metadata


def stored_specs(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Of these tensors' entries in a delta."""
    blocks = {name: -(-math.prod(spec[1]) // BLOCK) for name, spec in specs.items() if _is_matrix(spec)}
    return {**specs, **{name: (torch.uint8, (count, CODE_BYTES + SCALE_BYTES)) for name, count in blocks.items()}}


class Base:
    """The model that a change is from. `find` gives each of its tensors by name."""

    def __init__(self, model: str, names: Iterable[str], find: Callable[[str], Stored]) -> None:
        self._model, self._names, self._find = model, list(names), find

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        """Of all its tensors, because a base with other frozen weights is as wrong as any."""
        with on_host():
            return {name: _digest(self._find(name)[1]()) for name in self._names}

    def write_delta(
        self, file: Path, specs: Mapping[str, Spec], read: Callable[[str], Tensor], *, metadata: Mapping[str, str]
    ) -> str:
        """As `write_tensors`, of the tuned tensors."""
        dtypes = {name: str(spec[0]).removeprefix("torch.") for name, spec in specs.items() if _is_matrix(spec)}
        header = json.dumps({"version": FORMAT_VERSION, "dtypes": dtypes, "base": self._digests})

        def change(name: str) -> Tensor:
            if name not in dtypes:
                return read(name)
            pairs = zip(_chunks(read(name)), _chunks(self._find(name)[1]()), strict=True)
            return torch.cat([_quantize(after.float() - before.float()) for after, before in pairs])

        about = {**metadata, "model": Path(self._model).name, HEADER_KEY: header}
        return write_tensors(file, stored_specs(specs), change, metadata=about)

    def merged(self, file: TensorFile) -> dict[str, Stored]:
        """Each matrix of a delta, with the change added to the base's when it is read."""
        header = json.loads(file.metadata[HEADER_KEY])
        if header["version"] > FORMAT_VERSION:
            raise InputError(f"{file.path} was written by a newer nbmem. Upgrade nbmem to read it.")
        others = (name for name, digest in header["base"].items() if self._digests[name] != digest)
        if other := min(set(self._names) ^ header["base"].keys(), default=None) or next(others, None):
            raise InputError(
                f"{self._model} is not the base that {file.path.name} was trained from, which was "
                f"{file.metadata['model']}: they differ in {other}. Name that model, as it was then."
            )
        specs = {name: (getattr(torch, dtype), self._find(name)[0][1]) for name, dtype in header["dtypes"].items()}
        return {name: (spec, functools.partial(self._merge, file, name, spec[0])) for name, spec in specs.items()}

    def _merge(self, file: TensorFile, name: str, dtype: torch.dtype) -> Tensor:
        base, rows = self._find(name)[1](), file.read(name).split(CHUNK_ELEMENTS // BLOCK)
        merged = torch.empty(base.shape, dtype=dtype)
        for after, before, change in zip(_chunks(merged), _chunks(base), rows, strict=True):
            after.copy_(_dequantize(change)[: len(before)].add_(before))
        return merged


def _is_matrix(spec: Spec) -> bool:
    return spec[0].is_floating_point and len(spec[1]) > 1


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).split(CHUNK_ELEMENTS)


def _digest(tensor: Tensor) -> str:
    """Of its values, so that a copy of the base in a wider dtype is the same base."""
    digest = hashlib.sha256()
    for chunk in _chunks(tensor):
        digest.update(chunk.float().numpy().data)
    return digest.hexdigest()[:16]


@functools.cache
def _nearest_codes() -> Tensor:
    """For each of so many even steps from -1 to 1. Looking codes up is three times as fast as bitsandbytes."""
    levels = bitsandbytes().get_4bit_type("nf4", device="cpu")
    return (torch.linspace(-1, 1, 2 * STEPS_TO_ONE + 1)[:, None] - levels).abs().argmin(1).byte()


def _quantize(change: Tensor) -> Tensor:
    blocks = F.pad(change, (0, -len(change) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    steps = blocks.div(scales).nan_to_num_(0.0).mul_(STEPS_TO_ONE).add_(STEPS_TO_ONE + 0.5).int()
    high, low = _nearest_codes().index_select(0, steps.flatten()).view(-1, CODE_BYTES, 2).unbind(2)
    return torch.cat([high * 16 + low, scales.view(torch.uint8)], 1)


def _dequantize(rows: Tensor) -> Tensor:
    codes, scales = (part.flatten().clone() for part in rows.split([CODE_BYTES, SCALE_BYTES], 1))
    shape = torch.Size([len(rows), BLOCK])
    state = bitsandbytes().QuantState(
        scales.view(torch.float32), shape, blocksize=BLOCK, quant_type="nf4", dtype=torch.float32
    )
    return bitsandbytes().dequantize_4bit(codes[:, None], state).flatten()
