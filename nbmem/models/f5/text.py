"""Turns text into tokens as upstream does: one for each character, or for Chinese a space and a pinyin syllable."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nbmem import migrations
from nbmem.errors import InputError
from nbmem.models.new_rows import describe_symbols

_PLAIN_PUNCTUATION = str.maketrans(";“”‘’", ",\"\"''")
_CHINESE = re.compile("[\u3100-\u9fff]+")
# Splits text without Chinese into words as jieba does, so that it needs no jieba. AT&T, C++ and C# are in its
# dictionary.
_WORD = re.compile(r"AT&T|[Cc](?:\+\+|#)|[A-Za-z0-9]+(?:[._-][A-Za-z0-9]+)*%?|[+#&._%-]+|.", re.DOTALL)


def tokenize(text: str, tokenizer: str = "pinyin") -> list[str]:
    """Cut text into tokens by the `tokenizer` of a model's config. Upstream treats `custom` as it does `pinyin`."""
    if tokenizer == "char":
        return list(text)
    text = text.translate(_PLAIN_PUNCTUATION)
    words = _chinese_words(text) if _CHINESE.search(text) else _WORD.findall(text)
    tokens: list[str] = []
    for word in words:
        # Upstream puts a space before a Latin word, unless it follows one of these four characters.
        if word.isascii() and len(word) > 1 and tokens and tokens[-1] not in (" ", ":", "'", '"'):
            tokens.append(" ")
        if _CHINESE.fullmatch(word):
            tokens += _pinyin(word)  # As a whole, because a syllable's sound depends on its neighbours.
            continue
        for character in word:
            tokens += _pinyin(character) if _CHINESE.match(character) else [character]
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


def gather_tokens(texts: Iterable[str], tokenizer: str) -> list[str]:
    """Return the tokens of a model that has no vocabulary yet: ASCII, and whatever else these texts hold."""
    plain = " " + string.digits + string.ascii_letters + string.punctuation
    found = {token for text in texts for token in tokenize(text, tokenizer) if not token.isspace()}
    return [*plain, *sorted(found - set(plain))]


def read_tokens(file: Path) -> list[str]:
    """Read a vocab.txt. Only the newline is stripped, because the first token is a space."""
    try:
        return file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Use the vocab.txt that came with the weights.") from None


def tokenizer_for(tokens: Sequence[str]) -> str:
    """Return the tokenizer of a model with no config: `char` if its vocabulary has Chinese characters and no pinyin."""
    has_pinyin = any(re.fullmatch("[a-z]+[1-4]", token) for token in tokens)
    has_chinese = any(_CHINESE.match(token) for token in tokens)
    return "char" if has_chinese and not has_pinyin else "pinyin"


class Vocabulary:
    """A token's id is its line in vocab.txt, counted from 1. Id 0 is the filler, which also pads batches.

    With `replaces_unknown`, an unknown token is replaced by a known one. Only runs that nbmem 0.1 began use that.
    """

    def __init__(self, tokens: Sequence[str], tokenizer: str = "pinyin", replaces_unknown: bool = False) -> None:
        self.tokens = tokens
        self.tokenizer = tokenizer
        self._replaces_unknown = replaces_unknown
        self._ids = {token: line for line, token in enumerate(tokens, 1)}

    def write(self, file: Path) -> None:
        """Write a vocab.txt."""
        file.write_text("".join(f"{token}\n" for token in self.tokens), encoding="utf-8")

    def spell(self, text: str) -> list[str]:
        """Return the text's tokens.

        Where the vocabulary lacks one, the text is put in a form that reads the same: accents are composed with their
        letters, any kind of space is a plain one, and invisible marks go. Other unknown tokens stay as they are.
        """
        tokens = tokenize(text, self.tokenizer)
        if all(token in self._ids for token in tokens):
            return tokens
        composed = tokenize(unicodedata.normalize("NFC", text), self.tokenizer)
        forms = (self._plain_form(token) for token in composed)
        return [form for form in forms if form]

    def unknown(self, texts: Iterable[str]) -> list[str]:
        """Return the tokens of these texts that the vocabulary lacks, in a fixed order."""
        return sorted({token for text in texts for token in self.spell(text)} - self._ids.keys())

    def encode(self, text: str) -> Tensor:
        """Return the ids of the text's tokens. Raise if the vocabulary lacks one."""
        try:
            return torch.tensor([self._ids[token] for token in self.spell(text)])
        except KeyError:
            lacking = describe_symbols(self.unknown([text]))
            raise InputError(f"The model's vocabulary lacks {lacking}. Spell {text[:60]!r} another way.") from None

    def _plain_form(self, token: str) -> str:
        if self._replaces_unknown:
            return migrations.f5_token_as_released(token, self._ids)
        if token in self._ids:
            return token
        if token.isspace():
            return " "
        is_invisible = unicodedata.category(token[0]) == "Cf"
        return "" if is_invisible else token
