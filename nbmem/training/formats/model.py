"""The whole model, in the layout that its own library loads."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.saved_weights import SavedWeights


def write(folder: Path, family: "Family", weights: "SavedWeights") -> None:
    family.exporter.export(folder, weights)
    if weights.saved[0].is_dir():
        _copy_files_beside_adapter(weights.saved[0], folder)


def _copy_files_beside_adapter(adapter_folder: Path, folder: Path) -> None:
    """Give a merged model what nbmem wrote beside its adapter, such as the chat template that it was trained on."""
    from nbmem.runs.folder import Export
    from nbmem.training.adapter_files import ADAPTER_FILES

    record = Export.read(adapter_folder)
    if not record:
        return
    for file in adapter_folder.iterdir():
        if file.name in record.files and file.name not in ADAPTER_FILES:
            shutil.copyfile(file, folder / file.name)


FORMAT = ExportFormat(
    name="model",
    help="The usual choice: the whole model, as a folder that transformers, diffusers or the model's own code loads.",
    write=write,
)
