"""Applies a model's chat template, so that what trains is what the model will meet in use.

The problem: a template is a program, and a finished conversation does not show what the model saw at each turn. Qwen3
drops the reasoning of earlier answers. R1's distillations drop all reasoning, and end the prompt in an open <think>.
Mistral moves the system prompt to the last question, and leaves it out once an answer follows.

The method: never render a finished conversation. For each answer, `prompt` renders the turns before it exactly as a
user of the export would. `answer` gives what the model must write next. What a template puts around an answer is
learned from short probes, in which a placeholder stands for the words.

Invariants:
- `source` is the template that the export carries. Whatever nbmem changes about a prompt, it changes there.
- An answer keeps its reasoning and its indentation, whatever the template would do to them.
- Control tokens typed into a turn are escaped, so only the template can open or end a turn.
"""

import datetime
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from nbmem.data.conversations import ASSISTANT, SYSTEM, USER, Conversation, Turn
from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.tokens import Escaper, leading_ids

# For a model that has none. Each answer begins a line, because a space before it would belong to its first token.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Lines that nbmem may put before a model's own template.
THINKING_OFF = "{%- if enable_thinking is undefined %}{%- set enable_thinking = false %}{%- endif -%}\n"
THINKING_ON = "{%- if enable_thinking is undefined %}{%- set enable_thinking = true %}{%- endif -%}\n"
SYSTEM_INTO_FIRST_PROMPT = (
    "{%- if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' %}"
    "{%- set messages = [{'role': 'user', 'content': messages[0].content + '\\n\\n' + messages[1].content}]"
    " + messages[2:] %}{%- endif -%}\n"
)
THINK, END_THINK = "<think>", "</think>"

_WORDS = "\ufdd1"  # The placeholder in a probe. Unicode keeps it for programs, and the reader removes it from the data.
_QUESTION = Turn(USER, "a")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS_AT_END = r"(?:</?think>\s*)*\Z"
_INDENTATION = re.compile(r"(?:^|\n)(\t[ \t]*| [ \t]+)\Z")  # A single space only sets an answer off from its prompt.


class RefusedByTemplate(ValueError):
    """The template cannot write a conversation. The message continues a sentence that begins with the row."""


@dataclass(frozen=True)
class DataTraits:
    """What the template must know of the training data. A run stores it, so that it resumes with the same tokens."""

    chats: bool = True  # Whether there are conversations, as opposed to plain text alone.
    thinks: bool = False  # Whether any answer has reasoning.
    has_system: bool = False  # Whether any conversation has a system prompt.
    # Some templates write today's date. For a run, that stays the day on which it began.
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "DataTraits":
        """Find the traits of these examples."""
        conversations = [example for example in examples if isinstance(example, Conversation)]
        with_tag = (conversation for conversation in conversations if END_THINK in conversation.text)
        return cls(
            chats=bool(conversations) or not examples,
            thinks=any(turn.is_trained and END_THINK in turn.text for one in with_tag for turn in one.turns),
            has_system=any(conversation.text.startswith(SYSTEM) for conversation in conversations),
        )


