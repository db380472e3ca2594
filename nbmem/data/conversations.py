"""The examples of language models: as they are read, and as `nbmem data` shows them."""

import itertools
import json
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, ClassVar, NamedTuple

from nbmem.data.examples import Example
from nbmem.seeds import seed_for

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
TOOL = "tool"  # The role of a tool's result.
TOOLS = "tools"  # The role of a first turn whose text is a JSON list of the tools on offer, in OpenAI's form.
PICTURE_MARK = "<image>"  # In a turn that has pictures, it stands once for each, where that picture belongs.
# In a conversation's outline, these stand like roles, and belong to the turn before them.
_CALL, _CALL_ID, _PICTURE = "call", "call id", "picture"
# A closing tag that is quoted, or that follows a word in the middle of a line.
_MENTIONED_END_THINK = re.compile(r"""(?:[`'"(]|[^\W\d] )</think>(?!\n)""")

Outline = tuple[tuple[str, int, bool], ...]  # Each turn's role, its length, and whether it is trained.


def has_reasoning(answer: str) -> bool:
    """Return whether an answer begins with reasoning, as opposed to having none or only mentioning the tags.

    The opening <think> may be missing, because some models get it at the end of their prompt.
    """
    before, tag, after = answer.partition("</think>")
    if not tag:
        return False
    if "<think>" in before:
        return before.lstrip().startswith("<think>")
    return not _MENTIONED_END_THINK.search(before[-2:] + tag + after[:1])


class ToolCall(NamedTuple):
    """A function that the assistant calls."""

    name: str
    arguments: str = "{}"  # A JSON object. It is kept as text, so that turns can be hashed.
    id: str = ""  # What its result refers to it by, if the data says.

    def to_dict(self) -> dict[str, Any]:
        """Return its name and its arguments, for JSON."""
        return {"name": self.name, "arguments": json.loads(self.arguments)}


class Turn(NamedTuple):
    """One message of a conversation. An answer's reasoning stands at its start, in <think> tags."""

    role: str
    text: str
    is_trained: bool = False
    calls: tuple[ToolCall, ...] = ()  # What an answer calls, after its text. That text may then be empty.
    call_id: str = ""  # For a tool's result, the id of its call, if the data says.
    pictures: tuple[str, ...] = ()  # The file of each `PICTURE_MARK` in `text`, in order.

    @property
    def shown(self) -> str:
        """Return it as users see it, whatever the model's own format: its text, and a line of JSON for each call.

        A picture stands as its file's name in brackets.
        """
        if self.pictures:
            names = [f" [{PurePath(file).name}] " for file in self.pictures]
            texts = [text.strip(" ") for text in self.text.split(PICTURE_MARK)]
            pieces = itertools.zip_longest(texts, names, fillvalue="")
            return "".join(itertools.chain.from_iterable(pieces)).replace("]  [", "] [").strip(" ")
        if not self.calls:
            return self.text
        lines = [json.dumps(call.to_dict(), ensure_ascii=False) for call in self.calls]
        return "\n".join([self.text.rstrip(), *lines]).lstrip()


@dataclass(frozen=True, slots=True, kw_only=True)
class TextExample(Example):
    """Anything that a language model learns from."""

    row: int = 0  # Its row in a table, or 0 if it comes from a text file.

    @property
    def place(self) -> str:
        return f"{self.file}, row {self.row}" if self.row else self.file


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation(TextExample):
    """Turns of a user and an assistant, which end in a trained answer. Make one with `Conversation.of`.

    `text` holds every turn as "role: what is said", with a newline between turns. A turn's calls and pictures follow
    it in the same form. `turns` cuts them out of it again, so that a million rows are in memory once and not twice.
    """

    kind: ClassVar[str] = "conversation"

    outline: Outline = ()
    thread: str = ""  # If it continues a conversation that began in another row, that one's group.

    @classmethod
    def of(cls, turns: Sequence[Turn], file: str = "", row: int = 0, thread: str = "") -> "Conversation":
        """Make a conversation of these turns."""
        text, outline = _written(turns)
        return cls(file, text, row=row, outline=outline, thread=thread)

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Return its messages in order."""
        turns: list[Turn] = []
        for (role, length, is_trained), end in zip(self.outline, self._entry_ends(), strict=True):
            text = self.text[end - length : end]
            if role == _CALL:
                turns[-1] = turns[-1]._replace(calls=(*turns[-1].calls, ToolCall(*text.split("\t"))))
            elif role == _CALL_ID:
                turns[-1] = turns[-1]._replace(call_id=text)
            elif role == _PICTURE:
                turns[-1] = turns[-1]._replace(pictures=(*turns[-1].pictures, text))
            else:
                turns.append(Turn(role, text, is_trained))
        return tuple(turns)

    @property
    def has_system_prompt(self) -> bool:
        """Return whether its first message is the system's."""
        roles = [role for role, _, _ in self.outline[:2] if role != TOOLS]
        return roles[:1] == [SYSTEM]

    @property
    def system_prompt(self) -> str:
        """Return the text of its first message if that is the system's, and has no picture. Otherwise return ""."""
        if not self.has_system_prompt:
            return ""
        turn = next(turn for turn in self.turns if turn.role == SYSTEM)
        return "" if turn.pictures else turn.text

    @property
    def has_tools(self) -> bool:
        """Return whether it offers tools, or calls one."""
        return any(role in (TOOLS, _CALL) for role, _, _ in self.outline)

    @property
    def tools(self) -> str:
        """Return the JSON list of the tools that it offers, or "" if it offers none."""
        role, length, _ = self.outline[0]
        end = next(self._entry_ends())
        return self.text[end - length : end] if role == TOOLS else ""

    @property
    def pictures(self) -> tuple[str, ...]:
        """Return the files of all its pictures, in order."""
        entries = zip(self.outline, self._entry_ends(), strict=True)
        return tuple(self.text[end - length : end] for (role, length, _), end in entries if role == _PICTURE)

    @property
    def answer_count(self) -> int:
        """Return how many of its turns are trained."""
        return sum(is_trained for _, _, is_trained in self.outline)

    @property
    def group(self) -> str:
        """Return a hash of its first prompt, which a conversation's rows share, as do several answers to one prompt."""
        if self.thread:
            return self.thread
        prompts = [turn for turn in self.turns if turn.role == USER]
        said = [text for turn in prompts[:1] for text in (turn.text, *(PurePath(file).name for file in turn.pictures))]
        return f"{seed_for(said):x}"

    @property
    def identity(self) -> Hashable:
        return self.text

    def contained_identities(self) -> Iterator[Hashable]:
        """Yield the identity of each shorter conversation that this one continues."""
        for (role, _, _), end in zip(self.outline[:-1], self._entry_ends(), strict=False):
            if role in (ASSISTANT, _CALL):
                yield self.text[:end]

    def _entry_ends(self) -> Iterator[int]:
        start = 0
        for role, length, _ in self.outline:
            end = start + len(role) + len(": ") + length
            yield end
            start = end + len("\n")


