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
from dataclasses import dataclass
from enum import Enum

from nbmem.data.cutting import join_texts
from nbmem.errors import InputError

AUTO = "auto"
ONE = "one"
ALTERNATIVES = "alternatives"
NARROWEST_WRAP = 38  # In columns. A shorter line was ended on purpose.
WRAP_SLACK = 4  # How many columns short of the longest line a wrapped one may stop, beyond the next word.
MAJORITY = 3  # How many times more files must go one way than the other, to settle an unclear break.
LONGEST_PHRASE = 8  # The most words in a line such as "on a sunny beach" for it to continue the line before.
SHARED_WORDS = 0.3  # The share of the shorter line's words that an alternative has in common with the other.

_SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’)]*$""")
# No caption ends with an _OPEN_END or begins with an _OPEN_START, so a break beside one is a wrap.
_OPEN_END = re.compile(r"(?:[,;:，、(&–—-]|\b(?:a|an|the|and|or|but|of|with|its|their|which|whose|while|very))$")
_OPEN_START = re.compile(r"[,;.)]|(?:and|or|but|of|with|which|whose|while|that|is|are|its|as)\b")
# A short caption may end in one of these, as "with a hat on" does. A long line that does was most likely cut.
_PREPOSITION_END = re.compile(
    r"\b(?:in|on|at|by|to|for|from|into|onto|under|over|near|beside|behind|between|against|through|across|along|is"
    r"|are|that|his|her)$"
)
_PREPOSITION_START = re.compile(
    r"(?:in|on|at|by|to|for|from|into|onto|under|over|near|next to|beside|behind|between|against|through|across|along"
    r"|during|wearing|holding) "
)
_PRONOUN_START = re.compile(r"(?:It|Its|He|She|His|Her|They|Their|Overall|Additionally)\b")
_SEQUEL_START = re.compile(r"(?:The|There|In|Behind|To|On|Above|Below)\b")
_PART_OF_PICTURE = re.compile(r"\b[Tt]he (?:background|foreground|lighting|overall|mood|composition)\b")
_CAPTION_START = re.compile(r"(?:A|An|Two|Three|Some|Several|There|This) ")
_LONG_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]{3,}")
_FILLERS = frozenset({"the", "and", "with", "that", "are", "its", "for", "from", "his", "her", "has", "this"})


class _Break(Enum):
    """What stands between two lines."""

    COMMA = "comma"  # The caption goes on after a comma. Both sorts of file have these, so it is no evidence.
    WRAP = "wrap"
    NEW_CAPTION = "new caption"
    UNCLEAR = "unclear"


def split_captions(lines_by_file: Mapping[str, Sequence[str]], setting: str = AUTO) -> dict[str, list[str]]:
    """Return the captions of each file, from its lines. `setting` is the option `caption_lines`."""
    if setting == AUTO:
        breaks_by_file = _judge_together(lines_by_file)
    else:
        stated = _Break.WRAP if setting == ONE else _Break.NEW_CAPTION
        breaks_by_file = {
            file: [_Break.COMMA if pair.before.endswith(",") else stated for pair in _pairs(lines)]
            for file, lines in lines_by_file.items()
        }
    captions_by_file = {}
    for file, breaks in breaks_by_file.items():
        first, *rest = (line for line in lines_by_file[file] if line)
        captions = [[first]]
        for line, before in zip(rest, breaks, strict=True):
            if before is _Break.NEW_CAPTION:
                captions.append([])
            captions[-1].append(line)
        captions_by_file[file] = [_joined(lines) for lines in captions]
    return captions_by_file


def _joined(lines: list[str]) -> str:
    """Join wrapped lines. A wrap after a word's hyphen had no space."""
    return join_texts(re.sub(r"(?<=\w-)\n", "", "\n".join(lines)).split("\n"))


@dataclass(frozen=True, slots=True)
class _Pair:
    """Two lines that follow each other."""

    before: str
    after: str
    are_adjacent: bool  # Whether no blank line stands between them.

    def is_wrapped_at(self, width: int) -> bool:
        """Return whether wrapping at a width would have made this break, because the next word did not fit."""
        next_word = self.after.split()[0][:20]
        needed = _width(self.before) + 1 + _width(next_word)
        return self.are_adjacent and _width(self.before) <= width and needed > max(width - WRAP_SLACK, NARROWEST_WRAP)


def _pairs(lines: Sequence[str]) -> list[_Pair]:
    numbers = [number for number, line in enumerate(lines) if line]
    return [_Pair(lines[first], lines[second], second == first + 1) for first, second in itertools.pairwise(numbers)]


