"""Greedy generation for any number of prompts, in batches that are sized by their tokens.

Generating is bound by latency, not by arithmetic: a batch of 32 takes little longer than one prompt, and offloaded
blocks go to the GPU once per token for all of them. What limits a batch is its KV cache, which grows with its rows
times its longest prompt and answer. So prompts of like length go together, up to a number of tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from nbmem.data.conversations import TextExample, Turn
from nbmem.errors import InputError
from nbmem.models.language.processor import TextProcessor
from nbmem.models.model import LoadedModel

CUT_OFF = " …"


@dataclass(frozen=True, slots=True, kw_only=True)
class Request(TextExample):
    """Turns for the model to answer or, if there are none, a text to continue. `text` is what the user is shown."""

    turns: tuple[Turn, ...] = ()
    answer_tokens: int  # The most that the answer may have.
    expected: Turn | None = None  # The data's own answer, if there is one and it calls tools.


class Answer(NamedTuple):
    """What the model wrote, without the token that it stopped with. Each tool call is a line of JSON at its end."""

    text: str
    is_cut_off: bool  # Whether it reached its limit before it stopped.

    @property
    def shown(self) -> str:
        """Return the text, marked if it is cut off."""
        return self.text + CUT_OFF if self.is_cut_off else self.text


class _Prompt(NamedTuple):
    index_of_request: int
    request: Request
    ids: list[int]
    answer_tokens: int  # The request's limit, or what the model's context leaves if that is less.


def answer_all(
    trainer: LoadedModel,
    processor: TextProcessor,
    requests: Sequence[Request],
    *,
    batch_tokens: int = 0,
    least_rows: int = 0,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Answer]:
    """Return the answer to each request, in order.

    A batch may always have `least_rows`, by default as many as a training step passes through the network at once.
    It takes more while its prompts and answers stay within `batch_tokens`.
    """
    prompts = [_prompt(index, request, processor) for index, request in enumerate(requests)]
    answers: dict[int, Answer] = {}
    for batch in _batches(prompts, least_rows or trainer.batch_size, batch_tokens, processor.context_tokens):
        for prompt, answer in zip(batch, _answer_batch(trainer, processor, batch), strict=True):
            answers[prompt.index_of_request] = answer
        progress(len(answers), len(prompts))
    return [answers[index] for index in range(len(prompts))]


def _prompt(index: int, request: Request, processor: TextProcessor) -> _Prompt:
    ids = processor.prompt_ids(request.turns, request.text)
    context = processor.context_tokens
    if not context:
        return _Prompt(index, request, ids, request.answer_tokens)
    if len(ids) >= context:
        raise InputError(f"The prompt has {len(ids):,} tokens, and the model reads {context:,}. Shorten it.")
    return _Prompt(index, request, ids, min(request.answer_tokens, context - len(ids)))


def _batches(
    prompts: Sequence[_Prompt], least_rows: int, batch_tokens: int, context_tokens: int | None
) -> Iterator[list[_Prompt]]:
    """Group the prompts, longest first, so that a batch that is too large fails before time has gone into others."""
    batch: list[_Prompt] = []
    for prompt in sorted(prompts, key=lambda one: (len(one.ids), one.answer_tokens), reverse=True):
        grown = [*batch, prompt]
        width = len(grown[0].ids) + max(one.answer_tokens for one in grown)
        has_room = len(grown) <= least_rows or len(grown) * width <= batch_tokens
        # Every row goes on until the last has stopped, and none may pass the last position that the model has.
        is_within_context = not context_tokens or width <= context_tokens
        if batch and not (has_room and is_within_context):
            yield batch
            grown = [prompt]
        batch = grown
    if batch:
        yield batch


def _answer_batch(trainer: LoadedModel, processor: TextProcessor, batch: Sequence[_Prompt]) -> list[Answer]:
    stop_ids = processor.stop_ids()
    pad_id = stop_ids[0]
    # Prompts are padded on the left, so that every answer begins in the same column.
    width = max(len(prompt.ids) for prompt in batch)
    ids = [[pad_id] * (width - len(prompt.ids)) + prompt.ids for prompt in batch]
    mask = [[0] * (width - len(prompt.ids)) + [1] * len(prompt.ids) for prompt in batch]
    most_tokens = max(prompt.answer_tokens for prompt in batch)
    settings = GenerationConfig(max_new_tokens=most_tokens, eos_token_id=stop_ids, pad_token_id=pad_id, use_cache=True)
    network: Any = trainer.model
    input_ids, attention_mask = (torch.tensor(values, device=trainer.device) for values in (ids, mask))
    with processor.generation_inputs(trainer, [prompt.request.turns for prompt in batch], input_ids) as further:
        written = network.generate(input_ids, settings, attention_mask=attention_mask, synced_gpus=False, **further)
    rows = written[:, width:].tolist()
    answers = []
    for prompt, row in zip(batch, rows, strict=True):
        text, is_cut_off = _decoded(row[: prompt.answer_tokens], stop_ids, processor)
        if prompt.request.turns:
            text = processor.answers.shown(text, prompt.request.turns, prompt.request.expected)
        answers.append(Answer(text, is_cut_off))
    return answers


def _decoded(written: list[int], stop_ids: Sequence[int], processor: TextProcessor) -> Answer:
    """Return the text up to the first stop token."""
    for at, token in enumerate(written):
        if token in stop_ids:
            return Answer(processor.tokenizer.decode(written[:at]), is_cut_off=False)
    return Answer(processor.tokenizer.decode(written), is_cut_off=True)
