"""Turns a transcript into the ids of its units, which are characters, words or word pieces, and back."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbmem.errors import InputError
from nbmem.models.new_rows import describe_symbols
from nbmem.text_scores import UNSPACED_LETTER

UNKNOWN = "<unk>"
SPECIAL = ("<blank>", UNKNOWN, "<sos/eos>")
SPACE = "▁"
TAG = re.compile(r"(\[[^\s\[\]]+\]|<[^\s<>]+>|\{[^\s{}]+\})")  # Such as [noise], <unk> or {breath}.
_CHINESE = re.compile("([\u4e00-\u9fff])")


class Splitter:
    """Cuts a transcript into symbols as WeNet does."""

    def __init__(self, whole_words: bool, word_piece_file: Path | None) -> None:
        self.word_piece_file = word_piece_file
        self.whole_words = whole_words and word_piece_file is None
        if word_piece_file:
            from sentencepiece import SentencePieceProcessor

            try:
                self._pieces = SentencePieceProcessor(model_proto=word_piece_file.read_bytes())
                self._pieces.encode("")  # An empty file loads, and fails only here.
            except RuntimeError:
                raise InputError(f"{word_piece_file} is no SentencePiece model. Restore it.") from None

    def split(self, text: str) -> list[str]:
        """Return the text's word pieces, its words, or its characters with ▁ for a space."""
        if self.word_piece_file:
            return self._split_into_pieces(text)
        if self.whole_words:
            return text.split()
        return list(re.sub(r"\s+", SPACE, text))

    def join(self, symbols: Iterable[str]) -> str:
        """Return the text of these symbols."""
        separator = " " if self.whole_words else ""
        return " ".join(separator.join(symbols).replace(SPACE, " ").split())

    def _split_into_pieces(self, text: str) -> list[str]:
        """Split in capitals, as WeNet does. Each Chinese character is a piece of its own."""
        pieces = []
        for part in _CHINESE.split(text.upper()):
            if _CHINESE.match(part):
                pieces.append(part)
            elif part.strip():
                pieces += self._pieces.encode(part, out_type=str)
        return pieces


class Units:
    """A model's units. A unit's id is its index in `symbols`: first the base model's own, then those that were added.

    With `replaces_unknown`, a symbol that the units lack becomes <unk>. Only runs that nbmem 0.1 began use that.
    """

    def __init__(
        self, own: Sequence[str], splitter: Splitter, added: Sequence[str] = (), replaces_unknown: bool = False
    ) -> None:
        self.own = list(own)
        self.added = list(added)
        self.symbols = [*own, *added]
        self.splitter = splitter
        self._replaces_unknown = replaces_unknown
        self._ids = {symbol: index for index, symbol in enumerate(self.symbols) if index}  # The blank is no label.

    @classmethod
    def gather(cls, texts: Iterable[str], splitter: Splitter) -> "Units":
        """Make the units of a new model from the symbols of these texts."""
        found = {symbol for text in texts for symbol in splitter.split(text.strip())}
        return cls([*SPECIAL, *sorted(found - set(SPECIAL))], splitter)

    @classmethod
    def read(cls, file: Path, splitter: Splitter) -> "Units":
        """Read a units.txt."""
        try:
            rows = [line.split() for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
            by_id = {int(index): symbol for symbol, index in rows}
            symbols = [by_id[index] for index in range(max(len(rows), len(SPECIAL)))]
        except (ValueError, KeyError):
            raise InputError(f"{file} should have a unit and its id on each line, with every id from 0 up.") from None
        has_word_pieces = any(len(symbol) > 1 and symbol.startswith(SPACE) for symbol in symbols)
        if has_word_pieces and not splitter.word_piece_file:
            raise InputError(
                f"{file} holds word pieces. Put their SentencePiece file, which ends in .model, beside it."
            )
        return cls(symbols, splitter)

    def write(self, file: Path) -> None:
        """Write a units.txt."""
        file.write_text("".join(f"{symbol} {index}\n" for index, symbol in enumerate(self.symbols)), encoding="utf-8")

    def spell(self, text: str) -> list[str]:
        """Return the text's symbols, each as the unit that stands for it. One that has no unit stays as it is."""
        spelled = []
        for symbol in self._symbols_of(text):
            unit = self._find(symbol)
            if unit:
                spelled.append(unit)
            elif self._replaces_unknown:
                if UNKNOWN in self._ids and symbol != SPACE:
                    spelled.append(UNKNOWN)
            elif self.splitter.word_piece_file:
                # SentencePiece gives a whole run of foreign letters as one piece. Letters make far fewer new units.
                spelled += [self._find(letter) or letter for letter in symbol]
            else:
                spelled.append(symbol)
        return spelled

    def unknown(self, texts: Iterable[str]) -> list[str]:
        """Return the symbols of these texts that have no unit, in a fixed order."""
        return sorted({symbol for text in texts for symbol in self.spell(text)} - self._ids.keys())

    def encode(self, text: str) -> list[int]:
        """Return the ids of the text's units. Raise if it has a symbol with none."""
        try:
            return [self._ids[unit] for unit in self.spell(text)]
        except KeyError:
            raise InputError(f"The model has no unit for {describe_symbols(self.unknown([text]))}.") from None

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of these units."""
        return self.splitter.join(self.symbols[index] for index in ids)

    def _find(self, symbol: str) -> str | None:
        """Return the unit for a symbol. Upper and lower case are tried too, because many models know only one."""
        return next((form for form in (symbol, symbol.upper(), symbol.lower()) if form in self._ids), None)

    def _is_own(self, symbol: str) -> bool:
        unit = self._find(symbol)
        return unit is not None and self._ids[unit] < len(self.own)

    def _symbols_of(self, text: str) -> list[str]:
        """Split the text. A tag that is one of the model's own units stays whole."""
        text = text.strip()
        symbols = []
        start = 0
        for tag in TAG.finditer(text):
            if self._is_own(tag[0]):
                symbols += [*self.splitter.split(text[start : tag.start()]), tag[0]]
                start = tag.end()
        symbols += self.splitter.split(text[start:])
        if self._is_own(SPACE):
            return symbols
        return _without_needless_spaces(symbols)


def _without_needless_spaces(symbols: list[str]) -> list[str]:
    """Drop the spaces next to letters of a script that is written without them, such as Chinese.

    Chinese corpora mark words with spaces that their models never write. Between English words, a space is needed.
    """
    kept = []
    for index, symbol in enumerate(symbols):
        if symbol == SPACE:
            neighbours = "".join(symbols[max(index - 1, 0) : index + 2])
            if UNSPACED_LETTER.search(neighbours):
                continue
        kept.append(symbol)
    return kept
