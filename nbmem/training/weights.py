"""Networks built without data, and the weights that fill them one tensor at a time."""

import functools
import math
import pickle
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
from nbmem.models.model import NetworkSpec, Stored
from nbmem.recipe import Recipe
from nbmem.seeds import seed_for
from nbmem.techniques.lora import DOWN, UP
from nbmem.training.delta import Base, is_delta


def build_empty(part: NetworkSpec) -> nn.Module:
    """Parameters on `meta`, and buffers for real, because weight files do not hold them all."""

    def to_meta(_: nn.Module, __: str, weight: nn.Parameter) -> Any:
        if weight.is_meta:
            return weight
        return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)

    with on_host(), register_module_parameter_registration_hook(to_meta), _NoInitialising():
        return part.build()


class _NoInitialising(TorchFunctionMode):
    """Drawing random numbers into tensors without data is most of the time that building takes."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:
                return target
        return func(*args, **kwargs)


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What a weight file holds: each parameter under its first name, and the persistent buffers."""
    buffers, persistent = dict(model.named_buffers()), model.state_dict(keep_vars=True)
    return dict(model.named_parameters()) | {name: buffers[name] for name in persistent if name in buffers}


class Weights:
    """A network's values: from a checkpoint where it has them, and otherwise as they came, or drawn at random."""

    def __init__(self, part: NetworkSpec, model: nn.Module, recipe: Recipe, saved: Sequence[Path] = ()) -> None:
        self._part, self._recipe = part, recipe
        tensors = stored_tensors(model)
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._built = {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}
        first_names = {id(tensor): name for name, tensor in tensors.items()}
        self._first_name = {name: first_names[id(weight)] for name, weight in model.named_parameters("", True, False)}
        self._saved: dict[str, Stored] = {}
        for path in saved:
            self._saved |= dict(_open(path))
            if _is_safetensors(path) and is_delta(file := TensorFile(path)):
                self._saved |= Weights(part, model, recipe).as_base().merged(file)

    def as_base(self) -> Base:
        """For deltas. It is not kept here, because a circle of references would keep the files open."""
        return Base(self._recipe.model, self._shapes, self._find_original)

    def spec(self, name: str) -> Spec:
        return self._find(name)[0]

    def read(self, name: str) -> Tensor:
        with on_host():
            return self._find(name)[1]()

    @functools.cached_property
    def _original(self) -> dict[str, Stored]:
        files = [] if self._recipe.random_weights else self._part.weight_files()
        renamed = {self._part.rename(key): stored for file in files for key, stored in _open(file)}
        converted = self._part.convert(renamed, self._shapes) if files else {}
        return {self._first_name.get(name, name): stored for name, stored in converted.items()}

    def _find(self, name: str) -> Stored:
        return self._of_its_shape(name, self._saved[name]) if name in self._saved else self._find_original(name)

    def _of_its_shape(self, name: str, stored: Stored) -> Stored:
        if tuple(stored[0][1]) != self._shapes[name]:
            raise InputError(
                f"{name} of {self._recipe.model} has the shape {tuple(stored[0][1])}, but the config makes it "
                f"{tuple(self._shapes[name])}. Use the config that came with these weights."
            )
        return stored

    def _find_original(self, name: str) -> Stored:
        shape = self._shapes[name]
        if name.endswith((DOWN, UP)):  # As in peft: A is uniform by its fan-in, and B = 0 starts from the base model.
            return (torch.float32, shape), lambda: self._uniform(name, shape) if DOWN in name else torch.zeros(shape)
        if stored := self._original.get(name):
            return self._of_its_shape(name, stored)
        if name in self._built:
            return (self._built[name].dtype, shape), lambda: self._built[name]
        if self._recipe.random_weights:
            return (torch.float32, shape), lambda: self._draw(name, shape)
        raise InputError(f"The {self._part.name} weights of {self._recipe.model} lack {name}. Use a complete set.")

    def _draw(self, name: str, shape: torch.Size) -> Tensor:
        if (value := self._part.initial_value(name, shape, self._generator(name))) is not None:
            return value
        if len(shape) < 2:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        return self._uniform(name, shape)

    def _uniform(self, name: str, shape: torch.Size) -> Tensor:
        bound = 1 / math.sqrt(shape.numel() // shape[0])
        return torch.empty(shape).uniform_(-bound, bound, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(seed_for(self._recipe.seed, self._part.name, name))


def _start_of(path: Path) -> bytes:
    with path.open("rb") as opened:
        return opened.read(9)


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors" or _start_of(path)[8:] == b"{"  # They go around as .sft too.


def _open(path: Path) -> Iterator[tuple[str, Stored]]:
    if _is_safetensors(path):
        file = TensorFile(path)
        for name, spec in file.specs.items():
            yield name, (spec, functools.partial(file.read, name))
        return
    try:
        with on_host():
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=_start_of(path)[:2] == b"PK")
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise InputError(
            f"{path} is damaged, or holds objects other than tensors, which nbmem never unpickles. "
            "Save its state dict alone, or as safetensors."
        ) from None
    for name, tensor in _flatten(content, ()):
        yield name, ((tensor.dtype, tensor.shape), tensor.detach)


def _flatten(content: Any, keys: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield ".".join(keys), content
    elif isinstance(content, dict):
        for key, value in content.items():
            yield from _flatten(value, [*keys, str(key)])
