"""Copies of data that is on Google Drive, which is slow to read from and fails now and then."""

import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tenacity

from nbmem import places
from nbmem.data.examples import Example
from nbmem.files import atomic_write

FETCH_TRIES = 4
COPYING_THREADS = 8


def files_on_drive(examples: Iterable[Example]) -> list[Path]:
    """Return the examples' files that are on Drive. An example that is a folder of frames has many."""
    prefixes = _drive_prefixes()
    files: list[Path] = []
    for path in {Path(file) for example in examples for file in example.files if file.startswith(prefixes)}:
        files += path.iterdir() if path.is_dir() else [path]
    return [file for file in files if file.is_file()]


def copy_to_cache(files: Sequence[Path]) -> None:
    """Copy files from Drive into nbmem's cache. A file whose copy has the same size and time is skipped."""
    home = places.cache_folder("drive")
    with ThreadPoolExecutor(COPYING_THREADS) as pool:
        list(pool.map(lambda file: _fetch(file, Path(f"{home}{file}")), files))


def in_cache(examples: Iterable[Example]) -> list[Example]:
    """Return the examples with each file on Drive replaced by its copy."""
    home = places.cache_folder("drive")
    prefixes = _drive_prefixes()

    def local(file: str) -> str:
        return f"{home}{file}" if file.startswith(prefixes) else file

    return [example.moved(local) for example in examples]


def _drive_prefixes() -> tuple[str, ...]:
    return tuple(f"{drive}/" for drive in places.mounted_drives())


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(OSError),
    stop=tenacity.stop_after_attempt(FETCH_TRIES),
    wait=tenacity.wait_exponential(),
    reraise=True,
)
def _fetch(file: Path, copy: Path) -> None:
    if copy.exists() and _size_and_time(copy) == _size_and_time(file):
        return
    copy.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(copy, shared=True) as partial:
        shutil.copy2(file, partial)


def _size_and_time(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, int(status.st_mtime)
