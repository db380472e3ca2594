"""The first part of a family: the network, its blocks and its weights.

The same code runs on CUDA, on the CPU and, for the forecast, on tensors that hold no data. So whatever runs on the
device makes its tensors with `device=`, draws no random numbers except dropout's, and never lets a shape depend on a
tensor's values.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.memory.weight_files import Stored

Tensors = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """How to build one network, and how to fill it with weights."""

    name: str
    # Makes the module. Its parameters are created without data, and filled one at a time afterwards.
    build: Callable[[], nn.Module]
    # Gives its safetensors or torch files, and may download them. Tensors that the module lacks are ignored.
    weight_files: Callable[[], list[Path]]
    # Maps a key in those files to a key of the module.
    rename: Callable[[str], str] = str
    # Runs after `rename`, for files whose tensors are fused or scaled. It is given the shapes that the module wants.
    convert: Callable[[dict[str, Stored], Mapping[str, torch.Size]], dict[str, Stored]] = lambda stored, _: stored
    # With `random_weights`, returns a tensor's initial value from its key and shape, or None for PyTorch's default.
    initial_value: Callable[[str, torch.Size, torch.Generator], Tensor | None] = lambda *_: None
    # Glob patterns of the layers that overflow fp16. "*" is the whole network.
    fp32_layers: tuple[str, ...] = ()
    # Whether, under fp16, the network passes fp32 tensors to 16-bit layers, and so needs autocast.
    fp32_streams: bool = False


class Model(ABC):
    """Describes the network that is trained. Only `network` is required."""

    # Glob patterns of the parameters that stay frozen whatever the `train` setting says.
    never_trained: tuple[str, ...] = ()

    @abstractmethod
    def network(self) -> NetworkSpec:
        """Return how to build and load the network. A forecast calls this, so it must download no weights."""

    def unused_parts(self) -> list[str]:
        """Return the names of the submodules that never run, such as a vision tower when the data is text.

        They are neither trained nor loaded. The export takes their weights from the base.
        """
        return []

    def blocks(self, model: Any) -> list[nn.Module]:
        """Return the repeated blocks in the order in which they run. No block may contain another.

        Blocks are the unit of gradient checkpointing, of offload and of `train=last:N`.
        """
        return find_blocks(model)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        """Return the modules, inside or around the blocks, that `checkpointing=deep` also recomputes on their own."""
        return []

    def wide_layers(self, model: Any) -> list[Sequence[nn.Module]]:
        """Return the layers that `checkpointing=deep` may run a slice of rows at a time, such as feed-forward ones.

        Each entry is one module, or a chain in which each module feeds the next. It must not mix rows (tokens).
        """
        return []

    def host_tables(self, model: Any) -> list[nn.Embedding]:
        """Return the large embeddings that are only looked up. They stay in host RAM, and only used rows train."""
        return []

    def asks_for_checkpointing(self) -> bool:
        """Return whether the model's own config turns gradient checkpointing on, which `auto` then follows."""
        return False


class LoadedModel(Protocol):
    """The network in memory, as tasks and samplers get it: in eval mode, and with no gradients."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype  # What the network's floating-point inputs are cast to.
    batch_size: int  # How many examples may pass through the network at once.

    def batch(self, examples: Sequence[Example]) -> Tensors:
        """Return these examples as a batch on the device, encoded, and with the same noise at every call."""

    def load_network(self, network: NetworkSpec | str) -> AbstractContextManager[nn.Module]:
        """Hold another network, such as a VAE's decoder, on the device for as long as the context lasts.

        A name stands for that part of the trained network, with the base's weights: one that is otherwise not loaded.
        """


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """Find a network's repeated blocks: the members of the outermost lists in which a class of module repeats."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        members = [child for child in model.children() if has_layers(child)]
        classes = {type(member) for member in members}
        if len(classes) < len(members):
            return members
    return [block for child in model.children() for block in find_blocks(child)]


def has_layers(module: nn.Module) -> bool:
    """Return whether a module can be called and has children with parameters. A block does, a Linear does not."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    return any(next(child.parameters(), None) is not None for child in module.children())
