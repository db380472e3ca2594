"""Tells which keys of a record's metadata may change what the record means.

An object such as `metadata` mostly says where a row came from, so a key in it is not asked about just because it
varies. It is asked about if it looks like a verdict on the row, a picture, or a text that the answer may depend on.
Keys with a known name, such as `metadata.context`, get their role as any column does, and never come here.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from nbmem.data.layouts import is_bookkeeping, name_words, plain
from nbmem.data.messages import CONTEXT_NAMES, MEDIA_NAMES, as_flag, names, unpacked
from nbmem.data.suffixes import is_media_name
from nbmem.data.tables import Column, expanded

MOST_WORDS_IN_A_TAG = 4

OBJECT_NAMES = names("meta metadata info extra extra_info annotations attributes")
_PROVENANCE_WORDS = names(
    "source sources origin provenance dataset corpus collection title name filename path author authors by creator "
    "annotator publisher journal venue citation copyright attribution licenses time category categories topic topics "
    "subject domain tags keywords model generator synthetic generated translated truncated note notes remark remarks"
)
_VERDICT_WORDS = names(
    "good bad correct incorrect wrong valid invalid verified approved accepted rejected passed failed flagged keep "
    "skip drop discard exclude excluded include ignore thumbs verdict rating reward feedback quality "
    "train training trainable loss mask masked weight"
)
_INPUT_NAMES = names(f"{CONTEXT_NAMES} {MEDIA_NAMES} input inputs document article history system choices options")


def is_inside(name: str) -> bool:
    """Return whether a nested column, such as `meta.source`, stands in an object of metadata."""
    return any(plain(part) in OBJECT_NAMES for part in name.split(".")[:-1])


def names_provenance(name: str) -> bool:
    """Return whether a key's name says that it tells where a row came from, or what the row is about."""
    key = name.rpartition(".")[2]
    words = name_words(key)
    if not words or plain(key) in _INPUT_NAMES:
        return False
    return is_bookkeeping(key) or words[-1] in _PROVENANCE_WORDS or words == ["source", "file"]


def is_sentence(value: Any) -> bool:
    """Return whether a value is prose: several words, or a run of a script that has no spaces."""
    if not isinstance(value, str):
        return False
    words = re.findall(r"[^\W\d_]{2,}(?=\s|[.,?!]|$)", value)
    return (" " in value and len(words) > MOST_WORDS_IN_A_TAG) or bool(re.search("[\u3040-\u9fff]{8}", value))


def may_be_verdict(name: str, values: Sequence[Any]) -> bool:
    """Return whether a key may mark rows as good or bad: by its name, or by values such as "rejected"."""
    if names_provenance(name):
        return False
    is_named_so = any(word in _VERDICT_WORDS for word in name_words(name.rpartition(".")[2]))
    return is_named_so or any(_is_rejection(value) for value in values)


def may_be_input(name: str, values: Sequence[Any]) -> bool:
    """Return whether a key may hold something that the answer depends on: a text, a picture or a recording."""
    if names_provenance(name):
        return False
    if plain(name.rpartition(".")[2]) in _INPUT_NAMES:
        return True
    return any(is_sentence(leaf) or is_media_name(leaf) for leaf in _leaves(list(values)))


def packed_keys(column: Column) -> list[Column]:
    """Return a column for each key of metadata that is packed in one cell, as JSON text or a list of objects."""
    keys: dict[str, Column] = {}
    for value in map(unpacked, column.values):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                for name, cell in expanded(item, lambda name: True).items():
                    keys.setdefault(name, Column(name)).add(cell)
    return list(keys.values())


def _is_rejection(value: Any) -> bool:
    """Return whether a value is a word such as "bad". A plain false or "no" may answer any question."""
    return as_flag(value) is False and str(value).strip().lower() not in ("false", "no", "n", "0", "0.0")


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the single values in nested lists and objects, except under keys that name provenance."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not names_provenance(str(key))]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
