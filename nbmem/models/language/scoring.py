"""Scores a language model by the answers that it writes, with the metric that suits the data's own answers."""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from nbmem.call_scores import calls_in
from nbmem.data.class_labels import EXAMPLES_PER_CLASS
from nbmem.data.conversations import Conversation, has_reasoning
from nbmem.data.examples import Example
from nbmem.data.illustrated import pictures_of
from nbmem.models.language.generation import Request, answer_all
from nbmem.models.language.lengths import BYTES_PER_TOKEN, TOKENS_PER_TURN
from nbmem.models.language.sampler import DEFAULT_PROMPT_TOKENS, SAMPLED_AT_ONCE, split_example
from nbmem.models.language.tasks import LanguageTask
from nbmem.models.model import LoadedModel
from nbmem.models.task import Label
from nbmem.runs.folder import WorstExample
from nbmem.text_scores import UNSPACED_LETTER, parse_json

TYPICAL_SHARE = 0.8  # So many of the labels must be of one kind for that kind's metric, which leaves room for strays.
SHORT_WORDS = 3
SHORT_CHARACTERS = 40
CLASS_CHARACTERS = 100  # The name of a class may be this long. It is told from free text by being repeated.
FEWEST_ANSWER_TOKENS = 16
BATCH_TOKENS = 3 * DEFAULT_PROMPT_TOKENS  # About the KV cache that the forecast allows the default samples.
SIZED_LABELS = 64  # The forecast takes the lengths of so many to stand for all.
CONTINUED_TOKENS = 48  # Of a plain text that is among the worst examples.


class ScoredTask(LanguageTask):
    """A task in which a conversation's first trained answer is its one right output. A plain text has none."""

    def metrics(self, examples: Sequence[Example]) -> list[str]:
        labels = [label for label in map(self.label, examples) if label]
        if not labels:
            return []
        if self.processor.template.calls and any(calls_in(label.text) for label in labels):
            return ["calls", "functions", "arguments"]
        metric = metric_for([label.text for label in labels])
        reads_pictures = 2 * sum(label.file is not None for label in labels) > len(labels)
        return ["cer" if metric == "chrf" and reads_pictures else metric]

    def label(self, example: Example) -> Label | None:
        if not isinstance(_source(example), Conversation):
            return None
        request, answer = split_example(example, 0)
        pictures = pictures_of(request.turns)
        return Label(request.text, without_reasoning(answer), pictures[0] if pictures else None)

    def origin(self, example: Example) -> Hashable:
        """Return the conversation, which the template may have cut into several sequences, or a text's window."""
        source = _source(example)
        return source.identity if isinstance(source, Conversation) else example.identity

    def outputs(self, trainer: LoadedModel, examples: Sequence[Example]) -> list[str]:
        requests = [self._request(example) for example in examples]
        answers = answer_all(trainer, self.processor, requests, batch_tokens=BATCH_TOKENS)
        return [without_reasoning(answer.text) for answer in answers]

    def answering_passes(self, examples: Sequence[Example]) -> tuple[int, int]:
        """Return the passes of the base, which writes until it is cut off, and of a model that writes the labels."""
        labels = [label for label in map(self.label, examples[:SIZED_LABELS]) if label]
        if not labels:
            return 0, 0
        prompt_tokens = max(len(label.input.encode()) for label in labels) // BYTES_PER_TOKEN + TOKENS_PER_TURN
        label_tokens = statistics.median_high(len(label.text.encode()) for label in labels) // BYTES_PER_TOKEN + 1
        most_tokens = _answer_limit(label_tokens)
        batches = math.ceil(len(examples) / max(SAMPLED_AT_ONCE, BATCH_TOKENS // (prompt_tokens + most_tokens)))
        return batches * most_tokens, batches * label_tokens

    def worst_examples(
        self, trainer: LoadedModel, losses: Sequence[tuple[Any, float]], outputs: Sequence[tuple[Any, str]], count: int
    ) -> list[WorstExample]:
        """Rank the examples by the mean loss of their trained tokens, and let the model answer the worst itself."""
        worst = sorted(losses, key=lambda pair: pair[1], reverse=True)[: min(count, SAMPLED_AT_ONCE)]
        written = dict(outputs)
        unanswered = [example for example, _ in worst if example not in written]
        if unanswered:
            written.update(zip(unanswered, self.outputs(trainer, unanswered), strict=True))
        found = []
        for example, loss in worst:
            request, label = split_example(example, 0)
            pictures = pictures_of(request.turns)
            found.append(WorstExample(request.text, example.place, label, written[example], "loss", loss, pictures))
        return found

    def _request(self, example: Example) -> Request:
        """Return the example's prompt, with a limit on its answer."""
        request, answer = split_example(example, CONTINUED_TOKENS)
        if not request.turns:
            return request
        label_tokens = len(self.processor.tokenizer.encode(answer, add_special_tokens=False))
        return replace(request, answer_tokens=_answer_limit(label_tokens))


def _answer_limit(label_tokens: int) -> int:
    """Return a number of tokens that has room for any answer that could be right, and ends one that loops."""
    return max(min(8 * label_tokens, 2 * label_tokens + 32), FEWEST_ANSWER_TOKENS)


def metric_for(labels: Sequence[str]) -> str:
    """Return `json` for labels that are JSON, `exact` for short ones and the names of classes, and else `chrf`."""
    typical_count = TYPICAL_SHARE * len(labels)
    if sum(parse_json(label) is not None for label in labels) >= typical_count:
        return "json"
    are_classes = EXAMPLES_PER_CLASS * len(set(labels)) <= len(labels) and max(map(len, labels)) <= CLASS_CHARACTERS
    if are_classes or sum(map(_is_short, labels)) >= typical_count:
        return "exact"
    return "chrf"


def without_reasoning(answer: str) -> str:
    """Return what follows an answer's reasoning. There are many right ways to reason, so that part is not scored."""
    if has_reasoning(answer):
        return answer.partition("</think>")[2].strip()
    return answer.strip()


def _is_short(label: str) -> bool:
    unspaced_words = len(UNSPACED_LETTER.findall(label)) / 2  # Such a word has about two letters.
    return max(len(label.split()), unspaced_words) <= SHORT_WORDS and len(label) <= SHORT_CHARACTERS


def _source(example: Example) -> Example:
    """Return the conversation or the passage that an example is, or was tokenized from."""
    return getattr(example, "source", example)
