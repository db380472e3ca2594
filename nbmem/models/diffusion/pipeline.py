"""A model in diffusers' layout: `model_index.json`, and a folder for each component."""

import importlib
import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from nbmem import places
from nbmem.errors import InputError
from nbmem.models.diffusion.spec import CONFIG_FILES, INDEX, config_file
from nbmem.models.exporter import ExportedWeights
from nbmem.models.model import NetworkSpec
from nbmem.models.source import Source

WEIGHT_STEMS = {"diffusers": "diffusion_pytorch_model", "transformers": "model"}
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
_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def current_name(key: str) -> str:
    """Models that were released before 2023 have older names for the layers of their attention."""
    return re.sub(r"\b(query|key|value|proj_attn)\b", lambda old: _OLD_NAMES[old[0]], key)


class Pipeline:
    def __init__(self, source: Source) -> None:
        self.source, self.index = source, source.config(INDEX)
        self.changes: dict[str, dict[str, Any]] = {}  # To components' configs, as they are built and exported.

    @property
    def components(self) -> list[str]:
        return [name for name, kind in self.index.items() if isinstance(kind, list) and kind[0]]

    def leave_out(self, *components: str) -> None:
        """They are then neither downloaded nor exported."""
        self.index |= {component: [None, None] for component in components}

    def config(self, component: str) -> dict[str, Any]:
        if not (config := self.source.config(file := config_file(component))):
            raise InputError(f"{self.source.name} has no {file}. Use the whole pipeline's folder, or restore the file.")
        return config | self.changes.get(component, {})

    def build(self, component: str) -> Any:
        """A scheduler, or a network without its weights, of the class that the stock pipeline would load."""
        config, kind = self.config(component), self._class_of(component)
        return kind.from_config(config) if hasattr(kind, "from_config") else kind(kind.config_class.from_dict(config))

    def part(
        self, component: str, adapt: Callable[[Any], nn.Module] = lambda built: built, **fields: Any
    ) -> NetworkSpec:
        usual: dict[str, Any] = {"name": component, "weight_files": lambda: self.weight_files(component)}
        return NetworkSpec(build=lambda: adapt(self.build(component)), **usual | fields)

    def tokenizer(self, component: str) -> Any:
        """None in a rehearsal with random weights, which downloads nothing."""
        files = self._small_files(component)
        if not files and not self.source.random_weights:
            raise InputError(f"{self.source.name} has no files in {component}/. Restore them from the original model.")
        return self._class_of(component).from_pretrained(files[0].parent) if files else None

    def fetch(self) -> None:
        """Everything but the weights. The index comes first, so that a gated model is refused at once."""
        self.source.fetch(INDEX)
        for component in self.components:
            self._small_files(component)

    def export(self, folder: Path, trained: str, weights: ExportedWeights) -> None:
        for component in self.components:
            (target := folder / component).mkdir(parents=True, exist_ok=True)
            if component.startswith("tokenizer"):
                for file in self._small_files(component):
                    shutil.copyfile(file, target / file.name)
                continue
            write_json(folder / config_file(component), self.config(component))
            if component == trained:
                weights.write(target / self.weights_name(component))
            elif component not in CONFIG_FILES and not self.source.random_weights:
                self.export_frozen(component, target)
        write_json(folder / INDEX, self.index)

    def _class_of(self, component: str) -> Any:
        library, name = self.index[component] if component in self.components else ("", "none")
        if library not in WEIGHT_STEMS or not hasattr(module := importlib.import_module(library), name):
            raise InputError(
                f"The {INDEX} of {self.source.name} gives {component} no class that diffusers or transformers has "
                f"({name}). Restore the file, or upgrade them."
            )
        return getattr(module, name)

    def _small_files(self, component: str) -> list[Path]:
        is_tokenizer = component.startswith("tokenizer")
        files = [f"{component}/{name}" for name in _TOKENIZER_FILES] if is_tokenizer else [config_file(component)]
        return [path for file in files if (path := self.source.fetch(file))]

    def weights_name(self, component: str) -> str:
        return f"{WEIGHT_STEMS[self.index[component][0]]}.safetensors"

    def weight_files(self, component: str) -> list[Path]:
        plain = f"{component}/{self.weights_name(component)}"
        half = plain.replace(".safetensors", ".fp16.safetensors")
        # An fp16 variant halves the download. A folder has nothing to download, and a VAE may compute in fp32.
        candidates = (plain, half) if self.source.folder or component == "vae" else (half, plain)
        return self.source.weight_files(*candidates)

    def export_frozen(self, component: str, target: Path) -> None:
        """As links. A variant loses its name, so that `from_pretrained` needs no arguments."""
        files, name = self.weight_files(component), self.weights_name(component)
        if len(files) == 1:
            _link(files[0], target / name)
            return
        for file in files:
            _link(file, target / file.name)
        shard_index = next(files[0].parent.glob("*.index.json"))
        shutil.copyfile(shard_index, target / f"{name}.index.json")


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content, indent=2), encoding="utf-8")


def _link(original: Path, link: Path) -> None:
    """A hard link outlives the original, a symbolic one crosses disks, and some mounts allow neither.

    Kaggle's output and Drive are kept when the disk with the download is gone, so a symbolic link there would dangle.
    """
    original = original.resolve()
    if link.exists() and link.samefile(original):
        return
    link.unlink(missing_ok=True)
    outlives_original = places.on_kaggle() or places.is_on_drive(link)
    for make in [link.hardlink_to] if outlives_original else [link.hardlink_to, link.symlink_to]:
        with suppress(OSError):
            make(original)
            return
    shutil.copyfile(original, link)
