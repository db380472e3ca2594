"""Writes the weights, config and vocabulary that upstream's inference and trainer load."""

import shutil
from pathlib import Path

import torch
import yaml

from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.f5 import vocoder
from nbmem.models.f5.files import CONFIG, VOCABULARY
from nbmem.models.f5.model import F5Model
from nbmem.models.f5.task import F5Task

KEY_PREFIX = "ema_model.transformer."


class F5Exporter(Exporter):
    """Writes a folder that can also be the `model` of another run."""

    def __init__(self, model: F5Model, task: F5Task) -> None:
        super().__init__(model.source)
        self._model = model
        self._task = task

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        # Upstream reads a safetensors file as the state of its moving average, and its trainer needs these two.
        scalars = {"initted": torch.tensor(True), "step": torch.tensor(0)}
        weights.write(folder / "model.safetensors", prefix=KEY_PREFIX, extra=scalars)
        (folder / CONFIG).write_text(yaml.safe_dump({"model": self._model.config}, sort_keys=False), encoding="utf-8")
        self._task.vocabulary.write(folder / VOCABULARY)
        self._copy_own_vocoder(folder / vocoder.FOLDER)

    def _copy_own_vocoder(self, target: Path) -> None:
        """Copy the two files of the base model's own vocoder, if it has one, and nothing else that lies beside them."""
        source = vocoder.find_vocoder(self.source)
        if source.folder is None:
            return
        target.mkdir(exist_ok=True)
        for name in (vocoder.CONFIG, vocoder.WEIGHTS):
            file = source.local(name)
            if file:
                shutil.copyfile(file, target / name)
