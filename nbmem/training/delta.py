"""A fine-tune as its change from the base model, at 4.5 bits a parameter.

The problem: a free Drive cannot hold two checkpoints of a large model, but the base can always be downloaded again.

The method: the change is much smaller than the weights, so 4 bits lose little of the fine-tune. A delta is a
safetensors file. Each changed matrix is cut into blocks of 64 values, and each block is a row of 36 bytes: 64 nf4
codes, the first of each pair in the high bits, and then the block's largest magnitude as a little-endian fp32. Vectors
and integers are few, and are stored as they are.

The invariant: a delta is only ever added to the base that it was taken from. Its header has a digest of each of that
base's tensors, and the dtype of each changed matrix.
"""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.patches import bitsandbytes
from nbmem.memory.tensor_files import Spec, TensorFile, write_tensors
from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import Stored, slices_of
from nbmem.runs.base_pin import BasePin

FORMAT_VERSION = 1
HEADER_KEY = "nbmem_delta"
BLOCK = 64  # The values that share one scale.
CODE_BYTES = BLOCK // 2
SCALE_BYTES = 4
CHUNK_ELEMENTS = 2**20  # An embedding can be gigabytes, and each step below makes an fp32 copy.
_TABLE_STEPS = 2**12  # The entries between 0 and 1 in the lookup table of `_nearest_codes`.


def is_delta(file: TensorFile) -> bool:
    """Return whether a safetensors file is a delta."""
    return HEADER_KEY in file.metadata


