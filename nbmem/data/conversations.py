"""The examples of language models."""

from dataclasses import dataclass

from nbmem.data.examples import Example, Turn


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation(Example):
    """One row of a table: turns of a user and an assistant."""

    row: int = 0
    turns: tuple[Turn, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Passage(Example):
    """A piece of a plain text, all of which is trained."""

    row: int = 0  # 0 where the text is a file of its own.
