"""Ends a run whose loss has exploded, before a ruined checkpoint can replace a good one."""

from collections.abc import Callable, Sequence

from nbmem.data.examples import Example
from nbmem.errors import Diverged

EXPLODED_RATIO = 10  # A loss has exploded if it is this many times the base model's.
EXPLODED_STEPS = 5  # After so many such steps in a row, the run is checked.


class DivergenceGuard:
    """Compares the loss with the base model's, and raises `Diverged` if it has exploded.

    `base_loss` is None if it is unknown or not finite, which turns the guard off. `measure` returns the model's
    current loss on some examples.
    """

    def __init__(
        self,
        base_loss: float | None,
        measure: Callable[[Sequence[Example]], float],
        validation: Sequence[Example],
        *,
        lr: float,
        default_lr: float,
    ) -> None:
        self._base_loss = base_loss
        self._measure = measure
        self._validation = validation
        self._lr = lr
        self._default_lr = default_lr
        self._exploded_steps = 0

    def note_step(self, loss: float) -> bool:
        """Take a step's training loss. Return whether enough in a row have exploded for `check` to be due."""
        if not self._has_exploded(loss):
            self._exploded_steps = 0
            return False
        self._exploded_steps += 1
        return self._exploded_steps % EXPLODED_STEPS == 0

    def check(self, step: int, batch: Sequence[Example], saved_step: int) -> None:
        """Raise if the run has diverged.

        The loss must have exploded on both the step's batch and the validation data, because a bad batch raises only
        the first, and overfitting only the second.
        """
        loss = self._measure(batch)
        if self._validation and self._has_exploded(loss):
            loss = self._measure(self._validation)
        if not self._has_exploded(loss):
            return
        kind = "validation loss" if self._validation else "loss"
        message = f"The run diverged: by step {step} its {kind} went from {self._base_loss:.4g} to {loss:.4g}. "
        if self._lr > 2 * self._default_lr:
            message += (
                f"Most likely `lr={self._lr:g}` is too high, as the default is {self._default_lr:g}. "
                "Lower it, in a new run."
            )
        else:
            message += (
                "The likely causes are too high an `lr`, `clipping=off` and damaged data. Fix that, in a new run."
            )
        if saved_step:
            message += f" The last good checkpoint, of step {saved_step}, is kept for `nbmem export`."
        raise Diverged(message)

    def _has_exploded(self, loss: float) -> bool:
        if self._base_loss is None:
            return False
        # The floor of 1 keeps the limit above the noise of a diffusion loss, and above any rise of a loss near 0.
        limit = EXPLODED_RATIO * max(self._base_loss, 1)
        return not loss < limit  # Written so that NaN counts as exploded.
