"""The fourth part of a family: writing the trained model for other libraries to load."""

import json
from collections.abc import Mapping, Sequence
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

    def spec(self, name: str) -> tuple[torch.dtype, Sequence[int]]:
        """Return a tensor's dtype and shape without reading it."""

    def write(self, file: Path, prefix: str = "", extra: Tensors | None = None) -> None:
        """Write them all as one safetensors file, with `prefix` before each name and the `extra` tensors beside."""


class Exporter:
    """Writes a family's files. This base class writes `config.json` and `model.safetensors`."""

    # The formats that `export_as` can write, each with a line of help.
    formats: ClassVar[Mapping[str, str]] = {}
    # For adapters that a diffusers pipeline loads, the pipeline's name for the network.
    lora_component: ClassVar[str] = ""
    # For adapters that peft loads, its `task_type`.
    peft_task: ClassVar[str | None] = None
    # Whether `export` writes the weights exactly as a checkpoint holds them, so that both can share one file on disk.
    links_checkpoint: ClassVar[bool] = False

    def __init__(self, source: Source) -> None:
        self.source = source

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        """Write the model into `folder`, in the layout that its own library loads."""
        (folder / "config.json").write_text(json.dumps(self.source.config("config.json"), indent=2))
        weights.write(folder / "model.safetensors")

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        """Write the model in one of `formats`."""
        raise NotImplementedError

    def comfyui_layer(self, name: str) -> str | None:
        """Return ComfyUI's name for a linear layer, if ComfyUI needs an adapter file of its own.

        Layers that ComfyUI fuses into one share a name.
        """
        return None
