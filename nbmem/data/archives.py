"""Unpacks a zip, once, into the cache as an ordinary folder."""

import shutil
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from nbmem.data.examples import MOST_FILES, UnusableError
from nbmem.files import atomic_write, writing_to
from nbmem.places import cache_folder
from nbmem.seeds import seed_for
from nbmem.units import GIB, format_bytes

ZIP_RATIO = 100  # How many times its own size a zip may unpack to, once that passes ZIP_GRACE_BYTES.
ZIP_GRACE_BYTES = GIB
_HAS_UTF8_NAME = 0x800  # The bit in a zip member's flags that says that its name is UTF-8.


def unpacked(identity: object, fill: Callable[[Path], None]) -> Path:
    """Return the cache folder whose key is `identity`. If it does not exist yet, `fill` writes its content.

    The folder appears whole or not at all, even if the panel and a run both ask for it.
    """
    folder = cache_folder("data") / f"{seed_for(identity):014x}"
    if not folder.exists():
        with writing_to(folder.parent), atomic_write(folder, shared=True) as partial:
            partial.mkdir()
            fill(partial)
    return folder


def unzip(file: Path) -> Path:
    """Return a folder with the zip's content. A zip with other content gets another folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            contents = [(member.filename, member.CRC, member.file_size) for member in archive.infolist()]
            return unpacked(contents, lambda folder: _extract(archive, file, folder))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UnusableError(file, "is damaged or incomplete: upload it again") from error
    except (RuntimeError, OSError) as error:  # A password, a rare compression method, or a full disk.
        raise UnusableError(file, f"cannot be unpacked ({error}): unpack it yourself, and give the folder") from error


def _extract(archive: zipfile.ZipFile, file: Path, folder: Path) -> None:
    members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
    size_bytes = sum(member.file_size for member in members)
    if len(members) > MOST_FILES:
        raise UnusableError(file, f"holds more than the limit of {MOST_FILES:,} files")
    if size_bytes > max(ZIP_GRACE_BYTES, ZIP_RATIO * file.stat().st_size):
        raise UnusableError(file, f"unpacks to more than the limit of {ZIP_RATIO} times its size")
    if size_bytes > shutil.disk_usage(folder).free:
        raise UnusableError(file, f"unpacks to {format_bytes(size_bytes)}, which is more than the free disk space")
    for member in members:
        name = member.filename
        if not member.flag_bits & _HAS_UTF8_NAME:  # macOS writes UTF-8 names without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise UnusableError(file, f"holds {name}, which points outside the zip: zip the folder itself")
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
