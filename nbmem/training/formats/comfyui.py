"""One file in a diffusion model's original layout. Each family's exporter knows that layout, in `export_as`."""

from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.saved_weights import SavedWeights

_WITH_A_UNET = ("sd", "sdxl")
_WITH_A_TRANSFORMER = ("flux", "klein", "wan", "zimage")


def _format(name: str, help: str, families: tuple[str, ...]) -> ExportFormat:
    def write(file: Path, family: "Family", weights: "SavedWeights") -> None:
        family.exporter.export_as(name, file, weights)

    return ExportFormat(name=name, help=help, write=write, suffix=".safetensors", families=families)


FORMAT = _format("comfyui", "One file in the original layout, which ComfyUI loads.", _WITH_A_UNET + _WITH_A_TRANSFORMER)
FORMAT_FP16 = _format("comfyui-fp16", "One file for ComfyUI, all in fp16.", _WITH_A_UNET)
FORMAT_FP8 = _format("comfyui-fp8", "One file for ComfyUI, with its matrices rounded to 8 bits.", _WITH_A_TRANSFORMER)
