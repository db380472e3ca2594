"""Scores one output against its label. Each function returns numbers that add up over examples: see `metrics.py`."""

import functools
import json
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import regex

# Zero-width joiners, direction marks and apostrophes. These are deleted, whereas other punctuation becomes a space.
_IGNORED_MARK = regex.compile(r"[\p{Default_Ignorable_Code_Point}'’]")
_PUNCTUATION = regex.compile(r"[\p{P}\p{S}]")
# A letter of a script that has no spaces between words. The last class is Thai, Lao, Khmer, Burmese and the like.
UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}]")
_CODE_FENCE = regex.compile(r"```(?:json)?(.*)```", regex.DOTALL | regex.IGNORECASE)


# Error rates.


def normalise(text: str, is_turkic: bool = False) -> str:
    """Return the text in lower case, without punctuation, symbols or invisible marks.

    Combining marks stay, because in many scripts they are the vowels. In Turkic languages, I is the capital of ı.
    """
    text = unicodedata.normalize("NFKC", _IGNORED_MARK.sub("", text)).replace("İ", "i")
    if is_turkic:
        text = text.replace("I", "ı")
    text = unicodedata.normalize("NFC", text.casefold())
    return " ".join(_PUNCTUATION.sub(" ", text).split())


def is_mostly_unspaced(texts: Sequence[str]) -> bool:
    """Return whether most letters of these texts are of a script that has no spaces between its words."""
    letters = "".join(normalise(text).replace(" ", "") for text in texts)
    return len(UNSPACED_LETTER.findall(letters)) > len(letters) / 2


def word_errors(label: str, output: str) -> tuple[int, int]:
    """Return the words to replace, add or delete to turn the output into the label, and the label's words."""
    import jiwer

    return _errors(jiwer.process_words(*_normalised_pair(label, output)))


def character_errors(label: str, output: str) -> tuple[int, int]:
    """Return the same as `word_errors`, in characters. Spaces are not counted."""
    import jiwer

    said, heard = _normalised_pair(label, output)
    return _errors(jiwer.process_characters(said.replace(" ", ""), heard.replace(" ", "")))


def _normalised_pair(label: str, output: str) -> tuple[str, str]:
    is_turkic = any(letter in label + output for letter in "ıİ")
    return normalise(label, is_turkic), normalise(output, is_turkic)


def _errors(alignment: Any) -> tuple[int, int]:
    wrong_or_missing = alignment.substitutions + alignment.deletions
    return wrong_or_missing + alignment.insertions, wrong_or_missing + alignment.hits


# Labels and JSON.


def exact_match(label: str, output: str) -> tuple[int, int]:
    """Return 1 of 1 if the output is the label. Case and punctuation count, and the space around them does not."""
    return int(_composed(label) == _composed(output)), 1


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def right_fields(label: str, output: str) -> tuple[float, int]:
    """Return the share of the label's JSON fields that the output has right, of 1.

    A nested value counts as a field of its own. A label that is no JSON is one field, which must match exactly.
    """
    wanted = parse_json(label)
    if wanted is None:
        return exact_match(label, output)
    given = dict(_fields(parse_json(output)))
    are_right = [path in given and _is_same(value, given[path]) for path, value in _fields(wanted)]
    return sum(are_right) / len(are_right), 1


def parse_json(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or the array that a text is, bare or in a code fence. Return None for any other text."""
    text = _composed(text)
    fenced = _CODE_FENCE.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):  # A model that loops may open brackets without end.
        return None
    return value if isinstance(value, dict | list) else None


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield each innermost value with the keys and indices that lead to it. An empty object or array is one."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _fields(item, (*path, index))
    else:
        yield path, value


def _is_same(wanted: Any, given: Any) -> bool:
    return wanted == given and isinstance(wanted, bool) == isinstance(given, bool)  # To Python, true equals 1.


# chrF. A corpus's score is not the mean of its sentences', so these use the two halves of sacrebleu's `corpus_score`,
# as its own significance tests do.


def character_ngrams(label: str, output: str) -> list[int]:
    """Return, for each length of n-gram, how many the output has, how many the label has, and how many they share."""
    [counts] = _chrf()._extract_corpus_statistics([output], [[label]])
    return counts


def chrf_of(ngram_counts: Sequence[float]) -> float:
    """Return the chrF, from 0 to 100, of the summed counts of `character_ngrams`."""
    return _chrf()._compute_score_from_stats(ngram_counts).score


@functools.cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
