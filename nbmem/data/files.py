"""Lists the files in a user's folder, in the order in which a person would number them."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import natsort

from nbmem import migrations
from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.data.source import Reading

# The name of a folder or file that is meant for validation. The longer ones are LibriSpeech's.
HELD_OUT = re.compile("(test|validation|valid|val|dev|eval)(-clean|-other)?", re.IGNORECASE)
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")
_natural_order = natsort.natsort_keygen()


def fold(name: str, encoding: str = "cp1252") -> str:
    """Return a name case-folded and in NFC, as Windows and macOS compare names. `encoding` is for non-UTF-8 bytes."""
    if re.search("[\udc80-\udcff]", name):  # Python decodes such bytes to these surrogates.
        encodable = re.sub("[\ud800-\udc7f\udd00-\udfff]", "", name)
        name = encodable.encode(errors="surrogateescape").decode(encoding, "replace")
    return unicodedata.normalize("NFC", name).casefold()


def visible(names: Iterable[str], *, is_legacy: bool = False) -> list[str]:
    """Return the names without those of hidden files, and with frame2 before frame10."""
    order = migrations.first_file_order if is_legacy else _natural_order
    shown = [name for name in names if not name.startswith((".", "~$")) and name not in _CLUTTER]
    return sorted(shown, key=lambda name: (order(fold(name)), name))


def walk(root: Path, reading: Reading) -> dict[Path, list[str]]:
    """Return each folder with the names of its visible files, parents first."""
    tree = {}
    file_count = 0
    real_root = root.resolve()
    seen: set[Path] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen or (seen and real_root.is_relative_to(real)):  # A link that leads back.
            subfolders.clear()
            continue
        seen.add(real)
        reading.folders.add(folder)
        file_count += len(names)
        if file_count > MOST_FILES:
            raise UnusableError(root, f"holds more than the limit of {MOST_FILES:,} files")
        subfolders[:] = visible(subfolders, is_legacy=reading.is_legacy)
        tree[Path(folder)] = visible(names, is_legacy=reading.is_legacy)
    return tree
