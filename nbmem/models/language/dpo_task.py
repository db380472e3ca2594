"""Direct preference optimization (Rafailov et al., 2023): make the chosen answer likelier than the rejected one.

For an answer, r = log p(model) - log p(base), summed over its tokens. A pair costs

    -log sigmoid(beta * (r(chosen) - r(rejected)))

which is ln 2 while the model is its base. The base's two log-probabilities never change, so they are computed once
(see `training/references.py`) and join the batch as inputs. A pair is one example whose tensors have two rows, so that
no micro-batch or rank parts them, and so that packing computes their prompt once.
"""

import heapq
import math
import random
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nbmem.data.examples import Example, Listing
from nbmem.metrics import Tallies
from nbmem.models.language import batches, packing
from nbmem.models.language.model import IGNORED, CausalModel
from nbmem.models.language.pairs import Pair, PairSize, sizes_of, tokenize_pairs
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import id_type
from nbmem.models.language.supervised_task import SEQUENCE_OVERHEAD_BYTES, STEP_TOKENS
from nbmem.models.language.tasks import LanguageTask
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.reference import Reference

# Published recipes train DPO at a tenth to a fortieth of their supervised learning rate, with larger batches than ours.
LR_SHARE = 0.1
TIE_NATS = 1e-3  # A smaller margin is within the rounding of a sum of fp32 log-probabilities.


class DpoTask(LanguageTask):
    """Takes pairs of a chosen and a rejected answer."""

    objective = "dpo"
    padding: ClassVar[Mapping[str, float]] = {"labels": IGNORED}
    lr_share = LR_SHARE
    uses_dropout = False  # The reference has none, and with it the margins would be mostly noise.

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        super().__init__(model, processor, options)
        self._beta: float = options["beta"]
        self._reference = Reference(_key, self.log_probabilities, settings=tuple(options["new_tokens"]))
        self.reference = self._reference
        # The cache of `_sizes`, by the `id` of a list of examples. It holds the list too, so the id is not reused.
        self._known_sizes: dict[int, tuple[Sequence[Example], list[PairSize]]] = {}

    def preprocess(self, listing: Listing) -> Listing:
        return tokenize_pairs(listing, self.processor)

    def preprocessing_bytes(self, examples: Sequence[Example]) -> int:
        if not examples or isinstance(examples[0], Pair):
            return 0
        id_bytes = id_type(self.model.architecture.vocabulary_rows).itemsize
        sizes = self._sizes(examples)
        return sum(id_bytes * (size.longer + size.shorter) + 2 * SEQUENCE_OVERHEAD_BYTES for size in sizes)

    # From examples to batches.

    def default_batch_size(self, examples: Sequence[Example], family_default: int) -> int:
        longest = max(size.longer for size in self._sizes(examples))
        return max(1, min(family_default, STEP_TOKENS // longest))

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Any]]:
        shuffled = super().batches(examples, batch_size, rng)
        return batches.regroup_by_length(shuffled, rng) if isinstance(examples[0], Pair) else shuffled

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Any]]:
        return super().validation_batches(sorted(examples, key=batches.by_tokens), batch_size)

    def inputs(self, example: Pair, generator: torch.Generator, training: bool) -> Tensors:
        chosen, rejected = batches.row_inputs(example), batches.row_inputs(example.rejected)
        inputs = {
            name: pad_sequence(
                [chosen[name], rejected[name]], batch_first=True, padding_value=self.padding.get(name, 0)
            )
            for name in chosen
        }
        # It is unknown only in the pass that computes it.
        return inputs | {"reference": torch.tensor(self._reference.values.get(example.digest, [math.nan, math.nan]))}

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        sizes = self._sizes(examples)
        packs = self.model.packs({})
        by_cost = attrgetter("packed" if packs else "longer")
        # An epoch's last batch is filled up with repeated pairs, so the largest may be in one batch twice.
        largest = heapq.nlargest(batch_size, sizes, key=by_cost)
        repeats = [largest[at % len(largest)] for at in range(-len(sizes) % batch_size)]
        worst = heapq.nlargest(batch_size, largest + repeats, key=by_cost)

        ids = torch.empty(2, max(size.longer for size in sizes), dtype=torch.long)
        # The dry run takes every label for a trained one, so it is given only as many as an answer can have.
        longest_answer = max(size.longer - size.shared for size in sizes)
        inputs = {"ids": ids, "labels": ids[:, :longest_answer], "reference": torch.empty(2)}
        if packs:
            lengths = [length for size in worst for length in (size.longer, size.shorter)]
            shared = [length for size in worst for length in (0, size.shared)]
            inputs |= packing.dry_inputs(lengths, 0, shared_with_previous=shared)
        return [(len(worst), inputs)]

    def _sizes(self, examples: Sequence[Example]) -> list[PairSize]:
        """Return the pairs' sizes. Without data, there is one pair that is as long as `max_tokens` allows."""
        if id(examples) not in self._known_sizes:
            self._known_sizes[id(examples)] = examples, sizes_of(examples, self.processor)
        max_tokens = self.processor.max_tokens
        return self._known_sizes[id(examples)][1] or [PairSize(max_tokens, max_tokens, 0)]

    # The loss and the metric.

    def log_probabilities(self, model: Any, batch: Tensors) -> Tensor:
        """Return, for each pair, the log-probability of its chosen answer and of its rejected one."""
        labels = batch["labels"]
        rows = batch | {"ids": batch["ids"].flatten(0, 1), "labels": labels.flatten(0, 1)}
        losses, places = self.model.token_losses(model, rows)
        # Each loss goes back to its own place before the sum, because `index_add` is not reproducible on CUDA.
        in_place = losses.new_zeros(labels.numel()).index_copy(0, places, losses)
        return -in_place.view(labels.shape).sum(-1)

    def margins(self, model: Any, batch: Tensors) -> Tensor:
        """Return, for each pair, how much more the chosen answer has gained on the base than the rejected one."""
        gains = self.log_probabilities(model, batch) - batch["reference"]
        return gains[:, 0] - gains[:, 1]

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        losses = self._losses(self.margins(model, batch))
        return losses.sum(), losses.new_full((), len(losses))

    def _losses(self, margins: Tensor) -> Tensor:
        return F.softplus(-self._beta * margins)  # It equals -log sigmoid(beta * margin).

    def metrics(self, examples: Sequence[Example]) -> list[str]:
        return ["preferred"]

    def tallies(self, trainer: LoadedModel, batch: Tensors) -> Tallies:
        """Return each pair's loss, and whether it is in the right order. A tie, as the base has, counts as half."""
        margins = self.margins(trainer.model, batch)
        preferred = [0.5 if abs(margin) < TIE_NATS else float(margin > 0) for margin in margins.tolist()]
        losses = self._losses(margins).tolist()
        return {"loss": [(loss, 1) for loss in losses], "preferred": [(one, 1) for one in preferred]}

    def origin(self, example: Example) -> Hashable:
        """Return the prompt's group. Pairs that were ranked from the same few answers are one piece of evidence."""
        return example.group


def _key(example: Example) -> int | None:
    return example.digest if isinstance(example, Pair) else None


TASK = DpoTask
