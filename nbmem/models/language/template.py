"""Applies a model's chat template, so that the training tokens match what the model sees at inference.

The problem: a template is a program, and a finished conversation does not show what the model saw at each turn. Qwen3
drops the reasoning of earlier answers. DeepSeek-R1's distilled models drop all reasoning, and end the prompt in an open
<think>. Mistral moves the system prompt to the last question, and leaves it out once an answer follows.

The method: never take training text from a rendered finished conversation. For each answer, `prompt` renders the turns
before it exactly as `apply_chat_template` on the exported model would. `answer` gives what the model must write next.
What a template puts around an answer is learned from probes: short conversations with a placeholder for the text.

Invariants:
- `source` is the template that the export carries. Changes to the prompt's format are made there, so they apply at
  inference too. Only the fixed date and the escaping are for training alone.
- An answer keeps its reasoning and its indentation, whatever the template would do to them.
- Control tokens that appear literally in a message are escaped: they tokenize as ordinary text (see `Escaper`). The
  one exception is a prompt that the data holds already templated, whose control tokens are meant as such.
"""

import datetime
import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from nbmem.data.conversations import ASSISTANT, SYSTEM, USER, Conversation, Turn, has_reasoning
from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.tokens import Escaper, leading_ids

# The template for a model that has no chat template. Each answer begins a line, because a space before it would
# belong to its first token.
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

_PLACEHOLDER = "\ufdd1"  # A Unicode noncharacter. Data loading strips it, so it cannot occur in a message.
_QUESTION = Turn(USER, "a")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THINK_TAGS_AT_END = r"(?:</?think>\s*)*\Z"
# A tab, or two or more blanks. One space only separates an answer from its prompt.
_TRAILING_INDENTATION = re.compile(r"(?:^|\n)(\t[ \t]*| [ \t]+)\Z")
# A template is a program, so beside Jinja's own errors it can fail as Python does, as in adding None to a string.
_TEMPLATE_FAILURES = (TemplateError, TypeError)


class RefusedByTemplate(ValueError):
    """The template cannot write a conversation. The message is a predicate, to follow a subject like "Row 12"."""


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
            thinks=any(turn.is_trained and has_reasoning(turn.text) for one in with_tag for turn in one.turns),
            has_system=any(conversation.has_system_prompt for conversation in conversations),
        )


