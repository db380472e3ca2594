"""What the parts of an update are handed: a trained weight with its state, and the settings that govern updates."""

from dataclasses import dataclass

from torch import Tensor

from nbmem.memory.torch_compat import is_sharded
from nbmem.recipe import Decided


@dataclass(frozen=True, kw_only=True)
class UpdateSettings:
    """The settings of a recipe that decide how weights are updated. `Recipe` documents each."""

    optimizer: str
    lr: float
    weight_decay: float
    clipping: str
    max_grad_norm: float
    step_in_backward: bool
    precision: str  # The one that the model computes in, so `fp16-true` for `int12`.
    seed: int

    @classmethod
    def of(cls, recipe: Decided) -> "UpdateSettings":
        return cls(
            optimizer=recipe.optimizer,
            lr=recipe.lr,
            weight_decay=recipe.weight_decay,
            clipping=recipe.clipping,
            max_grad_norm=recipe.max_grad_norm,
            step_in_backward=recipe.step_in_backward,
            precision=recipe.compute_precision,
            seed=recipe.seed,
        )


@dataclass(frozen=True, eq=False)
class TrainedWeight:
    """One parameter that trains."""

    name: str
    weight: Tensor  # It receives the gradient.
    stored: Tensor  # It holds the values: the weight itself, or its int12 codes.
    state: dict[str, Tensor]  # The optimizer's state. If the weight is sharded, only for this rank's rows.

    @property
    def gradient(self) -> Tensor:
        assert self.weight.grad is not None
        return self.weight.grad

    @property
    def is_packed(self) -> bool:
        return self.stored is not self.weight

    @property
    def is_sharded(self) -> bool:
        return is_sharded(self.weight)
