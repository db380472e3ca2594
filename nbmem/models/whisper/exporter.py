"""Writes a Whisper folder that transformers' pipeline and CTranslate2's converter load."""

import json
import shutil
from pathlib import Path

from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.whisper.files import GENERATION_KEYS_IN_CONFIG, SMALL_FILES, WhisperFiles
from nbmem.models.whisper.task import WhisperTask


class WhisperExporter(Exporter):
    """Writes the weights, copies of the base model's small files, and the task's generation config."""

    def __init__(self, files: WhisperFiles, task: WhisperTask) -> None:
        super().__init__(files.source)
        self._files = files
        self._task = task

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        for name in SMALL_FILES:
            file = self.source.local(name)
            if file:
                shutil.copyfile(file, folder / name)
        if self._files.tokenizer is not None and not (folder / "tokenizer.json").exists():
            self._files.tokenizer.save_pretrained(folder)
        self._files.extractor.save_pretrained(folder)

        generation = self._task.generation
        dtype = str(weights.dtype).removeprefix("torch.")
        config = self.source.config("config.json")
        config |= {"dtype": dtype, "torch_dtype": dtype, "architectures": ["WhisperForConditionalGeneration"]}
        config |= {name: generation.get(name) for name in GENERATION_KEYS_IN_CONFIG}
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
        weights.write(folder / "model.safetensors")
