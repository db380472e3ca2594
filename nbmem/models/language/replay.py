"""Replay for language models: on text that the base writes itself, or on the user's own general text."""

import functools
import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbmem.data.conversations import USER, TextExample, Turn
from nbmem.data.examples import Example, Listing
from nbmem.errors import InputError
from nbmem.memory.torch_compat import on_host
from nbmem.models.language import packing, writing
from nbmem.models.language.embedding import take_tied_weight
from nbmem.models.language.generation import Request, answer_all
from nbmem.models.language.lengths import BYTES_PER_TOKEN, TOKENS_PER_TURN
from nbmem.models.language.model import CausalModel
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Tokenized
from nbmem.models.language.writing import Decoder, Draft, Frame
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.replay import DEFAULT_SHARE, MOST_HELD_OUT, Replay, empty_recording, recording
from nbmem.units import GIB

# The prompts that the user sees answered before and after, and the openings for a base that does not chat.
SHOWN_PROMPTS = ("What is the capital of Canada?", "Why is the sea salty?", "Write one sentence about a dog.")
SHOWN_OPENINGS = ("The capital of Canada is", "The sea is salty because", "Once upon a time")
SHOWN_TOKENS = 24

# The size of a written chat. A forecast may have no tokenizer, so it assumes a template with a short system prompt.
BEFORE_PROMPT_TOKENS = 32
AFTER_PROMPT_TOKENS = 8
LONGEST_CHAT_TOKENS = max(writing.PROMPT_TOKENS) + AFTER_PROMPT_TOKENS + max(writing.ANSWER_TOKENS)
USUAL_CHAT_TOKENS = 28
USUAL_BYTES_PER_TOKEN = 4
# `auto` replays this many tokens for each that the task trains on, unless that is outside these shares of the rows.
REPLAYED_PER_TOKEN = 0.2
LEAST_DEFAULT_SHARE = 0.125
SHARE_STEP = 1 / 32
MEASURED_EXAMPLES = 1000

GIVEN_TOKENS = 256  # Of each of the user's general texts, only the start is used.
GIVEN_SCORED_TOKENS = 128
WRITING_CACHE_BYTES = GIB
MOST_WRITTEN_AT_ONCE = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class Unwritten(TextExample):
    """A text for the base to write. Its `variant` is its number."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Given(TextExample):
    """The start of one of the user's general texts."""

    ids: tuple[int, ...]
    places: tuple[int, ...]


