"""The trained chat template, in the two forms that the GGUF's readers take, and Ollama's Modelfile.

llama.cpp runs the Jinja template in the GGUF. Ollama runs a Go template from the Modelfile: always in its older
releases, and in newer ones unless the Jinja template can do more, such as offer tools. Given none, it picks a stock
template that resembles the Jinja one, and so drops a default system prompt that the model was trained with.

The Go template is not translated from the Jinja. It is pieced together from what that writes around the messages of
short conversations, and is used only if it then gives a longer conversation exactly.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from nbmem.data.conversations import ASSISTANT, SYSTEM, USER, Turn
from nbmem.models.language.processor import TextProcessor
from nbmem.models.language.template import THINKING_OFF, ChatTemplate, RefusedByTemplate
from nbmem.models.language.tokens import leading_ids

OLLAMA_CONTEXT_TOKENS = 2048  # The shortest context that Ollama may choose by itself.
# Ollama and llama.cpp both set `enable_thinking` to true unless they are told otherwise, so a default is not enough.
_THINKING_ALWAYS_OFF = "{%- set enable_thinking = false -%}\n"
# Ollama replaces a template that is within 100 edits of a stock one. This comment keeps it further away.
_NOTE = (
    "{#- This is the chat template that the model was fine-tuned with. It may differ from a stock template that looks "
    "like it, as in its default system prompt, so do not replace it by one. -#}\n"
)
_MARK = "\ufdd1"  # A Unicode noncharacter, which no template holds.
_SAMPLING_PARAMETERS = ("temperature", "top_k", "top_p", "min_p")


def adds_bos(processor: TextProcessor) -> bool:
    """Return whether a reader of the GGUF is to put the BOS token before each prompt, as training had it there."""
    if not leading_ids(processor.tokenizer):
        return False
    if not processor.traits.chats:
        return True
    return processor.template.prompt([Turn(USER, "a")]).startswith(processor.tokenizer.bos_token)


def jinja_template(template: ChatTemplate) -> str:
    """Return the trained template, for the GGUF."""
    return _NOTE + template.source.replace(THINKING_OFF, _THINKING_ALWAYS_OFF)


class Frame(NamedTuple):
    """What a chat template writes around the messages."""

    opening: str  # Up to the first prompt, where there is no system prompt.
    before_system: str
    after_system: str  # Up to the first prompt.
    before_answer: str  # From a prompt to an earlier answer.
    after_answer: str  # Up to the next prompt.
    closing: str  # From the last prompt to where the model writes.

    @classmethod
    def of(cls, template: ChatTemplate) -> Self | None:
        """Return a template's frame, or None if it does more than put the same texts around each message."""
        system, prompt, answer = (Turn(role, _MARK) for role in (SYSTEM, USER, ASSISTANT))
        try:
            opening, before_answer, after_answer, closing = template.prompt([prompt, answer, prompt]).split(_MARK)
            before_system, after_system, _ = _around_system(template, system, prompt) or (opening, "\n\n", "")
            frame = cls(opening, before_system, after_system, before_answer, after_answer, closing)
            turns = [Turn(USER if number % 2 else ASSISTANT, f"Message {number}") for number in range(1, 6)]
            conversations = [turns[:1], turns]
            if _around_system(template, system, prompt):
                conversations.append([Turn(SYSTEM, "Be brief."), *turns])
            return frame if all(frame.prompt(one) == template.prompt(one) for one in conversations) else None
        except ValueError:  # The template refuses a conversation, or leaves a message out.
            return None

    def prompt(self, turns: Sequence[Turn]) -> str:
        """Return what `go_template` gives for these turns."""
        text = self.opening
        for turn in turns:
            if turn.role == SYSTEM:
                text = self.before_system + turn.text + self.after_system
            elif turn.role == USER:
                text += turn.text
            else:
                text += self.before_answer + turn.text + self.after_answer
        return text + self.closing

    def go_template(self, added_bos: str) -> str:
        """Return the frame as Ollama's kind of template, without a BOS token that the tokenizer will add."""
        opening, before_system = (_go_text(text.removeprefix(added_bos)) for text in self[:2])
        after_system, before_answer, after_answer, closing = map(_go_text, self[2:])
        return (
            "{{ if .System }}" + before_system + "{{ .System }}" + after_system + "{{ else }}" + opening + "{{ end }}"
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
            + (before_answer + "{{ .Content }}" + after_answer + "{{ end }}{{ end }}" + closing)
        )


def _around_system(template: ChatTemplate, system: Turn, prompt: Turn) -> list[str] | None:
    """Return the three texts around a system prompt and a prompt, or None if the template takes no system prompt."""
    try:
        texts = template.prompt([system, prompt]).split(_MARK)
    except RefusedByTemplate:
        return None
    return texts if len(texts) == 3 else None


def modelfile(gguf_name: str, processor: TextProcessor) -> str:
    """Return the Modelfile with which Ollama prompts, samples and stops as transformers does with the export."""
    tokenizer = processor.tokenizer
    lines = [f'FROM "./{gguf_name}"' if " " in gguf_name else f"FROM ./{gguf_name}"]
    if processor.traits.chats:
        frame = Frame.of(processor.template)
        if frame:
            added_bos = tokenizer.bos_token if adds_bos(processor) else ""
            lines.append(f'TEMPLATE """{frame.go_template(added_bos)}"""')
    else:
        lines.append("TEMPLATE {{ .Prompt }}")
    stop_tokens = filter(None, tokenizer.convert_ids_to_tokens(processor.stop_ids()))
    lines += [f'PARAMETER stop "{token}"' for token in stop_tokens]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(processor.generation_config()).items()]
    if processor.max_tokens > OLLAMA_CONTEXT_TOKENS:
        lines.append(f"PARAMETER num_ctx {processor.max_tokens}")
    return "\n".join(lines) + "\n"


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    """Return Ollama's parameters for a generation config. Its own defaults would sample, and penalise repeats."""
    parameters = {"temperature": 0.0}
    if generation.get("do_sample"):
        stated = {name: generation[name] for name in _SAMPLING_PARAMETERS if generation.get(name) is not None}
        parameters = {"temperature": 1.0} | stated
    return parameters | {"repeat_penalty": generation.get("repetition_penalty") or 1.0}


def _go_text(text: str) -> str:
    """Return a text for a Go template in a Modelfile. It is quoted if either would misread or drop a part of it."""
    if not re.search('[{]|""|"$', text) and text.replace("\n", "").isprintable():
        return text
    escaped = (one if one.isprintable() and one not in '"\\' else f"\\U{ord(one):08x}" for one in text)
    return '{{ "' + "".join(escaped) + '" }}'
