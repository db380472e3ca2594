"""From examples to tokens: the chat template, which of its tokens are answers, and what max_tokens cuts."""

import datetime
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from nbmem.data.examples import Example, Listing, Skipped, Turn
from nbmem.errors import InputError

# For a model that has none. Each answer begins a line, because a space before it would belong to its first token.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_WITHOUT_THINKING = "{%- if enable_thinking is undefined %}{%- set enable_thinking = false %}{%- endif -%}\n"
_START, _END = "\ufdd0", "\ufdd1"  # Unicode keeps these for programs' own use, and the reader removes them.
_ANSWER = re.compile(r"(\s*(?:<think>(.*?)</think>\s*)?)(.*)", re.DOTALL)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PROBE: list[Turn] = [("user", "a", False), ("assistant", _END, False), ("user", _START, False)]


@dataclass(frozen=True, slots=True)
class Tokenized(Example):
    ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32), compare=False, repr=False)
    is_trained: np.ndarray = field(default_factory=lambda: np.zeros(0, bool), compare=False, repr=False)


def load_tokenizer(name: str, folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # tokenizers raises a bare Exception.
        raise InputError(f"The tokenizer of {name} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if not (tokenizer.is_fast and tokenizer.eos_token):
        raise InputError(f"The tokenizer of {name} needs a tokenizer.json and an eos_token. Add them, in a folder.")
    tokenizer.model_max_length = 2**62  # It would warn of every text that is about to be cut.
    return tokenizer


def byte_tokenizer(*special: str) -> Any:
    """Stands in where random weights come without a tokenizer. The first of `special` ends a text."""
    vocabulary = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[0])


def observe(examples: Sequence[Example]) -> dict[str, Any]:
    """What a run keeps. Some templates write today's date, and a resumed run must see the same tokens."""
    answers = [text for one in examples for _, text, is_trained in one.turns if is_trained]
    thinks = any(match and match[2] is not None for match in map(_ANSWER.match, answers))
    return {"chats": bool(answers) or not examples, "thinks": thinks, "date": datetime.date.today().isoformat()}


class Tokens:
    def __init__(self, tokenizer: Any, max_tokens: int, observed: dict[str, Any]) -> None:
        self.tokenizer, self.max_tokens, self.chats = tokenizer, max_tokens, observed["chats"]
        self._first = [one for one in tokenizer("a").input_ids[:1] if one == tokenizer.bos_token_id]
        self.own_template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.template = self.own_template or "{{ bos_token }}" * len(self._first) + PLAIN_TEMPLATE
        if "enable_thinking" in self.template and not observed["thinks"]:
            self.template = _WITHOUT_THINKING + self.template.removeprefix(_WITHOUT_THINKING)
        date = datetime.date.fromisoformat(observed["date"])
        self._dated_template = _TODAY.sub(lambda call: repr(date.strftime(call[2])), self.template)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        after_answer = self.render(_PROBE).partition(_END)[2].partition(_START)[0].lstrip()
        # Often not the eos_token, as with Gemma's <end_of_turn>.
        self.end_of_turn = max(filter(after_answer.startswith, special), key=len, default=tokenizer.eos_token)
        self.stop_ids = list(dict.fromkeys(tokenizer.convert_tokens_to_ids([self.end_of_turn, tokenizer.eos_token])))

    def render(self, turns: Sequence[Turn], *, to_answer: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text, _ in turns],
            chat_template=self._dated_template,
            tokenize=False,
            add_generation_prompt=to_answer,
        )

    def prompt_ids(self, request: Example) -> list[int]:
        if not request.turns:
            return self._first + self._encode(request.text).ids
        try:
            return self._encode(self._as_prompt(request.turns)).ids
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None

    def preprocess(self, listing: Listing) -> Listing:
        kept, thoughts = Listing([], list(listing.skipped), list(listing.notices)), 0
        for parts in _documents(listing.examples):
            if not parts[0].turns:
                kept.examples += self._windows(parts)
                continue
            where = parts[0].place
            try:
                text, spans, lost_thoughts = self._with_answers(parts[0].turns)
                kept.examples.append(example := self._up_to_the_limit(parts[0], text, spans))
            except (ValueError, TemplateError) as error:
                refusal = f"is refused by the model's chat template ({error})"
                kept.skipped.append(Skipped(where, refusal if isinstance(error, TemplateError) else str(error)))
                continue
            thoughts += lost_thoughts
            if cut := len(spans) - len(example.trained):
                reason = f"loses the last {cut} of its {len(spans)} answers, past max_tokens={self.max_tokens}"
                kept.skipped.append(Skipped(where, reason))
        if thoughts:
            kept.notices.append(f"The chat template leaves out the reasoning of {thoughts:,} of the answers.")
        return kept

    def _encode(self, text: str) -> Any:
        """The template has written the special tokens, such as Llama's BOS, so the tokenizer must add none."""
        return self.tokenizer(text, add_special_tokens=False).encodings[0]

    def _is_templated(self, turns: Sequence[Turn]) -> bool:
        return len(turns) == 1 and self.end_of_turn in turns[0][1]

    def _as_prompt(self, turns: Sequence[Turn]) -> str:
        return turns[0][1] if self._is_templated(turns) else self.render(turns, to_answer=True)

    def _with_answers(self, given: Sequence[Turn]) -> tuple[str, list[tuple[int, int]], int]:
        """The conversation as the model sees it, where its answers are, and how many have lost their reasoning.

        Few templates mark their answers, and a conversation's start need not render as it does alone: Qwen3 drops
        earlier reasoning. So the answers are marked, and found in one rendering.
        """
        end = self.end_of_turn
        turns = [
            (role, text.rstrip().removesuffix(end) if trains and text.rstrip().endswith(end) else text, trains)
            for role, text, trains in given
        ]
        if self._is_templated(turns[:-1]):
            text = turns[0][1] + turns[1][1] + end
            return text, [(len(turns[0][1]), len(text))], 0
        if any(end in text for _, text, _ in turns):
            raise ValueError(f"holds {end}, which the chat template writes itself: remove it")
        answers = {at: match for at, (_, text, trains) in enumerate(turns) if trains and (match := _ANSWER.match(text))}
        marked = list(turns)
        for at, (before, _, said) in ((at, match.groups()) for at, match in answers.items()):
            # Inside the spaces at either end, which the template may trim.
            marked[at] = "assistant", f"{before}{_START}{said.rstrip()}{_END}{said[len(said.rstrip()) :]}", True
        pieces = re.split(f"[{_START}{_END}]", self.render(marked))
        if len(pieces) != 2 * len(answers) + 1:
            raise ValueError("has an answer that the model's chat template leaves out")
        if not pieces[-1].lstrip().startswith(end):
            pieces[-1] = end
        text, edges = "".join(pieces), list(itertools.accumulate(map(len, pieces)))
        spans, lost_thoughts = [], 0
        for (at, match), start, stop, after in zip(
            answers.items(), edges[::2], edges[1::2], pieces[2::2], strict=False
        ):
            # What the template puts between the prompt and the answer, such as reasoning, the model must write too.
            if (match[1] or at == len(turns) - 1) and text.startswith(prompt := self._as_prompt(turns[:at])):
                start = min(start, len(prompt))
            stop += after.index(end) + len(end) if after.lstrip().startswith(end) else 0
            spans.append((start, stop))
            lost_thoughts += (match[2] or "").strip() not in text[start:stop]
        return text, spans, lost_thoughts

    def _up_to_the_limit(self, example: Example, text: str, spans: list[tuple[int, int]]) -> Tokenized:
        """With the answers that end within max_tokens."""
        encoded = self._encode(text)
        starts, stops = np.array(encoded.offsets).T
        ends = [int((starts < stop).sum()) for _, stop in spans]
        if not (count := sum(end <= self.max_tokens for end in ends)):
            raise ValueError(f"has {ends[0]:,} tokens to the end of its answer: raise max_tokens={self.max_tokens}")
        length = len(encoded.ids) if len(encoded.ids) <= self.max_tokens else ends[count - 1]
        # A token of spaces may have an offset with no width.
        stops = np.maximum(stops, starts + 1)
        is_trained = np.any([(stops > start) & (starts < stop) for start, stop in spans[:count]], axis=0)
        text = text if length == len(encoded.ids) else text[: spans[count - 1][1]]
        return _tokenized(example, text, spans[:count], encoded.ids[:length], is_trained[:length])

    def _windows(self, passages: Sequence[Example]) -> Iterator[Tokenized]:
        """Each begins with the last token of the one before, so that every token is predicted once."""
        text, first = "".join(one.text for one in passages), self._first
        text = text.removeprefix(self.tokenizer.bos_token) if first else text
        ids = self._encode(text).ids
        has_ended = any(text.rstrip().endswith(end) for end in (self.end_of_turn, self.tokenizer.eos_token))
        ids += [self.tokenizer.eos_token_id] * (passages[-1].variant == 0 and not has_ended)
        size = self.max_tokens - len(first)
        for start in range(0, len(ids) - 1, size - 1):
            given, window = first + ids[start : start + bool(start or not first)], first + ids[start : start + size]
            shown = self.tokenizer.decode(window)
            spans = [(len(self.tokenizer.decode(given)), len(shown))]
            yield _tokenized(passages[0], shown, spans, window, np.arange(len(window)) >= len(given))


def _documents(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """A conversation alone, or the passages of a text that follow each other. Their `variant` counts down to 0."""
    parts: list[Example] = []
    for one in examples:
        if parts and (one.file, one.row, one.variant + 1) != (parts[-1].file, parts[-1].row, parts[-1].variant):
            yield parts
            parts = []
        parts.append(one)
    yield from filter(None, [parts])


def _tokenized(example: Example, text: str, spans: list, ids: list[int], is_trained: np.ndarray) -> Tokenized:
    is_trained[0] = False  # Nothing predicts it.
    values = {one.name: getattr(example, one.name) for one in fields(Example)}
    values |= {"text": text, "tokens": len(ids), "trained_tokens": int(is_trained.sum()), "trained": tuple(spans)}
    return Tokenized(**values, ids=np.array(ids, np.int32), is_trained=is_trained)
