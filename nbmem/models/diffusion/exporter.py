"""The Exporter of a family that is a diffusers pipeline."""

from pathlib import Path

from nbmem.models.diffusion.pipeline import write_json
from nbmem.models.diffusion.task import CALL_FILE, LatentTask
from nbmem.models.exporter import ExportedWeights, Exporter


class PipelineExporter(Exporter):
    """Writes the whole pipeline, and a file of the call arguments that match the training, such as the size."""

    links_checkpoint = True

    def __init__(self, task: LatentTask) -> None:
        super().__init__(task.model.source)
        self.task = task
        self.model = task.model

    def export(self, folder: Path, weights: ExportedWeights) -> None:
        self.model.pipeline.export(folder, self.model.component, weights)
        write_json(folder / CALL_FILE, self.task.pipeline_call())
