"""Writing, copying and removing files safely, and explaining why a disk refused a write."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbmem import cache_ledger
from nbmem.errors import InputError, RunError

PARTIAL = ".partial"
_FICLONE = 0x40049409  # Linux's request for a copy-on-write clone. `fcntl` has a name for it only from Python 3.12.
_DISK_IS_FULL = "The disk is full. Free some space, or use another disk."
_DISK_PROBLEMS = {
    errno.ENOSPC: _DISK_IS_FULL,
    errno.EDQUOT: _DISK_IS_FULL,
    errno.EROFS: "The disk is read-only. Use a folder on another.",
}


class NoRoom(RunError):
    """A backup's disk or an account on the Hub is full. Trying again at once cannot help."""


@contextlib.contextmanager
def atomic_write(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a folder, and then move that to `path`.

    An error leaves `path` as it was. If `path` is an existing folder, files of the same names are replaced and the
    others stay, because they may be the user's. The temporary name is the same each time, so that whatever a killed
    process left there is cleared.

    `shared` is for entries of nbmem's cache, which several processes may write at once. Each gets a temporary name of
    its own, and the first folder to arrive wins. What was written is recorded, so that `nbmem cache --prune` frees it.
    """
    if shared:
        partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    else:
        if path.is_dir():
            path = path.resolve()  # A link may lead to another disk, and a rename cannot cross disks.
        partial = path.with_name(f".{path.name}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        if shared:
            _publish_in_cache(partial, path)
        else:
            _merge_into(partial, path)
    finally:
        with contextlib.suppress(OSError):
            remove(partial)  # On a full disk, this frees the room that is needed to report the error.


def _publish_in_cache(partial: Path, path: Path) -> None:
    try:
        partial.replace(path)
    except OSError:
        if not path.exists():  # If it exists, another process has written the same content first.
            raise
    else:
        cache_ledger.record(path)


def _merge_into(source: Path, target: Path) -> None:
    """Move `source` to `target`. Folders are merged file by file.

    A link is replaced and never followed, because the folder that it leads to is not nbmem's to write into.
    """
    if source.is_dir() and target.is_symlink():
        target.unlink()
    if source.is_dir() and target.is_dir():
        for child in sorted(source.iterdir()):
            _merge_into(child, target / child.name)
    else:
        source.replace(target)


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` as UTF-8, so that a reader sees either the old file or all of the new one."""
    with atomic_write(path) as partial:
        partial.write_text(printable(text), encoding="utf-8")


def free_name(path: Path) -> Path:
    """Return `path` if nothing is there, and otherwise the first of NAME-2, NAME-3 and so on that is free."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], numbered) if not os.path.lexists(one))


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, which no text file or terminal would take."""
    return text.encode(errors="backslashreplace").decode()


def remove(path: Path) -> None:
    """Remove a file, or a folder with all that it holds. A link is not followed, and a missing path is no error."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def remove_files(files: Iterable[Path], within: Path) -> None:
    """Remove these files, and each folder up to `within` that is empty afterwards. All other files stay."""
    folders: set[Path] = set()
    for file in files:
        file.unlink(missing_ok=True)
        folders.update(parent for parent in file.parents if parent.is_relative_to(within))
    for folder in sorted(folders, reverse=True):  # A folder sorts before what it holds.
        with contextlib.suppress(OSError):
            folder.rmdir()


def sha256(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def clone_or_copy(source: str | Path, target: str | Path) -> None:
    """Make `target` an independent copy of `source`: writing to either never changes the other.

    On a file system with copy-on-write, such as Btrfs or XFS, the copy takes no time and no room. If `target` is a link
    already, the link is replaced and not written through.
    """
    with atomic_write(Path(target)) as partial:
        try:
            with Path(source).open("rb") as original, partial.open("wb") as copy:
                fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfile(source, partial)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give `source` a second name, or copy it where the disk has no hard links.

    Writing to one name changes the other. So never use it on a file of the user's, such as a base model's weights:
    that is what `clone_or_copy` is for.
    """
    try:
        os.link(source, target)
    except OSError:
        clone_or_copy(source, target)


def disk_problem(error: BaseException | None) -> str | None:
    """Return advice if a full or read-only disk caused this error, and otherwise None.

    It reads the error's text and that of its causes, because libraries in Rust and C++ pass on no error number.
    """
    while error is not None:
        for number, advice in _DISK_PROBLEMS.items():
            if os.strerror(number) in str(error):
                return advice
        error = error.__context__
    return None


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InputError`. The user named this place, so they can mend it and need no traceback."""
    try:
        yield
    except OSError as error:
        problem = disk_problem(error) or f"{error.strerror}. Choose another folder."
        raise InputError(f"Nothing can be written to {path}. {problem}") from None
