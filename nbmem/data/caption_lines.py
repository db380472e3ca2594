"""Tells whether the lines of a caption file are one caption that was wrapped, or alternatives to choose from.

Both are common: editors and scripts wrap long text, and other trainers draw one line of a file at each step. Each break
between two lines is judged by its own evidence. A line that stops mid-phrase goes on. Lines that begin alike or repeat
each other's words are alternatives, and so is what follows a line that had room for it. A break that shows neither
goes the way that the other files go, and if they do not agree, the user is asked.
"""

import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from enum import Enum

from nbmem.data.cutting import join_texts
from nbmem.errors import InputError

AUTO = "auto"
ONE = "one"
ALTERNATIVES = "alternatives"
NARROWEST_WRAP = 38  # In columns. A shorter line was ended on purpose.
WRAP_SLACK = 4  # How many columns short of the longest line a wrapped one may stop, beyond the next word.
SHARED_WORDS = 0.3  # The share of the shorter line's words that an alternative has in common with the other.

_SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’)]*$""")
# No caption ends in one of these, nor begins with one of the next.
_OPEN_END = re.compile(r"(?:[,;:，、(&–—-]|\b(?:a|an|the|and|or|but|of|with|its|their|which|whose|while|very))$")
_OPEN_START = re.compile(r"[,;.)]|(?:and|or|but|of|with|which|whose|while|that|is|are|its|as)\b")
# A short caption may end in one of these, as "with a hat on" does. A long line that does was most likely cut.
_PREPOSITION_END = re.compile(
    r"\b(?:in|on|at|by|to|for|from|into|onto|under|over|near|beside|behind|between|against|through|across|along|is"
    r"|are|that|his|her)$"
)
_PRONOUN_START = re.compile(r"(?:It|Its|He|She|His|Her|They|Their|Overall|Additionally)\b")
_SEQUEL_START = re.compile(r"(?:The|There|In|Behind|To|On|Above|Below)\b")
_LONG_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]{3,}")
_FILLERS = frozenset({"the", "and", "with", "that", "are", "its", "for", "from", "his", "her", "has", "this"})


class _Break(Enum):
    """What stands between two lines."""

    COMMA = "comma"  # The caption goes on. Files of either sort have these, so it says nothing of the others.
    WRAP = "wrap"
    NEW_CAPTION = "new caption"
    UNCLEAR = "unclear"


def split_captions(lines_by_file: Mapping[str, Sequence[str]], setting: str = AUTO) -> dict[str, list[str]]:
    """Return the captions of each file, from its lines. `setting` is the option `caption_lines`."""
    breaks_by_file = {file: _judge(lines, setting) for file, lines in lines_by_file.items()}
    seen = {one for breaks in breaks_by_file.values() for one in breaks}
    if _Break.UNCLEAR in seen and (_Break.WRAP in seen) == (_Break.NEW_CAPTION in seen):
        unclear = next(file for file, breaks in breaks_by_file.items() if _Break.UNCLEAR in breaks)
        raise InputError(
            f"The caption of {unclear} has several lines, which may be one caption or alternatives. "
            f"Set `caption_lines={ONE}` or `caption_lines={ALTERNATIVES}`.",
            setting="caption_lines",
            choices={ONE: "each file is one caption", ALTERNATIVES: "each line is a caption, and each step draws one"},
        )
    ending = {_Break.NEW_CAPTION} if _Break.WRAP in seen else {_Break.NEW_CAPTION, _Break.UNCLEAR}
    captions_by_file = {}
    for file, breaks in breaks_by_file.items():
        first, *rest = (line for line in lines_by_file[file] if line)
        captions = [[first]]
        for line, before in zip(rest, breaks, strict=True):
            if before in ending:
                captions.append([])
            captions[-1].append(line)
        captions_by_file[file] = [_joined(lines) for lines in captions]
    return captions_by_file


def _joined(lines: list[str]) -> str:
    """Join wrapped lines. A wrap after a word's hyphen had no space."""
    return join_texts(re.sub(r"(?<=\w-)\n", "", "\n".join(lines)).split("\n"))


def _judge(lines: Sequence[str], setting: str) -> list[_Break]:
    """Return what stands between each two lines that are not blank."""
    numbers = [number for number, line in enumerate(lines) if line]
    widest = max(_width(line) for line in lines)
    is_prose = bool(_SENTENCE_END.search(lines[numbers[-1]])) or lines[numbers[0]][0].isupper()
    breaks = []
    are_full = []
    for number, following in itertools.pairwise(numbers):
        before = lines[number]
        after = lines[following]
        are_full.append(following == number + 1 and _is_full(before, after, widest))
        if before.endswith(","):
            breaks.append(_Break.COMMA)
        elif setting != AUTO:
            breaks.append(_Break.WRAP if setting == ONE else _Break.NEW_CAPTION)
        else:
            breaks.append(_judge_break(before, after, is_full=are_full[-1], is_prose=is_prose))
    if setting != AUTO:
        return breaks
    # In a wrapped text, a line may happen to end where a sentence does. And alternatives are hardly ever as evenly
    # long as three wrapped lines.
    is_wrapped = _Break.WRAP in breaks or (len(breaks) > 1 and all(are_full) and _Break.NEW_CAPTION not in breaks)
    if is_wrapped:
        return [_Break.WRAP if is_full else one for one, is_full in zip(breaks, are_full, strict=True)]
    return breaks


def _judge_break(before: str, after: str, *, is_full: bool, is_prose: bool) -> _Break:
    if _SENTENCE_END.search(before):
        if _PRONOUN_START.match(after):
            return _Break.WRAP
        if _SEQUEL_START.match(after) and not _say_the_same(before, after):
            return _Break.UNCLEAR
        return _Break.NEW_CAPTION
    if _OPEN_END.search(before) or _OPEN_START.match(after):
        return _Break.WRAP
    if not is_full:
        return _Break.NEW_CAPTION
    if _is_tag_list(before) != _is_tag_list(after) and _say_the_same(before, after):
        return _Break.NEW_CAPTION
    if _PREPOSITION_END.search(before):
        return _Break.WRAP
    if _say_the_same(before, after):
        return _Break.NEW_CAPTION
    if is_prose and not after[0].isupper() and not _is_tag_list(after):  # A sentence began, and has not ended.
        return _Break.WRAP
    are_both_whole = re.match("an? ", before, re.IGNORECASE) and re.match("an? ", after, re.IGNORECASE)
    return _Break.NEW_CAPTION if are_both_whole else _Break.UNCLEAR


def _is_full(line: str, following: str, widest: int) -> bool:
    """Return whether a line is as long as wrapping would have made it: the next word would not have fitted."""
    next_word = following.split()[0][:20]
    return _width(line) + 1 + _width(next_word) > max(widest - WRAP_SLACK, NARROWEST_WRAP)


def _width(text: str) -> int:
    """Return the columns that a text takes in an editor, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _is_tag_list(line: str) -> bool:
    tags = line.split(",")
    return len(tags) >= 3 and len(line.split()) <= 2.5 * len(tags) and not _SENTENCE_END.search(line)


def _say_the_same(first: str, second: str) -> bool:
    """Return whether two lines begin alike or share many words, as two captions of one picture do."""
    if first.casefold().split()[:2] == second.casefold().split()[:2]:
        return True
    first_words = set(_LONG_WORD.findall(first.casefold())) - _FILLERS
    second_words = set(_LONG_WORD.findall(second.casefold())) - _FILLERS
    shared = len(first_words & second_words)
    return shared > 0 and shared >= SHARED_WORDS * min(len(first_words), len(second_words))
