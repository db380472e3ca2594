"""Text as tokens: a character each, or for Chinese a space and a pinyin syllable."""

import re
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem.errors import InputError

_PLAIN_PUNCTUATION = str.maketrans(";“”‘’", ",\"\"''")
_CHINESE = re.compile("[\u3100-\u9fff]+")
# Where jieba cuts text that has no Chinese in it, the five Latin words of its dictionary included.
_WORD = re.compile(r"AT&T|[Cc](?:\+\+|#)|[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*%?|[+#&._%-]+|.", re.DOTALL)


def tokenize(text: str) -> list[str]:
    text = text.translate(_PLAIN_PUNCTUATION)
    tokens: list[str] = []
    for word in _chinese_words(text) if _CHINESE.search(text) else _WORD.findall(text):
        if word.isascii() and len(word) > 1 and tokens and tokens[-1] not in (" ", ":", "'", '"'):
            tokens.append(" ")
        # A syllable's sound depends on its neighbours, so a Chinese word is read as a whole.
        for part in [word] if _CHINESE.fullmatch(word) else word:
            tokens += _pinyin(part) if _CHINESE.match(part) else [part]
    return tokens


def _chinese_words(text: str) -> list[str]:
    try:
        import pypinyin  # noqa: F401
        import rjieba
    except ImportError:
        raise InputError(
            f"Chinese characters, as in {text[:20]!r}, are read as pinyin. Run `pip install pypinyin rjieba`."
        ) from None
    return rjieba.cut(text)


def _pinyin(word: str) -> list[str]:
    from pypinyin import Style, lazy_pinyin

    syllables = lazy_pinyin(word, Style.TONE3, tone_sandhi=True)
    return [token for syllable in syllables for token in (" ", syllable)]


def gather_tokens(texts: Iterable[str]) -> list[str]:
    """For a model that has no vocabulary: ASCII, and whatever else these texts hold."""
    plain = " " + string.digits + string.ascii_letters + string.punctuation
    found = {token for text in texts for token in tokenize(text) if not token.isspace()}
    return [*plain, *sorted(found - set(plain))]


class Vocabulary:
    """A token's id is its line in vocab.txt, counted from 1. Id 0 is the filler, which also pads batches."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = tokens
        self._ids = {token: line for line, token in enumerate(tokens, 1)}

    @classmethod
    def read(cls, file: Path) -> "Vocabulary":
        try:
            return cls(file.read_text(encoding="utf-8").removesuffix("\n").split("\n"))
        except UnicodeDecodeError:
            raise InputError(f"{file} is not UTF-8 text. Use the vocab.txt that came with the weights.") from None

    @classmethod
    def filled(cls, tokens: Sequence[str], size: int) -> "Vocabulary":
        """Of exactly `size` lines, so that the model's shape does not depend on its data."""
        return cls([*tokens, *(f"<unused{line}>" for line in range(size))][:size])

    def write(self, file: Path) -> None:
        file.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def unknown(self, *texts: str) -> str:
        """The tokens that it lacks, listed for a message. Empty if there are none."""
        lacking = dict.fromkeys(token for text in texts for token in tokenize(text) if token not in self._ids)
        return ", ".join(f"{token!r} (U+{ord(token):04X})" if len(token) == 1 else repr(token) for token in lacking)

    def encode(self, text: str) -> Tensor:
        if unknown := self.unknown(text):
            raise InputError(f"The model's vocabulary lacks {unknown}. Spell {text[:60]!r} another way.")
        return torch.tensor([self._ids[token] for token in tokenize(text)])
