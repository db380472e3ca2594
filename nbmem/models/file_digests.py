"""The SHA-256 of a model's files, without reading gigabytes again at every start."""

import contextlib
import functools
import hashlib
import re
from pathlib import Path

from nbmem import places
from nbmem.files import sha256, write_text_atomically
from nbmem.units import MIB

# The digest of a file of this size or more is kept in nbmem's cache, for other processes.
REMEMBERED_FROM_BYTES = 64 * MIB
_SHA256 = re.compile(r"[0-9a-f]{64}")


def digest_of(file: Path) -> str:
    """Return a file's SHA-256. The file is read again only if it has been written to, moved or replaced."""
    status = file.stat()
    # A copy can preserve a file's mtime, but no program can set its ctime.
    return _digest(file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def digest_of_download(file: Path) -> str:
    """Return the SHA-256 of a file in a Hub cache, where a large file is a link to a blob that is named by it."""
    if file.is_symlink() and _SHA256.fullmatch(file.readlink().name):
        return file.readlink().name
    return digest_of(file)


@functools.cache
def _digest(file: Path, size_bytes: int, modified_ns: int, changed_ns: int) -> str:
    if size_bytes < REMEMBERED_FROM_BYTES:
        return sha256(file)
    state = hashlib.sha256(ascii((str(file), size_bytes, modified_ns, changed_ns)).encode()).hexdigest()
    note = places.cache_home() / "digests" / state
    with contextlib.suppress(OSError):
        return note.read_text()
    digest = sha256(file)
    with contextlib.suppress(OSError):  # A cache that cannot be written to costs only time.
        note.parent.mkdir(parents=True, exist_ok=True)
        write_text_atomically(note, digest)
    return digest
