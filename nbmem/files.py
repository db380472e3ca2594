"""Files and folders that appear whole or not at all, their hashes, and what to say when a disk refuses them."""

import contextlib
import errno
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from nbmem.errors import InputError

PARTIAL = ".partial"
_DISK_PROBLEMS = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "The disk is full. Free some space, or use another disk."),
    errno.EROFS: "The disk is read-only. Use a folder on another.",
}


@contextlib.contextmanager
def atomic_write(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """A free name beside `path` for a file or a folder, which then takes its place. An error leaves `path` as it was.

    In a folder that exists, files of the same names are replaced, and the others stay: they may be the user's.
    The name is the same each time, so that what a kill left is cleared. With `shared`, as in a cache, others may be
    writing the same content at once: each has a name of its own, and a folder that is there already is not touched.
    """
    path = path.resolve() if path.is_dir() else path  # A link may lead to another disk, where no rename reaches.
    partial = path.with_name(f".{path.name}{f'.{uuid.uuid4().hex}' if shared else ''}{PARTIAL}")
    remove(partial)
    try:
        yield partial
        try:
            partial.replace(path) if shared else _move(partial, path)
        except OSError:
            if not (shared and path.exists()):
                raise
    finally:
        with contextlib.suppress(OSError):
            remove(partial)  # On a full disk, this is the room that is needed to say so.


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for child in sorted(source.iterdir()):
            _move(child, target / child.name)
    else:
        source.replace(target)


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(printable(text), encoding="utf-8")


def printable(text: str) -> str:
    """With escapes for the bytes of a file's name that are not UTF-8, which no file or terminal would take."""
    return text.encode(errors="backslashreplace").decode()


def remove(path: Path) -> None:
    """A file, a folder or nothing. Of a link only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """For a file that never changes, a second name takes no room and is safe."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def disk_problem(error: BaseException | None) -> str | None:
    """Read from the text and the causes, because libraries in Rust and C++ pass on no error number."""
    if error is None:
        return None
    found = (text for number, text in _DISK_PROBLEMS.items() if os.strerror(number) in str(error))
    return next(found, None) or disk_problem(error.__context__)


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Where the user has named a place, a disk that refuses is theirs to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        problem = disk_problem(error) or f"{error.strerror}. Choose another folder."
        raise InputError(f"Nothing can be written to {path}. {problem}") from None
