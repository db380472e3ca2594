"""Lets a base model write general text, from a word or two, and records what it thought likely on the way.

A chat model can write both sides. After the template's opening of a user's turn it goes on as a user would, and after
the template's closing of that turn it answers. Left alone it writes long requests, all alike. So each prompt is given
its first words, and is urged to end soon: forgetting shows first on short questions, and short rows are cheap.

All rows take one token in each pass, whether they choose it or are given it. So they need no padding and no mask, the
template's opening is computed once, and a row that has ended leaves the batch. Each row has its own seed, and so does
not depend on its neighbours.
"""

import inspect
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from nbmem.data.conversations import USER, Turn
from nbmem.memory.torch_compat import on_host
from nbmem.models.language.processor import TextProcessor
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.replay import likeliest, recording
from nbmem.seeds import seed_for

PROMPT_OPENINGS = (
    *("What is the", "How many", "Write a", "Who", "I", "Which", "Name", "Is", "What do", "Translate", "Where", "Hi"),
    *("What", "Why", "Give me", "Who was", "How do", "The", "What are", "When", "Tell me", "Can you", "What is"),
    *("Explain", "In", "My", "How", "List", "What does", "Calculate", "Does", "Describe", "Please", "Do you", "If"),
    *("Which", "What", "Say", "Define", "Are", "Thanks", "Convert", "¿Qué", "How much", "Suggest", "什么", "Wie"),
)
TEXT_OPENINGS = (
    *("The", "In", "A", "When", "I", "This", "It is", "Q:", "We", "There are", "If you", "On", "def", "She", "One of"),
    *("The first", "How", "Scientists", "After", "To", "Most", "What", "He", "For", "1.", "La", "Today", "An", "Die"),
)
FEWEST_PROMPT_TOKENS = 3
TEXT_TOKENS = 24
# Chats take these values in turn. An urge multiplies the probability of a token that ends the prompt's sentence.
ANSWER_TOKENS = (8, 12, 24, 8, 12)
PROMPT_TOKENS = (8, 12, 16)
URGES_TO_END = (1000, 100, 10)
ANSWER_TEMPERATURE = 0.7
# A model that has forgotten how to chat goes wrong at the answer's first token, and cannot recover from that.
FIRST_TOKEN_WEIGHT = 3.0
SENTENCE_ENDS = ("?", ".", "!", "？", "。")
_PLACEHOLDER = "\ufdd2"  # A Unicode noncharacter, to find where the template puts a prompt.


