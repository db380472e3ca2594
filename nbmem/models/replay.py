"""What a family needs to measure forgetting and to train against it: recordings of its base model on general inputs.

The problem: to stay close to the base, a model must be compared with it, and there is no room for both.

The method: before the first step, the base runs over some general inputs, and its likeliest next tokens are recorded
with their probabilities p. Later the model gives its own probabilities q of those tokens. All other tokens count as
one, the rest, so that both distributions are whole:

    KL = sum(p * log(p / q)) + p_rest * log(p_rest / q_rest)

This is zero, with no gradient, while the model is the base, and it is never more than the KL over all tokens.

A recording is a row of tensors, which are padded with zeros in a batch:

    ids            [tokens]               what the model reads
    places         [scored]               the indices of the ids after which the next token is scored
    top_ids        [scored, TOP_TOKENS]   the base's likeliest next tokens
    top_log_probs  [scored, TOP_TOKENS]   their log-probabilities
    weights        [scored]               how much each place counts in training
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from nbmem.data.examples import Example
from nbmem.models.model import LoadedModel, Tensors

TOP_TOKENS = 32
DEFAULT_SHARE = 0.25
MOST_HELD_OUT = 16  # The general inputs that measure drift, and are never replayed.
# Added to the rest on both sides. Where the top tokens have nearly all the probability, rounding decides the rest.
LEAST_REST = 1e-4


class Recording(NamedTuple):
    """A recording's tensors, with its clip where the model must hear that again."""

    tensors: Tensors
    example: Example | None = None


class Replay(ABC):
    """Makes a family's recordings, and scores a model against them. `given` is always what `replay_data` holds."""

    # What an example's recording depends on, as for an `Encoder`. With "file", replay also needs the example itself.
    reads: ClassVar[Literal["file", "text"]]

    def default_share(self, training: Sequence[Example]) -> float:
        """Return the value of `replay` for `auto`."""
        return DEFAULT_SHARE

    def can_change(self, model: nn.Module) -> bool:
        """Return whether general inputs reach any of the weights that train."""
        return True

    @abstractmethod
    def held_out(self, given: Sequence[Example]) -> list[Example]:
        """Return the general inputs on which drift is measured."""

    @abstractmethod
    def to_replay(self, given: Sequence[Example], count: int) -> list[Example]:
        """Return up to `count` other general inputs. A larger count only adds to them."""

    @property
    @abstractmethod
    def recorded_at_once(self) -> int:
        """The most examples that `record` is given."""

    def settings(self) -> tuple[Any, ...]:
        """Return all that recordings depend on, beside the base's weights and the example."""
        return ()

    @abstractmethod
    def record(self, trainer: LoadedModel, examples: Sequence[Any]) -> list[Tensors]:
        """Run the base on these examples, and return their recordings, on the host."""

    @abstractmethod
    def log_probs(self, model: Any, batch: Tensors) -> Tensor:
        """Return the model's fp32 log-probabilities of a batch's `top_ids`, in their shape."""

    def answers(self, trainer: LoadedModel) -> dict[str, str]:
        """Return the model's answers to a few general prompts, for the user to compare before and after."""
        return {}

    # For the forecast.

    @abstractmethod
    def largest_recording(self, given: Sequence[Example]) -> Tensors:
        """Return a recording of the largest size. Only shapes and dtypes count."""

    @abstractmethod
    def dry_writing(self, trainer: LoadedModel, batch: Tensors) -> Callable[[], object]:
        """Get ready to write the last token of the longest recordings, and return the function that writes it."""

    @abstractmethod
    def writing_passes(self, given: Sequence[Example], count: int) -> int:
        """Return how many such passes it takes to record the held-out inputs and `count` others."""

    # The loss.

    def divergences(self, model: Any, batch: Tensors) -> Tensor:
        """Return the KL from the base at each of a batch's `places`. That of padding has no meaning, but is finite."""
        base, own = batch["top_log_probs"], self.log_probs(model, batch)
        base_rest = (1 - base.exp().sum(-1)).clamp(min=0) + LEAST_REST
        own_rest = (1 - own.exp().sum(-1)).clamp(min=0) + LEAST_REST
        return (base.exp() * (base - own)).sum(-1) + base_rest * (base_rest / own_rest).log()

    def loss(self, model: Any, batch: Tensors) -> tuple[Tensor, Tensor]:
        """Return the weighted KL of a batch as a sum and a count, as `Task.loss` does."""
        weights = batch["weights"]
        return (self.divergences(model, batch) * weights).sum(), weights.sum()


def likeliest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and the log-probabilities of each row's likeliest tokens, on the logits' device."""
    top_logits, top_ids = logits.topk(min(TOP_TOKENS, logits.shape[-1]))
    return top_ids, top_logits - logits.logsumexp(-1, keepdim=True)


def recording(ids: Sequence[int], places: Sequence[int], top_ids: Tensor, top_log_probs: Tensor) -> Tensors:
    """Return a recording in which every place has the weight 1."""
    return {
        "ids": torch.tensor(ids),
        "places": torch.tensor(places),
        "top_ids": top_ids.int(),
        "top_log_probs": top_log_probs.clone(),  # A view would keep all that it was cut from.
        "weights": torch.ones(len(places)),
    }


def empty_recording(tokens: int, scored: int) -> Tensors:
    """Return a recording of this size, for a forecast."""
    top = torch.zeros(scored, TOP_TOKENS)
    return recording([0] * tokens, [0] * scored, top, top)
