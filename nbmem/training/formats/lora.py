"""A LoRA adapter: a LoRA run's own, or the one that is nearest to a full fine-tune."""

from pathlib import Path
from typing import TYPE_CHECKING

from nbmem.errors import InputError
from nbmem.training.formats import ExportFormat

if TYPE_CHECKING:
    from nbmem.models.family import Family
    from nbmem.training.adapter import Adapter
    from nbmem.training.saved_weights import SavedWeights

DEFAULT_RANK = 32  # Of an adapter that is extracted.


def write(folder: Path, family: "Family", weights: "SavedWeights", rank: int | None = None) -> None:
    from nbmem.training.adapter_files import write_adapter

    adapter = weights.adapter or _extract(family, weights, rank or DEFAULT_RANK)
    if rank and rank != adapter.rank:
        raise InputError(
            f"This run's adapter has the rank {adapter.rank}. Leave out `rank`, which is for full fine-tunes.",
            setting="rank",
        )
    write_adapter(folder, adapter, weights.model, family.exporter, weights.header())


def _extract(family: "Family", weights: "SavedWeights", rank: int) -> "Adapter":
    """Return the adapter nearest to a full fine-tune. What that changed outside the blocks' linear layers is lost."""
    from torch import Tensor

    from nbmem.techniques.lora import adaptable, is_transposed
    from nbmem.training.adapter import Adapter

    layers = adaptable(weights.model, family.model.blocks(weights.model))
    trained = [name for name in layers if f"{name}.weight" in weights.trained_names]
    if not trained:
        raise InputError(
            "No linear layer of the blocks was trained, so there is no adapter. Use `format=delta`.", setting="format"
        )

    def change_of(name: str) -> Tensor:
        change = weights.read(f"{name}.weight").float() - weights.base.read(f"{name}.weight")
        return change.T if is_transposed(layers[name]) else change

    return Adapter.nearest(change_of, trained, rank)


FORMAT = ExportFormat(
    name="lora",
    help="A small add-on to the base model, which peft or diffusers loads. It only approximates a full fine-tune.",
    write=write,
    options=("rank",),
)