class Decoder:
    """Runs a network a token at a time, with its cache."""

    def __init__(self, trainer: LoadedModel) -> None:
        network: Any = trainer.model
        self._decoder = network.get_decoder()
        self._head = network.get_output_embeddings()
        self._device = trainer.device
        self._cache: Any = None
        self._without_cache: Tensor | None = None  # All ids so far, for the few old models that keep no cache.
        # transformers has renamed this argument.
        takes_cache = "cache" in inspect.signature(type(self._decoder).forward).parameters
        self._cache_name = "cache" if takes_cache else "past_key_values"

    def read(self, rows: Sequence[Sequence[int]]) -> Tensor:
        """Go on with these ids, which are equally many for each row. Return each row's last hidden state."""
        ids = torch.tensor(rows, device=self._device)
        if self._without_cache is not None:
            ids = torch.cat([self._without_cache, ids], 1)
        cache = {} if self._cache is None else {self._cache_name: self._cache}
        output = self._decoder(input_ids=ids, use_cache=True, **cache)
        self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        if self._cache is None:
            self._without_cache = ids
        return output[0][:, -1]

    def select(self, rows: Sequence[int]) -> None:
        """Go on with only these rows. One that is named several times is copied."""
        indices = torch.tensor(rows, device=self._device)
        if self._without_cache is None:
            self._cache.reorder_cache(indices)
        else:
            self._without_cache = self._without_cache[indices]

    def likeliest(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids and the log-probabilities of the likeliest tokens after these hidden states."""
        return likeliest(self._head.squash.apply_(self._head(hidden)))


@dataclass(frozen=True)
class Frame:
    """What a chat template writes before the first prompt, and the ids from that prompt to its answer."""

    before: str
    after_ids: tuple[int, ...]

    @classmethod
    def of(cls, processor: TextProcessor) -> "Frame":
        """Probe the processor's template."""
        before, _, after = processor.template.prompt([Turn(USER, _PLACEHOLDER)]).partition(_PLACEHOLDER)
        return cls(before, tuple(processor.sequencer.pieces.encode_after(before + "?", after)))


class Draft:
    """One text that is being written: a chat if it has a `frame`, or else plain text. `number` decides all else."""

    def __init__(self, number: int, processor: TextProcessor, frame: Frame | None) -> None:
        self._pieces = processor.sequencer.pieces
        self._rng = random.Random(seed_for("general text", number))
        self._stop_ids = set(processor.stop_ids())
        self._control_ids = self._stop_ids | set(processor.tokenizer.all_special_ids)
        self._most_tokens = processor.context_tokens or math.inf
        self._frame = frame
        self._top_ids: list[Tensor] = []
        self._top_log_probs: list[Tensor] = []
        self._answer_start: int | None = None  # The index of the first token that is scored, once that is known.
        if frame:
            opening = PROMPT_OPENINGS[number % len(PROMPT_OPENINGS)]
            self.ids = self._pieces.encode(frame.before + opening).tolist()
            self._prompt_start = len(self._pieces.encode(frame.before))
            self._prompt_tokens = PROMPT_TOKENS[number % len(PROMPT_TOKENS)]
            self._urge = URGES_TO_END[number % len(URGES_TO_END)]
            self._answer_tokens = ANSWER_TOKENS[number % len(ANSWER_TOKENS)]
        else:
            self.ids = processor.sequencer.text_ids(TEXT_OPENINGS[number % len(TEXT_OPENINGS)]).tolist()
            self.ids = self.ids[: processor.context_tokens]
            self._answer_start = len(self.ids)
            self._answer_tokens = TEXT_TOKENS

    def go_on(self, top_ids: Tensor, top_log_probs: Tensor) -> None:
        """Take what the model thinks likely after all of `ids`, and add to them unless the text has ended."""
        if self._answer_start is None:
            self._go_on_with_prompt(top_ids.tolist(), top_log_probs)
            return
        self._top_ids.append(top_ids)
        self._top_log_probs.append(top_log_probs)
        temperature = ANSWER_TEMPERATURE if self._frame else 1.0
        token = self._choose(top_ids.tolist(), (top_log_probs / temperature).exp().tolist())
        has_room = len(self._top_ids) < self._answer_tokens and len(self.ids) < self._most_tokens
        if has_room and token not in self._stop_ids:
            self.ids.append(token)

    def _go_on_with_prompt(self, candidates: list[int], log_probs: Tensor) -> None:
        assert self._frame
        texts = {token: self._pieces.decode([token]) for token in candidates}
        ends = {token for token, text in texts.items() if text.strip() in SENTENCE_ENDS}
        length = len(self.ids) - self._prompt_start
        urge = self._urge if length >= FEWEST_PROMPT_TOKENS else 1
        weights = [
            probability * (urge if token in ends else 1)
            for token, probability in zip(candidates, log_probs.exp().tolist(), strict=True)
        ]
        token = self._choose(candidates, weights)
        is_over = token in self._control_ids or "\n" in texts[token]
        if not is_over:
            self.ids.append(token)
        if is_over or token in ends or length + 1 >= self._prompt_tokens:
            self.ids += self._frame.after_ids
            self._answer_start = len(self.ids)

    def _choose(self, candidates: list[int], weights: list[float]) -> int:
        if not 0 < sum(weights) < math.inf:  # The model overflows, which the first validation will report.
            return candidates[0]
        return self._rng.choices(candidates, weights)[0]

    def recording(self) -> Tensors:
        """Return the finished text as a recording, in which only the answer is scored."""
        places = range(len(self.ids) - len(self._top_ids), len(self.ids))
        row = recording(self.ids, places, torch.stack(self._top_ids), torch.stack(self._top_log_probs))
        if self._frame:
            row["weights"][0] = FIRST_TOKEN_WEIGHT
        return row


def write(trainer: LoadedModel, drafts: Sequence[Draft]) -> list[Tensors]:
    """Finish the drafts in one batch, and return their recordings."""
    decoder = Decoder(trainer)
    column = _common_start(drafts)
    if column:
        decoder.read([drafts[0].ids[:column]])
        decoder.select([0] * len(drafts))
    writing = list(drafts)
    while writing:
        hidden = decoder.read([[draft.ids[column]] for draft in writing])
        column += 1
        top_ids, top_log_probs = decoder.likeliest(hidden)
        with on_host():
            for draft, ids, log_probs in zip(writing, top_ids.cpu(), top_log_probs.cpu(), strict=True):
                if len(draft.ids) == column:
                    draft.go_on(ids.clone(), log_probs.clone())
        unfinished = [row for row, draft in enumerate(writing) if len(draft.ids) > column]
        if 0 < len(unfinished) < len(writing):
            decoder.select(unfinished)
        writing = [writing[row] for row in unfinished]
    with on_host():
        return [draft.recording() for draft in drafts]


def _common_start(drafts: Sequence[Draft]) -> int:
    """Return how many ids all the drafts begin with, short of any draft's last."""
    columns = zip(*(draft.ids[:-1] for draft in drafts), strict=False)
    count = 0
    for column in columns:
        if len(set(column)) > 1:
            break
        count += 1
    return count
