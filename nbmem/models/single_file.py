"""Reads and writes single-file checkpoints, as ComfyUI loads them, in the layout of the model's original code.

Such a file differs from diffusers' layout in three ways: its layers have other names, some that diffusers keeps apart
(such as q, k and v) are one fused matrix, and a few have their two halves in the other order. A family describes that
once, as a `Layout`, which then converts in both directions, one tensor at a time.

A file is recognised without torch, which is imported only to read or write its tensors.
"""

import functools
import pickletools
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from safetensors import SafetensorError, safe_open

from nbmem.errors import InputError

if TYPE_CHECKING:
    import torch

    from nbmem.memory.tensor_files import Spec
    from nbmem.memory.weight_files import Stored
    from nbmem.models.exporter import ExportedWeights

Value = TypeVar("Value")
Header = tuple[str, list[int]]  # A tensor's dtype, as safetensors spells it, and its shape.

# Versions of ComfyUI end the same tensors' names differently. Each is read as the ending on the right.
_ENDINGS = {"scale": "weight", "scale_weight": "weight_scale"}


def tensors_in(file: Path) -> dict[str, Header | None]:
    """Return each tensor's name, with its dtype and shape where the file has a header. Empty for any other file.

    For a torch file, the names are all the strings in its pickle, which is parsed and never run.
    """
    try:
        with file.open("rb") as stream:
            start = stream.read(9)
        if start.endswith(b"{"):  # The length of a safetensors header, and its first character.
            return dict(_safetensors_headers(file))
        if start.startswith(b"PK"):
            return dict.fromkeys(_pickled_strings(file))
        return {}
    except (SafetensorError, zipfile.BadZipFile, ValueError):
        raise InputError(f"{file} is damaged or incomplete. Download or copy it again.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Check it, or name another model.") from None


def _safetensors_headers(file: Path) -> dict[str, Header]:
    with safe_open(file, "numpy") as tensors:
        slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118  It is no dict.
        return {name: (one.get_dtype(), one.get_shape()) for name, one in slices.items()}


def _pickled_strings(file: Path) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    arguments = (argument for pickle in pickles for _, argument, _ in pickletools.genops(pickle))
    return [argument for argument in arguments if isinstance(argument, str)]


