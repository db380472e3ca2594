"""Turns conversations and plain text into the sequences of tokens that a model trains on.

In a conversation, each trained answer follows exactly the prompt that the template gives at its turn. Where
that prompt begins with the sequence so far, the answer extends the sequence. Where it does not, because the template
has rewritten an earlier turn, the answer begins a sequence of its own. An answer is never cut.

Plain text is cut into windows, each of which begins with the last token of the one before. So every token is
predicted exactly once.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nbmem.data.conversations import Conversation, Passage, Preview, TextExample
from nbmem.data.examples import Example, Listing, Skipped
from nbmem.errors import InputError
from nbmem.models.language.call_writing import RefusedByTemplate
from nbmem.models.language.template import ChatTemplate
from nbmem.models.language.tokens import Ids, PieceTokenizer, leading_ids

Span = tuple[int, int]  # The index of a first token, and of the one after the last.


@dataclass(frozen=True, slots=True, kw_only=True)
class Sized(TextExample):
    """Anything with a length in tokens. On its own, it stands in a forecast for an example that is not tokenized."""

    tokens: int
    trained_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Tokenized(Sized):
    """One training sequence. It keeps no decoded copy of its ids: `text` is its source's, and `preview` decodes."""

    source: Conversation | Passage  # For plain text, the first passage of the text.
    part: int  # In a conversation, the index of its first trained turn. In a text, the number of the window.
    spans: tuple[Span, ...]  # The tokens that the loss is on.
    ids: np.ndarray = field(compare=False, repr=False)
    tokenizer: PieceTokenizer = field(compare=False, repr=False)

    @property
    def is_trained(self) -> np.ndarray:
        """Return, for each token, whether the loss is on it."""
        mask = np.zeros(self.tokens, dtype=bool)
        for start, end in self.spans:
            mask[start:end] = True
        return mask

    @property
    def group(self) -> str:
        return self.source.group

    @property
    def identity(self) -> Hashable:
        return self.ids.tobytes()

    @property
    def fingerprint_key(self) -> tuple[str, str, float]:
        return Path(self.file).name, self.decoded(), 0.0

    def decoded(self, end: int | None = None) -> str:
        """Return the text of its tokens, or of those before `end`."""
        return self.tokenizer.decode(self.ids[:end].tolist())

    def preview(self, *, with_text: bool = True) -> Preview:
        """Return the sequence as the model sees it. `with_text=False` gives only the counts, and skips decoding."""
        text = self.decoded() if with_text else ""
        spans = self.spans if with_text else ()
        trained = tuple((len(self.decoded(start)), len(self.decoded(end))) for start, end in spans)
        return Preview(
            self.file, text, row=self.row, tokens=self.tokens, trained_tokens=self.trained_tokens, trained=trained
        )

    def to_dict(self) -> dict[str, Any]:
        return self.preview().to_dict()


@dataclass
class _Draft:
    """A conversation's sequence, which later answers may still extend."""

    first_turn: int
    ids: Ids
    spans: list[Span]


