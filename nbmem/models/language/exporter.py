"""Writes a trained language model as transformers loads it.

The base's files are changed as little as possible, because llama.cpp identifies a tokenizer by a hash of its output.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.language.model import PROCESSOR_FILES, CausalModel
from nbmem.models.language.new_tokens import write_tokens
from nbmem.models.language.processor import OLDER_TOKENIZER_FILES, TOKENIZER_FILES, TextProcessor
from nbmem.models.source import Source
from nbmem.settings import matches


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
        extra = {name: read() for name, (_, read) in self._model.tensors_beside_network().items()}
        config = self._config(weights)
        text_config = config.get("text_config", config)
        if "mtp_num_hidden_layers" in text_config and not any(name.startswith("mtp.") for name in extra):
            text_config["mtp_num_hidden_layers"] = 0  # Or llama.cpp would look for Qwen3.5's drafting layer.
        _write_json(folder / "config.json", config)
        weights.write(folder / "model.safetensors", extra=extra)

    def export_beside_adapter(self, folder: Path) -> None:
        """Write the tokenizer with the trained template, and a generation config that stops where training did."""
        self._write_tokenizer(folder)
        if self._model.architecture.has_towers:
            for name in PROCESSOR_FILES:
                released = self.source.fetch(name)  # A run that resumed on another machine has not fetched them yet.
                if released:
                    shutil.copyfile(released, folder / name)
        write_tokens(folder, self._processor.tokenizer, self._processor.new_rows)
        _write_json(folder / "generation_config.json", self._generation_config())

    def _config(self, weights: ExportedWeights) -> dict[str, Any]:
        architecture = self._model.architecture
        dtype = str(self._dtype_to_load_in(weights)).removeprefix("torch.")
        dtypes = {"dtype": dtype, "torch_dtype": dtype}
        config: dict[str, Any] = architecture.stated | dtypes
        config["architectures"] = [architecture.model_class.__name__]
        config.pop("auto_map", None)
        if not architecture.has_towers:
            return config | {"use_cache": True}
        for name in architecture.config.sub_configs:
            if config.get(name):
                config[name] = config[name] | dtypes
        if "text_config" not in config:  # The text model's settings stand at the top, as in Qwen2.5-VL's.
            return config | {"use_cache": True}
        config["text_config"] = config["text_config"] | {"use_cache": True}
        return config

    def _dtype_to_load_in(self, weights: ExportedWeights) -> torch.dtype:
        """Return the widest dtype of the matrices that were in use, or fp32 for fp16 ones that overflow on their own.

        Vectors do not count, because a release may keep a few in fp32 that transformers then loads in 16 bits.
        """
        unused = self._model.unused_parts()
        specs = [weights.spec(name) for name in weights.names if not matches(name, unused)]
        dtypes = [dtype for dtype, shape in specs if dtype.is_floating_point and len(shape) > 1]
        # Of the two 16-bit types fp16 has more precision, which bf16 would round the training out of.
        dtype = max(dtypes, key=lambda dtype: (dtype.itemsize, dtype == torch.float16))
        if dtype == torch.float16 and self._model.architecture.fp32_layers:
            return torch.float32
        return dtype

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
