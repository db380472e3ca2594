"""A model part of the way from its base to what was trained: the base plus a share of the change, tensor by tensor.

A fine-tune often learns its task with part of its change, and forgets with the rest. Scaling the change back is known
as weight interpolation, or WiSE-FT.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import Stored
from nbmem.recipe import Recipe
from nbmem.seeds import seed_for
from nbmem.training.adapter import Adapter, Factors, Rows, round_stochastically
from nbmem.training.weights import Weights


def check_strength(strength: float, recipe: Recipe) -> None:
    """Raise if a run has no base for a strength to be measured from."""
    if strength != 1 and recipe.random_weights:
        raise InputError(
            "This model was trained from random weights, so it has no base to go back towards. Remove `strength`.",
            setting="strength",
        )


@dataclass(frozen=True)
class Blend:
    """The tensors of `trained`, each at `strength` of its distance from the base's, in its own dtype."""

    trained: Weights
    base: Weights
    strength: float

    def slices(self, name: str) -> Iterator[Tensor]:
        """Yield a tensor in consecutive slices of rows."""
        pairs = _side_by_side(self.trained.slices(name), self.base.slices(name))
        for index, (after, before) in enumerate(pairs):
            if not after.is_floating_point():  # A count, such as of the batches that a norm has seen.
                yield after
                continue
            with on_host():
                exact = torch.lerp(before.float(), after.float(), self.strength)
                # Much of the change is a single step of 16 bits, of which rounding to nearest keeps all or nothing.
                rounded = round_stochastically(exact, after.dtype, seed_for(name, index))
            yield rounded

    def stored(self, name: str) -> Stored:
        """Return a tensor as if it were in a file, from which it can be read whole or in slices."""
        return self.trained.spec(name), _BlendReader(self, name)

    def read(self, name: str) -> Tensor:
        """Return a whole tensor. Beside it, only one slice is in memory."""
        dtype, shape = self.trained.spec(name)
        with on_host():
            whole = torch.empty(tuple(shape), dtype=dtype)
            start = 0
            for rows in self.slices(name):
                whole.view(-1)[start : start + rows.numel()] = rows.reshape(-1)
                start += rows.numel()
        return whole


@dataclass(frozen=True)
class _BlendReader:
    """The `SlicedReader` of one tensor of a blend."""

    blend: Blend
    name: str

    def __call__(self) -> Tensor:
        return self.blend.read(self.name)

    def slices(self) -> Iterator[Tensor]:
        return self.blend.slices(self.name)


def adapter_at(strength: float, adapter: Adapter, base: Weights | None) -> Adapter:
    """Return the adapter that makes a share of this one's change. Only one with trained rows needs the `base`."""
    factors = {layer: Factors(down, up.float() * strength) for layer, (down, up) in adapter.factors.items()}
    rows = {}
    for layer, (indices, values) in adapter.rows.items():
        assert base
        before = base.read(f"{layer}.weight")[indices]
        rows[layer] = Rows(indices, torch.lerp(before.float(), values.float(), strength))
    return replace(adapter, factors=factors, rows=rows)


def _side_by_side(slices: Iterator[Tensor], others: Iterator[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each slice with the same part of another tensor, which is cut elsewhere if its dtype has another size."""
    held = torch.empty(0, device="cpu")
    for rows in slices:
        with on_host():
            while len(held) < rows.numel():
                held = torch.cat([held, next(others).reshape(-1).float()])
            same_rows, held = held[: rows.numel()].view(rows.shape), held[rows.numel() :]
        yield rows, same_rows
