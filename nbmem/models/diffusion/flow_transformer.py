"""What Flux, klein, Z-Image and Wan share: a flow-matching transformer that is often published as one file."""

import functools
import math
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from nbmem.models.diffusion.exporter import PipelineExporter
from nbmem.models.diffusion.model import LatentDenoiser
from nbmem.models.diffusion.objectives import Flow, Objective
from nbmem.models.diffusion.original_names import Locator, vae_at
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec
from nbmem.models.single_file import Layout, tensors_in


class FlowTransformer(LatentDenoiser):
    """The Model of such a family. Components that a single file lacks come from the released pipeline."""

    # How the transformer's tensors are named and fused in its authors' files.
    layout: ClassVar[Layout]
    # Where ComfyUI's all-in-one checkpoints keep each text encoder.
    text_encoders_in_file: ClassVar[Mapping[str, Locator]] = {}

    @abstractmethod
    def guard(self, network: Any) -> None:
        """Change the network so that its residual streams are in fp32 wherever the rest is in fp16."""

    def build(self) -> nn.Module:
        return self.pipeline.build(self.component)

    def network(self) -> NetworkSpec:
        def build_guarded() -> nn.Module:
            built = self.build()
            self.guard(built)
            return built

        network = self.pipeline.network(self.component, build=build_guarded, fp32_streams=True)
        file = self.source.file
        if not file:
            return network
        return replace(network, weight_files=lambda: [file], convert=functools.partial(self.layout.convert, file))

    def objective(self) -> Objective:
        return Flow()

    def read_file(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Use the text encoders and the VAE of an all-in-one file, which its author may have tuned or swapped."""
        if not (self.source.file and recorded["reads_whole_file"]):
            return {}
        locators = dict(self.text_encoders_in_file)
        if self.vae.config["_class_name"] == "AutoencoderKL":
            locators["vae"] = vae_at("vae.", self.vae.config)
        headers = self._headers_of_encoders()
        for component, locate in locators.items():
            if headers and self._is_complete(component, locate, headers):
                self.pipeline.in_file[component] = locate
        return {}

    def notices(self) -> list[str]:
        if not self.source.file:
            return []
        frozen = [name for name in self.pipeline.components if name.startswith(("text_encoder", "vae"))]
        borrowed = [name for name in frozen if name not in self.pipeline.in_file]
        if not borrowed:
            return []
        notice = f"These parts are those of {self.source.hub_id or self.source.folder}: {', '.join(borrowed)}."
        if self._headers_of_encoders():
            notice += " The file does not hold them whole, in fp8 or wider, and in a layout that nbmem reads."
        return [notice]

    def _headers_of_encoders(self) -> dict[str, tuple[str, list[int]]]:
        """Return the type and shape of each tensor that the file has of a text encoder or a VAE."""
        assert self.source.file
        headers = tensors_in(self.source.file)
        return {key: header for key, header in headers.items() if header and key.startswith(("text_encoders.", "vae."))}

    def _is_complete(self, component: str, locate: Locator, headers: Mapping[str, tuple[str, list[int]]]) -> bool:
        """Return whether the file has every parameter of a component, at its full size and in floating point."""
        for name, shape in self.pipeline.weight_shapes(component).items():
            dtype, stored_shape = headers.get(locate(name).key, ("", []))
            if "F" not in dtype or math.prod(stored_shape) != shape.numel():  # Quantized tensors are integers.
                return False
        return True


class TransformerExporter(PipelineExporter):
    """Also writes the transformer alone as one file, and names an adapter's layers as that file does."""

    model: FlowTransformer
    lora_component = "transformer"

    def export_as(self, format: str, path: Path, weights: ExportedWeights) -> None:
        self.model.layout.write(path, weights, fp8=format == "comfyui-fp8")

    def kohya_layer(self, name: str) -> str | None:
        return self.original_layer(name)

    def original_layer(self, name: str) -> str | None:
        """Return the original name of a layer inside a block, or None for any other. Fused layers share a name."""
        found = re.fullmatch(r"(\w+)\.(\d+)\.(.+)", name)
        if not found:
            return None
        blocks, number, layer = found.groups()
        for original, parts in self.model.layout.layers.items():
            if f"{blocks}.N.{layer}" in parts:
                return original.replace(".N.", f".{number}.")
        return name