class ChatTemplate:
    """A tokenizer's chat template, or a plain one, set up for some training data."""

    def __init__(self, tokenizer: Any, traits: DataTraits, embedding_rows: int) -> None:
        self._tokenizer = tokenizer
        self._date = datetime.date.fromisoformat(traits.date)
        self._bos: str = tokenizer.bos_token or ""
        self.own_source: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.changes: list[str] = []  # Sentences for the user on how `source` differs from `own_source`.
        self.source = self._adapted_source(traits)
        self._dated_source = self._dated(self.source)

        # Probes show what the template writes around a message. For ChatML, with no default system prompt:
        #   before_system, before_prompt   "<|im_start|>system\n", "<|im_start|>user\n"
        #   after_prompt                   "<|im_end|>\n<|im_start|>assistant\n"
        #   between_turns                  "<|im_end|>\n<|im_start|>user\n", from an answer to the next prompt
        #   after_last_answer              "<|im_end|>\n"
        self._probe_prompt = self._render([_QUESTION], to_answer=True)
        with_system = self._probe(self.source, [Turn(SYSTEM, _PLACEHOLDER), _QUESTION])
        before_system = _before_placeholder(with_system)
        first_prompt = self._render([Turn(USER, _PLACEHOLDER)], to_answer=True)
        before_prompt = _before_placeholder(first_prompt)
        after_prompt = _after_placeholder(first_prompt)
        exchange = [_QUESTION, Turn(ASSISTANT, _PLACEHOLDER)]
        second_prompt = self._render([*exchange, Turn(USER, _PLACEHOLDER)], to_answer=True)
        between_turns = _before_placeholder(_after_placeholder(second_prompt))
        after_last_answer = _after_placeholder(self._render(exchange))

        self.control_tokens = _control_tokens_in(second_prompt + before_system, tokenizer)
        ends = [token for token in self.control_tokens if between_turns.lstrip().startswith(token)]
        self.end_of_turn: str = max(ends, key=len, default=tokenizer.eos_token)  # Gemma's is not its eos_token.
        # The white space that the template writes after the final end-of-turn token.
        after_end = after_last_answer.partition(self.end_of_turn)[2]
        self.after_last_turn = after_end if after_end.isspace() else ""

        # An answer may use other special tokens on purpose, such as Llama's <|python_tag|>.
        structural = self.control_tokens | {self._bos, tokenizer.eos_token}
        self._answer_escaper = Escaper(structural)
        # In a prompt, a special token that has no embedding row is not escaped. The user added it on purpose, and
        # escaping would hide the error that its row is missing.
        added = tokenizer.added_tokens_decoder
        special = {token.content for index, token in added.items() if token.special and index < embedding_rows}
        self._prompt_escaper = Escaper((structural | special) - {THINK, END_THINK})

        before_later_prompt = between_turns.lstrip().removeprefix(self.end_of_turn)
        self._pretemplated = _PretemplatedPrompts(
            [before_prompt, before_later_prompt, before_system], after_prompt, self._bos, self.end_of_turn
        )
        self._answer_wrapper = functools.lru_cache(maxsize=64)(self._probe_answer_wrapper)

    # Prompts and answers.

    def prompt(self, turns: Sequence[Turn]) -> str:
        """Return the text after which the model answers these turns.

        Control tokens typed in them are escaped, unless the one turn is a prompt that is templated already.
        """
        if len(turns) == 1:
            pretemplated = self._pretemplated.normalised(turns[0].text)
            if pretemplated:
                return pretemplated
        escaped = [Turn(turn.role, self._escaped(turn)) for turn in turns]
        try:
            prompt = self._render(escaped, to_answer=True)
        except _TEMPLATE_FAILURES as error:
            raise RefusedByTemplate(f"is refused by the model's chat template ({error})") from None
        if any(turn.role == SYSTEM and turn.text.strip() not in prompt for turn in escaped[1:]):
            raise RefusedByTemplate("has a system message after its start, which the model's chat template leaves out")
        return prompt

    def answer(self, prompt: str, text: str) -> str:
        """Return what the model must write after `prompt` to give this answer, with the token that ends its turn."""
        text = self._escaped(Turn(ASSISTANT, self._pretemplated.without_answer_header(text)))
        lead_in, body, trailing_space = _split_answer(text)
        opening, closing = self._answer_wrapper(lead_in, trailing_space)
        fallback_opening = self._fallback_opening(prompt, lead_in)
        if opening is None or not self._can_use_opening(opening, prompt, fallback_opening):
            opening = fallback_opening
        indentation = _TRAILING_INDENTATION.search(lead_in)
        if indentation and not opening.endswith(indentation[1]):  # Llama's and Gemma's templates trim it.
            opening += indentation[1]
        return opening + body + closing

    def _can_use_opening(self, opening: str, prompt: str, fallback_opening: str) -> bool:
        """Return whether the opening that a probe gave suits this prompt, and leaves the reasoning as it is."""
        if _final_think_tag(prompt) != _final_think_tag(self._probe_prompt):
            return False
        if END_THINK not in fallback_opening:
            return True
        return _without_spaces(opening) == _without_spaces(fallback_opening)

    def _escaped(self, turn: Turn) -> str:
        """Return a turn's text with its control tokens escaped. An answer may end in the token that ends it."""
        if turn.role != ASSISTANT:
            return self._prompt_escaper.escape(turn.text)
        text = turn.text
        for end in (self._tokenizer.eos_token, self.end_of_turn):
            if text.rstrip().endswith(end) and text.strip() != end:
                text = text.rstrip().removesuffix(end)
        return self._answer_escaper.escape(text)

    def _probe_answer_wrapper(self, lead_in: str, trailing_space: str) -> tuple[str | None, str]:
        """Return what the template writes from the prompt to an answer's body, and from there to the turn's end.

        The first is None if the template's answer does not follow on from its own prompt.
        """
        answer = Turn(ASSISTANT, lead_in + _PLACEHOLDER + trailing_space)
        before, found, after = self._render([_QUESTION, answer]).partition(_PLACEHOLDER)
        follows_prompt = found and before.startswith(self._probe_prompt)
        opening = before.removeprefix(self._probe_prompt) if follows_prompt else None
        spaces, end, _ = after.partition(self.end_of_turn)
        if not end or spaces.strip():
            spaces = ""
        return opening, spaces + self.end_of_turn

    def _fallback_opening(self, prompt: str, lead_in: str) -> str:
        """Return what must stand before an answer's body, when the template's own text cannot be used.

        Between them, the prompt and the answer must open the reasoning once and close it once.
        """
        holds_reasoning = END_THINK in lead_in
        if _final_think_tag(prompt) == THINK:
            if holds_reasoning:
                return lead_in.lstrip().removeprefix(THINK).lstrip("\n")
            return f"\n{END_THINK}\n\n"
        if holds_reasoning and THINK not in lead_in and END_THINK in self.source:
            return f"{THINK}\n{lead_in}"  # The data has </think> but no <think>, so add the opening tag.
        return lead_in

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
        if traits.has_system and _PLACEHOLDER not in self._probe(source, [Turn(SYSTEM, _PLACEHOLDER), _QUESTION]):
            source = SYSTEM_INTO_FIRST_PROMPT + source
            self.changes.append(
                "The model's chat template has no system role, so the system prompt opens the first user message, "
                "in training and in the export."
            )
        return source

    def _check_writes_text(self, source: str) -> None:
        """Raise unless a template can write a plain conversation. Some that are meant for pictures drop its text."""
        turns = [Turn(USER, _PLACEHOLDER), Turn(ASSISTANT, _PLACEHOLDER), Turn(USER, _PLACEHOLDER)]
        try:
            written = self._render(turns, to_answer=True, source=self._dated(source))
            problem = "" if _PLACEHOLDER in written else "it leaves out the text"
        except _TEMPLATE_FAILURES as error:
            problem = str(error)
        if problem:
            raise InputError(
                f"The model's chat template fails on a plain conversation: {problem}. "
                "Download the model to a local folder, fix or delete its chat_template.jinja there, and give that "
                "folder as `model`.",
                setting="model",
            )

    def _dated(self, source: str) -> str:
        """Return a template in which the run's first day stands for today."""
        return _TODAY.sub(lambda call: repr(self._date.strftime(call[2])), source)

    def _probe(self, source: str, turns: Sequence[Turn]) -> str:
        """Return the prompt that a template gives for these turns, or "" if it refuses them."""
        try:
            return self._render(turns, to_answer=True, source=self._dated(source))
        except _TEMPLATE_FAILURES:
            return ""

    def _render(self, turns: Sequence[Turn], *, to_answer: bool = False, source: str | None = None) -> str:
        return self._tokenizer.apply_chat_template(
            [{"role": turn.role, "content": turn.text} for turn in turns],
            chat_template=source or self._dated_source,
            tokenize=False,
            add_generation_prompt=to_answer,
        )


