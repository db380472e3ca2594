"""Lets a language model answer prompts: the samples of a run, the chat box, and the outputs of its worst examples."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbmem.data.cells import BadRow, clean
from nbmem.data.conversations import USER, Conversation, Turn
from nbmem.data.examples import Example
from nbmem.data.messages import read_prompt
from nbmem.errors import InputError
from nbmem.models.language.generation import Request, answer_all
from nbmem.models.language.lengths import BYTES_PER_TOKEN
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Tokenized
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.sampler import Sampler
from nbmem.runs.folder import Sample

DEFAULT_SAMPLES = 3
SAMPLED_AT_ONCE = 4
ASKED_ANSWER_TOKENS = 512  # An answer that the user waits for may be this long, whatever `sample_tokens` is.
OPENING_CHARACTERS = 100  # Of a plain text, for the model to continue.
DEFAULT_PROMPT_TOKENS = 320  # The default samples prefer prompts up to this long, and the forecast assumes them.
TOKENS_PER_PASS = 16  # Generating about this many tokens takes as long as one example's forward pass.


class TextSampler(Sampler):
    """Answers greedily, with the prompt that training used."""

    def __init__(self, processor: TextProcessor, prompts: Sequence[str], answer_tokens: int) -> None:
        self._processor = processor
        self._prompts = prompts
        self._answer_tokens = answer_tokens
        self.passes_per_sample = answer_tokens // TOKENS_PER_PASS

    @property
    def chats(self) -> bool:
        return self._processor.traits.chats

    def requests(self, asked: Sequence[str], validation: Sequence[Example]) -> list[Request]:
        if asked:
            return [self._request(prompt, max(self._answer_tokens, ASKED_ANSWER_TOKENS)) for prompt in asked]
        if self._prompts:
            return [self._request(prompt, self._answer_tokens) for prompt in self._prompts]
        openings = dict.fromkeys(split_example(example, self._answer_tokens)[0] for example in validation)
        short_first = sorted(openings, key=lambda one: len(one.text) > DEFAULT_PROMPT_TOKENS * BYTES_PER_TOKEN)
        return short_first[:DEFAULT_SAMPLES]

    def sample(self, trainer: LoadedModel, requests: Sequence[Request], stem: Path) -> list[Sample]:
        answers = answer_together(trainer, self._processor, requests)
        return [Sample(request.text, answer) for request, answer in zip(requests, answers, strict=True)]

    def dry_sample(self, trainer: LoadedModel, batch: Tensors) -> None:
        """Run prompts and full-length answers in one forward pass, which makes a KV cache as large as sampling does."""
        count = min(len(self._prompts) or DEFAULT_SAMPLES, SAMPLED_AT_ONCE)
        length = min(batch["ids"].shape[1], DEFAULT_PROMPT_TOKENS) + self._answer_tokens
        network: Any = trainer.model
        output = network.get_decoder()(input_ids=batch["ids"].new_zeros(count, length), use_cache=True)
        network.get_output_embeddings()(output[0][:, -1])

    def _request(self, prompt: str, answer_tokens: int) -> Request:
        """Return the request for a user's prompt, which may be a conversation so far, as JSON."""
        try:
            turns = tuple(read_prompt(prompt))
        except BadRow as reason:
            raise InputError(f"This conversation {reason}.") from None
        if not turns and self.chats:
            turns = (Turn(USER, clean(prompt)),)
        turns = self._processor.with_usual_tools(turns)
        return Request("", turns[-1].text if turns else clean(prompt), turns=turns, answer_tokens=answer_tokens)


def split_example(example: Example, answer_tokens: int) -> tuple[Request, str]:
    """Return an example's opening as a request, and what the data has after it.

    The opening is a conversation up to its first trained tool call or else its first trained answer, or the first
    words of a text.
    """
    source = example.source if isinstance(example, Tokenized) else example
    if isinstance(source, Conversation):
        turns = source.turns
        answers = [at for at, turn in enumerate(turns) if turn.is_trained]
        if isinstance(example, Tokenized):
            answers = answers[answers.index(example.part) :][: len(example.spans)]
        at = next((at for at in answers if turns[at].calls), answers[0])
        expected = turns[at] if turns[at].calls else None
        request = Request("", turns[at - 1].text, turns=turns[:at], answer_tokens=answer_tokens, expected=expected)
        return request, turns[at].shown
    text = example.decoded() if isinstance(example, Tokenized) else example.text
    opening = text[:OPENING_CHARACTERS].rsplit(" ", 1)[0]
    return Request("", opening, answer_tokens=answer_tokens), text[len(opening) :]


def answer_together(trainer: LoadedModel, processor: TextProcessor, requests: Sequence[Request]) -> list[str]:
    """Return the answers to a few requests as the user is shown them, in batches that the forecast allows for."""
    return [answer.shown for answer in answer_all(trainer, processor, requests, least_rows=SAMPLED_AT_ONCE)]
