"""Describes an F5-TTS backbone, from its config or else from the shapes in its weight file."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.errors import InputError
from nbmem.models.f5.architecture import VERSIONS, Architecture, read_architecture
from nbmem.models.f5.backbones import BACKBONES, AudioEmbedding, UNetT
from nbmem.models.f5.checkpoint import TOKEN_EMBEDDING, Checkpoint
from nbmem.models.f5.files import CONFIG, VOCABULARY, stated_model, weights_in, with_neighbours
from nbmem.models.f5.layers import AttentionBase, FeedForward, InputEmbedding, TextBlock, TextEmbedding
from nbmem.models.f5.text import read_tokens, tokenizer_for
from nbmem.models.model import Model, NetworkSpec, Stored
from nbmem.models.new_rows import with_new_rows
from nbmem.models.source import Source

RELEASED_WEIGHTS = {
    "f5tts-v1-base": "F5TTS_v1_Base/model_1250000.safetensors",
    "e2tts-base": "E2TTS_Base/model_1200000.safetensors",
}
RELEASED_VOCABULARY_SIZE = 2545


class F5Model(Model):
    """The backbone. The task sets `added_token_count`, and may settle the version of weights that have no config."""

    def __init__(self, source: Source, version_option: str) -> None:
        self.source = with_neighbours(source)
        self.stated_config = stated_model(self.source)
        self.version_option = version_option
        self.added_token_count = 0
        # Whether weights that the config has no layer for are refused. A run that began without that check goes on.
        self.is_strict = False
        if self.stated_config and version_option != "auto":
            raise InputError(
                f"`f5_version` is for weights with no config, and {source.name} has one. Leave it at auto.",
                setting="f5_version",
            )

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The `model` section of the config, as it is stated or as the weights imply it."""
        if self.stated_config:
            return self.stated_config
        self._check_vocabulary_size()
        implied = self.checkpoint.implied_config(self.version_option)
        return implied | {"tokenizer": tokenizer_for(self.own_tokens or [])}

    @property
    def architecture(self) -> Architecture:
        """The backbone's arguments, with room for the added tokens."""
        size = self._base_vocabulary_size + self.added_token_count
        return read_architecture(self.config, size, f"{self.source.name}/{CONFIG}")

    @property
    def tokenizer(self) -> str:
        """How text is cut into tokens: `pinyin`, `char` or `custom`."""
        return self.config.get("tokenizer", "pinyin")

    @functools.cached_property
    def own_tokens(self) -> list[str] | None:
        """The tokens of the vocab.txt that lies beside the weights, if there is one."""
        file = None if self.source.entry else self.source.fetch(VOCABULARY)
        return read_tokens(file) if file else None

    @property
    def _base_vocabulary_size(self) -> int:
        return len(self.own_tokens) if self.own_tokens else RELEASED_VOCABULARY_SIZE

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """The weight file. A model on the Hub is downloaded for it."""
        source = self.source
        if source.file:
            return Checkpoint(source.file)
        found = weights_in(source.folder)
        if len(found) == 1:
            candidates = [found[0].name]
        elif found and "model" not in [file.stem for file in found]:
            names = ", ".join(file.name for file in found)
            raise InputError(
                f"{source.name} holds several checkpoints ({names}). Give one file as the `model`.",
                setting="model",
                choices={str(file): file.name for file in found},
            )
        elif source.entry and source.name in RELEASED_WEIGHTS:
            candidates = [RELEASED_WEIGHTS[source.name]]
        else:
            candidates = ["model.safetensors", "model.pt"]
        return Checkpoint(source.weight_files(*candidates)[0])

    def set_version(self, network: nn.Module, version: str) -> None:
        """Make a loaded network compute as v0 or as v1, and put that in the config. Its weights stay as they are."""
        self.config = self.config | {"arch": self.config["arch"] | VERSIONS[version]}
        architecture = self.architecture
        for module in network.modules():
            if isinstance(module, AttentionBase | TextEmbedding):
                module.arch = architecture

    def network(self) -> NetworkSpec:
        return NetworkSpec(
            name="backbone",
            build=lambda: BACKBONES[self.config["backbone"]](self.architecture),
            weight_files=lambda: [self.checkpoint.file],
            rename=lambda key: key.removeprefix(self.checkpoint.prefix),
            convert=self._convert,
            initial_value=self._initial_value,
        )

    def _convert(self, stored: dict[str, Stored], shapes: Mapping[str, torch.Size]) -> dict[str, Stored]:
        self._check_vocabulary_size()
        unused = [name for name in self.checkpoint.shapes if name not in shapes]
        if unused and self.is_strict:
            raise InputError(
                f"{self.checkpoint.file} has {unused[0]}, which the model's config has no layer for. Use the config "
                "that came with these weights."
            )
        if not self.added_token_count:
            return stored
        return stored | {TOKEN_EMBEDDING: with_new_rows(stored[TOKEN_EMBEDDING], self.added_token_count)}

    def _check_vocabulary_size(self) -> None:
        """Raise unless the weights have a row for each token, and no more."""
        if self.checkpoint.vocabulary_size != self._base_vocabulary_size:
            whose = "its" if self.own_tokens else "the released"
            raise InputError(
                f"{self.checkpoint.file} knows {self.checkpoint.vocabulary_size} tokens, but {whose} vocab.txt has "
                f"{self._base_vocabulary_size}. Put the one that it was trained with beside it."
            )

    def _initial_value(self, key: str, shape: torch.Size, generator: torch.Generator) -> Tensor | None:
        """Return upstream's initial value where it differs from a linear layer's or a norm's."""
        # A modulated backbone starts with every block's gates and its output at zero (adaLN-Zero).
        is_modulated = self.config["backbone"] != "UNetT"
        if is_modulated and re.search(r"attn_norm|norm_out|proj_out", key):
            return torch.zeros(shape)
        if ".grn." in key:
            return torch.zeros(shape)
        if key.endswith(".g"):
            return torch.ones(shape)
        if key == TOKEN_EMBEDDING:
            return torch.randn(shape, generator=generator)
        return None

    def blocks(self, model: Any) -> list[nn.Module]:
        return list(model.layers if isinstance(model, UNetT) else model.transformer_blocks)

    def nested_blocks(self, model: Any) -> list[nn.Module]:
        kinds = TextBlock, InputEmbedding, AudioEmbedding, AttentionBase, FeedForward
        return [module for module in model.modules() if isinstance(module, kinds)]

    def asks_for_checkpointing(self) -> bool:
        return bool(self.config["arch"].get("checkpoint_activations"))
