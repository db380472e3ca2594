"""Finding the files in a folder, and the file that a list means by a name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from nbmem.data import archives
from nbmem.data.examples import MOST_FILES, UnusableError, usable  # noqa: F401 TEMPORARY
from nbmem.data.source import Reading
from nbmem.data.text import ENCODING, reading

AUDIO = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma", ".amr", ".sph")
IMAGES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg")
MEDIA = (*AUDIO, *IMAGES, *VIDEOS, ".gif")
_CLUTTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini")


def locate(path: str, has_media: bool = True) -> Path:
    """The folder or file that a user's path stands for, unpacked if need be."""
    found = Path(os.path.normpath(Path(os.path.expanduser(path)).absolute()))  # noqa: PTH111 (pathlib's can raise)
    if not path or not os.path.exists(found):  # noqa: PTH110
        missing = f"There is no folder or file at {found if path else repr(path)}. Check the path."
        return archives.from_hub(path, missing, has_media)
    if found.is_dir():
        return archives.from_saved(found, has_media) if archives.is_saved_dataset(found) else found
    if found.suffix.lower() in (".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"):
        raise UnusableError(found, "is not a zip: unpack it, and give the folder")
    return archives.unzip(found) if found.suffix.lower() == ".zip" else found


def fold(name: str) -> str:
    """A name as Windows and macOS compare it."""
    if re.search("[\udc80-\udcff]", name):  # Its bytes are not UTF-8, and so most likely in its list's encoding.
        name = (
            re.sub("[\ud800-\udc7f\udd00-\udfff]", "", name)
            .encode(errors="surrogateescape")
            .decode(ENCODING.get(), "replace")
        )
    return unicodedata.normalize("NFC", name).casefold()


def visible(names: Iterable[str]) -> list[str]:
    """Without hidden files, and with frame2 before frame10."""

    def order(name: str) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]+)", fold(name))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted((name for name in names if not name.startswith((".", "~$")) and name not in _CLUTTER), key=order)


def walk(root: Path, record: Reading | None = None) -> dict[Path, list[str]]:
    """Each folder with the names of its files, parents first."""
    tree, count = {}, 0
    seen: set[Path] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        if real in seen or (seen and root.resolve().is_relative_to(real)):  # A link that leads back.
            subfolders.clear()
            continue
        seen.add(real)
        (record or reading()).folders.add(folder)
        count += len(names)
        if count > MOST_FILES:
            raise UnusableError(root, f"holds more than the limit of {MOST_FILES:,} files")
        subfolders[:] = visible(subfolders)
        tree[Path(folder)] = visible(names)
    return tree


class Finder:
    """Finds what a list names, though it was written on another machine or leaves out folders or extensions."""

    def __init__(self, folder: Path, suffixes: tuple[str, ...]) -> None:
        self.folder, self.suffixes = folder, suffixes

    def find(self, name: str) -> tuple[str, int]:
        """The file, and how many parts of the name had to be ignored to find it."""
        written = name.replace("\\", "/")
        exact = os.path.normpath(self.folder / written)
        if _is_file(exact):
            return exact, 0
        parts = tuple(part for part in fold(written).split("/") if part not in ("", "."))
        by_ending, subfolders = self._index
        for ignored in range(len(parts)):
            files = by_ending.get(parts[ignored:], [])
            if len(files) == 1:
                return files[0], ignored
            if files:
                raise UnusableError(name, f"could be {files[0]} or {files[1]}: list its whole path")
            if parts[ignored] in subfolders:  # Its folder is here, so a file of that name elsewhere is another one.
                break
        for parent in self.folder.parents[:2] if len(parts) > 1 else ():  # Kaldi's paths start above their list.
            if _is_file(str(parent / written)):
                return os.path.normpath(parent / written), 0
        raise UnusableError(name, "was not found")

    def has(self, name: str) -> bool:
        try:
            return bool(name) and self.find(name)[0].lower().endswith(self.suffixes)
        except UnusableError:
            return False

    @cached_property
    def _index(self) -> tuple[dict[tuple[str, ...], list[str]], set[str]]:
        by_ending, whole = defaultdict(list), defaultdict(list)
        subfolders: set[str] = set()
        for folder, names in walk(self.folder).items():
            above = tuple(map(fold, folder.relative_to(self.folder).parts))
            subfolders.update(above)
            for name in names:
                if name.lower().endswith(self.suffixes):
                    for last in (fold(name), fold(name).rpartition(".")[0]):
                        whole[*above, last].append(f"{folder}{os.sep}{name}")
                        for start in range(1, len(above) + 1):
                            by_ending[*above[start:], last].append(f"{folder}{os.sep}{name}")
        return {**by_ending, **whole}, subfolders - {fold(self.folder.name)}


def _is_file(path: str) -> bool:
    reading().folders.add(os.path.dirname(path))  # noqa: PTH120
    return os.path.isfile(path)  # noqa: PTH113 (pathlib's raises on a name that is too long)