class _PretemplatedPrompts:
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

    def normalised(self, text: str) -> str | None:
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
        """Return an answer without the assistant's header at its start, if that header contains a newline.

        A header on one line, such as `[/INST]` or `Assistant:`, may as well be how the answer itself begins.
        """
        if "\n" in self._answer_header:
            return answer.removeprefix(self._answer_header)
        return answer


def _control_tokens_in(text: str, tokenizer: Any) -> set[str]:
    """Return the added tokens in a text that mark its structure.

    Some, such as DeepSeek-R1's role markers, are not flagged as special, so they are told by their brackets.
    """
    added: Collection[Any] = tokenizer.added_tokens_decoder.values()
    markers = {token.content for token in added if token.special or token.content.startswith(("<", "["))}
    return {marker for marker in markers if marker in text} - {THINK, END_THINK}


def _before_placeholder(text: str) -> str:
    return text.partition(_PLACEHOLDER)[0]


def _after_placeholder(text: str) -> str:
    return text.partition(_PLACEHOLDER)[2]


def _split_answer(text: str) -> tuple[str, str, str]:
    """Split an answer into its lead-in (any reasoning, and leading white space), its body, and trailing white space."""
    said = text.partition(END_THINK)[2] if has_reasoning(text) else text
    start = len(text) - len(said.lstrip())
    end = start + len(said.strip())
    return text[:start], text[start:end], text[end:]


def _final_think_tag(prompt: str) -> str:
    """Return the <think> or </think> in which a prompt ends, or ""."""
    return next((tag for tag in (THINK, END_THINK) if prompt.rstrip().endswith(tag)), "")


def _without_spaces(text: str) -> str:
    return "".join(text.split())
