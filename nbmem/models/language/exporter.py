"""Writes a trained language model as transformers loads it.

The base's files are changed as little as possible, because llama.cpp identifies a tokenizer by a hash of its output.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.language.model import CausalModel
from nbmem.models.language.processor import OLDER_TOKENIZER_FILES, TOKENIZER_FILES, TextProcessor
from nbmem.models.source import Source


class LanguageExporter(Exporter):
    """Writes the weights with the tokenizer, the template and the stop tokens that they were trained with."""

    links_checkpoint = True
    peft_task = "CAUSAL_LM"

    def __init__(self, source: Source, model: CausalModel, processor: TextProcessor) -> None:
        super().__init__(source)
        self._model = model
        self._processor = processor

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        self.export_beside_adapter(folder)
        architecture = self._model.architecture
        dtype = str(weights.dtype).removeprefix("torch.")
        config = architecture.stated | {"dtype": dtype, "torch_dtype": dtype, "use_cache": True}
        config["architectures"] = [architecture.model_class.__name__]
        config.pop("auto_map", None)
        _write_json(folder / "config.json", config)
        weights.write(folder / "model.safetensors")

    def export_beside_adapter(self, folder: Path) -> None:
        """Write the tokenizer with the trained template, and a generation config that stops where training did."""
        self._write_tokenizer(folder)
        _write_json(folder / "generation_config.json", self._generation_config())

    def _write_tokenizer(self, folder: Path) -> None:
        processor = self._processor
        for name in (*TOKENIZER_FILES, *OLDER_TOKENIZER_FILES):
            released = self.source.local(name)
            if released:
                shutil.copyfile(released, folder / name)
        if not processor.tokenizer_folder():
            processor.tokenizer.save_pretrained(folder)
        template = processor.template
        if not processor.traits.chats or template.source == template.own_source:
            return
        # Libraries differ in which of the two files they take the template from.
        (folder / "chat_template.jinja").write_text(template.source, encoding="utf-8")
        if self.source.local("tokenizer_config.json"):
            config = self.source.config("tokenizer_config.json") | {"chat_template": template.source}
            _write_json(folder / "tokenizer_config.json", config)

    def _generation_config(self) -> dict[str, Any]:
        stop_ids = self._processor.stop_ids()
        config = self._processor.generation_config() | {"eos_token_id": stop_ids}
        config.pop("_from_model_config", None)  # Or transformers would make it anew from config.json.
        config.setdefault("pad_token_id", stop_ids[0])
        if "max_length" not in config:  # Without either limit, transformers ends an answer at 20 tokens.
            config.setdefault("max_new_tokens", self._processor.max_tokens)
        return config


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2))
