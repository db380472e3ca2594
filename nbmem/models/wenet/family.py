"""WeNet: speech recognition with Conformer, U2++ and Transformer models."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nbmem.data.clips import Clip
from nbmem.models.catalog import FamilySpec
from nbmem.models.exporter import ExportedWeights, Exporter
from nbmem.models.family import Family
from nbmem.models.predictor import SpeechPredictor
from nbmem.models.recognition import TranscriptSampler
from nbmem.models.source import Source
from nbmem.models.wenet.folder import write_folder
from nbmem.models.wenet.model import WenetModel
from nbmem.models.wenet.task import WenetTask


class WenetSampler(TranscriptSampler):
    """Transcribes one clip at a time, because a batch's padding would leak into the convolutions."""

    def predictor(self, examples: Sequence[Clip]) -> SpeechPredictor:
        return SpeechPredictor(self)


class WenetExporter(Exporter):
    """Writes the folder that `wenet.load_model` takes."""

    def __init__(self, model: WenetModel) -> None:
        super().__init__(model.source)
        self._model = model

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        model = self._model
        state = {name: weights.read(name) for name in weights.names}
        write_folder(folder, self.source.config("train.yaml"), model.config, model.units, model.statistics, state)


def build_family(spec: FamilySpec, source: Source, options: Mapping[str, Any]) -> Family:
    """Put the four parts together. The task gives the model its units, which the exporter then writes."""
    model = WenetModel(source, options["ctc_weight"])
    task = WenetTask(model, max_seconds=options["max_seconds"], is_ctc_weight_chosen=options["ctc_weight"] != "auto")
    return Family(spec, source, options, model, task, WenetSampler(task), WenetExporter(model))
