"""What the base model makes of each example, for a loss that compares the trained model with it, as DPO's does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nbmem.data.examples import Example
from nbmem.models.model import Tensors


@dataclass
class Reference:
    """A few numbers for each example. `training/references.py` fills them in, before a task's loss needs them."""

    # Returns a signed 64-bit digest of all that an example's numbers depend on, or None if it needs none.
    key: Callable[[Example], int | None]
    # Runs a model on a batch, and returns a row of numbers for each example.
    compute: Callable[[Any, Tensors], Tensor]
    settings: tuple[Any, ...] = ()  # The values of the options that change the base model.
    values: dict[int, list[float]] = field(default_factory=dict)  # By key.

    def missing(self, examples: Iterable[Example]) -> list[Example]:
        """Return the examples whose numbers are not known yet, each once."""
        by_key = {self.key(example): example for example in examples}
        return [example for key, example in by_key.items() if key is not None and key not in self.values]
