"""Lets a language model answer prompts: the samples of a run, the chat box, and the outputs of its worst examples."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbmem.data.cells import BadRow, clean
from nbmem.data.conversations import USER, Conversation, Turn
from nbmem.data.examples import Example
from nbmem.data.illustrated import pictures_of
from nbmem.data.inputs import Input
from nbmem.data.messages import read_prompt
from nbmem.errors import InputError
from nbmem.models.language.generation import Request, answer_all
from nbmem.models.language.lengths import BYTES_PER_TOKEN
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.sequences import Tokenized
from nbmem.models.model import LoadedModel, Tensors
from nbmem.models.predictor import Prediction, Predictor
from nbmem.models.sampler import Sampler
from nbmem.runs.folder import Sample

DEFAULT_SAMPLES = 3
SAMPLED_AT_ONCE = 4
ASKED_ANSWER_TOKENS = 512  # An answer that the user waits for may be this long, whatever `sample_tokens` is.
OPENING_CHARACTERS = 100  # Of a plain text, for the model to continue.
DEFAULT_PROMPT_TOKENS = 320  # The default samples prefer prompts up to this long, and the forecast assumes them.
PREDICTED_ROW_TOKENS = 640  # The tokens that a batch of predictions may have, for each row of the batch size.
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

    @property
    def picture_suffixes(self) -> tuple[str, ...]:
        """The endings of the files that a model which reads pictures takes in place of a prompt."""
        return ()

    @property
    def reads_pictures(self) -> bool:
        return bool(self.picture_suffixes)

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
        return [
            Sample(request.text, answer, pictures=pictures_of(request.turns))
            for request, answer in zip(requests, answers, strict=True)
        ]

    def predictor(self, examples: Sequence[Example]) -> Predictor:
        """Allow answers of twice the data's longest, within what the model could have been trained on."""
        answers = (split_example(example, 0)[1] for example in examples if isinstance(example, Conversation))
        longest_tokens = max((len(answer.encode()) // BYTES_PER_TOKEN for answer in answers), default=0)
        as_in_data = min(2 * longest_tokens, self._processor.max_tokens)
        return TextPredictor(self, self._processor, max(self._answer_tokens, ASKED_ANSWER_TOKENS, as_in_data))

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
        turns = self._processor.with_usual_opening(turns)
        return Request("", turns[-1].text if turns else clean(prompt), turns=turns, answer_tokens=answer_tokens)


class TextPredictor(Predictor):
    """Answers greedily, in batches of prompts of like length."""

    requests_at_once = 64
    writes_files = False

    def __init__(self, sampler: TextSampler, processor: TextProcessor, answer_tokens: int) -> None:
        super().__init__(sampler)
        self.file_suffixes = sampler.picture_suffixes
        self._processor = processor
        self._answer_tokens = answer_tokens

    def requests(self, one: Input) -> list[Request]:
        if not one.turns:
            (request,) = super().requests(one)
            return [replace(request, answer_tokens=self._answer_tokens)]
        asked = self._processor.with_usual_opening(one.turns) if self._processor.traits.chats else ()
        return [Request("", one.turns[-1].shown, turns=asked, answer_tokens=self._answer_tokens)]

    def predict(self, trainer: LoadedModel, requests: Sequence[Request], stem: Path) -> list[Prediction]:
        batch_tokens = trainer.batch_size * PREDICTED_ROW_TOKENS
        answers = answer_all(trainer, self._processor, requests, batch_tokens=batch_tokens, least_rows=1)
        return [Prediction(answer.text, is_cut_off=answer.is_cut_off) for answer in answers]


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
        request = Request("", turns[at - 1].shown, turns=turns[:at], answer_tokens=answer_tokens, expected=expected)
        return request, turns[at].shown
    text = example.decoded() if isinstance(example, Tokenized) else example.text
    opening = text[:OPENING_CHARACTERS].rsplit(" ", 1)[0]
    return Request("", opening, answer_tokens=answer_tokens), text[len(opening) :]


def answer_together(trainer: LoadedModel, processor: TextProcessor, requests: Sequence[Request]) -> list[str]:
    """Return the answers to a few requests as the user is shown them, in batches that the forecast allows for."""
    return [answer.shown for answer in answer_all(trainer, processor, requests, least_rows=SAMPLED_AT_ONCE)]
