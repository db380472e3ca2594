"""Networks built without data, and the weights that fill them one tensor at a time.

A model is never whole in host RAM. `build_empty` makes its modules with parameters on `meta`, and `Weights` then
answers for each tensor by name, from the first of these that has it: the checkpoint, the base model's files, the
module's own buffers, and with `random_weights` a seeded draw. The base's files are not opened, or downloaded, until a
tensor is asked for that the checkpoint lacks.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from nbmem.errors import InputError
from nbmem.memory.tensor_files import Spec, TensorFile
from nbmem.memory.torch_compat import on_host
from nbmem.memory.weight_files import Stored, have_same_values, is_safetensors, open_weights, slices_of
from nbmem.models.model import NetworkSpec
from nbmem.recipe import Recipe
from nbmem.seeds import seed_for
from nbmem.techniques.lora import DOWN, ROWS, UP
from nbmem.training.delta import Base, is_delta


def build_empty(network: NetworkSpec) -> nn.Module:
    """Build a network with its parameters on `meta`. Buffers are real, because weight files do not hold them all."""

    def move_to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta:
            return weight
        return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)

    with on_host(), register_module_parameter_registration_hook(move_to_meta), _SkipRandomInit():
        return network.build()


class _SkipRandomInit(TorchFunctionMode):
    """Skips drawing random numbers into tensors without data, which is most of the time that building takes."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
        return func(*args, **kwargs)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return what a weight file holds: each parameter under its first name, and the persistent buffers."""
    buffers = dict(model.named_buffers())
    persistent = {name: buffers[name] for name in model.state_dict(keep_vars=True) if name in buffers}
    return dict(model.named_parameters()) | persistent


class Weights:
    """The values of a network's tensors. Where two of the `saved` files hold a tensor, the later one counts."""

    def __init__(self, network: NetworkSpec, model: nn.Module, recipe: Recipe, saved: Sequence[Path] = ()) -> None:
        self._network = network
        self._model_name = recipe.model
        self._is_random = recipe.random_weights
        self._seed = recipe.seed

        tensors = stored_tensors(model)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._built_values = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        # A tied parameter has several names, and a file may hold it under any of them.
        name_of = {id(tensor): name for name, tensor in tensors.items()}
        parameters = model.named_parameters(remove_duplicate=False)
        self._first_name = {name: name_of[id(weight)] for name, weight in parameters}

        self._saved: dict[str, Stored] = {}
        for path in saved:
            tensors_of_file = open_weights(path)
            if is_safetensors(path) and is_delta(TensorFile(path)):
                # A second `Weights`, because a reference cycle with this one would keep the files open too long.
                tensors_of_file |= Weights(network, model, recipe).as_base().merged(TensorFile(path))
            self._saved |= self._by_first_name(tensors_of_file)

    def __call__(self, name: str) -> Tensor:
        return self.read(name)

    def spec(self, name: str) -> Spec:
        """Return a tensor's dtype and shape without reading it."""
        return self._find(name)[0]

    def read(self, name: str) -> Tensor:
        """Read a whole tensor onto the host."""
        with on_host():
            return self._find(name)[1]()

    def slices(self, name: str) -> Iterator[Tensor]:
        """Yield a tensor in consecutive slices of rows, so that a large one is never whole in host RAM."""
        with on_host():
            remaining = slices_of(self._find(name))
        while True:
            with on_host():  # Not around the yield, where it would also cover what the caller does with the slice.
                rows = next(remaining, None)
            if rows is None:
                return
            yield rows
            del rows

    def as_base(self) -> Base:
        """Return the base model without the `saved` files, for a delta to be taken from or added to."""
        return Base(self._model_name, self._shapes, self._find_in_base)

    @functools.cached_property
    def _base_tensors(self) -> dict[str, Stored]:
        if self._is_random:
            return {}
        renamed: dict[str, Stored] = {}
        for file in self._network.weight_files():
            renamed |= {self._network.rename(key): stored for key, stored in open_weights(file).items()}
        return self._by_first_name(self._network.convert(renamed, self._shapes) if renamed else {})

    def _by_first_name(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """Keep one of each group of tied tensors. Raise if they differ, as the model would then not be the file's."""
        kept: dict[str, Stored] = {}
        stored_as: dict[str, str] = {}
        for name, stored in tensors.items():
            first_name = self._first_name.get(name, name)
            if first_name in kept and not have_same_values(kept[first_name], stored):
                raise InputError(
                    f"The config of {self._model_name} ties {name} to {stored_as[first_name]}, but its weights hold "
                    "other values for each. Untie them in the config (tie_word_embeddings: false), or remove the "
                    "wrong one from the weights."
                )
            kept[first_name] = stored
            stored_as[first_name] = name
        return kept

    def _find(self, name: str) -> Stored:
        if name in self._saved:
            return self._with_checked_shape(name, self._saved[name])
        return self._find_in_base(name)

    def _find_in_base(self, name: str) -> Stored:
        shape = self._shapes[name]
        fp32_spec = torch.float32, shape
        # An adapter starts as in peft: A is uniform by its fan-in, and the rest is zero, which gives the base model.
        if name.endswith(DOWN):
            return fp32_spec, lambda: self._uniform(name, shape)
        if name.endswith((UP, ROWS)):
            return fp32_spec, lambda: torch.zeros(shape)
        if name in self._base_tensors:
            return self._with_checked_shape(name, self._base_tensors[name])
        if name in self._built_values:
            value = self._built_values[name]
            return (value.dtype, shape), lambda: value
        if self._is_random:
            return fp32_spec, lambda: self._random_value(name, shape)
        raise InputError(f"The {self._network.name} weights of {self._model_name} lack {name}. Use a complete set.")

    def _with_checked_shape(self, name: str, stored: Stored) -> Stored:
        (_, shape), _ = stored
        if tuple(shape) != self._shapes[name]:
            raise InputError(
                f"{name} of {self._model_name} has the shape {tuple(shape)}, but the config makes it "
                f"{tuple(self._shapes[name])}. Use the config that came with these weights."
            )
        return stored

    def _random_value(self, name: str, shape: torch.Size) -> Tensor:
        """Draw a tensor as the family says, or else as PyTorch would: a matrix uniform, a bias 0, and a norm 1."""
        value = self._network.initial_value(name, shape, self._generator(name))
        if value is not None:
            return value
        if len(shape) >= 2:
            return self._uniform(name, shape)
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)

    def _uniform(self, name: str, shape: torch.Size) -> Tensor:
        fan_in = shape.numel() // shape[0]
        bound = 1 / math.sqrt(fan_in)
        return torch.empty(shape).uniform_(-bound, bound, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        """Seed by the tensor's name, so that its value does not depend on the order in which tensors are read."""
        return torch.Generator().manual_seed(seed_for(self._seed, self._network.name, name))
