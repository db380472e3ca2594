"""Judges the columns of a list of media files by what they hold, where their names do not say.

A role is only ever given on evidence in the cells: the column of file names, a start that always comes before its end,
the only column of words. Where the evidence leaves two readings, `layouts` asks the user.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from nbmem.data import metadata, suffixes, times
from nbmem.data.delimited import IsFile, filled_width
from nbmem.data.layouts import Layout, is_bookkeeping, name_words, plain
from nbmem.data.media_layouts import holds_files, holds_pairs, spell
from nbmem.data.tables import SAMPLED_VALUES, Column, Table

FILES_TRIED = 20  # How many of a column's values are looked for on the disk.
CATEGORY_REPEATS = 3  # How often, on average, the values of a category come.
SPELLED_OUT_SHARE = 0.6  # Of a text's words, those that stay when its numbers are spelled out.
_IPA = re.compile("[\u0250-\u02b8\u02c8\u02cc\u02d0\u03b8]")
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\d_]+")  # Of a script without spaces, each character.
_UNSPACED_WORDS = re.compile("[\u0e00-\u0eff\u3040-\u9fff]{2}")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(?:[eE][-+]?\d+)?%?")
# A number under a name with such a word says which part of a file to use, or how much it counts.
_MEANINGFUL_WORD = re.compile(
    r"start|begin|end|stop|offset|from|to|crop|bbox|box|[xy](?:min|max|[012])?|rotation|rotate|weight|repeats?"
    "|(?:start|begin|end|stop)(?:frame|sample|idx|index|pos)s?"
)
# The last word in the name of a measurement, as in `original_width`, `num_frames` or `utterance_pitch_std`.
_MEASURE_WORD = re.compile(
    "count|len|length|size|filesize|score|bytes|number|width|height|frames?|seconds|mean|std|rate|ratio|aes|flow"
    "|punsafe|pwatermark|c50|stoi|pesq|sdr|mos|dnsmos|utmos|votes"
)
_RATING_WORD = re.compile("rating|stars|grade|quality")
_REJECTION = re.compile(
    "bad|wrong|incorrect|invalid(?:ated)?|reject(?:ed)?|exclude[d]?|skip|discard(?:ed)?", re.IGNORECASE
)
_VERDICT = re.compile(
    r"-?[01](?:\.0)?|true|false|yes|no|y|n|x|ok|good|bad|wrong|(?:in)?correct|(?:in)?valid|accept(?:ed)?|reject(?:ed)?"
    "|approved|pending|keep|skip|drop|delete|exclude|include|pass|fail",
    re.IGNORECASE,
)
_LANGUAGE_OR_TASK = re.compile("[a-z]{2}(?:[-_][A-Za-z]{2})?|transcribe|translate")
_NUMBERS = re.compile(r"""[-+\d.,:\s\[\]()'"]+""")  # One or several, as in [0, 0, 64, 64].
_LISTED_TIMES = re.compile(r"""\[\[['"]?\d""")  # Several spans in one cell, as Panda-70M has them.
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DESCRIPTIVE_WORDS = {"title", "name", "author", "by", "note", "notes", "category", "genre", "topic"}
# Objects that locate the parts of a file, as a detector's boxes or TIMIT's words do. The text is still of the whole.
_ANNOTATIONS = ("objects.", "words.", "word_detail.", "phonetic_detail.", "phonemes.", "alignment.", "alignments.")
_LABEL = re.compile(r"[^\s,;\[{\u0e00-\u0eff\u3040-\u9fff]{1,30}|\S{1,4}")


def names_files(column: Column, is_file: IsFile) -> bool:
    """Return whether a column names media files: by their endings, or as ids of files that are there."""
    if holds_files(column):
        return True
    return any(is_file(str(value).strip()) for value in column.values[:FILES_TRIED] if isinstance(value, str | int))


def find_file_column(columns: Sequence[Column], is_file: IsFile) -> str | None:
    """Return the name of the one column that names files."""
    found = [column for column in columns if holds_files(column)]
    if not found:
        # A word to be spoken may be its file's name too, so of several columns of ids none is taken.
        found = [column for column in columns if names_files(column, is_file)]
    return found[0].name if len(found) == 1 else None


def find_times(columns: Sequence[Column], *, whole_numbers: bool = False) -> tuple[str, str] | None:
    """Return the names of two neighbours that hold a start and a later end. Whole numbers alone may be anything."""
    for starts, ends in itertools.pairwise(columns):
        if not starts.values or len(starts.values) != len(ends.values):
            continue
        try:
            pairs = zip(starts.values, ends.values, strict=True)
            are_ordered = all(times.seconds(str(start)) < times.seconds(str(end)) for start, end in pairs)
        except ValueError:
            continue
        have_decimals = all(re.search("[.,:]", "".join(map(str, column.values))) for column in (starts, ends))
        if are_ordered and (have_decimals or whole_numbers):
            return starts.name, ends.name
    return None


def is_like_ljspeech(table: Table) -> bool:
    """Return whether most rows have three cells, and the third is the second with its numbers in words."""
    rows = [list(record.cells.values()) for record in itertools.islice(table.records(), SAMPLED_VALUES)]
    triples = [cells for cells in rows if filled_width(cells) == 3]
    if len(table.columns) != 3 or len(triples) <= len(rows) / 2:
        return False
    if all(written == spoken for _, written, spoken in triples):
        return True
    written_ipa = set(_IPA.findall("".join(cells[1] for cells in triples)))
    if set(_IPA.findall("".join(cells[2] for cells in triples))) - written_ipa:
        return False
    words = 0
    kept_words = 0
    for _, written, spoken in triples:
        before = set(_WORD.findall(written.casefold()))
        words += len(before)
        kept_words += len(before & set(_WORD.findall(spoken.casefold())))
    return kept_words > SPELLED_OUT_SHARE * words


def find_text_column(table: Table, columns: Sequence[Column]) -> str | None:
    """Return the name of the one column that can be the text."""
    columns = [column for column in columns if not holds_files(column)]
    if len(columns) == 1:
        return columns[0].name
    if table.separator not in (",", ";"):
        return _only_sentences(columns)
    # A comma may as well be the text's own, unless every row is equally wide and only numbers follow.
    is_even = all(column.filled == table.row_count for column in columns)
    if table.row_count <= 2 or not is_even or any(record.problem for record in table.records()):
        return None
    worded = [column.name for column in columns if not "".join(column.values).isdigit()]
    return worded[0] if len(worded) == 1 else None


def _only_sentences(columns: Sequence[Column]) -> str | None:
    """Return the one column of words among numbers and phonemes, or of sentences among single labels."""
    worded = [column for column in columns if _WORD.search("".join(column.values))]
    if len(worded) > 1 and _share(worded[-1].values, _IPA) > 1 / 2:
        worded.pop()
    if len(worded) > 1:
        worded = [column for column in worded if _holds_sentences(column.values)]
    if len(worded) > 1:  # A speaker's full name comes again and again, and a sentence does not.
        most = max(len(set(column.values)) for column in worded)
        worded = [column for column in worded if len(set(column.values)) > most / 2]
    return worded[0].name if len(worded) == 1 else None


def _share(values: Sequence[str], pattern: re.Pattern[str]) -> float:
    return sum(1 for value in values if pattern.search(value)) / len(values)


def _holds_sentences(values: Sequence[str]) -> bool:
    return sum(1 for value in values if " " in value.strip() or _UNSPACED_WORDS.search(value)) > len(values) / 4


class Leftovers:
    """Tells which of the columns without a role cannot change what a row means."""

    def __init__(self, table: Table, layout: Layout, roles: Mapping[str, str]) -> None:
        by_role = {role: table.columns[name] for name, role in roles.items()}
        # A model that takes no text is to ignore what is said of a file. And in a list with no header, the text is
        # the only column that could be one.
        self._weighs_words = "text" in layout.names and table.has_header
        self._uses_language = "language" in layout.names
        self._has_sentences = _holds_sentences([str(text) for text in by_role.get("text", Column("")).values])
        self._row_count = table.row_count
        self._files = by_role.get("file", Column(""))
        self._other_spellings = {name for role in roles.values() for name in layout.names.get(role, [])}
        self._texts = by_role.get("text", Column(""))
        metadata_names = {plain(name) for name in layout.metadata.split()}
        unexplained = [
            column
            for name, column in table.columns.items()
            if spell(name) not in metadata_names and not is_bookkeeping(name) and not _is_measure(name)
            if roles.get(name) in (None, "start", "end")
        ]
        self._times: tuple[str, ...] = ()  # Two columns that may be a start and an end.
        if "start" in layout.names:
            self._times = find_times(unexplained, whole_numbers=True) or ()
        self._lacks_times = "start" in layout.names and "start" not in by_role

    def is_telling(self, column: Column) -> bool:
        """Return whether the user must be asked about a column, even a constant or one named like metadata."""
        words = name_words(column.name)
        if not column.values or not words or column.name.startswith(_ANNOTATIONS):
            return False
        if words[-1] in ("status", "verdict", "quality") and any(map(_is_rejection, column.values)):
            return True
        if _RATING_WORD.fullmatch(words[-1]):  # A low one may mark a row as bad.
            return self._weighs_words and column.varies and all(str(value).isdecimal() for value in column.values)
        if self._lacks_times and _holds_other_times(column):
            return True
        is_other_spelling = spell(column.name) in self._other_spellings  # Such as `start_ms` beside `start`.
        return not is_other_spelling and _holds_meaningful_numbers(column)

    def is_harmless(self, column: Column) -> bool:
        """Return whether a column can be left out without asking."""
        is_other_spelling = spell(column.name) in self._other_spellings  # Such as `normalized_text` beside `text`.
        if holds_files(column):
            return self._are_harmless_files(column, is_other_spelling)
        if is_other_spelling or column.name.startswith(_ANNOTATIONS):
            return True
        if column.name in self._times or holds_pairs(column):
            return False
        if not self._weighs_words:
            return True
        values = [str(value).strip() for value in column.values]
        are_numbers = all(_NUMBER.fullmatch(value) for value in values)
        # Hugging Face's image folders give each picture the number of its class.
        is_class = plain(column.name) in ("label", "labelid", "classid") and not self._uses_language
        if are_numbers and (is_class or _is_measure(column.name)):
            return True
        if all(_VERDICT.fullmatch(value) for value in values) or any(map(_is_rejection, values)):
            return False  # It may mark some rows as bad.
        if are_numbers or column.name.lower().startswith("speaker."):
            return True
        if column.name.lower().startswith(("meta.", "metadata.")):
            return metadata.names_provenance(column.name) or not any(map(metadata.is_sentence, values))
        if self._uses_language and all(_LANGUAGE_OR_TASK.fullmatch(value) for value in values):
            return False
        if _DESCRIPTIVE_WORDS.intersection(name_words(column.name)[-1:]) or self._is_category(values):
            return True
        # Single words are a label, such as a speaker's name. Beside texts of single words they may be other texts.
        return all(_is_like_an_id(value) or (self._has_sentences and _LABEL.fullmatch(value)) for value in values)

    def _is_category(self, values: list[str]) -> bool:
        """Return whether a few short phrases come again and again, beside texts that do not."""
        phrases = set(values)
        text_count = len(set(map(str, self._texts.values)))
        are_short = all(len(phrase.split()) <= 4 and len(phrase) <= 40 for phrase in phrases)
        return are_short and CATEGORY_REPEATS * len(phrases) <= min(len(values), text_count)

    def _are_harmless_files(self, column: Column, is_other_spelling: bool) -> bool:
        """Return whether a second column of files is for other rows, names the same files, or is of no use here."""
        if is_other_spelling and column.filled + self._files.filled <= self._row_count:
            return True
        are_pictures = all(str(name).lower().endswith(suffixes.IMAGES) for name in column.values)
        if self._uses_language and are_pictures:
            return True
        # A picture's namesake under a name of its own is likely the other side of a pair.
        may_be_pair = are_pictures and not is_other_spelling and column.values != self._files.values
        return not may_be_pair and _stems(column.values) == _stems(self._files.values)


def _is_rejection(value: Any) -> bool:
    return isinstance(value, str) and bool(_REJECTION.fullmatch(value.strip()))


def _holds_other_times(column: Column) -> bool:
    """Return whether a column cuts its files in a form that nbmem does not read: several spans, or frames as 0:96."""
    if spell(column.name) in ("timestamp", "timestamps", "times", "spans", "clips"):
        return all(_LISTED_TIMES.match(str(value)) for value in column.values)
    return "frame" in name_words(column.name) and all(re.fullmatch(r"\d+:\d+", str(value)) for value in column.values)


def _holds_meaningful_numbers(column: Column) -> bool:
    """Return whether a column's numbers say which part of a file to use, or how much it counts."""
    words = name_words(column.name)
    if not any(_MEANINGFUL_WORD.fullmatch(word) for word in words):
        return False
    values = [str(value).strip() for value in column.values]
    if not column.varies and (values[0] in ("0", "0.0") or words[-1] in ("weight", "repeats")):
        return False  # No offset at all, or the same weight for every row.
    return all(_NUMBERS.fullmatch(value) and re.search(r"\d", value) and not _DATE.match(value) for value in values)


def _is_measure(name: str) -> bool:
    words = name_words(name)
    return bool(words) and (words[0] in ("n", "num") or bool(_MEASURE_WORD.fullmatch(words[-1])))


def _stems(names: Sequence[Any]) -> list[str]:
    return [PureWindowsPath(str(name).strip()).stem for name in names]


def _is_like_an_id(value: str) -> bool:
    """Return whether it is one word with a digit, such as LJ001-0042. A span of time, such as 1-3, is not."""
    is_one_word = re.fullmatch(r"[\w./#-]+", value, re.ASCII)
    return bool(is_one_word and re.search(r"\d", value) and re.search("[a-zA-Z_]", value))
