"""Reads and writes a model in diffusers' layout: `model_index.json`, and a folder for each component."""

import functools
import importlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbmem.errors import InputError
from nbmem.files import clone_or_copy
from nbmem.memory.tensor_files import TensorFile, write_tensors
from nbmem.models.diffusion.configs import CONFIG_FILES, INDEX, config_file
from nbmem.models.diffusion.original_names import Locator, unpack
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec, Stored
from nbmem.models.source import Source

WEIGHT_STEMS = {"diffusers": "diffusion_pytorch_model", "transformers": "model"}  # By the component's library.
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "chat_template.jinja",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def current_name(key: str) -> str:
    """Return today's name for a tensor. Models from before 2023 have other names for their attention layers."""
    return re.sub(r"\b(query|key|value|proj_attn)\b", lambda old: _OLD_ATTENTION_NAMES[old[0]], key)


class Pipeline:
    """The components of one model: their configs, classes, tokenizers and weights."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.index = source.config(INDEX)
        # Changes to the components' configs. They apply to what is built and to what is exported.
        self.changes: dict[str, dict[str, Any]] = {}
        # The components whose weights are in `source.file`, and where they are in it.
        self.in_file: dict[str, Locator] = {}
        # Whether the tokenizers and configs are on this machine. A forecast must not download them.
        self.has_small_files = source.folder is not None

    # Configs and classes.

    @property
    def components(self) -> list[str]:
        return [name for name, kind in self.index.items() if isinstance(kind, list) and kind[0]]

    def leave_out(self, *components: str) -> None:
        """Neither download nor export these components."""
        for component in components:
            self.index[component] = [None, None]

    def config(self, component: str) -> dict[str, Any]:
        file = config_file(component)
        config = self.source.config(file)
        if not config:
            raise InputError(f"{self.source.name} has no {file}. Use the whole pipeline's folder, or restore the file.")
        return config | self.changes.get(component, {})

    def build(self, component: str) -> Any:
        """Build a scheduler, or a network with new weights, of the class that the stock pipeline would load."""
        config = self.config(component)
        kind = self._class_of(component)
        if hasattr(kind, "from_config"):  # diffusers' classes have that, and transformers' take a config object.
            return kind.from_config(config)
        return kind(kind.config_class.from_dict(config))

    def _class_of(self, component: str) -> Any:
        library, name = self.index[component] if component in self.components else ("", "none")
        # The index comes with the model and is untrusted, so only diffusers and transformers may be imported.
        kind = getattr(importlib.import_module(library), name, None) if library in WEIGHT_STEMS else None
        if kind is None:
            raise InputError(
                f"The {INDEX} of {self.source.name} gives {component} no class that diffusers or transformers has "
                f"({name}). Restore the file, or upgrade them."
            )
        return kind

    # Small files.

    def fetch(self) -> None:
        """Download everything but the weights. The index comes first, so that a gated model is refused at once."""
        self.source.fetch(INDEX)
        for component in self.components:
            self._small_files(component)
        self.has_small_files = True

    def tokenizer(self, component: str) -> Any:
        """Load a tokenizer. Return None if there is none under `random_weights`, which downloads nothing."""
        files = self._small_files(component)
        if files:
            return self._class_of(component).from_pretrained(files[0].parent)
        if self.source.random_weights:
            return None
        raise InputError(f"{self.source.name} has no files in {component}/. Restore them from the original model.")

    def _small_files(self, component: str) -> list[Path]:
        if component.startswith("tokenizer"):
            names = [f"{component}/{name}" for name in _TOKENIZER_FILES]
        else:
            names = [config_file(component)]
        return [path for path in map(self.source.fetch, names) if path]

    # Weights.

    def network(
        self, component: str, adapt: Callable[[Any], nn.Module] = lambda built: built, **fields: Any
    ) -> NetworkSpec:
        """Return how to load a component. `adapt` changes the stock module, and `fields` go to the `NetworkSpec`."""
        fields.setdefault("name", component)
        fields.setdefault("build", lambda: adapt(self.build(component)))
        network = NetworkSpec(weight_files=lambda: self._weight_files(component), **fields)
        if component in self.in_file:  # `unpack` gives the final names, so `rename` must leave them as they are.
            return replace(network, rename=str, convert=functools.partial(unpack, self.in_file[component]))
        return network

    def weight_shapes(self, component: str) -> dict[str, torch.Size]:
        """Return the shapes of a component's parameters, under the names that its released files have."""
        with torch.device("meta"):
            network = self.build(component)
        shapes = {name: weight.shape for name, weight in network.named_parameters()}
        if type(network).__name__ == "CLIPTextModel":  # Only some versions of transformers keep the released prefix.
            return {f"text_model.{name.removeprefix('text_model.')}": shape for name, shape in shapes.items()}
        return shapes

    def frozen_tensors(self, component: str) -> dict[str, Stored]:
        """Return a component's parameters, unread, under the names of `weight_shapes`."""
        names = self.weight_shapes(component)
        stored = _tensors_of(self._weight_files(component))
        if component in self.in_file:
            stored = unpack(self.in_file[component], stored, names)
        found = {current_name(key).removeprefix("text_model."): tensor for key, tensor in stored.items()}
        missing = [name for name in names if name.removeprefix("text_model.") not in found]
        if missing:
            raise InputError(f"The {component} weights of {self.source.name} lack {missing[0]}. Use a complete set.")
        return {name: found[name.removeprefix("text_model.")] for name in names}

    def _weights_name(self, component: str) -> str:
        library, _ = self.index[component]
        return f"{WEIGHT_STEMS[library]}.safetensors"

    def _weight_files(self, component: str) -> list[Path]:
        if component in self.in_file:
            assert self.source.file
            return [self.source.file]
        plain = f"{component}/{self._weights_name(component)}"
        fp16 = plain.replace(".safetensors", ".fp16.safetensors")
        # The fp16 variant halves a download. But a folder needs no download, and a VAE may compute in fp32.
        if self.source.folder or component == "vae":
            return self.source.weight_files(plain, fp16)
        return self.source.weight_files(fp16, plain)

    # The export.

    def export(self, folder: Path, trained: str, weights: ExportedWeights) -> None:
        """Write the whole pipeline, with `weights` as those of the component `trained`."""
        for component in self.components:
            target = folder / component
            target.mkdir(parents=True, exist_ok=True)
            if component.startswith("tokenizer"):
                for file in self._small_files(component):
                    shutil.copyfile(file, target / file.name)
                continue
            write_json(folder / config_file(component), self.config(component))
            if component == trained:
                weights.write(target / self._weights_name(component))
            elif component not in CONFIG_FILES and not self.source.random_weights:
                self._export_frozen(component, target)
        write_json(folder / INDEX, self.index)

    def _export_frozen(self, component: str, target: Path) -> None:
        """Copy a frozen component's weights. An fp16 variant gets the plain name, which `from_pretrained` looks for.
        A link would save room, but whoever then copied another VAE into the export would overwrite the base model's.
        """
        name = self._weights_name(component)
        if component in self.in_file:
            write_stored(target / name, self.frozen_tensors(component))
            return
        files = self._weight_files(component)
        if len(files) == 1:
            clone_or_copy(files[0], target / name)
            return
        weight_map: dict[str, str] = {}
        for shard in files:
            clone_or_copy(shard, target / shard.name)
            weight_map |= dict.fromkeys(TensorFile(shard).specs, shard.name)
        total_bytes = sum(shard.stat().st_size for shard in files)
        write_json(target / f"{name}.index.json", {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")


def write_stored(file: Path, tensors: Mapping[str, Stored], metadata: Mapping[str, str] | None = None) -> None:
    """Write unread tensors as a safetensors file, with one at a time in memory."""

    def read(name: str) -> torch.Tensor:
        _, read_tensor = tensors[name]
        return read_tensor()

    write_tensors(file, {name: spec for name, (spec, _) in tensors.items()}, read, metadata=metadata)


def _tensors_of(paths: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in map(TensorFile, paths):
        for key, spec in file.specs.items():
            tensors[key] = spec, functools.partial(file.read, key)
    return tensors
