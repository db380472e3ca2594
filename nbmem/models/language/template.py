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
- An answer keeps its reasoning, its indentation and its tool calls (see `call_writing.py`), whatever the template
  would do to them. If it cannot, the conversation is refused.
- Control tokens that appear literally in a message are escaped: they tokenize as ordinary text (see `Escaper`). The
  one exception is a prompt that the data holds already templated, whose control tokens are meant as such.
"""

import datetime
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nbmem.data.conversations import ASSISTANT, SYSTEM, TOOL, TOOLS, USER, Conversation, ToolCall, Turn, has_reasoning
from nbmem.data.examples import Example
from nbmem.errors import InputError
from nbmem.models.language.call_writing import (
    HERMES_TOOLS,
    PLACEHOLDER,
    PROBE_TOOLS,
    ROUND_TRIP,
    TEMPLATE_FAILURES,
    CallWriter,
    RefusedByTemplate,
    require_whole_round_trip,
)
from nbmem.models.language.chat_messages import (
    END_THINK,
    THINK,
    ReasoningPlace,
    offered_tools,
    split_reasoning,
    template_messages,
)
from nbmem.models.language.pretemplated import PretemplatedPrompts
from nbmem.models.language.tokens import ESCAPE_MARK, Escaper, leading_ids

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

_QUESTION = Turn(USER, "a")
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
# A tab, or two or more blanks. One space only separates an answer from its prompt.
_TRAILING_INDENTATION = re.compile(r"(?:^|\n)(\t[ \t]*| [ \t]+)\Z")


@dataclass(frozen=True)
class DataTraits:
    """What the template must know of the training data. A run stores it, so that it resumes with the same tokens."""

    chats: bool = True  # Whether there are conversations, as opposed to plain text alone.
    thinks: bool = False  # Whether any answer has reasoning.
    has_system: bool = False  # Whether any conversation has a system prompt.
    # Some templates write today's date. For a run, that stays the day on which it began.
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    has_tools: bool = False  # Whether any conversation offers tools, or calls one.
    usual_tools: str = ""  # The tools that every conversation offers, if they are all the same.
    usual_system: str = ""  # Likewise, the system prompt that every conversation has.
    tool_format: str = "own"  # This and the next are the options of those names.
    new_tokens: Sequence[str] = ()

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "DataTraits":
        """Find the traits of these examples."""
        conversations = [example for example in examples if isinstance(example, Conversation)]
        with_tag = (conversation for conversation in conversations if END_THINK in conversation.text)
        return cls(
            chats=bool(conversations) or not examples,
            thinks=any(turn.is_trained and has_reasoning(turn.text) for one in with_tag for turn in one.turns),
            has_system=any(conversation.has_system_prompt for conversation in conversations),
            has_tools=any(conversation.has_tools for conversation in conversations),
            usual_tools=_shared(conversation.tools for conversation in conversations),
            usual_system=_shared(conversation.system_prompt for conversation in conversations),
        )


def _shared(texts: Iterator[str]) -> str:
    """Return the text that all these are, or "" if they differ."""
    first = next(texts, "")
    return first if first and all(text == first for text in texts) else ""


class ChatTemplate:
    """A tokenizer's chat template, or a plain one, set up for some training data."""

    def __init__(self, tokenizer: Any, traits: DataTraits, embedding_rows: int) -> None:
        self._tokenizer = tokenizer
        self._date = datetime.date.fromisoformat(traits.date)
        self._bos: str = tokenizer.bos_token or ""
        self.own_source: str = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self.changes: list[str] = []  # Sentences for the user on how `source` differs from `own_source`.
        self._needs_short_ids = False
        self._reasoning_place: ReasoningPlace = "text"
        self.source = self._adapted_source(traits)
        self._dated_source = self._dated(self.source)

        # Probes show what the template writes around a message. For ChatML, with no default system prompt:
        #   before_system, before_prompt   "<|im_start|>system\n", "<|im_start|>user\n"
        #   after_prompt                   "<|im_end|>\n<|im_start|>assistant\n"
        #   between_turns                  "<|im_end|>\n<|im_start|>user\n", from an answer to the next prompt
        #   after_last_answer              "<|im_end|>\n"
        self._probe_prompt = self._render([_QUESTION], to_answer=True)
        with_system = self._probe(self.source, [Turn(SYSTEM, PLACEHOLDER), _QUESTION])
        before_system = _before_placeholder(with_system)
        first_prompt = self._render([Turn(USER, PLACEHOLDER)], to_answer=True)
        before_prompt = _before_placeholder(first_prompt)
        after_prompt = _after_placeholder(first_prompt)
        exchange = [_QUESTION, Turn(ASSISTANT, PLACEHOLDER)]
        second_prompt = self._render([*exchange, Turn(USER, PLACEHOLDER)], to_answer=True)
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
        self._system_escaper = Escaper((structural | special) - {THINK, END_THINK})

        # A system prompt may explain the tokens that mark calls and results. Anywhere else they would forge one.
        tool_tokens: set[str] = set()
        self.calls: CallWriter | None = None
        if traits.has_tools:
            tool_tokens = _control_tokens_in(self._render(ROUND_TRIP, to_answer=True), tokenizer)
            self.calls = CallWriter(self._render, self.end_of_turn, self._tokenizer.eos_token, tool_tokens)
        self._prompt_escaper = Escaper((structural | special | tool_tokens) - {THINK, END_THINK})

        self.reasoning_marks = self._probe_reasoning_marks() if traits.thinks else None
        self.control_tokens |= tool_tokens | _control_tokens_in("".join(self.reasoning_marks or ()), tokenizer)

        before_later_prompt = between_turns.lstrip().removeprefix(self.end_of_turn)
        self._pretemplated = PretemplatedPrompts(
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
        if not self.calls and any(turn.calls or turn.role in (TOOL, TOOLS) for turn in turns):
            self.calls = self._late_call_writer()
        escaped = [self._escaped(turn) for turn in turns]
        try:
            prompt = self._render(escaped, to_answer=True)
        except TEMPLATE_FAILURES as error:
            raise RefusedByTemplate(f"is refused by the model's chat template ({error})") from None
        later_turns = [turn for turn in escaped if turn.role != TOOLS][1:]
        if any(turn.role == SYSTEM and turn.text.strip() not in prompt for turn in later_turns):
            raise RefusedByTemplate("has a system message after its start, which the model's chat template leaves out")
        return prompt

    def answer(self, prompt: str, text: str, calls: tuple[ToolCall, ...] = ()) -> str:
        """Return what the model must write after `prompt` to give this answer, with the token that ends its turn."""
        turn = self._escaped(Turn(ASSISTANT, self._pretemplated.without_answer_header(text), calls=calls))
        reasoning, text = self._marked_reasoning(prompt, turn.text)
        lead_in, body, trailing_space = _split_answer(text)
        if calls and not body and END_THINK not in lead_in:
            lead_in = ""
        opening, closing = self._answer_wrapper(lead_in, trailing_space)
        fallback_opening = self._fallback_opening(prompt, lead_in)
        if opening is None or not self._can_use_opening(opening, prompt, fallback_opening):
            opening = fallback_opening
        indentation = _TRAILING_INDENTATION.search(lead_in)
        if indentation and not opening.endswith(indentation[1]):  # Llama's and Gemma's templates trim it.
            opening += indentation[1]
        if not calls:
            return reasoning + opening + body + closing
        self.calls = self.calls or self._late_call_writer()
        if not self.calls.follows_space:
            opening = opening.rstrip(" ")
        return reasoning + opening + self.calls.write(body, turn.calls)

    def content(self, turn: Turn) -> Any:
        """Return the `content` of a turn's message."""
        return turn.text

    def _marked_reasoning(self, prompt: str, text: str) -> tuple[str, str]:
        """Return an answer's reasoning in the template's own marks, if it has such, and the rest of the answer."""
        if not self.reasoning_marks:
            return "", text
        opening, closing = self.reasoning_marks
        is_open = prompt.endswith(opening)
        if not has_reasoning(text):
            return closing.lstrip() if is_open else "", text
        reasoning, said = split_reasoning(text)
        return ("" if is_open else opening) + reasoning + closing, said

    def _probe_reasoning_marks(self) -> tuple[str, str] | None:
        """Return what the template writes before and after reasoning, if not <think> tags, and note where it takes it.

        Gemma 4 has a channel for it, and Ministral 3 [THINK] and [/THINK].
        """
        if THINK in self.source:
            return None
        exchange = [_QUESTION, Turn(ASSISTANT, THINK + PLACEHOLDER + END_THINK + PLACEHOLDER)]
        places: list[ReasoningPlace] = ["key", "part"]
        for place in places:
            self._reasoning_place = place
            with suppress(*TEMPLATE_FAILURES):
                parts = self._render(exchange).split(PLACEHOLDER)
                marks = parts[0].removeprefix(self._probe_prompt), "".join(parts[1:-1])
                follows_prompt = len(parts) == 3 and parts[0].startswith(self._probe_prompt)
                if follows_prompt and all(_control_tokens_in(mark, self._tokenizer) for mark in marks):
                    return marks
        self._reasoning_place = "text"
        return None

    def _late_call_writer(self) -> CallWriter:
        """Return the writer for tools that only turn up in validation data or in a prompt."""
        try:
            require_whole_round_trip(self._probe_round_trip(self.source))
            tool_tokens = _control_tokens_in(self._render(ROUND_TRIP, to_answer=True), self._tokenizer)
            return CallWriter(self._render, self.end_of_turn, self._tokenizer.eos_token, tool_tokens)
        except InputError:
            raise RefusedByTemplate("has tools, which the model's chat template leaves out") from None

    def _can_use_opening(self, opening: str, prompt: str, fallback_opening: str) -> bool:
        """Return whether the opening that a probe gave suits this prompt, and leaves the reasoning as it is."""
        if _final_think_tag(prompt) != _final_think_tag(self._probe_prompt):
            return False
        if END_THINK not in fallback_opening:
            return True
        return _without_spaces(opening) == _without_spaces(fallback_opening)

    def _escaped(self, turn: Turn) -> Turn:
        """Return a turn with its control tokens escaped. An answer may end in the token that ends it."""
        if turn.role == TOOLS:
            return turn._replace(text=self._escaped_json(turn.text))
        if turn.role != ASSISTANT:
            escaper = self._system_escaper if turn.role == SYSTEM else self._prompt_escaper
            return turn._replace(text=escaper.escape(turn.text))
        text = turn.text
        for end in (self._tokenizer.eos_token, self.end_of_turn):
            if text.rstrip().endswith(end) and text.strip() != end:
                text = text.rstrip().removesuffix(end)
        calls = tuple(call._replace(arguments=self._escaped_json(call.arguments)) for call in turn.calls)
        return turn._replace(text=self._answer_escaper.escape(text), calls=calls)

    def _escaped_json(self, written: str) -> str:
        """Escape the control tokens in each string of a JSON text. As it is written, it may spell them otherwise."""

        def escaped(string: re.Match[str]) -> str:
            return json.dumps(self._prompt_escaper.escape(json.loads(string[0])), ensure_ascii=False)

        return _JSON_STRING.sub(escaped, written)

    def _probe_answer_wrapper(self, lead_in: str, trailing_space: str) -> tuple[str | None, str]:
        """Return what the template writes from the prompt to an answer's body, and from there to the turn's end.

        The first is None if the template's answer does not follow on from its own prompt.
        """
        answer = Turn(ASSISTANT, lead_in + PLACEHOLDER + trailing_space)
        before, found, after = self._render([_QUESTION, answer]).partition(PLACEHOLDER)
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
            source = "{{ bos_token }}" + PLAIN_TEMPLATE if leading_ids(self._tokenizer) else PLAIN_TEMPLATE
            return HERMES_TOOLS + source if traits.has_tools else source
        source = self.own_source.replace(THINKING_OFF, "").replace(THINKING_ON, "")  # The base may be an export.
        self._check_writes_text(source)
        default_prompt = self._probe(source, [_QUESTION])
        if "enable_thinking" in source and not traits.thinks:
            source = THINKING_OFF + source
            self.changes.append("The answers hold no reasoning, so the model trains and answers with thinking off.")
        elif "enable_thinking" in source and self._probe(THINKING_ON + source, [_QUESTION]) != default_prompt:
            source = THINKING_ON + source
            self.changes.append("The answers hold reasoning, so the model trains and answers with thinking on.")
        teaches_tools = traits.has_tools and traits.tool_format == "hermes" and HERMES_TOOLS not in source
        needs_system = traits.has_system or teaches_tools
        if needs_system and PLACEHOLDER not in self._probe(source, [Turn(SYSTEM, PLACEHOLDER), _QUESTION]):
            source = SYSTEM_INTO_FIRST_PROMPT + source
            self.changes.append(
                "The model's chat template has no system role, so the system prompt opens the first user message, "
                "in training and in the export."
            )
        if teaches_tools:
            source = HERMES_TOOLS + source
            self.changes.append("The model learns to call tools in Hermes' format, which its export's template writes.")
        elif traits.has_tools:
            source = self._with_template_for_tools(source)
        if traits.has_tools:
            require_whole_round_trip(self._probe_round_trip(source))
        return source

    def _with_template_for_tools(self, source: str) -> str:
        """Return one template in place of the two that some tokenizers have, of which one is for use with tools."""
        for_tools = self._tokenizer.get_chat_template(tools=offered_tools([PROBE_TOOLS]))
        if for_tools == self.own_source:
            return source
        return f"{{% if tools %}}{for_tools}{{% else %}}{source}{{% endif %}}"

    def _probe_round_trip(self, source: str) -> str:
        """Return the prompt after a tool's result, or "" if the template refuses it. Note which ids it needs."""
        if not self._probe(source, ROUND_TRIP):
            self._needs_short_ids = True
        return self._probe(source, ROUND_TRIP)

    def _check_writes_text(self, source: str) -> None:
        """Raise unless a template can write a plain conversation. Some that are meant for pictures drop its text."""
        turns = [Turn(USER, PLACEHOLDER), Turn(ASSISTANT, PLACEHOLDER), Turn(USER, PLACEHOLDER)]
        try:
            written = self._render(turns, to_answer=True, source=self._dated(source))
            problem = "" if PLACEHOLDER in written else "it leaves out the text"
        except TEMPLATE_FAILURES as error:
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
        except TEMPLATE_FAILURES:
            return ""

    def _render(self, turns: Sequence[Turn], *, to_answer: bool = False, source: str | None = None) -> str:
        rendered = self._tokenizer.apply_chat_template(
            template_messages(turns, self.content, short_ids=self._needs_short_ids, reasoning=self._reasoning_place),
            tools=offered_tools(turns),
            chat_template=source or self._dated_source,
            tokenize=False,
            add_generation_prompt=to_answer,
        )
        if any(turn.calls for turn in turns):  # A template that prints a list as Python does spells the mark out.
            rendered = rendered.replace(ascii(ESCAPE_MARK).strip("'"), ESCAPE_MARK)
        return rendered


def _control_tokens_in(text: str, tokenizer: Any) -> set[str]:
    """Return the added tokens in a text that mark its structure.

    Some, such as DeepSeek-R1's role markers, are not flagged as special, so they are told by their brackets.
    """
    added: Collection[Any] = tokenizer.added_tokens_decoder.values()
    markers = {token.content for token in added if token.special or token.content.startswith(("<", "["))}
    return {marker for marker in markers if marker in text} - {THINK, END_THINK}


def _before_placeholder(text: str) -> str:
    return text.partition(PLACEHOLDER)[0]


def _after_placeholder(text: str) -> str:
    return text.partition(PLACEHOLDER)[2]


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
