"""The examples of language models: as they are read, and as `nbmem data` shows them."""

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from nbmem.data.examples import Example
from nbmem.seeds import seed_for

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
# A closing tag that is quoted, or that follows a word in the middle of a line.
_MENTIONED_END_THINK = re.compile(r"""(?:[`'"(]|[^\W\d] )</think>(?!\n)""")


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


class Turn(NamedTuple):
    """One message of a conversation. An answer's reasoning stands at its start, in <think> tags."""

    role: str
    text: str
    is_trained: bool = False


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

    `text` holds every turn as "role: what is said", with a newline between turns. `turns` cuts them out of it again,
    so that a million rows are in memory once and not twice.
    """

    kind: ClassVar[str] = "conversation"

    outline: tuple[tuple[str, int, bool], ...] = ()  # Each turn's role, its length, and whether it is trained.
    thread: str = ""  # If it continues a conversation that began in another row, that one's group.

    @classmethod
    def of(cls, turns: Sequence[Turn], file: str = "", row: int = 0, thread: str = "") -> "Conversation":
        """Make a conversation of these turns."""
        text = "\n".join(f"{turn.role}: {turn.text}" for turn in turns)
        outline = tuple((turn.role, len(turn.text), turn.is_trained) for turn in turns)
        return cls(file, text, row=row, outline=outline, thread=thread)

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Return its messages in order."""
        ends = self._turn_ends()
        return tuple(
            Turn(role, self.text[end - length : end], is_trained)
            for (role, length, is_trained), end in zip(self.outline, ends, strict=True)
        )

    @property
    def has_system_prompt(self) -> bool:
        """Return whether its first turn is the system's."""
        return any(role == SYSTEM for role, _, _ in self.outline[:1])

    @property
    def answer_count(self) -> int:
        """Return how many of its turns are trained."""
        return sum(is_trained for _, _, is_trained in self.outline)

    @property
    def group(self) -> str:
        """Return a hash of its first prompt, which a conversation's rows share, as do several answers to one prompt."""
        if self.thread:
            return self.thread
        prompts = [turn.text for turn in self.turns if turn.role == USER]
        return f"{seed_for(prompts[:1]):x}"

    @property
    def identity(self) -> Hashable:
        return self.text

    def contained_identities(self) -> Iterator[Hashable]:
        """Yield the identity of each shorter conversation that this one continues."""
        for (role, _, _), end in zip(self.outline[:-1], self._turn_ends(), strict=False):
            if role == ASSISTANT:
                yield self.text[:end]

    def _turn_ends(self) -> Iterator[int]:
        start = 0
        for role, length, _ in self.outline:
            end = start + len(role) + len(": ") + length
            yield end
            start = end + len("\n")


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
