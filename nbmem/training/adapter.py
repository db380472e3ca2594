"""A LoRA adapter in memory: taken from a checkpoint or extracted from a full fine-tune, and merged into a base.

`adapter_files.py` reads and writes the files that other libraries load.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.memory.tensor_files import TensorFile
from nbmem.seeds import seed_for
from nbmem.techniques import lora
from nbmem.techniques.lora import DOWN, ROWS, UP

# The oversampling and the iterations of the randomized SVD. An exact SVD takes minutes for a large layer.
_SPARE_DIRECTIONS = 16
_POWER_ITERATIONS = 4
# How many of fp32's lowest bits each 16-bit type lacks.
_DROPPED_BITS = {torch.float16: 13, torch.bfloat16: 16}
_ROUNDED_AT_ONCE = 2**20  # In elements. It bounds the memory that the noise takes.


class Factors(NamedTuple):
    """The change of one linear layer is `up @ down`, times the adapter's scale."""

    down: Tensor  # A: rank by inputs.
    up: Tensor  # B: outputs by rank.


class Rows(NamedTuple):
    """Rows of an embedding or a head that were trained, and that replace the base's."""

    indices: list[int]
    values: Tensor


@dataclass(frozen=True)
class Adapter:
    """The low-rank factors of each adapted layer, and any trained rows of embeddings."""

    factors: dict[str, Factors]  # By the layer's name.
    scale: float  # alpha / rank.
    rows: dict[str, Rows] = field(default_factory=dict)  # By the layer's name.

    @classmethod
    def of_checkpoint(
        cls, files: Sequence[Path], scale: float, model: nn.Module, read_base: Callable[[str], Tensor]
    ) -> Self:
        """Read the adapter in a LoRA run's checkpoint. Where two of the files hold a tensor, the later one counts."""
        file_of = {name: file for file in map(TensorFile, files) for name in file.specs}

        def read(name: str) -> Tensor:
            return file_of[name].read(name)

        factors, rows = {}, {}
        for name in file_of:
            layer, _, kind = name.rpartition(".")
            if kind == DOWN:
                factors[layer] = Factors(read(name), read(f"{layer}.{UP}"))
            elif kind == ROWS:
                indices = lora.adapted_rows(model.get_submodule(layer))
                if len(indices) != len(read(name)):
                    raise InputError(
                        f"{files[0]} holds trained rows of {layer}, and only its run knows of which tokens. "
                        "Use `nbmem export` on that run, or merge the adapter in its lora/ folder."
                    )
                rows[layer] = Rows(indices, read_base(f"{layer}.weight")[indices].float() + read(name))
        return cls(factors, scale, rows)

    @classmethod
    def nearest(cls, change_of: Callable[[str], Tensor], layers: Iterable[str], rank: int) -> Self:
        """Return the adapter that is nearest, by least squares, to each layer's change (outputs by inputs).

        That is the change's truncated SVD. A and B each get the square root of the singular values.
        """
        factors = {}
        for layer in layers:
            change = change_of(layer)
            directions = min(rank + _SPARE_DIRECTIONS, *change.shape)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                left, singular_values, right = torch.svd_lowrank(change, directions, _POWER_ITERATIONS)
            # A negative padding cuts off the spare directions. A positive one fills up a layer that is narrower than
            # the rank, because loaders expect one rank throughout.
            padding = 0, rank - directions
            down = nn.functional.pad(right * singular_values.sqrt(), padding)
            up = nn.functional.pad(left * singular_values.sqrt(), padding)
            factors[layer] = Factors(down.T.contiguous(), up.contiguous())
        return cls(factors, 1.0)

    @property
    def rank(self) -> int:
        return max(len(factors.down) for factors in self.factors.values())

    def check_fits(self, model: nn.Module, model_name: str) -> None:
        """Raise unless the model has each of the adapter's layers, in the adapter's size."""
        layers = dict(model.named_modules())
        for name, (down, up) in self.factors.items():
            is_linear = name in layers and lora.is_linear(layers[name])
            if not is_linear or down.ndim != 2 or lora.features(layers[name]) != (down.shape[1], len(up)):
                raise InputError(f"{model_name} has no linear layer {name} of the adapter's size. Name its base model.")
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        for name, (indices, values) in self.rows.items():
            shape = shapes.get(f"{name}.weight")
            if not shape or values.shape != (len(indices), *shape[1:]) or not set(indices) <= set(range(shape[0])):
                raise InputError(f"{model_name} has no layer {name} with the adapter's rows. Name its base model.")

    def merged(self, name: str, weight: Tensor, model: nn.Module) -> Tensor:
        """Return one of the model's tensors with the adapter merged in, in the tensor's own dtype."""
        layer, _, kind = name.rpartition(".")
        if kind == "weight" and layer in self.factors:
            down, up = (factor.float() for factor in self.factors[layer])
            left, right = (down.T, up.T) if lora.is_transposed(model.get_submodule(layer)) else (up, down)
            exact = torch.addmm(weight.float(), left, right, alpha=self.scale)
            weight = round_stochastically(exact, weight.dtype, seed_for(name))
        if kind == "weight" and layer in self.rows:
            indices, values = self.rows[layer]
            rounded = round_stochastically(values.to(torch.float32, copy=True), weight.dtype, seed_for(name))
            weight = weight.index_copy(0, torch.tensor(indices), rounded)
        return weight

    def write_as_checkpoint(self, file: Path) -> None:
        """Write the factors as a LoRA run's checkpoint holds them, for an alpha that equals the rank."""
        save_file(named_factors(self.factors, "{layer}." + DOWN, "{layer}." + UP, self.scale), file)


def named_factors(factors: Mapping[str, Factors], down_key: str, up_key: str, scale: float) -> dict[str, Tensor]:
    """Return each layer's A and B under these keys, in which `{layer}` stands for its name. B is scaled."""
    tensors = {}
    for layer, (down, up) in factors.items():
        tensors[down_key.format(layer=layer)] = down
        tensors[up_key.format(layer=layer)] = up * scale
    return tensors


def round_stochastically(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round fp32 values to 16 bits, each up or down at random so that it is right on average. It overwrites `exact`.

    Much of an adapter's change is under half a step of bf16, and rounding to nearest would put those weights back on
    the base's values. Here noise is added to the bits that are about to be dropped, so a weight that lies a tenth of a
    step above a value goes up one time in ten. One that needs no rounding stays as it is.
    """
    if dtype not in _DROPPED_BITS:
        return exact.to(dtype)
    step = 2 ** _DROPPED_BITS[dtype]
    generator = torch.Generator().manual_seed(seed)
    exact = exact.contiguous().clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    for bits in exact.view(-1).view(torch.int32).split(_ROUNDED_AT_ONCE):
        bits.add_(torch.randint(step, bits.shape, generator=generator, dtype=torch.int32))
        bits.bitwise_and_(-step)
    return exact.to(dtype)
