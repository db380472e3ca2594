"""A network as the one file that people pass around, in its authors' layout: other names, and some projections fused.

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
    from torch import Tensor

    from nbmem.models.exporter import ExportedWeights
    from nbmem.models.model import Stored

Value = TypeVar("Value")
_SAME_SUFFIXES = {"scale": "weight", "scale_weight": "weight_scale"}  # As different versions of ComfyUI write them.


def tensors_in(file: Path) -> dict[str, tuple[str, list[int]] | None]:
    """Each tensor's name, with its type and shape where the file has a header. Empty for a file of another kind.

    Of a torch file these are all the strings in its pickle, which is parsed and never run.
    """
    try:
        with file.open("rb") as stream:
            start = stream.read(9)
        if start.endswith(b"{"):
            with safe_open(file, "numpy") as tensors:
                slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118  It is no dict.
                return {name: (one.get_dtype(), one.get_shape()) for name, one in slices.items()}
        if not start.startswith(b"PK"):
            return {}
        with zipfile.ZipFile(file) as archive:
            pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        return {text: None for one in pickles for _, text, _ in pickletools.genops(one) if isinstance(text, str)}
    except (SafetensorError, zipfile.BadZipFile, ValueError):
        raise InputError(f"{file} is damaged or incomplete. Download or copy it again.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Check it, or name another model.") from None


def has_encoders(file: Path) -> bool:
    """As ComfyUI's all-in-one checkpoints have."""
    return any(name.startswith(("text_encoders.", "vae.")) for name in tensors_in(file))


def in_blocks(original: str, own: str, layers: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """For `Layout.layers`: the layers of one block, for every block in a list with these two names."""
    return {f"{original}.N.{layer}": [f"{own}.N.{part}" for part in parts] for layer, parts in layers.items()}


@dataclass(frozen=True, kw_only=True)
class Layout:
    layers: Mapping[str, Sequence[str]]  # Each original layer, and diffusers' whose rows make it up. N counts blocks.
    anchor: str  # A layer that every such network has. What stands before it in a file is the prefix of all.
    swapped: tuple[str, ...] = ()  # Layers whose halves are in the other order: shift and scale, for scale and shift.
    scales: tuple[str, ...] = ()  # The endings of norms whose `weight` is called `scale`.

    def network_in(self, file: Path, tensors: Mapping[str, Value]) -> dict[str, Value]:
        """The network's among a file's tensors, without their prefix. They may be under diffusers' names."""
        anchors = f"{self.anchor}.weight", f"{self.layers[self.anchor][0]}.weight"
        prefixes = sorted({name.removesuffix(end) for name in tensors for end in anchors if name.endswith(end)})
        if len(prefixes) > 1:
            raise InputError(f"{file} holds several networks ({', '.join(prefixes)}). Save one of them on its own.")
        prefix = "".join(prefixes)
        inside = {name.removeprefix(prefix).rpartition("."): name for name in tensors if name.startswith(prefix)}
        return {layer + dot + _SAME_SUFFIXES.get(end, end): tensors[name] for (layer, dot, end), name in inside.items()}

    def pieces(self, names: Collection[str]) -> dict[str, list[str]]:
        """For a network with these tensors: each original one, and those that make it up. The rest keep their names."""
        numbers = dict.fromkeys(re.findall(r"\.\d+\.", " ".join(names)))
        every = {
            f"{original}{end}".replace(".N.", number): [f"{part}{end}".replace(".N.", number) for part in parts]
            for number in numbers
            for original, parts in self.layers.items()
            for end in (".weight", ".bias", "")
        }
        found = {original: parts for original, parts in every.items() if parts[0] in names}
        listed = {part for parts in found.values() for part in parts}
        return found | {name: [name] for name in names if name not in listed}

    def convert(self, file: Path, stored: dict[str, "Stored"], shapes: Mapping[str, Any]) -> dict[str, "Stored"]:
        """For `NetworkSpec.convert`. Nothing is read until a tensor is asked for, and fp8 then becomes bf16."""
        import torch

        stored = self.network_in(file, stored)
        converted: dict[str, Stored] = {}

        def read(key: str, dtype: torch.dtype, rows: list[int], index: int) -> "Tensor":
            tensor = stored[key][1]()
            if scale := stored.get(f"{key}_scale"):
                tensor = tensor.float().mul_(scale[1]())
            # A copy, so that a piece does not keep the whole fused matrix in memory.
            return self._swap(key, tensor.to(dtype)).split(rows)[index].clone()

        is_original = f"{self.anchor}.weight" in stored
        for key, names in (self.pieces(shapes) if is_original else {name: [name] for name in shapes}).items():
            if key not in stored:
                continue
            (dtype, shape), rows = stored[key][0], [shapes[name][0] for name in names]
            if not dtype.is_floating_point or tuple(shape) != (sum(rows), *shapes[names[0]][1:]):
                raise InputError(
                    f"{key} in {file} is {dtype} of the shape {tuple(shape)}, which this model cannot take. "
                    "Use a file of the plain model, in fp8 or wider."
                )
            dtype = torch.bfloat16 if dtype.itemsize == 1 else dtype
            for index, name in enumerate(names):
                converted[name] = (dtype, shapes[name]), functools.partial(read, key, dtype, rows, index)
        return converted

    def write(self, file: Path, weights: "ExportedWeights", fp8: bool) -> None:
        """With `fp8`, matrices are rounded to 8 bits. Biases and norms, which weigh nothing, are left as they are."""
        import torch

        from nbmem.memory.tensor_files import write_tensors

        pieces, narrow = {}, torch.float8_e4m3fn
        for key, names in self.pieces(weights.names).items():
            layer = key.removesuffix(".weight")
            pieces[f"{layer}.scale" if layer.endswith(self.scales) else key] = names

        def spec(key: str) -> tuple[torch.dtype, tuple[int, ...]]:
            dtypes, shapes = zip(*map(weights.spec, pieces[key]), strict=True)
            dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.float32
            is_matrix = len(shapes[0]) == 2 and key.endswith(".weight")
            return narrow if fp8 and is_matrix else dtype, (sum(shape[0] for shape in shapes), *shapes[0][1:])

        def read(key: str) -> "Tensor":
            tensor, dtype = self._swap(key, torch.cat([weights.read(name) for name in pieces[key]])), spec(key)[0]
            limit = torch.finfo(narrow).max  # Beyond it the cast gives NaN.
            return (tensor.clamp(-limit, limit) if dtype == narrow else tensor).to(dtype)

        write_tensors(file, {key: spec(key) for key in pieces}, read)

    def _swap(self, key: str, tensor: "Tensor") -> "Tensor":
        return tensor.roll(len(tensor) // 2, dims=0) if key.startswith(self.swapped) else tensor
