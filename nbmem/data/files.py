"""Finding users' files."""

import re
from pathlib import Path

from nbmem.data.examples import Listing
from nbmem.errors import InputError


def locate(path: str) -> Path:
    found = Path(path).expanduser().absolute()
    if not found.exists():
        raise InputError(f"There is no folder or file at {found}. Check the path.")
    return found


def natural_order(name: object) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", str(name)))]


def walk(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    files = path.rglob("*") if path.is_dir() else [path]
    return sorted((file for file in files if file.suffix.lower() in suffixes), key=natural_order)


def usable(listing: Listing, path: str) -> Listing:
    if not listing.examples:
        reasons = " ".join(f"{skipped.file}: {skipped.reason}." for skipped in listing.skipped[:3])
        raise InputError(f"{path} holds no usable example. {reasons}".strip())
    return listing
