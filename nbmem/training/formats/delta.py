"""The change from the base model, in 4 bits. `training/delta.py` has the layout."""

from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.errors import InputError
from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.saved_weights import SavedWeights


def write(file: Path, family: "Family", weights: "SavedWeights") -> None:
    if weights.adapter:
        raise InputError(
            "All that was trained is an adapter, which is smaller still. Use `format=lora`.", setting="format"
        )
    if weights.is_delta and len(weights.saved) == 1 and weights.strength == 1:
        weights.copy_saved_file(file)
        return
    specs = {name: weights.spec(name) for name in weights.trained_names}
    base = weights.base.as_base()
    base.write_delta(file, specs, weights.read, metadata=weights.header())


FORMAT = ExportFormat(
    name="delta",
    help="One small file to keep or send: the change from the base model. `nbmem merge` makes the model of it.",
    write=write,
    suffix=".safetensors",
    suits=lambda recipe, source: not recipe.lora,
)