def in_blocks(original: str, own: str, layers: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Turn the layers of one block into entries of `Layout.layers` that match every block of a ModuleList.

    The ModuleList is called `original` in the file, and `own` in diffusers.
    """
    return {f"{original}.N.{layer}": [f"{own}.N.{part}" for part in parts] for layer, parts in layers.items()}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How the names and matrices of a family's original layout correspond to diffusers'."""

    # Each original layer, with the layers of diffusers whose rows make it up, in order. N stands for a block's number.
    layers: Mapping[str, Sequence[str]]
    # A layer that every such network has. Whatever stands before it in a file is the prefix of all the names.
    anchor: str
    # The layers whose halves are in the other order: shift and scale, where diffusers has scale and shift.
    swapped: tuple[str, ...] = ()
    # The endings of the norms whose `weight` is called `scale`.
    scales: tuple[str, ...] = ()

    def network_in(self, file: Path, tensors: Mapping[str, Value]) -> dict[str, Value]:
        """Pick the network's tensors out of a file's, and drop their prefix. They may be under diffusers' names."""
        anchors = f"{self.anchor}.weight", f"{self.layers[self.anchor][0]}.weight"
        prefixes = sorted({name.removesuffix(end) for name in tensors for end in anchors if name.endswith(end)})
        if len(prefixes) > 1:
            raise InputError(f"{file} holds several networks ({', '.join(prefixes)}). Save one of them on its own.")
        prefix = prefixes[0] if prefixes else ""
        network = {}
        for name, value in tensors.items():
            if name.startswith(prefix):
                layer, dot, ending = name.removeprefix(prefix).rpartition(".")
                network[layer + dot + _ENDINGS.get(ending, ending)] = value
        return network

    def pieces(self, names: Collection[str]) -> dict[str, list[str]]:
        """Map each original tensor to the diffusers tensors in it. A tensor that `layers` lacks maps to itself."""
        block_numbers = dict.fromkeys(re.findall(r"\.\d+\.", " ".join(names)))
        groups = {}
        for number in block_numbers:
            for original, parts in self.layers.items():
                for ending in (".weight", ".bias", ""):
                    group = [f"{part}{ending}".replace(".N.", number) for part in parts]
                    if group[0] in names:
                        groups[f"{original}{ending}".replace(".N.", number)] = group
        grouped = {name for group in groups.values() for name in group}
        return groups | {name: [name] for name in names if name not in grouped}

    def convert(self, file: Path, stored: dict[str, "Stored"], shapes: Mapping[str, Any]) -> dict[str, "Stored"]:
        """Return a file's tensors as diffusers has them, for `NetworkSpec.convert`.

        Nothing is read until a tensor is asked for. fp8 then becomes bf16.
        """
        import torch

        stored = self.network_in(file, stored)
        is_original = f"{self.anchor}.weight" in stored
        groups = self.pieces(shapes) if is_original else {name: [name] for name in shapes}
        converted: dict[str, Stored] = {}
        for key, names in groups.items():
            if key not in stored:
                continue
            (dtype, shape), _ = stored[key]
            row_counts = [shapes[name][0] for name in names]
            fused_shape = (sum(row_counts), *shapes[names[0]][1:])
            if not dtype.is_floating_point or tuple(shape) != fused_shape:
                raise InputError(
                    f"{key} in {file} is {dtype} of the shape {tuple(shape)}, which this model cannot take. "
                    "Use a file of the plain model, in fp8 or wider."
                )
            if dtype.itemsize == 1:
                dtype = torch.bfloat16
            for index, name in enumerate(names):
                read = functools.partial(self._read_piece, stored, key, dtype, row_counts, index)
                converted[name] = (dtype, shapes[name]), read
        return converted

    def write(self, file: Path, weights: "ExportedWeights", fp8: bool) -> None:
        """Write the network in the original layout. With `fp8`, only its weight matrices are stored in 8 bits."""
        import torch

        from nbmem.memory.tensor_files import write_tensors

        groups = {}
        for key, names in self.pieces(weights.names).items():
            layer = key.removesuffix(".weight")
            groups[f"{layer}.scale" if layer.endswith(self.scales) else key] = names

        def spec(key: str) -> "Spec":
            dtypes, shapes = zip(*map(weights.spec, groups[key]), strict=True)
            fused_shape = (sum(shape[0] for shape in shapes), *shapes[0][1:])
            if fp8 and len(fused_shape) == 2 and key.endswith(".weight"):
                return torch.float8_e4m3fn, fused_shape
            # Trained and frozen pieces may differ in their dtype, and only fp32 holds both fp16 and bf16.
            return dtypes[0] if len(set(dtypes)) == 1 else torch.float32, fused_shape

        def read(key: str) -> "torch.Tensor":
            fused = self._swap_halves(key, torch.cat([weights.read(name) for name in groups[key]]))
            dtype, _ = spec(key)
            if dtype == torch.float8_e4m3fn:
                limit = torch.finfo(dtype).max  # Beyond it the cast gives NaN.
                fused = fused.clamp(-limit, limit)
            return fused.to(dtype)

        write_tensors(file, {key: spec(key) for key in groups}, read)

    def _read_piece(
        self, stored: Mapping[str, "Stored"], key: str, dtype: "torch.dtype", row_counts: list[int], index: int
    ) -> "torch.Tensor":
        """Read a fused tensor, and return the piece of it at `index`."""
        _, read = stored[key]
        fused = read()
        if f"{key}_scale" in stored:  # A scaled fp8 file has a factor for each matrix.
            _, read_scale = stored[f"{key}_scale"]
            fused = fused.float().mul_(read_scale())
        piece = self._swap_halves(key, fused.to(dtype)).split(row_counts)[index]
        return piece.clone()  # So that the piece does not keep the whole fused matrix in memory.

    def _swap_halves(self, key: str, tensor: "torch.Tensor") -> "torch.Tensor":
        return tensor.roll(len(tensor) // 2, dims=0) if key.startswith(self.swapped) else tensor
