"""Turns the model that is in memory into the base plus a share of its change, to try it before it is exported."""

from collections.abc import Sequence
from pathlib import Path

from nbmem.memory.tensor_files import TensorFile
from nbmem.techniques.lora import DOWN
from nbmem.training.build import build_frozen_as_asked
from nbmem.training.strength import Blend
from nbmem.training.trainer import Trainer
from nbmem.training.weights import Weights


def load_strength(trainer: Trainer, saved: Sequence[Path], strength: float) -> None:
    """Overwrite the trained tensors with those of the `saved` files at this strength, one at a time."""
    network = trainer.family.model.network()
    empty = build_frozen_as_asked(trainer.family, trainer.recipe)
    trained = Weights(network, empty, trainer.recipe, saved)
    blend = Blend(trained, Weights(network, empty, trainer.recipe), strength)
    host_tables = {table.weight for table in trainer.family.model.host_tables(trainer.model)}
    for name in TensorFile(saved[0]).specs:
        tensor = trainer.engine.tensors[name]
        if tensor in host_tables:  # Host RAM has no room for a second copy.
            blend.read(name, into=tensor.data)
        elif name.endswith(DOWN):  # An adapter's change is a product, of which only the other factor is scaled.
            trainer.engine.overwrite(tensor, trained.read(name))
        else:
            trainer.engine.overwrite(tensor, blend.read(name))