def stored_specs(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Return the dtypes and shapes that these tensors have inside a delta."""
    stored = dict(specs)
    for name, (dtype, shape) in specs.items():
        if _is_matrix((dtype, shape)):
            block_count = (math.prod(shape) + BLOCK - 1) // BLOCK
            stored[name] = torch.uint8, (block_count, CODE_BYTES + SCALE_BYTES)
    return stored


class Base:
    """The model that a change is taken from or added to. `find` gives each of its tensors by name."""

    def __init__(self, model_name: str, names: Iterable[str], find: Callable[[str], Stored]) -> None:
        self._model_name = model_name
        self._names = list(names)
        self._find = find

    def write_delta(
        self, file: Path, specs: Mapping[str, Spec], read: Callable[[str], Tensor], *, metadata: Mapping[str, str]
    ) -> str:
        """Write the fine-tuned tensors that `read` gives, on any device, as a delta. Return the file's SHA-256."""
        dtypes = {name: str(spec[0]).removeprefix("torch.") for name, spec in specs.items() if _is_matrix(spec)}
        header = json.dumps({"version": FORMAT_VERSION, "dtypes": dtypes, "base": self._digests})

        def content(name: str) -> Iterator[Tensor]:
            tuned = read(name)
            if name not in dtypes:
                yield tuned.cpu()
                return
            start = 0
            for rows in slices_of(self._find(name)):  # Each but the last is a whole number of blocks.
                tuned_rows = tuned[start : start + len(rows)].cpu()
                start += len(rows)
                for after, before in zip(_chunks(tuned_rows), _chunks(rows), strict=True):
                    yield _quantize(after.float() - before.float())

        metadata = {**metadata, "model": Path(self._model_name).name, HEADER_KEY: header}
        return write_tensors(file, stored_specs(specs), content, metadata=metadata)

    def merged(self, file: TensorFile) -> dict[str, Stored]:
        """Return each matrix of a delta as the fine-tuned one: the change is added to the base's when it is read."""
        header = json.loads(file.metadata[HEADER_KEY])
        if header["version"] > FORMAT_VERSION:
            raise InputError(f"{file.path} was written by a newer nbmem. Upgrade nbmem to read it.")
        difference = self._first_difference(header["base"])
        if difference:
            trained_from = BasePin.from_header(file.metadata).title or file.metadata["model"]
            raise InputError(
                f"{self._model_name} is not the base that {file.path.name} was trained from, which was {trained_from}: "
                f"they differ in {difference}. Set `model` to that model as it was then. On the Hub, "
                "OWNER/NAME@REVISION names an earlier commit.",
                setting="model",
            )
        merged: dict[str, Stored] = {}
        for name, dtype_name in header["dtypes"].items():
            dtype = getattr(torch, dtype_name)
            base = self._find(name)
            (_, shape), _ = base
            merged[name] = (dtype, shape), _Merged(base, file, name, dtype)
        return merged

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        """A digest of every tensor, because a base with other frozen weights is as wrong as any."""
        with on_host():
            return {name: _digest(self._find(name)) for name in self._names}

    def _first_difference(self, digests: Mapping[str, str]) -> str | None:
        """Return the name of a tensor in which this base differs from the one that has these digests."""
        unshared = set(self._names) ^ digests.keys()
        if unshared:
            return min(unshared)
        return next((name for name, digest in digests.items() if self._digests[name] != digest), None)


@dataclass(frozen=True)
class _Merged:
    """Reads one fine-tuned matrix, whole or in slices: the base's, plus its change in a delta."""

    base: Stored
    delta: TensorFile
    name: str
    dtype: torch.dtype

    def __call__(self) -> Tensor:
        (_, shape), _ = self.base
        whole = torch.empty(tuple(shape), dtype=self.dtype)
        start = 0
        for rows in self.slices():
            whole[start : start + len(rows)] = rows
            start += len(rows)
        return whole

    def slices(self) -> Iterator[Tensor]:
        blocks = range(0)
        for rows in slices_of(self.base):  # Each but the last is a whole number of blocks.
            blocks = range(blocks.stop, blocks.stop + math.ceil(rows.numel() / BLOCK))
            changes = self.delta.read_rows(self.name, blocks).split(CHUNK_ELEMENTS // BLOCK)
            merged = torch.empty(rows.shape, dtype=self.dtype)
            for after, before, change in zip(_chunks(merged), _chunks(rows), changes, strict=True):
                after.copy_(_dequantize(change)[: len(before)].add_(before))
            yield merged


def _is_matrix(spec: Spec) -> bool:
    dtype, shape = spec
    return dtype.is_floating_point and len(shape) > 1


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).split(CHUNK_ELEMENTS)


def _digest(stored: Stored) -> str:
    """Digest a tensor's values as fp32, so that a copy of the base in a wider dtype is the same base."""
    digest = hashlib.sha256()
    for rows in slices_of(stored):
        for chunk in _chunks(rows):
            digest.update(chunk.float().numpy().data)
    return digest.hexdigest()[:16]


@functools.cache
def _nearest_codes() -> Tensor:
    """Return the nf4 code that is nearest to each of many even steps from -1 to 1.

    Looking codes up in this table is three times as fast on a CPU as bitsandbytes' own quantizer.
    """
    levels = bitsandbytes().get_4bit_type("nf4", device="cpu")
    steps = torch.linspace(-1, 1, 2 * _TABLE_STEPS + 1)
    return (steps[:, None] - levels).abs().argmin(1).byte()


def _quantize(change: Tensor) -> Tensor:
    """Turn a flat fp32 change into rows of codes and a scale. The last block is filled up with zeros."""
    blocks = F.pad(change, (0, -len(change) % BLOCK)).view(-1, BLOCK)
    scales = blocks.abs().amax(1, keepdim=True)
    normalized = blocks.div(scales).nan_to_num_(0.0)  # A block that has not changed gives 0 / 0.
    # From -1...1 to the table's indices. Adding a half makes the cut to an integer round to nearest.
    indices = normalized.mul_(_TABLE_STEPS).add_(_TABLE_STEPS + 0.5).int()
    high, low = _nearest_codes().index_select(0, indices.flatten()).view(-1, CODE_BYTES, 2).unbind(2)
    return torch.cat([high * 16 + low, scales.view(torch.uint8)], 1)


def _dequantize(rows: Tensor) -> Tensor:
    """Turn rows of codes and a scale back into a flat fp32 change."""
    codes = rows[:, :CODE_BYTES].flatten().clone()
    scales = rows[:, CODE_BYTES:].flatten().clone().view(torch.float32)
    shape = torch.Size([len(rows), BLOCK])
    state = bitsandbytes().QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=torch.float32)
    return bitsandbytes().dequantize_4bit(codes[:, None], state).flatten()