@dataclass(frozen=True, slots=True, kw_only=True)
class Preference(Conversation):
    """A conversation that ends in the chosen one of two answers, and knows the rejected one too.

    Only the turns in which the two differ are trained. Make one with `Preference.between`.
    """

    kind: ClassVar[str] = "preference"

    rejected_text: str = ""
    rejected_outline: Outline = ()

    @classmethod
    def between(cls, chosen: Sequence[Turn], rejected: Sequence[Turn], file: str = "", row: int = 0) -> "Preference":
        """Make a pair of two whole conversations, which begin alike."""
        text, outline = _written(chosen)
        rejected_text, rejected_outline = _written(rejected)
        return cls(file, text, row=row, outline=outline, rejected_text=rejected_text, rejected_outline=rejected_outline)

    @property
    def rejected(self) -> Conversation:
        """Return the conversation that ends in the rejected answer."""
        return Conversation(self.file, self.rejected_text, row=self.row, outline=self.rejected_outline)


def _written(turns: Sequence[Turn]) -> tuple[str, Outline]:
    """Return the `text` and the `outline` of a conversation of these turns."""
    entries = []
    for turn in turns:
        entries.append((turn.role, turn.text, turn.is_trained))
        entries += [(_PICTURE, file, False) for file in turn.pictures]
        entries += [(_CALL, "\t".join(call), False) for call in turn.calls]  # JSON escapes its own tabs.
        if turn.call_id:
            entries.append((_CALL_ID, turn.call_id, False))
    text = "\n".join(f"{role}: {said}" for role, said, _ in entries)
    return text, tuple((role, len(said), is_trained) for role, said, is_trained in entries)


@dataclass(frozen=True, slots=True, kw_only=True)
class Passage(TextExample):
    """A piece of a plain text, all of which is trained.

    A text is read in passages so that some of even a single book can be held out. `variant` counts how many passages
    of the same text follow this one, which lets neighbours be joined again before they are tokenized.
    """

    kind: ClassVar[str] = "passage"

    @property
    def group(self) -> str:
        """Return its row, so that a table's documents are held out whole. A file's passages form no group."""
        return self.place if self.row else ""

    @property
    def identity(self) -> Hashable:
        return self.text

    @property
    def ends_text(self) -> bool:
        """Return whether it is the last passage of its text."""
        return self.variant == 0

    def follows(self, other: "Passage") -> bool:
        """Return whether it comes directly after `other` in the same text."""
        return (self.file, self.row, self.variant + 1) == (other.file, other.row, other.variant)


@dataclass(frozen=True, slots=True, kw_only=True)
class TextPreference(Passage):
    """The chosen one of two plain texts that begin alike, which knows the rejected one too."""

    kind: ClassVar[str] = "text preference"

    rejected_text: str = ""

    @property
    def rejected(self) -> Passage:
        """Return the rejected text."""
        return Passage(self.file, self.rejected_text, row=self.row)

    @property
    def shared_start(self) -> str:
        """Return the whole words with which both texts begin. In a script without spaces, it is the characters."""
        shared = os.path.commonprefix([self.text, self.rejected_text])  # noqa: RUF071  These are no paths.
        return re.sub(r"[A-Za-z0-9]+\Z", "", shared).rstrip()

    @property
    def group(self) -> str:
        return f"{seed_for(self.shared_start):x}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Preview(TextExample):
    """One training sequence as the model sees it. It needs no tokenizer, so the notebook can show it."""

    kind: ClassVar[str] = "preview"

    tokens: int = 0
    trained_tokens: int = 0
    trained: tuple[tuple[int, int], ...] = ()  # The start and the end of each part of `text` that the loss is on.

    def pieces(self) -> list[tuple[str, bool]]:
        """Return `text`, cut where the loss begins and ends, with whether each piece is trained."""
        edges = [0, *itertools.chain.from_iterable(self.trained), len(self.text)]
        pieces = [self.text[start:end] for start, end in itertools.pairwise(edges)]
        return list(zip(pieces, itertools.cycle([False, True])))
