"""The trained tensors alone, in full precision."""

from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.errors import InputError
from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.saved_weights import SavedWeights


def write(file: Path, family: "Family", weights: "SavedWeights") -> None:
    from nbmem.memory.tensor_files import write_tensors

    if weights.adapter:
        raise InputError(
            "All that was trained is an adapter, which is smaller still. Use `format=lora`.", setting="format"
        )
    if weights.is_delta:
        raise InputError(
            f"{weights.saved[0]} is a delta already. Leave out `format`, to make the whole model of it.",
            setting="format",
        )
    specs = {name: weights.spec(name) for name in weights.trained_names}
    write_tensors(file, specs, weights.slices, metadata=weights.header())


FORMAT = ExportFormat(
    name="trained",
    help="One file with only the parts that trained. `nbmem merge` makes the model of it.",
    write=write,
    suffix=".safetensors",
    suits=lambda recipe, source: not recipe.lora,
)