class Sequencer:
    """Makes one model's sequences, none of which is longer than `max_tokens`."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, max_tokens: int, vocabulary_rows: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._max_tokens = max_tokens
        self._vocabulary_rows = vocabulary_rows
        self._id_type = id_type(vocabulary_rows)
        self._text_start = array("I", leading_ids(tokenizer))
        self.pieces = PieceTokenizer(tokenizer, template.control_tokens)
        self._end_of_turn_id = tokenizer.convert_tokens_to_ids(template.end_of_turn)
        self._after_last_turn = self.pieces.encode_after(template.end_of_turn, template.after_last_turn)

    def tokenize(self, listing: Listing) -> Listing:
        """Return the listing's sequences. Rows that give none are skipped, and a notice counts those cut short."""
        result = Listing(skipped=list(listing.skipped), notices=list(listing.notices))
        cut_short: list[Conversation] = []
        for source in _sources(listing.examples):
            if not isinstance(source, Conversation):
                result.examples.extend(self._windows(source))
                continue
            try:
                sequences = self._conversation_sequences(source)
            except (RefusedByTemplate, _TooLong) as reason:
                result.skipped.append(Skipped(source.place, str(reason)))
                continue
            result.examples.extend(sequences)
            if sum(len(sequence.spans) for sequence in sequences) < source.answer_count:
                cut_short.append(source)
        if cut_short:
            result.notices.append(
                f"{len(cut_short):,} of the conversations train only on the answers that end within "
                f"`max_tokens={self._max_tokens}`. The first is {cut_short[0].place}."
            )
        return result

    def text_ids(self, text: str) -> Ids:
        """Return the ids of a plain text to be continued: with the BOS, if the tokenizer adds one, and no EOS."""
        if self._text_start:
            text = text.removeprefix(self._tokenizer.bos_token)
        return self._text_start + self.pieces.encode(text)

    def check_rows(self, ids: Ids | Sequence[int], where: str) -> None:
        """Raise if the model has no embedding row for one of the ids. `where` names the text that they are from."""
        highest = max(ids, default=0)
        if highest >= self._vocabulary_rows:
            raise InputError(
                f"{where} needs the token {self._tokenizer.convert_ids_to_tokens(highest)}, which the tokenizer has "
                f"(as number {highest:,}) and the model's embedding of {self._vocabulary_rows:,} rows has not. "
                "Add its row with transformers' resize_token_embeddings and save the model, or use its own tokenizer."
            )

    def _conversation_sequences(self, conversation: Conversation) -> list[Tokenized]:
        drafts: list[_Draft] = []
        too_long: list[int] = []
        turns = conversation.turns
        for index, turn in enumerate(turns):
            if not turn.is_trained:
                continue
            prompt = self._template.prompt(turns[:index])
            prompt_ids = self.pieces.encode(prompt)
            ids = prompt_ids + self.pieces.encode_after(prompt, self._template.answer(prompt, turn.text, turn.calls))
            if len(ids) > self._max_tokens:
                too_long.append(len(ids))
                if len(prompt_ids) >= self._max_tokens:
                    break
                continue  # A later prompt may fit, where the template drops this answer's long reasoning.
            span = len(prompt_ids), len(ids)
            if drafts and prompt_ids[: len(drafts[-1].ids)] == drafts[-1].ids:
                drafts[-1].ids = ids
                drafts[-1].spans.append(span)
            else:
                drafts.append(_Draft(index, ids, [span]))
        if not drafts:
            raise _TooLong(
                f"has {min(too_long):,} tokens to the end of its answer: raise `max_tokens={self._max_tokens}`"
            )
        return [
            self._tokenized(conversation, draft.first_turn, self._closed(draft.ids), draft.spans) for draft in drafts
        ]

    def _closed(self, ids: Ids) -> Ids:
        """Return the ids with the newline that many templates write after the last turn, if there is room for it."""
        if ids[-1] != self._end_of_turn_id:  # Gemma 4's calls do not end the turn.
            return ids
        return (ids + self._after_last_turn)[: self._max_tokens]

    def _windows(self, passages: Sequence[Passage]) -> Iterator[Tokenized]:
        size = self._max_tokens - len(self._text_start)
        for number, window in enumerate(_overlapping_windows(self._ids_of_text(passages), size)):
            ids = self._text_start + window
            # Nothing predicts the first token. In a later window, the repeated token has been trained already.
            first_trained = len(self._text_start) + 1 if number else 1
            yield self._tokenized(passages[0], number, ids, [(first_trained, len(ids))])

    def _ids_of_text(self, passages: Sequence[Passage]) -> Iterator[Ids]:
        """Yield a text's ids in pieces: without a BOS, which each window gets, and with one EOS if it ends here."""
        texts = [passage.text for passage in passages]
        if self._text_start:
            texts[0] = texts[0].removeprefix(self._tokenizer.bos_token)
        yield from self.pieces.encode_long(texts)
        has_ended = "".join(texts[-2:]).rstrip().endswith((self._template.end_of_turn, self._tokenizer.eos_token))
        if passages[-1].ends_text and not has_ended:
            yield array("I", [self._tokenizer.eos_token_id])

    def _tokenized(self, source: Conversation | Passage, part: int, ids: Ids, spans: list[Span]) -> Tokenized:
        self.check_rows(ids, source.place)
        return Tokenized(
            source.file,
            source.text,
            row=source.row,
            tokens=len(ids),
            trained_tokens=sum(end - start for start, end in spans),
            source=source,
            part=part,
            spans=tuple(spans),
            ids=np.array(ids, dtype=self._id_type),
            tokenizer=self.pieces,
        )


class _TooLong(ValueError):
    """No answer of a conversation fits. The message continues a sentence that begins with the row."""


def id_type(vocabulary_rows: int) -> np.dtype:
    """Return the narrowest type that holds every id: 2 bytes for SmolLM2, and 4 for Qwen3."""
    return np.promote_types(np.min_scalar_type(vocabulary_rows - 1), np.uint16)


def _sources(examples: Iterable[Example]) -> Iterator[Conversation | list[Passage]]:
    """Yield each conversation, and each run of passages that follow each other in one text."""
    run: list[Passage] = []
    for example in examples:
        if run and not (isinstance(example, Passage) and example.follows(run[-1])):
            yield run
            run = []
        if isinstance(example, Passage):
            run.append(example)
        elif isinstance(example, Conversation):
            yield example
        else:
            raise TypeError(f"A language model cannot be trained on a {type(example).__name__}.")
    if run:
        yield run


def _overlapping_windows(pieces: Iterable[Ids], size: int) -> Iterator[Ids]:
    """Cut a stream of ids into windows of `size`, each of which begins with the last id of the one before."""
    held = array("I")
    for piece in pieces:
        held += piece
        while len(held) >= size:
            yield held[:size]
            del held[: size - 1]
    if len(held) > 1:
        yield held
