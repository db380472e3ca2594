"""The fourth part of a family: writing the trained model for other libraries to load."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from nbmem.models.model import Tensors
from nbmem.models.source import Source


class ExportedWeights(Protocol):
    """The trained network's tensors, read one at a time: trained ones from a checkpoint, frozen ones from the base."""

    names: list[str]

    @property
    def dtype(self) -> torch.dtype:
        """The widest floating-point type among the parameters."""

    def read(self, name: str) -> Tensor:
        """Read one tensor onto the host."""

    def slices(self, name: str) -> Iterator[Tensor]:
        """Yield one tensor in consecutive slices of rows, so that a large one is never whole in host RAM."""

    def spec(self, name: str) -> tuple[torch.dtype, Sequence[int]]:
        """Return a tensor's dtype and shape without reading it."""

    def write(self, file: Path, prefix: str = "", extra: Tensors | None = None) -> None:
        """Write them all as one safetensors file, with `prefix` before each name and the `extra` tensors beside."""


class Exporter:
    """Writes a family's files. This base class writes `config.json` and `model.safetensors`."""

    # For adapters that a diffusers pipeline loads, the pipeline's name for the network.
    lora_component: ClassVar[str] = ""
    # For adapters that peft loads, its `task_type`.
    peft_task: ClassVar[str | None] = None
    # Whether `export` writes the same file as a checkpoint holds, so that a link to it can save disk space.
    links_checkpoint: ClassVar[bool] = False

    def __init__(self, source: Source) -> None:
        self.source = source

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        """Write the model into `folder`, in the layout that its own library loads."""
        (folder / "config.json").write_text(json.dumps(self.source.config("config.json"), indent=2))
        weights.write(folder / "model.safetensors")

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        """Write the model in a format whose layout only this family knows. `training/formats/` lists those too."""
        raise NotImplementedError

    def export_beside_adapter(self, folder: Path) -> None:
        """Write what an adapter's user needs besides its weights, such as the chat template that it was trained on."""

    def adapter_metadata(self) -> dict[str, str]:
        """Return what the header of an adapter's files should state, such as the model's prediction type."""
        return {}

    def kohya_layer(self, name: str) -> str | None:
        """Return the dotted name that kohya's trainer has for a linear layer. Layers that it fuses share a name.

        If any layer has one, the adapter also gets a file with those names, as AUTOMATIC1111 and Forge load it.
        """
        return None

    def comfyui_layer(self, name: str) -> str | None:
        """Return ComfyUI's name for a linear layer, if ComfyUI needs an adapter file of its own.

        Layers that ComfyUI fuses into one share a name.
        """
        return None
