"""Supervised fine-tuning: the cross-entropy of each answer's tokens, or of every token of a plain text."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from nbmem.data.examples import Example, Listing
from nbmem.metrics import Tallies
from nbmem.models.language import batches, packing
from nbmem.models.language.lengths import estimate_sequences, shared_start_tokens
from nbmem.models.language.model import IGNORED, CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.scoring import ScoredTask
from nbmem.models.language.sequences import Sized, id_type
from nbmem.models.model import LoadedModel, Tensors

STEP_TOKENS = 4096  # The most tokens in a default batch. An 8 B model takes that as one micro-batch on a T4.
LARGEST_FOR_FULL_STEP = 8_300_000_000  # With more parameters, only half as many tokens keep a free Colab off its disk.
SEQUENCE_OVERHEAD_BYTES = 500  # The Python objects around one sequence's ids, and its place in an epoch's order.


class SupervisedTask(ScoredTask):
    """Takes conversations and passages. It is the task for any data that no other task claims."""

    padding: ClassVar[Mapping[str, float]] = {"labels": IGNORED}
    has_one_right_output = True

    def __init__(self, model: CausalModel, processor: TextProcessor, options: Mapping[str, Any]) -> None:
        super().__init__(model, processor, options)
        self._may_pack = options["pack"] is not False
        # The cache of `_sized`, by the `id` of a list of examples. It holds the list too, so the id is not reused.
        self._estimates: dict[int, tuple[Sequence[Example], list[Sized]]] = {}

    def preprocess(self, listing: Listing) -> Listing:
        return self.processor.tokenize(listing)

    def preprocessing_bytes(self, examples: Sequence[Example]) -> int:
        """Return the host RAM that the examples' tokens will take, if they are not tokenized yet."""
        if not examples or isinstance(examples[0], Sized):
            return 0
        id_bytes = id_type(self.model.architecture.vocabulary_rows).itemsize
        return sum(id_bytes * sequence.tokens + SEQUENCE_OVERHEAD_BYTES for sequence in self._sized(examples))

    # From examples to batches.

    def default_batch_size(self, examples: Sequence[Example], family_default: int) -> int:
        (longest,) = self._worst_rows(examples, 1)
        is_too_large = self.model.architecture.text_parameters > LARGEST_FOR_FULL_STEP
        step_tokens = STEP_TOKENS // 2 if is_too_large else STEP_TOKENS
        return max(1, min(family_default, step_tokens // longest.tokens))

    def batches(self, examples: Sequence[Example], batch_size: int, rng: random.Random) -> list[list[Any]]:
        sized = self._sized(examples)
        if self._may_pack and self.from_data and self.from_data.get("packs"):
            together = batches.batches_by_conversation(sized, batch_size, rng)
            if together:
                return together
        return batches.regroup_by_length(super().batches(sized, batch_size, rng), rng)

    def validation_batches(self, examples: Sequence[Example], batch_size: int) -> list[list[Any]]:
        return super().validation_batches(sorted(examples, key=batches.by_tokens), batch_size)

    def inputs(self, example: Sized, generator: torch.Generator, training: bool) -> Tensors:
        return batches.row_inputs(example)

    def worst_batches(self, examples: Sequence[Example], batch_size: int) -> list[tuple[int, Tensors]]:
        lengths = [row.tokens for row in self._worst_rows(examples, batch_size)]
        ids = torch.empty(max(lengths), dtype=torch.long)
        # The dry run takes every label for a trained one, so it is given only as many as a row can have.
        most_trained = max((example.trained_tokens for example in self._sized(examples)), default=0) or len(ids)
        inputs = {"ids": ids, "labels": ids[:most_trained]}
        if self._may_pack:
            inputs |= packing.dry_inputs(lengths, shared_start_tokens(examples, self._tokenize_if_downloaded()))
        return [(len(lengths), inputs)]

    def _tokenize_if_downloaded(self) -> Callable[[Listing], Listing] | None:
        return self.processor.sequencer.tokenize if self.processor.tokenizer_folder() else None

    def _sized(self, examples: Sequence[Any]) -> Sequence[Sized]:
        """Return the examples if they are tokenized. A forecast's are not, and get estimates in their place."""
        if not examples or isinstance(examples[0], Sized):
            return examples
        if id(examples) not in self._estimates:
            tokenize = self._tokenize_if_downloaded()
            self._estimates[id(examples)] = examples, estimate_sequences(examples, self.processor.max_tokens, tokenize)
        return self._estimates[id(examples)][1]

    def _worst_rows(self, examples: Sequence[Example], batch_size: int) -> list[Sized]:
        """Return the rows of the largest batch. Without data, each example is as long as `max_tokens` allows."""
        sized = self._sized(examples) or [Sized("", tokens=self.processor.max_tokens)]
        return batches.longest_batch(sized, batch_size)

    # The loss.

    def loss(self, model: Any, batch: Tensors, dtype: torch.dtype, rng: random.Random) -> tuple[Tensor, Tensor]:
        losses, _ = self.model.token_losses(model, batch)
        return losses.sum(), losses.new_full((), len(losses))

    def tallies(self, trainer: LoadedModel, batch: Tensors) -> Tallies:
        if type(self).loss is not SupervisedTask.loss:  # A subclass's own loss can only be taken row by row.
            return super().tallies(trainer, batch)
        losses, _ = self.model.token_losses(trainer.model, batch)
        trained_per_row = (batch["labels"] != IGNORED).sum(1).tolist()
        return {"loss": [(float(row.sum()), len(row)) for row in losses.split(trained_per_row)]}


TASK = SupervisedTask