class TextReplay(Replay):
    """Drift is measured on written text even with `replay_data`, so that the runs of one base can be compared."""

    reads = "text"

    def __init__(self, model: CausalModel, processor: TextProcessor) -> None:
        self._model = model
        self._processor = processor

    def default_share(self, training: Sequence[Example]) -> float:
        """Return less than the usual share where the examples are shorter than a written chat, to bound the cost."""
        texts = [example.text for example in training[:: max(1, len(training) // MEASURED_EXAMPLES)]]
        if not texts:
            return DEFAULT_SHARE
        # A step computes a system prompt only once.
        shared_bytes = len(os.path.commonprefix(texts).encode())  # noqa: RUF071  These are no paths.
        tokens = (statistics.fmean(len(text.encode()) for text in texts) - shared_bytes) / USUAL_BYTES_PER_TOKEN
        share = round(REPLAYED_PER_TOKEN * tokens / USUAL_CHAT_TOKENS / SHARE_STEP) * SHARE_STEP
        return min(max(share, LEAST_DEFAULT_SHARE), DEFAULT_SHARE)

    def can_change(self, model: nn.Module) -> bool:
        network: Any = model
        parts = network.get_decoder(), network.get_output_embeddings()
        return any(weight.requires_grad for part in parts for weight in part.parameters())

    # The general inputs.

    def held_out(self, given: Sequence[Example]) -> list[Example]:
        return _unwritten(range(self._held_out_count))

    def to_replay(self, given: Sequence[Example], count: int) -> list[Example]:
        if not given:
            return _unwritten(range(MOST_HELD_OUT, MOST_HELD_OUT + count))
        starts: list[Example] = []
        for example in given:
            starts += self._start_of(example)
            if len(starts) == count:
                break
        if not starts:
            raise InputError(
                f"No answer in `replay_data` begins within {self._given_tokens} tokens and ends within `max_tokens`. "
                "Give shorter conversations, or plain text.",
                setting="replay_data",
            )
        return starts

    def _start_of(self, example: Example) -> list[Given]:
        """Return the start of an example, if the model would be trained on any of that."""
        sequences = self._processor.sequencer.tokenize(Listing([example])).examples
        if not sequences:
            return []
        first = sequences[0]
        assert isinstance(first, Tokenized)
        # A place is the index of the token before a trained one.
        places = first.is_trained[1 : self._given_tokens + 1].nonzero()[0][:GIVEN_SCORED_TOKENS].tolist()
        if not places:
            return []
        ids = tuple(first.ids[: places[-1] + 1].tolist())
        return [Given("", repr((ids, places)), ids=ids, places=tuple(places))]

    @property
    def _given_tokens(self) -> int:
        return min(GIVEN_TOKENS, self._processor.max_tokens)

    @property
    def _held_out_count(self) -> int:
        return min(MOST_HELD_OUT, self.recorded_at_once)

    @property
    def recorded_at_once(self) -> int:
        """As many as have a KV cache that is small beside the model's weights, and beside any GPU."""
        config = self._model.architecture.text_config
        # Keys and values of the whole width in 16 bits. Grouped heads need less, and a recurrent state about as much.
        row_bytes = 2 * 2 * config.num_hidden_layers * config.hidden_size * (BEFORE_PROMPT_TOKENS + LONGEST_CHAT_TOKENS)
        return max(2, min(MOST_WRITTEN_AT_ONCE, config.hidden_size // 8, WRITING_CACHE_BYTES // row_bytes))

    def _frame(self) -> Frame | None:
        """Return the template's frame for a chat, or None for a base that can only continue text."""
        processor = self._processor
        template = processor.template
        is_end_of_turn_untrained = processor.stop_ids()[0] in self._model.adapted_rows
        if not template.own_source or is_end_of_turn_untrained:
            return None
        frame = Frame.of(processor)
        longest_prompt = len(processor.sequencer.pieces.encode(frame.before)) + max(writing.PROMPT_TOKENS)
        has_room = longest_prompt + len(frame.after_ids) + SHOWN_TOKENS <= (processor.context_tokens or math.inf)
        return frame if has_room else None

    def settings(self) -> tuple[Any, ...]:
        return self._frame(), self._processor.stop_ids(), sorted(self._model.new_rows.items())

    # Running the model.

    def record(self, trainer: LoadedModel, examples: Sequence[Unwritten | Given]) -> list[Tensors]:
        frame = self._frame()
        drafts = [Draft(one.variant, self._processor, frame) for one in examples if isinstance(one, Unwritten)]
        written = iter(writing.write(trainer, drafts) if drafts else [])
        return [self._record_given(trainer, one) if isinstance(one, Given) else next(written) for one in examples]

    def _record_given(self, trainer: LoadedModel, text: Given) -> Tensors:
        batch = {"ids": torch.tensor([text.ids], device=trainer.device)}
        hidden = self._model.hidden_at(trainer.model, batch, torch.tensor(text.places, device=trainer.device))
        decoder = Decoder(trainer)
        tops = [decoder.likeliest(rows) for rows in hidden.split(self.recorded_at_once)]
        with on_host():
            top_ids, top_log_probs = (torch.cat(parts).cpu() for parts in zip(*tops, strict=True))
            return recording(text.ids, text.places, top_ids, top_log_probs)

    def log_probs(self, model: Any, batch: Tensors) -> Tensor:
        rows, width = batch["ids"].shape
        row_starts = torch.arange(rows, device=batch["ids"].device)[:, None] * width
        scored = batch["weights"].flatten().nonzero()[:, 0]  # The head is too costly to run on padding.
        hidden = self._model.hidden_at(model, batch, (row_starts + batch["places"]).flatten()[scored])
        top_ids = batch["top_ids"].flatten(0, 1)
        tied_weight = take_tied_weight(model.get_input_embeddings())
        losses = model.get_output_embeddings()(hidden, top_ids[scored].long(), tied_weight)
        return losses.new_zeros(top_ids.shape).index_copy(0, scored, -losses).view(batch["top_ids"].shape)

    def answers(self, trainer: LoadedModel) -> dict[str, str]:
        if self._frame():
            requests = [Request("", one, turns=(Turn(USER, one),), answer_tokens=SHOWN_TOKENS) for one in SHOWN_PROMPTS]
        else:
            requests = [Request("", one, answer_tokens=SHOWN_TOKENS) for one in SHOWN_OPENINGS]
        context_tokens = self._processor.context_tokens or math.inf
        requests = [one for one in requests if len(self._processor.prompt_ids(one.turns, one.text)) < context_tokens]
        answers = answer_all(trainer, self._processor, requests, least_rows=len(SHOWN_PROMPTS))
        return {request.text: answer.shown for request, answer in zip(requests, answers, strict=True)}

    # For the forecast.

    def largest_recording(self, given: Sequence[Example]) -> Tensors:
        if given:
            longest_bytes = max(len(example.text.encode()) for example in given)
            tokens = min(self._given_tokens, longest_bytes // BYTES_PER_TOKEN + 2 * TOKENS_PER_TURN)
            return empty_recording(tokens, min(tokens, GIVEN_SCORED_TOKENS))
        tokens = self._longest_written_tokens
        shared_tokens = max(0, tokens - LONGEST_CHAT_TOKENS)
        row = empty_recording(tokens, max(*writing.ANSWER_TOKENS, writing.TEXT_TOKENS))
        return row | packing.dry_inputs([tokens] * MOST_WRITTEN_AT_ONCE, shared_tokens)

    @property
    def _longest_written_tokens(self) -> int:
        tokens = BEFORE_PROMPT_TOKENS + LONGEST_CHAT_TOKENS
        return min(tokens, self._processor.context_tokens or tokens)

    def dry_writing(self, trainer: LoadedModel, batch: Tensors) -> Callable[[], object]:
        decoder = Decoder(trainer)
        decoder.read([[0] * (self._longest_written_tokens - 1)])
        decoder.select([0] * self.recorded_at_once)
        return functools.partial(_write_a_token, decoder, self.recorded_at_once)

    def writing_passes(self, given: Sequence[Example], count: int) -> int:
        written = self._held_out_count + (0 if given else count)
        return math.ceil(written / self.recorded_at_once) * LONGEST_CHAT_TOKENS


def _unwritten(numbers: range) -> list[Example]:
    return [Unwritten("", f"general text {number}", variant=number) for number in numbers]


def _write_a_token(decoder: Decoder, rows: int) -> object:
    return decoder.likeliest(decoder.read([[0]] * rows))
