"""A Whisper's small files: its config, feature extractor, tokenizer and generation config."""

import functools
from typing import Any

from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperTokenizer

from nbmem.errors import InputError
from nbmem.models.source import Source

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
)
# Generation settings that older models keep in config.json, and that older loaders still read from there.
GENERATION_KEYS_IN_CONFIG = ("forced_decoder_ids", "suppress_tokens", "begin_suppress_tokens")


class WhisperFiles:
    """Reads each file once. Until `download` is called, the catalog's configs stand in for files that are not here."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def download(self) -> None:
        """Fetch the small files, and forget whatever was made without them."""
        for file in SMALL_FILES:
            # A model has one of these two. Asking for the missing one would fail on a machine that is offline.
            if file != "processor_config.json" or not self.source.local("preprocessor_config.json"):
                self.source.fetch(file)
        for cached in ("config", "extractor", "tokenizer"):
            vars(self).pop(cached, None)
        if self.tokenizer is None and not self.source.random_weights:
            raise InputError(f"{self.source.name} has no tokenizer. Add the tokenizer.json of the model it came from.")

    @functools.cached_property
    def config(self) -> Any:
        """The network's `WhisperConfig`."""
        return WhisperConfig(**self.source.config("config.json") | {"attn_implementation": "sdpa"})

    @functools.cached_property
    def extractor(self) -> Any:
        """The `WhisperFeatureExtractor`, which turns sound into log-mel features."""
        settings = self.source.config("preprocessor_config.json")
        if not settings:
            settings = self.source.config("processor_config.json").get("feature_extractor", {})
        return WhisperFeatureExtractor(**{"feature_size": self.config.num_mel_bins} | settings)

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The `WhisperTokenizer`, or None if its files are not on this machine."""
        file = self.source.local("tokenizer.json") or self.source.local("merges.txt")
        if file is None:
            return None
        return WhisperTokenizer.from_pretrained(file.parent)

    @property
    def window_s(self) -> float:
        """How much sound the encoder takes at once: 30 s in every released model."""
        return self.extractor.chunk_length

    def generation_config(self) -> dict[str, Any]:
        """Return the base model's generation settings, from whichever of its two config files has them."""
        config = self.source.config("config.json")
        settings = {name: config.get(name) for name in GENERATION_KEYS_IN_CONFIG}
        if self.source.local("generation_config.json"):
            stated = self.source.config("generation_config.json")
            settings |= {name: value for name, value in stated.items() if value is not None}
        return settings