class ChatTemplate:
    """A tokenizer's chat template, or a plain one, set up for some training data."""

    def __init__(self, tokenizer: Any, traits: DataTraits, vocabulary_rows: int) -> None:
        self._tokenizer = tokenizer
        self._date = datetime.date.fromisoformat(traits.date)
        self._bos: str = tokenizer.bos_token or ""
        self.own_source: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.changes: list[str] = []  # Sentences for the user on how `source` differs from `own_source`.
        self.source = self._adapted_source(traits)
        self._dated_source = self._dated(self.source)

        # Probes show what the template writes before a first message, between two turns and after the last.
        self._probe_prompt = self._render([_QUESTION], to_answer=True)
        two_turns = self._render([_QUESTION, Turn(ASSISTANT, _WORDS), Turn(USER, _WORDS)], to_answer=True)
        between_turns = two_turns.partition(_WORDS)[2].partition(_WORDS)[0]
        before_system = self._probe(self.source, [Turn(SYSTEM, _WORDS), _QUESTION]).partition(_WORDS)[0]

        # The added tokens with which the template builds a conversation.
        self.tokens = _control_tokens_in(two_turns + before_system, tokenizer)
        ends = [token for token in self.tokens if between_turns.lstrip().startswith(token)]
        self.end_of_turn: str = max(ends, key=len, default=tokenizer.eos_token)  # Gemma's is not its eos_token.
        after_end = self._render([_QUESTION, Turn(ASSISTANT, _WORDS)]).partition(_WORDS)[2]
        after_end = after_end.partition(self.end_of_turn)[2]
        self.after_last_turn = after_end if after_end.isspace() else ""

        # An answer may use other special tokens on purpose, such as Llama's <|python_tag|>. So may a prompt use one
        # that has no embedding row: someone added that token for it, and must hear that the row is missing.
        structural = self.tokens | {self._bos, tokenizer.eos_token}
        added = tokenizer.added_tokens_decoder
        special = {token.content for index, token in added.items() if token.special and index < vocabulary_rows}
        self._in_answers = Escaper(structural)
        self._in_prompts = Escaper((structural | special) - {THINK, END_THINK})

        before_prompt, _, after_prompt = self._render([Turn(USER, _WORDS)], to_answer=True).partition(_WORDS)
        before_later_prompt = between_turns.lstrip().removeprefix(self.end_of_turn)
        self._written_prompts = _WrittenPrompts(
            [before_prompt, before_later_prompt, before_system], after_prompt, self._bos, self.end_of_turn
        )
        self._frame = functools.lru_cache(maxsize=64)(self._probe_frame)

    # Prompts and answers.

    def prompt(self, turns: Sequence[Turn]) -> str:
        """Return the text after which the model answers these turns. Control tokens typed in them are escaped."""
        if len(turns) == 1:
            written = self._written_prompts.completed(turns[0].text)
            if written:
                return written
        escaped = [Turn(turn.role, self._escaped(turn)) for turn in turns]
        try:
            prompt = self._render(escaped, to_answer=True)
        except TemplateError as error:
            raise RefusedByTemplate(f"is refused by the model's chat template ({error})") from None
        if any(turn.role == SYSTEM and turn.text.strip() not in prompt for turn in escaped[1:]):
            raise RefusedByTemplate("has a system message after its start, which the model's chat template leaves out")
        return prompt

    def answer(self, prompt: str, text: str) -> str:
        """Return what the model must write after `prompt` to give this answer, with the token that ends its turn."""
        text = self._escaped(Turn(ASSISTANT, self._written_prompts.without_answer_header(text)))
        before_words, words, after_words = _split_answer(text)
        opening, closing = self._frame(before_words, after_words)
        own_opening = self._own_opening(prompt, before_words)
        # The template's opening serves if the probe's prompt ended as this one does, and no reasoning is lost in it.
        fits_prompt = _final_think_tag(prompt) == _final_think_tag(self._probe_prompt)
        involves_reasoning = END_THINK in own_opening
        if opening is None or not fits_prompt or (involves_reasoning and _squeezed(opening) != _squeezed(own_opening)):
            opening = own_opening
        indentation = _INDENTATION.search(before_words)
        if indentation and not opening.endswith(indentation[1]):  # Llama's and Gemma's templates trim it.
            opening += indentation[1]
        return opening + words + closing

    def _escaped(self, turn: Turn) -> str:
        """Return a turn's text with its control tokens escaped. An answer may end in the token that ends it."""
        if turn.role != ASSISTANT:
            return self._in_prompts.escape(turn.text)
        text = turn.text
        for end in (self._tokenizer.eos_token, self.end_of_turn):
            if text.rstrip().endswith(end) and text.strip() != end:
                text = text.rstrip().removesuffix(end)
        return self._in_answers.escape(text)

    def _probe_frame(self, before_words: str, after_words: str) -> tuple[str | None, str]:
        """Return what the template writes from the prompt to an answer's words, and from there to the turn's end.

        The first is None if the template's answer does not follow on from its own prompt.
        """
        answer = Turn(ASSISTANT, before_words + _WORDS + after_words)
        before, found, after = self._render([_QUESTION, answer]).partition(_WORDS)
        follows_prompt = found and before.startswith(self._probe_prompt)
        opening = before.removeprefix(self._probe_prompt) if follows_prompt else None
        spaces, end, _ = after.partition(self.end_of_turn)
        if not end or spaces.strip():
            spaces = ""
        return opening, spaces + self.end_of_turn

    def _own_opening(self, prompt: str, before_words: str) -> str:
        """Return what must stand before an answer's words, for where the template does not write it.

        Between them, the prompt and the answer must open the reasoning once and close it once.
        """
        has_reasoning = END_THINK in before_words
        if _final_think_tag(prompt) == THINK:
            if has_reasoning:
                return before_words.lstrip().removeprefix(THINK).lstrip("\n")
            return f"\n{END_THINK}\n\n"
        if has_reasoning and THINK not in before_words and END_THINK in self.source:
            return f"{THINK}\n{before_words}"  # A model whose prompt ended in <think> wrote this answer.
        return before_words

    # Rendering.

    def _adapted_source(self, traits: DataTraits) -> str:
        """Return the template to train and export with: the model's own, changed as little as the data needs."""
        if not self.own_source:
            self.changes.append("The model has no chat template, so it learns a plain one, which its export carries.")
            return "{{ bos_token }}" + PLAIN_TEMPLATE if leading_ids(self._tokenizer) else PLAIN_TEMPLATE
        source = self.own_source.replace(THINKING_OFF, "").replace(THINKING_ON, "")  # The base may be an export.
        self._check_writes_text(source)
        default_prompt = self._probe(source, [_QUESTION])
        if "enable_thinking" in source and not traits.thinks:
            source = THINKING_OFF + source
            self.changes.append("The answers hold no reasoning, so the model trains and answers with thinking off.")
        elif "enable_thinking" in source and self._probe(THINKING_ON + source, [_QUESTION]) != default_prompt:
            source = THINKING_ON + source
            self.changes.append("The answers hold reasoning, so the model trains and answers with thinking on.")
        if traits.has_system and _WORDS not in self._probe(source, [Turn(SYSTEM, _WORDS), _QUESTION]):
            source = SYSTEM_INTO_FIRST_PROMPT + source
            self.changes.append(
                "The model's chat template has no system role, so the system prompt opens the first user message, "
                "in training and in the export."
            )
        return source

    def _check_writes_text(self, source: str) -> None:
        """Raise unless a template can write a plain conversation. Some that are meant for pictures drop its text."""
        turns = [Turn(USER, _WORDS), Turn(ASSISTANT, _WORDS), Turn(USER, _WORDS)]
        try:
            written = self._render(turns, to_answer=True, source=self._dated(source))
            problem = "" if _WORDS in written else "it leaves out the text"
        except (TemplateError, TypeError) as error:
            problem = str(error)
        if problem:
            raise InputError(
                f"The model's chat template fails on a plain conversation: {problem}. "
                "Mend or remove its chat_template.jinja, in a folder."
            )

    def _dated(self, source: str) -> str:
        """Return a template in which the run's first day stands for today."""
        return _TODAY.sub(lambda call: repr(self._date.strftime(call[2])), source)

    def _probe(self, source: str, turns: Sequence[Turn]) -> str:
        """Return the prompt that a template gives for these turns, or "" if it refuses them."""
        try:
            return self._render(turns, to_answer=True, source=self._dated(source))
        except TemplateError:
            return ""

    def _render(self, turns: Sequence[Turn], *, to_answer: bool = False, source: str | None = None) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": turn.role, "content": turn.text} for turn in turns],
            chat_template=source or self._dated_source,
            tokenize=False,
            add_generation_prompt=to_answer,
        )


