"""Finds out how a chat template writes tool calls, and gives a format to one that has none.

Templates differ in everything here. Qwen3 writes JSON in tags, Qwen3.5 XML, LFM2.5 Python, and Gemma 4 puts its calls
before its text and ends them with a token of their own. So nothing is assumed: an answer's calls are rendered by the
template itself, in a conversation of one question, and cut out from where a plain answer would begin.
"""

import json
from collections.abc import Callable, Collection, Sequence

from jinja2 import TemplateError

from nbmem.data.conversations import ASSISTANT, TOOL, TOOLS, USER, ToolCall, Turn
from nbmem.errors import InputError

PLACEHOLDER = "\ufdd1"  # A Unicode noncharacter. Data loading strips it, so it cannot occur in a message.
# A template is a program, so beside Jinja's own errors it can fail as Python does, as in adding None to a string.
TEMPLATE_FAILURES = (TemplateError, TypeError)

# Lines to put before a template that knows no tools. They rewrite the messages into plain ones, in the format of
# Hermes' and Qwen's models, which servers can parse.
HERMES_TOOLS = r"""{%- set plain = namespace(messages=[], text='', results=[]) %}
{%- if tools %}
    {%- set has_system = messages[0].role == 'system' %}
    {%- set plain.text = (messages[0].content + '\n\n' if has_system else '') + 'You have these tools:\n<tools>\n' %}
    {%- for tool in tools %}{%- set plain.text = plain.text + tool | tojson + '\n' %}{%- endfor %}
    {%- set plain.text = plain.text + '</tools>\nTo call one, write its name and its arguments as a JSON object ' %}
    {%- set plain.text = plain.text + 'between <tool_call> and </tool_call>.' %}
    {%- set messages = [{'role': 'system', 'content': plain.text}] + (messages[1:] if has_system else messages) %}
{%- endif %}
{%- for message in messages %}
    {%- if message.tool_calls %}
        {%- set plain.text = message.content or '' %}
        {%- for call in message.tool_calls %}
            {%- set function = call.function or call %}
            {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {%- set plain.text = plain.text + ('\n' if plain.text else '') + '<tool_call>\n{"name": "' %}
            {%- set plain.text = plain.text + function.name + '", "arguments": ' + arguments + '}\n</tool_call>' %}
        {%- endfor %}
        {%- set plain.messages = plain.messages + [{'role': 'assistant', 'content': plain.text}] %}
    {%- elif message.role == 'tool' %}
        {%- set plain.results = plain.results + ['<tool_response>\n' + message.content + '\n</tool_response>'] %}
        {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}
            {%- set plain.messages = plain.messages + [{'role': 'user', 'content': plain.results | join('\n')}] %}
            {%- set plain.results = [] %}
        {%- endif %}
    {%- else %}
        {%- set plain.messages = plain.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}{%- set tools = none -%}
"""

PROBE_CALL = ToolCall("probe_call", '{"probe_key": "probe_value"}', "an id that is not short")
_PROBE_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_PROBE_FUNCTION = {"name": "probe_call", "description": "probe_purpose", "parameters": _PROBE_PARAMETERS}
PROBE_TOOLS = Turn(TOOLS, json.dumps([{"type": "function", "function": _PROBE_FUNCTION}]))
_OPENING = (PROBE_TOOLS, Turn(USER, "a"))
ROUND_TRIP = (*_OPENING, Turn(ASSISTANT, "", calls=(PROBE_CALL,)), Turn(TOOL, "probe_result"))
_MUST_BE_WRITTEN = {
    "probe_value": "tool calls",
    "probe_purpose": "the tools on offer",
    "probe_result": "tools' results",
}


class RefusedByTemplate(ValueError):
    """The template cannot write a conversation. The message is a predicate, to follow a subject like "Row 12"."""


def require_whole_round_trip(prompt: str) -> None:
    """Raise unless `prompt`, which a template made of `ROUND_TRIP`, has its tools, its call and its result."""
    missing = [what for word, what in _MUST_BE_WRITTEN.items() if word not in prompt]
    if not missing:
        return
    raise InputError(
        f"The data has tools, and the model's chat template does not write {missing[0]}, so the model would never see "
        "them. Set `tool_format=hermes` to teach it a format, which its export then carries. Or choose a model that "
        "has one, such as `model=qwen3-1.7b`.",
        setting="tool_format",
        choices={"hermes": "teach the model to write its calls as JSON in <tool_call> tags"},
    )


class CallWriter:
    """Writes the part of an answer that has its text and its calls, as one template does."""

    def __init__(
        self, render: Callable[[Sequence[Turn]], str], end_of_turn: str, eos: str, added_tokens: Collection[str]
    ) -> None:
        """`render` applies the template to a finished conversation. `added_tokens` are those in its `ROUND_TRIP`."""
        self._eos = eos  # Some templates end the last turn with it, and the others with another token.
        self._render = render
        before_text = render([*_OPENING, Turn(ASSISTANT, PLACEHOLDER)]).partition(PLACEHOLDER)[0]
        calling = render([*_OPENING, Turn(ASSISTANT, "", calls=(PROBE_CALL,))])
        # Some templates put a space before a text, and none before a call.
        self.follows_space = calling.startswith(before_text)
        self._before_calls = before_text if self.follows_space else before_text.rstrip()
        if not calling.startswith(self._before_calls):
            require_whole_round_trip("")  # It writes calls somewhere else than in the answer.

        written = calling.removeprefix(self._before_calls).rstrip()
        self.end_of_calls = (
            end_of_turn if end_of_turn in written else self._other_end(written, added_tokens, end_of_turn)
        )

    def _other_end(self, written: str, added_tokens: Collection[str], end_of_turn: str) -> str:
        """Return the token at which to stop after calls, where the template has `written` them with no end of turn.

        It is the token that leads on to the result. Gemma 4 writes that even while there is no result yet.
        """
        between_calls = self._two_calls()
        ends = [token for token in added_tokens if written.endswith(token) and token not in between_calls]
        if not ends:
            up_to_result = self._render(ROUND_TRIP).partition(written.removesuffix(self._eos))[2].lstrip()
            ends = [token for token in added_tokens if up_to_result.startswith(token)]
        return max(ends, key=len, default=end_of_turn)

    def write(self, text: str, calls: tuple[ToolCall, ...]) -> str:
        """Return the text and the calls in the template's order, with the token that ends them."""
        try:
            rendered = self._render([*_OPENING, Turn(ASSISTANT, PLACEHOLDER if text else "", calls=calls)])
        except TEMPLATE_FAILURES as error:
            raise RefusedByTemplate(f"is refused by the model's chat template ({error})") from None
        written = rendered.removeprefix(self._before_calls).partition(self.end_of_calls)[0].partition(self._eos)[0]
        if text and PLACEHOLDER not in written:
            raise RefusedByTemplate("has a text beside a tool call, which the model's chat template leaves out")
        names = [call.name for call in calls]
        if any(written.count(name) < names.count(name) for name in names):
            raise RefusedByTemplate(
                "has several tool calls at once, of which the model's chat template leaves some out"
            )
        return written.replace(PLACEHOLDER, text) + self.end_of_calls

    def _two_calls(self) -> str:
        """Return what the template writes from one call's arguments to the next one's, or "" if it allows only one."""
        try:
            rendered = self._render([*_OPENING, Turn(ASSISTANT, "", calls=(PROBE_CALL, PROBE_CALL))])
        except TEMPLATE_FAILURES:
            return ""
        return rendered.partition("probe_value")[2].rpartition("probe_value")[0]
