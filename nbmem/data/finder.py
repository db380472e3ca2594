"""Finds the file that a list means by a name, though the list was written on another machine."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nbmem.data.decoding import detect
from nbmem.data.examples import UnusableError
from nbmem.data.files import fold, walk
from nbmem.data.source import Reading

Parts = tuple[str, ...]  # The components of a path, each case-folded by `fold`.


@dataclass(frozen=True)
class _Index:
    files: dict[Parts, list[str]]  # a/b/c.wav is under (a, b, c.wav), (b, c.wav) and (c.wav,), and without .wav too.
    subfolders: set[str]


class Finder:
    """Finds files below a list's folder. A name may have another case, other folders above it, or no extension."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...], reading: Reading) -> None:
        self.folder = folder
        self.suffixes = suffixes
        self._reading = reading

    def find(self, name: str) -> tuple[str, int]:
        """Return the file, and how many of the name's leading folders had to be ignored to find it."""
        written = name.replace("\\", "/")
        exact = os.path.normpath(self.folder / written)
        if self._is_file(exact):
            return exact, 0
        parts = tuple(part for part in fold(written).split("/") if part not in ("", "."))
        for ignored in range(len(parts)):
            files = self._index.files.get(parts[ignored:], [])
            if len(files) == 1:
                return files[0], ignored
            if files:
                raise UnusableError(name, f"could be {files[0]} or {files[1]}: list its whole path")
            if parts[ignored] in self._index.subfolders:  # Its folder is here, so a namesake elsewhere is another file.
                break
        if len(parts) > 1:
            for parent in self.folder.parents[:2]:  # Kaldi's paths start above their list.
                if self._is_file(str(parent / written)):
                    return os.path.normpath(parent / written), 0
        raise UnusableError(name, "was not found")

    def has(self, name: str) -> bool:
        """Return whether a name stands for exactly one file with a wanted suffix."""
        if not name or len(name) > 1000:
            return False
        try:
            file, _ = self.find(name)
        except UnusableError:
            return False
        return file.lower().endswith(self.suffixes)

    def _is_file(self, path: str) -> bool:
        self._reading.folders.add(os.path.dirname(path))  # noqa: PTH120
        return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises on a name that is too long)

    @cached_property
    def _index(self) -> _Index:
        tree = walk(self.folder, self._reading)
        # A name that is not UTF-8 is most likely in the encoding of its list.
        encoding = self._reading.encoding or self._reading.last_encoding or "cp1252"
        unzipped = _names_before_zip([name for folder, names in tree.items() for name in (folder.name, *names)])
        by_whole_path = defaultdict(list)
        by_ending = defaultdict(list)
        subfolders: set[str] = set()
        for folder, names in tree.items():
            folders = folder.relative_to(self.folder).parts
            subfolders.update(fold(part, encoding) for part in folders)
            for name in names:
                if not name.lower().endswith(self.suffixes):
                    continue
                written = tuple(fold(part, encoding) for part in (*folders, name))
                restored = tuple(fold(unzipped.get(part, part), encoding) for part in (*folders, name))
                for *above, last in {written, restored}:
                    for key in ((*above, last), (*above, last.rpartition(".")[0])):
                        by_whole_path[key].append(f"{folder}{os.sep}{name}")
                        for start in range(1, len(key)):
                            by_ending[key[start:]].append(f"{folder}{os.sep}{name}")
        files = {key: list(dict.fromkeys(found)) for key, found in (by_ending | by_whole_path).items()}
        return _Index(files, subfolders - {fold(self.folder.name)})


def _names_before_zip(names: list[str]) -> dict[str, str]:
    """Return what each name was, if it came out of a zip made by Windows in a language that code page 437 lacks.

    Such a zip does not say which code page its names are in, and they are unpacked as if it were 437.
    """
    raw = {}
    for name in names:
        if not name.isascii():
            with suppress(UnicodeError):
                raw[name] = name.encode("cp437")
    encoding = detect(raw.values())
    return {name: content.decode(encoding, "replace") for name, content in raw.items()}