def _judge_together(lines_by_file: Mapping[str, Sequence[str]]) -> dict[str, list[_Break]]:
    """Return the breaks of each file, with the unclear ones settled by the other files. Raise if they cannot be."""
    breaks_by_file = {file: _judge_file(lines) for file, lines in lines_by_file.items()}
    wrapped = [file for file, breaks in breaks_by_file.items() if _Break.WRAP in breaks]
    divided = [file for file, breaks in breaks_by_file.items() if _Break.NEW_CAPTION in breaks]
    unclear = [file for file, breaks in breaks_by_file.items() if _Break.UNCLEAR in breaks]
    are_mostly_wrapped = len(wrapped) > MAJORITY * len(divided)
    if unclear and not are_mostly_wrapped and not len(divided) > MAJORITY * len(wrapped):
        raise InputError(
            f"The caption of {unclear[0]} has several lines, which may be one caption or alternatives. "
            f"Set `caption_lines={ONE}` or `caption_lines={ALTERNATIVES}`.",
            setting="caption_lines",
            choices={ONE: "each file is one caption", ALTERNATIVES: "each line is a caption, and each step draws one"},
        )
    wrap_width = max((_width(line) for file in wrapped for line in lines_by_file[file]), default=0)
    for file, breaks in breaks_by_file.items():
        for index, pair in enumerate(_pairs(lines_by_file[file])):
            if are_mostly_wrapped and (breaks[index] is _Break.UNCLEAR or pair.is_wrapped_at(wrap_width)):
                breaks[index] = _Break.WRAP
            elif breaks[index] is _Break.UNCLEAR:
                breaks[index] = _Break.NEW_CAPTION
    return breaks_by_file


def _judge_file(lines: Sequence[str]) -> list[_Break]:
    """Return what stands between each two lines that are not blank, by this file's evidence alone."""
    pairs = _pairs(lines)
    if not pairs:
        return []
    widest = max(_width(line) for line in lines)
    are_full = [pair.is_wrapped_at(widest) for pair in pairs]
    breaks = [_judge_break(pair, is_full, pairs) for pair, is_full in zip(pairs, are_full, strict=True)]
    # In a wrapped text, a line may happen to end where a sentence does. And alternatives are hardly ever as evenly
    # long as three wrapped lines.
    is_wrapped = _Break.WRAP in breaks or (len(breaks) > 1 and all(are_full) and _Break.NEW_CAPTION not in breaks)
    if is_wrapped:
        return [_Break.WRAP if is_full else one for one, is_full in zip(breaks, are_full, strict=True)]
    return breaks


def _judge_break(pair: _Pair, is_full: bool, file: list[_Pair]) -> _Break:
    """Judge one break, among all the pairs of lines of its `file`.

    `is_full` says whether the line before the break is as long as wrapping would have made it.
    """
    before = pair.before
    after = pair.after
    if before.endswith(","):
        return _Break.COMMA
    if _SENTENCE_END.search(before):
        return _judge_after_sentence(pair)
    if _OPEN_END.search(before) or _OPEN_START.match(after):
        return _Break.WRAP
    say_the_same = _say_the_same(before, after)
    if not say_the_same and _goes_on_at_any_width(pair, file):
        return _Break.WRAP
    if not is_full:
        return _Break.NEW_CAPTION
    if say_the_same and _is_tag_list(before) != _is_tag_list(after):
        return _Break.NEW_CAPTION
    if _PREPOSITION_END.search(before):
        return _Break.WRAP
    # The text has full stops, and this line has none, so its sentence goes on.
    has_full_stop = bool(_SENTENCE_END.search(file[-1].after))
    if has_full_stop and not _CAPTION_START.match(after) and not (say_the_same and after[0].isupper()):
        return _Break.WRAP
    if say_the_same:
        return _Break.NEW_CAPTION
    # Captions here begin with a capital, and this line does not.
    if file[0].before[0].isupper() and not after[0].isupper() and not _is_tag_list(after):
        return _Break.WRAP
    if _CAPTION_START.match(before.capitalize()) and _CAPTION_START.match(after.capitalize()):
        return _Break.NEW_CAPTION
    return _Break.UNCLEAR


def _goes_on_at_any_width(pair: _Pair, file: list[_Pair]) -> bool:
    """Return whether the words alone show a break in mid-sentence, as in a caption that was broken by hand."""
    first_line = file[0].before
    if not pair.are_adjacent or _is_tag_list(pair.before) or _is_tag_list(pair.after):
        return False
    # A longer phrase, or one with a verb, may well be a caption of its own: "near the river there is a barn".
    is_phrase = len(pair.after.split()) <= LONGEST_PHRASE and not re.search(r"\b(?:is|are)\b", pair.after)
    if is_phrase and _PREPOSITION_START.match(pair.after) and not _PREPOSITION_START.match(first_line):
        return True
    if _PREPOSITION_END.search(pair.before) and re.match(r"(?:a|an|the|his|her) ", pair.after):
        return True
    is_one_sentence = first_line[0].isupper() and bool(_SENTENCE_END.search(file[-1].after))
    return is_one_sentence and pair.after[0].islower()


def _judge_after_sentence(pair: _Pair) -> _Break:
    """Judge the break after a whole sentence. What follows is another caption, unless it refers back to it."""
    before = pair.before
    after = pair.after
    if _PRONOUN_START.match(after):
        return _Break.WRAP
    may_refer_back = _SEQUEL_START.match(after) and not _SEQUEL_START.match(before)
    # A captioning model writes a long description in paragraphs, with a blank line between them.
    may_be_paragraph = not pair.are_adjacent and bool(re.search(r"[.!?] [A-Z]", before))
    if (may_refer_back or may_be_paragraph or _PART_OF_PICTURE.search(after[:40])) and not _say_the_same(before, after):
        return _Break.UNCLEAR
    return _Break.NEW_CAPTION


def _width(text: str) -> int:
    """Return the columns that a text takes in an editor, where a Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _is_tag_list(line: str) -> bool:
    """Return whether a line is short tags with commas between them, such as "1girl, red hair, outdoors"."""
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