class _WrittenPrompts:
    """Recognises a prompt that the data holds already written in the template, which must not be wrapped again.

    Such a prompt both begins and ends as the template's do. One that only mentions a control token does neither.
    """

    def __init__(self, openings: Sequence[str], ending: str, bos: str, end_of_turn: str) -> None:
        """`openings` are what the template writes before a message, and `ending` what follows the last one."""
        self._bos = bos
        self._has_bos = bool(bos) and openings[0].startswith(bos)
        # Only the first line, because a default system prompt or a date may follow.
        first_lines = (opening.removeprefix(bos).strip().partition("\n")[0] for opening in openings)
        self._openings = tuple(line for line in (*first_lines, bos) if line)
        self._ending = ending.lstrip()
        markers = re.sub(_THINK_TAGS_AT_END, "", self._ending)
        self._answer_header = markers.removeprefix(end_of_turn).lstrip()
        pattern = r"\s*".join(re.escape(word) for word in self._answer_header.split())
        if markers.startswith(end_of_turn):  # Some data cuts its rows before the assistant's header.
            pattern = rf"{re.escape(end_of_turn)}\s*(?:{pattern})?"
        self._ending_pattern = re.compile(rf"{pattern}\s*{_THINK_TAGS_AT_END}") if pattern else None

    def completed(self, text: str) -> str | None:
        """Return the prompt with one BOS and the template's exact ending, or None if it is not in the template."""
        if not self._ending_pattern or not text.lstrip().startswith(self._openings):
            return None
        ending = self._ending_pattern.search(text)
        if not ending:
            return None
        prompt = text[: ending.start()] + self._ending
        if not self._has_bos:
            return prompt
        while prompt.lstrip().startswith(self._bos):
            prompt = prompt.lstrip().removeprefix(self._bos)
        return self._bos + prompt

    def without_answer_header(self, answer: str) -> str:
        """Return an answer without the assistant's header at its start, where that is more than a single marker."""
        if "\n" in self._answer_header:
            return answer.removeprefix(self._answer_header)
        return answer


def _control_tokens_in(text: str, tokenizer: Any) -> set[str]:
    """Return the added tokens in a text that mark its structure. Some are not flagged as special, as R1's roles."""
    added: Collection[Any] = tokenizer.added_tokens_decoder.values()
    markers = {token.content for token in added if token.special or token.content.startswith(("<", "["))}
    return {marker for marker in markers if marker in text} - {THINK, END_THINK}


def _split_answer(text: str) -> tuple[str, str, str]:
    """Split an answer into its reasoning with the white space after that, its words, and the white space at its end."""
    said = text.partition(END_THINK)[2] if END_THINK in text else text
    start = len(text) - len(said.lstrip())
    end = start + len(said.strip())
    return text[:start], text[start:end], text[end:]


def _final_think_tag(prompt: str) -> str:
    """Return the <think> or </think> in which a prompt ends, or ""."""
    return next((tag for tag in (THINK, END_THINK) if prompt.rstrip().endswith(tag)), "")


def _squeezed(text: str) -> str:
    return "".join(text.split())
